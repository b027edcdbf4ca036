"""What a fit remembers of a multivariate normal prior, and the posteriors that follow."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.conjugate.learner import FittedConjugate
from jaxeb.families.conjugate.methods import with_known_spread
from jaxeb.families.multivariate.posteriors import Conditional, Marginal
from jaxeb.families.multivariate.prior import MultivariateNormalPrior
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.model.learner import FittedPrior, Intervals
from jaxeb.model.units import Units
from jaxeb.numerics.factors import Covariance, gram, product, transform
from jaxeb.numerics.linalg import diagonal
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.multivariate_normal import (
    MultivariateNormal,
    correlated_noise,
)
from jaxeb.observations.normal import Normal

_MISSING = 1e3  # times the variance of the precise units, the prior's included


def vectors_of(units: Units) -> MultivariateNormal:
    """The units' data, with their type known."""
    assert isinstance(units.data, MultivariateNormal)
    return units.data


def _present(variances: Array, weighting: Weighting) -> Array:
    """Which units hold one coordinate. A missing one has a huge variance and a made-up value."""
    least, where = lax.top_k(-jnp.where(weighting.used, variances, jnp.inf), min(3, len(variances)))
    # One or two very precise units don't set the scale.
    enough = jnp.cumsum(weighting.counts(variances.dtype)[where]) >= 3
    precise = -jnp.max(jnp.where(enough, least, least[-1]))
    return weighting.used & (variances <= _MISSING * precise)


