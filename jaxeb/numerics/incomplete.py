"""Tails of the gamma and beta distributions, by quadrature on the log or logit scale.

JAX's incomplete gamma and beta functions are wrong in float32 at large shapes, and lack
derivatives in the shapes. These keep their relative accuracy and have derivatives of any order.

Throughout, z is measured from the mode: z = log(x/a) for x ~ Gamma(a), and z = logit x − log(a/b)
for x ~ Beta(a, b). `b=None` selects the gamma, which is the beta's limit as b grows.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.polynomial.legendre import leggauss

from jaxeb.numerics.special import polynomial
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI, stirling_remainder

# By the float type's size: the fall in log density to integrate over, and the rule for it.
_RULES = {4: (13.0, leggauss(9)), 8: (33.0, leggauss(26))}


def _expm1(z: Array) -> Array:
    """As `jnp.expm1`, which XLA builds from three transcendental functions; this needs one."""
    terms = 7 if z.dtype == jnp.float32 else 13
    near = jnp.abs(z) < 0.4
    series = polynomial([1 / math.factorial(n + 1) for n in range(terms)], jnp.where(near, z, 0))
    return jnp.where(near, z * series, jnp.exp(z) - 1)


def _logs(z: Array, a: Array, b: Array | None) -> tuple[Array, Array, Array]:
    """The log density, log x and log(1 − x), each less its value at the mode."""
    if b is None:
        return a * (z - _expm1(jnp.minimum(z, 30))), z, jnp.zeros_like(z)
    # Measured from the rarer outcome, the two terms of the log density stay small.
    mirrored = a > b
    z, rarer = jnp.where(mirrored, -z, z), jnp.where(mirrored, b, a)
    common = -jnp.log1p(rarer / (a + b) * _expm1(jnp.minimum(z, 40))) - jnp.maximum(z - 40, 0)
    rare = z + common
    density = rarer * z + (a + b) * common
    return density, jnp.where(mirrored, common, rare), jnp.where(mirrored, rare, common)


def log_density(z: Array, a: Array, b: Array | None = None) -> Array:
    """The log density of z."""
    return _logs(z, a, b)[0] + _log_height(a, b)


def _log_height(a: Array, b: Array | None) -> Array:
    if b is None:
        return 0.5 * jnp.log(a) - HALF_LOG_TWO_PI - stirling_remainder(1 / a)
    remainder = stirling_remainder(1 / (a + b)) - stirling_remainder(1 / b)
    return _log_height(a, None) + 0.5 * jnp.log(b / (a + b)) + remainder


def tail_and_density(
    z: Array, a: Array, b: Array | None, side: Array | int
) -> tuple[Array, Array, Array]:
    """The probability below (`side` −1) or above (+1) z, the density, and the density's slope."""
    z, a = jnp.broadcast_arrays(z, a)
    b = b if b is None else jnp.broadcast_to(b, z.shape)
    kernel, log_x, log_rest = _logs(z, a, b)
    height = _log_height(a, b)
    density, excess = jnp.exp(kernel + height), _expm1(jnp.minimum(log_x, 30))
    slope = -a * excess

    # The integral runs outwards. Integrating by parts twice first adds 2 to that side's shape, so
    # the integrand falls steadily however small the shapes are.
    inverse_b, inverse_sum = (0.0, 0.0) if b is None else (1 / b, 1 / (a + b))
    below = slope * (1 + 2 * inverse_sum) > 2 * a * inverse_sum - 1  # x < (a + 1)/(a + b + 2)
    outward, inverse = jnp.where(below, -1, 1).astype(z.dtype), jnp.where(below, 1 / a, inverse_b)

    def log_integrand(point: Array, a: Array, b: Array | None) -> Array:
        kernel, log_x, log_rest = _logs(point, a, b)
        return kernel + 2 * jnp.where(below, log_x, log_rest)

    depth, (points, weights) = _RULES[z.dtype.itemsize]
    fixed_z, fixed_a, fixed_b = lax.stop_gradient((z, a, b))
    variance = lax.stop_gradient(1 / (a + 1) + inverse_b / (1 + inverse_b))
    along = lambda distance: log_integrand(fixed_z + outward * distance, fixed_a, fixed_b)
    length = _distance_to_fall(along, depth, variance)
    column = lambda x: x.astype(z.dtype).reshape(-1, *(1,) * z.ndim)
    logs = log_integrand(z + outward * length * column((points + 1) / 2), a, b) + height
    integral = length * jnp.sum(
        jnp.where(length > 0, column(weights / 2) * jnp.exp(logs), 0), axis=0
    )

    ratio = jnp.exp(jnp.where(below, log_x, log_rest))
    shifted = density * ratio * inverse + (1 + inverse_sum) * integral
    tail = density * inverse + shifted / (1 + inverse)
    return jnp.where(outward == side, tail, 1 - tail), density, density * slope


def _distance_to_fall(function: Callable[[Array], Array], depth: float, variance: Array) -> Array:
    """Roughly how far it takes a concave function to fall by `depth`."""
    at = lambda distance: jax.jvp(function, (distance,), (jnp.ones_like(distance),))
    top, slope = at(jnp.zeros_like(variance))
    distance = depth / (jnp.sqrt(depth / 2 / variance + slope**2 / 4) + jnp.abs(slope) / 2)
    for _ in range(2):  # Newton's method, on logarithms of both the distance and the fall
        value, slope = at(distance)
        fall = top - value
        change = jnp.log(depth / fall) * fall / (-slope * distance)
        distance *= jnp.exp(jnp.where(jnp.abs(change) < 2, change, 0))
    return jnp.where(distance < jnp.inf, distance, 0)
