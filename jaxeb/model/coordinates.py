"""A prior's estimated fields as one vector for a search to move, and their Wald limits."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.core.pytree import Pytree, static
from jaxeb.model.learner import Intervals
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul


class Coordinates(Pytree, stored_as="estimated fields"):
    """Lays the unknown fields out along their axes, in order, then `scale_coef`, then `coef`.

    Attributes:
        prior: With those fields still `None`.
        origin: Where a location is measured from.
        unit: What a location or a variance is measured in.
        centre: The covariates' means, if `coef` is estimated. The vector holds the intercept at
            them, not at 0. All three are constants under differentiation.
    """

    prior: Any
    origin: Array
    unit: Array
    centre: Array | None = None
    scale_columns: int = static(default=0)

    @classmethod
    def of(cls, prior: Prior, units: Units, origin: Array, unit: Array) -> Self:
        """The coordinates for one dataset's cleaned units."""
        centre = None
        if units.covariates is not None and "coef" not in prior.given:
            centre = units.weighting.average(units.covariates.T)
        columns = 0 if units.scale_covariates is None else units.scale_covariates.shape[1]
        return cls(prior, *lax.stop_gradient((origin, unit, centre)), columns)

    @property
    def _lengths(self) -> dict[str, int]:
        fields = self.prior.fields()
        lengths = {
            name: getattr(self.prior, fields[name].length or "", 1) for name in self.prior.unknown
        }
        if self.scale_columns:
            lengths["scale_coef"] = self.scale_columns
        return lengths if self.centre is None else {**lengths, "coef": len(self.centre)}

    @property
    def size(self) -> int:
        """The vector's length."""
        return sum(self._lengths.values())

    @property
    def ranges(self) -> np.ndarray:
        """Rows of lower bounds, upper bounds and least precisions."""
        table = [self.prior.fields()[name].search_axis[1:] for name in self._lengths]
        return np.repeat(np.array(table, self.unit.dtype), list(self._lengths.values()), axis=0).T

    def uncentred(self, x: Array) -> Array:
        """x, with the intercept moved to where the covariates are 0."""
        names = self.prior.unknown
        if self.centre is None or self.prior.centre_name not in names:
            return x
        moved = jnp.sum(self.centre * x[-len(self.centre) :])
        return x.at[names.index(self.prior.centre_name)].add(-moved)

    def effects(self, moves: Array, units: Units) -> Array:
        """How each row of `moves` shifts the scalar fields, then each observed unit's centre."""
        names = self.prior.unknown
        scalars = moves[:, : len(names) + self.scale_columns]
        if self.centre is None or units.covariates is None:
            return scalars
        centres = matmul(moves[:, -len(self.centre) :], (units.covariates - self.centre).T)
        if self.prior.centre_name in names:
            centres += scalars[:, names.index(self.prior.centre_name), None]
        return jnp.hstack([scalars, jnp.where(units.data.observed, centres, 0)])

    def _named(self, uncentred: Array) -> dict[str, Array]:
        fields, start = {}, 0
        for name, length in self._lengths.items():
            field, part = self.prior.fields()[name], uncentred[start : (start := start + length)]
            fields[name] = field.search_axis.to_field(part if field.ndim else part[0], self)
        return fields

    def fields(self, x: Array) -> dict[str, Array]:
        """The estimated fields at x, by name."""
        return self._named(self.uncentred(x))

    def filled(self, x: Array) -> Any:
        """The prior at x."""
        return self.prior._replace(**self.fields(x))

    def wald_limits(self, x: Array, root: Array, tail: Array, pooled: Array) -> Intervals:
        """Limits along the axes, cut to their ranges. The covariance of x is rootᵀ · root."""
        x, (lower, upper, _) = self.uncentred(x), self.ranges
        sd = jnp.linalg.norm(jax.vmap(self.uncentred)(root), axis=0)
        margin = jnp.where(pooled, -ndtri(tail) * sd, jnp.inf)
        ends = [self._named(jnp.clip(end, lower, upper)) for end in (x - margin, x + margin)]
        return {name: (v, ends[0][name], ends[1][name]) for name, v in self._named(x).items()}
