"""Telling a real trend in precision from standard errors that were computed from the estimates.

A proportion's se grows with the proportion, noise included. A trend in that se would explain the
noise away, and its intervals would be far too short.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.numerics.linalg import (
    matmul,
    ridged_root,
    solve,
)
from jaxeb.numerics.weighting import Weighting

_DF = 8  # of the errors that both stories are scored with
_SHARES = np.exp(np.linspace(-5, 0.5, 10))  # the prior's variances to try, over the estimates'
_SLOPES = np.linspace(-0.9, 0.9, 7)  # the log scale's, for each sd of log se


def tie_evidence(
    estimate: Array, centre: Array, se: Array, log_se: Array, weighting: Weighting
) -> tuple[Array, Array]:
    """Whether the data show a tie, and 1 if they leave room for one, or else 0.

    Two stories compete. In one, θ depends on se. In the other it does not, and se is some other
    se times a function of the estimate. `log_se` is centred.
    """
    count = weighting.count(se.dtype)
    gaps = jnp.where(weighting.used, estimate - centre, 0)
    gaps -= weighting.average(gaps)
    size = 1.25 * weighting.average(jnp.abs(gaps)) + 1e-30
    y, se = gaps / size, jnp.clip(se / size, 1e-4, 1e4)
    variance = weighting.average(log_se**2) + 1e-20

    bent = jnp.arcsinh(y)
    tied = _fitted(jnp.stack([1 + 0 * y, bent, bent**2]), log_se, 1 + 0 * y, weighting)
    left = weighting.average((log_se - tied) ** 2) / variance
    x, no_trend = log_se * lax.rsqrt(variance), jnp.zeros_like(y)
    slopes = jnp.asarray(_SLOPES, y.dtype)
    stories = jnp.append(slopes, 0), jnp.arange(len(slopes) + 1) == len(slopes)

    def height(story: tuple[Array, Array]) -> Array:
        slope, is_tie = story
        own_se, column = jnp.where(is_tie, se * jnp.exp(-tied), se), jnp.where(is_tie, no_trend, x)
        at = lambda share: _height(y, column, own_se**2 + share * jnp.exp(2 * slope * x), weighting)
        return jnp.max(lax.map(at, jnp.asarray(_SHARES, y.dtype)))

    heights = lax.map(height, stories)
    log_odds = heights[-1] - count / 2 * jnp.log(left + 1e-6) - jnp.max(heights[:-1])
    # A real trend in the scale can mimic skewed noise, so that story must win by more.
    is_possible = log_odds > -3 - count / 25
    is_tie = (log_odds > 3 + count / 100) | is_possible & _follows_size(estimate, log_se, weighting)
    cramped = lambda least: _is_cramped(y, se, x, weighting.only(x > least))
    is_tie |= lax.map(cramped, jnp.array([0.4, 1.2], y.dtype)).any()
    return is_tie, is_possible.astype(y.dtype)


def _is_cramped(y: Array, se: Array, x: Array, noisy: Weighting) -> Array:
    """Whether these units agree better than their standard errors allow, which no θ can cause."""
    squares = (y - _fitted(jnp.stack([1 + 0 * x, x]), y, se**-2, noisy)) ** 2 / se**2
    df = jnp.maximum(noisy.count(y.dtype) - 2, 1)
    # Wilson and Hilferty's cube root of a chi-square is nearly normal.
    score = (jnp.cbrt(noisy.total(squares) / df) - 1 + 2 / (9 * df)) * jnp.sqrt(4.5 * df)
    return (score < -2.4) & (df > 1)


def _fitted(columns: Array, values: Array, weights: Array, weighting: Weighting) -> Array:
    weights = weighting.terms(weights)
    root = ridged_root(columns, weights, weighting.used)
    return matmul(columns.T, solve(root, matmul(columns, weights * values)))


def _height(y: Array, x: Array, variances: Array, weighting: Weighting) -> Array:
    """The log likelihood of a line through y, with these variances."""
    squares = (y - _fitted(jnp.stack([1 + 0 * x, x]), y, 1 / variances, weighting)) ** 2
    terms = jnp.log(variances) + (_DF + 1) * jnp.log1p(squares / variances / (_DF - 1))
    return -weighting.total(terms) / 2


def _follows_size(estimate: Array, log_se: Array, weighting: Weighting) -> Array:
    """Whether no estimate is negative, and se grows as its square root, as a count's does."""
    positive = weighting.only(estimate > 0)
    logs = jnp.log(jnp.where(positive.used, estimate, 1))
    logs -= positive.average(logs)
    squares = positive.total(logs**2) + 1e-20
    slope = positive.total(logs * log_se) / squares
    sd = jnp.sqrt(positive.average((log_se - slope * logs) ** 2) / squares)
    return ~jnp.any(weighting.used & (estimate < 0)) & (jnp.abs(slope - 0.45) < 0.12 + 2 * sd)
