"""A row per group, as columns and as text."""

from typing import Any, NamedTuple

import numpy as np

from jaxeb.core.grouping import Grouping
from jaxeb.core.labels import as_list, shown
from jaxeb.core.status import Status
from jaxeb.fitting.printing import (
    QUANTILES,
    as_text,
    counted,
    model_title,
    prior_quantiles,
    tallied,
)
from jaxeb.fitting.reports import Report
from jaxeb.model.fields import Field
from jaxeb.model.prior import Prior
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import pick

_ROWS, _FIELDS = 10, 6
_NAMES = np.array([status.name for status in Status], object)


class Overview(NamedTuple):
    """What is known of the groups without any more fitting."""

    grouping: Grouping
    data: Observation
    prior: Prior
    status: np.ndarray
    method: str

    def columns(
        self, log_marginal: np.ndarray, intervals: dict[str, tuple[np.ndarray, ...]]
    ) -> dict[str, np.ndarray]:
        """What `GroupedFit.summary` returns."""
        observed = np.bincount(self.grouping.numbers(), np.asarray(self.data.observed))
        columns = {
            "label": self.grouping.labels.copy(),
            "rows": self.grouping.sizes.copy(),
            "observed": observed.astype(int),
            "status": _NAMES[self.status],
            "log_marginal": log_marginal,
        }
        for field in filter(intervals.__contains__, self.prior.given):
            parts = [self._scalars(field, values) for values in intervals[field]]
            for name in parts[0]:
                for suffix, part in zip(("", "_lower", "_upper"), parts, strict=True):
                    columns[name + suffix] = part[name]
        return columns

    def _scalars(self, field: str, values: Any) -> dict[str, np.ndarray]:
        """A column for each entry of a field, unless it is as long as a mixture's grid."""
        if self.prior.fields().get(field, Field()).length:
            return {}
        entries = np.ndindex(values.shape[1:])
        return {"_".join(map(str, (field, *index))): values[:, *index] for index in entries}

    def _shapes(self) -> list[list[str]]:
        """The quantiles of the first groups' priors, if those are mixtures on a grid."""
        if not any(self.prior.fields()[name].length for name in self.prior.given):
            return []
        blank = dict.fromkeys(QUANTILES, np.nan)
        rows = [
            prior_quantiles(pick(self.prior, i), self.data) if status <= Status.BOUNDARY else blank
            for i, status in enumerate(self.status[:_ROWS])
        ]
        return [[f"prior {name}", *(as_text(row[name]) for row in rows)] for name in QUANTILES]

    def report(self) -> Report:
        """The model, the statuses, and the first groups' priors."""
        sizes = self.grouping.sizes
        extent = f"{counted(int(sizes.sum()), 'row')} in {counted(len(sizes), 'group')}"
        fields = [
            [name, *map(as_text, column[:_ROWS])]
            for field, values in self.prior.shown.items()
            for name, column in self._scalars(field, values).items()
        ]
        cells = [
            ["label", *map(shown, as_list(self.grouping.labels[:_ROWS]))],
            ["rows", *(f"{size:,}" for size in sizes[:_ROWS])],
            ["status", *_NAMES[self.status[:_ROWS]]],
            *(self._shapes() or fields[:_FIELDS]),
        ]
        title = model_title(self.data, self.prior, self.method)
        lines: Report = [f"{title}: {extent}", f"status: {tallied(self.status)}", cells]
        if len(sizes) > _ROWS:
            lines.append(f"... and {len(sizes) - _ROWS:,} more; see summary()")
        return lines
