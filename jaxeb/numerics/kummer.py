"""Kummer's integral by Gauss-Legendre quadrature, for ratios of incomplete gamma functions."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# By the float type's size: the nodes, and how far the integrand's logarithm is followed down.
_RULES = {4: (12, 15.0), 8: (28, 32.0)}
# Each integration by parts raises the power of v, which shortens the integrand's long tail.
_PARTS = 6


def inverse_kummer(c: Array, z: Array) -> Array:
    """1/K, where K = ∫₀¹ vᶜ exp(z(1 − v)) dv, for scalars c > 0 and z ≥ 0.

    It is accurate relative to z + 1/K, the sum in which it appears: a gamma variable of shape c and
    rate z, cut off at 1, has mean c/(z + 1/K).
    """
    count, depth = _RULES[z.dtype.itemsize]
    points, weights = (x.astype(z.dtype) for x in np.polynomial.legendre.leggauss(count))
    m = c + (_PARTS + 1)
    # Beyond this, 1/K is lost in z's rounding. So the peak is never far from v = 1.
    highest = lax.stop_gradient(m + jnp.sqrt(2 * depth * m) + depth)
    z = jnp.where(z < highest, z, highest)

    # In t = −log v the integrand is exp(−mt + z(1 − e⁻ᵗ)), and 1 − e⁻ᵗ ≤ 2t/(2 + t) bounds its end.
    b = 2 * (m - z) - depth
    half = lax.stop_gradient(2 * depth / (b + jnp.sqrt(b * b + 8 * depth * m)))
    t = half * (1 + points)
    integral = half * jnp.sum(weights * jnp.exp(-m * t - z * jnp.expm1(-t)))
    for step in range(_PARTS, 0, -1):
        integral = (1 + z * integral) / (c + step)
    return 1 / integral
