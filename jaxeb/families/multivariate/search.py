"""Climbing to a local maximum over covariance matrices, and differentiating through it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxeb.families.multivariate.objective import (
    Chart,
    CovarianceObjective,
    Derivatives,
    MeanEstimate,
)
from jaxeb.numerics.climb import follow
from jaxeb.numerics.factors import eigh, transform
from jaxeb.runtime.loops import remembered, select
from jaxeb.runtime.promotion import promoting

_NEWTON_STEPS = 200
_MOST_TURNS = 60
_LONGEST_STEP = 0.6  # a size of 1 is a Γ that swamps the noise


def peak(
    objective: CovarianceObjective, optimizer: optax.GradientTransformation | None, skip: Array
) -> tuple[Chart, Array, Array]:
    """A chart centred on the peak, its origin with the peak's derivatives, and if it converged."""
    constant = lax.stop_gradient(objective)
    chart, converged = remembered(
        _climb(constant, skip) if optimizer is None else _follow(constant, optimizer, skip)
    )
    if objective.method != "adm":
        vanishing = chart.sizes < jnp.finfo(chart.sizes.dtype).eps ** 0.4
        chart = chart._replace(sizes=jnp.where(vanishing, 0, chart.sizes))
    return chart, _stationary(objective, chart, ~skip), converged | skip


class _Solve(NamedTuple):
    step: Array
    gain: Array
    residual: Array
    direction: Array
    size: Array
    turns: int


def _newton_step(shape: Derivatives, count: Array) -> tuple[Array, Array]:
    """A step uphill, and twice the gain left to be had: `inf` unless the objective is concave.

    Conjugate gradients spare the Hessian, which has d⁴/4 entries. They work harder near the top.
    """
    slope, floor = shape.slope, 32 * jnp.finfo(count.dtype).eps * count
    stiffness = jnp.maximum(shape.stiffness, floor)
    first = jnp.sum(slope**2 / stiffness)
    enough = first * jnp.clip(first / count, 1e-6, 1e-2)

    def turn(old: _Solve) -> _Solve:
        axis = old.direction / jnp.sqrt(jnp.sum(old.direction**2))
        change, along = shape.information(axis), jnp.sum(old.residual * axis)
        curvature = jnp.sum(axis * change)
        firm = jnp.maximum(jnp.abs(curvature), floor)
        # One precise unit makes the chart's scale very fine, and then the way is long and gentle.
        longest = _LONGEST_STEP * jnp.maximum(jnp.sqrt(0.2 / firm), 1) / jnp.max(jnp.abs(axis))
        step = old.step + jnp.clip(along / firm, -longest, longest) * axis
        gain = old.gain + jnp.where(curvature < -floor, jnp.inf, along**2 / firm)
        residual = old.residual - along / firm * change
        size = jnp.sum(residual**2 / stiffness)
        direction = residual / stiffness + size / old.size * old.direction
        return _Solve(step, gain, residual, direction, size, old.turns + 1)

    unfinished = lambda s: (s.gain < jnp.inf) & (s.size > enough) & (s.turns < _MOST_TURNS)
    start = _Solve(jnp.zeros_like(slope), jnp.zeros_like(first), slope, slope / stiffness, first, 0)
    step, gain, *_ = lax.while_loop(unfinished, turn, start)

    # A vanishing direction is always level, so it needs a push where it is a saddle.
    rises, axes = eigh(shape.opening)
    saddle = 2 * rises[-1] > floor
    push = jnp.where(saddle, jnp.where(axes[-1, -1] < 0, -0.03, 0.03), 0) * axes[:, -1]
    return step.at[:, -1].add(push), jnp.where(saddle, jnp.inf, gain)


class _Point(NamedTuple):
    chart: Chart
    value: Array
    slope: Array
    step: Array
    gain: Array


def _climb(objective: CovarianceObjective, skip: Array) -> tuple[Chart, Array]:
    """Newton's method, in a fresh chart at each point. A step that gains too little is halved."""
    eps = jnp.finfo(objective.y.dtype).eps
    small = 0.1 * eps**0.5  # a step that gains less lands on the peak, and needs no check
    # With few units there may be several peaks, and bold first steps could pass the nearest.
    ample = objective.count > 10 * objective.y.shape[-1]

    def attempt(state: tuple[_Point, Array, int]) -> tuple[_Point, Array, int]:
        old, _, count = state
        fit = objective.regress(old.chart.cov(old.step))
        chart = objective.chart(fit)
        far = ample & (count < 2) & (old.gain > objective.count / 10)
        shape = objective.derivatives(fit, chart, chart.origin, far)
        value = objective.value(fit, chart, chart.origin)
        step, gain = _newton_step(shape, objective.count)
        # Only a true Newton step may end the search.
        new = _Point(chart, value, shape.slope, step, jnp.where(far, gain + 0.1, gain))

        # Near the top, rounding hides the gain in value, and at last the fall in `gain` too.
        near = (old.gain < 4 * eps ** (1 / 3)) & (new.gain < 1)
        required = 0.2 * jnp.sum(old.slope * old.step) - 8 * eps * jnp.abs(old.value)
        better = near | (value >= old.value + required)
        done = near & ((new.gain < small) | (new.gain >= old.gain))
        return select(better, new, old._replace(step=old.step / 2)), done, count + 1

    start = objective.start()
    unknown = jnp.full_like(objective.count, jnp.inf)
    state = (_Point(start, -unknown, start.origin, start.origin, unknown), skip, 0)
    point, done, _ = lax.while_loop(lambda s: ~s[1] & (s[2] < _NEWTON_STEPS), attempt, state)
    return point.chart.moved(jnp.where(point.gain < small, point.step, 0)), done


def _follow(
    objective: CovarianceObjective, optimizer: optax.GradientTransformation, skip: Array
) -> tuple[Chart, Array]:
    """The user's optimiser, on the loss per unit in one chart. Newton's step says when to stop."""
    start, count = objective.start(), objective.count
    chart = objective.chart(objective.regress(start.cov(start.origin)))
    regress = lambda x: objective.regress(chart.cov(x))
    loss = lambda x: -objective.value(regress(x), chart, x) / count

    def survey(x: Array) -> tuple[Array, Array, Array]:
        shape = objective.derivatives(regress(x), chart, x)
        return loss(x), -shape.slope / count, jnp.tril(_newton_step(shape, count)[0])

    x, done = follow(
        lambda x: loss(jnp.tril(x)), survey, chart.origin, optimizer=optimizer, skip=skip
    )
    return objective.chart(regress(jnp.tril(x))), done


@jax.custom_jvp
def _stationary(objective: CovarianceObjective, chart: Chart, free: Array) -> Array:
    """The chart's origin, moving with the data so that the slope there stays 0."""
    # Under `vmap` a result must be batched if its tangent is, so it may not be a constant.
    return chart.origin * chart.sizes[0]


@_stationary.defjvp
@promoting
def _stationary_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    objective, chart, free = primals
    x = _stationary(*primals)  # recursion supplies higher derivatives

    def slope(objective: CovarianceObjective) -> tuple[Array, MeanEstimate]:
        fit = objective.regress(chart.cov(x))
        return objective.derivatives(fit, chart, x).slope, fit

    _, change, fit = jax.jvp(slope, (objective,), (tangents[0],), has_aux=True)
    errors = objective.errors(fit, chart, x, free).reshape(-1, x.size)
    move = transform(errors.T, transform(errors, change.ravel())).reshape(x.shape)
    return x, jnp.where(free, move, 0)
