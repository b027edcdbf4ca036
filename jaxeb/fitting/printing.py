"""A fit as text."""

import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxeb.core.status import Status
from jaxeb.fitting.state import FitState
from jaxeb.fitting.verdict import is_testable, residuals_of, verdict_on
from jaxeb.model.prior import Prior
from jaxeb.observations.base import Observation

_ROWS = 10
_WIDTH = 100
_MEANINGS = {
    Status.OK: "OK",
    Status.BOUNDARY: "BOUNDARY (an estimate is at the end of its range, such as a spread of 0)",
    Status.TOO_FEW_UNITS: "TOO_FEW_UNITS (the prior can't be learned, so estimates are raw)",
    Status.NOT_CONVERGED: "NOT_CONVERGED (the results may be inaccurate)",
    Status.INVALID_INPUT: "INVALID_INPUT (the results are NaN)",
}


def describe(fit: FitState, table: Callable[[Any], dict[str, np.ndarray]]) -> str:
    """The model, the status, and the first dataset's prior, any misfit, and first units."""
    *batch, k = fit.data.shape
    title, size = model_title(fit.data, fit.prior, fit.method), counted(k, "unit")
    size += " with weights" * (fit._units.weights is not None)
    if batch:
        lines = [f"{title}: batch {tuple(batch)} of {size}", f"status: {tallied(fit.status)}"]
        if not fit.status.size:
            return lines[0]
        lines.append("first dataset:")
        fit = jax.tree.map(lambda x: x[(0,) * len(batch)], fit)
    else:
        lines = [f"{title}: {size}", f"status: {_MEANINGS[Status(int(fit.status))]}"]

    fields = ", ".join(
        f"{name} {as_text(value)}" for name, value in fit.prior.given.items() if name[0] != "_"
    )
    shown = max(_ROWS // fit.mean[0].size, 1)  # a vector takes a row per coordinate
    head = fit
    if k > 4096:  # a shorter dataset's whole table is quick, and its code is shared
        cut = lambda name: jax.tree.map(lambda x: x[:shown], getattr(fit, name))
        head = fit._replace(**{name: cut(name) for name in ("mean", "sd", "_units")})
    columns = {name: column[:shown] for name, column in table(head).items()}
    lines += [f"prior: {fields}", *_misfit(fit), *_table(columns)]
    if k > shown:
        lines.append(f"... and {k - shown:,} more; see table()")
    return "\n".join(lines)


def _misfit(fit: FitState) -> list[str]:
    """What the residuals have against the prior, and the remedy. Nothing if they accept it."""
    residuals = residuals_of(fit) if is_testable(fit) else None
    verdict = residuals and verdict_on(fit, residuals)
    if not verdict:
        return []
    notes = []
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
    indents = {"initial_indent": "check: ", "subsequent_indent": " " * len("check: ")}
    return [line for note in notes for line in textwrap.wrap(note, _WIDTH, **indents)]  # type: ignore[arg-type]


def model_title(data: Observation, prior: Prior, method: str) -> str:
    return f'{type(data).__name__} data with a {type(prior).__name__}, method "{method}"'


def tallied(statuses: Any) -> str:
    counts = sorted(Counter(np.asarray(statuses).ravel().tolist()).items())
    return ", ".join(f"{n:,} {_MEANINGS[Status(code)]}" for code, n in counts)


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def as_text(value: object) -> str:
    text = np.array2string(
        np.asarray(value), formatter={"float_kind": "{:.4g}".format}, threshold=8, separator=", "
    )
    return " ".join(text.split())


def _table(columns: dict[str, np.ndarray]) -> list[str]:
    titles = {"lower": "2.5%", "upper": "97.5%"}
    cells = [["unit", *(", ".join(map(str, i)) for i in np.ndindex(columns["raw"].shape))]]
    cells += [[titles.get(name, name), *map(as_text, x.ravel())] for name, x in columns.items()]
    return aligned(cells)


def aligned(cells: list[list[str]]) -> list[str]:
    """Columns of text as the lines of a table."""
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return ["  ".join(row) for row in zip(*padded, strict=True)]
