"""Vectors of normal estimates with known covariances."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, shape_of
from jaxeb.core.checks import Check
from jaxeb.core.frames import column_names
from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.normal import Gaussian
from jaxeb.numerics.factors import cholesky, transform
from jaxeb.numerics.linalg import diagonal
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import float32_check
from jaxeb.runtime.arrays import Shape

MAX_DIMENSION = 32


class MultivariateNormal(Observation, stored_as="MultivariateNormal"):
    """Vectors yᵢ ~ N(θᵢ, covᵢ), with known covariances and at most 32 coordinates.

    Args:
        y: The estimates, of shape `(..., k, d)`. Leading axes are independent datasets.
        cov: Their positive definite covariances: `(..., k, d, d)`, or one `(d, d)` for all. A unit
            whose variances are all `inf` is unobserved.
        where: A boolean mask of shape `(..., k)`. Units where it is false are unobserved, and may
            hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.MultivariateNormal([[1, 2], [0, 1], [3, 2]], cov=[[1.0, 0.5], [0.5, 2.0]]).shape
        (3,)
    """

    y: Array
    cov: Array

    event_ndim: ClassVar[int] = 1

    def __init__(self, y: ArrayLike, *, cov: ArrayLike, where: ArrayLike | None = None) -> None:
        shape = shape_of("y", y)
        if len(shape) < 2:
            raise ValueError(
                f"`y` has shape {shape}. Give a row per unit, (..., k, d); for one, `y[None]`."
            )
        require_square(cov, shape[-1])
        self._store(where, y=y, cov=cov)
        vars(self)["_columns"] = column_names(y)

    def _field_shape(self, name: str, first: Shape) -> Shape:
        return first if name == "y" else (*first, first[-1])

    @property
    def raw(self) -> Array:
        """The estimates `y`."""
        return self.y

    @property
    def _informative(self) -> Array:
        return ~unbounded(self.cov)

    def _value_checks(self) -> list[Check]:
        ignored, variances = ~self.observed, diagonal(self.cov)
        mask_it = (
            "Leave a missing unit out with `where=`. For one missing coordinate, give a typical "
            "`y` and a very large variance."
        )
        finite_y = ignored[..., None] | jnp.isfinite(self.y)
        checks = [
            Check("y", finite_y, f"it must be finite. {mask_it}", self.y),
            *covariance_checks(self.cov, ignored, mask_it, definite=True),
        ]
        if self.dtype == jnp.float32:
            ratio = jnp.max(jnp.abs(self.y) / jnp.sqrt(variances), axis=-1)
            checks.append(float32_check(ratio, jnp.ones_like(ratio), ~ignored))
        return checks

    def only(self, keep: Array) -> Self:
        cleaned, identity = super().only(keep), jnp.eye(self.y.shape[-1], dtype=self.dtype)
        symmetric = cleaned.cov / 2 + cleaned.cov.mT / 2
        return cleaned._replace(cov=jnp.where(keep[..., None, None], symmetric, identity))

    def sample(self, key: Array, theta: Array) -> Array:
        return theta + correlated_noise(key, self.only(self.observed).cov, self.y.shape)

    def raw_distribution(self) -> Distribution:
        se = jnp.sqrt(diagonal(self.cov))
        correlation = self.cov / se[..., None] / se[..., None, :]
        return Affine(_Correlated(jnp.zeros_like(se), jnp.ones_like(se), correlation), self.y, se)


class _Correlated(Gaussian):
    """Standard normal coordinates, which are drawn jointly."""

    correlation: Array

    def sample(self, key: Array) -> Array:
        return correlated_noise(key, self.correlation, self.mean.shape)


def correlated_noise(key: Array, cov: Array, shape: Shape) -> Array:
    """Draws from N(0, cov), as an array of this shape."""
    return transform(cholesky(cov)[0], jax.random.normal(key, shape, cov.dtype))


def unbounded(cov: Array) -> Array:
    """Which of the matrices have every variance infinite."""
    return jnp.min(diagonal(cov), axis=-1) == jnp.inf


def require_square(cov: ArrayLike, size: int) -> None:
    """Refuse what is too large, or would broadcast to a matrix that the user did not mean."""
    if size > MAX_DIMENSION:
        raise ValueError(
            f"`cov` would be for {size} coordinates; the limit is {MAX_DIMENSION}. Units go along "
            "the axis before the last, (..., k, d). Fit larger vectors in blocks of coordinates."
        )
    if (shape := shape_of("cov", cov))[-2:] != (size, size):
        raise ValueError(
            f"`cov` has shape {shape}, but must end in ({size}, {size}). For independent "
            f"coordinates, pass `variances[..., None] * np.eye({size})`."
        )


def covariance_checks(cov: Array, ignored: Array, remedy: str, definite: bool) -> list[Check]:
    """Require each matrix that is not `ignored` to be a covariance."""
    cov, skipped = lax.stop_gradient(cov), ignored[..., None, None]
    sd = jnp.sqrt(jnp.abs(diagonal(cov)))
    symmetric = jnp.abs(cov - cov.mT) <= 1e-3 * sd[..., None] * sd[..., None, :]
    root, unexplained = cholesky(cov / 2 + cov.mT / 2)
    ok = unexplained < 1e-4
    message = "its matrix must be positive semidefinite: check that correlations are within ±1."
    if definite:
        ok &= jnp.max(jnp.abs(root[..., -1]), axis=-1) > 0
        message = "its matrix must be positive definite. If it is singular, add to its diagonal."
    # Blaming the first entry makes the message name the matrix.
    ok = jnp.broadcast_to(ok[..., None, None], cov.shape)
    return [
        Check("cov", skipped | jnp.isfinite(cov), f"it must be finite. {remedy}", cov),
        Check("cov", skipped | symmetric, "its matrix must be symmetric, not a root.", cov),
        Check("cov", skipped | ok, message, cov),
    ]
