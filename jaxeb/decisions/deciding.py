"""The work behind `discoveries`, `ranks` and `total`, for one dataset."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check, passes, probability, require_key
from jaxeb.fitting.result import Fit
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.units import Units
from jaxeb.numerics.order import below_and_equal, keep_smallest, largest_passing
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.blocks import block_elements

MAX_DRAWS = 10**6
_TRIMMED = 0.001  # of the draws on each side, where they have no finite variance
_RESOLUTION = 0.02  # of a rank's standard deviation


class Summary(NamedTuple):
    """A posterior mean, its standard deviation, and an equal-tailed interval."""

    estimate: Array
    sd: Array
    lower: Array
    upper: Array


def finite(name: str, values: Array) -> Check:
    """Require that a per-unit argument is finite."""
    return Check(name, jnp.isfinite(values), "it must be finite.", values)


def crossable_message(data: Observation) -> str:
    """What a threshold for these data must be."""
    if data.link.lowest == -math.inf:
        return "it must be finite."
    return (
        f"θ for {type(data).__name__} data lies between 0 and {data.link.highest:g}, so every unit "
        "would be called. Give a `threshold` inside that range, such as the overall rate."
    )


def threshold_checks(data: Observation, threshold: Array) -> list[Check]:
    """Require that an observed unit's θ could lie on either side of its threshold."""
    inside = (threshold > data.link.lowest) & (threshold < data.link.highest)
    ok = inside | ~data.per_theta(data.observed)
    return [
        finite("threshold", threshold),
        Check("threshold", ok, crossable_message(data), threshold),
    ]


