"""The spike-and-slab prior: most effects are exactly 0, and the rest are normal."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.distributions.links import Link
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.learner import MixtureLearner
from jaxeb.families.mixture.objective import MixtureObjective
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.prior import MixturePrior, Peak
from jaxeb.model.fields import (
    LOCATION_AXIS,
    NOT_NEGATIVE,
    SHARE,
    SHARE_AXIS,
    VARIANCE_AXIS,
    declared,
)
from jaxeb.model.learner import register
from jaxeb.model.terms import TermFields
from jaxeb.numerics.climb import climb
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal
from jaxeb.observations.student_t import StudentT


class PointNormalPrior(MixturePrior, stored_as="PointNormalPrior"):
    """θ = 0 with probability `null_weight`, and otherwise N(mean, variance), for estimates.

    A field left as `None` is estimated. A given field is fixed, and has one value per dataset.

    Args:
        null_weight: The share of units with no effect.
        mean: The mean of the other units' effects.
        variance: Their variance.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> prior = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)
        >>> eb.fit(eb.Normal([1.0, 5.0], se=1.0), prior).false_sign_rate
        Array([9.5...e-01, 3.7...e-04], dtype=float32)
    """

    null_weight: Array | None = declared(SHARE, axis=SHARE_AXIS)
    mean: Array | None = declared(axis=LOCATION_AXIS)
    variance: Array | None = declared(NOT_NEGATIVE, axis=VARIANCE_AXIS)

    observation: ClassVar[type[Observation]] = Normal
    spans_the_data: ClassVar[bool] = False
    moving_fields: ClassVar[tuple[str, ...]] = ("mean",)
    stretching_fields: ClassVar[Mapping[str, int]] = {"variance": 2}

    def __init__(
        self,
        *,
        null_weight: ArrayLike | None = None,
        mean: ArrayLike | None = None,
        variance: ArrayLike | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        self._store(null_weight=null_weight, mean=mean, variance=variance, **terms)

    def fixed_parts(self) -> tuple[bool, bool]:
        return True, self.variance is not None

    def pivot(self, link: Link) -> float:
        return 0.0

    def find_peak(self, objective: MixtureObjective, optimizer: Any) -> Peak:
        return _best_peak(self, objective, optimizer)

    def components(self, unit: Array) -> Components:
        after_null = lambda x: jnp.pad(x[None], (1, 0))
        variance = self.given["variance"] / unit / unit
        return Components(after_null(self.given["mean"]), after_null(variance), unit)

    def proportions(self) -> Array:
        return jnp.stack([self.given["null_weight"], 1 - self.given["null_weight"]])

    def follows_mean(self) -> Array:
        return jnp.array([0, 1], self.given["mean"].dtype)

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array | float:
        total: Array | float = 0.0
        if method == "map" and "null_weight" in unknown:
            total += self.pseudo_units * jnp.mean(jnp.log(self.proportions()))
        if method == "map" and "variance" in unknown:
            # Near 0 this is Morris's adjustment, which keeps the slab from collapsing.
            variance = self.given["variance"] / unit / unit
            total += jnp.log(variance) - jnp.log1p(variance)
        return total

    def vague_precision(self, unit: Array, unknown: tuple[str, ...]) -> Array:
        spread = 1 + self.given["variance"] / unit / unit
        precisions = {"null_weight": 0.0, "mean": 0.25 / spread, "variance": 0.25}
        return jnp.array([precisions[name] for name in unknown], unit.dtype)


register(Normal, PointNormalPrior, MixtureLearner())
register(StudentT, PointNormalPrior, MixtureLearner())


def _best_peak(prior: PointNormalPrior, objective: MixtureObjective, optimizer: Any) -> Peak:
    coordinates = objective.coordinates
    lower, upper, _ = coordinates.ranges
    origin = jnp.where(lower == -np.inf, coordinates.origin / coordinates.unit, 0)

    def climb_from_best(candidates: Array) -> tuple[Array, Array, Array]:
        values = lax.map(objective.value, candidates)
        start = candidates[jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))]
        x, converged = climb(objective.value, start, (lower, upper), optimizer, origin=origin)
        return (
            x,
            converged,
            objective.value(x) - _remoteness(coordinates.filled(x)) / objective.count,
        )

    xs, converged, values = lax.map(climb_from_best, _starts(prior, objective))
    best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
    return Peak(xs[best], (xs[best] > lower) & (xs[best] < upper), converged[best])


def _remoteness(prior: MixturePrior) -> Array | float:
    """What a peak must gain for a slab far from most units: more than one outlier can give it."""
    if prior._outliers is None:
        return 0.0
    _, centre, scale = prior._outliers
    reach = jnp.hypot(prior.given["mean"] - centre, jnp.sqrt(prior.given["variance"])) / scale
    return 5 * jnp.log(jnp.hypot(reach, 1))


def _starts(prior: PointNormalPrior, objective: MixtureObjective) -> Array:
    """Starting points, in groups: a slab that is rare, common or dominant may each have a peak."""
    pilot, unit = PilotEstimates.of(objective.units), objective.coordinates.unit
    z = pilot.estimate / unit
    low, high = pilot.extreme(z, -1), pilot.extreme(z, 1)
    average = pilot.weighting.average(z)
    rare = 1 / (objective.count + 4)
    choices = {
        "null_weight": jnp.stack([1 - rare, 1 - jnp.sqrt(rare) / 2, 0.6, 0.1]),
        "mean": jnp.stack([average, low, high, (low + average) / 2, (high + average) / 2]),
        "variance": jnp.log1p(1 + jnp.maximum(-low, high) ** 2)
        * np.array([0.02, 0.2, 0.5, 0.9], z.dtype),
    }
    choices["mean"] -= objective.coordinates.origin / unit
    grids = jnp.meshgrid(*(choices[name] for name in prior.unknown), indexing="ij")
    groups = jnp.stack(grids, axis=-1).reshape(len(grids[0]), -1, len(grids))
    if prior._outliers is None:
        return groups
    # An outlier puts all those far from the other units, so one more group starts among them.
    bulk = {
        "null_weight": 0.2,
        "mean": 0,
        "variance": jnp.log1p((prior._outliers[2] / unit / 3) ** 2),
    }
    start = jnp.array([bulk[name] for name in prior.unknown], z.dtype)
    return jnp.concatenate([groups, jnp.broadcast_to(start, groups[:1].shape)])
