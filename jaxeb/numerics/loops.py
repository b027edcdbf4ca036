"""Loops whose length depends on the data, yet which batch well and differentiate in reverse."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

Term = TypeVar("Term")


@custom_vmap
def batch_max(value: Array) -> Array:
    """The largest integer or boolean `value` over every enclosing `vmap`.

    Under `vmap`, a `cond` on a batched flag runs both branches, and a loop with a batched length
    selects over its whole state at each step. Control flow on this shared value does neither.
    """
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(value, axis=0, initial=value.dtype.type(0))), False


def select(flag: Array | bool, if_true: Term, if_false: Term) -> Term:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)


def zeros_like_result(function: Callable[..., Term], *arguments: Any) -> Term:
    """Zeros with the structure of `function(*arguments)`, which is not evaluated."""
    shapes = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def sum_first(term: Callable[[Any, Array], Term], capacity: int, inputs: Any, count: Array) -> Term:
    """Sum `term(inputs, j)` over j < count ≤ capacity.

    Later terms must be 0, because the loop runs as far as any member of a batch needs.
    """
    return lax.fori_loop(
        0,
        batch_max(count),
        lambda j, total: jax.tree.map(jnp.add, total, term(inputs, j)),
        zeros_like_result(term, inputs, count),
    )


@sum_first.defjvp
def _sum_first_jvp(term: Callable[..., Any], capacity: int, primals: Any, tangents: Any) -> Any:
    inputs, count = primals

    def total(inputs: Any) -> Any:
        step = _skipping(term, inputs, count)
        add = lambda total, j: (jax.tree.map(jnp.add, total, step(j)), None)
        return lax.scan(add, zeros_like_result(term, inputs, count), _indices(capacity))[0]

    return jax.jvp(total, (inputs,), (tangents[0],))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def tabulated(row: Callable[[Any, Array], Term], table: Term, inputs: Any, count: Array) -> Term:
    """Give `table` the derivatives of `row(inputs, j)`, which filled its first `count` rows."""
    return table


@tabulated.defjvp
def _tabulated_jvp(row: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    table, inputs, count = primals
    indices = _indices(len(jax.tree.leaves(table)[0]))

    def refill(inputs: Any) -> Any:
        rows = lax.map(_skipping(row, inputs, count), indices)
        keep = jax.vmap(lambda j, new, old: jnp.where(j < count, new, old))
        return jax.tree.map(partial(keep, indices), rows, table)

    return jax.jvp(refill, (inputs,), (tangents[1],))


def _indices(capacity: int) -> Array:
    return jnp.arange(capacity, dtype=jnp.int32)


def _skipping(term: Callable[[Any, Array], Term], inputs: Any, count: Array) -> Callable[..., Term]:
    """`term`, skipped past `count` and recomputed in the backward pass to save memory."""
    length = batch_max(count)
    zeros = zeros_like_result(term, inputs, count)
    return jax.checkpoint(lambda j: lax.cond(j < length, lambda: term(inputs, j), lambda: zeros))


def read_row(table: Term, j: Array) -> Term:
    """Row j of each column of `table`."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, j, keepdims=False, allow_negative_indices=False),
        table,
    )


def write_row(table: Term, j: Array, row: Term) -> Term:
    """`table` with its row j replaced."""
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, j, 0, allow_negative_indices=False),
        table,
        row,
    )
