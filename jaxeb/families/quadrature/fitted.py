"""What a fit by quadrature remembers, and the posteriors that follow."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import Unlinked
from jaxeb.distributions.mixture import Family, Mixture, draw_index, draw_seen_and_unseen
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.quadrature.integrator import POINTS_PER_UNIT, Integrated, Integrator
from jaxeb.families.quadrature.search import (
    QuadratureObjective,
    error_root,
    log_total,
)
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.learner import FittedPrior, Intervals
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.special import safe_sqrt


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
        raise ValueError(
            "`shrinkage` is a weight on the prior, which a fit by quadrature does not have."
        )

    def log_marginal(self, units: Units) -> Array:
        return self._family(units).integrator.summarise(self.coordinates.filled(self.x), log_total)

    def sample(self, key: Array, units: Units) -> Array:
        choice, key = jax.random.split(key)
        family, observed = self._family(units), units.data.observed

        def draw(weights: Array | None) -> Array:
            x = self.x if weights is None else self.points[draw_index(choice, weights)]  # type: ignore[index]
            return units.data.link.inverse(family.at(x).sample(key))

        return draw_seen_and_unseen(draw, self.weights, self.reference_weights, observed)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        """Wald limits, on the scale of each field's link."""
        if not self.x.size:
            return {}
        likelihood = QuadratureObjective(
            self.coordinates, Integrator.of(training, self.coordinates.origin), None, False
        )
        root = error_root(likelihood, self.x, self.free) if self.root is None else self.root
        return self.coordinates.wald_limits(self.x, root, tail, self.pooled)
