"""Comparing units with each other, from joint draws: which is best, and by how much."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, broadcast
from jaxeb.core.checks import Check, passes, require, whole_number
from jaxeb.core.frames import to_numpy
from jaxeb.core.functions import without_derivative
from jaxeb.decisions.calls import NO_DERIVATIVE, require_fit
from jaxeb.decisions.deciding import Plan, Summary, unbounded
from jaxeb.fitting.result import Fit
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.clusters import Clusters
from jaxeb.model.units import Units
from jaxeb.numerics.order import sort
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced

MAX_TOP = 1000


class Chances(NamedTuple):
    """Per unit: its chance of being in the top, and what choosing it is expected to lose."""

    probability: Array
    expected_loss: Array


@functools.singledispatch
def best(
    fit: Fit, /, key: Array, *, top: int = 1, among: Any = None, draws: int | None = None
) -> Chances:
    """How likely each unit is to have one of the largest θ, and how far it falls short of the best.

    Units whose θ are equal, as at a point mass, share their places.

    Args:
        fit: The result of `fit`.
        key: A JAX random key.
        top: How many places there are, at most 1,000.
        among: A label for each unit's contest, such as its experiment. By default there is one.
        draws: By default 2,000, falling to 200 for the largest datasets.

    Returns:
        `probability`, and `expected_loss`: the mean of the contest's largest θ less the unit's.
        Unobserved units take no part, and get NaN.

    Example:
        >>> import jax, jaxeb as eb
        >>> fit = eb.fit(eb.Normal([0.0, 9.0, 5.0, 1.0], se=0.1), eb.NormalPrior())
        >>> print(eb.best(fit, jax.random.key(0), among=["a", "a", "b", "b"]).probability)
        [0. 1. 1. 0.]
    """
    _require_scalars(fit)
    if (top := whole_number("top", top, 1)) > MAX_TOP:
        raise ValueError(f"`top` is {top:,}; the limit is {MAX_TOP:,}. Use `eb.ranks`.")
    plan, contests = Plan.of(fit, key, 0.5, draws), contests_of(among, fit.data)
    fit = without_derivative(NO_DERIVATIVE, fit) if is_traced(fit) else fit
    return fit._each(_chances, fit._training, contests, shared=(key,), fixed=(plan, top))


@functools.singledispatch
def contrast(
    fit: Fit,
    /,
    key: Array,
    against: ArrayLike,
    *,
    level: ArrayLike = 0.95,
    draws: int | None = None,
) -> Summary:
    """Each unit's θ less that of another unit, such as its experiment's control.

    The draws are joint, so what the two units share cancels.

    Args:
        fit: The result of `fit`.
        key: A JAX random key.
        against: The position of the unit to subtract: one for all, or one for each unit.
        level: The intervals' probability.
        draws: By default 2,000, falling to 200 for the largest datasets.

    Returns:
        `estimate`, `sd`, `lower` and `upper`. The estimate is exactly the difference of `fit.mean`.

    Example:
        >>> import jax, jaxeb as eb
        >>> fit = eb.fit(eb.Normal([0.0, 9.0, 5.0, 1.0], se=0.1), eb.NormalPrior())
        >>> print(eb.contrast(fit, jax.random.key(0), against=0).estimate.round(1))
        [0. 9. 5. 1.]
    """
    _require_scalars(fit)
    plan, others = Plan.of(fit, key, level, draws), positions(against, fit.data)
    return fit._each(
        _contrasts, fit._training, others, fit.mean, shared=(key, fit._tail(level)), fixed=(plan,)
    )


def _require_scalars(fit: Fit) -> None:
    require_fit(fit)
    if fit.data.event_ndim:
        raise ValueError("`fit` has a vector θ. Compare its coordinates with `fit.sample`.")


def contests_of(among: Any, data: Observation) -> Clusters | None:
    """The user's labels, as one level of clusters."""
    if among is None or isinstance(among, Clusters):
        return among
    try:
        return Clusters.of([among], data)[0]
    except ValueError as error:
        raise ValueError(str(error).replace("`clusters", "`among")) from None


