"""Learning a prior by quadrature, when the observation or the prior is the user's own."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.status import Status, status_of
from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import Unlinked
from jaxeb.distributions.mixture import Family, Mixture, draw_index
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.quadrature.integrator import POINTS_PER_UNIT, Integrated, Integrator
from jaxeb.families.quadrature.search import (
    QuadratureObjective,
    error_root,
    find_peak,
    level_and_scatter,
    log_total,
    mean_height,
)
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.learner import FittedPrior, Intervals, Learner, Options, register
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.numerics.cubature import MOST_LATTICE_AXES, cubature
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.profiles import natural_axes
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.base import Observation
from jaxeb.runtime.blocks import one_at_a_time
from jaxeb.runtime.loops import batch_max, remembered


class QuadratureLearner(Learner):
    """The fallback, for a pair with no closed form."""

    merges: ClassVar[bool] = True

    def methods(self, prior: Prior) -> tuple[str, ...]:
        return tuple(method for method in prior.methods if method in ("bayes", "ml"))

    def learn(
        self, prior: Prior, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, Prior, Array]:
        """Climb to a local maximum; under "bayes", integrate around it as well."""
        data, (level, scatter) = units.data, level_and_scatter(units)
        working, pooled = prior, jnp.array(True)
        if prior.spread_name and prior.given_spread is not None:
            # Quadrature needs a prior of some width, and no pooling needs no prior.
            pooled = prior.given_spread < jnp.inf
            least = jnp.finfo(data.dtype).eps * (scatter**2 + 1e-2 * level**2)
            working = prior._replace(
                **{prior.spread_name: jnp.where(pooled, jnp.maximum(prior.given_spread, least), 1)}
            )

        coordinates = Coordinates.of(working, units, level, scatter)
        objective = QuadratureObjective(
            coordinates, Integrator.of(units, level), options.hyperprior, method == "bayes"
        )
        if not coordinates.size:
            nothing = jnp.zeros(0, data.dtype)
            known = FittedByQuadrature(pooled, coordinates, nothing, nothing > 0)
            return known, prior, jnp.int32(Status.OK)

        needed = coordinates.size + (2 if objective.bayes and options.hyperprior is None else 0)
        too_few = units.count < needed
        search = partial(find_peak, options.optimizer)
        x, free, converged = one_at_a_time(search, lax.stop_gradient(objective), scatter, too_few)
        x = implicit_maximum(mean_height, x, objective, free)
        status = status_of(too_few, converged, ~free.all())
        learned = FittedByQuadrature(pooled & ~too_few, coordinates, x, free)
        filled = prior._replace(**coordinates.fields(x))
        return _with_points(learned, objective) if objective.bayes else learned, filled, status


register(Observation, Prior, QuadratureLearner())


def _with_points(
    learned: "FittedByQuadrature", objective: QuadratureObjective
) -> "FittedByQuadrature":
    """Add a cubature over the hyperparameters' posterior."""
    ones, root = jnp.ones_like(learned.x), error_root(objective, learned.x, learned.free)
    peak, constant = lax.stop_gradient((learned.x, objective))
    if len(peak) > MOST_LATTICE_AXES:
        effects = constant.coordinates.effects(root, constant.integrator.units)
        root = matmul(natural_axes(effects), root)
    at = lambda x: constant.count * mean_height(x, constant)
    lines = lambda distances: lax.map(at, peak + distances[:, None] * root)
    rule = cubature(3 * ones[0], 0.9 * ones, 9 * ones, ones[0], fine=False)
    steps, volumes = remembered(rule.following(lines, ones).placed())
    points = peak + matmul(steps, root)
    logs = (
        objective.count * lax.map(jax.checkpoint(lambda x: mean_height(x, objective)), points)
        + volumes
    )
    learned = learned._replace(root=root, points=points, weights=_normalised(logs))
    prior, units = objective.coordinates.prior, objective.integrator.units
    if objective.hyperprior is not None or prior.given_spread is not None:
        return learned
    spreads = jax.vmap(lambda x: objective.coordinates.filled(x).given_spread)(points)
    noise = lax.stop_gradient(units.data).normal_approximation()[1] ** 2
    logs += jax.vmap(lambda x: prior.simple_reference_ratio(x, noise, units.weighting))(spreads)
    return learned._replace(reference_weights=_normalised(logs))


