"""Maximising a function of one variable with optax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxeb.numerics.roots import Bracket, safeguard

_MAX_STEPS = 5000  # room for first-order optimisers; Newton's bracket closes within 100


def bracketed_newton() -> optax.GradientTransformationExtraArgs:
    """Newton's method for a scalar, with bisection where its step can't be trusted.

    `update` takes the extra arguments `curvature` and `bounds`.
    """

    def init(x: Array) -> Bracket:
        far = jnp.full_like(x, jnp.inf)
        return Bracket(-far, far, jnp.full_like(x, 2))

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
    optimizer: optax.GradientTransformation | None,
    skip: Array,
) -> Maximum:
    """Climb from `start` to a maximum within `bounds`. Not differentiable.

    x should vary on a scale of about 1. With `skip`, `start` is returned at no cost.
    """
    own = optimizer is None
    optimizer = optax.with_extra_args_support(optimizer or bracketed_newton())
    eps = jnp.finfo(start.dtype).eps
    tolerance = eps**0.7

    def climb(state: tuple[Maximum, Array, Any, int]) -> tuple[Maximum, Array, Any, int]:
        (x, _, _), _, optimizer_state, count = state
        # A difference is curvature enough, and compiles far sooner than another derivative.
        beside = x + eps ** (1 / 3) * jnp.maximum(jnp.abs(x) / 8, 1)
        gradient, further = -lax.map(slope, jnp.stack([x, beside]))
        curvature = (further - gradient) / (beside - x)
        update, optimizer_state = optimizer.update(
            gradient,
            optimizer_state,
            x,
            value=-value(x),
            grad=gradient,
            value_fn=lambda x: -value(jnp.maximum(x, bounds[0] - 0.5)),
            **({"curvature": curvature, "bounds": bounds} if own else {}),
        )
        # A slope lost in rounding counts as level, so a plateau does not pull x off its bound.
        stuck = ((x <= bounds[0]) & (gradient > -16 * eps)) | ((x >= bounds[1]) & (gradient < 0))
        stuck |= jnp.abs(gradient) <= eps * eps
        moved = jnp.where(stuck, x, jnp.clip(optax.apply_updates(x, update), *bounds))
        # Newton's step says how far the maximum is, whichever optimiser is moving towards it.
        newton = -gradient / curvature
        arrived = (curvature > 0) & (jnp.abs(x + newton - moved) + newton**2 < tolerance)
        # Newton's method stands still only when its bracket has closed, however noisy the slope.
        # Another optimiser may be waiting for its schedule to begin.
        level = jnp.abs(gradient) < (jnp.inf if own else 64 * eps)
        converged = stuck | arrived | ((moved == x) & level)
        done = converged | jnp.isnan(gradient)
        return Maximum(moved, curvature, converged), done, optimizer_state, count + 1

    state = (Maximum(start, jnp.ones_like(start), skip), skip, optimizer.init(start), 0)
    return lax.while_loop(lambda s: ~s[1] & (s[3] < _MAX_STEPS), climb, state)[0]
