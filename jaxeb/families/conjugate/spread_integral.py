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

from jaxeb.families.conjugate.likelihood import Node
from jaxeb.families.conjugate.objectives import SpreadPosterior
from jaxeb.numerics.peaks import Peaks
from jaxeb.runtime.loops import batch_max, remembered, select, tabulated, write_row

# Where the log density is within this of its peak, nodes are evenly spaced. The tails are followed
# much further, because a tiny tail probability of θ can come from an unlikely spread.
_BULK_DEPTH = 9.0

# Steps in float32, tuned against dense grids. float64 takes shorter ones.
_STEP_IN_SDS = 1.15
_BROAD_STEP = 0.55  # for a broad posterior with many units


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
        log_slope = jnp.log(-jnp.expm1(-softplus) * jnp.cosh(stretched) * self.step) - log_fraction
        return self.log_floor + u + log_fraction + jnp.minimum(v + 30, 0), log_slope, u / self.step


def capacity(posterior: SpreadPosterior, length: int) -> int:
    """The most nodes that a dataset may use. Most need half as many, or fewer."""
    # A larger table costs little beside many units.
    nodes = max(posterior.likelihood.nodes_needed, min(length, 192))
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

    top, lower = peaks.heights
    gap = _influence(posterior, rival.x, best.x) - (top - lower)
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
    flank = jnp.clip(flank, _BROAD_STEP, posterior.likelihood.longest_step)
    sharpest = jnp.maximum(sharpness(best), sharpness(rival))
    if posterior.hyperprior is None:
        sharpest = jnp.minimum(sharpest, posterior.likelihood.greatest_curvature)
    step = fineness / jnp.sqrt(sharpest / _STEP_IN_SDS**2 + flank**-2)
    step = jnp.maximum(step, half / (0.35 * capacity))
    even_positions = jnp.maximum(6 / fineness, 1.2 * half / step)
    return _Grid(log_floor, to_u(low) + half, step, even_positions), low, high


@jax.jit  # traced once, for its shapes and for the loop
def _evaluate(posterior: SpreadPosterior, peak: tuple[Array, Node], x: Array) -> tuple[Node, Array]:
    """The node at x, and the log density there relative to the peak's."""
    inside = jnp.clip(x, *lax.stop_gradient(posterior.ranges()[1]))
    # A user's hyperprior may be −inf, with no derivative, where it vanishes.
    alive = lax.stop_gradient(posterior).log_prior(inside) > -jnp.inf
    odds = posterior.log_prior(jnp.where(alive, inside, peak[0])) - posterior.log_prior(peak[0])
    # Outside the working range, the density is a power of the spread.
    odds += (x - inside) * jnp.where(x > inside, posterior.tail_slope(), posterior.head_slope())
    node, gain = posterior.likelihood.integrated(posterior.spread(inside), (peak[1], odds))
    if posterior.hyperprior is None:
        node = node._replace(log_reference_ratio=posterior.likelihood.log_reference_ratio(node))
    return node, jnp.where(alive, odds + gain, -jnp.inf)


def _row(place: tuple[Array, Array], inputs: tuple[SpreadPosterior, Any]) -> tuple[Node, Array]:
    x, log_width = place
    node, density = _evaluate(*inputs, x)
    return node, density + log_width


class _Front(NamedTuple):
    """The outermost node so far on one side, and how much the next is wanted: −inf if it isn't."""

    position: Array
    log_weight: Array
    priority: Array


def integrate(
    posterior: SpreadPosterior, peaks: Peaks, top: Node, capacity: int, skip: Array
) -> tuple[Node, Array, Array]:
    """The nodes, their weights, and whether the rule covered the posterior.

    `top` is the node at the peak. The nodes' places are constants; their coefficients and
    weights are differentiable.
    """
    likelihood = posterior.likelihood
    peak = peaks.best.x, top
    constant = lax.stop_gradient((posterior, peak))
    grid, low, high = _lay_out(constant[0], peaks, capacity)
    mass_depth = min(-0.9 * math.log(jnp.finfo(low.dtype).eps), likelihood.tail_depth)

    def unspent(fronts: tuple[_Front, _Front]) -> Array:
        return jnp.maximum(fronts[0].priority, fronts[1].priority) > -jnp.inf

    def add_node(state: tuple[Array, Array, tuple[_Front, _Front], Any]) -> Any:
        j, count, (lower, upper), table = state
        active, upwards = unspent((lower, upper)), upper.priority >= lower.priority
        position = jnp.where(upwards, upper.position + 1, lower.position - 1)
        x, log_width, nearness = grid.place(position)
        x = jnp.where(active, x, peaks.best.x)
        node, density = _evaluate(*constant, x)
        log_weight = jnp.where(active, density + log_width, -jnp.inf)

        # Next to a spread of 0 the posteriors have stopped changing, so only mass matters.
        wanted = log_weight > -jnp.where(nearness < 1e-3, mass_depth, likelihood.tail_depth)
        in_bulk = jnp.where(upwards, x < high, x > low)
        priority = jnp.where(wanted, log_weight, -jnp.inf)
        priority = jnp.where(in_bulk, jnp.maximum(priority, -_BULK_DEPTH), priority)
        front = _Front(position, log_weight, priority)
        fronts = select(active & ~upwards, front, lower), select(active & upwards, front, upper)
        return (
            j + 1,
            count + active,
            fronts,
            write_row(table, j, ((node, log_weight), (x, log_width))),
        )

    zero = jnp.zeros_like(low)
    eager = jnp.where(skip, -jnp.inf, zero)
    fronts = _Front(zero, zero, eager), _Front(zero - 1, zero, eager + 1)
    # Unused rows hold ones: harmless values, which get no weight.
    shapes = jax.eval_shape(_evaluate, *constant, zero)[0]
    blank = jax.tree.map(lambda x: jnp.ones((capacity, *x.shape), x.dtype), shapes)
    column = lambda value: jnp.full(capacity, value, low.dtype)
    table = ((blank, column(-jnp.inf)), (column(peaks.best.x), column(0)))
    more = lambda state: batch_max(unspent(state[2])) & (state[0] < capacity)
    start = (jnp.int32(0), jnp.int32(0), fronts, table)
    _, count, fronts, (rows, places) = remembered(lax.while_loop(more, add_node, start))

    nodes, log_weights = tabulated(_row, rows, places, (posterior, constant[1]), count)
    log_weights = jnp.where(skip & (jnp.arange(capacity) == 0), 0, log_weights)
    left_out = jnp.maximum(fronts[0].log_weight, fronts[1].log_weight) - jnp.max(rows[1])
    return nodes, jax.nn.softmax(log_weights), skip | (left_out < -_BULK_DEPTH)
