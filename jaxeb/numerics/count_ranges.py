"""The probability that a Poisson or negative binomial count lies in a range."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics import incomplete
from jaxeb.runtime.promotion import promoting


def log_between(
    log_mean: Array, low: Array, high: Array, shape: Array | None = None
) -> tuple[Array, Array, Array]:
    """log P(low ≤ count ≤ high), its derivative in `log_mean`, and minus its second.

    The count is Poisson, or negative binomial if it has a `shape`. `high` may be `inf`.
    """
    log_mean, low, high = jnp.broadcast_arrays(log_mean, *lax.stop_gradient((low, high)))
    # A count is n or more just when the n-th event's waiting time, a gamma, is short enough.
    real = jnp.stack([low > 0, high < jnp.inf])
    edges = jnp.where(real, jnp.stack([low, high + 1]), 1)
    z = jnp.clip(log_mean - jnp.log(edges), -60, 25)
    # Subtract the two tails that are smaller.
    side = jnp.where(~real[0] | real[1] & (z[0] + z[1] > 0), 1, -1)
    tails, log_densities, slopes = incomplete.log_tail_and_density(z, edges, shape, side)
    larger, smaller = (jnp.where(side > 0, tails[j], tails[1 - j]) for j in (1, 0))
    ratio = jnp.exp(jnp.where(real.all(axis=0), jnp.minimum(smaller - larger, -1e-6), -jnp.inf))
    value = larger + jnp.log1p(-ratio)
    rates = jnp.where(real, jnp.exp(jnp.minimum(log_densities - value, 40)), 0)
    slope = rates[0] - rates[1]
    return value, slope, slope**2 - (rates[0] * slopes[0] - rates[1] * slopes[1])


@jax.custom_jvp
def poisson_between(log_mean: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The first two of `log_between`, with derivatives that are far cheaper to compile."""
    return log_between(log_mean, low, high)[:2]


@poisson_between.defjvp
@promoting
def _poisson_between_jvp(primals: Any, tangents: Any) -> Any:
    (log_mean, low, high), change = primals, tangents[0]
    value, slope = poisson_between(*primals)
    return (value, slope), (slope * change, -log_between(log_mean, low, high)[2] * change)
