"""Turning what users hold into arrays of one float type and the right shape."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import ArrayLike as NumpyLike

ArrayLike: TypeAlias = NumpyLike | Array
Shape: TypeAlias = tuple[int, ...]


def is_traced(*trees: Any) -> bool:
    """Whether any value is under a transformation, where it can't be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def float_type(*values: Any) -> np.dtype:
    """The widest float type among the arrays, float32 at least; JAX's default if none has one."""
    dtypes = [getattr(value, "dtype", None) for value in values if not _is_weak(value)]
    floats = [d for d in dtypes if isinstance(d, np.dtype) and jnp.issubdtype(d, jnp.floating)]
    narrow = floats and all(dtype.itemsize <= 4 for dtype in floats)
    return jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)


def _is_weak(value: Any) -> bool:
    return isinstance(value, Array) and jax.typeof(value).weak_type


def as_float(name: str, value: Any, dtype: np.dtype) -> Array:
    """Convert on the host where possible, so that large integers round and never wrap."""
    if isinstance(value, Array) and not jnp.iscomplexobj(value):
        return value if value.dtype == dtype and not _is_weak(value) else value.astype(dtype)
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value, dtype)
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError("it is None or complex")
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        with np.errstate(over="ignore"):  # what overflows is reported by the value checks
            return jax.device_put(np.asarray(value, dtype))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of real numbers: {error}") from None


def broadcast(name: str, value: Array, shape: Shape, remedy: str = "", beside: Any = None) -> Array:
    """Broadcast `value` to `shape`, which it may not enlarge.

    If `beside` is sharded, so are the result's leading axes, and no device holds it whole.
    """
    if value.shape == shape:
        return value
    fits = value.ndim <= len(shape) and all(
        size in (1, target) for size, target in zip(value.shape[::-1], shape[::-1], strict=False)
    )
    sharding = None if is_traced(value, beside) else getattr(beside, "sharding", None)
    if fits and isinstance(sharding, NamedSharding):
        split = NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[: len(shape)]))
        return jax.jit(jnp.broadcast_to, static_argnums=1, out_shardings=split)(value, shape)
    if fits:
        return jnp.broadcast_to(value, shape)
    if not remedy:
        column = value.shape[-1:] == (1,) and value.ndim > 1
        remedy = (
            f"Drop its last axis, with `{name}[..., 0]`."
            if column
            else "Give one value for all units, or one per unit along the last axis."
        )
    raise ValueError(
        f"`{name}` has shape {value.shape}, which does not broadcast to {shape}. {remedy}"
    )
