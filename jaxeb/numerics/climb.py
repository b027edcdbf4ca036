"""Maximising a function of a few variables within bounds, and the derivatives of the maximum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.factors import eigh
from jaxeb.numerics.linalg import diagonal, inverse_cholesky, matmul, solve
from jaxeb.numerics.optimise import Optimizer, Survey, minimise, stateless
from jaxeb.runtime.promotion import promoting

_HALVINGS = 40


def _halved(
    x: Array, newton: Array, value: Array, value_fn: Callable[[Array], Array], **_: Any
) -> Array:
    """Newton's step, halved until it is no worse than staying put."""
    ceiling = value + 16 * jnp.finfo(x.dtype).eps * (1 + jnp.abs(value))
    worse = lambda s: ~(value_fn(x + s[0]) <= ceiling) & (s[1] < _HALVINGS)
    step, count = lax.while_loop(worse, lambda s: (s[0] / 2, s[1] + 1), (newton, 0))
    return jnp.where(count < _HALVINGS, step, 0)


def _restricted(curvature: Array, free: Array) -> tuple[Array, Array]:
    """The free variables' curvature, scaled to a unit diagonal, and that scale's reciprocal."""
    size = lax.stop_gradient(jnp.abs(diagonal(curvature)))
    free &= size > 1e-20
    scale = jnp.where(free, 1 / jnp.sqrt(jnp.where(free, size, 1)), 0)
    ridge = jnp.where(free, 8 * jnp.finfo(size.dtype).eps, 1)
    return curvature * scale * scale[:, None] + jnp.diag(ridge), scale


def climb(
    value: Callable[[Array], Array],
    start: Array,
    bounds: tuple[Any, Any] = (-jnp.inf, jnp.inf),
    optimizer: Optimizer | None = None,
    skip: Array | bool = False,
    origin: Array | float = 0.0,
) -> tuple[Array, Array]:
    """A local maximum of `value`, which should be of order 1, and whether it was reached.

    Not differentiable.

    With `skip`, `start` is returned. If `value` adds an `origin` to x, say so,
    because that limits how finely x can be resolved.
    """
    eps = jnp.finfo(start.dtype).eps
    loss = lambda x: -value(x)

    def slope(x: Array) -> tuple[Array, tuple[Array, Array]]:
        level, gradient = jax.value_and_grad(loss)(x)
        return gradient, (level, gradient)

    def newton_step(x: Array) -> tuple[Array, Array, Array]:
        curvature, (level, gradient) = jax.jacfwd(slope, has_aux=True)(x)
        held = ((x <= bounds[0]) & (gradient >= 0)) | ((x >= bounds[1]) & (gradient <= 0))
        held |= jnp.abs(gradient) <= eps * jnp.abs(origin + x) * diagonal(curvature)
        gradient = jnp.where(held, 0, gradient)
        curvature, scale = _restricted(curvature, ~held)
        # Where the function is not concave, the curvatures' sizes still give a way up.
        sizes, axes = eigh(curvature)
        sizes = jnp.maximum(jnp.abs(sizes), eps**0.75)
        return level, gradient, -scale * matmul(axes, matmul(axes.T, scale * gradient) / sizes)

    return descend(loss, newton_step, start, bounds, optimizer, skip)


def descend(
    loss: Callable[[Array], Array],
    newton_step: Callable[[Array], tuple[Array, Array, Array]],
    start: Array,
    bounds: tuple[Any, Any] = (-jnp.inf, jnp.inf),
    optimizer: Optimizer | None = None,
    skip: Array | bool = False,
) -> tuple[Array, Array]:
    """As `climb`, for a loss. `newton_step` gives its value, its gradient, and that step.

    Whichever optimiser moves x, Newton's step says when to stop.
    """
    eps = jnp.finfo(start.dtype).eps

    def survey(place: tuple[Array, Array]) -> Survey[tuple[Array, Array]]:
        x = place[0]
        level, gradient, newton = newton_step(x)
        promised = jnp.abs(jnp.sum(newton * gradient))

        def settle(moved: Array, _: Any, last: Array) -> tuple[tuple[Array, Array], Array]:
            moved = jnp.clip(moved, *bounds)
            still = jnp.all(moved == x)
            converged = (promised < eps**1.4) | ((still | last) & (promised < 16 * eps))
            # Another optimiser that stands still may be waiting for its schedule to begin.
            stalled = (still & (optimizer is None)) | jnp.isnan(promised)
            return (moved, converged), converged | stalled

        bounded = lambda x: loss(jnp.clip(x, *bounds))
        return Survey(x, gradient, (level, bounded), {"newton": newton}, settle)

    return minimise(survey, (start, jnp.asarray(skip)), start, stateless(_halved), optimizer, skip)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit_maximum(
    value: Callable[[Array, Any], Array], x: Array, inputs: Any, free: Array
) -> Array:
    """Give `x` the derivatives, of every order, of the maximum of `value(x, inputs)`.

    Variables that are not `free` are held at a bound, and their derivatives are 0.
    """
    return x


@implicit_maximum.defjvp
@promoting
def _implicit_maximum_jvp(
    value: Callable[[Array, Any], Array], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    x, inputs, free = primals
    x = implicit_maximum(value, x, inputs, free)  # recursion supplies higher derivatives
    hessian = jnp.where(free & free[:, None], jax.hessian(value)(x, inputs), 0)
    curvature, scale = _restricted(-hessian, free)
    _, push = jax.jvp(lambda inputs: jax.grad(value)(x, inputs), (inputs,), (tangents[1],))
    # Not LAPACK's factor: on jaxlib 0.10, two of its batched calls at once can deadlock.
    rounding = jnp.finfo(x.dtype).eps * jnp.sum(free, dtype=x.dtype)
    root = inverse_cholesky(curvature + rounding * jnp.eye(len(x), dtype=x.dtype))
    # On a plateau, rounding may leave the curvature of either sign. x does not move along it.
    root = jnp.where(jnp.isfinite(root), root, 0)
    return x, scale * solve(root, scale * jnp.where(free, push, 0))
