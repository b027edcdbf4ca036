"""Working through a long axis in blocks, so that its arrays stay in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap
from jax.extend import core

from jaxeb.runtime.loops import remembered

# A CPU is fastest when a block's arrays stay in cache. An accelerator wants far more at once.
_CPU_ELEMENTS = 2**15
_ACCELERATOR_ELEMENTS = 2**23
_UNBATCHED = "jaxeb: unbatched"


def on_cpu() -> bool:
    """Whether that is JAX's default device."""
    return jax.default_backend() == "cpu"


def block_elements() -> int:
    """About how many elements an array should have, in work that can be split at will."""
    return _CPU_ELEMENTS if on_cpu() else _ACCELERATOR_ELEMENTS


def largest_array() -> int:
    """The most elements to give one array, in work that gains from doing more at once."""
    return 32 * block_elements()


def split(items: Any, rows: int, pad_with_zeros: bool = False) -> Any:
    """Cut the first axis of each leaf into equal blocks, for a table with this many rows.

    The last block is filled up with copies of the last item, or with zeros.
    """
    length = len(jax.tree.leaves(items)[0])
    blocks = -(-length // max(2 * block_elements() // rows, 16))
    size = length if blocks == 1 else -(-length // (16 * blocks)) * 16

    def cut(x: Array) -> Array:
        padding = [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)
        padded = jnp.pad(x, padding, "constant" if pad_with_zeros else "edge")
        return padded.reshape(-1, size, *x.shape[1:])

    return jax.tree.map(cut, items)


def map_blocks[Result](function: Callable[[Any], Result], items: Any, rows: int) -> Result:
    """`function(items)` for a function that treats each item alone, in bounded memory."""
    length, blocks = len(jax.tree.leaves(items)[0]), split(items, rows)
    if len(jax.tree.leaves(blocks)[0]) == 1:
        return function(items)
    results = lax.map(jax.checkpoint(function), blocks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], results)


def one_at_a_time[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, which `vmap` turns into a loop on a CPU. Not differentiable.

    A solver then stops when its own dataset has converged, and runs one branch of each `cond`.
    """
    return remembered((sequential_vmap(function) if on_cpu() else function)(*arguments))


def unbatched(value: Array) -> Array:
    """Mark a program whose datasets differ so much in cost that a CPU should take them singly."""
    return checkpoint_name(value, _UNBATCHED)


def is_unbatched(jaxpr: Any) -> bool:
    """Whether a program has that mark."""
    marked = any(step.params.get("name") == _UNBATCHED for step in jaxpr.eqns)
    return marked or any(map(is_unbatched, core.subjaxprs(jaxpr)))
