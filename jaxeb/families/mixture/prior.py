"""What the priors that are finite mixtures share."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check, whole_number
from jaxeb.core.pytree import static
from jaxeb.distributions.links import IDENTITY, Link
from jaxeb.distributions.mixture import draw_index
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.grids import ordered, support_grid
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.arrays import Shape, is_traced

MAX_GRID = 2000
"""The most components whose weights can be estimated."""


class MixturePrior(Prior):
    """A mixture of components that are normal, or point masses, on the link scale."""

    _link: Link | None = static(default=None, init=False)  # from the data; None for the identity

    # What a fit learned beside the public fields, so that its prior acts alike when handed back.
    _outliers: Array | None = dataclasses.field(default=None, init=False)  # an `OutlierTail`
    _mean_sd: Array | None = dataclasses.field(default=None, init=False)

    methods: ClassVar[tuple[str, ...]] = ("map", "ml")

    estimable: ClassVar[tuple[str, ...]]
    """The fields that are estimated if left as `None`. Others are chosen by rule."""

    pseudo_units: ClassVar[float] = 2.0
    """Under "map", this many units' worth of weight is spread evenly on the components."""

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

    @property
    def unknown(self) -> tuple[str, ...]:
        """The fields that are left to estimate."""
        return tuple(name for name in self.estimable if getattr(self, name) is None)

    def estimates_anything(self, units: Units) -> bool:
        return bool(self.unknown)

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
        if units.covariates is not None:
            raise ValueError(
                f"A {name} takes no `covariates`. Pass their predicted effect as `offset=`."
            )
        if units.data.event_ndim:
            raise ValueError(f"`prior` is a {name}, which is for data whose θ is a scalar.")
        if units.data.is_custom and not self.on_grid:
            raise ValueError(
                f"A {name} needs the normal likelihood, but `data` has its own `log_density`. "
                "Use `eb.NonparametricPrior()`."
            )
        link = units.data.link
        return super().matched_to(units)._replace(_link=None if link is IDENTITY else link)

    def for_users(self) -> Self:
        """A copy without what `fit` worked out from the fields' present values."""
        return self

    def sample(self, key: Array, shape: Shape) -> Array:
        weights, link = self.proportions(), self._link or IDENTITY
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

    def _check(self, name: str, ok: Callable[[Array], Array], message: str) -> list[Check]:
        """A check on a field, if it is given."""
        value = getattr(self, name)
        return [] if value is None else [Check(name, ok(value), message, value)]

    def _check_spread(self, name: str) -> list[Check]:
        return self._check(
            name, lambda x: (x >= 0) & (x < jnp.inf), "it must be finite and 0 or more."
        )

    def _check_finite(self, name: str) -> list[Check]:
        return self._check(name, jnp.isfinite, "it must be finite.")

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


def _limit(grid_name: str, size: int) -> None:
    if size > MAX_GRID:
        raise ValueError(
            f"`{grid_name}` would have {size} values; the limit is {MAX_GRID}. Use a coarser grid."
        )


class FreeWeights(MixturePrior):
    """A mixture whose field `weights` may be any point of the simplex."""

    def searches(self, units: Units, method: str) -> bool:
        return False  # the weights' own solver stops on a proven gap

    def proportions(self) -> Array:
        weights = self.given["weights"]
        return weights / jnp.sum(weights)

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array | float:
        if method != "map" or "weights" not in unknown:
            return 0.0
        return self.pseudo_units * jnp.mean(jnp.log(self.proportions()))

    def _require_one_weight_each(self, grid_name: str, size: int) -> None:
        weights = self.given.get("weights")
        if weights is not None and weights.shape[-1:] != (size,):
            raise ValueError(
                f"`weights` has shape {weights.shape}. Give one for each of the {size} "
                f"values of `{grid_name}`."
            )

    def checks(self) -> list[Check]:
        weights = vars(self)["weights"]
        if weights is None:
            return []
        positive = jnp.sum(jnp.atleast_1d(weights), axis=-1) > 0
        return [*self._check_spread("weights"), Check("weights", positive, "they can't all be 0.")]


class OnGrid(MixturePrior):
    """A mixture whose components lie along a `support`, each with the sd `bandwidth`."""

    support: Array | None
    bandwidth: Array | None
    _discrete: bool | None = static(default=None, init=False)  # set only inside `fit`

    on_grid: ClassVar[bool] = True

    def checks_on(self, units: Units) -> list[Check]:
        low, high = units.data.link.lowest, units.data.link.highest
        message = f"θ for {type(units.data).__name__} data lies between {low:g} and {high:g}."
        return self._check("support", lambda x: (x >= low) & (x <= high), message)

    def matched_to(self, units: Units) -> Self:
        # Knowing that there is no smoothing spares its quadrature, and changes no result.
        known = self.bandwidth is not None and not is_traced(self.bandwidth)
        discrete = known and not np.any(np.asarray(self.bandwidth))
        return super().matched_to(units)._replace(_discrete=discrete or None)

    def for_users(self) -> Self:
        return self._replace(_discrete=None)

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        if self.support is not None and self.bandwidth is not None:
            return self
        support, bandwidth, values = self.support, self.bandwidth, ordered(pilot)
        spacing = jnp.zeros_like(pilot.count)
        if support is None:
            support, spacing = support_grid(units, pilot, values, vars(self)["size"])
        if bandwidth is None:
            # Any narrower, and the prior would draw precise units towards the grid's points.
            bandwidth = jnp.maximum(self._smoothing(pilot, values), 0.6 * spacing)
        return self._replace(support=support, bandwidth=bandwidth)

    def with_outliers(self, tail: OutlierTail) -> Self:
        # A bandwidth of 0 asks for θ to lie on the grid.
        weight = jnp.where(self.given["bandwidth"] > 0, tail.weight, 0)
        return super().with_outliers(tail._replace(weight=weight))

    def _smoothing(self, pilot: PilotEstimates, values: Array) -> Array | float:
        """The default bandwidth on a fine enough grid, given the `ordered` estimates."""
        return 0.0

    def components(self, unit: Array) -> Components:
        variances = None if self._discrete else (self.given["bandwidth"][None] / unit) ** 2
        return Components(self.given["support"], variances, unit)
