"""Stein's rule and its closed-form relatives, numbered as in Morris (1986)."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.functions import Function
from jaxeb.numerics.special import reciprocal
from jaxeb.observations.normal import Normal
from jaxeb.rules.shrinking import Deviations, apply_rule


def james_stein(
    data: Normal, *, target: ArrayLike | None = 0.0, positive_part: bool = True
) -> Array:
    """Shrink every unit by the same share, (k − 2)/Σ((y − target)/se)²: Morris's (7).

    James and Stein's (1961) rule beats `y` for every θ under the loss Σ((estimate − θ)/se)².
    Unobserved units get the target. With too few units to shrink, the estimates are raw.

    Args:
        data: A `Normal` observation, of shape `(..., k)`.
        target: What to shrink towards: a scalar, or an array that broadcasts to the units. `None`
            takes the mean weighted by 1/se², and k − 3 in place of k − 2.
        positive_part: Never shrink past the target. This lowers the risk.

    Returns:
        The estimates, with the shape of the data.

    Example:
        >>> import jaxeb as eb
        >>> eb.james_stein(eb.Normal([1.0, -1.0, 1.0, 1.0], se=1.0))
        Array([ 0.5, -0.5,  0.5,  0.5], dtype=float32)
    """
    return apply_rule(_james_stein, data, target, fixed=(bool(positive_part),))


def _james_stein(data: Normal, target: Array | None, positive_part: bool) -> Array:
    units = Deviations.of(data, target, 2)
    return units.shrunk(_share(units.df - 2, units.sum_of_squares(), positive_part))


def hudson_berger(
    data: Normal, *, target: ArrayLike | None = 0.0, positive_part: bool = True
) -> Array:
    """Shrink unit i by (k − 2)/(seᵢ² Σ(y − target)²/se⁴): Morris's (8).

    The rule of Hudson (1974) and Berger (1976) beats `y` for every θ under summed squared error.
    It shrinks precise units the most, the opposite of what a common prior would do.

    The arguments are those of `james_stein`. `target=None` takes the mean weighted by 1/se⁴, which
    keeps the rule minimax.

    Example:
        >>> import jaxeb as eb
        >>> eb.hudson_berger(eb.Normal([1.0, 4.0, 4.0, 4.0], se=[1.0, 2.0, 2.0, 2.0]))
        Array([0.5, 3.5, 3.5, 3.5], dtype=float32)
    """
    return apply_rule(_hudson_berger, data, target, fixed=(bool(positive_part),))


def _hudson_berger(data: Normal, target: Array | None, positive_part: bool) -> Array:
    units = Deviations.of(data, target, 4)
    weights = units.relative_precision
    numerator = (units.df - 2) * weights
    return units.shrunk(_share(numerator, units.sum_of_squares(weights), positive_part))


def morris_minimax(
    data: Normal, *, target: ArrayLike | None = 0.0, positive_part: bool = True
) -> Array:
    """Shrink unit i by (k − 2)/k · Vᵢ/(Vᵢ* + α̂), where V = se²: Morris's (10) and (11).

    α̂ = mean((y − target)² − V), and Vᵢ* = max(mean V, Vᵢ + 6 (max V − Vᵢ)/(k − 1)). If the θ are
    drawn from any normal prior around the target, every unit's mean squared error is at most Vᵢ.

    The arguments are those of `james_stein`. `target=None` takes the unweighted mean, and k − 1 in
    place of k; Morris's theorem does not cover that case.

    Example:
        >>> import jaxeb as eb
        >>> eb.morris_minimax(eb.Normal([3.0, 3.0, 3.0, 3.0], se=[1.0, 2.0, 2.0, 2.0]))
        Array([2.88..., 2.38..., 2.38..., 2.38...], dtype=float32)
    """
    return apply_rule(_morris_minimax, data, target, fixed=(bool(positive_part),))


def _morris_minimax(data: Normal, target: Array | None, positive_part: bool) -> Array:
    units = Deviations.of(data, target, 0)
    k = jnp.maximum(units.df, 2)
    se = jnp.where(units.observed, units.se, 0)
    scale = lax.stop_gradient(jnp.max(se))
    per = 1 / jnp.where(scale > 0, scale, 1)
    variance = (se * per) ** 2
    mean = units.total(variance) / (k + (target is None))
    # Vᵢ* + α̂, as a sum of two terms that are never negative.
    excess = jnp.maximum(variance + 6 / (k - 1) * (jnp.max(variance) - variance) - mean, 0)
    square = units.total((units.deviation * per) ** 2) / k
    return units.shrunk(_share((k - 2) / k * variance, excess + square, positive_part))


def _share(numerator: Array, denominator: Array, positive_part: bool) -> Array:
    """The shrinkage: 0 without degrees of freedom, and 1 where the data sit on the target."""
    least = 1 if positive_part else jnp.finfo(numerator.dtype).eps ** 2
    inside = denominator > least * jnp.abs(numerator)
    ratio = numerator * reciprocal(jnp.where(inside, denominator, 1))
    return jnp.where(numerator > 0, jnp.where(inside, ratio, 1), 0)


def baranchik(
    data: Normal, r: Callable[[Array], ArrayLike], *, target: ArrayLike | None = 0.0
) -> Array:
    """Shrink every unit by 2(k − 2) r(s)/s, where s = Σ((y − target)/se)².

    By Baranchik's (1970) theorem the rule beats `y` under the loss Σ((estimate − θ)/se)² if `r` is
    nondecreasing and between 0 and 1. The constant 1/2 gives Stein's rule.

    Args:
        data: A `Normal` observation, of shape `(..., k)`.
        r: A JAX function from a scalar to a scalar. It is compiled once per identity; wrap it in
            `jax.tree_util.Partial` to give it learnable parameters.
        target: As for `james_stein`.

    Example:
        >>> import jaxeb as eb
        >>> eb.baranchik(eb.Normal([1.0, -1.0, 1.0, 1.0], se=1.0), lambda s: s / (12 + s))
        Array([ 0.75, -0.75,  0.75,  0.75], dtype=float32)
    """
    function = Function.of("r", r, "lambda s: s / (1 + s)")
    return apply_rule(_baranchik, data, target, shared=(function,))


def _baranchik(data: Normal, target: Array | None, r: Function) -> Array:
    units, info = Deviations.of(data, target, 2), jnp.finfo(data.dtype)
    # At the floor, r(s)/s has reached its limit if it has one, and is finite if not.
    s = jnp.clip(units.sum_of_squares(), info.eps**2, info.max**0.9)
    value = jnp.asarray(r(s), data.dtype)
    if value.shape:
        raise ValueError(f"`r` must return a scalar, not shape {value.shape}.")
    return units.shrunk(jnp.where(units.df > 2, 2 * (units.df - 2) * value * reciprocal(s), 0))
