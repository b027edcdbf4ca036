"""Checks on values, written once: they raise in a direct call and flag under a transformation."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxeb.core.pytree import Pytree, static
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.promotion import promoting
from jaxeb.runtime.sharding import gathered


class Check(Pytree):
    """A requirement on one argument.

    Attributes:
        name: The argument, as the user wrote it.
        ok: Where it holds. The batch axes come first.
        message: What is required, and the remedy.
        values: The argument, if it has the shape of `ok` and is worth quoting.
    """

    name: str = static()
    ok: Array
    message: str = static()
    values: Array | None = None


@promoting
def passes(checks: Iterable[Check]) -> Array:
    """Whether every check holds everywhere."""
    by_shape: dict[tuple[int, ...], Array] = {}
    for check in checks:
        by_shape[check.ok.shape] = by_shape.get(check.ok.shape, True) & check.ok
    # One float sum per shape is several times faster than `all` on each check.
    return sum((jnp.sum(jnp.where(ok, 0.0, 1.0)) for ok in by_shape.values()), jnp.zeros(())) == 0


@promoting
def require(checks: Callable[..., Iterable[Check]], *arguments: Any) -> None:
    """Raise a `ValueError` for the first of `checks(*arguments)` that fails, unless traced.

    `checks` is compiled once per identity, so pass a module-level function or an unbound method.
    """
    leaves = jax.tree.leaves(arguments)
    if not leaves or is_traced(leaves):
        return
    ok = programs.run_anywhere(_passes, (checks,), *arguments)
    if isinstance(ok, Tracer) or np.asarray(ok):  # NumPy reads it sooner than `bool` does
        return
    for check in checks(*arguments):
        if not jnp.all(check.ok):
            raise ValueError(_describe(check))


def _passes(checks: Callable[..., Iterable[Check]], *arguments: Any) -> Array:
    return passes(checks(*arguments))


def first_index(flags: Array | np.ndarray) -> tuple[int, ...]:
    """The index of the first true flag."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(gathered(flags)), flags.shape))


def _describe(check: Check) -> str:
    index = first_index(~check.ok)
    place = ", ".join(map(str, index))
    if check.values is None:
        return f"`{check.name}`{f' in dataset {place}' if index else ''}: {check.message}"
    subject = f"{check.name}[{place}]" if index else check.name
    return f"`{subject}` is {float(gathered(check.values)[index]):g}: {check.message}"


def probability(name: str, value: Any, ends: bool = False) -> Any:
    """A scalar probability. Unless traced it stays in float64, so that 1 − value is accurate."""
    traced = is_traced(value)
    value = value if traced else np.asarray(value, float)
    if value.ndim:
        raise ValueError(f"`{name}` has shape {value.shape}. Give a scalar, or `vmap` over it.")
    ok = (value >= 0) & (value <= 1) if ends else (value > 0) & (value < 1)
    if traced:
        return jnp.where(ok, value, jnp.nan)
    if not ok:
        raise ValueError(f"`{name}` is {value:g}: it must be between 0 and 1, such as 0.95.")
    return value


def whole_number(name: str, value: Any, least: int) -> int:
    """A setting that fixes a shape."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(
            f"`{name}` is {value!r}: it must be an integer, {least} or more, fixed under `jit`."
        )
    return int(value)


def require_key(key: Any) -> None:
    """Refuse anything but one random key, typed or raw."""
    typed = isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    raw = isinstance(key, Array | np.ndarray) and key.dtype == np.uint32
    if not (typed or raw) or key.ndim != int(raw):
        raise ValueError("`key` must be one JAX random key, such as `jax.random.key(0)`.")
