"""A fit as text."""

from collections import Counter
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxeb.core.status import Status

if TYPE_CHECKING:
    from jaxeb.fitting.result import Fit

_ROWS = 10
_MEANINGS = {
    Status.OK: "OK",
    Status.BOUNDARY: "BOUNDARY (a spread is estimated as 0, so units are pooled completely)",
    Status.TOO_FEW_UNITS: "TOO_FEW_UNITS (the prior can't be learned, so estimates are raw)",
    Status.NOT_CONVERGED: "NOT_CONVERGED (the results may be inaccurate)",
    Status.INVALID_INPUT: "INVALID_INPUT (the results are NaN)",
}


def describe(fit: "Fit") -> str:
    """The model, the status, and the first dataset's prior and first units."""
    *batch, k = fit.data.shape
    counts = Counter(np.asarray(fit.status).ravel().tolist())
    title = (
        f'{type(fit.data).__name__} data with a {type(fit.prior).__name__}, method "{fit.method}"'
    )
    size = f"{k:,} unit{'s' * (k != 1)}"
    if batch:
        statuses = ", ".join(
            f"{n:,} {_MEANINGS[Status(code)]}" for code, n in sorted(counts.items())
        )
        lines = [f"{title}: batch {tuple(batch)} of {size}", f"status: {statuses}"]
        if not counts:
            return lines[0]
        lines.append("first dataset:")
        fit = jax.tree.map(lambda x: x[(0,) * len(batch)], fit)
    else:
        lines = [f"{title}: {size}", f"status: {_MEANINGS[Status(int(fit.status))]}"]

    fields = ", ".join(
        f"{name} {_numbers(value)}" for name, value in fit.prior.given.items() if name[0] != "_"
    )
    shown = max(_ROWS // fit.mean[0].size, 1)  # a vector takes a row per coordinate
    head = fit._replace(
        **{
            name: jax.tree.map(lambda x: x[:shown], getattr(fit, name))
            for name in ("mean", "sd", "_units")
        }
    )
    lines += [f"prior: {fields}", *_table(head.table())]
    if k > shown:
        lines.append(f"... and {k - shown:,} more; see table()")
    return "\n".join(lines)


def _numbers(value: object) -> str:
    text = np.array2string(
        np.asarray(value), formatter={"float_kind": "{:.4g}".format}, threshold=8, separator=", "
    )
    return " ".join(text.split())


def _table(columns: dict[str, np.ndarray]) -> list[str]:
    titles = {"lower": "2.5%", "upper": "97.5%"}
    cells = [["unit", *(", ".join(map(str, i)) for i in np.ndindex(columns["raw"].shape))]]
    cells += [[titles.get(name, name), *map(_numbers, x.ravel())] for name, x in columns.items()]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return ["  ".join(row) for row in zip(*padded, strict=True)]
