"""Minimising a convex quadratic over the positive orthant. Not differentiable.

Both solvers take the Hessian and the gradient at the current point w, and return the new point.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.linalg import diagonal

_BARRIER_STEPS = 40


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector, axis=1)


def _solve(matrix: Array, vector: Array) -> Array:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    for transpose in (False, True):
        vector = lax.linalg.triangular_solve(
            factor, vector, left_side=True, lower=True, transpose_a=transpose
        )
    return vector


def _unit_diagonal(hessian: Array, ridge: Array) -> tuple[Array, Array]:
    size = jnp.sqrt(jnp.maximum(diagonal(hessian), 1e-12))
    return hessian / size / size[:, None] + ridge * jnp.eye(len(size), dtype=size.dtype), size


def active_set(hessian: Array, gradient: Array, w: Array, free: Array, ridge: Array) -> Array:
    """The minimum over x ≥ 0, with exact zeros. `free` guesses its support, and includes w's."""
    hessian, size = _unit_diagonal(hessian, ridge)
    gradient, w, index = gradient / size, w * size, jnp.arange(len(w))
    identity = index == index[:, None]

    def pivot(state: tuple[Array, Array, Array, Array, int]) -> tuple[Array, ...]:
        x, slope, free, _, count = state
        step = _solve(
            jnp.where(free & free[:, None], hessian, identity), jnp.where(free, -slope, 0)
        )
        room = jnp.where(step < 0, x / -step, jnp.inf)
        length = jnp.minimum(jnp.min(room), 1)
        free &= room > length
        x = jnp.where(free, jnp.maximum(x + length * step, 0), 0)
        slope = gradient + _times(hessian, x - w)
        pull = jnp.where(free, 0, slope)
        strongest = jnp.min(pull)
        wanted = strongest < -jnp.finfo(w.dtype).eps
        free |= (length == 1) & wanted & (pull == strongest)
        return x, slope, free, (length < 1) | ((length == 1) & wanted), count + 1  # type: ignore[return-value]

    start = (w, gradient, free, jnp.array(True), 0)
    x, *_ = lax.while_loop(lambda s: s[3] & (s[4] < 3 * len(w)), pivot, start)  # type: ignore[arg-type]
    return x / size


def barrier(hessian: Array, gradient: Array, w: Array, strength: Array, ridge: Array) -> Array:
    """The minimum of the quadratic less Σ `strength`·log x, by primal-dual steps."""
    hessian, size = _unit_diagonal(hessian, ridge)
    gradient, w = gradient / size, w * size
    identity = jnp.eye(len(w), dtype=bool)

    def advance(x: Array, step: Array) -> tuple[Array, Array]:
        length = 1 / jnp.maximum(jnp.max(-step / x) / 0.99, 1)
        return x + length * step, length

    def improve(state: tuple[Array, Array, Array, int]) -> tuple[Array, Array, Array, int]:
        x, dual, _, count = state
        excess = jnp.mean(x * dual / strength) / 10
        target = strength * jnp.maximum(excess, 1)
        slope = gradient + _times(hessian, x - w) - target / x
        step = _solve(hessian + jnp.where(identity, dual / x, 0), -slope)
        dual_step = target / x - dual - dual * step / x
        unsettled = (excess > 1) | (jnp.max(jnp.abs(step * dual_step) / strength) > 1 / 50)
        return advance(x, step)[0], advance(dual, dual_step)[0], unsettled, count + 1

    # A weight that is far from its place needs room to move: a dual as large as its gradient.
    start = (w, jnp.maximum(strength / w, jnp.abs(gradient)), jnp.array(True), 0)
    return lax.while_loop(lambda s: s[2] & (s[3] < _BARRIER_STEPS), improve, start)[0] / size
