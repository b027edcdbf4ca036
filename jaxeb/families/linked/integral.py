"""Integrating a count or variance model's coefficients out, at one spread."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.families.conjugate.likelihood import Node, Points
from jaxeb.families.linked.pair import Pair
from jaxeb.numerics.cubature import MOST_LATTICE_AXES, Cubature, cubature
from jaxeb.numerics.linalg import matmul, projections, squared_norms
from jaxeb.numerics.profiles import natural_axes
from jaxeb.numerics.weighting import Weighting
from jaxeb.runtime.loops import map_first, remembered


class CoefficientPosterior(Protocol):
    """The parts of a `LinkedLikelihood` that are integrated."""

    @property
    def pair(self) -> Pair: ...
    @property
    def columns(self) -> Array: ...
    @property
    def weighting(self) -> Weighting: ...
    def log_prior(self, coef: Array, spread: Array) -> Array: ...


def integrate(
    likelihood: CoefficientPosterior, node: Node, log_odds: Array | None
) -> tuple[Node, Array]:
    """The node with weighted points around it, and the log of their total's ratio to Laplace's.

    Args:
        log_odds: How much this spread counts against the peak. None if it is the only spread.
    """
    columns, shift = likelihood.columns, matmul(likelihood.columns.T, node.coef)
    if len(columns) > MOST_LATTICE_AXES:
        effects = lax.stop_gradient(matmul(node.coef_root, columns))
        node = node._replace(coef_root=matmul(remembered(natural_axes(effects)), node.coef_root))
    rule = remembered(_rule(*lax.stop_gradient((likelihood, node, shift, log_odds))))
    (points, volumes), root = rule.placed(), rule.turned(node.coef_root)
    inputs = (likelihood, node._replace(coef_root=root), shift, matmul(root, columns))
    logs = map_first(partial(_log_density, smooth=rule.fine), points, inputs, rule.count)
    logs = rule.tempered(logs - logs[0] + volumes)
    logs = jnp.where(jnp.arange(len(points)) < rule.count, logs, -jnp.inf)
    weights = jnp.exp(jnp.minimum(logs, 50))
    total = jnp.sum(weights)
    return node._replace(points=Points(rule, weights / total)), jnp.log(total)


def _log_density(
    point: Array, inputs: tuple[CoefficientPosterior, Node, Array, Array], smooth: bool
) -> Array:
    likelihood, node, shift, effects = inputs
    pair, spread = likelihood.pair, node.spread
    move = projections(effects.T, point, True)  # its gradient is far faster than `matmul`'s
    if smooth and pair.change_needs_spread:
        # A given spread may be 0, where only the less accurate form has derivatives.
        least = jnp.finfo(spread.dtype).eps ** 3
        terms = lax.stop_gradient(pair.log_marginal_change(shift, move, jnp.maximum(spread, least)))
        plain = pair.log_marginal(shift + move, spread)
        terms += plain - lax.stop_gradient(plain)
    else:
        terms = pair.log_marginal_change(shift, move, spread)
    coef = node.coef + matmul(node.coef_root.T, point)
    return likelihood.weighting.total(terms) + likelihood.log_prior(coef, node.spread)


def _rule(
    likelihood: CoefficientPosterior, node: Node, shift: Array, log_odds: Array | None
) -> Cubature:
    """The cheapest rule that is accurate enough. The thresholds were tuned against dense grids."""
    effects = matmul(node.coef_root, likelihood.columns)
    sd = jnp.sqrt(likelihood.weighting.average(effects**2) + 1e-30)
    largest = jnp.max(jnp.abs(effects), axis=-1) + 1e-15
    variances = jnp.minimum(likelihood.pair.link_variance(shift, node.spread), 1e6)
    width = jnp.sqrt(likelihood.weighting.average(variances) + 1e-30)
    effort, odds, fine = jnp.full_like(width, 3), jnp.ones_like(width), log_odds is None
    if log_odds is not None:
        # The skewness is about the size of the effects. It counts double where the prior is too
        # narrow to hide it, and an unlikely spread's errors count for less.
        skew, odds = jnp.max(largest), jnp.exp(jnp.minimum(log_odds, 0))
        skew *= 1 + skew**2 / (skew**2 + width**2)
        effort = jnp.where((skew < 2) & (skew**4 * odds < 0.012), 2, effort)
        effort = jnp.where((skew < 2) & (skew**2 * odds < 0.004) | (odds < 1e-5), 1, effort)
    # Steps may grow where the prior's own width blurs them, up to the scale of the link's bend.
    step = jnp.minimum(
        jnp.clip(2 * width / largest, 0.8, 1.3), jnp.clip(width / 3, 0.4, 0.8) / largest
    )
    reach = (4 + 5 * sd + fine) * jnp.where(odds < 5e-5, 0.5, 1)
    rule = cubature(effort, step, reach, jnp.log(node.spread + 1e-30), fine)
    return rule.following(_lines(likelihood, node, shift, effects), 0.8 / largest)


def _lines(
    likelihood: CoefficientPosterior, node: Node, shift: Array, effects: Array
) -> Callable[[Array], Array]:
    """The log density at a distance along each axis, with the other axes roughly averaged out."""
    pair, spread = likelihood.pair, jnp.maximum(node.spread, jnp.finfo(shift.dtype).eps ** 3)
    # Where the curvature falls along one axis, the others have more room, which draws mass there.
    weights = lambda shift: pair.derivatives(shift, spread)[1]
    rising = jax.jvp(weights, (shift,), (jnp.ones_like(shift),))[1]
    others = squared_norms(effects) - effects**2
    tilts = -0.5 * likelihood.weighting.total(effects * others / (1 + others / 4) * rising)

    def along(distance: Array, effect: Array, axis: Array) -> Array:
        terms = pair.log_marginal_change(shift, distance * effect, spread)
        return likelihood.weighting.total(terms) + likelihood.log_prior(
            node.coef + distance * axis, spread
        )

    return lambda x: jax.vmap(along)(x, effects, node.coef_root) + tilts * x
