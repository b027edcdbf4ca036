"""What an array is to JAX: traced or concrete, and how it lies in memory."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

Shape: TypeAlias = tuple[int, ...]

_ALIGNMENT = 64  # bytes


def is_traced(*trees: Any) -> bool:
    """Whether any value is under a transformation, where it can't be inspected."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An empty array whose memory JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def lengthened(array: Array, length: int) -> Array:
    """`array`, with copies of its last row added."""
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1), "edge")
