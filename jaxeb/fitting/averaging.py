"""Averaging over the nodes that a method chose: one, a table of spreads, or a table of points."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.fitting.methods import Estimate
from jaxeb.numerics.loops import read_row
from jaxeb.posteriors.base import Component, Distribution
from jaxeb.posteriors.mixture import Family, Mixture, draw_index
from jaxeb.priors.conjugate import Node


class _Table(Family):
    """A family indexed by a row of `nodes` and, if they have points, by one of those."""

    family: Family
    nodes: Node

    def node(self, index: tuple[Array, Array | None]) -> Node:
        row, point = index
        node = read_row(self.nodes, row)
        return node if point is None else node.at_point(point)

    def at(self, index: tuple[Array, Array | None]) -> Component:
        return self.family.at(self.node(index))


def _mixture(estimate: Estimate, family: Family, observed: Array) -> Mixture:
    _, peak, nodes, weights, finite_variance = estimate
    assert nodes is not None
    assert weights is not None
    assert finite_variance is not None
    # A noisy unit's variance grows with the spread, and an unobserved one's without limit.
    reach = lax.stop_gradient(nodes.spread / jnp.where(peak.spread > 0, peak.spread, 1))
    rows, points = np.arange(len(weights), dtype=np.int32), None
    if nodes.points is not None:
        # One fixed order puts the heaviest first for most datasets.
        unit_points = nodes.points.rule.points.astype(weights.dtype)
        lightness = 0.8 * rows[:, None] + 0.6 * np.sum(unit_points**2, axis=1)
        order = np.argsort(lightness, axis=None, kind="stable")
        rows, points = (
            rows[order // len(unit_points)],
            jnp.asarray(unit_points[order % len(unit_points)]),
        )
        weights, reach = (weights[:, None] * nodes.points.weights).ravel()[order], reach[rows]
    table = _Table(family, nodes)
    return Mixture(table, (jnp.asarray(rows), points), weights, reach, observed | finite_variance)


def mix(estimate: Estimate, family: Family, observed: Array) -> Distribution:
    """The family's distribution, with the hyperparameters integrated out."""
    return (
        family.at(estimate.peak) if estimate.nodes is None else _mixture(estimate, family, observed)
    )


def expectation(
    estimate: Estimate, family: Family, function: Callable[[Any, Node], Array]
) -> Array:
    """The posterior mean of `function(family, node)`."""
    if estimate.nodes is None:
        return function(family, estimate.peak)
    mixture = _mixture(estimate, family, jnp.array(True))
    at_index = lambda table, index: function(table.family, table.node(index))
    return mixture.expect(
        at_index, matters=mixture.weights > jnp.finfo(mixture.weights.dtype).eps / 16
    )


def draw_node(key: Array, estimate: Estimate) -> Node:
    """One draw of the hyperparameters."""
    if estimate.nodes is None:
        return estimate.peak
    mixture = _mixture(estimate, Family(), jnp.array(True))
    index = read_row(mixture.nodes, draw_index(key, mixture.weights))
    return _Table(Family(), estimate.nodes).node(index)
