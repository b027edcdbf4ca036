"""The multivariate normal prior, and the posteriors that it gives."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, Shape, broadcast, shape_of
from jaxeb.core.checks import Check
from jaxeb.core.pytree import Pytree
from jaxeb.numerics.factors import Covariance, cholesky, gram, product, transform, whitener
from jaxeb.numerics.linalg import diagonal
from jaxeb.observations.base import Observation
from jaxeb.observations.multivariate_normal import (
    MultivariateNormal,
    correlated_noise,
    covariance_checks,
    require_square,
    unbounded,
)
from jaxeb.priors.base import Prior
from jaxeb.priors.regression import Units


class MultivariateNormalPrior(Prior):
    """θᵢ ~ N(mean, cov), for `MultivariateNormal` data.

    A field left as `None` is estimated. The default method, `"adm"`, counts the error in the
    estimated `cov`, so that intervals cover; it needs d + 3 units, or d + 2 if `mean` is given.
    `"reml"` and `"ml"` plug an estimate in.

    Args:
        mean: Shape `(..., d)`, or a scalar for all coordinates.
        cov: The covariance between units, `(..., d, d)`. It may be singular.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.MultivariateNormal([[4.0, 2.0]], cov=[[1, 0], [0, 1]])
        >>> fit = eb.fit(data, eb.MultivariateNormalPrior(mean=0.0, cov=[[1, 1], [1, 1]]))
        >>> fit.mean.round(3)
        Array([[2., 2.]], dtype=float32)
    """

    mean: Array | None
    cov: Array | None

    observation: ClassVar[type[Observation]] = MultivariateNormal
    methods: ClassVar[tuple[str, ...]] = ("adm", "reml", "ml")
    field_ndim: ClassVar[dict[str, int]] = {"mean": 1, "cov": 2}

    def __init__(self, *, mean: ArrayLike | None = None, cov: ArrayLike | None = None) -> None:
        if cov is not None:
            shape = shape_of("cov", cov)
            require_square(cov, shape[-1] if shape else 1)
        self._store(mean=mean, cov=cov)

    def checks(self) -> list[Check]:
        checks, remedy = [], "Leave it as None to have it estimated."
        if self.mean is not None:
            finite = jnp.isfinite(self.mean)
            checks.append(Check("mean", finite, f"it must be finite. {remedy}", self.mean))
        if self.cov is not None:
            checks += covariance_checks(self.cov, unbounded(self.cov), remedy, definite=False)
        return checks

    def searches(self, units: Units, method: str) -> bool:
        return self.cov is None

    def matched_to(self, units: Units) -> Self:
        prior, shape = super().matched_to(units), units.data.raw.shape
        if units.covariates is not None or units.offset is not None:
            raise ValueError(
                "`covariates` and `offset` are for scalar θ. Subtract known centres from `y`, and "
                "add them back after."
            )
        if prior.cov is not None:
            require_square(prior.cov, shape[-1])
        if prior.mean is None:
            return prior
        remedy = "Give one value per coordinate."
        return prior._replace(mean=broadcast("mean", prior.mean, shape[:-2] + shape[-1:], remedy))

    def sample(self, key: Array, shape: Shape) -> Array:
        """Draws of θ for units of this shape. The result has one more axis, of coordinates."""
        mean, cov = self.given["mean"], self.given["cov"]
        return mean + correlated_noise(key, cov, (*shape, cov.shape[-1]))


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

    def regress(self, y: Array) -> tuple[Array, Array, Array]:
        """The weighted mean of y, a root of its covariance, and the log determinant of that."""
        rows = self.whiteners.reshape(-1, y.shape[-1]).T
        factor, log_det = whitener(gram(rows), rows)
        mean, axes = jnp.zeros_like(y[0]), product(factor, rows)
        # The second round clears the rounding that a nearly singular covariance magnifies.
        for _ in range(2):
            whitened = transform(self.whiteners, y - mean).ravel()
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
