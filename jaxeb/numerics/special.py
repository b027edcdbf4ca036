"""Special functions that keep their relative accuracy in float32, and their derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import scipy.special

from jaxeb.runtime.promotion import promoting


def polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Horner's rule, lowest power first. Unlike `jnp.polyval` it has no loop, so it fuses."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@jax.jit
def expm1(x: Array) -> Array:
    """As `jnp.expm1`, which XLA builds from three transcendental functions; this needs one."""
    terms = 7 if x.dtype == jnp.float32 else 13
    near = jnp.abs(x) < 0.4
    series = polynomial([1 / math.factorial(n + 1) for n in range(terms)], jnp.where(near, x, 0))
    return jnp.where(near, x * series, jnp.exp(x) - 1)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """As `jnp.log1p`, in half its time on a CPU. Near 0 it is 2 atanh(x/(2 + x))."""
    s = x / (2 + x)
    terms = 4 if x.dtype == jnp.float32 else 10
    series = s * polynomial([2 / (2 * n + 1) for n in range(terms)], s * s)
    return jnp.where(jnp.abs(x) < 0.25, series, jnp.log(1 + x))


log1p.defjvps(lambda dx, _, x: dx / (1 + x))


def safe_sqrt(x: Array) -> Array:
    """The square root, with value and derivative 0 at and below 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1/x, whose derivatives never form the powers of x that overflow. x may be `inf`."""
    return 1 / x


reciprocal.defjvps(lambda dx, _, x: -reciprocal(x) * (reciprocal(x) * dx))


@jax.custom_jvp
def logarithm(x: Array) -> Array:
    """log x, whose derivatives are as safe as those of `reciprocal`."""
    return jnp.log(x)


logarithm.defjvps(lambda dx, _, x: dx * reciprocal(x))


@jax.custom_jvp
def shares(a: Array, b: Array) -> tuple[Array, Array]:
    """a/(a + b) and b/(a + b), each to full relative accuracy. a may be `inf`."""
    inverse = 1 / (a + b)
    return jnp.where(a == jnp.inf, 1, a * inverse), b * inverse


@shares.defjvp
@promoting
def _shares_jvp(primals: Any, tangents: Any) -> Any:
    (a, b), (da, db) = primals, tangents
    first, second = shares(a, b)
    change = reciprocal(a + b) * (second * da - first * db)
    return (first, second), (change, -change)


@jax.custom_jvp
def normal_tail_and_density(z: Array) -> tuple[Array, Array]:
    """P(Z > z) and the density at z of a standard normal, which share one exponential."""
    density = jnp.exp(-0.5 * z * z) * (2 * math.pi) ** -0.5
    t = _MILLS_SCALE / (_MILLS_SCALE + jnp.abs(z))
    smaller = density * t * polynomial(_mills_polynomial(z.dtype.itemsize), 2 * t - 1)
    return jnp.where(z > 0, smaller, 1 - smaller), density


@normal_tail_and_density.defjvp
def _normal_tail_jvp(primals: Any, tangents: Any) -> Any:
    (z,), (dz,) = primals, tangents
    tail, density = normal_tail_and_density(z)
    return (tail, density), (-density * dz, -z * density * dz)


_MILLS_SCALE = 3.5


@functools.cache
def _mills_polynomial(itemsize: int) -> list[float]:
    """Mills's ratio over t, as a polynomial in 2t − 1, where t = c/(c + z) maps z ≥ 0 to (0, 1]."""

    def ratio(x: Any) -> Any:
        t = (x + 1) / 2
        z = _MILLS_SCALE / t - _MILLS_SCALE
        return math.sqrt(math.pi / 2) * scipy.special.erfcx(z / math.sqrt(2)) / t

    series = np.polynomial.chebyshev.chebinterpolate(ratio, 8 if itemsize == 4 else 22)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def with_two_derivatives(function: Callable[[Array], Array], x: Array) -> tuple[Array, ...]:
    """The value, slope and curvature of a function that acts on each element alone."""
    along = lambda f, x: jax.jvp(f, (x,), (jnp.ones_like(x),))
    (value, slope), (_, bend) = along(lambda x: along(function, x), x)
    return value, slope, bend
