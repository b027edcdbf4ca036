"""The beta prior for binomial probabilities."""

from typing import ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.distributions.links import LOGIT
from jaxeb.families.linked.pair import Pair
from jaxeb.families.linked.prior import LinkedPrior, PairLearner, declared_centre
from jaxeb.model.fields import SPREAD, declared
from jaxeb.model.learner import register
from jaxeb.model.terms import TermFields
from jaxeb.numerics.stirling import negative_binomial_kernel, poisson_constant, rising_derivatives
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.observations.binomial import Binomial


@jax.jit  # the residual check calls it directly
def _shares(logit: Array) -> tuple[Array, Array]:
    """p and 1 − p, kept clear of 0."""
    limit = -2 * jnp.log(jnp.finfo(logit.dtype).eps)
    odds = jnp.exp(jnp.clip(logit, -limit, limit))
    q = 1 / (1 + odds)
    return odds * q, q


class BinomialBeta(Pair):
    """The beta-binomial: two negative binomial counts, given their sum.

    Attributes:
        logit: The prior's centre at a shift of 0.
    """

    successes: Array
    failures: Array
    logit: Array
    typical_logit: Array

    bounded: ClassVar[bool] = True

    @classmethod
    def of(cls, data: Binomial, centre: Array, weighting: Weighting) -> Self:
        successes, failures = (
            jnp.where(data.observed, x, 0) for x in (data.successes, data.failures)
        )
        return cls(successes, failures, centre, weighting.average(centre))

    @property
    def _trials(self) -> Array:
        return self.successes + self.failures

    def log_marginal_change(self, shift: Array, move: Array, spread: Array) -> Array:
        p, q = _shares(self.logit + shift + move)
        kernel = lambda count, share: negative_binomial_kernel(
            count, self._trials * share, spread / share
        )
        return kernel(self.successes, p) + kernel(self.failures, q)

    def log_marginal(self, shift: Array, spread: Array) -> Array:
        total = negative_binomial_kernel(self._trials, self._trials, spread)
        return self.log_marginal_change(shift, jnp.zeros_like(spread), spread) - total

    def constant(self, data: Binomial) -> Array:
        return (
            poisson_constant(self.successes)
            + poisson_constant(self.failures)
            - poisson_constant(self._trials)
        )

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        p, q = _shares(self.logit + shift)
        up, down = (
            rising_derivatives(self.successes, spread / p),
            rising_derivatives(self.failures, spread / q),
        )
        score = q * up[0] - p * down[0]
        return score, q * q * up[1] + p * p * down[1] + (p - q) * score

    def link_variance(self, shift: Array, spread: Array) -> Array:
        p, q = _shares(self.logit + shift)
        return spread / (p * q)

    def link_noise(self, shift: Array) -> Array:
        p, q = _shares(self.logit + shift)
        return 1 / (1 + self._trials * p * q)

    def finest_spread(self, shift: Array) -> Array:
        p, q = _shares(self.typical_logit + jnp.mean(shift))
        return jnp.minimum(1 / jnp.max(self._trials, initial=1), p * q / 20)

    def extreme(self, weighting: Weighting) -> Array:
        return jnp.where(
            weighting.total(self.successes) > 0, weighting.total(self.failures) == 0, -1
        )

    def is_interior(self) -> Array:
        return jnp.minimum(self.successes, self.failures) > 0

    def log_spread_prior(self, typical: Array, spread: Array) -> Array:
        """(1 + ψ)⁻² on ψ = 1/a + 1/b, the gamma prior's dispersion when events are rare."""
        log_pq = LOGIT.log_slope(self.typical_logit + typical)
        return log_pq - 2 * jnp.logaddexp(log_pq, jnp.log(spread))

    def log_centre_prior(self, typical: Array) -> Array:
        """Beta(½, ½) on the mean."""
        logit = self.typical_logit + typical
        return logit / 2 - jax.nn.softplus(logit)

    def moments(self, shift: Array, spread: Array, anchor: Array) -> tuple[Array, Array]:
        on_prior, logit = self.shrinkage(shift, spread), self.logit + shift
        p = (jax.nn.sigmoid(logit) + self.successes * spread) * on_prior / anchor
        q = (jax.nn.sigmoid(-logit) + self.failures * spread) * on_prior
        return p, p * q * (spread / (1 + (self._trials + 1) * spread) / anchor)

    def unit(self, anchor: Array) -> Array:
        return jnp.ones_like(anchor)

    def summaries(self, mean: Array, sd: Array, anchor: Array) -> tuple[Array, Array]:
        return jnp.clip(mean * anchor, 0, 1), sd * anchor

    def shapes(self, shift: Array, spread: Array, anchor: Array) -> LogGammaOrLogitBeta:
        p, q = _shares(self.logit + shift)
        a, b = p / spread + self.successes, q / spread + self.failures
        return LogGammaOrLogitBeta(jnp.log(a / b), a, b)

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        return 1 / (1 + self._trials * spread)


class BetaPrior(LinkedPrior, stored_as="BetaPrior"):
    """θᵢ ~ Beta with logit mean logit(`mean`) + covariatesᵢ · coef + offsetᵢ, for `Binomial` data.

    A field left as `None` is estimated. A given field is fixed, and has one value per dataset.

    Args:
        mean: The probability where the covariates and offset are 0.
        dispersion: 1/(a + b), for Beta(a, b). 0 pools the units completely.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.Binomial([0, 4], trials=4)
        >>> print(eb.fit(data, eb.BetaPrior(mean=0.5, dispersion=0.25)).mean)
        [0.25 0.75]
    """

    mean: Array | None = declared_centre("probability")
    dispersion: Array | None = declared(SPREAD, domain="positive")

    observation: ClassVar[type[Observation]] = Binomial
    domain: ClassVar[str] = "probability"

    def __init__(
        self,
        *,
        mean: ArrayLike | None = None,
        dispersion: ArrayLike | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        self._store(mean=mean, dispersion=dispersion, **terms)

    @staticmethod
    def shapes(centre: Array, spread: Array) -> LogGammaOrLogitBeta:
        p, q = _shares(centre)
        return LogGammaOrLogitBeta(centre, p / spread, q / spread)


register(Binomial, BetaPrior, PairLearner(BinomialBeta))
