"""A weighted mixture, summed one component at a time; and any mixture's quantiles and draws."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.core.functions import without_derivative
from jaxeb.core.pytree import Pytree
from jaxeb.distributions.base import Component, Distribution
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.roots import find_root
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.arrays import Shape
from jaxeb.runtime.loops import batch_max, sum_first

_BIASED = (
    "Draws from a mixture have no unbiased derivative. Differentiate `mean`, `sd` or "
    '`quantile`, or sample from a conjugate plug-in fit such as method="reml".'
)


class Family(Pytree):
    """The units' distributions as a function of a node: one value of the hyperparameters."""

    def at(self, node: Any) -> Component:
        """The distributions if `node` were the truth."""
        raise NotImplementedError

    def average(self, function: Callable[..., Any], node: Any, inputs: Any, least: Array) -> Any:
        """`function(self, node, *inputs)`, or its mean if the node has parts of its own.

        Parts lighter than `least` may be left out.
        """
        return function(self, node, *inputs)


def weighted_mean(
    term: Callable[[Any, Array, Any], Any],
    rows: Any,
    weights: Array,
    inputs: Any,
    matters: Array,
    usual: Array | None = None,
) -> Any:
    """The mean of `term(row, weight, inputs)`, up to the last row that matters.

    With `usual`, `weights` has two columns: the first for where it holds, the second elsewhere.
    """
    positions = jnp.arange(1, len(weights) + 1, dtype=jnp.int32)
    count = jnp.max(jnp.where(matters, positions, 0))
    weights = jnp.where(positions <= count, weights.T, 0).T

    def weighted(row: tuple[Any, Array], packed: tuple[Any, Array | None]) -> Any:
        (row, share), (inputs, usual) = row, packed
        own = share if usual is None else jnp.where(usual, share[0], share[1])
        return jax.tree.map(lambda x: own * x, term(row, jnp.max(share), inputs))

    shares = weights / jnp.where(count > 0, jnp.sum(weights, axis=0), 1)
    return sum_first(weighted, (rows, shares), (inputs, usual), count)


class Mixture(Distribution):
    """Σⱼ weightsⱼ · family.at(nodesⱼ), which is never held as a nodes × units array.

    The components should be centred near 0. Nodes come heaviest first, roughly, so that sums can
    stop once the rest are too light to matter.

    Attributes:
        reach: Each node's variance relative to a typical node's, if that can be far above 1.
        finite_variance: False for units whose variance is infinite, which no finite sum shows.
        other_weights: If given, they replace `weights` for the units that are not `usual`.
    """

    family: Family
    nodes: Any
    weights: Array
    reach: Array
    finite_variance: Array
    other_weights: Array | None = None
    usual: Array | None = None

    def expect(self, function: Callable[..., Any], *inputs: Any, least: Array | float) -> Any:
        """The mean of `function(family, node, *inputs)`. Weights up to `least` don't matter."""

        def term(row: tuple[Any, Array], weight: Array, packed: tuple[Family, Any]) -> Any:
            (node, least), (family, inputs) = row, packed
            # Whatever has weight keeps its heaviest part.
            share = jnp.where(weight > 0, jnp.minimum(least / weight, 1e-3), jnp.inf)
            return family.average(function, node, inputs, lax.stop_gradient(share))

        least = jnp.full_like(self.weights, least)
        rows, packed = (self.nodes, least), (self.family, inputs)
        if self.other_weights is None or self.usual is None:
            return weighted_mean(term, rows, self.weights, packed, self.weights > least)
        matters = (self.weights > least) | ((self.other_weights > least) & ~self.usual.all())
        weights = jnp.stack([self.weights, self.other_weights], axis=1)
        return weighted_mean(term, rows, weights, packed, matters, self.usual)

    @property
    def _tolerance(self) -> float:
        return float(jnp.finfo(self.weights.dtype).eps) ** 0.75

    def mean_and_sd(self) -> tuple[Array, Array]:
        def powers(family: Family, node: Any) -> tuple[Array, Array]:
            mean, variance = family.at(node).moments()
            return mean, variance + mean**2

        mean, square = self.expect(powers, least=self._tolerance / 4 / jnp.maximum(self.reach, 1))
        return mean, jnp.where(self.finite_variance, safe_sqrt(square - mean**2), jnp.inf)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        def beyond(family: Family, node: Any, x: Array) -> Array:
            return family.at(node).tail(x, side, inclusive)

        return jnp.minimum(self.expect(beyond, x, least=0.0), 1)

    def _tail_and_density(self, x: Array, probability: Array, side: Array) -> tuple[Array, ...]:
        def evaluate(family: Family, node: Any, x: Array, side: Array) -> tuple[Array, ...]:
            return family.at(node).tail_and_density(x, side)

        return self.expect(evaluate, x, side, least=25 * self._tolerance * probability)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        heaviest = self.family.at(jax.tree.map(lambda column: column[0], self.nodes))
        score = lax.stop_gradient(-side * ndtri(jnp.where(probability == 0, 0.5, probability)))
        start, sd = lax.stop_gradient(heaviest).rough_quantile(score, lax.stop_gradient(near))
        normal = start - score * sd, sd  # the normal distribution that has that quantile
        return solve_quantile(self, probability, side, normal, error=30 * self._tolerance)


