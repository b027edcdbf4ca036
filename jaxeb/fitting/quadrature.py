"""Nodes and weights for integrating over the posterior of the spread.

The rule is the trapezoid rule, whose error falls exponentially for smooth integrands, in a
coordinate that is even across the posterior's bulk and stretches quickly through its tails.
Nodes are added outwards from the centre, heavier side first, until both tails are spent.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.fitting.objectives import SpreadPosterior
from jaxeb.numerics.loops import batch_max, select, tabulated, write_row
from jaxeb.numerics.peaks import Peaks
from jaxeb.priors.conjugate import Node

# Depths below the peak, in log density. The bulk gets evenly spaced nodes. The tails are followed
# much further, because a tiny tail probability of θ can come from an unlikely spread.
_BULK_DEPTH = 9.0
_TAIL_DEPTH = 50.0

# Steps in float32, tuned against dense grids. float64 takes shorter ones.
_STEP_IN_SDS = 1.15
_STEP_RANGE = (0.55, 0.9)  # for a broad posterior: with many units, and with few


class _Grid(NamedTuple):
    """Maps a position to u = log(1 + spread/floor). Positions one apart are `step` apart in u."""

    log_floor: Array
    centre: Array
    step: Array
    even_positions: Array

    def place(self, position: Array) -> tuple[Array, Array, Array]:
        """The log spread, the log of its derivative in the position, and u/step."""
        stretched = position / self.even_positions
        bend = 1.1 * self.step
        v = (self.centre + self.step * self.even_positions * jnp.sinh(stretched)) / bend
        # The softplus turns even steps in u into geometric ones as the spread nears 0.
        softplus = jax.nn.softplus(jnp.maximum(v, -30))
        u = bend * softplus
        log_fraction = jnp.log(-jnp.expm1(-u))
        log_slope = jnp.log(-jnp.expm1(-softplus) * jnp.cosh(stretched)) - log_fraction
        return self.log_floor + u + log_fraction + jnp.minimum(v + 30, 0), log_slope, u / self.step


def capacity(posterior: SpreadPosterior, units: int) -> int:
    """The most nodes that a dataset may use. Most need half as many, or fewer."""
    nodes = max(48, min(units, 192))  # a larger table costs little beside many units
    nodes *= posterior.likelihood.floor.dtype.itemsize // 4
    return nodes if posterior.hyperprior is None else 2 * nodes


def rival_depth(posterior: SpreadPosterior) -> Array:
    """How far below the highest peak another may be and still matter."""
    likelihood = posterior.likelihood
    return 1.5 * _BULK_DEPTH + jnp.log(likelihood.widest) - jnp.log(likelihood.floor)


def _influence(posterior: SpreadPosterior, x: Array, peak: Array) -> Array:
    """The log of how much wider a noisy unit's posterior is at x than at the peak."""
    return jnp.maximum(jnp.minimum(x, jnp.log(posterior.likelihood.widest)) - peak, 0)


def _lay_out(posterior: SpreadPosterior, peaks: Peaks, capacity: int) -> tuple[_Grid, Array, Array]:
    """The grid, and the log spreads between which the march may not stop."""
    best, rival = peaks.best, peaks.rival
    log_floor = jnp.log(posterior.likelihood.floor)
    fineness = 1.0 if log_floor.dtype == jnp.float32 else 0.65
    if posterior.hyperprior is not None:
        log_floor, fineness = jnp.minimum(log_floor, best.x), 0.7 * fineness
    to_u = lambda x: jax.nn.softplus(x - log_floor)

    top = posterior.value(best.x)
    gap = _influence(posterior, rival.x, best.x) - peaks.margin
    rival = select(gap > -1.5 * _BULK_DEPTH, rival, best)
    bulk = peaks.values + _influence(posterior, peaks.knots, best.x) > top - _BULK_DEPTH
    low = jnp.minimum(jnp.min(jnp.where(bulk, peaks.knots, best.x)), jnp.minimum(best.x, rival.x))
    high = jnp.maximum(jnp.max(jnp.where(bulk, peaks.knots, best.x)), jnp.maximum(best.x, rival.x))
    half = (to_u(high) - to_u(low)) / 2

    # The step must resolve the sharper peak, and the steepest flank that the df allow.
    sharpness = lambda peak: (
        jnp.maximum(peak.curvature, 0.1) / jax.nn.sigmoid(peak.x - log_floor) ** 2
    )
    flank = _STEP_IN_SDS / jnp.sqrt(jnp.maximum(posterior.likelihood.residual_df, 1) / 2)
    sharpest = jnp.maximum(sharpness(best), sharpness(rival))
    step = fineness / jnp.sqrt(sharpest / _STEP_IN_SDS**2 + jnp.clip(flank, *_STEP_RANGE) ** -2)
    step = jnp.maximum(step, half / (0.35 * capacity))
    even_positions = jnp.maximum(6 / fineness, 1.2 * half / step)
    return _Grid(log_floor, to_u(low) + half, step, even_positions), low, high


