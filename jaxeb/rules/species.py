"""How many species a further sample would reveal, and how common the unseen ones are."""

import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import over_datasets

_TERMS = 32  # past t = 1 the series is cut within this many
_LARGEST_T = 1e6  # the curve has levelled off long before

# Where the curve is inspected, to keep it from falling. Every point is exact in float32.
_GRID = np.concatenate(
    [np.arange(257) / 256, 1 + np.geomspace(2**-14, 2**5, 19 * 16 + 1), 2.0 ** np.arange(6, 21)]
).astype(np.float32)


class Species(NamedTuple):
    """The expected number of new species, and the sampling sd of that estimate."""

    estimate: Array
    sd: Array


def unseen_species(frequencies: ArrayLike, t: ArrayLike) -> Species:
    """Estimate how many new species a further sample, `t` times as large, would show.

    Up to t = 1 this is Good and Toulmin's series, Σ (−1)ʲ⁺¹ tʲ fⱼ. Beyond, the series is cut at a
    Binomial(⌈½ log₃(n t²/(t − 1))⌉, 2/(t + 2)) term, where n is the sample's size. Where the
    series is mostly noise, gamma-distributed rates are fitted to f₁, f₂ and f₃ instead. The
    estimate is kept between 0 and t·f₁, and never falls as `t` grows.

    No estimator is reliable past t ≈ log n. There the result is best read as a lower bound, whose
    bias `sd` leaves out, and a direct call warns.

    Args:
        frequencies: `frequencies[..., j]` is the number of species that were seen j + 1 times.
        t: The new sample's size over the old one's. It broadcasts against the leading axes, so
            an array of them traces one dataset's curve.

    Returns:
        `(estimate, sd)`.

    Example:
        >>> import jaxeb as eb
        >>> estimate, sd = eb.unseen_species(eb.datasets.shakespeare()["words"], t=1.0)
        >>> print(f"{estimate:.0f} ± {sd:.0f}")
        11486 ± 175
    """
    dtype = float_type(frequencies, t)
    frequencies, t = _as_frequencies(frequencies, dtype), as_float("t", t, dtype)
    require(_checks, frequencies, t)
    try:
        batch = np.broadcast_shapes(frequencies.shape[:-1], t.shape)
    except ValueError:
        raise ValueError(
            f"`t` has shape {t.shape}, which does not broadcast against the datasets, "
            f"{frequencies.shape[:-1]}. For a curve per dataset, pass `t[:, None]`."
        ) from None
    frequencies = jnp.broadcast_to(frequencies, (*batch, frequencies.shape[-1]))
    t = jnp.broadcast_to(t, batch)
    result, limit = over_datasets(_unseen_species, batch, frequencies, t)
    if not is_traced(result, t) and np.any(beyond := np.asarray(t) > np.asarray(limit)):
        warnings.warn(
            f"`t` is {np.asarray(t)[beyond][0]:g}, but this sample supports no estimate past "
            f"t = log n = {np.asarray(limit)[beyond][0]:.2g}. Read the result as a lower bound.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def missing_mass(frequencies: ArrayLike) -> Array:
    """Good and Turing's estimate, f₁/n, of the chance that the next individual is of a new species.

    Args:
        frequencies: As for `unseen_species`. An empty sample gives 1.

    Example:
        >>> import jaxeb as eb
        >>> eb.missing_mass([3, 1, 1])
        Array(0.375, dtype=float32)
    """
    frequencies = _as_frequencies(frequencies, float_type(frequencies))
    require(_checks, frequencies)
    return over_datasets(_missing_mass, frequencies.shape[:-1], frequencies)


def _as_frequencies(frequencies: ArrayLike, dtype: np.dtype) -> Array:
    array = as_float("frequencies", frequencies, dtype)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(
            f"`frequencies` has shape {array.shape}. Give the numbers of species seen once, "
            "twice, and so on, such as `np.bincount(abundances)[1:]`."
        )
    return array


def _checks(frequencies: Array, t: Array | None = None) -> list[Check]:
    given = {"frequencies": frequencies} if t is None else {"frequencies": frequencies, "t": t}
    message = "it must be finite and 0 or more."
    return [Check(name, (x >= 0) & (x < jnp.inf), message, x) for name, x in given.items()]


def _sample_size(frequencies: Array) -> Array:
    return jnp.sum(frequencies * jnp.arange(1, len(frequencies) + 1, dtype=frequencies.dtype))


def _missing_mass(frequencies: Array) -> Array:
    valid = passes(_checks(frequencies))
    frequencies = jnp.where(valid, frequencies, 1)
    n = _sample_size(frequencies)
    return jnp.where(valid, jnp.where(n > 0, frequencies[0] / jnp.where(n > 0, n, 1), 1), jnp.nan)


def _series(frequencies: Array, t: Array) -> tuple[Array, Array, Array]:
    """At each t: the formula within [0, t·f₁], its sd, and where it was cut (0 if it was not)."""
    dtype, smoothed = t.dtype, t > 1
    past = jnp.where(smoothed, t, 2)
    logs = jnp.log(jnp.maximum(_sample_size(frequencies), 1) * past**2 / (past - 1))
    cut = jnp.clip(jnp.ceil(logs / math.log(9)), 1, _TERMS).astype(jnp.int32)

    # tʲ P(L ≥ j) = (tq)ʲ Σᵢ C(cut, i) qⁱ⁻ʲ (1 − q)^(cut − i) over i ≥ j, which never overflows.
    q, last = 2 / (past + 2), cut.astype(dtype)
    ratio = jnp.where(smoothed, past * q, t)

    def horner(state: tuple[Array, ...], row: tuple[Array, Array]) -> Any:
        (term, tail, estimate, variance), (j, frequency) = state, row
        term = jnp.where(j == last, 1, term * (1 - q) * (j + 1) / jnp.maximum(last - j, 1))
        tail = jnp.where(smoothed, term + q * tail, 1)
        estimate = ratio * (frequency * tail - estimate)
        return (term, tail, estimate, ratio**2 * (frequency * tail**2 + variance)), None

    padded = jnp.pad(frequencies, (0, max(_TERMS - len(frequencies), 0)))
    rows = jnp.arange(1, len(padded) + 1, dtype=dtype), padded
    *_, estimate, variance = lax.scan(horner, (jnp.zeros_like(t),) * 4, rows, reverse=True)[0]
    estimate, sd = _steadied(estimate, safe_sqrt(variance), padded[:3], t)
    most = t * frequencies[0]
    estimate = jnp.where(estimate < 0, 0, jnp.where(estimate > most, most, estimate))
    return estimate, sd, jnp.where(smoothed, cut, 0)


def _from_gamma_rates(rarest: Array, t: Array) -> Array:
    """The new species if their rates are gamma, fitted to f₁, f₂ and f₃. For each t."""
    once, twice, thrice = rarest
    mean = (2 * twice + 1e-3) / (once + 1)  # the rate of a species that was seen once
    scale = jnp.maximum(3 * thrice / (twice + 1) - mean, 1e-3)
    power, growth = mean / scale - 1, jnp.log1p(scale * t)
    power = jnp.where(jnp.abs(power) < 1e-4, 1e-4, power)
    return -once * jnp.expm1(-power * growth) / (scale * power)


def _steadied(series: Array, sd: Array, rarest: Array, t: Array) -> tuple[Array, Array]:
    """The series, giving way to `_from_gamma_rates` where it is mostly noise and that is not.

    In a sample that has seen most species, the series adds and subtracts the large numbers of
    common ones, though these say almost nothing about the unseen.
    """
    model = _from_gamma_rates(rarest, t)
    model_sd = safe_sqrt(jnp.sum(jax.jacfwd(_from_gamma_rates)(rarest, t) ** 2 * rarest, axis=-1))
    noisiness = sd / (jnp.maximum(1.5 * model_sd, 0.1 * model) + 1e-10)
    share = jnp.clip(2 * (noisiness - 1), 0, 1)
    return series + share * (model - series), sd + share * (model_sd - sd)


def _unseen_species(frequencies: Array, t: Array) -> tuple[Species, Array]:
    valid = passes(_checks(frequencies, t))
    frequencies, t = jnp.where(valid, frequencies, 1), jnp.where(valid, t, 1)
    grid, t = jnp.asarray(_GRID, t.dtype), jnp.minimum(t, _LARGEST_T)
    curve, sds, cuts = _series(frequencies, jnp.append(grid, t))

    # Hold the formula between its running maxima at the grid points on either side of t.
    right = jnp.maximum(jnp.sum(grid < t), 1)
    low, high = (
        jnp.max(jnp.where(np.arange(len(grid)) <= i, curve[:-1], 0)) for i in (right - 1, right)
    )
    held = jnp.where(curve[-1] < low, low, jnp.where(curve[-1] > high, high, curve[-1]))
    # Where the cut moves, the formula jumps, so a straight line bridges that cell.
    bridge = low + (high - low) * (t - grid[right - 1]) / (grid[right] - grid[right - 1])
    estimate = jnp.where(cuts[right - 1] == cuts[right], held, bridge)
    limit = jnp.maximum(jnp.log(_sample_size(frequencies)), 1)
    return Species(*(jnp.where(valid, x, jnp.nan) for x in (estimate, sds[-1]))), limit
