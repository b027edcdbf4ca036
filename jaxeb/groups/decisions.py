"""`discoveries`, `ranks` and `total` for a `GroupedFit`: each group is its own dataset.

The padding is unobserved, so it is never called or ranked, and its weight in a total is 0.
"""

# mypy: disable-error-code="misc"
# It would have each registered type be a subclass of `Fit`.

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.decisions import Summary, checked_threshold, discoveries, per_unit, ranks, total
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


def _finite_tiles(fit: Any, name: str, values: ArrayLike) -> Iterable[np.ndarray]:
    """Checked before they are tiled, so that an error names the row."""
    return fit._tiled(name, per_unit(fit, name, values))
