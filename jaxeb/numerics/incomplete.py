"""Tails of the gamma and beta distributions, by quadrature on the log or logit scale.

JAX's incomplete gamma and beta functions are wrong in float32 at large shapes, and lack
derivatives in the shapes. These keep their relative accuracy and have derivatives of any order.

Throughout, z is measured from the mode: z = log(x/a) for x ~ Gamma(a), and z = logit x − log(a/b)
for x ~ Beta(a, b). `b=None` selects the gamma, which is the beta's limit as b grows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.numerics.stirling import HALF_LOG_TWO_PI, stirling_remainder

# By the float type's size: the fall in log density to integrate over, and the rule for it.
_RULES = {
    4: (15.0, np.polynomial.legendre.leggauss(11)),
    8: (33.0, np.polynomial.legendre.leggauss(26)),
}


def _logs(z: Array, a: Array, b: Array | None) -> tuple[Array, Array, Array]:
    """The log density, log x and log(1 − x), each less its value at the mode."""
    if b is None:
        return a * (z - jnp.expm1(jnp.minimum(z, 30))), z, jnp.zeros_like(z)
    # Measured from the rarer outcome, the two terms of the log density stay small.
    mirrored = a > b
    z, rarer = jnp.where(mirrored, -z, z), jnp.where(mirrored, b, a)
    common = -jnp.log1p(rarer / (a + b) * jnp.expm1(jnp.minimum(z, 40))) - jnp.maximum(z - 40, 0)
    rare = z + common
    density = rarer * z + (a + b) * common
    return density, jnp.where(mirrored, common, rare), jnp.where(mirrored, rare, common)


def log_density(z: Array, a: Array, b: Array | None = None) -> Array:
    """The log density of z."""
    return _logs(z, a, b)[0] + _log_height(a, b)


def _log_height(a: Array, b: Array | None) -> Array:
    if b is None:
        return 0.5 * jnp.log(a) - HALF_LOG_TWO_PI - stirling_remainder(1 / a)
    remainders = stirling_remainder(jnp.stack([1 / a, 1 / b, 1 / (a + b)]))
    return (
        0.5 * jnp.log(a / (a + b) * b)
        - HALF_LOG_TWO_PI
        - remainders[0]
        - remainders[1]
        + remainders[2]
    )


def tail_and_density(
    z: Array, a: Array, b: Array | None, side: Array | int
) -> tuple[Array, Array, Array]:
    """The probability below (`side` −1) or above (+1) z, the density, and the density's slope."""
    z, a = jnp.broadcast_arrays(z, a)
    b = b if b is None else jnp.broadcast_to(b, z.shape)
    inverse_b = jnp.zeros_like(a) if b is None else 1 / b
    below = z < jnp.log1p(1 / a) - jnp.log1p(inverse_b)
    outward = jnp.where(below, -1, 1).astype(z.dtype)
    inverse = jnp.where(below, 1 / a, inverse_b)

    # Integrating by parts twice adds 2 to the shape on the tail's side. The integrand then falls
    # steadily from z, however small the shapes.
    def log_integrand(point: Array, a: Array, b: Array | None) -> Array:
        density, log_x, log_rest = _logs(point, a, b)
        return density + 2 * jnp.where(below, log_x, log_rest)

    depth, (points, weights) = _RULES[z.dtype.itemsize]
    fixed_z, fixed_a, fixed_b = lax.stop_gradient((z, a, b))
    length = _distance_to_fall(
        lambda s: log_integrand(fixed_z + outward * s, fixed_a, fixed_b), depth, fixed_a, inverse_b
    )
    column = lambda x: x.astype(z.dtype).reshape(-1, *(1,) * z.ndim)
    height = _log_height(a, b)
    integrand = jnp.exp(
        log_integrand(z + outward * length * column((points + 1) / 2), a, b) + height
    )
    integral = length * jnp.sum(column(weights / 2) * integrand, axis=0)

    kernel, log_x, log_rest = _logs(z, a, b)
    density, ratio = jnp.exp(kernel + height), jnp.exp(jnp.where(below, log_x, log_rest))
    growth = 1 + inverse_b / (1 + a * inverse_b)
    tail = density * inverse + (density * ratio * inverse + growth * integral) / (1 + inverse)
    slope = -a * jnp.expm1(jnp.minimum(log_x, 30))
    return jnp.where(outward == side, tail, 1 - tail), density, density * slope


def _distance_to_fall(
    log_integrand: Callable[[Array], Array], depth: float, a: Array, inverse_b: Array
) -> Array:
    """Roughly how far it takes a concave function to fall by `depth`."""
    at = lambda s: jax.jvp(log_integrand, (s,), (jnp.ones_like(s),))
    top, slope = at(jnp.zeros_like(a))
    variance = 1 / (a + 1) + lax.stop_gradient(inverse_b / (1 + inverse_b))
    distance = depth / (jnp.sqrt(depth / 2 / variance + slope**2 / 4) + jnp.abs(slope) / 2)
    for _ in range(2):  # Newton's method, on logarithms of both the distance and the fall
        value, slope = at(distance)
        fall = top - value
        change = jnp.log(depth / fall) * fall / (-slope * distance)
        distance *= jnp.exp(jnp.where(jnp.abs(change) < 2, change, 0))
    return jnp.where(distance < jnp.inf, distance, 0)
