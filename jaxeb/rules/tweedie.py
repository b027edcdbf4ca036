"""Tweedie's formula: posterior moments from the derivatives of the log marginal density."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.functions import Function
from jaxeb.numerics.special import with_two_derivatives
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import require_kind
from jaxeb.observations.normal import Normal
from jaxeb.rules.lindsey import log_ratio_derivatives
from jaxeb.rules.marginal import alike, through_fitted_marginal
from jaxeb.runtime.batching import over_datasets
from jaxeb.runtime.loops import select

type LogDensity = Callable[[Array], Array]

_EXAMPLE = "lambda x: -x**2 / 2"


def tweedie(data: Normal, *, log_density: LogDensity | None = None) -> Array:
    """Estimate each θ by y + se² · (log f)′(y), where f is the marginal density of y.

    Args:
        data: A `Normal` observation with equal `se`, of shape `(..., k)`.
        log_density: log f, up to a constant, as a JAX function of a scalar. By default f is the
            marginal density of a fitted `NonparametricPrior`, so the estimate rises with y.

    Returns:
        The estimates. Unobserved units get the average.

    Example:
        >>> import jaxeb as eb
        >>> eb.tweedie(eb.Normal([2.0, -4.0], se=1.0), log_density=lambda y: -y**2 / 4)
        Array([ 1., -2.], dtype=float32)
    """
    if log_density is None:
        require_kind(data, Normal)
        return through_fitted_marginal(data, alike(data, "se"))
    require_kind(data, Normal, several=False)
    require(_normal_checks, data)
    return over_datasets(
        _tweedie, data.shape[:-1], data, shared=(Function.of("log_density", log_density, _EXAMPLE),)
    )


def _normal_checks(data: Normal) -> list[Check]:
    return [*data.checks(), alike(data, "se")]


def _tweedie(data: Normal, log_density: LogDensity) -> Array:
    valid = passes(_normal_checks(data))
    data = data.only(data.observed & valid)
    estimate = data.y + data.se * (data.se * _derivatives(log_density, data.y)[0])
    estimate = jnp.where(data.observed, estimate, Weighting(data.observed).average(estimate))
    return jnp.where(valid, estimate, jnp.nan)


class Moments(NamedTuple):
    """Each unit's posterior mean and variance."""

    mean: Array
    variance: Array


def tweedie_natural(
    x: ArrayLike, *, log_base: LogDensity, log_density: LogDensity | None = None
) -> Moments:
    """The posterior mean and variance of η, where x has density h(x) exp(ηx − ψ(η)).

    They are the first two derivatives of log(f/h), where f is the marginal density of x.

    Args:
        x: Continuous data, of shape `(..., k)`.
        log_base: log h, up to a constant, as a JAX function of a scalar.
        log_density: log f, likewise. By default log(f/h) is a spline, fitted by Lindsey's method.

    Returns:
        `(mean, variance)`. A variance that comes out negative is raised to 0. With too few units
        to estimate f, it is taken as flat, which gives the unbiased estimate −(log h)′(x).

    Example:
        Exponential waiting times have h = 1 and η = −rate. If the rates are Gamma(3, 1):

        >>> import jax.numpy as jnp
        >>> import jaxeb as eb
        >>> f = lambda x: -4 * jnp.log1p(x)
        >>> eb.tweedie_natural([1.0, 3.0], log_base=lambda x: 0.0, log_density=f)
        Moments(mean=Array([-2., -1.], dtype=float32), variance=Array([1.  , 0.25], dtype=float32))
    """
    x = as_float("x", x, float_type(x))
    if x.ndim == 0 or x.shape[-1] < (1 if log_density else 2):
        raise ValueError(f"`x` has shape {x.shape}. Give the units along its last axis.")
    base = Function.of("log_base", log_base, _EXAMPLE)
    density = None if log_density is None else Function.of("log_density", log_density, _EXAMPLE)
    require(_natural_checks, x, base)
    return over_datasets(_natural, x.shape[:-1], x, shared=(base, density))


def _natural_checks(x: Array, log_base: LogDensity) -> list[Check]:
    possible = jnp.isfinite(x) & jnp.isfinite(_elementwise(log_base)(x))
    return [Check("x", possible, "it must be finite, and so must `log_base` there.", x)]


def _natural(x: Array, log_base: LogDensity, log_density: LogDensity | None) -> Moments:
    valid = passes(_natural_checks(x, log_base))
    x = jnp.where(valid, x, 0.5)
    flat = [-derivative for derivative in _derivatives(log_base, x)]
    if log_density is None:
        fitted, enough, converged = log_ratio_derivatives(x, _elementwise(log_base))
        slope, bend = select(enough, fitted, tuple(flat))
        valid &= converged
    else:
        slope, bend = map(jnp.add, _derivatives(log_density, x), flat, strict=True)
    return Moments(*(jnp.where(valid, v, jnp.nan) for v in (slope, jnp.maximum(bend, 0))))


def _elementwise(function: LogDensity) -> LogDensity:
    return jnp.vectorize(lambda x: jnp.asarray(function(x), x.dtype).reshape(()))


def _derivatives(function: LogDensity, x: Array) -> tuple[Array, ...]:
    return with_two_derivatives(_elementwise(function), x)[1:]
