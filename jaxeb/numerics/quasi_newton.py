"""Maximising a costly log likelihood of a few variables, with one gradient for each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
lazy import optax

from jaxeb.numerics.linalg import diagonal, inverse_cholesky, matmul, solve
from jaxeb.numerics.optimise import Optimizer, Survey, minimise
from jaxeb.runtime.loops import select

_LONGEST = 2.0  # step in any variable
_SHORT = 0.3  # after a longer step, what the secants showed is out of date


class Sighting(NamedTuple):
    """A loss, its gradient, a rough but positive curvature, and a rise in the loss to overlook."""

    loss: Array
    gradient: Array
    curvature: Array
    slack: Array


class _Best(NamedTuple):
    x: Array
    seen: Sighting
    radius: Array


def _newton(x: Array, seen: Sighting, bounds: tuple[Any, Any]) -> Array:
    """The step to the quadratic's minimum, for the variables that no bound holds."""
    gradient = seen.gradient
    free = ~((x <= bounds[0]) & (gradient > 0) | (x >= bounds[1]) & (gradient < 0))
    ridge = jnp.where(free, 16 * jnp.finfo(x.dtype).eps * diagonal(seen.curvature), 1)
    matrix = jnp.where(free & free[:, None], seen.curvature, 0) + jnp.diag(ridge)
    return -solve(inverse_cholesky(matrix), jnp.where(free, gradient, 0))


def _secant(curvature: Array, step: Array, change: Array) -> Array:
    """The BFGS update, with Powell's damping, which keeps it positive."""
    expected = matmul(curvature, step)
    old, new = jnp.sum(step * expected), jnp.sum(step * change)
    share = jnp.where(new < 0.2 * old, 0.8 * old / (old - new), 1)
    change = share * change + (1 - share) * expected
    outer = lambda v: v * v[:, None] / jnp.sum(step * v)
    updated = curvature - outer(expected) + outer(change)
    return jnp.where(jnp.isfinite(updated).all(), updated, curvature)


def bounded_bfgs(bounds: tuple[Any, Any]) -> optax.GradientTransformationExtraArgs:
    """BFGS in a trust region. `update` takes the extra argument `seen`, a `Sighting`."""

    def init(x: Array) -> _Best:
        far = jnp.full((), jnp.inf, x.dtype)
        blank = Sighting(far, x, jnp.eye(len(x), dtype=x.dtype), far)
        return _Best(x + far, blank, jnp.full_like(far, _LONGEST))

    def update(_: Array, best: _Best, x: Array, *, seen: Sighting, **unused: Any) -> Any:
        length = jnp.max(jnp.abs(x - best.x))
        learned = _secant(best.seen.curvature, x - best.x, seen.gradient - best.seen.gradient)
        seen = seen._replace(curvature=jnp.where(length < _SHORT, learned, seen.curvature))
        better = (seen.loss <= best.seen.loss + seen.slack) & jnp.isfinite(seen.gradient).all()
        turned = jnp.sum(seen.gradient * (x - best.x)) > 0
        # A long step that overshot is not repeated, or two might swing to and fro.
        radius = jnp.where(turned & (length >= _SHORT), length / 2, 2 * best.radius)
        accepted = _Best(x, seen, jnp.minimum(radius, _LONGEST))
        best = select(better | (length == jnp.inf), accepted, best._replace(radius=length / 3))
        step = _newton(best.x, best.seen, bounds)
        step *= 1 / jnp.maximum(jnp.max(jnp.abs(step)) / best.radius, 1)
        return jnp.clip(best.x + step, *bounds) - x, best

    return optax.GradientTransformationExtraArgs(init, update)


def quasi_newton[Carried](
    sight: Callable[[Array, Carried], tuple[Sighting, Carried]],
    start: tuple[Array, Carried],
    bounds: tuple[Any, Any],
    tolerance: Array,
    optimizer: Optimizer | None,
    skip: Array,
) -> tuple[Array, Carried, Array]:
    """The minimum, what was carried there, and whether it was reached. Not differentiable.

    Args:
        sight: Looks at x, given what the last look carried, such as an inner search's result.
        tolerance: The fall in the loss that is not worth another step.
    """

    def survey(place: tuple[Array, Carried, Array]) -> Survey[tuple[Array, Carried, Array]]:
        x = place[0]
        seen, carried = sight(x, place[1])
        carried = select(jnp.isfinite(seen.loss), carried, place[1])
        promised = -jnp.sum(seen.gradient * _newton(x, seen, bounds))

        def settle(moved: Array, memory: Any, last: Array) -> tuple[Any, Array]:
            moved, converged = jnp.clip(moved, *bounds), promised < tolerance
            if optimizer is not None:
                return (jnp.where(converged, x, moved), carried, converged), converged
            # Rounding has taken over, and is far below the statistical error.
            stalled = last | ~(jnp.max(jnp.abs(moved - x)) > 16 * jnp.finfo(x.dtype).eps)
            near = promised < jnp.maximum(1e-3, 100 * tolerance)
            return (moved, carried, converged | stalled & near), converged | stalled

        loss = lambda x: sight(jnp.clip(x, *bounds), carried)[0].loss
        return Survey(x, seen.gradient, (seen.loss, loss), {"seen": seen}, settle)

    return minimise(survey, (*start, skip), start[0], bounded_bfgs(bounds), optimizer, skip)
