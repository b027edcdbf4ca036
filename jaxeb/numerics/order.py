"""Order statistics, without sorting where a CPU has a faster way."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_PAIRWISE = 512  # up to this length, comparing every pair beats a sort


def largest_passing(passes: Callable[[Array], Array], limit: float, dtype: np.dtype) -> Array:
    """The largest float in [0, limit) that passes a test which fails from some point on, or 0.

    Such floats are ordered as their bits are, so each test settles one bit.
    """
    integer = np.dtype(f"int{8 * dtype.itemsize}")
    end = int(np.array(limit, dtype).view(integer))

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, bit = state
        trial = found + bit
        good = (trial < end) & passes(lax.bitcast_convert_type(trial, dtype))
        return jnp.where(good, trial, found), bit // 2

    start = jnp.zeros((), integer), jnp.array(1 << (end.bit_length() - 1), integer)
    return lax.bitcast_convert_type(lax.while_loop(lambda s: s[1] > 0, settle, start)[0], dtype)


def below_and_equal(values: Array) -> tuple[Array, Array]:
    """For each value, how many are below it, and how many equal it, itself included."""
    if len(values) <= _PAIRWISE:
        count = lambda flags: jnp.sum(jnp.where(flags, 1, 0), axis=0, dtype=jnp.int32)
        return count(values[:, None] < values), count(values[:, None] == values)
    place = jnp.arange(len(values), dtype=jnp.int32)
    ordered, origin = lax.sort((values, place), num_keys=1, is_stable=False)
    step = ordered[1:] != ordered[:-1]
    first = lax.cummax(jnp.where(jnp.pad(step, (1, 0)), place, 0))
    last = lax.cummin(jnp.where(jnp.pad(step, (0, 1)), place, place[-1]), reverse=True)
    unsorted = lambda x: jnp.zeros_like(x).at[origin].set(x, unique_indices=True)
    return unsorted(first), unsorted(last - first + 1)


def keep_smallest(kept: Array, new: Array) -> Array:
    """Insert `new` into columns that increase along the first axis, and drop their last row."""
    return jnp.minimum(kept, jnp.concatenate([new[None], jnp.maximum(kept[:-1], new)]))
