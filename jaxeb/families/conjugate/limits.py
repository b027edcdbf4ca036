"""Intervals for a conjugate prior's coefficients and spread."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.distributions.gamma_beta import chi_square
from jaxeb.distributions.mixture import Family
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.conjugate.averaging import mix
from jaxeb.families.conjugate.likelihood import Likelihood, Node
from jaxeb.families.conjugate.methods import Estimate, spread_with_pearson
from jaxeb.families.conjugate.objectives import ProfileLikelihood
from jaxeb.model.predictor import Design
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.interpolation import equal_tailed_limits
from jaxeb.numerics.roots import find_root
from jaxeb.numerics.special import safe_sqrt


class _Coefficients(Family):
    """The natural coefficients less their values at the peak, each in its own `unit`."""

    design: Design
    peak: Node
    unit: Array

    def at(self, node: Node) -> Gaussian:
        coef, root = node.coef, node.coef_root
        if node.step is not None and node.blur is not None:
            coef, root = coef + jnp.sqrt(1 - node.blur**2) * node.step, node.blur * root
        mean = self.design.natural(coef - self.peak.coef) / self.unit
        return Gaussian(
            mean, jnp.sum((self.design.natural(root.T) / self.unit[:, None]) ** 2, axis=1)
        )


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
    sides = jnp.array([-1, 1], tail.dtype)
    distribution = mix(estimate, family, observed=jnp.array(False))
    margins = lax.map(lambda side: distribution.quantile(tail, side, near), sides)
    known = pooled
    if likelihood.has_pivot:
        df = likelihood.residual_df
        residual_sd = safe_sqrt(likelihood.pearson(peak.spread) / jnp.maximum(df, 1))
        unweighted = sides[:, None] * _student_quantile(tail, df) * residual_sd * near[1]
        margins, known = jnp.where(pooled, margins, unweighted), pooled | (df > 0)
    limits = model.user_coefficients(peak.coef) + model.scale * unit * margins
    return jnp.where(known, limits, sides[:, None] * jnp.inf)


def _student_quantile(tail: Array, df: Array) -> Array:
    """Exact for 1 and 2 degrees of freedom, and conservative for more."""
    two = (1 - 2 * tail) * lax.rsqrt(2 * tail * (1 - tail))
    return jnp.where(df > 1, two, 1 / jnp.tan(jnp.pi * tail))


def spread_limits(likelihood: Likelihood, estimate: Estimate, tail: Array) -> tuple[Array, Array]:
    """Posterior quantiles under "bayes". Otherwise confidence limits.

    Those are the Q-profile's (Viechtbauer, 2007) where it is exact, else the profile likelihood's.
    """
    if estimate.nodes is not None and estimate.weights is not None:
        log_spreads = jnp.log(lax.stop_gradient(estimate.nodes.spread))
        lower, upper = jnp.exp(equal_tailed_limits(log_spreads, estimate.weights, tail))
        return lower, upper

    def pivot_limit(side: Array) -> Array:
        null = chi_square(jnp.maximum(likelihood.residual_df, 1))
        target = jnp.exp(null.quantile(tail, -side, null.mean_and_sd()))
        return spread_with_pearson(likelihood, target)

    profile_limit = partial(
        _profile_limit, ProfileLikelihood(likelihood, False), estimate.peak.spread, tail
    )
    limit = pivot_limit if likelihood.has_pivot else profile_limit
    lower, upper = lax.map(limit, jnp.array([-1, 1], tail.dtype))
    # Only Paule and Mandel's estimate is sure to lie between the pivot's limits.
    return jnp.minimum(lower, estimate.peak.spread), jnp.maximum(upper, estimate.peak.spread)


def _profile_limit(profile: ProfileLikelihood, spread: Array, tail: Array, side: Array) -> Array:
    """Where the profile likelihood is a chi-square's worth below its value at `spread`."""
    peak = jnp.log1p(spread / profile.likelihood.floor)
    inputs = (profile, profile.value(peak) - ndtri(tail) ** 2 / 2)
    constant, peak = lax.stop_gradient((inputs, peak))
    end = jnp.where(side < 0, *constant[0].ranges()[1])
    free = _above_cut(end, constant) < 0

    def propose(x: Array) -> tuple[Array, Array, Array]:
        excess = _above_cut(x, constant)
        target = x - excess / constant[0].slope(x)
        between = (side * (target - peak) > 0) & (side * (end - target) >= 0)
        step = jnp.where(between, target, jnp.where(excess > 0, x + end, x + peak) / 2) - x
        return step, side * excess > 0, between & (excess**2 < jnp.finfo(x.dtype).eps ** 0.6)

    start = jnp.where(side < 0, peak / 2, jnp.minimum(peak + 1, end))
    root = implicit_root(_above_cut, find_root(propose, start, 100.0, done=~free), inputs, free)
    return jnp.where(free, profile.spread(root), jnp.where(side < 0, 0, jnp.inf))


def _above_cut(x: Array, inputs: tuple[ProfileLikelihood, Array]) -> Array:
    return inputs[0].value(x) - inputs[1]
