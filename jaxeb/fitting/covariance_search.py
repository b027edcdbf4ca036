"""Climbing to a local maximum over covariance matrices, and differentiating through it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxeb.fitting.covariance_objective import Chart, Objective
from jaxeb.numerics.factors import eigh, transform
from jaxeb.numerics.linalg import inverse_cholesky
from jaxeb.numerics.loops import select

_NEWTON_STEPS = 200
_OTHER_STEPS = 5000
_LONGEST_STEP = 0.6  # a size of 1 is a Γ that swamps the noise


def peak(
    objective: Objective, optimizer: optax.GradientTransformation | None, skip: Array
) -> tuple[Chart, Array, Array]:
    """A chart centred on the peak, its origin with the peak's derivatives, and if it converged."""
    constant = lax.stop_gradient(objective)
    chart, converged = (
        _climb(constant, skip) if optimizer is None else _follow(constant, optimizer, skip)
    )
    if objective.method != "adm":
        vanishing = chart.sizes < jnp.finfo(chart.sizes.dtype).eps ** 0.4
        chart = chart._replace(sizes=jnp.where(vanishing, 0, chart.sizes))
    return chart, _stationary(objective, chart, ~skip), converged | skip


def _newton_step(slope: Array, information: Array, count: Array) -> tuple[Array, Array]:
    """A step uphill, and twice the gain left to be had: `inf` unless the objective is concave."""
    curvatures, axes = eigh(information)
    along = transform(axes.T, slope)
    floor = 32 * jnp.finfo(slope.dtype).eps * count
    stiffness = jnp.maximum(jnp.abs(curvatures), floor)
    lengths = jnp.abs(along) / stiffness
    convex = curvatures < -floor
    gain = jnp.sum(jnp.where(convex, jnp.inf, lengths * jnp.abs(along)))
    # A vanishing direction is always level, so it needs a push where it is a saddle.
    lengths = jnp.maximum(lengths, jnp.where(convex, 0.03, 0))
    # One precise unit makes the chart's scale very fine, and then the way is long and gentle.
    lengths = jnp.minimum(lengths, _LONGEST_STEP * jnp.maximum(jnp.sqrt(0.2 / stiffness), 1))
    return transform(axes, jnp.where(along < 0, -lengths, lengths)), gain


class _Point(NamedTuple):
    chart: Chart
    value: Array
    slope: Array
    step: Array
    gain: Array


def _climb(objective: Objective, skip: Array) -> tuple[Chart, Array]:
    """Newton's method, in a fresh chart at each point. A step that gains too little is halved."""
    eps = jnp.finfo(objective.y.dtype).eps

    def attempt(state: tuple[_Point, Array, int]) -> tuple[_Point, Array, int]:
        old, _, count = state
        fit = objective.regress(old.chart.cov(old.step))
        chart = objective.chart(fit)
        system = objective.derivatives(fit, chart, chart.origin)
        value = objective.value(fit, chart, chart.origin)
        new = _Point(chart, value, system[0], *_newton_step(*system, objective.count))

        # Near the top, rounding hides the gain in value, and at last the fall in `gain` too.
        near = (old.gain < 4 * eps ** (1 / 3)) & (new.gain < 1)
        required = 0.2 * jnp.sum(old.slope * old.step) - 8 * eps * jnp.abs(old.value)
        better = near | (value >= old.value + required)
        done = near & ((old.gain < 0.1 * eps**0.5) | (new.gain >= old.gain))
        return select(better, new, old._replace(step=old.step / 2)), done, count + 1

    start = objective.start()
    far = jnp.full_like(objective.count, jnp.inf)
    state = (_Point(start, -far, start.origin, start.origin, far), skip, 0)
    point, done, _ = lax.while_loop(lambda s: ~s[1] & (s[2] < _NEWTON_STEPS), attempt, state)
    return point.chart, done


def _follow(
    objective: Objective, optimizer: optax.GradientTransformation, skip: Array
) -> tuple[Chart, Array]:
    """The user's optimiser, on the loss per unit in one chart. Newton's step says when to stop."""
    optimizer, start = optax.with_extra_args_support(optimizer), objective.start()
    chart = objective.chart(objective.regress(start.cov(start.origin)))
    tolerance = jnp.finfo(objective.y.dtype).eps ** 0.8 * objective.count

    def loss(x: Array) -> Array:
        return -objective.value(objective.regress(chart.cov(x)), chart, x) / objective.count

    def improve(state: tuple[Array, Any, Array, int]) -> tuple[Array, Any, Array, int]:
        x, optimizer_state, _, count = state
        slope, information = objective.newton_system(chart, x)
        gradient = -slope / objective.count
        update, optimizer_state = optimizer.update(
            gradient, optimizer_state, x, value=loss(x), grad=gradient, value_fn=loss
        )
        step, gain = _newton_step(slope, information, objective.count)
        done = gain < tolerance
        return x + jnp.where(done, step, update), optimizer_state, done, count + 1

    state = (chart.origin, optimizer.init(chart.origin), skip, 0)
    x, _, done, _ = lax.while_loop(lambda s: ~s[2] & (s[3] < _OTHER_STEPS), improve, state)
    return objective.chart(objective.regress(chart.cov(x))), done


@jax.custom_jvp
def _stationary(objective: Objective, chart: Chart, free: Array) -> Array:
    """The chart's origin, moving with the data so that the slope there stays 0."""
    # Under `vmap` a result must be batched if its tangent is, so it may not be a constant.
    return chart.origin * chart.sizes[0]


@_stationary.defjvp
def _stationary_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    objective, chart, free = primals
    x = _stationary(*primals)  # recursion supplies higher derivatives
    system = lambda objective: objective.newton_system(chart, x)
    _, change, information = jax.jvp(system, (objective,), (tangents[0],), has_aux=True)
    root = inverse_cholesky(jnp.where(free, information, jnp.eye(len(x), dtype=x.dtype)))
    return x, jnp.where(free, transform(root.T, transform(root, change)), 0)
