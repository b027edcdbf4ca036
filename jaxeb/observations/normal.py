"""Estimates with standard errors, which are known if the estimates are `Normal`."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.host import HostNormal
from jaxeb.distributions.normal import Gaussian
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.observations.base import Observation

_FLOAT32_MAX_RATIO = 1e5


class Estimates(Observation):
    """Estimates `y` with standard errors `se`, whose errors do not depend on θ."""

    y: Array
    se: Array

    heavy_tailed_prior: ClassVar[str] = "ScaleMixturePrior"

    @property
    def raw(self) -> Array:
        """The estimates `y`."""
        return self.y

    @property
    def log_precision(self) -> Array:
        return jnp.log(self.se)

    @property
    def _informative(self) -> Array:
        return self.se != jnp.inf

    def _value_checks(self) -> list[Check]:
        ignored = ~self.observed
        mask_it = "Leave a missing unit out with `where=`."
        checks = [
            Check("y", ignored | jnp.isfinite(self.y), f"it must be finite. {mask_it}", self.y),
            Check(
                "se",
                ignored | (self.se > 0),
                f"it must be positive. For an exact value give a tiny one. {mask_it}",
                self.se,
            ),
        ]
        return checks + self.precision_checks(jnp.abs(self.y))

    def precision_checks(self, size: Array) -> list[Check]:
        return [float32_check(size, self.se, self.observed)] if self.dtype == jnp.float32 else []

    def normal_approximation(self) -> tuple[Array, Array]:
        return self.y, self.se

    def stabilised(self) -> tuple[Array, Array]:
        return self.y, self.se

    def from_stabilised(self, estimate: Any, se: Any) -> dict[str, Any]:
        return {"y": estimate, "se": se}

    def host_noise(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(self.se) ** 2


class Normal(Estimates, stored_as="Normal"):
    """Estimates yᵢ ~ N(θᵢ, seᵢ²), with known standard errors.

    Args:
        y: The estimates, of shape `(..., k)`. Leading axes are independent datasets.
        se: Their standard errors, not variances. `inf` marks a unit as unobserved.
        where: A boolean mask. Units where it is false are unobserved, and may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.Normal([1.2, float("nan"), 0.4], se=0.5, where=[True, False, True]).observed
        Array([ True, False,  True], dtype=bool)
    """

    # Where `se` was worked out from the estimate, what it would be with no effect. That does not
    # move with the noise, so a trend in precision follows it.
    _null_se: Array | None = dataclasses.field(default=None, init=False, kw_only=True)

    def __init__(self, y: ArrayLike, *, se: ArrayLike, where: ArrayLike | None = None) -> None:
        self._store(where, y=y, se=se)

    @property
    def log_precision(self) -> Array:
        return jnp.log(self.se if self._null_se is None else self._null_se)

    @property
    def is_mergeable(self) -> bool:
        return self._null_se is None

    def log_density(self, theta: Array) -> Array:
        return -0.5 * ((self.y - theta) / self.se) ** 2 - jnp.log(self.se) - HALF_LOG_TWO_PI

    def sample(self, key: Array, theta: Array) -> Array:
        return theta + self.se * jax.random.normal(key, self.shape, self.dtype)

    def host_threshold(self, value: np.ndarray) -> HostNormal:
        return HostNormal(value, np.asarray(self.se))

    def raw_distribution(self) -> Distribution:
        return Affine(Gaussian(jnp.zeros_like(self.y), jnp.ones_like(self.y)), self.y, self.se)


def float32_check(size: Array, se: Array, observed: Array) -> Check:
    """Refuse datasets in which rounding to float32 would swamp the standard errors."""
    votes = jnp.where(observed, jnp.where(size > _FLOAT32_MAX_RATIO * se, 1.0, -1.0), 0.0)
    return Check(
        "y",
        jnp.sum(votes, axis=-1) <= 0,
        "the median |y|/se is over 1e5, which float32 cannot hold. Subtract a constant from `y`, "
        'or pass float64 after `jax.config.update("jax_enable_x64", True)`.',
    )
