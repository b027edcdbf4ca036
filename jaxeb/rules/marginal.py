"""What the rules that work from the data's marginal distribution share."""

import jax.numpy as jnp
from jax import Array

from jaxeb.core.checks import Check, require
from jaxeb.families.mixture.nonparametric import NonparametricPrior
from jaxeb.fitting.fit import fit
from jaxeb.observations.base import Observation


def alike(data: Observation, name: str) -> Check:
    """Require that the observed units share one marginal distribution."""
    values = getattr(data, name)
    first = jnp.take_along_axis(values, jnp.argmax(data.observed, -1, keepdims=True), -1)
    return Check(
        name,
        ~data.observed | (jnp.abs(values - first) <= 1e-3 * first),
        "this rule needs it to be equal for all of a dataset's units. Otherwise use "
        "`eb.fit(data, eb.NonparametricPrior())`.",
        values,
    )


def through_fitted_marginal(data: Observation, equal: Check) -> Array:
    """Robbins's or Tweedie's formula for a marginal that is a mixture: the posterior mean."""
    require(list, [equal])
    mean = fit(data, NonparametricPrior()).mean
    return jnp.where(jnp.all(equal.ok, axis=-1, keepdims=True), mean, jnp.nan)
