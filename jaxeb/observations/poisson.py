"""Counts of events."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import LEAST_SHAPE, ExactLimits, LogGammaOrLogitBeta, Unlinked
from jaxeb.distributions.host import HUGE, HostGammaOrBeta
from jaxeb.numerics.sampling import poisson
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.stirling import log_poisson
from jaxeb.observations.base import Observation


class Poisson(Observation, stored_as="Poisson"):
    """Counts ~ Poisson(exposureᵢ · θᵢ), where θ is a rate.

    Args:
        counts: The events, of shape `(..., k)`. They need not be whole numbers.
        exposure: The people, time or trials at risk. 0 marks a unit as unobserved.
        where: A boolean mask. Units where it is false are unobserved, and may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.Poisson([3, 0, 10], exposure=[2.0, 1.0, 4.0]).raw
        Array([1.5, 0. , 2.5], dtype=float32)
    """

    counts: Array
    exposure: Array

    domain: ClassVar[str] = "positive"
    theta_name: ClassVar[str] = "rate"

    def __init__(
        self, counts: ArrayLike, *, exposure: ArrayLike = 1, where: ArrayLike | None = None
    ) -> None:
        self._store(where, counts=counts, exposure=exposure)

    @property
    def raw(self) -> Array:
        """The rates `counts / exposure`."""
        return self.counts / self.exposure

    @property
    def count_size(self) -> Array:
        return self.exposure

    @property
    def _informative(self) -> Array:
        return self.exposure != 0

    def _value_checks(self) -> list[Check]:
        possible = ~self._unmasked | self._informative | ~(self.counts > 0)
        return [
            self._non_negative("counts"),
            self._non_negative("exposure"),
            Check(
                "counts",
                possible,
                "its `exposure` is 0. Correct one, or mask it with `where=`.",
                self.counts,
            ),
        ]

    def log_density(self, theta: Array) -> Array:
        return log_poisson(self.counts, self.exposure * theta)

    def normal_approximation(self) -> tuple[Array, Array]:
        return jnp.log((self.counts + 0.5) / self.exposure), 1 / jnp.sqrt(self.counts + 0.5)

    def sample(self, key: Array, theta: Array) -> Array:
        return poisson(key, jnp.broadcast_to(self.exposure * theta, self.shape))

    def widen(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return jnp.where(self.observed & (self.counts == 0) & ~jnp.isnan(lower), 0, lower), upper

    def host_threshold(self, value: np.ndarray) -> HostGammaOrBeta:
        shape = np.where(value > -1, value + 1, 1)
        return HostGammaOrBeta(np.log(shape / np.asarray(self.exposure)), shape, HUGE)

    def host_noise(self, theta: np.ndarray) -> np.ndarray:
        return 1 / (np.asarray(self.exposure) * theta)

    def raw_distribution(self) -> Distribution:
        """Garwood's limits."""
        gamma = lambda shape: LogGammaOrLogitBeta(jnp.log(shape / self.exposure), shape)
        limits = ExactLimits(gamma(self.counts + LEAST_SHAPE), gamma(self.counts + 1))
        return Unlinked(limits, self.raw, safe_sqrt(self.counts) / self.exposure, self.link)
