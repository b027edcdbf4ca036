"""Derivatives of a root, whichever solver found it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.runtime.promotion import promoting


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit_root(
    residual: Callable[[Array, Any], Array], root: Array, inputs: Any, free: Array
) -> Array:
    """Give `root` the derivatives, of every order, that `residual(root, inputs) = 0` implies.

    The equations are elementwise. Where `free` is false the root is held at a bound, and its
    derivative is 0.
    """
    return root


@implicit_root.defjvp
@promoting
def _implicit_root_jvp(
    residual: Callable[[Array, Any], Array], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    root, inputs, free = primals
    root = implicit_root(residual, root, inputs, free)  # recursion supplies higher derivatives
    _, by_root = jax.jvp(lambda x: residual(x, inputs), (root,), (jnp.ones_like(root),))
    _, by_inputs = jax.jvp(lambda x: residual(root, x), (inputs,), (tangents[1],))
    free = free & (by_root != 0)
    return root, jnp.where(free, -by_inputs / jnp.where(free, by_root, 1), 0)
