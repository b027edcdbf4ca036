"""Averaging over the nodes that a method chose: one, a table of spreads, or a table of points."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.distributions.base import Component, Distribution
from jaxeb.distributions.mixture import (
    Family,
    Mixture,
    draw_index,
    draw_seen_and_unseen,
    weighted_mean,
)
from jaxeb.families.conjugate.likelihood import Node, Posteriors
from jaxeb.families.conjugate.methods import Estimate
from jaxeb.runtime.loops import read_row


class _WithPoints(Family):
    """A family whose nodes each hold a cubature over the coefficients."""

    family: Family

    def at(self, node: Node) -> Component:
        return self.family.at(node)

    def average(self, function: Callable[..., Any], node: Node, inputs: Any, least: Array) -> Any:
        def term(point: Array, weight: Array, packed: tuple[Family, Node, Any]) -> Any:
            family, node, inputs = packed
            return function(family, node.at_point(point), *inputs)

        node, points, weights = node.parts()
        return weighted_mean(term, points, weights, (self.family, node, inputs), weights > least)


def _mixture(estimate: Estimate, family: Family, observed: Array) -> Mixture:
    peak, nodes, weights = estimate.peak, estimate.nodes, estimate.weights
    finite_variance = estimate.finite_variance
    assert nodes is not None
    assert weights is not None
    assert finite_variance is not None
    # A noisy unit's variance grows with the spread, and an unobserved one's without limit.
    reach = lax.stop_gradient(nodes.spread / jnp.where(peak.spread > 0, peak.spread, 1))
    family = family if nodes.points is None else _WithPoints(family)
    others = estimate.reference_weights()
    return Mixture(family, nodes, weights, reach, observed | finite_variance, others, observed)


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
    return mixture.expect(function, least=jnp.finfo(mixture.weights.dtype).eps / 16)


def draw(key: Array, estimate: Estimate, family: Posteriors, observed: Array) -> Array:
    """One joint draw of the units' θ."""
    node_key, key = jax.random.split(key)
    if estimate.nodes is None or estimate.weights is None:
        return family.sample(key, estimate.peak)
    nodes, others = estimate.nodes, estimate.reference_weights()
    one = lambda weights: family.sample(key, _draw_node(node_key, nodes, weights))
    return draw_seen_and_unseen(one, estimate.weights, others, observed)


def _draw_node(key: Array, nodes: Node, weights: Array) -> Node:
    node = read_row(nodes, draw_index(key, weights))
    if node.points is None:
        return node
    node, points, weights = node.parts()
    return node.at_point(points[draw_index(jax.random.fold_in(key, 1), weights)])
