"""The decisions for a `GroupedFit`: each group is its own dataset.

The padding is unobserved, so it is never called or ranked, and its weight in a total is 0.
"""

# mypy: disable-error-code="misc"
# It would have each registered type be a subclass of `Fit`.

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.decisions.calls import Summary, checked_threshold, discoveries, per_unit, ranks, total
from jaxeb.decisions.choices import Chances, best, contests_of, contrast, positions
from jaxeb.decisions.robust import robust_interval
from jaxeb.groups.layout import Tile
from jaxeb.groups.result import GroupedFit


@discoveries.register(GroupedFit)
def _discoveries(fit: Any, *, threshold: ArrayLike = 0.0, **options: Any) -> Any:
    each = lambda tile, own: discoveries(tile, threshold=own, **options)
    return fit._per_row(each, fit._tiled("threshold", checked_threshold(fit, threshold)))


@ranks.register(GroupedFit)
def _ranks(fit: GroupedFit, key: Array, **options: Any) -> Summary:
    return fit._per_row(lambda tile: ranks(tile, key, **options))


@total.register(GroupedFit)
def _total(fit: GroupedFit, key: Array, *, weights: ArrayLike = 1.0, **options: Any) -> Summary:
    each = lambda tile, own: total(tile, key, weights=own, **options)
    return fit._per_group(each, _finite_tiles(fit, "weights", weights))


@best.register(GroupedFit)
def _best(fit: Any, key: Array, *, among: Any = None, **options: Any) -> Chances:
    if (contests := contests_of(among, fit.data)) is None:
        return fit._per_row(lambda tile: best(tile, key, **options))
    table = fit._layout.arranged(contests)

    def each(fit: Any, tile: Tile) -> Chances:
        own = tile.gather(table)._replace(capacity=min(contests.capacity, tile.shape[1]))
        return best(fit, key, among=own, **options)

    return fit._per_row(each, fit._layout.tiles)


@contrast.register(GroupedFit)
def _contrast(fit: Any, key: Array, against: ArrayLike, **options: Any) -> Summary:
    others, grouping = np.asarray(positions(against, fit.data)), fit._layout.grouping
    groups, places = grouping.numbers(), np.empty(len(others), np.int32)
    if (strays := np.flatnonzero(groups[others] != groups)).size:
        raise ValueError(
            f"`against[{strays[0]}]` is a row of another group. Give a row of its own."
        )
    every = np.arange(len(grouping.sizes))
    places[grouping.rows(every)] = np.arange(len(places)) - np.repeat(
        np.cumsum(grouping.sizes) - grouping.sizes, grouping.sizes
    )
    column = fit._layout.arranged(places[others])
    each = lambda fit, tile: contrast(fit, key, tile.gather(column), **options)
    return fit._per_row(each, fit._layout.tiles)


@robust_interval.register(GroupedFit)
def _robust_interval(fit: GroupedFit, level: ArrayLike = 0.95) -> Any:
    return fit._per_row(lambda tile: robust_interval(tile, level))


def _finite_tiles(fit: Any, name: str, values: ArrayLike) -> Iterable[np.ndarray]:
    """Checked before they are tiled, so that an error names the row."""
    return fit._tiled(name, per_unit(fit, name, values))
