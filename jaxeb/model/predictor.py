"""Where each unit's prior is centred, and how far it is stretched."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxeb.core.checks import Check
from jaxeb.core.pytree import Pytree
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import diagonal, inverse_cholesky, matmul, orthogonalise, weighted_gram


def shift(units: Units, coef: Array | None = None) -> Any:
    """How far each unit's prior is moved on the link's scale; None if they all share one.

    Without `coef` the covariates are left out.
    """
    parts = [x for x in (units.offset, units.explained) if x is not None]
    if units.covariates is not None and coef is not None:
        parts.insert(0, matmul(units.covariates, coef))
    return sum(parts[1:], parts[0]) if parts else None


def stretch(units: Units, scale_coef: Array | None = None) -> Array | None:
    """What multiplies each unit's distance from its centre; None if that is 1 for all."""
    logs = shift(scale_side(units), scale_coef)
    return None if logs is None else jnp.exp(jnp.clip(logs, -20, 20))


def scale_side(units: Units) -> Units:
    """The units, with the terms of their log scales in the place of their centres'."""
    return Units(units.data, units.scale_covariates, units.scale_offset, units.weights)


def centres(units: Units, intercept: Array | None = None, coef: Array | None = None) -> Array:
    """The known parts of each unit's centre on that scale: `(k,)`, or `(1,)` if shared."""
    parts = (part for part in (intercept, shift(units, coef)) if part is not None)
    return sum(parts, jnp.zeros(1, units.data.dtype))


def without_last_column(units: Units) -> Units:
    """The units, less the last of their covariates."""
    assert units.covariates is not None
    rest = units.covariates[:, :-1]
    return units._replace(covariates=rest if rest.size else None)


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
    def of(
        cls, units: Units, intercept: Array | None, coef: Array | None, weights: Array | None
    ) -> Self:
        """The design for cleaned `units`, whose weights are most unequal at `weights`.

        Orthogonal at those weights, the columns need only rescaling to suit any flatter ones.
        With no `weights` they are orthonormal, and a constant stays the first of them.
        """
        if weights is None:
            return cls(intercept, coef)._orthonormal(units)
        design, _ = cls(intercept, coef)._whitened(units)
        if design.basis is None:
            return design
        units, weights = lax.stop_gradient((units, weights))
        transform, _ = orthogonalise(design.columns(units), weights)
        return design._replace(basis=matmul(transform, design.basis))

    def _orthonormal(self, units: Units) -> Self:
        """Differentiable, since a prior on the working coefficients makes results depend on it."""
        if units.covariates is None:
            return self
        weighting, free = units.weighting, int(self.intercept is None)
        centre = weighting.average(units.covariates.T) * free
        rows = jnp.where(weighting.used, (units.covariates - centre).T, 0)
        size = lax.stop_gradient(jnp.max(jnp.abs(rows), axis=1, keepdims=True))
        size = jnp.where(size > 0, size, 1)
        shares = weighting.counts(size.dtype) / jnp.maximum(units.count, 1)
        gram = weighted_gram(rows / size, shares, weighting.used)
        ridge = 64 * jnp.finfo(size.dtype).eps * diagonal(gram) + (diagonal(gram) == 0)
        root = inverse_cholesky(gram + jnp.diag(ridge)) / size.T
        return self._replace(centre=centre, basis=block_diag(jnp.eye(free, dtype=size.dtype), root))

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

    def rank_check(self, units: Units, name: str = "covariates", trend: bool = False) -> Check:
        """Require that the observed units, if there are enough, determine the coefficients."""
        enough = units.count >= self.size(units)
        message = (
            "they are collinear among the observed units. Drop a redundant column. The prior has "
            "its own intercept, so leave out a constant column and one level of each factor."
        )
        if trend:
            message += (
                " `precision_trend` adds the log precision as a column, so leave it off if that "
                "is there already, or is the same for all units."
            )
        return Check(name, self._whitened(units)[1] | ~enough, message)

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

    def natural_around(self, origin: Array, working: Array) -> Array:
        """The same for one vector, whose intercept is measured from `origin`."""
        values = self.natural(working)
        return values + origin * (jnp.arange(len(values)) == 0)

    def named(self, natural: Array) -> dict[str, Array]:
        """Split the result of `natural` into the prior's estimated fields."""
        fields = {"mean": natural[0]} if self.intercept is None else {}
        return fields if self.centre is None else {**fields, "coef": natural[len(fields) :]}
