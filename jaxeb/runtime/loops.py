"""Loops whose length depends on the data, yet which batch well and differentiate in reverse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap

from jaxeb.runtime.promotion import promoting

_ROWS_PER_SKIP = 4
_REMEMBERED = "jaxeb: remembered"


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


def select[Term](flag: Array | bool, if_true: Term, if_false: Term) -> Term:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), if_true, if_false)


def recomputed[Term](function: Callable[..., Term]) -> Callable[..., Term]:
    """`function`, whose backward pass repeats all but what is `remembered`, to stay in cache."""
    policy = jax.checkpoint_policies.save_only_these_names(_REMEMBERED)
    return jax.checkpoint(function, prevent_cse=False, policy=policy)


def remembered[Term](found: Term) -> Term:
    """Mark the result of a search, which is far cheaper to keep than to find again."""
    return jax.tree.map(lambda x: checkpoint_name(x, _REMEMBERED), found)


def zeros_like_result[Term](function: Callable[..., Term], *arguments: Any) -> Term:
    """Zeros with the structure of `function(*arguments)`, which is not evaluated."""
    shapes = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_first[Term](term: Callable[[Any, Any], Term], rows: Any, inputs: Any, count: Array) -> Term:
    """Sum `term(row, inputs)` over the first `count` of `rows`.

    Later terms must be 0, because the loop runs as far as any member of a batch needs.
    """
    add = lambda j, row, total: jax.tree.map(jnp.add, total, term(row, inputs))
    zeros = zeros_like_result(term, read_row(rows, count), inputs)
    return _fold(add, zeros, rows, count)


@sum_first.defjvp
@promoting
def _sum_first_jvp(term: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    count = primals[2]

    def total(rows: Any, inputs: Any) -> Any:
        def add(total: Any, row: Any, used: Array) -> tuple[Any, None]:
            return jax.tree.map(
                lambda a, b: a + jnp.where(used, b, 0), total, term(row, inputs)
            ), None

        zeros = zeros_like_result(term, read_row(rows, count), inputs)
        return _reversible_scan(add, zeros, rows, count)[0]

    return sum_first(term, *primals), jax.jvp(total, primals[:2], tangents[:2])[1]


def map_first(function: Callable[[Any, Any], Array], rows: Any, inputs: Any, count: Array) -> Array:
    """The scalars `function(row, inputs)` for the first `count` of `rows`. Ignore the rest."""
    fill = lambda j, row, table: write_row(table, j, function(row, lax.stop_gradient(inputs)))
    table = _fold(fill, jnp.zeros(len(rows), rows.dtype), lax.stop_gradient(rows), count)
    return tabulated(function, table, rows, inputs, count)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def tabulated[Term](
    function: Callable[[Any, Any], Term], table: Term, rows: Any, inputs: Any, count: Array
) -> Term:
    """Give `table` the derivatives of `function(row, inputs)`, which filled its first `count`."""
    return table


@tabulated.defjvp
@promoting
def _tabulated_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    _, rows, inputs, count = primals

    def refill(rows: Any, inputs: Any) -> Any:
        def fill(_: None, row: Any, used: Array) -> tuple[None, Any]:
            blank = lambda x: jnp.where(used, x, jnp.zeros_like(x))
            return None, jax.tree.map(blank, function(row, inputs))

        return _reversible_scan(fill, None, rows, count)[1]

    return tabulated(function, *primals), jax.jvp(refill, (rows, inputs), tangents[1:3])[1]


def _fold[Term](
    step: Callable[[Array, Any, Term], Term], start: Term, rows: Any, count: Array
) -> Term:
    # Each row is read a turn early. Fused into the arithmetic, that read stops its vectorisation.
    turn = lambda j, state: (read_row(rows, j + 1), step(j, *state))
    state = (read_row(rows, jnp.int32(0)), start)
    return remembered(lax.fori_loop(0, batch_max(count), turn, state)[1])


def _reversible_scan(step: Callable[..., Any], start: Any, rows: Any, count: Array) -> Any:
    """`lax.scan` of `step(state, row, used)`, which does little past `count` and stores no steps.

    Rows are skipped a few at a time, because in reverse even a skip passes over every input.
    """
    length, needed = len(jax.tree.leaves(rows)[0]), batch_max(count)
    size = min(_ROWS_PER_SKIP, length)
    numbers = np.arange(-(-length // size) * size, dtype=np.int32).reshape(-1, size)

    def in_groups(x: Array) -> Array:
        """Rows that are not used repeat the first, since they might hold what overflows."""
        padded = jnp.concatenate([x, *[x[:1]] * (numbers.size - length)])
        used = (numbers < count).reshape(numbers.shape + (1,) * (x.ndim - 1))
        return jnp.where(used, padded.reshape(*numbers.shape, *x.shape[1:]), x[0])

    one = jax.checkpoint(lambda state, row: step(state, row[1], row[0] < count), prevent_cse=False)
    run = jax.jit(lambda state, group: lax.scan(one, state, group))

    @partial(jax.checkpoint, prevent_cse=False)
    def run_or_skip(state: Any, group: Any) -> Any:
        skip = lambda state, group: (state, zeros_like_result(run, state, group)[1])
        return lax.cond(group[0][0] < needed, run, skip, state, group)

    state, table = lax.scan(run_or_skip, start, (numbers, jax.tree.map(in_groups, rows)))
    return state, jax.tree.map(lambda x: x.reshape(numbers.size, *x.shape[2:])[:length], table)


def read_row[Term](table: Term, j: Array) -> Term:
    """Row j of each column of `table`."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, j, keepdims=False, allow_negative_indices=False),
        table,
    )


def write_row[Term](table: Term, j: Array, row: Term) -> Term:
    """`table` with its row j replaced."""
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, j, 0, allow_negative_indices=False),
        table,
        row,
    )
