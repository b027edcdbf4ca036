"""A row per group, as columns and as text."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxeb.core.status import Status
from jaxeb.fitting.printing import MEANINGS, as_text
from jaxeb.groups.labels import as_list, shown
from jaxeb.priors.base import Prior
from jaxeb.priors.mixture import MixturePrior

if TYPE_CHECKING:
    from jaxeb.groups.result import GroupedFit

_ROWS, _FIELDS = 10, 6
_NAMES = np.array([status.name for status in Status], object)


def summary_columns(
    fit: "GroupedFit", intervals: dict[str, tuple[np.ndarray, ...]]
) -> dict[str, np.ndarray]:
    """What `GroupedFit.summary` returns."""
    grouping = fit._layout.grouping
    observed = np.bincount(grouping.numbers(), np.asarray(fit.data.observed)).astype(int)
    columns = {
        "label": fit.labels.copy(),
        "rows": grouping.sizes.copy(),
        "observed": observed,
        "status": _NAMES[fit.status],
        "log_marginal": fit.log_marginal,
    }
    for field in filter(intervals.__contains__, fit.prior.given):
        parts = [_scalars(fit.prior, field, values) for values in intervals[field]]
        for name in parts[0]:
            for suffix, part in zip(("", "_lower", "_upper"), parts, strict=True):
                columns[name + suffix] = part[name]
    return columns


def _scalars(prior: Prior, field: str, values: Any) -> dict[str, np.ndarray]:
    """A column for each entry of a field, unless it is as long as a mixture's grid."""
    if values.ndim > 1 and isinstance(prior, MixturePrior):
        return {}
    entries = np.ndindex(values.shape[1:])
    return {"_".join(map(str, (field, *index))): values[:, *index] for index in entries}


def describe(fit: "GroupedFit") -> str:
    """The model, the statuses, and the first groups' priors. It compiles nothing."""
    prior, sizes = fit.prior, fit._layout.grouping.sizes
    count = lambda n, noun: f"{n:,} {noun}{'s' * (n != 1)}"
    statuses = sorted(Counter(fit.status.tolist()).items())
    lines = [
        f'{type(fit.data).__name__} data with a {type(prior).__name__}, method "{fit.method}": '
        f"{count(int(sizes.sum()), 'row')} in {count(len(fit), 'group')}",
        "status: " + ", ".join(f"{n:,} {MEANINGS[Status(code)]}" for code, n in statuses),
    ]
    fields = [
        [name, *map(as_text, column[:_ROWS])]
        for field, values in prior.given.items()
        if field[0] != "_"
        for name, column in _scalars(prior, field, values).items()
    ]
    cells = [
        ["label", *map(shown, as_list(fit.labels[:_ROWS]))],
        ["rows", *(f"{size:,}" for size in sizes[:_ROWS])],
        ["status", *_NAMES[fit.status[:_ROWS]]],
        *fields[:_FIELDS],
    ]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    lines += ["  ".join(row) for row in zip(*padded, strict=True)]
    if len(fit) > _ROWS:
        lines.append(f"... and {len(fit) - _ROWS:,} more; see summary()")
    return "\n".join(lines)
