"""A mixture of normals around 0, whose covariances are a few patterns at many sizes."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.distributions.mixture import draw_index
from jaxeb.model.fields import NOT_NEGATIVE, declared
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.observations.base import Observation
from jaxeb.observations.multivariate_normal import MultivariateNormal
from jaxeb.runtime.arrays import Shape


class CovarianceMixturePrior(Prior, stored_as="CovarianceMixturePrior"):
    """What `AdaptivePrior` is for vectors, and so what such a fit's `prior` holds.

    Attributes:
        directions: Each row u is a pattern with covariance uuᵀ. They are each coordinate alone,
            an effect that all share, and as many more as there are coordinates, found in the data.
        roots: Each F is a pattern with covariance FFᵀ: independent effects, effects with a
            correlation of ½, and the covariance of the largest effects.
        scales: Each pattern is tried with its sds multiplied by each of these.
        weights: First that of no effect at all. Then each direction's and each root's, by scale.
    """

    directions: Array | None = declared(ndim=2, estimated=False)
    roots: Array | None = declared(ndim=3, estimated=False)
    scales: Array | None = declared(NOT_NEGATIVE, ndim=1, estimated=False)
    weights: Array | None = declared(NOT_NEGATIVE, ndim=1)

    observation: ClassVar[type[Observation]] = MultivariateNormal
    methods: ClassVar[tuple[str, ...]] = ("map",)
    has_density: ClassVar[bool] = False

    @property
    def learns_shape(self) -> bool:
        return self.weights is None

    @property
    def shown(self) -> dict[str, Array]:
        """The shares of units that have each kind of effect."""
        if self.weights is None:
            return {}
        size, scales = self.given["roots"].shape[-1], self.given["scales"].shape[-1]
        ends = 1 + scales * np.array([0, size, size + 1, 2 * size + 1])
        parts = np.split(np.asarray(self.weights), ends, axis=-1)
        kinds = ("null", "one_coordinate", "shared", "other_direction", "full")
        return {kind: part.sum(axis=-1) for kind, part in zip(kinds, parts, strict=True)}

    def matched_to(self, units: Units) -> Self:
        size = units.data.raw.shape[-1]
        if self.directions is not None and self.directions.shape[-1] != size:
            raise ValueError(
                f"`data` has {size} coordinates, but the prior has {self.directions.shape[-1]}."
            )
        return super().matched_to(units)

    def factors(self) -> tuple[Array, Array]:
        """The roots of the components after the first: `(m, d, 1)` and `(n, d, d)`."""
        scales = self.given["scales"][:, None, None]
        sized = lambda x: (x[:, None] * scales).reshape(-1, *x.shape[1:])
        return sized(self.given["directions"][..., None]), sized(self.given["roots"])

    def sample(self, key: Array, shape: Shape) -> Array:
        (choice, key), (thin, full) = jax.random.split(key), self.factors()
        size = full.shape[-1]
        roots = jnp.concatenate([jnp.pad(thin, ((1, 0), (0, 0), (0, size - 1))), full])
        noise = jax.random.normal(key, (*shape, size, 1), full.dtype)
        return matmul(roots[draw_index(choice, self.given["weights"], shape)], noise)[..., 0]
