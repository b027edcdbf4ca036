"""Natural cubic splines, in the basis that R's `ns` uses."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.numerics.linalg import matmul


def natural_spline(x: Array, knots: Array) -> Array:
    """The basis at points between the increasing `knots`' ends, of shape `(len(knots) − 1, n)`.

    With a constant, it spans the cubic splines whose second derivative is 0 at both ends.
    """
    x, knots = ((v - knots[0]) / (knots[-1] - knots[0]) for v in (x, knots))
    # Knots that rounding has made equal are moved apart.
    eps, order = jnp.finfo(x.dtype).eps, np.arange(len(knots), dtype=x.dtype)
    knots = knots * (1 + 2 * eps * order) + eps**2 * order
    basis = _b_splines(x, knots)[1:]
    # A B-spline's second derivative at an end depends on the two nearest knots alone.
    bends = lambda near, far: jnp.stack([jnp.ones_like(near), -1 - near / far, near / far])
    second = min(2, len(knots) - 1)
    left = jnp.pad(bends(knots[1], knots[second])[1:], (0, len(basis) - 2))
    right = jnp.pad(
        bends(knots[-1] - knots[-2], knots[-1] - knots[-1 - second])[::-1], (len(basis) - 3, 0)
    )
    rest = _reflect(left, jnp.column_stack([right, basis]))
    return _reflect(rest[:, 0], rest[:, 1:])


def _reflect(vector: Array, matrix: Array) -> Array:
    """The columns' coordinates across `vector`, by Householder's reflection."""
    normal = vector.at[0].add(jnp.where(vector[0] < 0, -1, 1) * jnp.linalg.norm(vector))
    return (matrix - 2 / jnp.sum(normal**2) * normal[:, None] * matmul(matrix.T, normal))[1:]


def _b_splines(x: Array, knots: Array) -> Array:
    """The cubic B-splines, by Cox and de Boor's recursion."""
    pieces = len(knots) - 1
    basis = (jnp.sum(x >= knots[1:-1, None], axis=0) == jnp.arange(pieces)[:, None]).astype(x.dtype)
    for degree in (1, 2, 3):
        index = np.arange(len(basis))
        lower, upper = (
            knots[np.maximum(index - degree + 1, 0)],
            knots[np.minimum(index + 1, pieces)],
        )
        rising = basis * (x - lower[:, None]) / (upper - lower)[:, None]
        basis = jnp.pad(rising, ((1, 0), (0, 0))) + jnp.pad(basis - rising, ((0, 1), (0, 0)))
    return basis
