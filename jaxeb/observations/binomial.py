"""Successes out of a known number of trials."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import LEAST_SHAPE, ExactLimits, LogGammaOrLogitBeta, Unlinked
from jaxeb.distributions.host import HostGammaOrBeta
from jaxeb.numerics.incomplete import relative_logs
from jaxeb.numerics.sampling import binomial
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.stirling import log_binomial
from jaxeb.observations.base import Observation


class Binomial(Observation, stored_as="Binomial"):
    """Successes ~ Binomial(trialsᵢ, θᵢ), where θ is a probability.

    Args:
        successes: Shape `(..., k)`. They need not be whole numbers, but are not proportions.
        trials: How many there could have been. 0 marks a unit as unobserved.
        where: A boolean mask. Units where it is false are unobserved, and may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.Binomial([3, 0, 10], trials=[4, 5, 20]).raw
        Array([0.75, 0.  , 0.5 ], dtype=float32)
    """

    successes: Array
    trials: Array

    domain: ClassVar[str] = "probability"
    theta_name: ClassVar[str] = "proportion"

    def __init__(
        self, successes: ArrayLike, *, trials: ArrayLike, where: ArrayLike | None = None
    ) -> None:
        self._store(where, successes=successes, trials=trials)

    @property
    def raw(self) -> Array:
        """The proportions `successes / trials`."""
        return self.successes / self.trials

    @property
    def failures(self) -> Array:
        """`trials − successes`."""
        return self.trials - self.successes

    @property
    def count_size(self) -> Array:
        return self.trials

    @property
    def log_precision(self) -> Array:
        return jnp.log(self.trials)

    @property
    def _informative(self) -> Array:
        return self.trials != 0

    def _value_checks(self) -> list[Check]:
        possible = ~self._unmasked | ~(self.successes > self.trials)
        return [
            self._non_negative("successes"),
            self._non_negative("trials"),
            Check(
                "successes",
                possible,
                "it is more than its `trials`. Are the two swapped?",
                self.successes,
            ),
            self._not_proportions(),
            self._failures_are_held(),
        ]

    def _not_proportions(self) -> Check:
        successes = jnp.where(self.observed, self.successes, 0)
        fractional = (successes > 0) & (successes < 1) & (self.trials >= 2)
        fractional &= jnp.sum(self.observed, axis=-1, keepdims=True) > 1
        return Check(
            "successes",
            ~fractional | (jnp.max(successes, axis=-1, keepdims=True) > 1),
            "none is above 1, so they look like proportions. Multiply them by `trials`.",
            self.successes,
        )

    def _failures_are_held(self) -> Check:
        rounding = jnp.finfo(self.dtype).eps * self.trials
        lost = (
            (rounding > 2) & (16 * rounding**2 > self.failures) & (self.failures < self.trials / 4)
        )
        return Check(
            "successes",
            ~(self.observed & lost),
            f"it is so near its `trials` that {self.dtype} loses the failures. Count the failures "
            'instead, or pass float64 after `jax.config.update("jax_enable_x64", True)`.',
            self.successes,
        )

    def log_density(self, theta: Array) -> Array:
        return log_binomial(self.successes, self.failures, theta, 1 - theta)

    def log_density_on_link(self, z: Array) -> Array:
        """Measured from near its peak, it is quick and keeps its digits."""
        a, b = self.successes + 0.5, self.failures + 0.5
        at_peak = log_binomial(self.successes, self.failures, a / (a + b), b / (a + b))
        density, log_p, log_q = relative_logs(z - jnp.log(a / b), a, b)
        return at_peak + (density - (log_p + log_q) / 2)

    def normal_approximation(self) -> tuple[Array, Array]:
        a, b = self.successes + 0.5, self.failures + 0.5
        return jnp.log(a / b), jnp.sqrt(1 / a + 1 / b)

    @property
    def is_mergeable(self) -> bool:
        return True

    def stabilised(self) -> tuple[Array, Array]:
        angle = jnp.arctan2(jnp.sqrt(self.successes), jnp.sqrt(self.failures))
        # A stand-in's successes are rounded, which must not disturb its failures.
        held = jnp.finfo(self.dtype).eps * self.successes < 1e-3 * jnp.sqrt(self.failures + 1)
        return jnp.where(held, 2 * angle, jnp.nan), self.trials**-0.5

    def from_stabilised(self, estimate: Any, se: Any) -> dict[str, Any]:
        share = estimate.__array_namespace__().sin(estimate / 2) ** 2
        return {"successes": share * se**-2, "trials": se**-2}

    def sample(self, key: Array, theta: Array) -> Array:
        return binomial(key, self.trials, jnp.broadcast_to(theta, self.shape))

    def widen(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        known = self.observed & ~jnp.isnan(lower)
        return jnp.where(known & (self.successes == 0), 0, lower), jnp.where(
            known & (self.failures == 0), 1, upper
        )

    def host_threshold(self, value: np.ndarray) -> HostGammaOrBeta:
        failures = np.asarray(self.trials) - value
        a, b = np.where(value > -1, value + 1, 1), np.where(failures > 0, failures, 1)
        return HostGammaOrBeta(np.log(a / b), a, b)

    def host_noise(self, theta: np.ndarray) -> np.ndarray:
        return 1 / (np.asarray(self.trials) * theta * (1 - theta))

    def raw_distribution(self) -> Distribution:
        """Clopper and Pearson's limits."""
        beta = lambda a, b: LogGammaOrLogitBeta(jnp.log(a / b), a, b)
        lower = beta(self.successes + LEAST_SHAPE, self.failures + 1)
        upper = beta(self.successes + 1, self.failures + LEAST_SHAPE)
        sd = safe_sqrt(self.raw * self.failures) / self.trials
        return Unlinked(ExactLimits(lower, upper), self.raw, sd, self.link)
