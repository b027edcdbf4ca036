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


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_first(term: Callable[[Any, Any], Term], rows: Any, inputs: Any, count: Array) -> Term:
    """Sum `term(row, inputs)` over the first `count` of `rows`.

    Later terms must be 0, because the loop runs as far as any member of a batch needs.
    """
    add = lambda j, row, total: jax.tree.map(jnp.add, total, term(row, inputs))
    zeros = zeros_like_result(term, read_row(rows, count), inputs)
    return _fold(add, zeros, rows, count)


@sum_first.defjvp
def _sum_first_jvp(term: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    count = primals[2]

    def total(rows: Any, inputs: Any) -> Any:
        zeros = zeros_like_result(term, read_row(rows, count), inputs)
        step = _skipping(lambda row: term(row, inputs), zeros, count)
        add = lambda total, numbered: (jax.tree.map(jnp.add, total, step(numbered)), None)
        return lax.scan(add, zeros, _numbered(rows))[0]

    return sum_first(term, *primals), jax.jvp(total, primals[:2], tangents[:2])[1]


def map_first(function: Callable[[Any, Any], Array], rows: Any, inputs: Any, count: Array) -> Array:
    """The scalars `function(row, inputs)` for the first `count` of `rows`. Ignore the rest."""
    fill = lambda j, row, table: write_row(table, j, function(row, lax.stop_gradient(inputs)))
    table = _fold(fill, jnp.zeros(len(rows), rows.dtype), lax.stop_gradient(rows), count)
    return tabulated(function, table, rows, inputs, count)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def tabulated(
    function: Callable[[Any, Any], Term], table: Term, rows: Any, inputs: Any, count: Array
) -> Term:
    """Give `table` the derivatives of `function(row, inputs)`, which filled its first `count`."""
    return table


@tabulated.defjvp
def _tabulated_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    table, rows, inputs, count = primals

    def refill(rows: Any, inputs: Any) -> Any:
        numbered = _numbered(rows)
        zeros = jax.tree.map(jnp.zeros_like, read_row(table, count))
        filled = lax.map(_skipping(lambda row: function(row, inputs), zeros, count), numbered)
        keep = jax.vmap(lambda j, row: jnp.where(j < count, row, jnp.zeros_like(row)))
        return jax.tree.map(partial(keep, numbered[0]), filled)

    return tabulated(function, *primals), jax.jvp(refill, (rows, inputs), tangents[1:3])[1]


def _fold(step: Callable[[Array, Any, Term], Term], start: Term, rows: Any, count: Array) -> Term:
    # Each row is read a turn early. Fused into the arithmetic, that read stops its vectorisation.
    turn = lambda j, state: (read_row(rows, j + 1), step(j, *state))
    return lax.fori_loop(0, batch_max(count), turn, (read_row(rows, jnp.int32(0)), start))[1]


def _numbered(rows: Any) -> tuple[Array, Any]:
    return jnp.arange(len(jax.tree.leaves(rows)[0]), dtype=jnp.int32), rows


def _skipping(function: Callable[[Any], Term], zeros: Term, count: Array) -> Callable[..., Term]:
    """`function` of a numbered row: skipped past `count`, and recomputed in the backward pass."""
    length = batch_max(count)
    return jax.checkpoint(lambda row: lax.cond(row[0] < length, function, lambda _: zeros, row[1]))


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
