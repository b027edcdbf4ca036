"""Saying which groups could not be fitted, and why."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxeb.core.checks import Check
from jaxeb.core.labels import quoted
from jaxeb.core.status import Status
from jaxeb.fitting.fit import CONVERGENCE_ADVICE
from jaxeb.groups.layout import Tile
from jaxeb.model.checks import all_checks
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.runtime.batching import over_datasets

_CAUSES_SHOWN, _LABELS_SHOWN = 5, 10


def causes(tile: Tile, status: Any, units: Units, prior: Prior) -> dict[int, str]:
    """Why each of a tile's failed groups failed."""
    status = np.asarray(status)[: len(tile.groups)]
    stopped = f"the fit did not converge, so its results may be inaccurate. {CONVERGENCE_ADVICE}"
    found = dict.fromkeys(tile.groups[status == Status.NOT_CONVERGED].tolist(), stopped)
    invalid = np.flatnonzero(status == Status.INVALID_INPUT).tolist()
    if invalid:
        on_units, others = jax.device_get(over_datasets(_checks, tile.shape[:1], units, prior))
        rows = np.split(tile.rows, np.cumsum(tile.lengths))
        for line, group in zip(invalid, tile.groups[invalid].tolist(), strict=True):
            found[group] = _first_fault(on_units, others, line, rows[line])
    return found


def _checks(units: Units, prior: Prior) -> tuple[list[Check], list[Check]]:
    """The checks on the units, and the rest."""
    checks, own = all_checks(units, prior), len(units.checks())
    return checks[:own], checks[own:]


def _first_fault(on_units: list[Check], others: list[Check], line: int, rows: np.ndarray) -> str:
    for number, check in enumerate(on_units + others):
        ok = check.ok[line]
        if ok.all():
            continue
        if check.values is None:
            return f"`{check.name}`: {check.message}"
        index = np.unravel_index(np.argmin(ok), ok.shape)
        subject, value = f"The prior's `{check.name}`", check.values[line][index]
        if number < len(on_units):
            subject = f"`{check.name}[{', '.join(map(str, (rows[index[0]], *index[1:])))}]`"
        return f"{subject} is {value:g}: {check.message}"
    return "`hyperprior` has a parameter that is NaN."


def warn_of(failures: dict[Any, str], groups: int) -> None:
    """One warning for all the failed groups, if there are any."""
    if not failures:
        return
    by_cause: dict[str, list[Any]] = {}
    for label, cause in failures.items():
        by_cause.setdefault(cause, []).append(label)
    lines = [f"{len(failures):,} of {groups:,} groups could not be fitted; see `fit.failures`."]
    for cause, labels in list(by_cause.items())[:_CAUSES_SHOWN]:
        names = ", ".join(map(quoted, labels[:_LABELS_SHOWN]))
        more = f" and {len(labels) - _LABELS_SHOWN:,} more" * (len(labels) > _LABELS_SHOWN)
        lines.append(f"Group{'s' * (len(labels) > 1)} {names}{more}: {cause}")
    lines += ["..."] * (len(by_cause) > _CAUSES_SHOWN)
    warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=3)
