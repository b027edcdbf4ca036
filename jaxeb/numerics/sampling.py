"""Draws for which JAX's own samplers are slow, or lose variance at large means."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.incomplete import tail_and_density
from jaxeb.numerics.special import polynomial

# Above this variance the skew-corrected normal is closer to the truth than float32 rejection.
_LARGE_VARIANCE = 2000.0


def poisson(key: Array, mean: Array) -> Array:
    """Poisson draws as floats. A mean that is not a finite, non-negative number gives NaN."""
    mean = lax.stop_gradient(mean)
    ok = (mean >= 0) & (mean < jnp.inf)
    exact = jax.random.poisson(key, jnp.where(ok & (mean < _LARGE_VARIANCE), mean, 0))
    return jnp.where(ok, _unless_large(key, exact.astype(mean.dtype), mean, mean, 1), jnp.nan)


def binomial(key: Array, trials: Array, p: Array) -> Array:
    """Binomial draws as floats."""
    trials, p = lax.stop_gradient((trials, p))
    rarer = jnp.minimum(p, 1 - p)
    mean = trials * rarer
    variance = mean * (1 - rarer)
    # JAX's sampler also fails with very many trials. If the variance is small even so, successes
    # are rare, and a Poisson draw has the right variance to within 0.2%.
    many = trials > 1e6
    exact = jax.random.binomial(
        key, jnp.where(many | ~(trials > 0), 0, trials), jnp.nan_to_num(rarer), dtype=p.dtype
    )
    count = _unless_large(
        key, jnp.where(many, poisson(key, mean), exact), mean, variance, 1 - 2 * rarer
    )
    return jnp.where(rarer >= 0, jnp.where(p > 0.5, trials - count, count), jnp.nan)


def _unless_large(
    key: Array, exact: Array, mean: Array, variance: Array, skew: Array | int
) -> Array:
    z = jax.random.normal(key, mean.shape, mean.dtype)
    approximate = jnp.round(mean + jnp.sqrt(variance) * z + skew * (z * z - 1) / 6)
    return jnp.where(variance < _LARGE_VARIANCE, exact, approximate)


def log_gamma(key: Array, shape: Array) -> Array:
    """Draws of log(x/shape) for x ~ Gamma(shape), with unbiased derivatives.

    x is a draw with a shape greater by 1, times a power of a uniform one, so no shape is too small.
    """
    draw_key, power_key = jax.random.split(key)
    larger = shape + 1
    score = _marsaglia_tsang(draw_key, lax.stop_gradient(larger))
    # As the shape moves, a draw keeps the probability of its nearer tail. At large shapes that
    # moves the score by less than the rounding in the tail's derivative.
    tail = lambda x, given: tail_and_density(_at_score(x, given[0]), given[0], None, given[1])[0]
    moves = larger < jnp.finfo(shape.dtype).eps ** (-2 / 3)
    score = implicit_root(tail, score, (larger, jnp.where(score < 0, -1, 1)), moves)
    power = jax.random.exponential(power_key, shape.shape, shape.dtype)
    return _at_score(score, larger) + jnp.log1p(1 / shape) - power / shape


def _at_score(score: Array, shape: Array) -> Array:
    """log(x/shape), for the x whose cube root has this nearly normal score."""
    return jnp.log1p(-1 / (3 * shape)) + 3 * jnp.log1p(score / jnp.sqrt(9 * shape - 3))


def _marsaglia_tsang(key: Array, shape: Array) -> Array:
    """Scores from Marsaglia and Tsang's (2000) rejection sampler, for shapes of 1 or more."""

    def propose(state: tuple[Array, int]) -> tuple[Array, int]:
        kept, count = state
        normal_key, uniform_key = jax.random.split(jax.random.fold_in(key, count))
        score = jax.random.normal(normal_key, shape.shape, shape.dtype)
        t = score / jnp.sqrt(9 * shape - 3)
        # What is left of log(1 + t) after three terms of its series.
        series = -(t**4) * polynomial([1 / n for n in range(4, 12)], -t)
        rest = jnp.where(jnp.abs(t) < 0.05, series, jnp.log1p(t) - t + t**2 / 2 - t**3 / 3)
        level = jax.random.uniform(uniform_key, shape.shape, shape.dtype)
        # A shape that is not a number is never refused, so the loop ends.
        refused = (t <= -1) | (level >= jnp.exp((3 * shape - 1) * rest))
        return jnp.where((kept > -jnp.inf) | refused, kept, score), count + 1

    start = (jnp.full_like(shape, -jnp.inf), 0)
    return lax.while_loop(lambda s: jnp.min(s[0], initial=0) == -jnp.inf, propose, start)[0]
