"""A fit as text."""

import textwrap
from collections import Counter
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxeb.core.status import Status
from jaxeb.fitting.verdict import is_testable, residuals_of, verdict_on

if TYPE_CHECKING:
    from jaxeb.fitting.result import Fit

_ROWS = 10
_WIDTH = 100
MEANINGS = {
    Status.OK: "OK",
    Status.BOUNDARY: "BOUNDARY (a spread is estimated as 0, so units are pooled completely)",
    Status.TOO_FEW_UNITS: "TOO_FEW_UNITS (the prior can't be learned, so estimates are raw)",
    Status.NOT_CONVERGED: "NOT_CONVERGED (the results may be inaccurate)",
    Status.INVALID_INPUT: "INVALID_INPUT (the results are NaN)",
}


def describe(fit: "Fit") -> str:
    """The model, the status, and the first dataset's prior, any misfit, and first units."""
    *batch, k = fit.data.shape
    counts = Counter(np.asarray(fit.status).ravel().tolist())
    title = (
        f'{type(fit.data).__name__} data with a {type(fit.prior).__name__}, method "{fit.method}"'
    )
    size = f"{k:,} unit{'s' * (k != 1)}"
    if batch:
        statuses = ", ".join(
            f"{n:,} {MEANINGS[Status(code)]}" for code, n in sorted(counts.items())
        )
        lines = [f"{title}: batch {tuple(batch)} of {size}", f"status: {statuses}"]
        if not counts:
            return lines[0]
        lines.append("first dataset:")
        fit = jax.tree.map(lambda x: x[(0,) * len(batch)], fit)
    else:
        lines = [f"{title}: {size}", f"status: {MEANINGS[Status(int(fit.status))]}"]

    fields = ", ".join(
        f"{name} {as_text(value)}" for name, value in fit.prior.given.items() if name[0] != "_"
    )
    shown = max(_ROWS // fit.mean[0].size, 1)  # a vector takes a row per coordinate
    head = fit._replace(
        **{
            name: jax.tree.map(lambda x: x[:shown], getattr(fit, name))
            for name in ("mean", "sd", "_units")
        }
    )
    lines += [f"prior: {fields}", *_misfit(fit), *_table(head.table())]
    if k > shown:
        lines.append(f"... and {k - shown:,} more; see table()")
    return "\n".join(lines)


def _misfit(fit: "Fit") -> list[str]:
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
        note += f"Try eb.{verdict.instead}()."
        if fit._units.covariates is not None:
            note += " It takes no `covariates`, so pass their fitted effect as `offset=`."
        notes.append(note)
    indents = {"initial_indent": "check: ", "subsequent_indent": " " * len("check: ")}
    return [line for note in notes for line in textwrap.wrap(note, _WIDTH, **indents)]  # type: ignore[arg-type]


def as_text(value: object) -> str:
    text = np.array2string(
        np.asarray(value), formatter={"float_kind": "{:.4g}".format}, threshold=8, separator=", "
    )
    return " ".join(text.split())


def _table(columns: dict[str, np.ndarray]) -> list[str]:
    titles = {"lower": "2.5%", "upper": "97.5%"}
    cells = [["unit", *(", ".join(map(str, i)) for i in np.ndindex(columns["raw"].shape))]]
    cells += [[titles.get(name, name), *map(as_text, x.ravel())] for name, x in columns.items()]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return ["  ".join(row) for row in zip(*padded, strict=True)]
