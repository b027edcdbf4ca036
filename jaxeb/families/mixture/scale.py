"""A prior that is symmetric and peaked, with tails of any weight: Stephens's adaptive shrinkage."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.pytree import static
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.free_weights import FreeWeights, best_weights, declared_weights
from jaxeb.families.mixture.grids import scale_grid
from jaxeb.families.mixture.learner import MixtureLearner
from jaxeb.families.mixture.objective import MixtureObjective, location_derivatives
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import Peak
from jaxeb.model.fields import (
    LOCATION_AXIS,
    NOT_NEGATIVE,
    declared,
)
from jaxeb.model.learner import register
from jaxeb.model.predictor import centres
from jaxeb.model.terms import TermFields
from jaxeb.model.units import Units
from jaxeb.numerics.newton import bracketed_newton
from jaxeb.numerics.optimise import Survey, minimise
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal
from jaxeb.observations.student_t import StudentT


class ScaleMixturePrior(FreeWeights, stored_as="ScaleMixturePrior"):
    """θ ~ Σⱼ weightsⱼ · N(mean, scalesⱼ²), for estimates whose effects may be sparse.

    A field left as `None` is estimated or chosen by rule.

    Args:
        mean: The common centre. ashr's prior has `mean=0.0`.
        scales: The components' standard deviations; 0 is a point mass. By default they are 0 and
            a geometric series from below the standard errors to beyond the data.
        weights: One per given scale. They are rescaled to sum to 1.
        size: The number of default scales, 20 unless stated.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> prior = eb.ScaleMixturePrior(mean=0.0, scales=[0.0, 3.0], weights=[0.9, 0.1])
        >>> eb.fit(eb.Normal([1.0, 5.0], se=1.0), prior).mean
        Array([0.04..., 4.49...], dtype=float32)
    """

    mean: Array | None = declared(axis=LOCATION_AXIS)
    scales: Array | None = declared(NOT_NEGATIVE, ndim=1, length="size", estimated=False)
    weights: Array | None = declared_weights()
    size: int = static(default=0)

    observation: ClassVar[type[Observation]] = Normal
    pseudo_units: ClassVar[float] = 5.0
    has_centre: ClassVar[bool] = True
    moving_fields: ClassVar[tuple[str, ...]] = ("mean",)
    stretching_fields: ClassVar[Mapping[str, int]] = {"scales": 1}

    def __init__(
        self,
        *,
        mean: ArrayLike | None = None,
        scales: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        size: int | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        vars(self)["size"] = None
        self._store_with_grid(
            "scales", size, 20, "weights", mean=mean, scales=scales, weights=weights, **terms
        )
        self._require_one_weight_each("scales", self.size)

    @property
    def learns_tails(self) -> bool:
        return self.weights is None

    @property
    def typical_sd(self) -> Array:
        return jnp.max(self.given["scales"])

    def off_grid(self) -> Self:
        """A normal whose sd lies between two scales is fitted as both, with too heavy tails."""
        scales, weights = np.asarray(self.scales), np.asarray(self.weights, float)
        merged = _merged_in_pairs(scales.astype(float) ** 2, weights)
        return self._replace(scales=np.sqrt(merged).astype(scales.dtype))

    def find_peak(self, objective: MixtureObjective, optimizer: Any) -> Peak:
        if self.mean is None:
            return _mean_and_weights(self, objective)
        return super().find_peak(objective, optimizer)

    def fixed_parts(self) -> tuple[bool, bool]:
        return self.mean is not None, self.scales is not None

    def wrong_signs(self, posteriors: MixturePosteriors, point: Array) -> Array:
        """It can't tell its point mass from its narrowest normals, and an estimated `mean` never
        falls exactly on the point. Either would give null effects a sign.
        """
        units, unit = posteriors.units, posteriors.components.unit
        gap = (centres(units, self.mean) - point) / unit
        chance = gap == 0
        if self._mean_sd is not None:
            # Savage and Dickey's, from odds of 10 to 1 against a mean within about one `unit`.
            error = (self._mean_sd / unit) ** 2
            chance = jax.nn.sigmoid((jnp.log(100 + 100 / error) - gap**2 / error) / 2)
        centred = self._replace(mean=jnp.zeros_like(unit))
        units = units._replace(offset=point, explained=None)
        null = MixturePosteriors.under(centred, unit, units).tails_with_nulls(point, _is_narrow)
        return (1 - chance) * posteriors.both_tails(point) + chance * null

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        if self.scales is not None:
            return self
        centre = pilot.densest() if self.mean is None else self.mean
        return self._replace(scales=scale_grid(pilot, centre, self.size))

    def components(self, unit: Array) -> Components:
        mean = self.given["mean"]
        return Components(mean[None], (self.given["scales"] / unit) ** 2, unit, pivot=mean)


register(Normal, ScaleMixturePrior, MixtureLearner())
register(StudentT, ScaleMixturePrior, MixtureLearner())


def _is_narrow(gaps: Array, variances: Array, noise: Array) -> Array:
    return variances <= noise / 4


def _merged_in_pairs(variances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Neighbours take their average variance, the heaviest pairs first."""
    merged, order = variances.copy(), np.argsort(variances)
    pairs, taken = np.column_stack([order[:-1], order[1:]]), np.zeros(len(order), bool)
    for pair in pairs[np.argsort(-weights[pairs].sum(axis=1))]:
        if weights[pair].any() and not taken[pair].any():
            merged[pair], taken[pair] = np.average(variances[pair], weights=weights[pair]), True
    return merged


class _Place(NamedTuple):
    """The next mean to try, and what was found at the last one."""

    trial: Array
    mean: Array
    slope: Array
    weights: Array
    converged: Array


def _mean_and_weights(prior: Any, objective: MixtureObjective) -> Peak:
    """The secant method on the profile likelihood's slope, from the densest part of the data."""
    origin, unit = objective.coordinates.origin, objective.coordinates.unit
    eps, known = jnp.finfo(unit.dtype).eps, prior.weights is not None

    def survey(last: _Place) -> Survey[_Place]:
        x, weights, solved = last.trial, last.weights, jnp.array(True)
        moved = prior._replace(mean=origin + unit * x)
        if not known:
            weights, solved = best_weights(moved, objective, weights)
        slope, bend = location_derivatives(moved._replace(weights=weights), objective.units, unit)
        # Letting the weights follow can only flatten the likelihood.
        secant = (last.slope - slope) / (x - last.mean)
        flattened = jnp.where(secant > 0, jnp.clip(secant, bend / 20, bend), bend)

        def settle(trial: Array, *_: Any) -> tuple[_Place, Array]:
            close = eps**0.7 / jnp.sqrt(jnp.maximum(bend / objective.count, 1e-12))
            close = jnp.minimum(close, 1e-2) + 2 * eps * jnp.abs(moved.mean) / unit
            arrived = (slope == 0) | (jnp.abs(trial - x) <= close)
            return _Place(trial, x, slope, weights, solved & arrived), arrived

        return Survey(
            x, -slope, None, {"curvature": flattened, "bounds": (-jnp.inf, jnp.inf)}, settle
        )

    zero = jnp.zeros_like(unit)
    weights = prior.weights if known else jnp.zeros(prior.size, unit.dtype)
    start = _Place(zero, zero, zero + jnp.nan, weights, jnp.array(False))
    end = minimise(survey, start, zero, bracketed_newton(stride=1.0))
    x = end.mean[None] if known else jnp.append(end.mean, end.weights)
    return Peak(x, (x > 0).at[0].set(True), end.converged)
