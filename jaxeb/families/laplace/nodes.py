"""What is kept of one value of x, and the errors that it leaves in the units' centres."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import Pytree
from jaxeb.families.laplace.tree import Tree
from jaxeb.numerics.linalg import (
    matmul,
    squared_norms,
)


class Node(Pytree, stored_as="laplace node"):
    """One value of x, and the normal posterior that the rest then have.

    Attributes:
        root: F, where FᵀF is the coefficients' covariance.
        loadings: How far each cluster's effect falls as each coefficient rises.
        kept: As in `Elimination`.
        own_variances: Likewise.
    """

    x: Array
    coef: Array
    root: Array
    effects: Array
    loadings: Array
    kept: Array
    own_variances: Array


class Errors(NamedTuple):
    """The error in each unit's centre at one node.

    Attributes:
        by_coef: Its loadings on independent standard normals, which come from the coefficients.
        by_clusters: The variance that is left.
        kept: For each level, as in `Elimination`. It is 1 for a new cluster.
    """

    by_coef: Array
    by_clusters: Array
    kept: Array

    @classmethod
    def of(cls, node: Node, tree: Tree, columns: Array, variances: Array) -> Self:
        """For any units, given their columns and the levels' variances."""
        kept, left = tree.per_unit(node.kept, 1), jnp.zeros(1, node.kept.dtype)
        for share, variance in zip(kept, variances, strict=True):
            left = share * (share * left + variance)
        return cls(matmul(node.root, columns - jax.vmap(tree.paths)(node.loadings)), left, kept)

    @property
    def total(self) -> Array:
        """The variance."""
        return squared_norms(self.by_coef) + self.by_clusters
