"""What to do with a fit: which units to call, how they rank, and what they add up to."""

import functools
from typing import Any

from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import probability, require
from jaxeb.core.functions import without_derivative
from jaxeb.decisions.deciding import (
    Plan,
    Summary,
    crossable_message,
    finite,
    ranks_of,
    signs_of,
    threshold_checks,
    total_of,
)
from jaxeb.fitting.result import Fit
from jaxeb.runtime.arrays import is_traced

NO_DERIVATIVE = "Ranks move in steps, so their draws have no derivative. Differentiate `mean`."


@functools.singledispatch
def discoveries(fit: Fit, /, *, level: ArrayLike = 0.05, threshold: ArrayLike = 0.0) -> Array:
    """Call as many units as possible above or below a threshold, with few of the calls wrong.

    Units are called in order of certainty, for as long as the expected share of wrong calls in
    their dataset is at most `level`. A θ exactly at the threshold makes either call wrong. Equally
    certain units are called together or not at all, and no call is more likely wrong than right.

    The default prior, `ScaleMixturePrior` and `PointNormalPrior` allow for effects that are exactly
    0. The other priors take every θ to have a sign.

    Args:
        fit: The result of `fit`.
        level: The largest expected share of wrong signs among the calls.
        threshold: What θ is compared with: a scalar, or one value per unit. Rates, proportions
            and variances need one above 0.

    Returns:
        Integers of the shape of `fit.mean`: +1 for above, −1 for below, and 0 for no call.
        Unobserved units and invalid datasets get 0.

    Example:
        >>> import jaxeb as eb
        >>> prior = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)
        >>> eb.discoveries(eb.fit(eb.Normal([5.0, 1.0, -4.5, 2.5], se=1.0), prior))
        Array([ 1,  0, -1,  0], dtype=int32)
    """
    require_fit(fit)
    level = fit._cast(probability("level", level))
    threshold = checked_threshold(fit, threshold)
    if is_traced(fit, threshold, level):
        fit, threshold, level = lax.stop_gradient((fit, threshold, level))
    return fit._per_unit(signs_of, threshold, shared=(level,))


@functools.singledispatch
def ranks(
    fit: Fit,
    /,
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
    require_fit(fit)
    plan = Plan.of(fit, key, level, draws)
    fit = without_derivative(NO_DERIVATIVE, fit) if is_traced(fit) else fit
    return fit._each(
        ranks_of, fit._training, shared=(key, fit._tail(level)), fixed=(plan, bool(descending))
    )


@functools.singledispatch
def total(
    fit: Fit,
    /,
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
    require_fit(fit)
    plan, weights = Plan.of(fit, key, level, draws), per_unit(fit, "weights", weights)
    return fit._each(
        total_of,
        fit._training,
        weights,
        fit.mean,
        fit.sd,
        shared=(key, fit._tail(level)),
        fixed=(plan,),
    )


def require_fit(fit: Any) -> None:
    """Refuse anything but the result of `fit`."""
    if not isinstance(fit, Fit):
        raise ValueError(f"`fit` is a {type(fit).__name__}. Give the result of `eb.fit`.")


def per_unit(fit: Fit, name: str, values: ArrayLike) -> Array:
    values = fit.data.per_unit(name, values)
    require(list, [finite(name, values)])
    return values


def checked_threshold(fit: Fit, threshold: ArrayLike) -> Array:
    """Refuse one that θ can't cross, which would have every unit called."""
    link = fit.data.link
    if isinstance(threshold, int | float) and not link.lowest < threshold < link.highest:
        # Known even under `jit`, where the default would otherwise pass unnoticed.
        raise ValueError(f"`threshold` is {threshold:g}: {crossable_message(fit.data)}")
    per_theta = fit.data.per_unit("threshold", threshold)
    if not isinstance(threshold, int | float):
        require(threshold_checks, fit.data, per_theta)
    return per_theta
