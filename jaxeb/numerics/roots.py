"""Newton steps kept inside a bracket, and an elementwise root finder built on them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.runtime.loops import remembered

_MAX_STEPS = 100


class Bracket(NamedTuple):
    """Limits on a root, infinite until found, and how far to look for a missing one."""

    lower: Array
    upper: Array
    stride: Array


def safeguard(
    x: Array, step: Array, root_is_above: Array, bracket: Bracket
) -> tuple[Array, Bracket]:
    """Narrow the bracket at `x`; then take `step` if it stays inside, or else bisect or stride."""
    lower = jnp.where(root_is_above, x, bracket.lower)
    upper = jnp.where(root_is_above, bracket.upper, x)
    trusted = (x + step >= lower) & (x + step <= upper) & (jnp.abs(step) <= bracket.stride)
    closed = upper - lower < jnp.inf
    stride = jnp.where(root_is_above, bracket.stride, -bracket.stride)
    fallback = jnp.where(closed, (lower + upper) / 2 - x, stride)
    widened = jnp.where(trusted, bracket.stride, 2 * bracket.stride)
    # Steps from one end of the bracket to the other can go to and fro for ever, unless they shrink.
    across = trusted & (jnp.abs(step) > 0.75 * (upper - lower))
    stride = jnp.where(across, 0.75 * jnp.abs(step), widened)
    return jnp.where(trusted, step, fallback), Bracket(lower, upper, stride)


def find_root(
    propose: Callable[[Array], tuple[Array, Array, Array]],
    start: Array,
    stride: Array | float,
    done: Array | bool = False,
) -> Array:
    """Find the root of each of an array of monotone equations. Not differentiable.

    Args:
        propose: Maps x to a step, whether the root is above x, and whether that step is the last.
        start: The first guess.
        stride: The longest step to trust at first.
        done: Elements to leave at `start`.
    """

    def improve(state: tuple[Array, Bracket, Array, int]) -> tuple[Array, Bracket, Array, int]:
        x, bracket, done, count = state
        proposed, root_is_above, last = propose(x)
        step, bracket = safeguard(x, proposed, root_is_above, bracket)
        moved = jnp.where(done, x, x + step)
        return moved, bracket, done | (last & (step == proposed)) | (moved == x), count + 1

    far = jnp.full_like(start, jnp.inf)
    bracket = Bracket(-far, far, jnp.full_like(start, stride))
    state = (start, bracket, done | ~jnp.isfinite(start), 0)
    root = lax.while_loop(lambda s: ~jnp.all(s[2]) & (s[3] < _MAX_STEPS), improve, state)[0]
    return remembered(root)
