"""Robbins's two rules: for Poisson counts (1956), and for signs (1951)."""

import jax.numpy as jnp
from jax import Array

from jaxeb.core.checks import Check, passes, require
from jaxeb.numerics.order import sort
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import require_kind
from jaxeb.observations.normal import Normal
from jaxeb.observations.poisson import Poisson
from jaxeb.rules.marginal import alike, through_fitted_marginal
from jaxeb.rules.shrinking import Deviations
from jaxeb.runtime.batching import over_datasets


def robbins(data: Poisson, *, monotone: bool = True) -> Array:
    """Estimate each rate by (x + 1) f(x + 1)/f(x), where f is the counts' marginal distribution.

    Args:
        data: A `Poisson` observation with equal exposures, of shape `(..., k)`.
        monotone: Take f from a fitted `NonparametricPrior`, so that the estimate rises with the
            count. With `False`, f is the observed frequencies: the bare ratio, which needs
            thousands of units, and gives the largest count an estimate of 0.

    Returns:
        The estimated rates. Unobserved units get the average rate.

    Example:
        >>> import jaxeb as eb
        >>> eb.robbins(eb.Poisson([0, 0, 0, 0, 1, 1, 2]), monotone=False)
        Array([0.5, 0.5, 0.5, 0.5, 1. , 1. , 0. ], dtype=float32)
    """
    require_kind(data, Poisson)
    if monotone:
        return through_fitted_marginal(data, alike(data, "exposure"))
    require(_ratio_checks, data)
    return over_datasets(_bare_ratio, data.shape[:-1], data)


def _ratio_checks(data: Poisson) -> list[Check]:
    whole = ~data.observed | (jnp.abs(data.counts - jnp.round(data.counts)) < 0.01)
    message = "the bare ratio needs whole numbers. Use `monotone=True`."
    return [*data.checks(), alike(data, "exposure"), Check("counts", whole, message, data.counts)]


def _bare_ratio(data: Poisson) -> Array:
    valid = passes(_ratio_checks(data))
    data = data.only(data.observed & valid)
    observed, counts = data.observed, jnp.round(data.counts)
    ordered = sort(jnp.where(observed, counts, -2))
    edges = jnp.searchsorted(ordered, counts + jnp.arange(3, dtype=counts.dtype)[:, None])
    same, above = jnp.diff(edges, axis=0).astype(counts.dtype)
    ratio = (data.counts + 1) * above / jnp.maximum(same, 1) / data.exposure
    own = jnp.where(jnp.sum(observed) > 3, ratio, data.raw)
    estimate = jnp.where(observed, own, Weighting(observed).average(data.raw))
    return jnp.where(valid, estimate, jnp.nan)


def compound_sign(data: Normal) -> Array:
    """Guess each θ = ±1, by the Bayes rule for the estimated share of +1s.

    With q = (1 + mean y)/2, the guess is the sign of y − se² log((1 − q)/q)/2. As k grows, it errs
    no more often than the sign of y, and far less often if either value is rare.

    Args:
        data: A `Normal` observation, of shape `(..., k)`. The mean weights its units by 1/se².

    Returns:
        +1 or −1 for each unit, as floats. Unobserved units get the commoner value.

    Example:
        >>> import jaxeb as eb
        >>> eb.compound_sign(eb.Normal([-1.5, -2.0, 0.3, -1.0, -1.2, 1.9], se=1.0))
        Array([-1., -1., -1., -1., -1.,  1.], dtype=float32)
    """
    require_kind(data, Normal)
    return over_datasets(_compound_sign, data.shape[:-1], data)


def _compound_sign(data: Normal) -> Array:
    units = Deviations.of(data, None, 2)
    mean = jnp.clip(units.target, -1, 1)
    evidence = jnp.where(units.observed, units.y + units.se**2 * jnp.arctanh(mean), mean)
    return jnp.where(units.valid, jnp.where(evidence >= 0, 1, -1).astype(data.dtype), jnp.nan)
