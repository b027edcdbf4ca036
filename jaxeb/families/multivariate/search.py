"""Climbing to a local maximum over covariance matrices, and differentiating through it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import optax

from jaxeb.families.multivariate.objective import (
    Chart,
    CovarianceObjective,
    Derivatives,
    MeanEstimate,
)
from jaxeb.numerics.climb import descend
from jaxeb.numerics.factors import eigh, transform
from jaxeb.numerics.optimise import Optimizer, Survey, minimise
from jaxeb.runtime.loops import remembered, select
from jaxeb.runtime.promotion import promoting

_MOST_TURNS = 60
_LONGEST_STEP = 0.6  # a size of 1 is a Γ that swamps the noise


def peak(
    objective: CovarianceObjective, optimizer: Optimizer | None, skip: Array
) -> tuple[Chart, Array, Array]:
    """A chart centred on the peak, its origin with the peak's derivatives, and if it converged."""
    constant = lax.stop_gradient(objective)
    chart, converged = remembered(
        _climb(constant, skip) if optimizer is None else _with_optimizer(constant, optimizer, skip)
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


class _Accepted(NamedTuple):
    """The last point that gained enough, the step to try from it, and how the last try went."""

    value: Array
    slope: Array
    step: Array
    gain: Array
    advanced: Array
    done: Array


def _smallest_gain(x: Array) -> float:
    """A step that gains less lands on the peak, and needs no check."""
    return 0.1 * float(jnp.finfo(x.dtype).eps) ** 0.5


def retreating_newton() -> optax.GradientTransformationExtraArgs:
    """Newton's step from a point that gained enough, or else half the step that led to it.

    `update` takes the extra arguments `height`, `newton` and `gain`, all at the point just tried.
    """

    def init(x: Array) -> _Accepted:
        unknown, no = jnp.full((), jnp.inf, x.dtype), jnp.array(False)
        return _Accepted(-unknown, x, x, unknown, no, no)

    def update(
        gradient: Array, old: _Accepted, x: Array, *, height: Array, newton: Array, gain: Array
    ) -> tuple[Array, _Accepted]:
        eps = jnp.finfo(x.dtype).eps
        # Near the top, rounding hides the gain in value, and at last the fall in `gain` too.
        near = (old.gain < 4 * eps ** (1 / 3)) & (gain < 1)
        required = 0.2 * jnp.sum(old.slope * old.step) - 8 * eps * jnp.abs(old.value)
        better = near | (height >= old.value + required)
        done = near & ((gain < _smallest_gain(x)) | (gain >= old.gain))
        advanced = _Accepted(height, -gradient, newton, gain, better, done)
        state = select(better, advanced, old._replace(step=old.step / 2, advanced=better))
        return state.step, state

    return optax.GradientTransformationExtraArgs(init, update)


class _Place(NamedTuple):
    """The chart around the last accepted point, and the step to try in it."""

    chart: Chart
    step: Array
    gain: Array
    done: Array
    tries: int


def _climb(objective: CovarianceObjective, skip: Array) -> tuple[Chart, Array]:
    """Newton's method, in a fresh chart at each point."""
    # With few units there may be several peaks, and bold first steps could pass the nearest.
    ample = objective.count > 10 * objective.y.shape[-1]

    def survey(old: _Place) -> Survey[_Place]:
        fit = objective.regress(old.chart.cov(old.step))
        chart = objective.chart(fit)
        far = ample & (old.tries < 2) & (old.gain > objective.count / 10)
        shape = objective.derivatives(fit, chart, chart.origin, far)
        step, gain = _newton_step(shape, objective.count)
        # Only a true Newton step may end the search.
        hints = {
            "height": objective.value(fit, chart, chart.origin),
            "newton": step,
            "gain": jnp.where(far, gain + 0.1, gain),
        }

        def settle(step: Array, state: _Accepted, _: Array) -> tuple[_Place, Array]:
            kept = select(state.advanced, chart, old.chart)
            return _Place(kept, step, state.gain, state.done, old.tries + 1), state.done

        return Survey(chart.origin, -shape.slope, None, hints, settle)

    start = objective.start()
    first = _Place(start, start.origin, jnp.full_like(objective.count, jnp.inf), skip, 0)
    end = minimise(survey, first, start.origin, retreating_newton(), skip=skip)
    return end.chart.moved(jnp.where(end.gain < _smallest_gain(end.step), end.step, 0)), end.done


def _with_optimizer(
    objective: CovarianceObjective, optimizer: Optimizer, skip: Array
) -> tuple[Chart, Array]:
    """The user's optimiser, on the loss per unit in one chart. Newton's step says when to stop."""
    start, count = objective.start(), objective.count
    chart = objective.chart(objective.regress(start.cov(start.origin)))
    regress = lambda x: objective.regress(chart.cov(x))
    loss = lambda x: -objective.value(regress(x), chart, x) / count

    def newton_step(x: Array) -> tuple[Array, Array, Array]:
        shape = objective.derivatives(regress(x), chart, x)
        return loss(x), -shape.slope / count, jnp.tril(_newton_step(shape, count)[0])

    x, done = descend(
        lambda x: loss(jnp.tril(x)), newton_step, chart.origin, optimizer=optimizer, skip=skip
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
