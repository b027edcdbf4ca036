"""Turning what users hold into arrays of one float type and the right shape."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import ArrayLike as NumpyLike

from jaxeb.core.frames import to_numpy
from jaxeb.runtime.arrays import Shape, aligned_empty, is_traced, rearranged

type ArrayLike = NumpyLike | Array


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
    # JAX would share the caller's memory, and a fit must outlive whatever they do with it.
    given = to_numpy(name, value)
    array = aligned_empty(given.shape, dtype)
    with np.errstate(over="ignore"):  # what overflows is reported by the value checks
        array[...] = given
    return jax.device_put(array)


def shape_of(name: str, value: Any) -> Shape:
    """The shape of what `as_float` would give, without copying anything that knows its own."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return as_float(name, value, np.dtype(np.float32)).shape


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
        return rearranged(lambda xp, x: xp.broadcast_to(x, shape), value, size=math.prod(shape))
    remedy = remedy or _likely_remedy(name, value.shape, shape)
    raise ValueError(
        f"`{name}` has shape {value.shape}, which does not broadcast to {shape}. {remedy}"
    )


def _likely_remedy(name: str, shape: Shape, target: Shape) -> str:
    if len(shape) > 1 and shape[-1] == 1:
        return f"Drop its last axis, with `{name}[..., 0]`."
    if len(target) > 1 and target == (*shape, 1):
        return 'The data are a column. Flatten it: `y[..., 0]`, or `df["y"]` for `df[["y"]]`.'
    return "Give one value for all units, or one per unit along the last axis."


def lost_in_rounding(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """What `as_float` takes from each value. It matters in a difference of two near ones."""
    if isinstance(value, Array) or is_traced(value):
        return np.zeros(())
    exact = to_numpy(name, value).astype(float)
    with np.errstate(all="ignore"):
        return np.nan_to_num(exact - exact.astype(dtype), posinf=0, neginf=0)
