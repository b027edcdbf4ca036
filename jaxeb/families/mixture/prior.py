"""What the priors that are finite mixtures share."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import whole_number
from jaxeb.core.pytree import static
from jaxeb.distributions.host import HostMixture, linked
from jaxeb.distributions.links import LINKS
from jaxeb.distributions.mixture import draw_index
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.model.fields import remembered_by_fit
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import Shape

MAX_GRID = 2000
"""The most components whose weights can be estimated."""


class Peak(NamedTuple):
    """The maximum in the objective's coordinates, and which of them are not held at a bound."""

    x: Array
    free: Array
    converged: Array


class MixturePrior(Prior):
    """A mixture of components that are normal, or point masses, on the link scale."""

    _domain: str = static(default="real", init=False)  # that of the data

    # What a fit learned beside the public fields, so that its prior acts alike when handed back.
    _outliers: Array | None = remembered_by_fit(ndim=1)  # an `OutlierTail`
    _mean_sd: Array | None = remembered_by_fit()

    methods: ClassVar[tuple[str, ...]] = ("map", "ml")
    has_density: ClassVar[bool] = False

    pseudo_units: ClassVar[float] = 2.0
    """Under "map", this many units' worth of weight is spread evenly on the components."""

    moving_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are places, on θ's scale."""

    stretching_fields: ClassVar[Mapping[str, int]] = {}
    """The fields that are sizes on the link's scale, and their powers."""

    has_own_solver: ClassVar[bool] = False
    """Whether its search stops on a proven gap, and so takes no `optimizer`."""

    on_grid: ClassVar[bool] = False
    """Whether the components lie along a `support`, and not around one centre."""

    spans_the_data: ClassVar[bool] = True
    """Whether it has a component for any outlier that it is learned from."""

    def with_outliers(self, tail: OutlierTail) -> Self:
        """A copy with a faint tail beside its components."""
        return self._replace(_outliers=jnp.stack(tail))

    def all_components(self, unit: Array) -> Components:
        """The components, and the outliers' tail if there is one."""
        components = self.components(unit)
        if self._outliers is None or components.variances is None:
            return components
        return components._replace(outliers=OutlierTail(*self._outliers))

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        """A copy in which the fields that are chosen by rule are filled in."""
        return self

    def components(self, unit: Array) -> Components:
        """The components of a filled-in prior."""
        raise NotImplementedError

    def proportions(self) -> Array:
        """The components' weights, which sum to 1."""
        raise NotImplementedError

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array | float:
        """What is added to the log likelihood when the `unknown` fields are estimated."""
        return 0.0

    def vague_precision(self, unit: Array, unknown: tuple[str, ...]) -> Array:
        """For each coordinate of the `unknown` fields, about one unit's worth of information."""
        raise NotImplementedError

    def follows_mean(self) -> Array | float:
        """1 for each component that follows the field `mean`, and 0 for the others."""
        return 1.0

    def matched_to(self, units: Units) -> Self:
        name = type(self).__name__
        if units.data.event_ndim:
            raise ValueError(f"`prior` is a {name}, which is for data whose θ is a scalar.")
        return super().matched_to(units)._replace(_domain=units.data.domain)

    def rebased(self, shift: Array, scale: Array) -> Self:
        """A filled-in prior, stretched about its pivot and then moved, on the link's scale."""
        link = LINKS[self._domain]
        pivot, given = self.pivot(link), self.given
        on_link = lambda z: pivot + shift + scale * (z - pivot)
        inside = lambda x: (x > link.lowest) & (x < link.highest)
        moved = lambda x: jnp.where(inside(x), link.inverse(on_link(link.clipped(x))), x)
        fields = {name: moved(given[name]) for name in self.moving_fields}
        fields |= {name: given[name] * scale**n for name, n in self.stretching_fields.items()}
        if "_pivot" in given:
            fields["_pivot"] = pivot + shift
        if self._outliers is not None:
            weight, centre, size = self._outliers
            fields["_outliers"] = jnp.stack([weight, on_link(centre), scale * size])
        return self._replace(**fields)

    def find_peak(self, objective: Any, optimizer: Any) -> Peak:
        """Maximise a `MixtureObjective` over the unknown fields. Not differentiable."""
        raise NotImplementedError

    def wrong_signs(self, posteriors: Any, point: Array) -> Array:
        """The chances of wrong calls, raised if it would give effects of exactly `point` a sign."""
        return posteriors.both_tails(point)

    @property
    def typical_sd(self) -> Array | float:
        """A size for the components, in which their variances neither overflow nor vanish."""
        return 1.0

    def host_distribution(
        self, data: Observation, shift: np.ndarray, scale: np.ndarray
    ) -> HostMixture:
        points, sds, weights, free = (np.asarray(x, float) for x in _tabulated(self))
        used = weights > 0
        points = linked(data.domain, points[used])
        shift = shift + (1 - scale) * float(self.pivot(data.link)) if np.any(scale != 1) else shift
        pinned = None if free.all() else free[used] == 0
        return HostMixture(shift, points, sds[used], weights[used] / weights.sum(), scale, pinned)

    def for_users(self) -> Self:
        """A copy without what `fit` worked out from the fields' present values."""
        return self

    def sample(self, key: Array, shape: Shape) -> Array:
        weights, link = self.proportions(), LINKS[self._domain]
        components, (choice_key, key) = (
            self.components(jnp.ones((), weights.dtype)),
            jax.random.split(key),
        )
        index = draw_index(choice_key, weights, shape)
        pick = lambda column: jnp.broadcast_to(column, weights.shape)[index]
        points = pick(components.points)
        if components.variances is None:
            return points
        noise = safe_sqrt(pick(components.variances)) * jax.random.normal(key, shape, weights.dtype)
        return jnp.where(noise == 0, points, link.inverse(link.clipped(points) + noise))

    def _store_with_grid(
        self, grid_name: str, size: Any, default: int, dependent: str, **fields: ArrayLike | None
    ) -> None:
        """Store the fields and the grid's `size`. `dependent` is the field that needs a grid."""
        if fields[dependent] is None:  # too long an array is refused before it is copied
            _limit(grid_name, max(getattr(fields[grid_name], "shape", ())[-1:], default=0))
        self._store(**fields)
        grid, needs_grid = getattr(self, grid_name), getattr(self, dependent) is not None
        if grid is None:
            if needs_grid:
                raise ValueError(f"`{dependent}` is given, so `{grid_name}` must be too.")
            size = default if size is None else whole_number("size", size, 3)
        elif grid.ndim == 0 or grid.shape[-1] == 0:
            raise ValueError(f"`{grid_name}` has shape {grid.shape}. Give a value per component.")
        elif size not in (None, grid.shape[-1]):
            raise ValueError(
                f"`size` is {size}, but `{grid_name}` has {grid.shape[-1]} values. Drop `size`."
            )
        else:
            size = grid.shape[-1]
        if not needs_grid:
            _limit(grid_name, size)
        vars(self)["size"] = int(size)


@jax.jit
def _tabulated(prior: MixturePrior) -> Sequence[Array]:
    """Each component's centre, sd and weight, and 1 if it follows a unit's centre."""
    weights = prior.proportions()
    unit = jnp.where(prior.typical_sd > 0, prior.typical_sd, 1).astype(weights.dtype)
    components = prior.components(unit)
    sds = 0.0 if components.variances is None else unit * jnp.sqrt(components.variances)
    return jnp.broadcast_arrays(components.points, sds, weights, components.unpinned)


def _limit(grid_name: str, size: int) -> None:
    if size > MAX_GRID:
        raise ValueError(
            f"`{grid_name}` would have {size} values; the limit is {MAX_GRID}. Use a coarser grid."
        )
