"""Vectors under one prior covariance: their marginal likelihoods and their posteriors."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.numerics.factors import Covariance, cholesky, gram, product, transform, whitener
from jaxeb.numerics.linalg import diagonal
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.weighting import Weighting


class Marginal(Pytree):
    """One dataset's cleaned units under a prior covariance Γ: yᵢ ~ N(mean, Σᵢ + Γ).

    Attributes:
        whiteners: Fᵢ, where FᵢᵀFᵢ = (Σᵢ + Γ)⁻¹; 0 for an unobserved unit.
    """

    observed: Array
    noise: Covariance
    prior: Covariance
    whiteners: Array
    log_dets: Array

    @classmethod
    def of(cls, observed: Array, noise: Covariance, prior: Covariance) -> Self:
        """Factorise every unit's total covariance without forming it."""
        roots = jnp.concatenate([noise.root, jnp.broadcast_to(prior.root, noise.root.shape)], -1)
        whiteners, log_dets = whitener(noise.matrix + prior.matrix, roots)
        whiteners = jnp.where(observed[:, None, None], whiteners, 0)
        return cls(observed, noise, prior, whiteners, log_dets)

    def log_likelihoods(self, residuals: Array) -> Array:
        """Each unit's log density at yᵢ − mean; 0 if it is unobserved."""
        squares = jnp.sum(transform(self.whiteners, residuals) ** 2, axis=-1)
        constant = residuals.shape[-1] * math.log(2 * math.pi)
        return jnp.where(self.observed, -0.5 * (squares + self.log_dets + constant), 0)

    def stacked(self, weighting: Weighting) -> Array:
        """The whiteners, scaled so that their squares add up over all the units."""
        if weighting.weights is None:
            return self.whiteners
        return self.whiteners * safe_sqrt(weighting.weights)[:, None, None]

    def regress(self, y: Array, weighting: Weighting) -> tuple[Array, Array, Array]:
        """The weighted mean of y, a root of its covariance, and the log determinant of that."""
        whiteners = self.stacked(weighting)
        rows = whiteners.reshape(-1, y.shape[-1]).T
        factor, log_det = whitener(gram(rows), rows)
        mean, axes = jnp.zeros_like(y[0]), product(factor, rows)
        # The second round clears the rounding that a nearly singular covariance magnifies.
        for _ in range(2):
            whitened = transform(whiteners, y - mean).ravel()
            mean += transform(factor.T, transform(axes, whitened))
        return mean, factor.T, -log_det


class Conditional(Pytree):
    """θᵢ | yᵢ ~ N(mean + Γ(Σᵢ + Γ)⁻¹(yᵢ − mean), Γ(Σᵢ + Γ)⁻¹Σᵢ), at a known mean and Γ.

    Each coordinate is measured from the prior's mean or from y, whichever is the more precise, so
    that little cancels.

    Attributes:
        from_prior: Which coordinates are measured from the prior's mean.
        gain: The covariance of that difference with the whitened y.
    """

    marginal: Marginal
    from_prior: Array
    gain: Array

    @classmethod
    def of(cls, marginal: Marginal) -> Self:
        """The posteriors of the units of `marginal`."""
        noise, prior = marginal.noise.matrix, marginal.prior.matrix
        from_prior = (diagonal(prior) < diagonal(noise)) | ~marginal.observed[:, None]
        with_y = jnp.where(from_prior[..., None], prior, -noise)
        return cls(marginal, from_prior, product(with_y, marginal.whiteners.mT))

    def mean(self, y: Array, centre: Array, residuals: Array) -> tuple[Array, Array]:
        """The posterior means, as an origin and the distance from it."""
        distance = transform(self.gain, transform(self.marginal.whiteners, residuals))
        return jnp.where(self.from_prior, centre, y), distance

    def shrink(self, matrix: Array) -> Array:
        """Bᵢ · matrix, where Bᵢ = Σᵢ(Σᵢ + Γ)⁻¹ is the weight on the prior."""
        return self._unexplained(self.from_prior, matrix)

    def _unexplained(self, rows: Array, matrix: Array, sign: int = 1) -> Array:
        explained = product(self.gain, product(self.marginal.whiteners, matrix))
        return jnp.where(rows[..., None], matrix, 0) - sign * explained

    def _root(self, prior_root: Array, noise_root: Array) -> Array:
        by_noise = self._unexplained(~self.from_prior, noise_root, sign=-1)
        return jnp.concatenate([self.shrink(prior_root), by_noise], axis=-1)

    def cov(self) -> Array:
        """The posterior covariances."""
        noise, prior, rows = self.marginal.noise, self.marginal.prior, self.from_prior[..., None]
        before = jnp.where(rows == rows.mT, jnp.where(rows, prior.matrix, noise.matrix), 0)
        # The difference has the derivatives, even at a singular Γ. The root has the digits.
        difference = before - gram(self.gain)
        value = gram(lax.stop_gradient(self)._root(*lax.stop_gradient((prior.root, noise.root))))
        return value + (difference - lax.stop_gradient(difference))

    def errors(self, key: Array) -> Array:
        """A draw of each θ less its posterior mean."""
        noise, prior = self.marginal.noise, self.marginal.prior
        root = self._root(cholesky(prior.matrix)[0], cholesky(noise.matrix)[0])
        return transform(root, jax.random.normal(key, root[:, 0].shape, root.dtype))