class Plan(NamedTuple):
    """How many draws to make, how many at once, and how many of each unit's extremes to keep."""

    draws: int
    at_once: int
    kept: int

    @classmethod
    def of(cls, fit: Fit, key: Any, level: ArrayLike, draws: int | None) -> Plan:
        """Check the user's settings, and choose the rest."""
        require_key(key)
        fit._units.require_data("Joint draws")
        if fit._units.weights is not None:
            raise ValueError(
                "`fit` has `weights`, but this decision needs a draw for every unit. Repeat the "
                "entries with `np.repeat`, and pass `fit.predict(repeated_data)`."
            )
        tail = (1 - probability("level", level)) / 2
        fewest = 2 if is_traced(tail) else max(math.ceil(1 / tail - 1.001), 2)
        if draws is None:
            by_size = min(max(2 * 10**7 // fit.data.shape[-1], 200), 2000)
            draws = min(max(by_size, 5 * fewest), MAX_DRAWS)
        if not isinstance(draws, int | np.integer) or not fewest <= draws <= MAX_DRAWS:
            raise ValueError(
                f"`draws` is {draws!r}: at this `level` it must be an integer of {fewest:,} or "
                f"more, fixed under `jit`. The limit is {MAX_DRAWS:,}."
            )
        # A batch is worked through in blocks of whole datasets.
        one = math.prod(fit.mean.shape[fit.status.ndim :])
        size = max(min(fit.mean.size, block_elements()), one)
        # Few draws at once stay in cache.
        rounds = math.ceil(draws / min(max(2**20 // size, fit._learned.draws_at_once), 256))
        kept = max(min(draws // 32, 256, 2**24 // size), 8)
        return cls(int(draws), math.ceil(draws / rounds), int(kept))

    def keys(self, key: Array) -> Array:
        """A key for each draw, in a row per round. The last row may run past the end."""
        rounds = math.ceil(self.draws / self.at_once)
        numbers = np.arange(rounds * self.at_once, dtype=np.uint32).reshape(rounds, -1)
        return jax.vmap(jax.vmap(lambda number: jax.random.fold_in(key, number)))(numbers)


def _each_coordinate(function: Callable[..., Any], *per_unit: Array) -> Any:
    """Apply a function of one value per unit to each coordinate, if θ is a vector."""
    return (function if per_unit[0].ndim == 1 else jax.vmap(function, -1, -1))(*per_unit)


def _observed(dataset: Dataset) -> Array:
    data = dataset.units.data
    return data.per_theta(data.observed) & dataset.valid


def signs_of(dataset: Dataset, threshold: Array, level: Array) -> Array:
    """The calls. The average risk grows with the cutoff, so a search spares a sort."""
    at_most, at_least = dataset.wrong_signs(threshold)
    usable = (
        _observed(dataset) & passes(threshold_checks(dataset.units.data, threshold)) & (level > 0)
    )
    risk = jnp.where(usable, jnp.minimum(at_most, at_least), 1)
    weights = dataset._clean.weights

    def called(risk: Array) -> Array:
        affordable = lambda cutoff: Weighting(risk <= cutoff, weights).total(level - risk) >= 0
        called = risk <= largest_passing(affordable, 0.5, risk.dtype)
        if weights is None:
            return called
        # An entry with no weight costs nothing to call, but must be as sure as those that do.
        return risk <= jnp.max(jnp.where(called & (weights > 0), risk, jnp.minimum(level, 0.499)))

    signs = jnp.where(at_most < at_least, 1, -1)
    return jnp.where(_each_coordinate(called, risk), signs, 0).astype(jnp.int32)


def ranks_of(
    dataset: Dataset, training: Units | None, key: Array, tail: Array, plan: Plan, descending: bool
) -> Summary:
    """Running moments of each unit's rank, and its few lowest and highest."""
    observed, dtype = _observed(dataset), tail.dtype
    # Far from the tails, fewer draws give as precise a quantile, and fit in what is kept.
    counted = jnp.minimum(jnp.floor(plan.kept / tail), plan.draws)

    prior_key, draw_key, tie_key = jax.random.split(key, 3)
    dataset = dataset.for_draws(prior_key, training)

    def add(state: Any, theta: Array) -> tuple[Any, None]:
        number, mean, squares, ends = state
        ordered = jnp.where(observed, -theta if descending else theta, jnp.inf)
        # Ranks need not be told apart far more finely than they vary.
        slack = _RESOLUTION * jnp.sqrt(squares / (number + 1).astype(dtype))
        below, equal = (x.astype(dtype) for x in _each_coordinate(below_and_equal, ordered, slack))
        # Each unit is summarised alone, so all can share their luck in a tie.
        luck = jax.random.uniform(jax.random.fold_in(tie_key, number), (), dtype)
        middle, rank = below + (equal + 1) / 2, below + 1 + jnp.floor(luck * equal)
        used = number < plan.draws
        after = mean + jnp.where(used, (middle - mean) / (number + 1).astype(dtype), 0)
        squares += jnp.where(used, (middle - mean) * (middle - after) + (equal**2 - 1) / 12, 0)
        ends = keep_smallest(ends, jnp.where(number < counted, jnp.stack([rank, -rank]), jnp.inf))
        return (number + 1, after, squares, ends), None

    one_round = lambda state, keys: lax.scan(add, state, dataset.draws(keys))
    zero = jnp.zeros_like(dataset.units.data.raw)
    start = jnp.uint32(0), zero, zero, jnp.full((plan.kept, 2, *zero.shape), jnp.inf, dtype)
    _, mean, squares, ends = lax.scan(one_round, start, plan.keys(draw_key))[0]
    # A fresh draw falls below the j-th smallest of n with probability j/(n + 1).
    row = jnp.clip((counted + 1) * tail * 1.0001 - 1, 0, plan.kept - 1).astype(jnp.int32)
    result = (mean, jnp.sqrt(squares / (plan.draws - 1)), ends[row, 0], -ends[row, 1])
    return Summary(*(jnp.where(observed & (tail > 0), x, jnp.nan) for x in result))


def unbounded(dataset: Dataset, mean: Array) -> tuple[Array, Array]:
    """Which units have no posterior, and how far below and above `mean` those may lie."""
    data = dataset.units.data
    lost = ~data.per_theta(data.observed | (dataset.learned.pooled & dataset.units.located))
    ends = [jnp.where(lost, end - mean, 0) for end in (data.link.lowest, data.link.highest)]
    return lost, lax.stop_gradient(jnp.stack(ends))


def total_of(
    dataset: Dataset,
    training: Units | None,
    weights: Array,
    mean: Array,
    sd: Array,
    key: Array,
    tail: Array,
    plan: Plan,
) -> Summary:
    """The weighted sum of `mean`, and the draws' errors around it."""
    valid = dataset.valid & passes([finite("weights", weights)]) & (tail > 0)
    weights, mean = (jnp.where(valid, x, 0) for x in (weights, mean))
    size = lax.stop_gradient(jnp.max(jnp.abs(weights * jnp.where(sd < jnp.inf, sd, mean)), axis=0))
    size = jnp.where(size > 0, size, 1)

    prior_key, draw_key = jax.random.split(key)
    dataset = dataset.for_draws(prior_key, training)

    def one_round(keys: Array) -> Array:
        """Summing errors, and not θ, keeps float32's digits. A unit with no posterior draws NaN."""
        theta = dataset.draws(keys)
        ignored = jnp.isnan(theta) | ((weights == 0) & jnp.isinf(theta))
        return jnp.sum(weights * jnp.where(ignored, 0, theta - mean), axis=1) / size

    errors = lax.map(jax.checkpoint(one_round), plan.keys(draw_key))
    errors = errors.reshape(-1, *size.shape)[: plan.draws]
    estimate = jnp.sum(weights * mean, axis=0)
    place = jnp.clip(((plan.draws + 1) * jnp.where(valid, tail, 0.5) - 1) / (plan.draws - 1), 0, 1)
    places = jnp.stack([place, 1 - place, _TRIMMED, 1 - _TRIMMED]).astype(errors.dtype)
    quantiles = jnp.quantile(errors, places, axis=0)
    lower, upper = estimate + size * quantiles[:2]
    # An unseen rate's variance is infinite only through spreads that are all but ruled out.
    heavy = jnp.any((weights != 0) & (sd == jnp.inf), axis=0)
    errors = jnp.where(heavy, jnp.clip(errors, *quantiles[2:]), errors)
    if dataset.units.data.is_scale:
        estimate += size * jnp.mean(errors, axis=0)
    lost, reach = unbounded(dataset, mean)
    lost = lost & (weights != 0)
    ends = lax.stop_gradient(jnp.where(lost, weights * reach, 0))
    spread = size * safe_sqrt(jnp.var(errors, axis=0, ddof=1))
    result = (
        estimate,
        jnp.where(jnp.any(lost, axis=0), jnp.inf, spread),
        lower + jnp.sum(jnp.min(ends, axis=0), axis=0),
        upper + jnp.sum(jnp.max(ends, axis=0), axis=0),
    )
    return Summary(*(jnp.where(valid, x, jnp.nan) for x in result))
