"""What a paper would say of one dataset's fitted prior."""

from typing import Any

import jax
import numpy as np
lazy from scipy import special

from jaxeb.diagnostics.heterogeneity import heterogeneity_of, with_known_se
from jaxeb.diagnostics.predictive import Predictive
from jaxeb.distributions.host import unlinked
from jaxeb.fitting.prediction import unseen
from jaxeb.fitting.reports import Report, as_text, numbers
from jaxeb.fitting.state import FitState
from jaxeb.fitting.summary import TRENDS
from jaxeb.fitting.verdict import has_prior
from jaxeb.model.learner import has_density_of
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.normal import Normal

QUANTILES = {"5%": 0.05, "25%": 0.25, "50%": 0.5, "75%": 0.75, "95%": 0.95}
_FIELDS = 20
_SCALES = {"positive": "log", "probability": "logit"}


def has_grid(prior: Prior) -> bool:
    """Whether it is a mixture whose fields are too long to print."""
    return any(prior.fields()[name].length for name in prior.given)


def prior_line(fit: FitState) -> str:
    """Its fields or, for a mixture on a grid, its shape."""
    if has_grid(fit.prior) and has_prior(fit):
        points = ", ".join(map(as_text, prior_quantiles(fit).values()))
        line = f"prior: a mixture whose {', '.join(QUANTILES)} points are {points}"
        return ", for ".join(filter(None, [line, typical_terms(fit)[0]]))
    fields = ", ".join(f"{name} {as_text(x)}" for name, x in fit.prior.shown.items())
    scale = _SCALES.get(fit.data.domain) if fit.prior.is_normal_on_link else None
    return f"prior: {fields}" + f", on the {scale} scale" * bool(scale)


def typical_terms(fit: FitState) -> tuple[str, dict[str, np.ndarray]]:
    """One row of average covariates and offsets, and what to call it. Without data they are 0."""
    units = fit._training or fit._units
    observed = np.asarray(units.data.observed)
    counts = np.broadcast_to(1.0 if units.weights is None else units.weights, observed.shape)
    shares = counts[observed] / (counts[observed].sum() or 1)
    typical = {
        name: shares[None] @ np.asarray(x, float)[observed] for name, x in units.predictors.items()
    }
    names = " and ".join(typical)
    return names and (f"average {names}" if observed.size else f"{names} of 0"), typical


def prior_quantiles(fit: FitState) -> dict[str, float]:
    """Some quantiles of a mixture, for a unit with those terms and a typical precision."""
    terms: Any = typical_terms(fit)[1]
    one, prior = Units(unseen(fit.data, 1), **terms), fit.prior._replace(_precisions=None)
    law: Any = Predictive.of(one, prior, np.zeros(1, int)).prior
    places = np.append(law.shift + law.scale * law.points, () if law.pinned is None else law.offset)
    reach = 3 * np.max(law.scale * law.sds) + 1e-9 * np.abs(places).max()
    low, high = np.full(len(QUANTILES), places.min() - reach), places.max() + reach
    with np.errstate(all="ignore"):
        for _ in range(70):
            middle = (low + high) / 2
            above = law.score(middle) >= special.ndtri(list(QUANTILES.values()))
            low, high = np.where(above, low, middle), np.where(above, middle, high)
    points = unlinked(fit.data.domain, np.where((low <= 0) & (high >= 0), 0, high))
    return dict(zip(QUANTILES, points, strict=True))


def typical_new_unit(fit: Any) -> tuple[str, Any]:
    """What to call a new unit with the average covariates and offsets, and its `Fit`."""
    name, terms = typical_terms(fit)
    return ", ".join(filter(None, ["new unit", name])), fit.predict(**terms)


def findings(fit: Any) -> Report:
    """The estimated fields and a new unit, with their intervals, and the test of heterogeneity."""
    if not has_prior(fit) or fit._training is not None or fit.data.event_ndim:
        return []
    fields, (name, new) = _field_rows(fit), typical_new_unit(fit)
    rows = [*fields[:_FIELDS], (name, *(np.asarray(x)[0] for x in (new.mean, *new.interval())))]
    names, *columns = zip(*rows, strict=True)
    titled = dict(zip(("estimate", "lower", "upper"), columns, strict=True))
    found: Report = [[["", *names], *numbers(titled)]]
    if len(fields) > _FIELDS:
        found.append(f"... and {len(fields) - _FIELDS:,} more; see summary()")
    return found + _heterogeneity(fit)


def _field_rows(fit: Any) -> list[tuple[Any, ...]]:
    """Each one's name, estimate and limits. A trend that was left out has no row."""
    summary, prior, rows = fit.summary(), fit.prior, list[tuple[Any, ...]]()
    columns = (summary[title] for title in ("name", "estimate", "lower", "upper"))
    for name, *values in zip(*columns, strict=True):
        is_centre = name == prior.centre_name and not rows
        if is_centre and prior.is_centred_by_rule:
            name = "mean (a robust centre)"
        elif is_centre and prior.is_normal_on_link and fit.data.domain in _SCALES:
            if not fit._units.predictors:
                rows.append(
                    (f"pooled {fit.data.theta_name}", *prior.centre_as_theta(values, fit.data))
                )
            name = f"mean ({_SCALES[fit.data.domain]} scale)"
        if name not in TRENDS or values[0]:
            rows.append((name, *values))
    return rows


def _heterogeneity(fit: FitState) -> Report:
    if not fit.prior.is_normal_on_link:
        return []
    data, units = with_known_se(fit.data), fit._units
    if not has_density_of(type(data), Normal):
        return []
    plain = Units(data, units.covariates, units.offset, units.weights)
    q, p_value, i2 = jax.device_get(heterogeneity_of(plain))
    chance = f"p = {p_value:.2g}" if p_value > 1e-30 else "p < 1e-30"
    line = f"heterogeneity: Q = {q:.1f}, {chance}, I² = {i2:.0%}"
    return [line + ", taking each se as known" * (data is not fit.data)]
