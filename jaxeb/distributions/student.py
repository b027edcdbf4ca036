"""Student's t distribution, exactly and as a mixture of normals."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.numerics import incomplete
from jaxeb.numerics.sampling import log_gamma
from jaxeb.numerics.special import expm1
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI, stirling_remainder

# By the float type's size: how many nodes, and the fall in log density that they reach.
_RULES = {4: (20, 20.0), 8: (48, 36.0)}


def log_t_density(t: Array, df: Array) -> Array:
    """The log density, with no loss of digits at large `df`."""
    height = df / 2 * jnp.log1p(1 / df) - 0.5 - HALF_LOG_TWO_PI
    height += stirling_remainder(2 / (df + 1)) - stirling_remainder(2 / df)
    return height - (df + 1) / 2 * jnp.log1p(jnp.clip(t, -1e18, 1e18) ** 2 / df)


def precision_nodes(df: Array) -> tuple[Array, Array]:
    """t is a normal whose precision is χ²/df. Give values of its variance, and their weights.

    Both have a new first axis, which ends with the largest variance. This is the trapezoid rule in
    the log precision, with steps that lengthen into the tail.
    """
    count, fall = _RULES[df.dtype.itemsize]
    steps = np.linspace(0, 1, count, dtype=df.dtype).reshape(-1, *(1,) * df.ndim)
    above, below = 1.4 * fall / df, 2 * fall / df
    highest = jnp.log1p(above + jnp.sqrt(2 * above))
    lowest = -jnp.minimum(jnp.sqrt(below * (2 + below)), 30)
    logs = highest + (lowest - highest) * steps * (0.55 + 0.45 * steps**2)
    weights = jnp.exp(df / 2 * (logs - expm1(logs))) * (0.55 + 1.35 * steps**2)
    return jnp.exp(-logs), weights / jnp.sum(weights, axis=0)


def log_two_sided_tail(t: Array, df: Array) -> Array:
    """log P(|T| > |t|). t² has the F distribution, whose logarithm is a beta's logit."""
    log_square = 2 * jnp.log(jnp.where(t != 0, jnp.abs(t), 1))
    shapes = jnp.full_like(t, 0.5), jnp.where(t != 0, df, 1) / 2
    return jnp.where(t != 0, incomplete.log_tail_and_density(log_square, *shapes, 1)[0], 0)


class StandardT(Distribution):
    """Student's t. Its sd counts as 1, so that a raw estimate's is its standard error."""

    df: Array

    def mean_and_sd(self) -> tuple[Array, Array]:
        return jnp.zeros_like(self.df), jnp.ones_like(self.df)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        half = jnp.exp(log_two_sided_tail(jnp.clip(x, -1e15, 1e15), self.df)) / 2
        half = jnp.where(jnp.isinf(x), 0, half)
        return jnp.where(side * x > 0, half, 1 - half)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        log_square = LogGammaOrLogitBeta(0 * self.df, 0 * self.df + 0.5, self.df / 2)
        middle = probability == 0.5
        found = log_square.quantile(jnp.where(middle, 0.5, 2 * probability), 1, near)
        return jnp.where(middle, 0, side * jnp.exp(found / 2))

    def sample(self, key: Array) -> Array:
        normal_key, key = jax.random.split(key)
        noise = jax.random.normal(normal_key, self.df.shape, self.df.dtype)
        return noise * jnp.exp(-log_gamma(key, self.df / 2) / 2)
