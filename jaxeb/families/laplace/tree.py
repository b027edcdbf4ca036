"""Least squares with nested normal effects, in a time that is linear in the units."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import Pytree
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import weighted_gram


class Nesting(Pytree, stored_as="nesting"):
    """The clusters that a prior was learned from. There may be no levels.

    Attributes:
        distinct: Each level's sorted codes, filled up with `UNUSED`.
        parents: For each level but the first, the place of each cluster's parent.
    """

    distinct: Array
    parents: Array

    @classmethod
    def of(cls, units: Units) -> Self:
        """Those of one dataset's cleaned units."""
        if (clusters := units.clusters) is None:
            return cls(*[jnp.zeros((0, 1), jnp.int32)] * 2)
        used = units.weighting.used
        distinct = clusters.distinct(used)
        return cls(distinct, clusters.parents(used, clusters.places(distinct)[0]))

    def tree(self, units: Units) -> Tree:
        """Where any units are among them."""
        if units.clusters is None:
            nowhere = jnp.zeros((len(self.distinct), *units.data.shape), jnp.int32)
            return Tree(nowhere, nowhere > 0, self.parents)
        places, found = units.clusters.places(self.distinct)
        # A label that is known only under another parent is a new cluster.
        same = jnp.take_along_axis(self.parents, places[1:], axis=1) == places[:-1]
        lost = ~found | jnp.pad(~same, ((1, 0), (0, 0)))
        return Tree(places, jnp.cumsum(lost, axis=0, dtype=jnp.int32) == 0, self.parents)


class Tree(Pytree):
    """Units' places among the clusters of each level, and whether they are there at all."""

    places: Array
    found: Array
    parents: Array

    @property
    def shape(self) -> tuple[int, int]:
        """That of an array with a value for each cluster."""
        return len(self.places), self.parents.shape[1]

    def per_unit(self, values: Array, otherwise: float = 0.0) -> Array:
        """The value of each unit's cluster at each level."""
        taken = jnp.take_along_axis(values, self.places, axis=1, mode="promise_in_bounds")
        return jnp.where(self.found, taken, otherwise)

    def paths(self, effects: Array) -> Array:
        """The sum of each unit's clusters' effects."""
        return sum(self.per_unit(effects), jnp.zeros(1, effects.dtype))

    def gathered(self, values: Array, level: int) -> Array:
        """Each cluster's total, over its clusters at the next level or else over its units."""
        children = self.places[-1] if level == len(self.places) - 1 else self.parents[level]
        return jax.ops.segment_sum(values, children, self.shape[1], mode="promise_in_bounds")

    def stacked(self, levels: list[Array], like: Array) -> Array:
        """Values for each level as one array."""
        return jnp.stack(levels) if levels else jnp.zeros(self.shape, like.dtype)


class Elimination(NamedTuple):
    """The clusters' equations, eliminated from the innermost level outwards.

    Attributes:
        weights: Each unit's precision about its centre.
        variances: Each level's.
        precisions: What each cluster's units say about its centre.
        kept: How far each cluster's centre follows its parent's.
    """

    tree: Tree
    weights: Array
    variances: Array
    precisions: Array
    kept: Array

    @classmethod
    def of(cls, tree: Tree, weights: Array, variances: Array) -> Self:
        """Unused units must have a weight of 0."""
        precisions, passed = list[Array](), weights
        for level in reversed(range(len(variances))):
            precisions.insert(0, tree.gathered(passed, level))
            passed = precisions[0] / (1 + variances[level] * precisions[0])
        stacked = tree.stacked(precisions, weights)
        return cls(tree, weights, variances, stacked, 1 / (1 + variances[:, None] * stacked))

    @property
    def log_determinant(self) -> Array:
        """Of the effects' posterior precision, relative to their prior's."""
        return jnp.sum(jnp.log1p(self.variances[:, None] * self.precisions))

    def pulls(self, weighted: Array) -> Array:
        """The effects that best fit some values, over their variances, given weights × values."""
        tree, totals = self.tree, list[Array]()
        for level in reversed(range(len(self.variances))):
            totals.insert(0, tree.gathered(weighted, level))
            weighted = self.kept[level] * totals[0]
        pulls, above = [], jnp.zeros_like(weighted)
        for level, total in enumerate(totals):
            above = above[tree.parents[level - 1]] if level else above
            pulls.append(self.kept[level] * (total - self.precisions[level] * above))
            above += self.variances[level] * pulls[-1]
        return tree.stacked(pulls, weighted)

    def regress(self, columns: Array) -> tuple[Array, Array, Array]:
        """Fit the effects to each row of `columns`.

        Returns:
            The `pulls`, the residuals, and the columns' inner products net of the effects. Those
            are sums of squares, so nothing cancels however large the variances are.
        """
        pulls = jax.vmap(self.pulls)(self.weights * columns)
        effects = self.variances[:, None] * pulls
        residuals = columns - jax.vmap(self.tree.paths)(effects)
        products = weighted_gram(residuals, self.weights, True)
        return (
            pulls,
            residuals,
            products + jnp.einsum("alc,blc->ab", pulls, effects, precision="highest"),
        )

    def own_variances(self) -> Array:
        """The posterior variance of each cluster's own effect, given the coefficients."""
        own, above = [], jnp.zeros(self.tree.shape[1], self.kept.dtype)
        for level, (variance, kept) in enumerate(zip(self.variances, self.kept, strict=True)):
            above = above[self.tree.parents[level - 1]] if level else above
            own.append((1 - kept) ** 2 * above + kept * variance)
            above = kept**2 * above + kept * variance
        return self.tree.stacked(own, above)
