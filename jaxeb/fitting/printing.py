"""A fit as text."""

from collections import Counter
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxeb.core.labels import shown
from jaxeb.core.status import Status
from jaxeb.diagnostics.heterogeneity import heterogeneity_of
from jaxeb.distributions.host import unlinked
from jaxeb.fitting.reports import Report
from jaxeb.fitting.state import FitState
from jaxeb.fitting.verdict import (
    follows_precision,
    has_prior,
    is_checkable,
    is_testable,
    residuals_of,
    verdict_on,
)
from jaxeb.model.learner import has_density_of
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal

_ROWS = 10
_FIELDS = 20
_TITLES = {"estimate": "estimate", "lower": "2.5%", "upper": "97.5%"}
QUANTILES = {"5%": 0.05, "25%": 0.25, "50%": 0.5, "75%": 0.75, "95%": 0.95}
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
    title, size = model_title(fit.data, fit.prior, fit.method), counted(k, "unit")
    size += " with weights" * (fit._units.weights is not None)
    if not batch and (unobserved := int(np.sum(~np.asarray(fit.data.observed)))):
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

    count = max(_ROWS // fit.mean[0].size, 1)  # a vector takes a row per coordinate
    head = fit
    if k > 4096:  # a shorter dataset's whole table is quick, and its code is shared
        cut = lambda name: jax.tree.map(lambda x: x[:count], getattr(fit, name))
        head = fit._replace(**{name: cut(name) for name in ("mean", "sd", "_units")})
    columns = {name: column[:count] for name, column in head._columns().items()}
    lines += [
        _prior(fit),
        *_findings(fit),
        *(f"check: {note}" for note in _misfit(fit)),
        _table(columns),
    ]
    if k > count:
        lines.append(f"... and {k - count:,} more; see table()")
    return lines


def _prior(fit: FitState) -> str:
    """Its fields or, for a mixture on a grid, its shape."""
    prior = fit.prior
    if any(prior.fields()[name].length for name in prior.given) and has_prior(fit):
        points = ", ".join(map(as_text, prior_quantiles(prior, fit.data).values()))
        return f"prior: a mixture whose {', '.join(QUANTILES)} points are {points}"
    fields = (f"{name} {as_text(x)}" for name, x in prior.shown.items())
    return f"prior: {', '.join(fields)}"


def prior_quantiles(prior: Prior, data: Observation) -> dict[str, float]:
    """Some quantiles of one dataset's filled-in mixture, for a unit whose covariates are 0."""
    law: Any = prior.host_distribution(data, np.zeros(1), np.ones(1))
    reach = 3 * law.sds.max() + 1e-9 * np.abs(law.points).max()
    low, high = np.full(len(QUANTILES), law.points.min() - reach), law.points.max() + reach
    with np.errstate(all="ignore"):
        for _ in range(70):
            middle = (low + high) / 2
            above = law.score(middle) >= special.ndtri(list(QUANTILES.values()))
            low, high = np.where(above, low, middle), np.where(above, middle, high)
    points = unlinked(data.domain, np.where((low <= 0) & (high >= 0), 0, high))
    return dict(zip(QUANTILES, points, strict=True))


def typical_new_unit(fit: Any) -> tuple[str, Any]:
    """What to call a new unit with the average covariates and offsets, and its `Fit`."""
    units = fit._training or fit._units
    observed = np.asarray(units.data.observed)
    typical = {
        name: np.asarray(x, float)[observed].sum(axis=0, keepdims=True) / max(observed.sum(), 1)
        for name, x in units.predictors.items()
    }
    name = f"new unit, average {' and '.join(typical)}" if typical else "new unit"
    return name, fit.predict(**typical)


def _findings(fit: Any) -> Report:
    """The estimated fields and a new unit, with their intervals, and the test of heterogeneity."""
    if not has_prior(fit) or fit._training is not None or fit.data.event_ndim:
        return []
    rows, (name, new) = fit.summary(), typical_new_unit(fit)
    limits = [np.asarray(x)[0] for x in (new.mean, *new.interval())]
    left_out = np.isin(rows["name"], ["trend_coef", "scale_trend_coef"]) & (rows["estimate"] == 0)
    kept = np.flatnonzero(~left_out)[:_FIELDS]
    cells = [["", *map(shown, rows["name"][kept]), name]]
    for (title, column), last in zip(_TITLES.items(), limits, strict=True):
        cells.append([column, *map(as_text, [*rows[title][kept], last])])
    found: Report = [cells]
    if fit.prior.is_normal_on_link and has_density_of(type(fit.data), Normal):
        plain = Units(fit.data, fit._units.covariates, fit._units.offset, fit._units.weights)
        q, p_value, i2 = jax.device_get(heterogeneity_of(plain))
        found.append(f"heterogeneity: Q = {q:.1f}, p = {p_value:.2g}, I² = {i2:.0%}")
    return found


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


def as_text(value: object) -> str:
    text = np.array2string(
        np.asarray(value), formatter={"float_kind": "{:.4g}".format}, threshold=8, separator=", "
    )
    return " ".join(text.split())


def _table(columns: dict[str, np.ndarray]) -> list[list[str]]:
    cells = [["unit", *(", ".join(map(str, i)) for i in np.ndindex(columns["raw"].shape))]]
    return cells + [
        [_TITLES.get(name, name), *map(as_text, x.ravel())] for name, x in columns.items()
    ]
