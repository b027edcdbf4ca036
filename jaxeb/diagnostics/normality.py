"""Tests that residuals are standard normal, and a name for the way in which they are not."""

import enum

import numpy as np
lazy from scipy import special

from jaxeb.distributions.host import Floats

LEVEL = 0.002
"""Of each test. There are up to six, and they overlap, so together they stay near 1% or below."""

FEWEST = 8
"""The `effective_size` that the tests need."""


class Misfit(enum.Enum):
    """How residuals depart from the standard normal. The value completes "they ..."."""

    HEAVY = "have heavy tails"
    SKEWED = "are skewed"
    LUMPY = "have short tails or several modes"
    OFF_CENTRE = "are off centre"
    WIDE = "are too spread out"
    NARROW = "are too close together"


def effective_size(z: Floats, used_up: float) -> float:
    """How many independent values they are worth. The tests themselves allow for one centre."""
    return round(len(z) + 1 - max(used_up, 1), 3)


def centre_misfit(z: Floats) -> Misfit | None:
    """Whether their mean is not 0."""
    return Misfit.OFF_CENTRE if _rejects(z.sum() / np.sqrt(len(z))) else None


def spread_misfit(z: Floats, used_up: float) -> Misfit | None:
    """Whether their variance is not 1."""
    # Unless a fitted centre has done so, take out the mean, whose error is another misfit.
    df, variance = len(z) - max(used_up, 1), z.var(ddof=1) if used_up < 0.5 else np.mean(z**2)
    above = special.chdtrc(df, df * variance)
    return Misfit.WIDE if above < LEVEL / 2 else Misfit.NARROW if 1 - above < LEVEL / 2 else None


def shape_misfit(z: Floats, used_up: float, most: float = np.inf) -> Misfit | None:
    """Whether they are not normal, whatever their mean and variance.

    They count as at `most` that many values, so that slighter departures pass.
    """
    n = min(effective_size(z, used_up), most)
    if n < FEWEST or not 0 < z.std() < np.inf:
        return None
    z = np.sort((z - z.mean()) / z.std())
    skewness, kurtosis = _skewness_score(z, n), _kurtosis_score(z, n)
    outlier = _outlier_chance(z) < LEVEL
    if not (outlier or _rejects(skewness) or _rejects(kurtosis) or _distance_chance(z, n) < LEVEL):
        return None

    # Heavy tails make the skewness erratic, so ask if it would survive flipping signs at random.
    gaps = z - np.median(z)
    lopsided = abs(np.sum(gaps * np.abs(gaps))) > 2 * np.sqrt(np.sum(gaps**4))
    if (outlier or kurtosis > 1.5) and not lopsided:
        return Misfit.HEAVY
    return Misfit.SKEWED if abs(skewness) > max(2, -kurtosis) else Misfit.LUMPY


def _rejects(score: float) -> bool:
    return bool(2 * special.ndtr(-abs(score)) < LEVEL)


def _skewness_score(z: Floats, n: float) -> float:
    """D'Agostino's normalising transformation."""
    y = np.mean(z * z * z) * np.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    peak = 3 * (n * n + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w = np.sqrt(2 * (peak - 1)) - 1
    return np.arcsinh(y * np.sqrt((w - 1) / 2)) / np.sqrt(np.log(w) / 2)


def _kurtosis_score(z: Floats, n: float) -> float:
    """Anscombe and Glynn's normalising transformation."""
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    x = (np.mean((z * z) ** 2) - 3 * (n - 1) / (n + 1)) / np.sqrt(variance)
    skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
    skew *= np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    a = 6 + 8 / skew * (2 / skew + np.sqrt(1 + 4 / skew**2))
    ratio = (1 - 2 / a) / max(1 + x * np.sqrt(2 / (a - 4)), 1e-9)
    return (1 - 2 / (9 * a) - np.cbrt(ratio)) / np.sqrt(2 / (9 * a))


def _outlier_chance(z: Floats) -> float:
    """Grubbs's test of the farthest unit."""
    share = min(np.max(z * z) / (len(z) - 1), 1)
    return len(z) * special.betainc((len(z) - 2) / 2, 0.5, 1 - share)


def _distance_chance(z: Floats, n: float) -> float:
    """Anderson and Darling's test of sorted values, by D'Agostino and Stephens's upper tail."""
    ranks = (2 * np.arange(len(z)) + 1) / len(z)
    distance = -n * (1 + np.mean(ranks * (special.log_ndtr(z) + special.log_ndtr(-z[::-1]))))
    distance = min(distance * (1 + 0.75 / n + 2.25 / n**2), 100)
    return np.exp(1.2937 - 5.709 * distance + 0.0186 * distance**2)


def goes_with(values: np.ndarray, other: np.ndarray) -> bool:
    """Whether the two are correlated: beyond doubt, and by enough to matter."""
    values = np.clip(values, -3, 3)
    if not np.ptp(values):
        return False
    correlation = abs(np.corrcoef(values, other)[0, 1])
    return bool(correlation > max(np.tanh(3.7 / np.sqrt(len(values) - 3)), 0.08))
