"""Merging the like units of one long dataset into cells, each of which stands for many.

Cells are rectangles in the log standard error and the estimate. A few weighted units with a cell's
moments then teach a prior all that its members would. Cells have one size, so a dataset that is
spread more widely gets more of them. That number sets shapes, and so only a direct call merges.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import padded_on_host, pick
from jaxeb.runtime.promotion import promoting
from jaxeb.runtime.threads import in_order

_HEIGHTS = (2**-14, 2**-4)  # the least and the greatest
_ROOM = (64, 256)  # rows: the sizes of window that are compiled
_FEWEST_COLUMNS = 512
_CHUNK = 2**17  # units; a longer float32 sum would lose too many digits
_SAMPLE = 1024  # units that show where the window should be


class Window(NamedTuple):
    """The part of the endless lattice of cells that is tallied. Other units stay as they are.

    Attributes:
        width: That of a cell, in standard errors.
        height: That of a cell, in the log standard error.
        first_columns: The lattice's column at which each row starts.
        typical: A unit. Those that are merged share its other fields, such as `df`.
    """

    width: Any
    height: Any
    first_row: Any
    rows: Any
    first_columns: Any
    typical: Observation

    @classmethod
    def around(cls, data: Observation, width: float, for_trend: bool) -> Self:
        """A window for the bulk of the data. Where it is does not change what a cell holds."""
        places = np.arange(_SAMPLE) * 0.6180339887 % 1 * data.shape[0]
        sample = pick(data, places.astype(int))
        estimate, se, observed = map(np.asarray, programs.run(_stabilised, (), sample))
        usable = observed & np.isfinite(estimate) & (se > 0) & (se < np.inf)
        estimate, se = (x[usable] if usable.any() else np.ones(1) for x in (estimate, se))
        height = _height_for_trend(estimate, se) if for_trend else _HEIGHTS[1]
        low, middle, high = np.round(np.quantile(np.log(se) / height, [0.002, 0.5, 0.998]))
        margin = 2 + (high - low) // 3
        rows = min(high - low + 1 + 2 * margin, _ROOM[-1])
        first = max(low - margin, min(middle - rows // 2, high + margin + 1 - rows))
        kept = usable if usable.any() else ~usable
        typical = jax.tree.map(lambda x: np.sort(x[kept])[kept.sum() // 2, None], sample)
        room = next(size for size in _ROOM if rows <= size)
        widths = width * np.exp(height * (first + np.arange(room)))
        starts = np.round(np.median(estimate) / widths) - room * _FEWEST_COLUMNS // rows // 2
        lattice: Any = [np.asarray(x, data.dtype) for x in (width, height, first, rows, starts)]
        return cls._make([*lattice, typical])

    @property
    def size(self) -> int:
        """How many slots it has for cells. The one after them is for the units outside it."""
        return len(self.first_columns) * _FEWEST_COLUMNS

    def locate(self, data: Observation) -> tuple[Array, Array, Array]:
        """Each unit's slot, and how far across and up it is from the middle of its cell."""
        estimate, se = data.stabilised()
        up, columns = jnp.log(se) / self.height, self.size // self.rows
        row = jnp.round(up)
        across = estimate * (jnp.exp(-self.height * row) / self.width)
        column, y = jnp.round(across), row - self.first_row
        x = column - self.first_columns.at[y.astype(jnp.int32)].get(mode="clip")
        inside = data.observed & (x >= 0) & (x < columns) & (y >= 0) & (y < self.rows)
        moving = {"_mask", *data.from_stabilised(estimate, se)}
        for name, values in vars(data).items():
            if name not in moving and values is not None:
                inside &= values == getattr(self.typical, name)
        slot = jnp.where(inside, y * columns + x, self.size).astype(jnp.int32)
        return slot, jnp.where(inside, across - column, 0), jnp.where(inside, up - row, 0)

    def units_at(self, slot: np.ndarray, across: np.ndarray, up: np.ndarray) -> Observation:
        """The inverse of `locate`, on the host."""
        columns, dtype = self.size // int(self.rows), self.typical.dtype
        row = slot // columns + float(self.first_row)
        width = self.width * np.exp(self.height * row)
        column = slot % columns + self.first_columns[slot // columns].astype(float)
        fields = self.typical.from_stabilised(
            (column + across) * width, np.exp(self.height * (row + up))
        )
        fields = {name: np.ravel(x).astype(dtype) for name, x in fields.items()}
        count = np.broadcast(slot, across).size
        return padded_on_host(self.typical, count)._replace(**fields, _mask=np.ones(count, dtype))


def _height_for_trend(estimate: np.ndarray, se: np.ndarray) -> float:
    """A trend in precision needs many rows, and must move θ little within each."""
    if len(se) < 8:
        return _HEIGHTS[1]
    order = np.argsort(se)
    logs, estimates = np.array_split(np.log(se[order]), 2), np.array_split(estimate[order], 2)
    # A part of the rise between the two halves is chance.
    chance = 4 * np.mean([np.ptp(np.quantile(x, [0.25, 0.75])) for x in estimates]) / len(se) ** 0.5
    rise = abs(np.median(estimates[1]) - np.median(estimates[0])) - chance
    run = logs[1].mean() - logs[0].mean()
    wanted = run / max(5, 4 * rise / np.median(se)) if run > 1e-5 else 1
    return 2 ** np.floor(np.log2(np.clip(wanted, *_HEIGHTS)))


class Cells(NamedTuple):
    """The occupied cells of one dataset. Distances are in cells, from each one's middle.

    Attributes:
        members: How many entries each holds, whatever their weights.
        means: Across and up, as are `sds`.
        skew: That of the distances across.
        strays: The places of the observed units that no cell holds.
    """

    units: Units
    window: Window
    slots: np.ndarray
    members: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    sds: np.ndarray
    skew: np.ndarray
    correlation: np.ndarray
    strays: np.ndarray

    @classmethod
    def of(cls, units: Units, width: float = 0.25, for_trend: bool = False) -> Self:
        """Tally one dataset's concrete units."""
        units = jax.tree.map(np.asarray, units)
        window = Window.around(units.data, width, for_trend)
        sums, strays = np.zeros((window.size + 1, 8)), []
        for part, outside in in_chunks(partial(_tally, window), units):
            sums += part
            strays.append(outside)
        slots = np.flatnonzero(sums[: window.size, 1] > 0)
        members, weights = sums[slots, :2].T
        x, y, xx, yy, xy, xxx = sums[slots, 2:].T / weights
        means, squares = np.stack([x, y]), np.stack([xx, yy])
        variances = squares - means**2
        rounding = _CHUNK / 4 * np.finfo(units.data.dtype).eps  # in a sum of equal terms
        sds = np.sqrt(np.where(variances > rounding * squares + 1e-12, variances, 0))
        scale = np.where(sds > 0, sds, np.inf)
        skew = (xxx - 3 * x * xx + 2 * x**3) / scale[0] ** 3
        correlation = np.clip((xy - x * y) / scale[0] / scale[1], -1, 1)
        parts = members, weights, means, sds, skew, correlation, np.concatenate(strays)
        return cls(units, window, slots, *parts)

    def condensed(self) -> Units:
        """The strays, and up to four weighted units with each cell's moments.

        A unit at the mean alone would hide the spread within cells, which a million units can see.
        """
        sides = np.array([[-1.0], [1.0]])
        scores = self.skew / 2 + sides * np.sqrt(1 + self.skew**2 / 4)  # Gauss's two-point rule
        shares = np.abs(scores[::-1]) / (scores[1] - scores[0])
        # Each of those points is split, above and below the cell's regression line.
        rest = np.sqrt(1 - self.correlation**2) * (np.abs(self.correlation) < 0.9999)
        across = self.means[0] + self.sds[0] * scores
        up = self.means[1] + self.sds[1] * (self.correlation * scores + rest * sides[:, None])
        weights = self.weights * np.where(self.sds[0] > 0, shares, sides > 0)
        weights = weights * np.where(self.sds[1] * rest > 0, 0.5, sides[:, None] > 0)
        slots, across, up = (
            np.broadcast_to(x, up.shape)[weights > 0] for x in (self.slots, across, up)
        )
        dtype = self.units.data.dtype
        merged = Units(
            self.window.units_at(slots, across, up), weights=weights[weights > 0].astype(dtype)
        )
        strays = chosen(self.units, self.strays)
        if strays.weights is None:
            strays = strays._replace(weights=np.ones(len(self.strays), dtype))
        return jax.tree.map(lambda *x: np.concatenate(x), merged, strays)


def chosen(units: Units, places: np.ndarray | slice) -> Units:
    """Some of the units on the host, with a mask whether or not they had one."""
    some = pick(units, places)
    return some._replace(data=some.data.masked_beyond(some.data.shape[0]))


def in_chunks(job: Callable[[Units, int, int], Any], units: Units) -> Iterator[Any]:
    """`job(chunk, start, repeats)` for chunks of one size, so that all lengths share its code.

    The last chunk begins with `repeats` units of the one before.
    """
    length = units.data.shape[0]
    size = _CHUNK if length > 2 * _CHUNK else min(_CHUNK // 4, length)

    def run(place: int) -> Any:
        start = min(place, length - size)
        return job(pick(units, slice(start, start + size)), start, place - start)

    return in_order(run, range(0, length, size))


@promoting
def _stabilised(data: Observation) -> tuple[Array, Array, Array]:
    return *data.stabilised(), data.observed


def _tally(window: Window, chunk: Units, start: int, repeats: int) -> tuple[np.ndarray, ...]:
    sums, slot = map(np.asarray, programs.run(_sums, (), chunk, window, np.int32(repeats)))
    if chunk.weights is not None:  # float32 would round a sum of like fractions one way
        exact = np.bincount(np.minimum(slot, window.size), chunk.weights, window.size + 1)
        with np.errstate(invalid="ignore"):
            sums = np.c_[sums[:, 0], sums[:, 1:] * (exact / np.maximum(sums[:, 1], 1e-30))[:, None]]
    return sums, start + np.flatnonzero(slot == window.size)


@promoting
def _sums(units: Units, window: Window, repeats: Array) -> tuple[Array, Array]:
    """Each slot's sums, and each unit's slot. That of a unit which is not counted is past all."""
    slot, x, y = window.locate(units.data)
    weights = jnp.ones_like(x) if units.weights is None else units.weights
    is_new = jnp.arange(len(x)) >= repeats
    slot = jnp.where(is_new & (weights >= 0) & (weights < jnp.inf), slot, window.size)
    powers = [weights * power for power in (1, x, y, x * x, y * y, x * y, x * x * x)]
    terms = jnp.stack([jnp.ones_like(x), *powers], axis=1)
    sums = jnp.zeros((window.size + 1, 8), x.dtype).at[slot].add(terms, mode="promise_in_bounds")
    return sums, jnp.where(units.data.observed & is_new, slot, window.size + 1)