class Smooth(Protocol):
    """A pytree whose quantiles `solve_quantile` can find."""

    def _tail_and_density(self, x: Array, probability: Array, side: Array) -> tuple[Array, ...]:
        """The tail, density and density's slope at x, accurate for tails near `probability`."""


def solve_quantile(
    mixture: Smooth,
    probability: Array,
    side: Array | int,
    near: tuple[Array, Array],
    error: float,
    skip: Array | bool = False,
) -> Array:
    """The point with `probability` beyond it, differentiable implicitly.

    Args:
        near: A rough mean and sd, both finite.
        error: The relative error to allow in the tail.
        skip: Units whose result is not wanted.
    """
    end = probability == 0
    inputs = (mixture, jnp.where(end, 0.5, probability), jnp.asarray(side, probability.dtype))
    root = _halley(*lax.stop_gradient((*inputs, near)), error, skip)
    root = implicit_root(_excess_tail, root, inputs, jnp.isfinite(root) & ~jnp.asarray(skip))
    return jnp.where(end, side * jnp.inf, root)


def _excess_tail(x: Array, inputs: tuple[Smooth, Array, Array]) -> Array:
    mixture, probability, side = inputs
    return mixture._tail_and_density(x, probability, side)[0] - probability


def _halley(
    mixture: Smooth,
    probability: Array,
    side: Array,
    near: tuple[Array, Array],
    error: float,
    skip: Array | bool,
) -> Array:
    """Halley's method on the logarithm of the tail, from the normal approximation."""

    def propose(x: Array) -> tuple[Array, Array, Array]:
        tail, density, density_slope = mixture._tail_and_density(x, probability, side)
        slope = -side * density / tail
        newton = jnp.log(probability / tail) / slope
        bend = newton * (density_slope / density - slope)
        # The error that a step leaves is under its cube.
        last = (jnp.abs(newton * slope) / 4 + jnp.abs(bend)) ** 3 < error
        return newton / jnp.clip(1 + bend / 2, 0.5, 2), side * (tail - probability) > 0, last

    mean, sd = near
    return find_root(propose, mean - side * ndtri(probability) * sd, 2 * sd, skip)


def draw_index(key: Array, weights: Array, shape: Shape = ()) -> Array:
    """Choose components by their weights, which lie along the first axis and may differ by unit.

    Differentiating through the choice is an error.
    """
    total = jnp.cumsum(without_derivative(_BIASED, weights), axis=0)
    level = jax.random.uniform(key, shape or weights.shape[1:], weights.dtype) * total[-1]
    if total.ndim == 1 and shape:
        return jnp.searchsorted(total, level, side="right")
    return jnp.sum(total <= level, axis=0)


def draw_seen_and_unseen(
    draw: Callable[[Any], Array], weights: Any, others: Array | None, observed: Array
) -> Array:
    """`draw(weights)` for the observed units, and `draw(others)`, if given, for the rest.

    With the same keys, the unseen units share the errors that the observed ones have.
    """
    seen = draw(weights)
    if others is None:
        return seen
    unseen = lax.cond(batch_max(~observed.all()), lambda: draw(others), lambda: seen)
    return jnp.where(observed, seen, unseen)
