"""Running code written for one dataset over a batch of them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.arrays import Shape

Result = TypeVar("Result")

# A CPU is fastest when a block's arrays stay in cache. An accelerator wants all that fits.
_CPU_BLOCK_BYTES = 2**19
_ACCELERATOR_BLOCK_BYTES = 2**27


def over_datasets(function: Callable[..., Result], batch: Shape, *arguments: Any) -> Result:
    """Apply `function` to each dataset, as nested `vmap`s would, a block at a time.

    Every leaf of `arguments` has `batch` as its leading axes, and so has every leaf of the result.
    """
    if not batch:
        return function(*arguments)
    count = math.prod(batch)
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(batch) :]), arguments)
    result = _in_blocks(jax.vmap(function), count, flat)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), result)


def _in_blocks(function: Callable[..., Result], count: int, arguments: Any) -> Result:
    size = _block_size(count, max(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments)))
    if size >= count:
        return function(*arguments)

    # The last block overlaps its neighbour, so one compiled body serves and no result is copied.
    starts = jnp.minimum(jnp.arange(0, count, size), count - size)

    def split(x: Array) -> Array:
        if count % size:
            x = jnp.concatenate([x[: count - count % size], x[-size:]])
        return x.reshape(len(starts), size, *x.shape[1:])

    def write_block(results: Result, block: tuple[Array, Any]) -> tuple[Result, None]:
        start, inputs = block
        write = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0)
        return jax.tree.map(write, results, function(*inputs)), None

    function = jax.jit(function)  # traced once, for its shapes and for the loop
    blocks = jax.tree.map(split, arguments)
    shapes = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], blocks))
    empty = jax.tree.map(lambda x: lax.empty((count, *x.shape[1:]), x.dtype), shapes)
    return lax.scan(write_block, empty, (starts, blocks))[0]


def _block_size(count: int, total_bytes: int) -> int:
    budget = _CPU_BLOCK_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_BYTES
    fewest = min(count, -(-total_bytes // budget))
    if fewest <= 1:
        return count
    # A count that divides evenly spares a copy of the inputs.
    blocks = next((n for n in range(fewest, fewest + fewest // 2 + 1) if count % n == 0), fewest)
    return -(-count // blocks)
