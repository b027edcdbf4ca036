"""Maximising a function of one variable with optax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
lazy import optax

from jaxeb.numerics.optimise import Optimizer, Survey, minimise
from jaxeb.numerics.roots import Bracket, safeguard


def bracketed_newton(stride: float = 2.0) -> optax.GradientTransformationExtraArgs:
    """Newton's method for a scalar, with bisection where its step can't be trusted.

    `update` takes the extra arguments `curvature` and `bounds`. `stride` is the longest step to
    trust at first.
    """

    def init(x: Array) -> Bracket:
        far = jnp.full_like(x, jnp.inf)
        return Bracket(-far, far, jnp.full_like(x, stride))

    def update(
        gradient: Array,
        bracket: Bracket,
        x: Array,
        *,
        curvature: Array,
        bounds: tuple[Array, Array],
        **unused: Any,
    ) -> tuple[Array, Bracket]:
        lower, upper = jnp.maximum(bracket.lower, bounds[0]), jnp.minimum(bracket.upper, bounds[1])
        # A step past a bound stops on it, so that an optimum there is found exactly. A second visit
        # could start a cycle, so then the bracket is bisected.
        rising, target = gradient < 0, x - gradient / jnp.maximum(curvature, 0)
        revisits = jnp.where(
            rising,
            (target >= bounds[1]) & (bracket.upper <= bounds[1]),
            (target <= bounds[0]) & (bracket.lower >= bounds[0]),
        )
        step = jnp.where(revisits, jnp.nan, jnp.clip(target, *bounds) - x)
        step, narrowed = safeguard(x, step, rising, Bracket(lower, upper, bracket.stride))
        seen = jnp.where(rising, x, bracket.lower), jnp.where(rising, bracket.upper, x)
        return step, Bracket(*seen, narrowed.stride)

    return optax.GradientTransformationExtraArgs(init, update)


class Maximum(NamedTuple):
    """Where a climb ended, minus the second derivative there, and whether it is a maximum."""

    x: Array
    curvature: Array
    converged: Array


def maximise(
    value: Callable[[Array], Array],
    slope: Callable[[Array], Array],
    start: Array,
    bounds: tuple[Array, Array],
    optimizer: Optimizer | None,
    skip: Array,
) -> Maximum:
    """Climb from `start` to a maximum within `bounds`. Not differentiable.

    x should vary on a scale of about 1. With `skip`, `start` is returned at no cost.
    """
    eps = jnp.finfo(start.dtype).eps

    def survey(place: Maximum) -> Survey[Maximum]:
        x = place.x
        # A difference is curvature enough, and compiles far sooner than another derivative.
        beside = x + eps ** (1 / 3) * jnp.maximum(jnp.abs(x) / 8, 1)
        gradient, further = -lax.map(slope, jnp.stack([x, beside]))
        curvature = (further - gradient) / (beside - x)

        def settle(moved: Array, *_: Any) -> tuple[Maximum, Array]:
            # A slope lost in rounding counts as level, so a plateau does not pull x off its bound.
            stuck = (x <= bounds[0]) & (gradient > -16 * eps)
            stuck |= ((x >= bounds[1]) & (gradient < 0)) | (jnp.abs(gradient) <= eps * eps)
            moved = jnp.where(stuck, x, jnp.clip(moved, *bounds))
            # Newton's step says how far the maximum is, whichever optimiser is moving towards it.
            newton = -gradient / curvature
            arrived = (curvature > 0) & (jnp.abs(x + newton - moved) + newton**2 < eps**0.7)
            # Newton's method stands still only when its bracket has closed, however noisy the
            # slope. Another optimiser may be waiting for its schedule to begin.
            level = jnp.abs(gradient) < (jnp.inf if optimizer is None else 64 * eps)
            converged = stuck | arrived | ((moved == x) & level)
            return Maximum(moved, curvature, converged), converged | jnp.isnan(gradient)

        loss = lambda x: -value(jnp.maximum(x, bounds[0] - 0.5))
        hints = {"curvature": curvature, "bounds": bounds}
        return Survey(x, gradient, None if optimizer is None else (-value(x), loss), hints, settle)

    first = Maximum(start, jnp.ones_like(start), skip)
    return minimise(survey, first, start, bracketed_newton(), optimizer, skip)
