"""Beliefs about the spread."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxeb.core.arrays import ArrayLike, as_float, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.numerics.special import reciprocal
from jaxeb.numerics.weighting import Weighting

type Hyperprior = Callable[[Array], Array]


def half_normal(scale: ArrayLike) -> Hyperprior:
    """The hyperprior under which the square root of the spread is half-normal.

    It lets two or three units be pooled, when you know roughly how far such units differ.

    Args:
        scale: A scalar. The sd between units is below twice this with probability 0.95.

    Returns:
        A log density in the variance or dispersion, for `fit`'s `hyperprior`.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.Normal([0.1, 0.5, 0.9], se=0.4)
        >>> fit = eb.fit(data, eb.NormalPrior(), hyperprior=eb.half_normal(0.5))
        >>> print(f"{fit.mean[0]:.2f} ± {fit.sd[0]:.2f}")
        0.36 ± 0.3...
    """
    scale = as_float("scale", scale, float_type(scale))
    if scale.ndim:
        raise ValueError(f"`scale` has shape {scale.shape}. Give a scalar, or `vmap` over it.")
    require(_scale_checks, scale)
    return Partial(
        _half_normal_log_density, jnp.where(passes(_scale_checks(scale)), scale, jnp.nan)
    )


def _scale_checks(scale: Array) -> list[Check]:
    return [
        Check("scale", (scale > 0) & (scale < jnp.inf), "it must be positive and finite.", scale)
    ]


def _half_normal_log_density(scale: Array, spread: Array) -> Array:
    log_ratio = jnp.log(spread) - 2 * jnp.log(scale)
    # Beyond the clip the density is 0 in any precision, and its derivatives stay finite.
    squared = jnp.exp(jnp.minimum(log_ratio, 70))
    return -0.5 * (squared + log_ratio + jnp.log(2 * jnp.pi)) - 2 * jnp.log(scale)


def log_reference_ratio(noise: Array, spread: Array, weighting: Weighting, tapered: bool) -> Array:
    """log √Σ(noiseᵢ + spread)⁻², less the log of a default: flat, or else (1 + spread)⁻²."""
    least = jnp.min(jnp.where(weighting.used, noise, jnp.inf))
    least = jnp.where(least < jnp.inf, least, 1)
    unit = lax.stop_gradient(spread + least)
    weights = reciprocal((noise + spread) * (1 / unit))
    total = weighting.total(weights * weights)
    density = 0.5 * jnp.log(total + 1e-30) - jnp.log(unit)
    if not tapered:
        return density
    # Skewed priors need more weight on large spreads: this power makes four units cover. Few
    # events can't rule out a huge spread, so the taper stays, further out the more there are.
    return density + 2.75 * jnp.log1p(spread) - 1.75 * jnp.log1p(spread * least)


def log_density_of(hyperprior: Hyperprior, spread: Array) -> Array:
    """A user's hyperprior at one spread."""
    density = jnp.asarray(hyperprior(spread))
    if density.shape:
        raise ValueError(f"`hyperprior` must return a scalar, not shape {density.shape}.")
    return density.astype(spread.dtype)
