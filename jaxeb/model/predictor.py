"""Where each unit's prior is centred: intercept + covariates · coef + offset."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.checks import Check
from jaxeb.core.pytree import Pytree
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul, orthogonalise


def shift(units: Units, coef: Any = None, product: Callable[..., Any] = matmul) -> Any:
    """How far each unit's prior is moved on the link's scale; None if they all share one.

    Without `coef` the covariates are left out. `product` multiplies them by it.
    """
    if units.covariates is None or coef is None:
        return units.offset
    moved = product(units.covariates, coef)
    return moved if units.offset is None else moved + units.offset


def centres(units: Units, intercept: Array | None = None, coef: Array | None = None) -> Array:
    """The known parts of each unit's centre on that scale: `(k,)`, or `(1,)` if shared."""
    parts = (part for part in (intercept, shift(units, coef)) if part is not None)
    return sum(parts, jnp.zeros(1, units.data.dtype))


class Design(Pytree, stored_as="regression"):
    """One dataset's regression, in a basis where its equations are well conditioned.

    The basis is a constant under differentiation: results do not depend on it.

    Attributes:
        intercept: Its given value on the link scale, or None if it is estimated.
        coef: Their given values, or None if they are estimated or there are no covariates.
        centre: What is subtracted from estimated covariates.
        basis: Combines the constant and the centred covariates into the working columns.
    """

    intercept: Array | None
    coef: Array | None
    centre: Array | None = None
    basis: Array | None = None

    @classmethod
    def of(cls, units: Units, intercept: Array | None, coef: Array | None, weights: Array) -> Self:
        """The design for cleaned `units`, whose weights are most unequal at `weights`.

        Orthogonal at those weights, the columns need only rescaling to suit any flatter ones.
        """
        design, _ = cls(intercept, coef)._whitened(units)
        if design.basis is None:
            return design
        units, weights = lax.stop_gradient((units, weights))
        transform, _ = orthogonalise(design.columns(units), weights)
        return design._replace(basis=matmul(transform, design.basis))

    def _whitened(self, units: Units) -> tuple[Self, Array]:
        """The design with orthonormal columns, and whether they are independent."""
        if units.covariates is None or self.coef is not None:
            return self, jnp.array(True)
        units = lax.stop_gradient(units)
        observed = units.data.observed
        weights = (observed / jnp.maximum(observed.sum(), 1)).astype(units.data.dtype)
        x = jnp.where(observed[:, None], units.covariates, 0)  # type: ignore[arg-type]
        centred = self._replace(centre=matmul(x.T, weights) * (self.intercept is None))
        rows = jnp.where(observed, centred.columns(units), 0)
        size = jnp.max(jnp.abs(rows), axis=-1)
        size = jnp.where(size > 0, size, 1)
        transform, norms = orthogonalise(rows / size[:, None], weights)
        # A covariate far from 0 has lost digits, and can only be told from the others by more.
        magnified = jnp.max(jnp.abs(centred.centre) / size[-x.shape[1] :])  # type: ignore[arg-type]
        rounding = jnp.finfo(x.dtype).eps * (32 + 4 * magnified)
        clear = norms > rounding**2 * jnp.maximum(weights.max(), 1e-3)
        basis = transform / size * lax.rsqrt(jnp.where(clear, norms, 1))[:, None]
        return centred._replace(basis=basis), clear.all()

    def rank_check(self, units: Units) -> Check:
        """Require that the observed units, if there are enough, determine the coefficients."""
        enough = units.count >= self.size(units)
        return Check(
            "covariates",
            self._whitened(units)[1] | ~enough,
            "they are collinear among the observed units. Drop a redundant column. The prior's "
            "`mean` is the intercept, so leave out a constant column and one level of each factor.",
        )

    def size(self, units: Units) -> int:
        """The number of estimated coefficients, the intercept included."""
        free = units.covariates is not None and self.coef is None
        return (self.intercept is None) + (units.covariates.shape[-1] if free else 0)  # type: ignore[union-attr]

    def columns(self, units: Units) -> Array:
        """What each working coefficient multiplies, of shape `(r, k)`, or `(r, 1)` if constant."""
        rows = jnp.ones((int(self.intercept is None), 1), units.data.dtype)
        if units.covariates is not None and self.centre is not None:
            rows = jnp.broadcast_to(rows, (len(rows), *units.data.shape))
            rows = jnp.concatenate([rows, (units.covariates - self.centre).T])
        if self.basis is None:
            return rows
        # An unobserved unit may hold anything, and its overflow would reach every gradient.
        return jnp.clip(matmul(self.basis, rows), -1e9, 1e9)

    def known(self, units: Units) -> Array:
        """The part of each unit's centre that is not estimated: `(k,)`, or `(1,)` if shared."""
        return centres(units, self.intercept, self.coef)

    def natural(self, working: Array) -> Array:
        """The estimated intercept and coefficients, along the first axis, from working ones."""
        if self.basis is None or self.centre is None:
            return working
        values = matmul(self.basis.T, working)
        if self.intercept is not None:
            return values
        return jnp.concatenate([values[:1] - matmul(self.centre[None], values[1:]), values[1:]])

    def named(self, natural: Array) -> dict[str, Array]:
        """Split the result of `natural` into the prior's estimated fields."""
        fields = {"mean": natural[0]} if self.intercept is None else {}
        return fields if self.centre is None else {**fields, "coef": natural[len(fields) :]}
