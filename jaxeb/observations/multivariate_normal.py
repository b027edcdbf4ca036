"""Vectors of normal estimates with known covariances."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type, shape_of
from jaxeb.core.checks import Check
from jaxeb.core.frames import aligned_labels, column_names
from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.normal import Gaussian
from jaxeb.numerics.factors import cholesky, transform
from jaxeb.numerics.linalg import diagonal
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import float32_check
from jaxeb.runtime.arrays import Shape, is_traced, rearranged
from jaxeb.runtime.promotion import promoting

MAX_DIMENSION = 32
_USELESS = 1e7  # times the variance of a coordinate's estimates


class MultivariateNormal(Observation, stored_as="MultivariateNormal"):
    """Vectors yᵢ ~ N(θᵢ, covᵢ), with known covariances and at most 32 coordinates.

    Args:
        y: The estimates, of shape `(..., k, d)`. Leading axes are independent datasets.
        cov: Their positive definite covariances: `(..., k, d, d)`, or one `(d, d)` for all. A unit
            whose variances are all `inf` is unobserved.
        se: In place of `cov`, their standard errors, which broadcast to `y`.
        correlation: With `se`, the errors' correlations, shaped as `cov`. By default they are 0.
        where: A boolean mask of shape `(..., k)` for whole units, or `(..., k, d)` for single
            coordinates. What it leaves out may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.MultivariateNormal([[1, 2], [0, 1], [3, 2]], cov=[[1.0, 0.5], [0.5, 2.0]]).shape
        (3,)
    """

    y: Array
    cov: Array
    _present: Array | None = dataclasses.field(default=None, init=False, kw_only=True)

    event_ndim: ClassVar[int] = 1

    def __init__(
        self,
        y: ArrayLike,
        *,
        cov: ArrayLike | None = None,
        se: ArrayLike | None = None,
        correlation: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        shape = shape_of("y", y)
        if len(shape) < 2:
            raise ValueError(
                f"`y` has shape {shape}. Give a row per unit, (..., k, d); for one, `y[None]`."
            )
        if (cov is None) == (se is None) or (se is None and correlation is not None):
            raise ValueError("Give either `cov`, or `se` with any `correlation`.")
        present = None
        if where is not None and len(shape_of("where", where)) == len(shape):
            aligned_labels({}, y=(y, 1), where=(where, 1))
            present, where = where, None
        if se is not None:
            cov = _from_errors(y, se, correlation, present)
        assert cov is not None
        require_square(cov, shape[-1])
        self._store(where, y=y, cov=cov, _present=present)
        vars(self)["_columns"] = column_names(y)

    def _field_shape(self, name: str, first: Shape) -> Shape:
        return (*first, first[-1]) if name == "cov" else first

    @property
    def raw(self) -> Array:
        """The estimates `y`."""
        return self.y

    @property
    def entries_observed(self) -> Array:
        return super().entries_observed & (True if self._present is None else self._present > 0.5)

    @property
    def _informative(self) -> Array:
        if self._present is None:
            return ~unbounded(self.cov)
        return ~unbounded(self.cov) & (self._present > 0.5).any(axis=-1)

    @property
    def log_likelihood_excess(self) -> Array | float:
        if self._present is None:
            return 0.0
        heights = -jnp.log(diagonal(self.cov)) / 2 - HALF_LOG_TWO_PI
        return jnp.sum(jnp.where(self._present > 0.5, 0, heights), axis=-1)

    def _filled(self, y: Array | float, variance: Array | float) -> Self:
        """A copy in which each missing coordinate is an independent estimate like this."""
        if self._present is None:
            return self
        present, identity = self._present > 0.5, jnp.eye(self.y.shape[-1], dtype=self.dtype)
        both = present[..., None] & present[..., None, :]
        return self._replace(
            y=jnp.where(present, self.y, y), cov=jnp.where(both, self.cov, variance * identity)
        )

    def _value_checks(self) -> list[Check]:
        ignored, self = ~self.observed, self._filled(0.0, 1.0)
        variances, mask_it = diagonal(self.cov), "Leave what is missing out with `where=`."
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
        if self._present is not None:
            # A missing coordinate becomes a typical estimate that is far too noisy to matter.
            plain = lax.stop_gradient(cleaned._filled(0.0, 0.0))
            present = Weighting(((self._present > 0.5) & keep[..., None]).mT)
            typical = present.average(plain.y.mT)[..., None, :]
            sizes = present.average((plain.y**2 + diagonal(plain.cov)).mT - typical.mT**2)
            sizes = jnp.maximum(sizes, present.average(diagonal(plain.cov).mT))
            sizes = jnp.where(sizes > 0, sizes, jnp.max(sizes, axis=-1, keepdims=True) + 1)
            cleaned = cleaned._filled(typical, _USELESS * sizes[..., None, None, :])
        symmetric = cleaned.cov / 2 + cleaned.cov.mT / 2
        return cleaned._replace(cov=jnp.where(keep[..., None, None], symmetric, identity))

    def sample(self, key: Array, theta: Array) -> Array:
        return theta + correlated_noise(key, self.only(self.observed).cov, self.y.shape)

    def raw_distribution(self) -> Distribution:
        se = jnp.sqrt(diagonal(self.cov))
        correlation = self.cov / se[..., None] / se[..., None, :]
        return Affine(_Correlated(jnp.zeros_like(se), jnp.ones_like(se), correlation), self.y, se)


def _from_errors(y: Any, se: Any, correlation: Any, present: Any) -> Array:
    """Covariances from standard errors and correlations."""
    shape, dtype = shape_of("y", y), float_type(y, se)
    aligned_labels({}, y=(y, 1), se=(se, 1))
    correlation = np.eye(shape[-1]) if correlation is None else correlation
    require_square(correlation, shape[-1], "correlation")
    se = broadcast("se", as_float("se", se, dtype), shape)
    correlation = as_float("correlation", correlation, dtype)
    if not is_traced(correlation) and np.any(
        np.abs(np.diagonal(correlation, 0, -2, -1) - 1) > 1e-3
    ):
        raise ValueError("`correlation` must have 1 on its diagonal. Pass covariances as `cov=`.")
    if present is not None:
        present = broadcast("where", as_float("where", present, dtype), shape)
        se = rearranged(lambda xp, x, kept: xp.where(kept > 0.5, x, 1), se, present, size=se.size)

    def product(xp: Any, se: Any, correlation: Any) -> Any:
        variances = se * xp.abs(se)  # a negative one is then refused
        with np.errstate(invalid="ignore"):
            cov = se[..., None] * correlation * se[..., None, :]
        return xp.where(np.eye(shape[-1], dtype=bool), variances[..., None], cov)

    return promoting(rearranged)(product, se, correlation, size=se.size)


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


def require_square(cov: ArrayLike, size: int, name: str = "cov") -> None:
    """Refuse what is too large, or would broadcast to a matrix that the user did not mean."""
    if size > MAX_DIMENSION:
        raise ValueError(
            f"`{name}` would be for {size} coordinates; the limit is {MAX_DIMENSION}. Units go "
            "along the axis before the last, (..., k, d). Fit larger vectors in blocks."
        )
    if (shape := shape_of(name, cov))[-2:] != (size, size):
        raise ValueError(
            f"`{name}` has shape {shape}, but must end in ({size}, {size}). For independent "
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
