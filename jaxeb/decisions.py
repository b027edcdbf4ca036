"""What to do with a fit: which units to call, how they rank, and what they add up to."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, is_traced
from jaxeb.core.batching import block_elements
from jaxeb.core.checks import Check, passes, probability, require
from jaxeb.core.functions import without_derivative
from jaxeb.fitting.result import Fit
from jaxeb.fitting.summaries import Dataset
from jaxeb.numerics.order import below_and_equal, keep_smallest, largest_passing
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.sample_variance import SampleVariance

MAX_DRAWS = 10**6
_NO_DERIVATIVE = "Ranks move in steps, so their draws have no derivative. Differentiate `mean`."


class Summary(NamedTuple):
    """A posterior mean, its standard deviation, and an equal-tailed interval."""

    estimate: Array
    sd: Array
    lower: Array
    upper: Array


@functools.singledispatch
def discoveries(fit: Fit, *, level: ArrayLike = 0.05, threshold: ArrayLike = 0.0) -> Array:
    """Call as many units as possible above or below a threshold, with few of the calls wrong.

    Units are called in order of certainty, for as long as the expected share of wrong calls in
    their dataset is at most `level`. A θ exactly at the threshold makes either call wrong. Equally
    certain units are called together or not at all, and no call is more likely wrong than right.

    Args:
        fit: The result of `fit`.
        level: The largest expected share of wrong signs among the calls.
        threshold: What θ is compared with: a scalar, or one value per unit.

    Returns:
        Integers of the shape of `fit.mean`: +1 for above, −1 for below, and 0 for no call.
        Unobserved units and invalid datasets get 0.

    Example:
        >>> import jaxeb as eb
        >>> prior = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)
        >>> eb.discoveries(eb.fit(eb.Normal([5.0, 1.0, -4.5, 2.5], se=1.0), prior))
        Array([ 1,  0, -1,  0], dtype=int32)
    """
    _require_fit(fit)
    level = fit._cast(probability("level", level))
    threshold = _per_unit(fit, "threshold", threshold)
    fit, threshold, level = lax.stop_gradient((fit, threshold, level))
    return fit._each(_discoveries, threshold, shared=(level,))


@functools.singledispatch
def ranks(
    fit: Fit,
    key: Array,
    *,
    level: ArrayLike = 0.95,
    draws: int | None = None,
    descending: bool = False,
) -> Summary:
    """Each unit's rank among the observed units of its dataset, from joint draws of θ.

    Units whose θ are equal, as at a point mass, are put in a random order.

    Args:
        fit: The result of `fit`.
        key: A JAX random key.
        level: The intervals' probability.
        draws: By default 2,000, falling to 200 for the largest datasets.
        descending: Give rank 1 to the largest θ, and not to the smallest.

    Returns:
        `estimate`, `sd`, `lower` and `upper`, each of the shape of `fit.mean`. The limits are
        whole numbers, and belong to the interval. Unobserved units get NaN.

    Example:
        >>> import jax, jaxeb as eb
        >>> prior = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)
        >>> fit = eb.fit(eb.Normal([9.0, 1.0, -8.0, 0.5], se=1.0), prior)
        >>> ranks = eb.ranks(fit, jax.random.key(0), descending=True)
        >>> print(ranks.lower, ranks.upper)
        [1. 2. 4. 2.] [1. 3. 4. 3.]
    """
    _require_fit(fit)
    plan = _Plan.of(fit, key, level, draws)
    fit = without_derivative(_NO_DERIVATIVE, fit) if is_traced(fit) else fit
    return fit._each(_ranks, shared=(key, fit._tail(level)), fixed=(plan, bool(descending)))


@functools.singledispatch
def total(
    fit: Fit,
    key: Array,
    *,
    weights: ArrayLike = 1.0,
    level: ArrayLike = 0.95,
    draws: int | None = None,
) -> Summary:
    """Each dataset's Σ weightsᵢ · θᵢ, with an interval that counts the error in the prior.

    The weights may depend on the data, so `weights=discoveries(fit) > 0` sums the winners without
    their curse. An unobserved unit adds its prediction, unless its weight is 0.

    Args:
        fit: The result of `fit`.
        key: A JAX random key.
        weights: A scalar, or one number or boolean per unit.
        level: The interval's probability.
        draws: By default 2,000, falling to 200 for the largest datasets.

    Returns:
        `estimate`, `sd`, `lower` and `upper`, each of the batch shape. The estimate is exactly the
        weighted sum of `fit.mean`, except for variances, where that is not the posterior mean.

    Example:
        >>> import jax, jaxeb as eb
        >>> prior = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)
        >>> fit = eb.fit(eb.Normal([5.0, 1.0, -4.5, 2.5], se=1.0), prior)
        >>> gain = eb.total(fit, jax.random.key(0), weights=eb.discoveries(fit) > 0)
        >>> print(f"{gain.estimate:.1f} ± {gain.sd:.0f}")
        4.5 ± 1
    """
    _require_fit(fit)
    plan, weights = _Plan.of(fit, key, level, draws), _per_unit(fit, "weights", weights)
    return fit._each(
        _total, weights, fit.mean, fit.sd, shared=(key, fit._tail(level)), fixed=(plan,)
    )


def _require_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise ValueError(f"`fit` is a {type(fit).__name__}. Give the result of `eb.fit`.")


def _per_unit(fit: Fit, name: str, values: ArrayLike) -> Array:
    values = as_float(name, values, fit.data.dtype)
    require(list, [_finite(name, values)])
    return broadcast(name, values, fit.mean.shape, beside=fit.mean)


def _finite(name: str, values: Array) -> Check:
    return Check(name, jnp.isfinite(values), "it must be finite.", values)


class _Plan(NamedTuple):
    """How many draws to make, how many at once, and how many of each unit's extremes to keep."""

    draws: int
    at_once: int
    kept: int

    @classmethod
    def of(cls, fit: Fit, key: Any, level: ArrayLike, draws: int | None) -> "_Plan":
        if not isinstance(key, Array) or key.size != (2 if key.dtype == np.uint32 else 1):
            raise ValueError("`key` must be one JAX random key, such as `jax.random.key(0)`.")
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
        size = max(fit.mean.size, 1)
        rounds = math.ceil(draws / min(max(block_elements() // size, 1), 64))
        kept = max(min(draws // 32, 256, 2**26 // size), 8)
        return cls(int(draws), math.ceil(draws / rounds), int(kept))

    @property
    def numbers(self) -> np.ndarray:
        """The draws' numbers, a row per round. The last row may run past the end."""
        rounds = math.ceil(self.draws / self.at_once)
        return np.arange(rounds * self.at_once, dtype=np.uint32).reshape(rounds, -1)


def _each_coordinate(function: Callable[..., Any], *per_unit: Array) -> Any:
    """Apply a function of one value per unit to each coordinate, if θ is a vector."""
    return (function if per_unit[0].ndim == 1 else jax.vmap(function, -1, -1))(*per_unit)


def _observed(dataset: Dataset) -> Array:
    data = dataset.units.data
    return data.per_theta(data.observed) & dataset.valid


def _discoveries(dataset: Dataset, threshold: Array, level: Array) -> Array:
    posterior, sides = dataset._posterior(), jnp.array([-1, 1], level.dtype)
    at_most, at_least = lax.map(lambda side: posterior.tail(threshold, side, True), sides)
    usable = _observed(dataset) & passes([_finite("threshold", threshold)]) & (level > 0)
    risk = jnp.where(usable, jnp.minimum(at_most, at_least), 1)

    def called(risk: Array) -> Array:
        affordable = lambda cutoff: jnp.sum(jnp.where(risk <= cutoff, level - risk, 0)) >= 0
        return risk <= largest_passing(affordable, 0.5, risk.dtype)

    signs = jnp.where(at_most < at_least, 1, -1)
    return jnp.where(_each_coordinate(called, risk), signs, 0).astype(jnp.int32)


def _ranks(dataset: Dataset, key: Array, tail: Array, plan: _Plan, descending: bool) -> Summary:
    observed, dtype = _observed(dataset), tail.dtype
    # Far from the tails, fewer draws give as precise a quantile, and fit in what is kept.
    counted = jnp.minimum(jnp.floor(plan.kept / tail), plan.draws)

    def draw(number: Array) -> tuple[Array, Array]:
        theta = dataset.sample(number, key, 1)[0]
        ordered = jnp.where(observed, -theta if descending else theta, jnp.inf)
        below, equal = (x.astype(dtype) for x in _each_coordinate(below_and_equal, ordered))
        luck = jax.random.uniform(jax.random.fold_in(key, ~number), theta.shape, dtype)
        return below + (equal + 1) / 2, below + 1 + jnp.floor(luck * equal)

    def add(state: Any, one: tuple[Array, Array, Array]) -> tuple[Any, None]:
        (mean, squares, ends), (number, middle, rank) = state, one
        used = number < plan.draws
        after = mean + jnp.where(used, (middle - mean) / (number + 1).astype(dtype), 0)
        squares += jnp.where(used, (middle - mean) * (middle - after) + (rank - middle) ** 2, 0)
        ends = keep_smallest(ends, jnp.where(number < counted, jnp.stack([rank, -rank]), jnp.inf))
        return (after, squares, ends), None

    def one_round(state: Any, numbers: Array) -> tuple[Any, None]:
        return lax.scan(add, state, (numbers, *jax.vmap(draw)(numbers)))

    zero = jnp.zeros_like(dataset.units.data.raw)
    start = zero, zero, jnp.full((plan.kept, 2, *zero.shape), jnp.inf, dtype)
    mean, squares, ends = lax.scan(one_round, start, plan.numbers)[0]
    # A fresh draw falls below the j-th smallest of n with probability j/(n + 1).
    row = jnp.clip((counted + 1) * tail * 1.0001 - 1, 0, plan.kept - 1).astype(jnp.int32)
    result = (mean, jnp.sqrt(squares / (plan.draws - 1)), ends[row, 0], -ends[row, 1])
    return Summary(*(jnp.where(observed & (tail > 0), x, jnp.nan) for x in result))


def _total(
    dataset: Dataset, weights: Array, mean: Array, sd: Array, key: Array, tail: Array, plan: _Plan
) -> Summary:
    valid = dataset.valid & passes([_finite("weights", weights)]) & (tail > 0)
    weights, mean = (jnp.where(valid, x, 0) for x in (weights, mean))
    size = lax.stop_gradient(jnp.max(jnp.abs(weights) * jnp.where(sd < jnp.inf, sd, 0), axis=0))
    size = jnp.where(size > 0, size, 1)

    def error(number: Array) -> Array:
        """Summing errors, and not θ, keeps float32's digits. A unit with no posterior draws NaN."""
        theta = dataset.sample(number, key, 1)[0]
        return jnp.sum(weights * jnp.where(jnp.isnan(theta), 0, theta - mean), axis=0) / size

    errors = lax.map(jax.checkpoint(jax.vmap(error)), plan.numbers)
    errors = errors.reshape(-1, *size.shape)[: plan.draws]
    estimate = jnp.sum(weights * mean, axis=0)
    place = jnp.clip(((plan.draws + 1) * jnp.where(valid, tail, 0.5) - 1) / (plan.draws - 1), 0, 1)
    lower, upper = estimate + size * jnp.quantile(errors, jnp.stack([place, 1 - place]), axis=0)
    if isinstance(dataset.units.data, SampleVariance):
        estimate += size * jnp.mean(errors, axis=0)

    touches = lambda flags: jnp.any((weights != 0) & flags, axis=0)
    lost = ~_observed(dataset) & dataset.units.data.per_theta(
        ~(dataset.learned.pooled & dataset.units.located)
    )
    result = (
        estimate,
        jnp.where(touches(sd == jnp.inf), jnp.inf, size * safe_sqrt(jnp.var(errors, 0, ddof=1))),
        jnp.where(touches(lost), -jnp.inf, lower),
        jnp.where(touches(lost), jnp.inf, upper),
    )
    return Summary(*(jnp.where(valid, x, jnp.nan) for x in result))