def _evaluate(posterior: SpreadPosterior, peak: tuple[Array, Node], x: Array) -> tuple[Node, Array]:
    """The node at x, and the log density there relative to the peak's."""
    inside = jnp.clip(x, *lax.stop_gradient(posterior.ranges()[1]))
    node = posterior.likelihood.node(posterior.spread(inside))
    # A user's hyperprior may be −inf, with no derivative, where it vanishes.
    alive = lax.stop_gradient(posterior).log_prior(inside) > -jnp.inf
    log_prior = posterior.log_prior(jnp.where(alive, inside, peak[0])) - posterior.log_prior(
        peak[0]
    )
    density = posterior.likelihood.log_ratio(node, peak[1]) + log_prior
    beyond = posterior.tail_slope() * jnp.maximum(
        x - inside, 0
    ) + posterior.head_slope() * jnp.minimum(x - inside, 0)
    return node, jnp.where(alive, density + beyond, -jnp.inf)


def _row(inputs: tuple[SpreadPosterior, Any, Array, Array], j: Array) -> tuple[Node, Array]:
    posterior, peak, log_spreads, log_slopes = inputs
    node, density = _evaluate(posterior, peak, log_spreads[j])
    return node, density + log_slopes[j]


class _Front(NamedTuple):
    """The outermost node so far on one side. An urgency of −inf means that the side is spent."""

    position: Array
    log_weight: Array
    urgency: Array


def _priority(front: _Front) -> Array:
    return jnp.where(
        front.urgency > -_TAIL_DEPTH, jnp.maximum(front.log_weight, front.urgency), -jnp.inf
    )


def integrate(
    posterior: SpreadPosterior, peaks: Peaks, capacity: int, skip: Array
) -> tuple[Node, Array, Array]:
    """The nodes, their weights, and whether the rule covered the posterior.

    The nodes' places are constants; their coefficients and weights are differentiable.
    """
    peak = peaks.best.x, posterior.likelihood.node(posterior.spread(peaks.best.x))
    constant, constant_peak = lax.stop_gradient((posterior, peak))
    grid, low, high = _lay_out(constant, peaks, capacity)

    def unspent(fronts: tuple[_Front, _Front]) -> Array:
        return jnp.maximum(fronts[0].urgency, fronts[1].urgency) > -_TAIL_DEPTH

    def add_node(state: tuple[Array, Array, tuple[_Front, _Front], Any]) -> Any:
        j, count, (lower, upper), table = state
        active, upwards = unspent((lower, upper)), _priority(upper) >= _priority(lower)
        position = jnp.where(upwards, upper.position + 1, lower.position - 1)
        x, log_slope, nearness = grid.place(position)
        node, density = _evaluate(constant, constant_peak, x)
        log_weight = density + log_slope + jnp.log(grid.step)
        # Next to a spread of 0 the posteriors have stopped changing, so only mass matters.
        urgency = log_weight * jnp.where(nearness < 1e-3, _TAIL_DEPTH / _mass_depth(x), 1)
        urgency = jnp.where(
            jnp.where(upwards, x < high, x > low), jnp.maximum(urgency, -_BULK_DEPTH), urgency
        )
        front = _Front(position, log_weight, urgency)
        fronts = select(active & ~upwards, front, lower), select(active & upwards, front, upper)
        row = select(active, (node, log_weight), (constant_peak[1], -jnp.inf))
        table = write_row(table, j, (row, (x, log_weight - density)))
        return j + 1, count + active, fronts, table

    zero = jnp.zeros_like(low)
    eager = jnp.where(skip, -jnp.inf, zero)
    fronts = _Front(zero, zero, eager), _Front(zero - 1, zero, eager + 1)
    blank = ((constant_peak[1], zero - jnp.inf), (peaks.best.x, zero))
    table = jax.tree.map(lambda x: jnp.broadcast_to(x, (capacity, *x.shape)), blank)
    start = (jnp.int32(0), jnp.int32(0), fronts, table)
    more = lambda state: batch_max(unspent(state[2])) & (state[0] < capacity)
    _, count, fronts, (rows, places) = lax.while_loop(more, add_node, start)

    nodes, log_weights = tabulated(_row, rows, (posterior, peak, *places), count)
    log_weights = jnp.where(skip & (jnp.arange(capacity) == 0), 0, log_weights)
    left_out = jnp.maximum(fronts[0].log_weight, fronts[1].log_weight) - jnp.max(rows[1])
    return nodes, jax.nn.softmax(log_weights), skip | (left_out < -_BULK_DEPTH)


def _mass_depth(x: Array) -> float:
    return -0.9 * math.log(jnp.finfo(x.dtype).eps)
