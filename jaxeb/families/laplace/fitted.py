"""What a fit by Laplace's method remembers, and the posteriors that follow."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import static
from jaxeb.distributions.base import Component, Distribution
from jaxeb.distributions.links import IDENTITY, damping
from jaxeb.distributions.mixture import Family, Mixture, draw_index, draw_seen_and_unseen
from jaxeb.families.laplace.kernels import Kernel
from jaxeb.families.laplace.limits import cluster_limits, field_limits
from jaxeb.families.laplace.model import Model
from jaxeb.families.laplace.nodes import Errors, Node
from jaxeb.families.laplace.tree import Tree
from jaxeb.model.learner import FittedPrior, Intervals
from jaxeb.model.prior import Prior
from jaxeb.model.terms import split_base
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.loops import read_row

_UPDATES = 8


class _Priors(NamedTuple):
    """Each unit's prior at one node.

    Attributes:
        narrowed: The share of its clusters' variance that a fresh unit's own data leave.
    """

    shift: Array
    spread: Array
    errors: Errors
    narrowed: Array | float = 1.0

    @property
    def arguments(self) -> tuple[Array, Array, Array]:
        """What a `Kernel` takes."""
        errors = self.errors._replace(by_clusters=self.narrowed * self.errors.by_clusters)
        return self.shift, self.spread, errors.total


class _Placed(Family):
    """Any cleaned units, under a model. As a family, it gives `member` of its kernel."""

    model: Model
    units: Units
    kernel: Kernel
    tree: Tree
    columns: Array
    member: Any = static(default=None)

    def before_data(self, node: Node) -> _Priors:
        """What the fitted units say of each centre."""
        parts = self.model.parts(node.x)
        shift = matmul(self.columns.T, node.coef) + self.tree.paths(node.effects)
        errors = Errors.of(node, self.tree, self.columns, parts.variances)
        shift = jnp.broadcast_to(shift, self.units.data.shape)
        return _Priors(shift, self.model.spreads(parts, self.units), errors)

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        """The slope and the information of each unit's own data about its centre."""
        _, slopes, bends = self.kernel.heights(shift, spread)
        found = slopes, self.kernel.information(bends, spread)
        return jax.tree.map(lambda x: jnp.where(self.units.data.observed, x, 0), found)

    def priors(self, node: Node) -> _Priors:
        """The same, once each fresh unit's own data have had their say about its clusters."""
        priors = self.before_data(node)
        if not self.units.fresh:
            return priors
        variance = priors.errors.by_clusters

        def update(move: Array, _: None) -> tuple[Array, Array]:
            slopes, information = self.derivatives(priors.shift + move, priors.spread)
            narrowed = 1 / (1 + variance * information)
            step = (variance * slopes - move) * narrowed
            share = 1 if self.units.data.link is IDENTITY else damping(jnp.abs(step))
            return move + share * step, narrowed

        move, narrowed = lax.scan(update, jnp.zeros_like(priors.shift), length=_UPDATES)
        return priors._replace(shift=priors.shift + move, narrowed=narrowed[-1])

    def at(self, node: Node) -> Component:
        return self.member(self.kernel, *self.priors(node).arguments)

    def drawn_errors(self, key: Array, node: Node, priors: _Priors) -> Array:
        """One joint draw of the errors in the centres. Units of one new cluster share its draw."""
        errors, (key, *keys) = priors.errors, jax.random.split(key, 1 + len(node.kept))
        dtype, shape, clusters = node.coef.dtype, self.units.data.shape, self.units.clusters
        moved, variances = jnp.zeros(1, dtype), self.model.parts(node.x).variances
        for level, own in enumerate(keys):
            if clusters is None:
                noise = jax.random.normal(own, shape, dtype)
            else:
                of_code = lambda code, own=own: jax.random.normal(
                    jax.random.fold_in(own, code), (), dtype
                )
                noise = jax.vmap(of_code)(clusters.codes[:, level])
            kept = errors.kept[level]
            moved = kept * moved + safe_sqrt(kept * variances[level]) * noise
        shared = jax.random.normal(key, node.coef.shape, dtype)
        return priors.narrowed**0.5 * moved + matmul(errors.by_coef.T, shared)


