"""Laying ragged groups out as a few rectangular tiles, and reading the rows back.

Every shape costs a compilation, so a tile's sides are powers of 2, groups share a wider tile where
that wastes little, and many groups fill many tiles of one shape.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
lazy from tqdm import tqdm

from jaxeb.core.grouping import Grouping
from jaxeb.model.units import Units
from jaxeb.runtime.arrays import aligned_empty

_LARGEST_TILE = 2**17  # cells
_SMALLEST_TILE = 256  # cells
_FEW_GROUPS, _WIDTH_FOR_FEW, _NARROWEST = 1024, 32, 4
# One more shape must save this many cells, and this many more for each row of the table.
_SHAPE_COST, _SHAPE_COST_PER_ROW = 2**15, 1 / 5
_QUIET_SECONDS = 5.0


class Tile:
    """A batch of shape `(height, width)`: one of `groups` in each line, and then empty lines."""

    def __init__(self, grouping: Grouping, groups: np.ndarray, height: int, width: int) -> None:
        self.groups, self.shape, self._grouping = groups, (height, width), grouping
        self.lengths = np.zeros(height, np.int32)
        self.lengths[: len(groups)] = grouping.sizes[groups]

    @property
    def lines(self) -> np.ndarray:
        """A group for every line. The empty ones repeat the last."""
        return self.groups.take(np.arange(self.shape[0]), mode="clip")

    @property
    def filled(self) -> np.ndarray:
        """Which cells hold a row."""
        return np.arange(self.shape[1], dtype=np.int32) < self.lengths[:, None]

    @property
    def rows(self) -> np.ndarray:
        """The row in each of those cells."""
        return self._grouping.rows(self.groups)

    def gather[Tree](self, table: Tree) -> Tree:
        """This tile's part of columns that `Layout.arranged` gave, padded with zeros."""
        starts, filled = self._grouping.starts[self.lines], self.filled

        def cut(column: np.ndarray) -> np.ndarray:
            width, event = self.shape[1], column.shape[1:]
            shape, strides = (len(column) - width + 1, width, *event), column.strides
            windows = np.ndarray(shape, column.dtype, column, strides=(strides[0], *strides))
            cells = aligned_empty(self.shape + event, column.dtype)  # so that JAX won't copy it
            cells.fill(0)
            np.copyto(cells, windows[starts], where=filled.reshape(self.shape + (1,) * len(event)))
            return cells

        return jax.tree.map(cut, table)

    def scatter(self, results: Any, columns: Any) -> None:
        """Write this tile's results into arrays with the rows first."""
        rows, filled = self.rows, self.filled
        for cells, column in zip(*map(jax.tree.leaves, (results, columns)), strict=True):
            column[rows] = np.asarray(cells)[filled]

    def units(self, table: Units) -> Units:
        """This tile's part of an arranged table, with the padding masked."""
        units = self.gather(table)
        if (clusters := units.clusters) is not None:
            capacity = min(clusters.capacity, self.shape[1])
            units = units._replace(clusters=clusters._replace(capacity=capacity))
        if table.data._mask is not None:
            return units
        mask = aligned_empty(self.shape, table.data.dtype)
        mask[:] = self.filled
        return units._replace(data=units.data._replace(_mask=mask))


def plan(grouping: Grouping, groups: np.ndarray, tallest: int = sys.maxsize) -> list[Tile]:
    """Tiles for the groups with these numbers."""
    sizes = grouping.sizes[groups]
    narrowest = _WIDTH_FOR_FEW if len(groups) <= _FEW_GROUPS else _NARROWEST
    powers = np.frexp(np.maximum(sizes, narrowest) - 1)[1]
    tiles, below = [], 0
    for power in _powers(np.bincount(powers), _SHAPE_COST + _SHAPE_COST_PER_ROW * sizes.sum()):
        members, width = groups[(powers > below) & (powers <= power)], 2**power
        height = max(1 << (len(members) - 1).bit_length(), _SMALLEST_TILE // width)
        height = min(height, tallest, max(_LARGEST_TILE // width, 1))
        tiles += [
            Tile(grouping, members[i : i + height], height, width)
            for i in range(0, len(members), height)
        ]
        below = power
    return tiles


def _powers(counts: np.ndarray, shape_cost: float) -> list[int]:
    """The widths, as powers of 2, that cost least when `counts[p]` groups need at least 2^p."""
    within = np.cumsum(counts)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for power in np.flatnonzero(counts).tolist():
        best[power] = min(
            (cost + shape_cost + (within[power] - within[last]) * 2**power, [*chosen, power])
            for last, (cost, chosen) in best.items()
        )
    return best[len(counts) - 1][1]


class Layout:
    """The tiles that hold a table, and each group's tile and line."""

    def __init__(self, grouping: Grouping, tiles: list[Tile]) -> None:
        self.grouping, self.tiles, self.rows = grouping, tiles, int(grouping.sizes.sum())
        self.tile_of, self.line_of = np.empty((2, len(grouping.sizes)), np.intp)
        for number, tile in enumerate(tiles):
            self.tile_of[tile.groups] = number
            self.line_of[tile.groups] = np.arange(len(tile.groups))

    def arranged[Tree](self, table: Tree) -> Tree:
        """Columns with each group's rows together, and room at the end for the widest tile.

        One pass over shuffled rows is faster than a pass for each tile.
        """
        length, order = self.rows + max(tile.shape[1] for tile in self.tiles), self.grouping.order

        def arrange(column: Any) -> np.ndarray:
            result = np.empty((length, *column.shape[1:]), column.dtype)
            if order is None:
                result[: self.rows] = column
            else:
                np.asarray(column).take(order, axis=0, out=result[: self.rows], mode="clip")
            return result

        return jax.tree.map(arrange, table)

    def to_rows(self, parts: Iterable[Any]) -> Any:
        """One pytree of per-unit results for each tile, as one in the rows' order."""
        empty, columns = lambda x: np.empty((self.rows, *x.shape[2:]), x.dtype), None
        for tile, part in zip(self.tiles, parts, strict=True):
            columns = jax.tree.map(empty, part) if columns is None else columns
            tile.scatter(part, columns)
        return columns

    def to_groups(self, parts: Iterable[Any]) -> Any:
        """One pytree of per-dataset results for each tile, as one in the labels' order."""
        firsts = np.cumsum([0] + [tile.shape[0] for tile in self.tiles])
        lines = firsts[self.tile_of] + self.line_of
        return jax.tree.map(lambda *tiles: np.concatenate(jax.device_get(tiles))[lines], *parts)

    def with_progress[Tree](self, results: Iterable[Tree]) -> Iterator[Tree]:
        """Pass on a result for each tile, with a bar on a terminal if they take long."""
        style = {"unit": " rows", "unit_scale": True, "leave": False, "disable": None}
        with tqdm(total=self.rows, delay=_QUIET_SECONDS, **style) as bar:
            for tile, result in zip(self.tiles, results, strict=True):
                yield result
                bar.update(int(tile.lengths.sum()))