class FittedMultivariate(FittedPrior, stored_as="multivariate fit"):
    """A mean, as `origin + shift`, a covariance Γ, and their errors.

    Attributes:
        mean_root: A root of the covariance of an estimated mean.
        cov_errors: Under "adm", Γ's error is basis · Σ zₚ cov_errorsₚ · basisᵀ, for standard z.
        prior: The prior as it was given.
    """

    origin: Array
    shift: Array
    between: Covariance
    mean_root: Array | None
    basis: Array | None
    cov_errors: Array | None
    prior: MultivariateNormalPrior

    def without_data(self) -> Self:
        return self._replace(origin=self.origin + self.shift, shift=jnp.zeros_like(self.shift))

    def _conditional(self, units: Units) -> tuple[Conditional, Array]:
        """The posteriors if the prior were known, and y less its mean."""
        data = vectors_of(units)
        marginal = Marginal.of(data.observed, Covariance.of(data.cov), self.between)
        residuals = jnp.where(data.observed[:, None], data.y - self.origin - self.shift, 0)
        return Conditional.of(marginal), residuals

    def _pulls(self, conditional: Conditional, residuals: Array, basis: Array) -> Array:
        """An error in Γ moves a posterior mean by B · basis · error · pull."""
        whiteners = conditional.marginal.whiteners
        return transform(product(whiteners, basis).mT, transform(whiteners, residuals))

    def _cov(self, conditional: Conditional, residuals: Array) -> Array:
        cov = conditional.cov()
        if self.mean_root is not None:
            cov += gram(conditional.shrink(self.mean_root))
        if self.basis is not None and self.cov_errors is not None:
            pulls, errors = self._pulls(conditional, residuals, self.basis), self.cov_errors
            pairs = jnp.einsum("pab,pce->abce", errors, errors, precision="highest")
            outer = pulls[:, :, None] * pulls[:, None]
            moved = jnp.einsum("abce,ibe->iac", pairs, outer, precision="highest")
            shrunk = conditional.shrink(self.basis)
            cov += product(product(shrunk, moved), shrunk.mT)
        return cov

    @property
    def requested(self) -> MultivariateNormalPrior:
        return self.prior

    def centre(self, units: Units) -> Array:
        return jnp.broadcast_to(self.origin + self.shift, units.data.raw.shape)

    def posterior(self, units: Units) -> Distribution:
        conditional, residuals = self._conditional(units)
        origin, distance = conditional.mean(units.data.raw, self.centre(units), residuals)
        variance = diagonal(self._cov(conditional, residuals))
        unit = lax.stop_gradient(jnp.sqrt(jnp.where(variance > 0, variance, 1)))
        return Affine(Gaussian(distance / unit, variance / unit / unit), origin, unit)

    def cov(self, units: Units) -> Array:
        cov = self._cov(*self._conditional(units))
        return cov / 2 + cov.mT / 2

    def shrinkage(self, units: Units) -> Array:
        identity = jnp.eye(len(self.origin), dtype=self.origin.dtype)
        return diagonal(self._conditional(units)[0].shrink(identity))

    def log_marginal(self, units: Units) -> Array:
        conditional, residuals = self._conditional(units)
        return conditional.marginal.log_likelihoods(residuals)

    def sample(self, key: Array, units: Units) -> Array:
        conditional, residuals = self._conditional(units)
        origin, distance = conditional.mean(units.data.raw, self.centre(units), residuals)
        own_key, mean_key, cov_key = jax.random.split(key, 3)
        distance += conditional.errors(own_key)
        if self.mean_root is not None:
            error = correlated_noise(mean_key, gram(self.mean_root), self.origin.shape)
            distance += conditional.shrink(error[:, None])[..., 0]
        if self.basis is not None and self.cov_errors is not None:
            z = jax.random.normal(cov_key, (len(self.cov_errors), 1, 1), distance.dtype)
            pulls = self._pulls(conditional, residuals, self.basis)
            moved = transform(jnp.sum(z * self.cov_errors, axis=0), pulls)
            distance += transform(conditional.shrink(self.basis), moved)
        return origin + distance

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        data, mean, cov = vectors_of(training), self.origin + self.shift, self.between.matrix
        total = diagonal(data.cov) + diagonal(cov)
        present = jax.vmap(_present, (1, None))(total, training.weighting)
        unit = jnp.exp(Weighting(present, training.weights).average(jnp.log(total).T) / 2)
        # In these units: sums of two coordinates above the diagonal, and differences below it.
        identity = jnp.eye(len(mean), dtype=mean.dtype)
        signs = 2 * jnp.triu(jnp.ones_like(identity)) - 1
        contrasts = (identity[:, None] + signs[..., None] * identity) / (2 * unit)
        along = lambda contrast, used: self._along(
            data.only(used), training.weights, contrast, tail
        )
        scalar = jax.vmap(jax.vmap(along))(contrasts, present[:, None] & present)

        intervals = {}
        if self.mean_root is not None:
            margin = -ndtri(tail) * safe_sqrt(jnp.sum(self.mean_root**2, axis=1))
            _, lower, upper = (jnp.diagonal(x) * unit for x in scalar["mean"])
            limits = jnp.where(self.pooled, jnp.stack([mean - margin, mean + margin]), 0)
            limits += jnp.where(self.pooled, 0, jnp.stack([lower, upper]))
            intervals["mean"] = (mean, limits[0], limits[1])
        if self.prior.cov is None:
            own = jnp.where(self.pooled, jnp.stack(scalar["variance"]), 0)
            below, above = own[0] - own[1], own[2] - own[0]

            def margin_from(of_sum: Array, of_difference: Array) -> Array:
                """Zou and Donner's (2008) rule for the difference of two estimates."""
                squares = jnp.triu(of_sum**2) + jnp.triu(of_difference.T**2, 1)
                return safe_sqrt(squares + jnp.triu(squares, 1).T) * jnp.outer(unit, unit)

            lower, upper = cov - margin_from(below, above), cov + margin_from(above, below)
            lower = jnp.where(identity > 0, own[1] * unit * unit, lower)  # 0 stays exactly 0
            intervals["cov"] = (
                jnp.where(self.pooled, cov, jnp.where(identity > 0, jnp.inf, identity)),
                jnp.where(self.pooled, lower, jnp.where(identity > 0, 0 * identity, -jnp.inf)),
                jnp.where(self.pooled, upper, jnp.inf),
            )
        return intervals

    def _along(
        self, data: MultivariateNormal, weights: Array | None, contrast: Array, tail: Array
    ) -> Intervals:
        """The scalar model's intervals for contrast · θ, which hold even where Γ is singular."""
        variance_of = lambda cov: jnp.sum(transform(cov, contrast) * contrast, axis=-1)
        y = jnp.sum(contrast * (data.y if self.prior.mean is None else data.y - self.origin), -1)
        se = jnp.sqrt(jnp.maximum(variance_of(data.cov), jnp.finfo(y.dtype).eps ** 3))
        units = Units(Normal(y, se=se, where=data.observed), weights=weights)
        prior = NormalPrior(mean=None if self.prior.mean is None else jnp.zeros_like(tail))
        likelihood = prior.likelihood(units)
        spread = jnp.maximum(variance_of(self.between.matrix), 0) / likelihood.model.scale**2
        estimate = with_known_spread(likelihood, spread, "reml", self.pooled)
        learned = FittedConjugate(self.pooled, prior, likelihood.model, estimate)
        return learned.hyperparameters(units, tail)