def _normalised(logs: Array) -> Array:
    return jax.nn.softmax(jnp.where(jnp.isnan(logs), -jnp.inf, logs))


class _Posteriors(Family):
    coordinates: Coordinates
    integrator: Integrator

    def at(self, x: Array) -> Integrated:
        return Integrated(self.integrator, self.coordinates.filled(x))

    def moments(self, x: Array) -> tuple[Array, Array, Array]:
        """θ's mean and variance, and whether that is finite."""
        moments = lambda posterior: posterior.moments_of(self.integrator.units.data.link.inverse)
        return self.integrator.summarise(self.coordinates.filled(x), moments)


class _Moments(Family):
    """θ's moments, measured from `anchor`."""

    posteriors: _Posteriors
    anchor: Array

    def at(self, x: Array) -> Gaussian:
        mean, variance, _ = self.posteriors.moments(x)
        return Gaussian(mean - self.anchor, variance)


class FittedByQuadrature(FittedPrior, stored_as="quadrature fit"):
    """The peak `x` and, under "bayes", a root of its covariance and weighted `points` around it.

    Attributes:
        free: Which coordinates of `x` are not held at a bound.
        reference_weights: The points' weights for unseen units, under the default hyperprior.
    """

    coordinates: Coordinates
    x: Array
    free: Array
    root: Array | None = None
    points: Array | None = None
    weights: Array | None = None
    reference_weights: Array | None = None

    values_per_draw: ClassVar[int] = POINTS_PER_UNIT

    def _family(self, units: Units) -> _Posteriors:
        return _Posteriors(self.coordinates, Integrator.of(units, self.coordinates.origin))

    def _mix(self, family: Any, observed: Array) -> Mixture:
        assert self.weights is not None
        heavy = lambda weights: jnp.where(weights > 1e-6, weights, 0)
        weights, others = jax.tree.map(heavy, (self.weights, self.reference_weights))
        used = weights > 0 if others is None else weights + others > 0
        points = jnp.where(used[:, None], self.points, self.x)  # type: ignore[arg-type]
        reach = jnp.ones_like(weights)
        return Mixture(family, points, weights, reach, jnp.array(True), others, observed)

    @property
    def requested(self) -> Prior:
        return self.coordinates.prior

    def centre(self, units: Units) -> Array:
        centre = self._family(units).integrator.centre(self.coordinates.filled(self.x))
        return jnp.broadcast_to(units.data.link.inverse(centre), units.data.shape)

    def posterior(self, units: Units) -> Distribution:
        family, link = self._family(units), units.data.link
        linked: Distribution = family.at(self.x)
        mean, variance, finite = family.moments(self.x)
        sd = safe_sqrt(variance)
        if self.weights is not None:
            anchor = lax.stop_gradient(mean)
            excess, sd = self._mix(_Moments(family, anchor), units.data.observed).mean_and_sd()
            linked, mean = self._mix(family, units.data.observed), anchor + excess
        return Unlinked(
            linked,
            jnp.where(finite, mean, self.centre(units)),
            jnp.where(finite, sd, jnp.inf),
            link,
        )

    def shrinkage(self, units: Units) -> Array:
        raise ValueError("`shrinkage` is a weight on the prior, which only a conjugate pair has.")

    def log_marginal(self, units: Units) -> Array:
        return self._family(units).integrator.summarise(self.coordinates.filled(self.x), log_total)

    def sample(self, key: Array, units: Units) -> Array:
        choice, key = jax.random.split(key)
        family, observed = self._family(units), units.data.observed

        def draw(weights: Array | None) -> Array:
            x = self.x if weights is None else self.points[draw_index(choice, weights)]  # type: ignore[index]
            return units.data.link.inverse(family.at(x).sample(key))

        seen = draw(self.weights)
        if self.reference_weights is None:
            return seen
        unseen = lambda: draw(self.reference_weights)
        return jnp.where(observed, seen, lax.cond(batch_max(~observed.all()), unseen, lambda: seen))

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        """Wald limits, on the scale of each field's link."""
        if not self.x.size:
            return {}
        likelihood = QuadratureObjective(
            self.coordinates, Integrator.of(training, self.coordinates.origin), None, False
        )
        root = error_root(likelihood, self.x, self.free) if self.root is None else self.root
        return self.coordinates.wald_limits(self.x, root, tail, self.pooled)
