"""Each component's likelihood and posterior for each unit. Units run along the last axis."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import Pytree
from jaxeb.numerics.linalg import diagonal, inverse_cholesky, matmul
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.observations.multivariate_normal import MultivariateNormal


class Evidence(Pytree):
    """Cleaned units' data, in each coordinate's `unit`. It has a row for each unit.

    Attributes:
        precision: The inverse of the errors' covariance.
        pull: That times the estimates.
        null_height: The log likelihood of no effect.
    """

    precision: Array
    pull: Array
    null_height: Array

    @classmethod
    def of(cls, data: MultivariateNormal, unit: Array) -> Self:
        """An unobserved unit has no precision."""
        root = inverse_cholesky(data.cov / unit / unit[:, None]) * data.observed[:, None, None]
        z = matmul(root, (data.y / unit)[..., None])
        sizes = jnp.where(data.observed[:, None], diagonal(root), 1) / unit
        height = jnp.sum(jnp.log(sizes) - z[..., 0] ** 2 / 2 - HALF_LOG_TWO_PI, axis=-1)
        return cls(matmul(root.mT, root), matmul(root.mT, z)[..., 0], height)


class Conditionals(NamedTuple):
    """The posteriors under components θ = Fz, for standard normal z.

    Attributes:
        gains: Their log likelihoods less that of no effect, `(m, k)`.
        loadings: Of shape `(r, m, d, k)`. θ is their sum, each times a normal with variance 1.
        scores: Those normals' means, of shape `(r, m, 1, k)`.
    """

    gains: Array
    loadings: Array
    scores: Array

    @classmethod
    def of(cls, factors: Array, evidence: Evidence) -> Self:
        """Cholesky's method on I + FᵀPF, written out so that it runs along the units."""
        count, size, rank = factors.shape
        matrix = jnp.einsum(
            "mar,mbs,kab->mrsk", factors, factors, evidence.precision, precision="highest"
        )
        pulls = matmul(factors.mT.reshape(-1, size), evidence.pull.T).reshape(count, rank, 1, -1)
        rest = jnp.broadcast_to(factors.mT[..., None], (count, rank, size, pulls.shape[-1]))
        gains, loadings, scores = jnp.zeros((), factors.dtype), [], []
        for _ in range(rank):
            pivot = 1 + jnp.maximum(matrix[:, :1, 0], 0)
            column, sd = (matrix[:, 1:, 0] / pivot)[:, :, None], jnp.sqrt(pivot)
            scores.append(pulls[:, 0] / sd)
            loadings.append(rest[:, 0] / sd)
            gains += (scores[-1][:, 0] ** 2 - jnp.log(pivot[:, 0])) / 2
            matrix = matrix[:, 1:, 1:] - column * matrix[:, None, 1:, 0]
            pulls, rest = (x[:, 1:] - column * x[:, :1] for x in (pulls, rest))
        return cls(gains, jnp.stack(loadings), jnp.stack(scores))

    @property
    def means(self) -> Array:
        """Of shape `(m, d, k)`."""
        return jnp.sum(self.loadings * self.scores, axis=0)

    @property
    def variances(self) -> Array:
        """Likewise."""
        return jnp.sum(self.loadings**2, axis=0)


def gains(factors: tuple[Array, ...], evidence: Evidence) -> Array:
    """Each component's, with no effect first."""
    found = [Conditionals.of(group, evidence).gains for group in factors]
    return jnp.concatenate([jnp.zeros_like(found[0][:1]), *found])