def positions(against: Any, data: Observation) -> Array:
    """The user's positions, one for each unit."""
    data.require_aligned(against=against)
    given = jnp.asarray(against) if is_traced(against) else to_numpy("against", against)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise ValueError(
            "`against` must hold integers: for each unit, the position of the one to subtract. "
            "Positions count from 0, whatever a data frame's index is."
        )
    others = broadcast("against", jax.device_put(given.astype(np.int32)), data.shape)
    require(_position_checks, others)
    return others


def _position_checks(others: Array) -> list[Check]:
    count = others.shape[-1]
    return [
        Check(
            "against",
            (others >= 0) & (others < count),
            f"it must be from 0 to {count - 1}.",
            others,
        )
    ]


def _chances(
    dataset: Dataset,
    training: Units | None,
    contests: Clusters | None,
    key: Array,
    plan: Plan,
    top: int,
) -> Chances:
    observed, dtype = dataset.units.data.observed & dataset.valid, dataset.units.data.dtype
    largest, total = jnp.max, jnp.sum
    if contests is not None:
        places, size = contests.places(contests.distinct(observed))[0][0], contests.capacity
        largest = lambda x: jax.ops.segment_max(x, places, size)[places]  # type: ignore[assignment, misc]
        total = lambda x: jax.ops.segment_sum(x, places, size)[places]  # type: ignore[assignment, misc]

    def award(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Give the leaders of each contest their shares of the places that are left."""
        theta, left, shares = state
        leading = ((theta == largest(theta)) & (theta > -jnp.inf)).astype(dtype)
        count = total(leading)
        shares += leading * jnp.clip(left / jnp.maximum(count, 1), 0, 1)
        return jnp.where(leading > 0, -jnp.inf, theta), left - count, shares

    def score(theta: Array) -> Array:
        theta = jnp.where(observed, theta, -jnp.inf)
        zero = jnp.zeros_like(theta)
        shares = lax.fori_loop(0, min(top, len(theta)), award, (theta, zero + top, zero))[2]
        return jnp.stack([shares, largest(theta) - theta])

    prior_key, key = jax.random.split(key)
    dataset, keys = dataset.for_draws(prior_key, training), plan.keys(key)
    add = lambda sums, keys: (sums + jnp.sum(jax.vmap(score)(dataset.draws(keys)), axis=0), None)
    sums = lax.scan(add, jnp.zeros((2, len(observed)), dtype), keys)[0]
    return Chances(*jnp.where(observed, sums / keys.shape[0] / keys.shape[1], jnp.nan))


def _contrasts(
    dataset: Dataset,
    training: Units | None,
    others: Array,
    mean: Array,
    key: Array,
    tail: Array,
    plan: Plan,
) -> Summary:
    valid = dataset.valid & passes(_position_checks(others)) & (tail > 0)
    other = lambda x: jnp.take(x, others, axis=-1, mode="clip")
    less_other = lambda x: x - other(x)
    prior_key, key = jax.random.split(key)
    dataset = dataset.for_draws(prior_key, training)
    lost, (below, above) = unbounded(dataset, mean)
    # Subtracting errors, and not θ, keeps float32's digits.
    one_round = lambda keys: less_other(jnp.where(lost, 0, dataset.draws(keys) - mean))
    errors = lax.map(jax.checkpoint(one_round), plan.keys(key))
    errors, estimate = errors.reshape(-1, len(mean))[: plan.draws], less_other(mean)
    ordered = lax.map(sort, errors.T)
    place = jnp.clip(
        (plan.draws + 1) * jnp.where(valid, tail, 0.5) * 1.0001 - 1, 0, plan.draws / 2
    ).astype(jnp.int32)
    is_open = (lost | other(lost)) & (others != jnp.arange(len(mean)))
    result = (
        estimate,
        jnp.where(is_open, jnp.inf, safe_sqrt(jnp.var(errors, axis=0, ddof=1))),
        estimate + ordered[:, place] + jnp.where(is_open, below - other(above), 0),
        estimate + ordered[:, plan.draws - 1 - place] + jnp.where(is_open, above - other(below), 0),
    )
    return Summary(*(jnp.where(valid, x, jnp.nan) for x in result))
