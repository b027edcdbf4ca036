"""Quantiles of a smooth density that is known only at the nodes of a trapezoid rule."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.roots import find_root

_STENCIL = 8
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(6)


def equal_tailed_limits(points: Array, weights: Array, tail: Array) -> Array:
    """The two points with probability `tail` beyond them.

    In sorted order, both `points` and the log `weights` must be smooth functions of the index.
    Weights of 0 mark unused entries.
    """
    limit = lambda side: side * _lower_limit(side * points, weights, tail)
    return lax.map(limit, jnp.array([1, -1], points.dtype))


def _lower_limit(points: Array, weights: Array, tail: Array) -> Array:
    used = weights > 1e-30
    order = jnp.lexsort((weights, jnp.where(used, points, jnp.inf)))  # far points may be tied
    count = jnp.sum(used)
    log_weights = jnp.log(jnp.where(used, weights, 1))[order]
    cells = jnp.arange(len(points) - 1, dtype=points.dtype)
    masses = jax.vmap(lambda cell: _mass(log_weights, count, cell, cell + 1))(cells)
    masses = jnp.where(cells < count - 1, masses, 0)
    target = tail * jnp.sum(weights)
    whole = jnp.cumsum(masses) < target
    cell = jnp.sum(whole, dtype=points.dtype)
    inputs = (log_weights, count, cell, target - jnp.sum(jnp.where(whole, masses, 0)))
    constant = lax.stop_gradient(inputs)

    def propose(index: Array) -> tuple[Array, Array, Array]:
        excess = _excess(index, constant)
        step = -excess * jnp.exp(-_interpolate(constant[0], count, cell, index))
        step = jnp.clip(index + step, cell, cell + 1) - index
        return step, excess < 0, step**2 < jnp.finfo(step.dtype).eps

    index = implicit_root(_excess, find_root(propose, cell + 0.5, 1.0), inputs, count > 1)
    return _interpolate(points[order], count, cell, index)


def _excess(index: Array, inputs: tuple[Array, ...]) -> Array:
    log_weights, count, cell, needed = inputs
    return _mass(log_weights, count, cell, index) - needed


def _mass(log_weights: Array, count: Array, cell: Array, end: Array) -> Array:
    """The integral of the interpolated weights from the start of `cell` to `end`."""
    half = (end - cell) / 2
    indices = cell + half * (1 + _GAUSS_POINTS.astype(cell.dtype))
    logs = jax.vmap(lambda index: _interpolate(log_weights, count, cell, index))(indices)
    # Far in a tail the weights plunge, and a polynomial may overshoot both ends of its cell.
    ends = lax.dynamic_slice(log_weights, (cell.astype(jnp.int32),), (2,))
    return half * jnp.sum(
        _GAUSS_WEIGHTS.astype(cell.dtype) * jnp.exp(jnp.minimum(logs, ends.max() + 1))
    )


def _interpolate(values: Array, count: Array, cell: Array, index: Array) -> Array:
    """Lagrange's polynomial through the values nearest `cell`."""
    first = jnp.clip(
        cell.astype(jnp.int32) - _STENCIL // 2 + 1, 0, jnp.maximum(count - _STENCIL, 0)
    )
    nearest = lax.dynamic_slice(values, (first,), (_STENCIL,))
    knots = np.arange(_STENCIL, dtype=values.dtype)
    same = np.eye(_STENCIL, dtype=bool)
    factors = (index - first.astype(values.dtype) - knots) / np.where(
        same, 1, knots[:, None] - knots
    )
    return jnp.sum(nearest * jnp.prod(jnp.where(same, 1, factors), axis=1))
