"""Tails and quantiles of the chi-square distribution, accurate at any degrees of freedom."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammainc, gammaincc, ndtri

from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.roots import find_root
from jaxeb.numerics.special import normal_tail_and_density

# Taylor coefficients in η of the first two terms of Temme's (1979) expansion, highest first.
_C0 = (-139 / 777600, 1 / 2835, 1 / 864, -2 / 135, 1 / 12, -1 / 3)
_C1 = (1 / 4860, -77 / 77760, 1 / 378, -1 / 288, -1 / 540)


def chi_square_tail(x: Array, df: Array, side: Array | int) -> Array:
    """P(X > x) for `side` = 1 and P(X < x) for −1. Differentiable in x only."""
    shape, positive = lax.stop_gradient(df) / 2, x > 0
    half = jnp.where(positive, x, 1) / 2
    # JAX's incomplete gamma function loses accuracy as the shape grows, and Temme's gains it.
    large = shape > (50 if x.dtype == jnp.float32 else 1e4)
    small_args = jnp.where(large, 1, shape), jnp.where(large, 1, half)
    direct = jnp.where(side > 0, gammaincc(*small_args), gammainc(*small_args))
    tail = jnp.where(large, _temme(shape, jnp.where(large, half, shape), side), direct)
    return jnp.where(positive, tail, side > 0)


def _temme(shape: Array, x: Array, side: Array | int) -> Array:
    excess = (x - shape) / shape
    near = jnp.abs(excess) < 0.25
    far_excess = jnp.where(near, 1, excess)
    # η²/2 = excess − log1p(excess), which cancels near 0.
    series = jnp.array([2 / (n + 2) for n in reversed(range(26))], x.dtype)
    ratio = jnp.polyval(series, -jnp.where(near, excess, 0))
    far_eta = jnp.sign(far_excess) * jnp.sqrt(2 * (far_excess - jnp.log1p(far_excess)))
    eta = jnp.where(near, excess * jnp.sqrt(ratio), far_eta)
    c0, c1 = (jnp.polyval(jnp.array(c, x.dtype), jnp.where(near, eta, 0)) for c in (_C0, _C1))
    u, v = 1 / far_excess, 1 / far_eta
    correction = jnp.where(near, c0 + c1 / shape, u - v + (v**3 - u**3 - u**2 - u / 12) / shape)
    tail, density = normal_tail_and_density(side * eta * jnp.sqrt(shape))
    return tail + side * density * correction * lax.rsqrt(shape)


def chi_square_quantile(probability: Array, df: Array, side: Array) -> Array:
    """The point with `probability` beyond it. Differentiable in the probability only."""

    def excess(log_x: Array, inputs: tuple[Array, ...]) -> Array:
        probability, df, side = inputs
        return jnp.log(chi_square_tail(jnp.exp(log_x), df, side) / probability)

    inputs = (probability, df, side)
    probability, df, side = lax.stop_gradient(inputs)
    width = lax.rsqrt(df / 2)

    def propose(log_x: Array) -> tuple[Array, Array, Array]:
        value, slope = jax.jvp(
            lambda t: excess(t, (probability, df, side)), (log_x,), (jnp.ones_like(log_x),)
        )
        step = -value / slope
        return step, side * value > 0, jnp.abs(step) < width * jnp.finfo(step.dtype).eps ** 0.5

    root = find_root(propose, jnp.log(df) - side * ndtri(probability) * width, 2.0)
    return jnp.exp(implicit_root(excess, root, inputs, jnp.isfinite(root)))
