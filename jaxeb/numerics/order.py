"""Order statistics, in the forms that XLA runs fastest."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _integer_like(dtype: np.dtype) -> np.dtype:
    """Positive floats are ordered as their bits are, when read as integers of this type."""
    return np.dtype(f"int{8 * dtype.itemsize}")


def largest_passing(passes: Callable[[Array], Array], limit: float, dtype: np.dtype) -> Array:
    """The largest float in [0, limit) that passes a test which fails from some point on, or 0.

    Each test settles one bit.
    """
    integer = _integer_like(dtype)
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
    # Integers alone sort four times as fast as floats that carry their places.
    bits = lax.bitcast_convert_type(jnp.abs(values), _integer_like(values.dtype))
    keys = jnp.where(values < 0, -bits, bits)
    ordered = lax.sort(keys, is_stable=False)
    below, through = jnp.searchsorted(ordered, jnp.stack([keys, keys + 1]))
    return below, through - below


def keep_smallest(kept: Array, new: Array) -> Array:
    """Insert `new` into columns that increase along the first axis, and drop their last row."""
    return jnp.minimum(kept, jnp.concatenate([new[None], jnp.maximum(kept[:-1], new)]))
