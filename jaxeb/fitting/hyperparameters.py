"""Intervals for a conjugate prior's coefficients and spread."""

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.fitting.methods import Estimate, spread_with_pearson
from jaxeb.numerics.interpolation import equal_tailed_limits
from jaxeb.numerics.special import safe_sqrt
from jaxeb.posteriors.base import Distribution
from jaxeb.posteriors.gamma_beta import chi_square
from jaxeb.posteriors.mixture import Family, Mixture
from jaxeb.posteriors.normal import Gaussian
from jaxeb.priors.conjugate import Likelihood, Node
from jaxeb.priors.regression import Design


class _Coefficients(Family):
    """The natural coefficients less their values at the peak, each in its own `unit`."""

    design: Design
    peak: Node
    unit: Array

    def at(self, node: Node) -> Gaussian:
        mean = self.design.natural(node.coef - self.peak.coef) / self.unit
        root = self.design.natural(node.coef_root.T) / self.unit[:, None]
        return Gaussian(mean, jnp.sum(root**2, axis=1))


def coefficient_limits(
    likelihood: Likelihood, estimate: Estimate, pooled: Array, tail: Array
) -> Array:
    """Lower and upper limits, of shape `(2, r)`.

    They are posterior quantiles under "bayes", and Wald limits under a plug-in method. With too
    few units to learn the spread, they are those of unweighted least squares.
    """
    model, peak = likelihood.model, estimate.peak
    if not peak.coef.size:
        return jnp.zeros((2, 0), tail.dtype)
    unit = lax.stop_gradient(jnp.max(jnp.abs(model.design.natural(peak.coef_root.T)), axis=1))
    unit = jnp.where(unit > 0, unit, 1)
    family = _Coefficients(model.design, peak, unit)
    near = family.at(peak).mean_and_sd()
    distribution: Distribution = family.at(peak)
    if estimate.weights is not None:
        ones = jnp.ones_like(estimate.weights)
        distribution = Mixture(family, estimate.nodes, estimate.weights, ones, jnp.array(True))

    sides = jnp.array([-1, 1], tail.dtype)
    margins = lax.map(lambda side: distribution.quantile(tail, side, near), sides)
    df = likelihood.residual_df
    residual_sd = safe_sqrt(likelihood.pearson(peak.spread) / jnp.maximum(df, 1))
    unweighted = sides[:, None] * _student_quantile(tail, df) * residual_sd * near[1]
    limits = model.user_coefficients(peak.coef) + model.scale * unit * jnp.where(
        pooled, margins, unweighted
    )
    return jnp.where(pooled | (df > 0), limits, sides[:, None] * jnp.inf)


def _student_quantile(tail: Array, df: Array) -> Array:
    """Exact for 1 and 2 degrees of freedom, and conservative for more."""
    two = (1 - 2 * tail) * lax.rsqrt(2 * tail * (1 - tail))
    return jnp.where(df > 1, two, 1 / jnp.tan(jnp.pi * tail))


def spread_limits(likelihood: Likelihood, estimate: Estimate, tail: Array) -> tuple[Array, Array]:
    """Posterior quantiles under "bayes". Otherwise the Q-profile limits (Viechtbauer, 2007)."""
    if estimate.nodes is not None and estimate.weights is not None:
        log_spreads = jnp.log(lax.stop_gradient(estimate.nodes.spread))
        lower, upper = jnp.exp(equal_tailed_limits(log_spreads, estimate.weights, tail))
        return lower, upper

    def limit(side: Array) -> Array:
        null = chi_square(jnp.maximum(likelihood.residual_df, 1))
        return spread_with_pearson(
            likelihood, jnp.exp(null.quantile(tail, side, null.mean_and_sd()))
        )

    lower, upper = lax.map(limit, jnp.array([1, -1], tail.dtype))
    # Only Paule and Mandel's estimate is sure to lie between those limits.
    return jnp.minimum(lower, estimate.peak.spread), jnp.maximum(upper, estimate.peak.spread)
