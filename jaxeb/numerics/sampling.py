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
    z = _marsaglia_tsang(draw_key, lax.stop_gradient(larger))
    # As the shape moves, a draw keeps the probability of its nearer tail.
    tail = lambda z, given: tail_and_density(z, given[0], None, given[1])[0]
    z = implicit_root(tail, z, (larger, jnp.where(z < 0, -1, 1)), jnp.isfinite(z))
    power = jax.random.exponential(power_key, shape.shape, shape.dtype)
    return z + jnp.log1p(1 / shape) - power / shape


def _marsaglia_tsang(key: Array, shape: Array) -> Array:
    """Marsaglia and Tsang's (2000) rejection sampler, for shapes of 1 or more, on a whole array."""
    d = shape - 1 / 3

    def propose(state: tuple[Array, int]) -> tuple[Array, int]:
        kept, count = state
        normal_key, uniform_key = jax.random.split(jax.random.fold_in(key, count))
        t = jax.random.normal(normal_key, d.shape, d.dtype) / jnp.sqrt(9 * d)
        log = jnp.log1p(t)
        # What is left of log(1 + t) after three terms of its series.
        series = -(t**4) * polynomial([1 / n for n in range(4, 12)], -t)
        rest = jnp.where(jnp.abs(t) < 0.05, series, log - t + t**2 / 2 - t**3 / 3)
        chance = jnp.exp(3 * d * rest)
        # A shape that is not a number is never refused, so the loop ends.
        refused = (t <= -1) | (jax.random.uniform(uniform_key, d.shape, d.dtype) >= chance)
        new = jnp.where(refused, -jnp.inf, jnp.nan_to_num(log))
        return jnp.where(kept > -jnp.inf, kept, new), count + 1

    start = (jnp.full_like(d, -jnp.inf), 0)
    log, _ = lax.while_loop(lambda s: jnp.min(s[0], initial=0) == -jnp.inf, propose, start)
    return jnp.log1p(-1 / (3 * shape)) + 3 * log
