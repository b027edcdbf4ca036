"""Reading a long dataset's posteriors from a few points in each of its cells.

A quadratic is fitted in each cell, and checked. Units that it would not serve are worked out
singly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.fitting.cells import Cells, Window, chosen, in_chunks
from jaxeb.model.units import Units
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import aligned_empty
from jaxeb.runtime.promotion import promoting
from jaxeb.runtime.threads import in_order

type Exact = Callable[[Units], Sequence[Array]]
"""Gives the scale on which each unit's errors are judged, and then its results."""

_TOLERANCE = 0.004  # on that scale
_MOST_COPIED = 2**20  # units
_HALF = [(x, y) for x in (-0.5, 0.5) for y in (-0.5, 0.5)]
_NODES = np.array([(x, y) for x in (0, -1, 1) for y in (0, -1, 1)] + _HALF).T


def _powers(x: Any, y: Any) -> list[Any]:
    return [1 + 0 * x, x, y, x * x, x * y, y * y]


def interpolated(cells: Cells, exact: Exact) -> list[Array]:
    """The results that `exact` would give for all the units."""
    units, crowded = cells.units._replace(weights=None), cells.members > _NODES.shape[1]
    # The nodes span the part of the cell where its members are, which for counts may be one point.
    means, reach = cells.means[:, crowded], 3 * cells.sds[:, crowded] + 0.005
    low, high = np.maximum(means - reach, -0.501), np.minimum(means + reach, 0.501)
    middle, half, slots = (low + high) / 2, (high - low) / 2, cells.slots[crowded]
    nodes = cells.window.units_at(slots, *(middle[:, None] + half[:, None] * _NODES[..., None]))
    unobserved = cells.window.typical.masked_beyond(0)
    values = _in_blocks(exact, Units(jax.tree.map(np.append, nodes, unobserved)))
    at_nodes = values[:, :-1].astype(float).reshape(len(values), _NODES.shape[1], -1)
    values = values[1:]
    table = np.zeros((4 + 6 * len(values), cells.window.size + 1), values.dtype)
    table[0], table[2] = 9, 1  # a cell with no quadratic has a box that holds no unit
    coef, fits = _quadratics(at_nodes[1:], at_nodes[0])
    table[:, slots[fits]] = np.concatenate([middle, 1 / half, *coef])[:, fits]

    results = [aligned_empty(units.data.shape, values.dtype) for _ in values]
    shared = jax.device_put((cells.window, table, values[:, -1]))

    def fill(chunk: Units, start: int, repeats: int) -> np.ndarray:
        missed, *parts = [np.asarray(x)[repeats:] for x in programs.run(_read, (), chunk, *shared)]
        for whole, part in zip(results, parts, strict=True):
            whole[start + repeats :][: len(part)] = part
        return start + repeats + np.flatnonzero(missed)

    missed = np.concatenate(list(in_chunks(fill, units)))
    for start in range(0, len(missed), _MOST_COPIED):
        places = missed[start : start + _MOST_COPIED]
        found = _in_blocks(exact, chosen(units, places), values.shape[1])[1:]
        for whole, part in zip(results, found, strict=True):
            whole[places] = part
    return jax.device_put(results, may_alias=True)


def _quadratics(values: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients from values of shape (results, nodes, cells), and which cells they fit."""
    design = np.stack(_powers(*_NODES), axis=1)
    with np.errstate(invalid="ignore"):
        gaps = values - values[:, :1]  # so that a limit on a point mass stays exactly there
        coef = np.linalg.pinv(design) @ gaps
        error = np.max(np.abs(design @ coef - gaps), axis=(0, 1))
        coef[:, 0] += values[:, 0]
    return coef, error <= _TOLERANCE * scales.min(axis=0)


def _in_blocks(exact: Exact, units: Units, others: int = 0) -> np.ndarray:
    """Blocks have one of two sizes, the larger if these units or the `others` are many."""
    (length,) = units.data.shape
    size = 2048 if max(length, others) > 1024 else 256
    run = lambda start: np.stack(exact(chosen(units, slice(start, start + size)).filled_up(size)))
    return np.concatenate(list(in_order(run, range(0, length, size))), axis=1)[:, :length]


@promoting
def _read(units: Units, window: Window, table: Array, unobserved: Array) -> list[Array]:
    """Which units no quadratic serves, and then the results for the others."""
    slot, *place = window.locate(units.data)
    look_up = lambda row: (
        table[row].at[slot].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    x, y = ((value - look_up(axis)) * look_up(2 + axis) for axis, value in enumerate(place))
    powers, inside = _powers(x, y), jnp.maximum(jnp.abs(x), jnp.abs(y)) <= 1
    results = [units.data.observed & ~inside]
    for number, unseen in enumerate(unobserved):
        terms = [power * look_up(4 + 6 * number + j) for j, power in enumerate(powers)]
        results.append(jnp.where(units.data.observed, terms[0] + sum(terms[2:], terms[1]), unseen))
    return results
