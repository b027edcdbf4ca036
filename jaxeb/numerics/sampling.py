"""Draws of counts that stay right at large means, where JAX's own samplers lose variance."""

import jax
import jax.numpy as jnp
from jax import Array, lax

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
