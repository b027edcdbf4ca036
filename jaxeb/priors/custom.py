"""A likelihood and a prior with no closed form: the posterior from their log densities alone."""

import math
from collections.abc import Callable
from typing import Self, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.numerics.blocks import map_blocks
from jaxeb.numerics.landmarks import contours, mode, sort_few
from jaxeb.numerics.linalg import matmul
from jaxeb.observations.base import Observation
from jaxeb.posteriors.panels import Panels
from jaxeb.priors.base import Prior
from jaxeb.priors.regression import Units

Result = TypeVar("Result")

# Panels end where the likelihood, or the prior, has fallen this far from its peak.
_FALLS = (0.5, 2.0, 4.5, 8.0, 13.0, 20.0, 30.0)
_BRIDGE = 7  # panels between the two peaks, where the posterior lies if they disagree


class Joint(Pytree):
    """Likelihood times a filled-in prior, as a density on the link's scale."""

    data: Observation
    prior: Prior
    shift: Array

    def log_prior(self, z: Array) -> Array:
        """The log prior density of each unit."""
        return self.prior.log_density_at(z, self.shift, self.data.link)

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
        peaks = data.rough()[0]
        marks = contours(lambda z: data.log_density(data.link.inverse(z)), peaks, _FALLS)
        return cls(units, peaks, marks, start)

    def joint(self, prior: Prior) -> Joint:
        """The density under `prior`, moved by the covariates and the offset."""
        data, covariates, offset = self.units.data, self.units.covariates, self.units.offset
        # Units that share one prior share the search for its peak and its contours.
        shift = jnp.zeros(1, data.dtype) if offset is None else offset
        return Joint(
            data,
            prior,
            shift if covariates is None else shift + matmul(covariates, prior.given["coef"]),
        )

    def centre(self, prior: Prior) -> Array:
        """The peak of each unit's prior, on the link's scale."""
        joint = lax.stop_gradient(self.joint(prior))
        return mode(joint.log_prior, self.start + joint.shift)

    def summarise(self, prior: Prior, summary: Callable[[Panels], Result]) -> Result:
        """`summary(self.posterior(prior))`, for a few units at a time."""

        def of_block(block: tuple[Units, Array, Array]) -> Result:
            units, peaks, marks = block
            return summary(Integrator(units, peaks, marks.T, self.start).posterior(prior))

        return map_blocks(of_block, (self.units, self.peaks, self.marks.T), rows=64)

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
