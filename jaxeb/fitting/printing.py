"""A fit as text."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from jaxeb.core.status import Status
from jaxeb.fitting.findings import findings, prior_line
from jaxeb.fitting.reports import Report, numbers
from jaxeb.fitting.state import FitState
from jaxeb.fitting.verdict import (
    follows_precision,
    is_checkable,
    is_testable,
    residuals_of,
    verdict_on,
)
from jaxeb.model.prior import Prior
from jaxeb.observations.base import Observation

_ROWS = 10
PRECISION_NOTE = (
    "the effects depend on the units' precision. Pass `precision_trend=True`, or leave the prior "
    "out. If each `se` was computed from its estimate, fit the counts instead."
)
_MEANINGS = {
    Status.OK: "OK",
    Status.BOUNDARY: "BOUNDARY (an estimate is at the end of its range, such as a spread of 0)",
    Status.TOO_FEW_UNITS: "TOO_FEW_UNITS (the prior can't be learned, so estimates are raw)",
    Status.NOT_CONVERGED: "NOT_CONVERGED (the results may be inaccurate)",
    Status.INVALID_INPUT: "INVALID_INPUT (the results are NaN)",
}


def describe(fit: Any) -> Report:
    """The model and status of a `Fit`, and then what a paper would say of its first dataset."""
    *batch, k = fit.data.shape
    title = model_title(fit.data, fit.prior, fit.method)
    size = counted(k, "unit") + " with weights" * (fit._units.weights is not None)
    if not k:
        size = "datasets saved without their data" if batch else "saved without its data"
    elif not batch and (unobserved := int(np.sum(~np.asarray(fit.data.observed)))):
        size += f", {unobserved:,} unobserved"
    if batch:
        lines: Report = [
            f"{title}: batch {tuple(batch)} of {size}",
            f"status: {tallied(fit.status)}",
        ]
        if not fit.status.size:
            return lines[:1]
        lines.append("first dataset:")
        first = jax.tree.map(lambda x: x[(0,) * len(batch)], fit)
        fit = first._replace(_units=first._units.named_like(fit._units))
    else:
        lines = [f"{title}: {size}", f"status: {_MEANINGS[Status(int(fit.status))]}"]

    lines.append(prior_line(fit))
    if not k:
        return lines
    count = max(_ROWS // fit.mean[0].size, 1)  # a vector takes a row per coordinate
    head = fit
    if k > 4096:  # a shorter dataset's whole table is quick, and its code is shared
        cut = lambda name: jax.tree.map(lambda x: x[:count], getattr(fit, name))
        head = fit._replace(**{name: cut(name) for name in ("mean", "sd", "_units")})
    columns = {name: column[:count] for name, column in head._columns().items()}
    lines += [*findings(fit), *(f"check: {note}" for note in _misfit(fit)), _table(columns)]
    if k > count:
        lines.append(f"... and {k - count:,} more; see table()")
    return lines


def _misfit(fit: FitState) -> list[str]:
    """What the residuals have against the prior, and the remedy. Nothing if they accept it."""
    residuals = residuals_of(fit) if is_checkable(fit) else None
    notes = [PRECISION_NOTE] if residuals and follows_precision(fit, residuals) else []
    verdict = residuals and is_testable(fit) and verdict_on(fit, residuals)
    if not verdict:
        return notes
    if verdict.given:
        names = " and ".join(f"`{name}`" for name in verdict.given)
        faults = " and ".join(dict.fromkeys(misfit.value for misfit in verdict.given.values()))
        notes.append(
            f"the residuals reject the given {names}: they {faults}. "
            "A field that is left as None is estimated."
        )
    if verdict.shape:
        note = f"the residuals reject the prior's shape: they {verdict.shape.value}. "
        notes.append(f"{note}Try eb.{verdict.instead}().")
    return notes


def model_title(data: Observation, prior: Prior, method: str) -> str:
    name = type(prior).__name__
    return f'{type(data).__name__} data with a{"n" * (name[0] in "AEIO")} {name}, method "{method}"'


def tallied(statuses: Any) -> str:
    counts = sorted(Counter(np.asarray(statuses).ravel().tolist()).items())
    return ", ".join(f"{n:,} {_MEANINGS[Status(code)]}" for code, n in counts)


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _table(columns: dict[str, np.ndarray]) -> list[list[str]]:
    places = (", ".join(map(str, i)) for i in np.ndindex(columns["raw"].shape))
    return [["unit", *places], *numbers(columns)]
