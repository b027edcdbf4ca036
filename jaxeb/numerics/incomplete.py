"""Tails of the gamma and beta distributions, by quadrature on the log or logit scale.

JAX's incomplete gamma and beta functions are wrong in float32 at large shapes, and lack
derivatives in the shapes. These keep their relative accuracy and have derivatives of any order.

Throughout, z is measured from the mode: z = log(x/a) for x ~ Gamma(a), and z = logit x − log(a/b)
for x ~ Beta(a, b). `b=None` selects the gamma, which is the beta's limit as b grows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from scipy.special import roots_jacobi

from jaxeb.numerics.special import expm1, log1p, normal_tail_and_density
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI, stirling_remainder
from jaxeb.runtime.loops import select


def _rule(points: int, power: float) -> np.ndarray:
    """Rows of node and weight on [0, 1], for a function that falls roughly like (1 − u)^power."""
    nodes, weights = roots_jacobi(points, power, 0)
    return np.column_stack([nodes + 1, weights / (1 - nodes) ** power]) / 2


# By the float type's size: the fall in log density to integrate over, and `_rule`'s arguments.
_RULES = {4: (18.0, 6, 10), 8: (36.0, 24, 4)}


def relative_logs(z: Array, a: Array, b: Array | None) -> tuple[Array, Array, Array]:
    """The log density, log x and log(1 − x), each less its value at the mode."""
    if b is None:
        return a * (z - expm1(jnp.minimum(z, 30))), z, jnp.zeros_like(z)
    # Measured from the rarer outcome, the two terms of the log density stay small.
    mirrored = a > b
    z, rarer = jnp.where(mirrored, -z, z), jnp.where(mirrored, b, a)
    common = -jnp.log1p(rarer / (a + b) * expm1(jnp.minimum(z, 40))) - jnp.maximum(z - 40, 0)
    rare = z + common
    density = rarer * z + (a + b) * common
    return density, jnp.where(mirrored, common, rare), jnp.where(mirrored, rare, common)


def log_density(z: Array, a: Array, b: Array | None = None) -> Array:
    """The log density of z."""
    return relative_logs(z, a, b)[0] + _log_height(a, b)


def _log_height(a: Array, b: Array | None) -> Array:
    if b is None:
        return 0.5 * jnp.log(a) - HALF_LOG_TWO_PI - stirling_remainder(1 / a)
    remainder = stirling_remainder(1 / (a + b)) - stirling_remainder(1 / b)
    return _log_height(a, None) + 0.5 * jnp.log(b / (a + b)) + remainder


def rough_quantile(score: Array, a: Array) -> Array:
    """The gamma's z with this normal score: Wilson and Hilferty's, or a bound for small shapes."""
    cube_root = jnp.maximum(score / (3 * jnp.sqrt(a)) - 1 / (9 * a), -1)
    bound = jnp.log(normal_tail_and_density(-score)[0] * jnp.sqrt(2 * math.pi * a + 1)) / a - 1
    return jnp.maximum(3 * jnp.log1p(cube_root), bound)


def tail_and_density(
    z: Array, a: Array, b: Array | None, side: Array | int
) -> tuple[Array, Array, Array]:
    """The probability below (`side` −1) or above (+1) z, the density, and the density's slope."""
    outward, log_height, ratio, slope = _outer_tail(z, a, b)
    density = jnp.exp(log_height)
    tail = density * ratio
    return jnp.where(outward == side, tail, 1 - tail), density, density * slope


def log_tail_and_density(
    z: Array, a: Array, b: Array | None, side: Array | int
) -> tuple[Array, Array, Array]:
    """The logs of the first two, accurate where they would underflow, and the second's slope."""
    outward, log_height, ratio, slope = _outer_tail(z, a, b)
    outer = log_height + jnp.log(ratio)
    return jnp.where(outward == side, outer, jnp.log1p(-jnp.exp(outer))), log_height, slope


@jax.jit
def _outer_tail(z: Array, a: Array, b: Array | None) -> tuple[Array, Array, Array, Array]:
    """The side away from the mode; the log density; the tail over the density; the log's slope."""
    z, a = jnp.broadcast_arrays(z, a)
    b = b if b is None else jnp.broadcast_to(b, z.shape)
    kernel, log_x, log_rest = relative_logs(z, a, b)
    height = _log_height(a, b)
    x_ratio, rest_ratio = jnp.exp(jnp.minimum(log_x, 30)), jnp.exp(log_rest)
    inverse_b, inverse_sum = (0.0, 0.0) if b is None else (1 / b, 1 / (a + b))

    # The integral runs outwards. Integrating by parts twice first adds 2 to that side's shape, so
    # the integrand falls steadily however small the shapes are.
    below = a * x_ratio * (1 + 2 * inverse_sum) < a + 1  # x < (a + 1)/(a + b + 2)
    outward, inverse = jnp.where(below, -1, 1).astype(z.dtype), jnp.where(below, 1 / a, inverse_b)
    if b is None:
        integrand = _Integrand(outward, a + 2 * below, a * x_ratio, None)
    else:  # measured from the outcome that is rarer at z
        x, rest = a * inverse_sum * x_ratio, b * inverse_sum * rest_ratio
        rarer = select(x < rest, (outward, a + 2 * below, x), (-outward, b + 2 * ~below, rest))
        integrand = _Integrand(*rarer, a + b + 2)

    depth, points, power = _RULES[z.dtype.itemsize]
    rule = _rule(points, power)
    variance = lax.stop_gradient(1 / (a + 1) + inverse_b / (1 + inverse_b))
    length = _distance_to_fall(lax.stop_gradient(integrand), depth, variance)

    def add(total: Array, node: Array) -> tuple[Array, None]:
        return total + node[1] * jnp.exp(integrand(length * node[0])), None

    integral = length * lax.scan(add, jnp.zeros_like(z), jnp.asarray(rule, z.dtype), unroll=3)[0]

    ratio = jnp.where(below, x_ratio, rest_ratio)
    shifted = ratio * (inverse + (1 + inverse_sum) * ratio * integral)
    slope = -a * expm1(jnp.minimum(log_x, 30))
    return outward, kernel + height, inverse + shifted / (1 + inverse), slope


class _Integrand(NamedTuple):
    """The change in a gamma or beta log density at some distance from the point `x`."""

    direction: Array
    shape: Array
    x: Array
    total: Array | None

    def __call__(self, distance: Array) -> Array:
        move = self.direction * distance
        growth = self.x * expm1(jnp.minimum(move, 40))
        fall = growth if self.total is None else self.total * log1p(growth)
        return self.shape * move - fall


def _distance_to_fall(function: _Integrand, depth: float, variance: Array) -> Array:
    """Roughly how far it takes a concave function to fall from 0 by `depth`."""
    at = lambda distance: jax.jvp(function.__call__, (distance,), (jnp.ones_like(distance),))
    _, slope = at(jnp.zeros_like(variance))
    distance = depth / (jnp.sqrt(depth / 2 / variance + slope**2 / 4) + jnp.abs(slope) / 2)
    # One of Newton's steps, on logarithms of both the distance and the fall.
    value, slope = at(distance)
    change = jnp.log(-depth / value) * value / (slope * distance)
    distance *= jnp.exp(jnp.where(jnp.abs(change) < 2, change, 0))
    return jnp.where(distance < jnp.inf, distance, 0)
