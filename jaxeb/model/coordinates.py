"""A prior's estimated fields as a vector that an optimiser can move freely."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.distributions.links import LINKS, Link
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import average, matmul


class Coordinates(Pytree):
    """Lays a prior's estimated fields out as one unconstrained vector: scalars, then `coef`.

    Attributes:
        centre: The covariates' means. The vector holds the intercept at them, not at 0.
    """

    prior: Prior
    centre: Array | None
    names: tuple[str, ...] = static()

    @classmethod
    def of(cls, prior: Prior, units: Units) -> Self:
        """The coordinates for the fields of `prior` that are None."""
        names = prior.free
        if units.covariates is None or "coef" in prior.given:
            return cls(prior, None, names)
        return cls(
            prior, lax.stop_gradient(average(units.covariates.T, units.data.observed)), names
        )

    @property
    def size(self) -> int:
        """The vector's length."""
        return len(self.names) + (0 if self.centre is None else len(self.centre))

    def link(self, name: str) -> Link:
        """The link that frees a field."""
        return LINKS[self.prior.field_domains.get(name, "real")]

    def linked(self, x: Array) -> Array:
        """The fields on their links' scales."""
        if self.centre is None or self.prior.centre_name not in self.names:
            return x
        return x.at[self.names.index(self.prior.centre_name)].add(
            -jnp.sum(self.centre * x[len(self.names) :])
        )

    def effects(self, moves: Array, units: Units) -> Array:
        """How each row of `moves` shifts the scalar fields, then each observed unit's centre."""
        scalars = moves[:, : len(self.names)]
        if self.centre is None or units.covariates is None:
            return scalars
        centres = matmul(moves[:, len(self.names) :], (units.covariates - self.centre).T)
        if self.prior.centre_name in self.names:
            centres += scalars[:, self.names.index(self.prior.centre_name), None]
        return jnp.hstack([scalars, jnp.where(units.data.observed, centres, 0)])

    def fields(self, linked: Array) -> dict[str, Array]:
        """The estimated fields, by name."""
        fields = {name: self.link(name).inverse(linked[j]) for j, name in enumerate(self.names)}
        return fields if self.centre is None else {**fields, "coef": linked[len(self.names) :]}

    def filled(self, x: Array) -> Prior:
        """The prior at x."""
        return self.prior._replace(**self.fields(self.linked(x)))
