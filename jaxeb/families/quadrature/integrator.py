"""A likelihood and a prior with no closed form: the posterior from their log densities alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.base import Component
from jaxeb.families.quadrature.panels import POINTS_PER_PANEL, Panels
from jaxeb.model.predictor import centres, stretch
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.landmarks import contours, mode
from jaxeb.numerics.order import sort_few
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.base import Observation
from jaxeb.runtime.blocks import map_blocks

# Panels end where the likelihood, or the prior, has fallen this far from its peak.
_FALLS = (0.5, 2.0, 4.5, 8.0, 13.0, 20.0, 30.0)
_BRIDGE = 7  # panels between the two peaks, where the posterior lies if they disagree
POINTS_PER_UNIT = POINTS_PER_PANEL * (4 * len(_FALLS) + _BRIDGE)


class Joint(Pytree):
    """Likelihood times a filled-in prior, as a density on the link's scale."""

    data: Observation
    prior: Prior
    shift: Array
    scale: Array | None

    def log_prior(self, z: Array) -> Array:
        """The log prior density of each unit."""
        if self.scale is None:
            return self.prior.log_density_at(z, self.shift, self.data.link)
        return self.prior.log_density_stretched(z, self.shift, self.scale, self.data.link)

    def log(self, z: Array) -> Array:
        """The log joint density. Where a user's density is undefined it counts as 0."""
        value = jnp.where(self.data.observed, self.data.log_density(self.data.link.inverse(z)), 0)
        value += self.log_prior(z)
        return jnp.where(value < jnp.inf, value, -jnp.inf)


class Integrator(Pytree):
    """Units, and where their likelihoods lie, which no choice of prior changes."""

    units: Units
    peaks: Array
    marks: Array
    start: Array

    @classmethod
    def of(cls, units: Units, start: Array) -> Self:
        """`start` is near the prior's peak, on the link's scale."""
        data = lax.stop_gradient(units.data)
        peaks = data.normal_approximation()[0]
        marks = contours(lambda z: data.log_density(data.link.inverse(z)), peaks, _FALLS)
        return cls(units, peaks, marks, start)

    def thinned(self, most: int) -> Self:
        """At most this many of the observed units, evenly spaced."""
        observed = self.units.data.observed
        if len(observed) <= most:
            return self
        seen = jnp.cumsum(observed)
        ranks = (jnp.arange(most) * jnp.maximum(seen[-1] / most, 1)).astype(seen.dtype)
        chosen = jnp.minimum(jnp.searchsorted(seen, ranks, side="right"), len(seen) - 1)
        units, peaks = jax.tree.map(lambda x: x[chosen], (self.units, self.peaks))
        units = units._replace(data=units.data.only(ranks < seen[-1]))
        return type(self)(units, peaks, self.marks[:, chosen], self.start)

    def joint(self, prior: Prior) -> Joint:
        """The density under `prior`, moved and stretched for each unit."""
        # Units that share one prior share the search for its peak and its contours.
        shift, scale = centres(self.units, coef=prior.coef), stretch(self.units, prior.scale_coef)
        shift = shift if scale is None else jnp.broadcast_to(shift, scale.shape)
        return Joint(self.units.data, prior, shift, scale)

    def centre(self, prior: Prior) -> Array:
        """The peak of each unit's prior, on the link's scale."""
        joint = lax.stop_gradient(self.joint(prior))
        return mode(joint.log_prior, self.start + joint.shift)

    def summarise[Result](
        self, prior: Prior, summary: Callable[..., Result], *per_unit: Array
    ) -> Result:
        """`summary(self.posterior(prior), *per_unit)`, for a few units at a time."""

        def of_block(block: tuple[Any, ...]) -> Result:
            units, peaks, marks, *rest = block
            return summary(Integrator(units, peaks, marks.T, self.start).posterior(prior), *rest)

        return map_blocks(
            of_block, (self.units, self.peaks, self.marks.T, *per_unit), POINTS_PER_UNIT
        )

    def posterior(self, prior: Prior) -> Panels:
        """Each unit's posterior. Its `log_total` is the log marginal likelihood."""
        joint, data = self.joint(prior), self.units.data
        centre = self.centre(prior)
        own = contours(lax.stop_gradient(joint).log_prior, centre, _FALLS)
        own = jnp.broadcast_to(own, self.marks.shape)
        peaks = jnp.where(data.observed, self.peaks, centre)
        steps = jnp.linspace(0, 1, _BRIDGE + 1, dtype=data.dtype)[:, None]
        marks = jnp.where(data.observed, self.marks, centre)
        edges = jnp.concatenate([own, marks, centre + steps * (peaks - centre)])
        # A likelihood that never falls has contours at the end of the line, where θ overflows.
        digits = -math.log(jnp.finfo(data.dtype).eps) - 1
        span = 1e3 * (jnp.max(jnp.abs(own - centre), axis=0) + jnp.abs(peaks - centre))
        limits: dict[str, tuple[Array | float, Array | float]] = {
            "real": (centre - span, centre + span),
            "positive": (centre - 40, centre + 20),
            "probability": (-40, digits),
        }
        return Panels.of(joint, sort_few(jnp.clip(edges, *limits[data.domain])))


class Integrated(Component):
    """The posteriors under one prior, on the link's scale. Only a block of panels is ever held."""

    integrator: Integrator
    prior: Prior

    def moments(self) -> tuple[Array, Array]:
        return self.integrator.summarise(self.prior, Panels.moments)

    def mean_and_sd(self) -> tuple[Array, Array]:
        mean, variance = self.moments()
        return mean, safe_sqrt(variance)

    def tail_and_density(self, x: Array, side: Array | int) -> tuple[Array, Array, Array]:
        return self.integrator.summarise(self.prior, partial(Panels.tail_and_density, side=side), x)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self.tail_and_density(x, side)[0]

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return self.integrator.summarise(self.prior, lambda own: own.quantile(probability, side))

    def sample(self, key: Array) -> Array:
        like = self.integrator.peaks
        level = jax.random.uniform(key, like.shape, like.dtype, 1e-7, 1 - 1e-7)
        tail, side = jnp.minimum(level, 1 - level), jnp.where(level < 0.5, -1, 1).astype(like.dtype)
        return self.integrator.summarise(self.prior, Panels.quantile, tail, side)
