"""The default prior: one mixture for bell-shaped, sparse, heavy-tailed, skewed or lumpy effects."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.core.pytree import static
from jaxeb.distributions.links import IDENTITY, LINKS
from jaxeb.families.covariances.prior import CovarianceMixturePrior
from jaxeb.families.mixture import grids
from jaxeb.families.mixture.components import WIDEST_ON_LINK, Components
from jaxeb.families.mixture.free_weights import FreeWeights, declared_weights
from jaxeb.families.mixture.learner import MixtureLearner
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.model.fields import NOT_NEGATIVE, declared, remembered_by_fit
from jaxeb.model.learner import register
from jaxeb.model.prior import Prior
from jaxeb.model.terms import TermFields
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation

# The point mass at 0, the normals around the centre, and the narrow normals along the data.
_SIZES = (1, 14, 30)
_PSEUDO_UNITS = (0.3, 2.2, 0.6)
_HIDDEN = 0.4  # about the share of small effects that calls treat as zeros
_NEAR = 2.5  # the square of a small effect, in typical standard errors


class AdaptivePrior(FreeWeights, stored_as="AdaptivePrior"):
    """A prior that takes the shape which the data show. `fit` uses it unless given another.

    It is a mixture, on the link's scale, of a point mass at 0, 14 normals of different widths
    around one centre, and 30 narrow normals that lie along the data. The narrow ones get weight
    only when the data insist. Unless `precision_trend` is given, it also decides whether the
    centre and scale follow the units' precision.

    For `MultivariateNormal` data it is a mixture of normals around 0, with many covariances.

    Args:
        mean: The centre of the 14 normals, on θ's scale. By default it is a robust average.
        terms: `coef` and the other fields that every `Prior` has.

    Attributes:
        scales: The sds of those normals.
        support: The narrow normals' centres.
        bandwidth: Their sd.
        weights: Those of all 45 components, in the order above.

    Example:
        >>> import numpy as np, jaxeb as eb
        >>> rng = np.random.default_rng(0)
        >>> y = np.repeat([0.0, 4.0], [270, 30]) + rng.normal(size=300)
        >>> fit = eb.fit(eb.Normal(y, se=1.0))
        >>> print(f"{fit.mean[:270].std():.1f}, where the raw estimates have 1.0")
        0.3, where the raw estimates have 1.0
    """

    mean: Array | None = declared(estimated=False)
    scales: Array | None = declared(NOT_NEGATIVE, ndim=1, estimated=False)
    support: Array | None = declared(ndim=1, estimated=False)
    bandwidth: Array | None = declared(NOT_NEGATIVE, estimated=False)
    weights: Array | None = declared_weights()
    size: int = static(default=sum(_SIZES))
    _has_null: Array | None = remembered_by_fit()  # if 0, the point mass is at `mean`
    _count: Array | None = remembered_by_fit()

    methods: ClassVar[tuple[str, ...]] = ("map",)
    on_grid: ClassVar[bool] = True
    judges_trend: ClassVar[bool] = True
    is_centred_by_rule: ClassVar[bool] = True
    moving_fields: ClassVar[tuple[str, ...]] = ("mean", "support")
    stretching_fields: ClassVar[Mapping[str, int]] = {"scales": 1, "bandwidth": 1}

    def __init__(self, *, mean: ArrayLike | None = None, **terms: Unpack[TermFields]) -> None:
        learned = dict.fromkeys(("scales", "support", "bandwidth", "weights"))
        self._store(mean=mean, **learned, **terms)

    @property
    def learns_shape(self) -> bool:
        return self.weights is None

    @property
    def typical_sd(self) -> Array:
        return self.given["bandwidth"]

    def suited_to(self, data: Observation) -> Prior:
        return CovarianceMixturePrior() if data.event_ndim and not self.given else self

    def fixed_parts(self) -> tuple[bool, bool]:
        return self.mean is not None, self.weights is not None

    def checks_on(self, units: Units) -> list[Check]:
        link, name = units.data.link, type(units.data).__name__
        if self.mean is None or self.weights is not None:
            return []
        message = f"θ for {name} data lies between {link.lowest:g} and {link.highest:g}."
        inside = (self.mean > link.lowest) & (self.mean < link.highest)
        return [Check("mean", inside, message, self.mean)]

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        if self.weights is not None:
            return self
        assert pilot.centre is not None
        data, values = units.data, grids.ordered(pilot)
        detail = pilot.resolved_se if data.link is IDENTITY else jnp.minimum(pilot.resolved_se, 0.4)
        fine = pilot._replace(resolved_se=detail)
        support, spacing = grids.support_grid(units, fine, values, _SIZES[2])
        has_null = jnp.zeros_like(pilot.count)
        if data.link is IDENTITY:
            # Far from every unit, a point mass would only spoil the prediction of a new one.
            estimate, se = data.normal_approximation()
            gaps = jnp.abs(estimate - (0 if units.offset is None else units.offset))
            near = pilot.used & (gaps < 2 * jnp.minimum(se, 2 * pilot.typical_se))
            has_null += near.any().astype(has_null.dtype)
        widest = None if data.link is IDENTITY else WIDEST_ON_LINK
        return self._replace(
            mean=data.link.inverse(pilot.centre) if self.mean is None else self.mean,
            scales=grids.scale_grid(pilot, pilot.centre, _SIZES[1], widest),
            support=support,
            bandwidth=jnp.maximum(grids.bandwidth(pilot, values), 0.6 * spacing),
            _has_null=has_null,
            _count=jnp.maximum(pilot.count, 1),
        )

    def components(self, unit: Array) -> Components:
        given = self.given
        mean, has_null = given["mean"], given["_has_null"] > 0.5
        points = jnp.concatenate(
            [jnp.where(has_null, 0, mean)[None], jnp.full(_SIZES[1], mean), given["support"]]
        )
        sds = jnp.concatenate(
            [jnp.pad(given["scales"], (1, 0)), jnp.full(_SIZES[2], given["bandwidth"])]
        )
        pinned = has_null & (np.arange(self.size) == 0)
        return Components(
            points, (sds / unit) ** 2, unit, None, self.pivot(LINKS[self._domain]), pinned
        )

    def follows_mean(self) -> Array:
        follows = jnp.asarray(np.repeat([1, 1, 0], _SIZES), self.given["mean"].dtype)
        return follows.at[0].add(-self.given["_has_null"])

    def pseudo_counts(self, dtype: Any) -> np.ndarray:
        return np.repeat(np.divide(_PSEUDO_UNITS, _SIZES), _SIZES).astype(dtype)

    def handicaps(self) -> Array:
        return jnp.where(
            np.repeat([False, False, True], _SIZES), 1 / (1 + self.given["_count"] ** -0.5), 1
        )

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array | float:
        total = self.given["_count"] + sum(_PSEUDO_UNITS)
        cost = total * jnp.log(jnp.sum(self.proportions() / self.handicaps()))
        return super().log_hyperprior(unit, unknown, method) - cost

    def wrong_signs(self, posteriors: MixturePosteriors, point: Array) -> Array:
        """Components that the data can't tell from a point mass at `point` count as one."""
        if self._domain != "real":
            return super().wrong_signs(posteriors, point)
        components, units, weights = posteriors.components, posteriors.units, posteriors.weights
        error = (self.given.get("_mean_sd", 0) / components.unit) ** 2
        # Zeros hide among small effects, so some of those count as zeros.
        at_null = ~units.data.observed | (point == (0 if units.offset is None else units.offset))
        share = _HIDDEN * self.given["_count"] ** -0.15 * self.given["_has_null"] * at_null.all()
        assert components.variances is not None
        near = (components.points / components.unit) ** 2 < _NEAR
        moved = (
            share * weights * components.with_outliers(near & (components.variances < _NEAR), False)
        )
        posteriors = posteriors._replace(weights=(weights - moved).at[0].add(jnp.sum(moved)))

        def is_null(gaps: Array, variances: Array, noise: Array) -> Array:
            return gaps**2 + variances <= jnp.minimum(noise, 1) / 2 + 4 * error

        return posteriors.tails_with_nulls(point, is_null)


register(Observation, AdaptivePrior, MixtureLearner())
