"""A table of likelihoods, components × items, that a solver passes over many times."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.runtime.blocks import split
from jaxeb.runtime.loops import zeros_like_result

_STORED_BYTES = 2**30  # a larger table is recomputed on every pass


def in_blocks(items: Any, size: int, pad_with_zeros: bool = False) -> Any:
    """`split`, never into long blocks: some CPU products add their float32 terms one by one."""
    return split(items, max(size, 32), pad_with_zeros)


def per_item(table: Array, weights: Array) -> Array:
    """Each item's weighted sum over the components.

    On a CPU, some jaxlibs take eight times as long over a matrix-vector product as others, and
    some three times as long over the plain sum. All are quick with a product of two matrices.
    """
    return jnp.matmul(jnp.stack([weights, weights]), table, precision="highest")[0]


def per_component(table: Array, weights: Array) -> Array:
    """Each component's weighted sum over the items.

    A matrix product may add its terms one by one, and on tied data their rounding errors all have
    one sign. XLA's own sums go through partial sums, and so stay accurate.
    """
    return jnp.sum(table * weights, axis=1)


class Likelihoods:
    """The table in blocks of items, with each item's largest likelihood scaled to 1.

    Args:
        log_table: Maps a block of `items` to their log likelihoods, with a row per component.
        items: A pytree with the items along its first axis.
        size: The number of components.
    """

    def __init__(self, log_table: Callable[[Any], Array], items: Any, size: int) -> None:
        self._log_table, self._blocks, self._stored = log_table, in_blocks(items, size), False
        self._count = len(jax.tree.leaves(self._blocks)[0])
        block = jax.eval_shape(self.of, jax.tree.map(lambda x: x[0], self._blocks))
        if self._count * block.size * block.dtype.itemsize <= _STORED_BYTES:
            self._blocks, self._stored = self.scan(lambda table: (None, table))[1], True

    def of(self, items: Any) -> Array:
        """The table for any items, computed afresh."""
        logs = self._log_table(items)
        logs = logs - jnp.max(logs, axis=0)
        # Products of smaller entries would be subnormal.
        return jnp.where(logs < -40, 0, jnp.exp(logs))

    def scan(self, function: Callable[..., Any], *of_items: Array) -> Any:
        """`function(table, *of_items)` gives a term to sum over the blocks, and one to stack."""
        visit = lambda block: function(block[0] if self._stored else self.of(block[0]), *block[1:])
        first = jax.tree.map(lambda x: x[0], (self._blocks, *of_items))
        if self._count == 1:
            total, kept = visit(first)
            return total, jax.tree.map(lambda x: x[None], kept)

        def add(state: Any, block: Any) -> Any:
            term, kept = visit(block)
            if term is None:
                return state, kept
            total, lost = state  # Kahan's sum: a solver is only as good as its gradient
            term -= lost
            return (total + term, (total + term - total) - term), kept

        zero = zeros_like_result(visit, first)[0]
        # Derivatives look a block up again, and keep no copy of it.
        (total, _), kept = lax.scan(jax.checkpoint(add), (zero, zero), (self._blocks, *of_items))
        return total, kept
