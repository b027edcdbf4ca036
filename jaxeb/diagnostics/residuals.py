"""Predictive residuals: standard normal, for any kind of data, if the prior is right."""

import math
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
lazy from scipy import special

from jaxeb.diagnostics.predictive import Predictive, scattered
from jaxeb.distributions.host import Floats, score_of
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units

_MOST_UNITS = 100_000
_MOST_REPEATS = 10**6
_MICROSECONDS = 5e5  # what a sample of costly units may take
_GOLDEN = (5**0.5 - 1) / 2
_MOST_LEVERAGE = 0.9  # past this, a unit's own data all but fix its centre


class Residuals(NamedTuple):
    """Φ⁻¹ of each unit's predictive distribution function, at its own data.

    Attributes:
        z: The residuals of all the usable units or, if they are many, of a fixed sample.
        available: How many units were usable.
        used_up: How many degrees of freedom the fitted centres took from `z`.
        model: The sampled units and their priors.
        kept: Which of them have a residual.
    """

    z: Floats
    available: int
    used_up: float
    model: Predictive
    kept: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, units: Units, prior: Prior, estimated: Collection[str]) -> Self:
        """For one dataset with a usable unit. `estimated` names the fields fitted to it."""
        usable = one_per_unit(units)
        model = Predictive.of(units, prior, scattered(usable, 16))
        columns = 0 if units.covariates is None else units.covariates.shape[-1]
        most = min(int(_MICROSECONDS / (model.cost + 2e-4 * columns**2)), _MOST_UNITS)
        if min(most, len(usable)) > len(model.rows):
            model = Predictive.of(units, prior, scattered(usable, most))

        lower, upper = model.bracket()
        z, middle = _between(lower, upper, _evenly(lower, upper)), _between(lower, upper, 0.5)
        leverage = _leverage(units, model, prior.centre_name in estimated, "coef" in estimated)
        available = unit_count(units)
        leverage *= len(z) / available
        # As if each unit were left out. The fit absorbed none of the spreading of ties.
        z += middle * (1 / np.sqrt(1 - leverage) - 1)
        kept = (leverage < _MOST_LEVERAGE) & np.isfinite(z)
        return cls(z[kept], available, float(leverage[kept].sum()), model, kept)


def _counts(units: Units) -> Floats:
    weights = 1.0 if units.weights is None else np.asarray(units.weights, float)
    return np.where(units.data.used_in_fit, weights, 0)


def unit_count(units: Units) -> int:
    """How many units a prior is learned from."""
    return math.ceil(_counts(units).sum() - 1e-3)


def one_per_unit(units: Units) -> np.ndarray:
    """Their entries, each as often as its weight says, or in proportion if that is too often."""
    if units.weights is None:
        return np.flatnonzero(units.data.used_in_fit)
    ends, count = np.cumsum(_counts(units)), min(unit_count(units), _MOST_REPEATS)
    return np.searchsorted(ends, (np.arange(count) + 0.5) * (ends[-1] / max(count, 1)))


def _evenly(lower: Floats, upper: Floats) -> Floats:
    """Fractions that spread tied units evenly over their step, whatever the order of the rows.

    Random ones would do as well on average, but could raise an alarm by themselves.
    """
    fractions = np.full(len(lower), 0.5)
    if lower is not upper:
        fractions[np.lexsort((upper, lower))] = (0.5 + _GOLDEN * np.arange(len(lower))) % 1
    return fractions


def _between(lower: Floats, upper: Floats, fraction: Floats | float) -> Floats:
    """The score of the probability that lies this fraction of the way between two others."""
    if lower is upper:
        return lower.copy()
    mix = lambda a, b: (1 - fraction) * special.ndtr(a) + fraction * special.ndtr(b)
    return score_of(mix(lower, upper), mix(-lower, -upper))


def _leverage(units: Units, model: Predictive, intercept: bool, slopes: bool) -> Floats:
    """Each unit's weight in its own fitted centre."""
    count = len(model.rows)
    variance = model.centre_and_variance()[1]
    weights = np.nan_to_num(np.min(variance) / variance, posinf=0)
    if not weights.any():
        return np.zeros(count)
    leverage = intercept * weights / weights.sum()
    if not slopes or units.covariates is None:
        return leverage
    x = np.asarray(units.covariates)[model.rows].astype(float)
    x = (x - intercept * np.average(x, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
    x /= np.maximum(np.linalg.norm(x, axis=0), np.finfo(float).tiny)
    return leverage + np.sum(x @ np.linalg.pinv(x.T @ x, 1e-10, hermitian=True) * x, axis=1)
