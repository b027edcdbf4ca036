"""Fitting every unit of each dataset: the part that is compiled."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
lazy import chex

from jaxeb.core.checks import passes
from jaxeb.core.status import Status
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.checks import all_checks
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.learner import FittedPrior, Options, learner_for
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.optimise import Optimizer
from jaxeb.runtime.arrays import cut_on_host, is_traced
from jaxeb.runtime.batching import over_datasets


def fit_all(
    units: Units, prior: Prior, lone: Any, hyperprior: Any, method: str, optimizer: Any
) -> Any:
    """`fit_one` for each dataset of a batch. Single datasets of like sizes share its code."""
    padded = None if is_traced(prior, hyperprior) else units.padded_to_share()
    own, batch = (padded or units, prior, lone), units.data.shape[:-1]
    mean, sd, *rest = over_datasets(
        fit_one, batch, *own, shared=(hyperprior,), fixed=(method, optimizer)
    )
    return *(cut_on_host((mean, sd), *units.data.shape) if padded else (mean, sd)), *rest


def fit_one(units: Units, *arguments: Any) -> tuple[Array, Array, Array, Prior, FittedPrior]:
    """Each unit's mean and sd, followed by what `learn_one` gives."""
    status, filled, learned = learn_one(units, *arguments)
    mean, sd = Dataset(units, learned, status != Status.INVALID_INPUT).mean_and_sd()
    chex.assert_equal_shape([mean, sd, units.data._first])
    return mean, sd, status, filled, learned


def learn_one(
    units: Units,
    prior: Prior,
    lone: Array | None,
    hyperprior: Hyperprior | None,
    method: str,
    optimizer: Optimizer | None,
) -> tuple[Array, Prior, FittedPrior]:
    """The status, the prior filled in, and all that was learned."""
    chex.assert_rank(units.data.observed, 1)
    valid = passes(all_checks(units, prior))
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    for parameter in filter(is_float, jax.tree.leaves(hyperprior)):
        valid &= ~jnp.isnan(parameter).any()
    without_nan = lambda x: jnp.where(jnp.isnan(x), 1, x) if is_float(x) else x
    hyperprior = jax.tree.map(without_nan, hyperprior)
    length = units.data.shape[-1] if units.weights is None else sys.maxsize
    inner, seen, terms = prior.cleaned(valid).separated(
        units.padded_for_cpu().cleaned(valid).for_learning()
    )
    options = Options(hyperprior, optimizer, length)
    learned, filled, status = learner_for(seen, inner).learn(inner, seen, method, options)
    learned, filled = learned._replace(terms=terms), filled.joined(terms)
    chex.assert_shape([learned.pooled, status], ())
    if lone is not None:
        lone &= seen.count <= 1
        learned = learned._replace(pooled=learned.pooled & ~lone)
        status = jnp.where(lone, Status.TOO_FEW_UNITS, status)
        if (name := prior.spread_name) and prior.given_spread is None:
            filled = filled._replace(**{name: jnp.where(lone, jnp.inf, filled.given[name])})
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    return status, Dataset(units, learned, valid).or_nan(filled), learned
