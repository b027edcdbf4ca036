"""Derivatives that skip the inputs which don't move."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


def moving_parts(tangents: Any) -> dict[int, Any]:
    """The tangents that are not symbolic zeros, by their places among the leaves."""
    return {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}


def jvp_of_parts(function: Callable[..., Any], primals: Any, moving: dict[int, Any]) -> Any:
    """`jax.jvp`, which leaves the inputs that don't move out of the derivative altogether."""
    leaves, structure = jax.tree.flatten(primals)

    def of_moving(values: dict[int, Any]) -> Any:
        arguments = [values.get(i, x) for i, x in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, arguments))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
