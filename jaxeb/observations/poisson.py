"""Counts of events."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import LEAST_SHAPE, ExactLimits, LogGammaOrLogitBeta, Unlinked
from jaxeb.distributions.host import HUGE, HostGammaOrBeta
from jaxeb.numerics.count_ranges import poisson_between
from jaxeb.numerics.incomplete import relative_logs
from jaxeb.numerics.sampling import poisson
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.stirling import log_poisson
from jaxeb.observations.base import Observation


class Poisson(Observation, stored_as="Poisson"):
    """Counts ~ Poisson(exposureᵢ · θᵢ), where θ is a rate.

    Args:
        counts: The events, of shape `(..., k)`. They need not be whole numbers.
        exposure: The people, time or trials at risk. 0 marks a unit as unobserved.
        at_most: For counts that are known only to lie in a range, such as suppressed cells: each
            is from `counts` to this, which may be `inf`. For an exact count, the two are equal.
        where: A boolean mask. Units where it is false are unobserved, and may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.Poisson([3, 0, 10], exposure=[2.0, 1.0, 4.0]).raw
        Array([1.5, 0. , 2.5], dtype=float32)
    """

    counts: Array
    exposure: Array
    at_most: Array | None = None

    domain: ClassVar[str] = "positive"
    theta_name: ClassVar[str] = "rate"

    def __init__(
        self,
        counts: ArrayLike,
        *,
        exposure: ArrayLike = 1,
        at_most: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        self._store(where, counts=counts, exposure=exposure, at_most=at_most)

    @property
    def raw(self) -> Array:
        """The rates `counts / exposure`, and NaN where a count is not exact."""
        rates = self.counts / self.exposure
        return rates if self.at_most is None else jnp.where(self.in_range, jnp.nan, rates)

    @property
    def in_range(self) -> Array:
        """Which counts are known only to lie in a range."""
        return self._highest > self.counts

    @property
    def _highest(self) -> Array:
        return self.counts if self.at_most is None else self.at_most

    @property
    def _typical(self) -> Array:
        """Each count, or one near the middle of its range."""
        if self.at_most is None:
            return self.counts
        return (self.counts + jnp.minimum(self.at_most, 2 * self.counts + 20)) / 2

    @property
    def upper_end(self) -> Array | None:
        return self.at_most

    @property
    def log_precision(self) -> Array:
        return jnp.log(self.exposure)

    @property
    def count_size(self) -> Array:
        return self.exposure

    @property
    def _informative(self) -> Array:
        if self.at_most is None:
            return self.exposure != 0
        return (self.exposure != 0) & ((self.counts != 0) | (self.at_most != jnp.inf))

    def _value_checks(self) -> list[Check]:
        possible = ~self._unmasked | self._informative | ~(self.counts > 0)
        checks = [
            self._non_negative("counts"),
            self._non_negative("exposure"),
            Check(
                "counts",
                possible,
                "its `exposure` is 0. Correct one, or mask it with `where=`.",
                self.counts,
            ),
        ]
        if self.at_most is not None:
            ordered = ~self.observed | (self.at_most >= self.counts)
            message = "it must be `counts` or more. For an exact count, give the count itself."
            checks.append(Check("at_most", ordered, message, self.at_most))
        return checks

    def log_density(self, theta: Array) -> Array:
        mean = self.exposure * theta
        exact = log_poisson(self.counts, mean)
        if self.at_most is None:
            return exact
        log_mean = jnp.log(jnp.where(mean > 0, mean, 1))
        ranged = poisson_between(log_mean, self.counts, self.at_most)[0]
        return jnp.where(self.in_range & (mean > 0), ranged, exact)

    def log_density_on_link(self, z: Array) -> Array:
        """Measured from near its peak, it is quick and keeps its digits."""
        near = self.counts + 0.5
        density, gap, _ = relative_logs(z - jnp.log(near / self.exposure), near, None)
        exact = log_poisson(self.counts, near) + (density - gap / 2)
        if self.at_most is None:
            return exact
        ranged = poisson_between(z + jnp.log(self.exposure), self.counts, self.at_most)[0]
        return jnp.where(self.in_range, ranged, exact)

    def normal_approximation(self) -> tuple[Array, Array]:
        count = self._typical + 0.5
        estimate, se = jnp.log(count / self.exposure), 1 / jnp.sqrt(count)
        if self.at_most is None:
            return estimate, se
        return estimate, jnp.hypot(se, (self._typical - self.counts) / (2 * count))

    @property
    def is_mergeable(self) -> bool:
        return self.at_most is None

    def stabilised(self) -> tuple[Array, Array]:
        return 2 * jnp.sqrt(self.counts / self.exposure), self.exposure**-0.5

    def from_stabilised(self, estimate: Any, se: Any) -> dict[str, Any]:
        return {"counts": (estimate / se / 2) ** 2, "exposure": se**-2}

    def sample(self, key: Array, theta: Array) -> Array:
        if self.at_most is not None:
            raise ValueError(
                "Counts with `at_most` can't be simulated, since the rule that hides them is not "
                "known. Simulate exact counts, and hide them inside your own rule."
            )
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
        highest, typical = jnp.minimum(self._highest, 1e15), self._typical
        limits = ExactLimits(gamma(self.counts + LEAST_SHAPE), gamma(highest + 1))
        moments = typical / self.exposure, safe_sqrt(typical) / self.exposure
        return Unlinked(limits, *moments, self.link)
