"""Intervals around a normal prior's estimates that cover whatever the prior's true shape."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.core.arrays import ArrayLike
from jaxeb.decisions.calls import require_fit
from jaxeb.fitting.result import Fit
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.learner import has_density_of
from jaxeb.model.predictor import stretch
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.roots import find_root
from jaxeb.numerics.special import normal_tail_and_density, shares
from jaxeb.observations.normal import Normal
from jaxeb.runtime.loops import select

_HALVINGS = 24


@functools.singledispatch
def robust_interval(fit: Fit, /, level: ArrayLike = 0.95) -> tuple[Array, Array]:
    """Armstrong, Kolesár and Plagborg-Møller's (2022) intervals, as `(lower, upper)`.

    They cover on average over the units under any prior with the fitted centre and variance,
    however far it is from normal. They take those two as known, so they need many units. They are
    centred on the estimates that those two give, which are `fit.mean` under a plug-in method.

    Args:
        fit: The result of `fit`, for `Normal` data with a `NormalPrior` and no clusters.
        level: The least average coverage.

    Example:
        >>> import jaxeb as eb
        >>> fit = eb.fit(eb.Normal([2.0], se=1.0), eb.NormalPrior(mean=0.0, variance=1.0))
        >>> lower, upper = eb.robust_interval(fit)
        >>> print(f"{lower[0]:.2f} to {upper[0]:.2f}, where `fit.interval()` is -0.39 to 2.39")
        -0.63 to 2.63, where `fit.interval()` is -0.39 to 2.39
    """
    require_fit(fit)
    is_normal = fit.prior.is_normal_on_link and has_density_of(type(fit.data), Normal)
    if not is_normal or fit.prior.cluster_variance is not None:
        raise ValueError(
            "`robust_interval` is for `Normal` data with a `NormalPrior` and no clusters. Refit "
            "with those, or use `fit.interval()`. `eb.Normal(data.y, se=data.se)` takes estimated "
            "standard errors as known."
        )
    if fit._training and fit._learned.requested.given_spread is None:
        fit._training.require_data("Robust intervals")
    return fit._each(_limits, fit.prior, fit._training, shared=(fit._tail(level),))


def _limits(
    dataset: Dataset, prior: Prior, training: Units | None, tail: Array
) -> tuple[Array, Array]:
    units, learned = dataset._clean, dataset.learned
    (y, se), observed = units.data.normal_approximation(), units.data.observed
    scale = stretch(prior.terms.applied(dataset.units.cleaned(dataset.valid)))
    variance = jnp.where(learned.pooled & dataset.valid, prior.given["variance"], 1)
    variance *= 1 if scale is None else scale**2
    if learned.requested.given_spread is None:
        # An estimate of 0 would give intervals of no length. This is the paper's floor.
        fitted = (training or dataset.units).cleaned(dataset.valid)
        precision = fitted.weighting.total(fitted.data.normal_approximation()[1] ** -2)
        variance = jnp.maximum(variance, 2 / jnp.maximum(precision, 1e-30))
    ratio = jnp.where(observed, jnp.clip(se / jnp.sqrt(variance + 1e-37), 1e-4, 1e3), 1e3)
    ratio = jnp.where(learned.pooled, ratio, 1e-4)
    on_prior, on_data = shares(ratio**2, jnp.ones_like(ratio))
    centre = learned.centre(units)
    estimate = jnp.where(
        learned.pooled, on_prior * centre + on_data * jnp.where(observed, y, centre), y
    )
    # A unit with no data has Chebyshev's interval, which is the limit of a very noisy one's.
    size = jnp.where(ratio < 1e3, se, 1e3 * jnp.sqrt(variance))
    half = _critical_value(ratio, 2 * tail) * on_data * size
    half = jnp.where(observed | learned.pooled & dataset.units.located, half, jnp.inf)
    return dataset.or_nan((estimate - half, estimate + half))


def _missed(bias: Array, critical: Array) -> Array:
    """The chance that a standard normal with this mean falls outside ±critical."""
    return normal_tail_and_density(critical - bias)[0] + normal_tail_and_density(critical + bias)[0]


def _worst_miss(critical: Array, rms: Array) -> Array:
    """The most that can miss if the biases have this root mean square: all 0 or of one size."""
    constant = lax.stop_gradient(critical)
    gain = lambda bias, critical: (_missed(bias, critical) - _missed(0 * bias, critical)) / bias**2

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        slope = jax.jvp(lambda bias: gain(bias, constant), (middle,), (jnp.ones_like(middle),))[1]
        return select(slope > 0, (middle, ends[1]), (ends[0], middle))

    ends = lax.fori_loop(0, _HALVINGS, halve, (jnp.maximum(constant - 3, 0.1), constant + 6))
    bias = jnp.where(ends[0] > 0.11, jnp.maximum(ends[0], rms), rms)
    share = (rms / bias) ** 2
    return (1 - share) * _missed(0 * bias, critical) + share * _missed(bias, critical)


def _excess(critical: Array, inputs: tuple[Array, Array]) -> Array:
    return jnp.log(_worst_miss(critical, inputs[0]) / inputs[1])


def _critical_value(rms: Array, alpha: Array) -> Array:
    constant, eps = lax.stop_gradient((rms, alpha)), jnp.finfo(rms.dtype).eps

    def propose(x: Array) -> tuple[Array, Array, Array]:
        excess, slope = jax.jvp(lambda x: _excess(x, constant), (x,), (jnp.ones_like(x),))
        return -excess / slope, excess > 0, excess**2 < eps

    start = jnp.hypot(ndtri(constant[1] / 2), constant[0] / jnp.sqrt(constant[1]) * 0.7)
    root = find_root(propose, start, 1e4)
    return implicit_root(_excess, root, (rms, alpha), jnp.isfinite(root))
