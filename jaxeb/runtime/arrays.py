"""What an array is to JAX: traced or concrete, and how it lies in memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

type Shape = tuple[int, ...]

_LONGEST_SHARED = 2**16
_ALIGNMENT = 64  # bytes
_HOST_ELEMENTS = 2**18

SETTINGS = [x for x in vars(jax).values() if isinstance(x, type(jax.enable_x64))]
"""JAX's settings that a thread can change for itself."""

_traced_under_jit = jax.jit(lambda x: x)


def is_traced(*trees: Any) -> bool:
    """Whether any value is under a transformation, where it can't be inspected."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def is_plain(*trees: Any) -> bool:
    """Whether this is a direct call, with any arrays on the default device alone."""
    leaves = jax.tree.leaves(trees)
    # Inside `jit`, the arguments may be constants, but a new array is traced. With `jit` disabled
    # the probe comes back as it went in.
    if is_traced(leaves, probe := _traced_under_jit(np.float32(0))) or not isinstance(probe, Array):
        return False
    home = _first_device()
    return all(x.sharding == home for x in (probe, *leaves) if isinstance(x, Array))


@functools.cache
def _first_device() -> Any:
    return jax.device_put(0, jax.local_devices()[0]).sharding


def rearranged(function: Callable[..., Any], *arrays: Any, size: int) -> Array:
    """`function(xp, *arrays)`, which does little but move elements, to give `size` of them.

    If they are few, xp is NumPy, which need not compile anything for a new shape.
    """
    if size > _HOST_ELEMENTS or not is_plain(arrays):
        return function(jnp, *arrays)
    return jax.device_put(np.array(function(np, *map(np.asarray, arrays)), order="C"))


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An empty array whose memory JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def lengthened(array: Array, length: int) -> Array:
    """`array`, with copies of its last row added."""
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1), "edge")


def shared_length(length: int) -> int | None:
    """The length to which one dataset is padded, so that sizes share code. None if too long."""
    if not 0 < length <= _LONGEST_SHARED:
        return None
    if length <= 4096:
        return next(size for size in (64, 192, 512, 1280, 4096) if length <= size)
    return length + -length % 2 ** (length.bit_length() - 4)


def length_to_share(shape: Shape, least: int, *trees: Any) -> int | None:
    """That length, for `least` units or more. None unless it is a direct call on one dataset."""
    length = shared_length(max(*shape, least)) if len(shape) == 1 and shape[0] else None
    return length if length and is_plain(trees) else None


def padded_on_host(tree: Any, length: int) -> Any:
    """As `lengthened`, for each array of a pytree."""
    return jax.tree.map(lambda x: np.asarray(x).take(np.arange(length), 0, mode="clip"), tree)


def cut_on_host(tree: Any, length: int) -> Any:
    """The inverse."""
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x)[:length]), tree)


def pick(tree: Any, index: Any) -> Any:
    """Index every leaf on the host, where a new shape costs no compilation."""
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)