class FittedLaplace(FittedPrior, stored_as="laplace fit"):
    """The peak, and the weighted nodes that a method chose.

    Attributes:
        root: F, where FᵀF is roughly the covariance of x.
        reference_weights: The nodes' weights for coefficients and unseen units, if they differ.
    """

    model: Model
    peak: Node
    root: Array
    nodes: Node
    weights: Array
    reference_weights: Array | None

    values_per_draw: ClassVar[int] = 16

    @property
    def requested(self) -> Prior:
        return self.model.prior

    def filled(self, units: Units) -> Prior:
        """The prior at the peak."""
        model, parts = self.model, self.model.parts(self.peak.x)
        prior, (spreads, scales, levels) = model.prior, model.sizes
        prior = prior.with_coefficients(model.design, model.natural(self.peak.coef), units)
        squared, fields = model.unit * model.unit, dict[str, Array]()
        if scales:
            log_scale, fields["scale_coef"] = model.natural_scale(parts.scale_coef)
            held, fields["_base"] = split_base(0 * log_scale, log_scale, IDENTITY)
            parts = parts._replace(spread=parts.spread * jnp.exp(2 * held[1]))
        if spreads:
            fields[prior.spread_name] = jnp.where(self.pooled, squared * parts.spread, jnp.inf)
        if levels:
            fields["cluster_variance"] = squared * parts.variances
        return prior._replace(**fields)

    def _placed(self, units: Units) -> _Placed:
        model = self.model
        tree, columns = model.nesting.tree(units), model.design.columns(units)
        placed = _Placed(model, units, model.kernel(units), tree, columns)
        return placed._replace(kernel=placed.kernel.anchored(*placed.priors(self.peak)[:2]))

    def mixed(self, family: Family, observed: Array) -> Mixture:
        """The family's average over the nodes."""
        spreads = jax.vmap(self.model.parts)(self.nodes.x)
        totals = spreads.spread + jnp.sum(spreads.variances, axis=1)
        reach = lax.stop_gradient(totals / jnp.where(totals[0] > 0, totals[0], 1))
        weights = self.weights, reach, jnp.array(True), self.reference_weights
        return Mixture(family, self.nodes, *weights, observed)

    def _on_link(self, units: Units, shift: Array) -> Array:
        return self.model.design.known(units) + (self.model.origin + self.model.unit * shift)

    def centre(self, units: Units) -> Array:
        shift = self._placed(units).before_data(self.peak).shift
        return units.data.link.inverse(self._on_link(units, shift))

    def posterior(self, units: Units) -> Distribution:
        placed = self._placed(units)
        mix = lambda member: self.mixed(placed._replace(member=member), units.data.observed)
        return placed.kernel.posterior(mix, placed.priors(self.peak).arguments)

    def _expected(self, function: Callable[[Any, Node], Any], units: Units) -> Any:
        return self.mixed(self._placed(units), jnp.array(True)).expect(function, least=0.0)

    def shrinkage(self, units: Units) -> Array:
        return self._expected(_shrinkage, units)

    def log_marginal(self, units: Units) -> Array:
        """With clusters the units are not independent, so each gets a share of their cost."""
        placed, variances = self._placed(units), self.model.parts(self.peak.x).variances
        before, priors = placed.before_data(self.peak), placed.priors(self.peak)
        heights = placed.kernel.heights(priors.shift, priors.spread)[0]
        if not variances.size:
            return heights
        per = lambda squares, variance: squares / jnp.where(variance > 0, variance, 1)
        if units.fresh:
            moved = per((priors.shift - before.shift) ** 2, before.errors.by_clusters)
            return heights + (jnp.log(priors.narrowed) - moved) / 2
        cost = jnp.sum(per(self.peak.effects**2, variances[:, None]) - jnp.log(self.peak.kept)) / 2
        return heights - cost / jnp.maximum(units.count, 1)

    def sample(self, key: Array, units: Units) -> Array:
        (choice, error_key, key), placed = jax.random.split(key, 3), self._placed(units)

        def draw(weights: Array) -> Array:
            node = self._drawn_node(choice, weights)
            priors = placed.priors(node)
            moved = priors.shift + placed.drawn_errors(error_key, node, priors)
            return placed.kernel.draw(key, moved, priors.spread)

        return draw_seen_and_unseen(draw, self.weights, self.reference_weights, units.data.observed)

    def _drawn_node(self, key: Array, weights: Array) -> Node:
        return self.peak if len(weights) == 1 else read_row(self.nodes, draw_index(key, weights))

    def centres_from_others(self, units: Units) -> tuple[Array, Array]:
        """Each unit's centre on the link's scale as the other units see it, and its variance."""
        placed = self._placed(units)
        anchor = lax.stop_gradient(placed.before_data(self.peak).shift)
        mixture = self.mixed(placed, jnp.array(True))
        mean, square = mixture.expect(_from_others, anchor, least=0.0)
        unit = self.model.unit
        return self._on_link(units, anchor + mean), unit * unit * jnp.maximum(square - mean**2, 0)

    def standard_errors(self, keys: Array, units: Units) -> Array:
        """For each key, a joint draw of the centres' errors, each with variance 1."""
        placed = self._placed(units)
        anchor = placed.before_data(self.peak).shift
        mean, square = self.mixed(placed, jnp.array(True)).expect(_centres, anchor, least=0.0)

        def draw(key: Array) -> Array:
            choice, key = jax.random.split(key)
            node = self._drawn_node(choice, self.weights)
            priors = placed.before_data(node)
            return priors.shift - anchor - mean + placed.drawn_errors(key, node, priors)

        return jax.vmap(draw)(keys) * lax.rsqrt(jnp.maximum(square - mean**2, 1e-20))

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        mix = lambda family: self.mixed(family, jnp.array(False))
        return field_limits(self, mix, self.filled(training), tail)

    def cluster_effects(self, depth: int, tail: Array) -> tuple[Array, ...]:
        mix = lambda family: self.mixed(family, jnp.array(True))
        found = cluster_limits(mix, depth, tail)
        return self.model.nesting.distinct[depth], *(self.model.unit * x for x in found)


def _shrinkage(placed: _Placed, node: Node) -> Array:
    return placed.kernel.shrinkage(*placed.priors(node)[:2])


def _centres(placed: _Placed, node: Node, anchor: Array) -> tuple[Array, Array]:
    shift, _, variance = placed.before_data(node).arguments
    return shift - anchor, variance + (shift - anchor) ** 2


def _from_others(placed: _Placed, node: Node, anchor: Array) -> tuple[Array, Array]:
    """Take each fitted unit's own data out of its centre's posterior."""
    shift, spread, variance = placed.before_data(node).arguments
    if not placed.units.fresh:
        used = placed.units.weighting.used
        slopes, information = (jnp.where(used, x, 0) for x in placed.derivatives(shift, spread))
        variance /= jnp.maximum(1 - variance * information, 1e-4)
        shift -= variance * slopes
    return shift - anchor, variance + (shift - anchor) ** 2
