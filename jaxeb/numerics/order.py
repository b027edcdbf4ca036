"""Order statistics, in the forms that XLA runs fastest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FEW = 256  # values; comparing all their pairs is faster than any sort
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _integer_like(dtype: np.dtype) -> np.dtype:
    """Positive floats are ordered as their bits are, when read as integers of this type."""
    return np.dtype(f"int{8 * dtype.itemsize}")


def _keys(values: Array) -> Array:
    """Integers in the same order as the floats."""
    bits = lax.bitcast_convert_type(jnp.abs(values), _integer_like(values.dtype))
    return jnp.where(values < 0, -bits, bits)


@jax.custom_jvp
def sort(values: Array) -> Array:
    """As `jnp.sort` for a vector. A CPU sorts integers four times as fast as floats."""
    keys = lax.sort(_keys(values), is_stable=False)
    sizes = lax.bitcast_convert_type(jnp.abs(keys), values.dtype)
    return jnp.where(keys < 0, -sizes, sizes)


sort.defjvps(lambda change, _, values: change[jnp.argsort(values)])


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


def below_and_equal(values: Array, slack: Array) -> tuple[Array, Array]:
    """For each value, how many are below it, and how many equal it, itself included.

    A run of neighbours may count as equal if it is no longer than the `slack` of any of them.
    XLA's CPU sort is slow, so this deals each run of values into as many cells, and repeats.
    """
    keys, blank = _keys(values), jnp.zeros(len(values), jnp.int32)
    if len(keys) <= _FEW:
        count = lambda tally, key: ((tally[0] + (key < keys), tally[1] + (key == keys)), None)
        return lax.scan(count, (blank, blank), keys, unroll=8)[0]
    read = lambda table, places: table.at[places].get(**_IN_BOUNDS)
    distance = lambda a, b: (b - a).view(f"uint{8 * keys.itemsize}").astype(slack.dtype)

    def deal(below: Array, equal: Array, low: Array, high: Array) -> tuple[Array, ...]:
        # A run's lowest and highest keys get a cell each, which is how true ties are found.
        inner = (distance(low, keys) / distance(low, high) * (equal - 2)).astype(jnp.int32)
        inner = jnp.where(keys == high, equal - 1, jnp.minimum(inner + 1, equal - 2))
        cells = below + jnp.where(keys == low, 0, inner)
        allowed = jnp.where((low < keys) & (keys < high), jnp.maximum(slack, 1), jnp.inf)
        counts = blank.at[cells].add(1, **_IN_BOUNDS)
        return cells, allowed, counts, jnp.cumsum(counts, dtype=jnp.int32) - counts

    def deal_again(below: Array, equal: Array) -> tuple[Array, ...]:
        low = jnp.full_like(keys, highest).at[below].min(keys, **_IN_BOUNDS)
        high = jnp.full_like(keys, lowest).at[below].max(keys, **_IN_BOUNDS)
        return deal(below, equal, read(low, below), read(high, below))

    # The deal is the loop's state. Otherwise XLA fuses it into the look-ups, and they crawl.
    def look_up(state: Any) -> Any:
        cells, allowed, counts, starts = dealt = state[0]
        below, equal = read(starts, cells), read(counts, cells)
        crowded = jnp.max(equal - allowed) > 0
        return lax.cond(crowded, deal_again, lambda *_: dealt, below, equal), below, equal, crowded

    lowest, highest = jnp.min(keys), jnp.max(keys)
    start = deal(blank, blank + len(keys), lowest, highest), blank, blank, jnp.array(True)
    return lax.while_loop(lambda state: state[3], look_up, start)[1:3]


def keep_smallest(kept: Array, new: Array) -> Array:
    """Insert `new` into columns that increase along the first axis, and drop their last row."""
    return jnp.minimum(kept, jnp.concatenate([new[None], jnp.maximum(kept[:-1], new)]))


def sort_few(rows: Array) -> Array:
    """Sort along a short first axis by insertion, which vectorises where `jnp.sort` does not."""
    insert = lambda ordered, row: (keep_smallest(ordered, row), None)
    return lax.scan(insert, jnp.full_like(rows, jnp.inf), rows)[0]
