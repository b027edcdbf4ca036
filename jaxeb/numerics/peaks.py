"""The global maximum of a smooth function of one variable: scan it, then climb its best peaks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.newton import Maximum, maximise
from jaxeb.numerics.optimise import Optimizer
from jaxeb.runtime.loops import batch_max, remembered, select, write_row

_SPACING = 0.6
_MAX_KNOTS = 64


class Peaks(NamedTuple):
    """The highest peak, its nearest rival (itself, if it has none), and the scan behind them."""

    best: Maximum
    rival: Maximum
    heights: tuple[Array, Array]  # theirs, if `depth` is positive
    knots: Array
    values: Array


class _Candidate(NamedTuple):
    """A knot that is higher than both neighbours, and the top of the parabola through the three."""

    knot: Array
    x: Array
    height: Array
    doubt: Array


def find_peaks(
    value: Callable[[Array], Array],
    slope: Callable[[Array], Array],
    span: tuple[Array, Array],
    limits: tuple[Array, Array],
    *,
    optimizer: Optimizer | None,
    skip: Array,
    depth: Array | float = 0.0,
) -> Peaks:
    """Find the global maximum of `value`. Not differentiable.

    Args:
        value: The function. Its peaks and troughs should be about 1 or more apart.
        slope: Its derivative.
        span: The range to scan. Beyond each end there is at most one peak.
        limits: Bounds on x.
        optimizer: Climbs the peaks; safeguarded Newton by default.
        skip: Do no work, and return an arbitrary point.
        depth: A rival is reported if it may be within this much of the best.
    """
    first, last = span
    spacing = jnp.maximum(_SPACING, (last - first) / (_MAX_KNOTS - 1))
    count = jnp.where(skip, 0, jnp.maximum(jnp.ceil((last - first) / spacing), 1) + 1)
    count = jnp.minimum(count, _MAX_KNOTS).astype(jnp.int32)
    top, second, values = _scan(value, first, spacing, count)
    contested = second.height + second.doubt + depth > top.height - top.doubt

    def climb(candidate: _Candidate, skip: Array) -> Maximum:
        lower = jnp.where(candidate.knot > 0, first + (candidate.knot - 1) * spacing, limits[0])
        upper = jnp.where(
            candidate.knot < count - 1, first + (candidate.knot + 1) * spacing, limits[1]
        )
        return maximise(value, slope, candidate.x, (lower, upper), optimizer, skip)

    any_contested = batch_max(contested)
    measured = any_contested | batch_max(jnp.asarray(depth) > 0)

    # A loop, so that the climb is compiled once and the second is paid for only when needed.
    def climb_next(turn: Array, peaks: Any) -> Any:
        idle = skip | ((turn == 1) & ~contested)
        peak = climb(select(turn == 0, top, second), idle)
        found = peak, lax.cond(measured, value, jnp.zeros_like, peak.x)
        return select(turn == 0, found, peaks[0]), select(idle & (turn == 1), peaks[0], found)

    blank = Maximum(first, jnp.ones_like(first), skip), first
    one, other = lax.fori_loop(0, 1 + any_contested.astype(jnp.int32), climb_next, (blank, blank))
    (best, height), (rival, lower) = select(one[1] < other[1], (other, one), (one, other))
    knots = first + spacing * jnp.arange(_MAX_KNOTS, dtype=first.dtype)
    return remembered(Peaks(best, rival, (height, lower), knots, values))


def _scan(
    value: Callable[[Array], Array], first: Array, spacing: Array, count: Array
) -> tuple[_Candidate, _Candidate, Array]:
    """Evaluate `count` knots, and keep the two most promising peaks."""
    low = jnp.full_like(first, -jnp.inf)
    rounding = 16 * jnp.finfo(first.dtype).eps

    def consider(knot: Array, left: Array, middle: Array, right: Array, kept: Any) -> Any:
        # Differences within rounding count as falls, so a plateau's only peak is its left end.
        noise = rounding * (1 + jnp.abs(middle))
        is_peak = (middle > left + noise) & (right <= middle + noise)
        bend = 2 * middle - left - right
        inner = (bend > 0) & (bend < jnp.inf)
        shift = jnp.where(inner, jnp.clip((right - left) / (2 * bend), -0.5, 0.5), 0)
        height = jnp.where(is_peak, middle + jnp.where(inner, bend * shift**2 / 2, 0), low)
        # At an end of the scan there is no parabola, and the peak may be any higher.
        doubt = jnp.where(inner, bend / 8 + noise, jnp.where(is_peak, jnp.inf, 0))
        new = _Candidate(knot, first + (knot + shift) * spacing, height, doubt)
        top, second = kept
        second = select(new.height > second.height, new, second)
        return select(new.height > top.height, (new, top), (top, second))

    def visit(j: Array, state: Any) -> Any:
        left, middle, kept, values = state
        right = value(first + jnp.minimum(j, count) * spacing)
        right = jnp.where((j < count) & ~jnp.isnan(right), right, low)
        kept = consider((j - 1).astype(first.dtype), left, middle, right, kept)
        return middle, right, kept, write_row(values, j, right)

    nothing = _Candidate(jnp.zeros_like(first), first, low, jnp.zeros_like(first))
    state = (low, low, (nothing, nothing), jnp.full(_MAX_KNOTS, low))
    length = batch_max(count)
    left, middle, kept, values = lax.fori_loop(0, length, visit, state)
    top, second = consider((length - 1).astype(first.dtype), left, middle, low, kept)
    return top, second, values
