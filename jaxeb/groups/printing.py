"""A row per group, as columns and as text."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jaxeb.core.grouping import Grouping
from jaxeb.core.labels import as_list, shown
from jaxeb.core.status import Status
from jaxeb.fitting.findings import QUANTILES, has_grid, prior_quantiles, typical_terms
from jaxeb.fitting.printing import counted, model_title, tallied
from jaxeb.fitting.reports import Report, as_text
from jaxeb.fitting.state import FitState
from jaxeb.fitting.summary import entry_names
from jaxeb.model.fields import Field
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units

_ROWS, _FIELDS = 10, 6
_NAMES = np.array([status.name for status in Status], object)


class Overview(NamedTuple):
    """What is known of the groups without any more fitting."""

    grouping: Grouping
    rows: Units
    prior: Prior
    status: np.ndarray
    method: str

    def columns(
        self, log_marginal: np.ndarray, intervals: dict[str, tuple[np.ndarray, ...]]
    ) -> dict[str, np.ndarray]:
        """What `GroupedFit.summary` returns."""
        observed = np.bincount(self.grouping.numbers(), np.asarray(self.rows.data.observed))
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

    def _estimates(self) -> list[list[str]]:
        """The first groups' fields, by name."""
        return [
            [name, *map(as_text, values[:_ROWS, *index])]
            for field, values in self.prior.shown.items()
            if not self.prior.fields().get(field, Field()).length
            for name, index in entry_names(field, values.shape[1:], self.rows)
        ]

    def report(self, fits: Iterable[FitState]) -> Report:
        """The model, the statuses, and the priors of the first of the groups' `fits`."""
        sizes = self.grouping.sizes
        extent = counted(len(sizes), "group")
        if sizes.any():
            extent = f"{counted(int(sizes.sum()), 'row')} in {extent}"
        else:
            extent += ", saved without their data"
        fields, terms = self._estimates(), ""
        if has_grid(self.prior):
            first = list(islice(fits, _ROWS))
            fields, terms = _shapes(first), typical_terms(first[0])[0]
        cells = [
            ["label", *map(shown, as_list(self.grouping.labels[:_ROWS]))],
            *[["rows", *(f"{size:,}" for size in sizes[:_ROWS])]] * bool(sizes.any()),
            ["status", *_NAMES[self.status[:_ROWS]]],
            *fields[:_FIELDS],
        ]
        title = model_title(self.rows.data, self.prior, self.method)
        lines: Report = [f"{title}: {extent}", f"status: {tallied(self.status)}", cells]
        if terms:
            lines.append(f"each prior is for {terms}")
        if len(fields) > _FIELDS:
            lines.append(f"... and {counted(len(fields) - _FIELDS, 'more column')}; see summary()")
        if len(sizes) > _ROWS:
            lines.append(f"... and {len(sizes) - _ROWS:,} more; see summary()")
        return lines


def _shapes(fits: Iterable[FitState]) -> list[list[str]]:
    """The quantiles of their mixtures, each for its group's average unit."""
    blank = dict.fromkeys(QUANTILES, np.nan)
    rows = [prior_quantiles(fit) if int(fit.status) <= Status.BOUNDARY else blank for fit in fits]
    return [[f"prior {name}", *(as_text(row[name]) for row in rows)] for name in QUANTILES]
