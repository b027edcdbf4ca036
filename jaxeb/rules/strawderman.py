"""The hierarchical Bayes rules from θ ~ N(0, γ²I) and h(γ) ∝ γ/(1 + γ²)^(2 − a).

Given s = ‖x‖², the shrinkage 1/(1 + γ²) is a gamma variable of shape p/2 − a + 1 and rate s/2, cut
off at 1. Everything here is a form of its mean.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.numerics.kummer import inverse_kummer
from jaxeb.numerics.special import reciprocal, shares
from jaxeb.observations.base import require_kind
from jaxeb.observations.normal import Normal
from jaxeb.rules.shrinking import Deviations, apply_rule
from jaxeb.runtime.batching import over_datasets


def baranchik_r(s: ArrayLike, p: ArrayLike, a: ArrayLike = 2.0) -> Array:
    """The function r with which `baranchik` is the Bayes rule of `strawderman`. Elementwise.

    r(s) = (p + 2 − 2a − 2 exp(−s/2) / ∫₀¹ v^(p/2 − a) exp(−vs/2) dv) / (2p − 4), computed by
    quadrature in a form that does not cancel. It is differentiable to any order.

    Args:
        s: The sum of squares, from 0 to `inf`.
        p: The dimension, above 2.
        a: The hyperprior's exponent, below 1 + p/2. The default gives the harmonic prior.

    Example:
        >>> import jaxeb as eb
        >>> eb.baranchik_r([0.0, 4.0, 1e9], p=5)
        Array([0. , 0.30505..., 0.5 ], dtype=float32)
    """
    arrays = _elementwise(s=s, p=p, a=a)
    require(_r_checks, *arrays)
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    # Scalars are shared by all the elements, and not copied for each.
    own = tuple(jnp.broadcast_to(x, shape) if x.ndim else None for x in arrays)
    return over_datasets(_r, shape, own, shared=(tuple(None if x.ndim else x for x in arrays),))


def _elementwise(**values: ArrayLike) -> list[Array]:
    dtype = float_type(*values.values())
    arrays = {name: as_float(name, value, dtype) for name, value in values.items()}
    try:
        np.broadcast_shapes(*(x.shape for x in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"`{name}` {x.shape}" for name, x in arrays.items())
        raise ValueError(f"The shapes must broadcast together, but they are {shapes}.") from None
    return list(arrays.values())


def _exists(p: Array, a: Array) -> Check:
    ok = (a < 1 + p / 2) & (a > -jnp.inf)
    message = "it must be finite and below 1 + p/2, for p units, or the estimator does not exist."
    return Check("a", ok, message, jnp.broadcast_to(a, ok.shape))


def _r_checks(s: Array, p: Array, a: Array) -> list[Check]:
    return [
        Check("s", s >= 0, "it is a sum of squares, and must be 0 or more.", s),
        Check("p", (p > 2) & (p < jnp.inf), "it must be finite and above 2.", p),
        _exists(p, a),
    ]


def _r(own: tuple[Array, ...], shared: tuple[Array, ...]) -> Array:
    s, p, a = (x if y is None else y for x, y in zip(own, shared, strict=True))
    valid = passes(_r_checks(s, p, a))
    s, p, a = jnp.where(valid, s, 1), jnp.where(valid, p, 3), jnp.where(valid, a, 2)
    shape = 1 + p / 2 - a
    r = shape / (p - 2) * shares(s / 2, inverse_kummer(shape, s / 2))[0]
    return jnp.where(valid, r, jnp.nan)


def strawderman(data: Normal, *, a: ArrayLike = 2.0, target: ArrayLike | None = 0.0) -> Array:
    """The posterior mean under θᵢ ~ N(target, γ² seᵢ²) and h(γ) ∝ γ/(1 + γ²)^(2 − a).

    These are Strawderman's (1971) rules: smooth relatives of Stein's, which unlike it can be
    admissible. `strawderman_properties` says for which `a`. With equal `se`, the default is
    `fit(data, NormalPrior(mean=target)).mean`.

    Args:
        data: A `Normal` observation, of shape `(..., k)`.
        a: One value, or one per dataset, below 1 + k/2. Smaller values shrink more. Where two
            units or fewer are too few for it, the estimates are raw.
        target: As for `james_stein`. `None` costs one of the k units.

    Example:
        >>> import jaxeb as eb
        >>> eb.strawderman(eb.Normal([2.0, 0.0, 0.0, 0.0, 0.0], se=1.0))
        Array([1.0848..., 0. , 0. , 0. , 0. ], dtype=float32)
    """
    a = _exponent(data, a)
    require(_lindley_checks if target is None else _exponent_checks, data, a)
    return apply_rule(_strawderman, data, target, a)


def _exponent(data: Normal, a: ArrayLike) -> Array:
    require_kind(data, Normal)
    remedy = "Give one value, or one per dataset."
    return broadcast("a", as_float("a", a, data.dtype), data.shape[:-1], remedy, beside=data.y)


def _exponent_checks(data: Normal, a: Array, lost: int = 0) -> list[Check]:
    # An `a` that three units would allow is not at fault when there are fewer.
    return [_exists(jnp.maximum(jnp.sum(data.observed, axis=-1, dtype=a.dtype) - lost, 3), a)]


def _lindley_checks(data: Normal, a: Array) -> list[Check]:
    return _exponent_checks(data, a, lost=1)


def _posterior(units: Deviations, a: Array) -> tuple[Array, Array, Array, Array]:
    """Whether the shrinkage has a posterior; its shape, its rate, and its `inverse_kummer`."""
    shape, rate = 1 + units.df / 2 - a, units.sum_of_squares() / 2
    proper = units.valid & (units.df > 0) & (shape > 0)
    shape = jnp.where(proper, shape, 1)
    return proper, shape, rate, inverse_kummer(shape, rate)


def _strawderman(data: Normal, target: Array | None, a: Array) -> Array:
    units = Deviations.of(data, target, 2, *_exponent_checks(data, a, lost=target is None))
    proper, shape, rate, inverse = _posterior(units, a)
    return units.shrunk(jnp.where(proper, shape * reciprocal(rate + inverse), 0))


def implied_variance(data: Normal, *, a: ArrayLike = 2.0) -> Array:
    """Per dataset, the prior variance that, taken as known, reproduces `strawderman`.

    It is γ̂² se², where 1/(1 + γ̂²) is the posterior mean of 1/(1 + γ²). That is not the posterior
    mean of the variance. It is `inf` where there are too few units to shrink.

    Args:
        data: A `Normal` observation whose `se` are equal within each dataset.
        a: As for `strawderman`.

    Example:
        >>> import jaxeb as eb
        >>> print(f"{eb.implied_variance(eb.Normal([2.0, 0.0, 0.0, 0.0, 0.0], se=1.0)):.3f}")
        1.185
    """
    a = _exponent(data, a)
    require(_variance_checks, data, a)
    return over_datasets(_implied_variance, data.shape[:-1], data, a)


def _variance_checks(data: Normal, a: Array) -> list[Check]:
    finest = jnp.min(jnp.where(data.observed, data.se, jnp.inf), axis=-1, keepdims=True)
    message = (
        "it must be the same for all units, or no one variance gives the rule. For the variance "
        "as a multiple of each se², pass `eb.Normal(y / se, se=1.0)`."
    )
    equal = Check("se", ~data.observed | (data.se <= 1.0001 * finest), message, data.se)
    return [equal, *_exponent_checks(data, a)]


def _implied_variance(data: Normal, a: Array) -> Array:
    units = Deviations.of(data, jnp.zeros_like(a), 2, *_variance_checks(data, a))
    proper, shape, rate, inverse = _posterior(units, a)
    se = units.total(units.se) / jnp.maximum(units.df, 1)
    variance = jnp.maximum(rate - shape + inverse, 0) / shape * se * se
    return jnp.where(units.valid, jnp.where(proper, variance, jnp.inf), jnp.nan)


class Properties(NamedTuple):
    """What is proved of one of Strawderman's rules. False means not proved by these conditions.

    Attributes:
        exists: a < 1 + p/2.
        minimax: It exists, p ≥ 3 and a ≥ 3 − p/2.
        admissible: It is minimax and a ≤ 2, or it is proper.
        proper: The prior has finite mass: a < 1.
    """

    exists: Array
    minimax: Array
    admissible: Array
    proper: Array


def strawderman_properties(p: ArrayLike, a: ArrayLike) -> Properties:
    """Whether `strawderman` on p units exists, and is minimax, admissible and proper. Elementwise.

    Under a transformation, bad values give False for all four.

    Example:
        >>> import jaxeb as eb
        >>> eb.strawderman_properties(p=[4, 5], a=0.5).minimax
        Array([False,  True], dtype=bool)
    """
    arrays = _elementwise(p=p, a=a)
    require(_property_checks, *arrays)
    return _properties(*arrays)


def _property_checks(p: Array, a: Array) -> list[Check]:
    return [
        Check("p", (p >= 1) & (p < jnp.inf), "it counts the units, and must be 1 or more.", p),
        Check("a", jnp.isfinite(a), "it must be finite.", a),
    ]


@jax.jit
def _properties(p: Array, a: Array) -> Properties:
    good_p, good_a = _property_checks(p, a)
    exists = good_p.ok & good_a.ok & _exists(p, a).ok
    minimax, proper = exists & (p >= 3) & (a >= 3 - p / 2), exists & (a < 1)
    return Properties(exists, minimax, (minimax & (a <= 2)) | proper, proper)
