"""The gamma prior for Poisson rates."""

from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.distributions.links import LOG
from jaxeb.families.linked.pair import Pair
from jaxeb.families.linked.prior import LinkedPrior, PairLearner, declared_centre
from jaxeb.model.fields import SPREAD, declared
from jaxeb.model.learner import register
from jaxeb.model.terms import TermFields
from jaxeb.numerics.count_ranges import log_between
from jaxeb.numerics.special import expm1, log1p
from jaxeb.numerics.stirling import negative_binomial_kernel, poisson_constant
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.observations.poisson import Poisson
from jaxeb.runtime.loops import select


def _moderate_exp(x: Array) -> Array:
    """exp(x), capped where its square would soon overflow."""
    return jnp.exp(jnp.minimum(x, 0.4 * jnp.log(jnp.finfo(x.dtype).max)))


class PoissonGamma(Pair):
    """countsᵢ ~ negative binomial, with mean expectedᵢ · exp(shiftᵢ).

    Attributes:
        rate: The prior's mean at a shift of 0.
        typical_count: The average exposure times the typical rate.
    """

    counts: Array
    expected: Array
    rate: Array
    typical_count: Array

    change_needs_spread: ClassVar[bool] = True

    @classmethod
    def of(cls, data: Poisson, centre: Array, weighting: Weighting) -> PoissonGamma:
        observed, rate = data.observed, LOG.inverse(centre)
        typical = weighting.average(data.exposure) * LOG.inverse(weighting.average(centre))
        counts, expected = (jnp.where(observed, x, 0) for x in (data.counts, data.exposure * rate))
        exact = PoissonGamma(counts, expected, rate, typical)
        if data.at_most is None:
            return exact
        return RangesGamma(**vars(exact), at_most=jnp.where(observed, data.at_most, 0))

    def _mean(self, shift: Array) -> Array:
        return self.expected * _moderate_exp(shift)

    def log_marginal(self, shift: Array, spread: Array) -> Array:
        return negative_binomial_kernel(self.counts, self._mean(shift), spread)

    def constant(self, data: Poisson) -> Array:
        return poisson_constant(self.counts)

    def log_marginal_change(self, shift: Array, move: Array, spread: Array) -> Array:
        # Measured from the rarer of the negative binomial's two outcomes, nothing large cancels.
        odds = self._mean(shift) * spread
        mirrored, far = odds > 1, jnp.maximum(jnp.abs(move) - 60, 0)
        rise = expm1(jnp.minimum(jnp.where(move < 0, -move, move), 60))
        rising = mirrored == (move < 0)
        grown = jnp.where(rising, rise, -rise / (1 + rise))
        logs = log1p(jnp.minimum(odds, 1) / (1 + odds) * grown)
        logs += jnp.where(rising & (odds > 0), far, 0)
        shape = 1 / spread
        return jnp.where(mirrored, -shape, self.counts) * move - (self.counts + shape) * logs

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        mean = self._mean(shift)
        on_prior = 1 / (1 + mean * spread)
        weight = mean * on_prior * ((1 + self.counts * spread) * on_prior)
        return (self.counts - mean) * on_prior, weight

    def link_noise(self, shift: Array) -> Array:
        return 1 / (1 + self._mean(shift))

    def finest_spread(self, shift: Array) -> Array:
        return 1 / jnp.max(self._mean(shift), initial=1)

    def extreme(self, weighting: Weighting) -> Array:
        return jnp.where(weighting.total(self.counts) > 0, 0, -1)

    def is_interior(self) -> Array:
        return self.counts > 0

    def log_centre_prior(self, typical: Array) -> Array:
        log_count = typical + jnp.log(jnp.where(self.typical_count > 0, self.typical_count, 1))
        return log_count - 1.5 * jax.nn.softplus(log_count)

    def moments(self, shift: Array, spread: Array, anchor: Array) -> tuple[Array, Array]:
        gain = 1 + self.counts * spread
        mean = self.rate / anchor * _moderate_exp(shift) * self.shrinkage(shift, spread) * gain
        return mean, mean * mean * (spread / gain)

    def shapes(self, shift: Array, spread: Array, anchor: Array) -> LogGammaOrLogitBeta:
        mean = self.moments(jnp.maximum(shift, -40), spread, anchor)[0]
        mode = jnp.log(jnp.where(mean > 0, mean, 1)) + jnp.minimum(shift + 40, 0)
        return LogGammaOrLogitBeta(mode, self.counts + 1 / spread)

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        return 1 / (1 + self._mean(shift) * spread)


class RangesGamma(PoissonGamma):
    """The same, for counts that may be anywhere up to `at_most`.

    Such a count's posterior is a mixture of gammas. It is taken as one, with the same two moments.
    """

    at_most: Array

    def _either(self, shift: Array, spread: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        """Which units have ranges, and their `log_between`."""
        ranged = self.at_most > self.counts
        log_mean = jnp.log(jnp.where(ranged, self.expected, 1)) + shift
        # The derivative in a far smaller dispersion would be lost to rounding.
        least = jnp.finfo(shift.dtype).eps ** 0.4 / (1 + self.counts)
        high = jnp.where(ranged, self.at_most, self.counts + 1)
        return ranged, log_between(log_mean, self.counts, high, 1 / (spread + least))

    def log_marginal(self, shift: Array, spread: Array) -> Array:
        ranged, (value, _, _) = self._either(shift, spread)
        return jnp.where(ranged, value, super().log_marginal(shift, spread))

    def constant(self, data: Poisson) -> Array:
        return jnp.where(self.at_most > self.counts, 0, super().constant(data))

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        ranged, found = self._either(shift, spread)
        return select(ranged, found[1:], super().derivatives(shift, spread))

    def _gains(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        """The posterior mean over the prior's, and its squared coefficient of variation."""
        ranged, (_, slope, bend) = self._either(shift, spread)
        own = 1 + self.counts * spread
        exact = super().shrinkage(shift, spread) * own
        # The count is no less than `counts`, which also holds rounding in check.
        gain = jnp.maximum(1 + spread * slope, exact)
        variation = spread * jnp.maximum(gain - spread * bend, gain * exact / own) / gain**2
        return select(ranged, (gain, variation), (exact, spread / own))

    def moments(self, shift: Array, spread: Array, anchor: Array) -> tuple[Array, Array]:
        gain, variation = self._gains(shift, spread)
        mean = self.rate / anchor * _moderate_exp(shift) * gain
        return mean, mean * mean * variation

    def shapes(self, shift: Array, spread: Array, anchor: Array) -> LogGammaOrLogitBeta:
        gain, variation = self._gains(shift, spread)
        return LogGammaOrLogitBeta(jnp.log(self.rate / anchor * gain) + shift, 1 / variation)

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        ranged, (_, slope, bend) = self._either(shift, spread)
        followed = jnp.clip(1 - spread * bend / jnp.maximum(1 + spread * slope, 1e-3), 0, 1)
        return jnp.where(ranged, followed, super().shrinkage(shift, spread))


class GammaPrior(LinkedPrior, stored_as="GammaPrior"):
    """θᵢ ~ Gamma with mean `mean` · exp(covariatesᵢ · coef + offsetᵢ), for `Poisson` data.

    A field left as `None` is estimated. A given field is fixed, and has one value per dataset.

    Args:
        mean: The rate where the covariates and offset are 0.
        dispersion: 1/shape, the squared coefficient of variation. 0 pools the units completely.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.Poisson([0, 10], exposure=2.0)
        >>> print(eb.fit(data, eb.GammaPrior(mean=1.0, dispersion=0.5)).mean)
        [0.5 3. ]
    """

    mean: Array | None = declared_centre("positive")
    dispersion: Array | None = declared(SPREAD, domain="positive")

    observation: ClassVar[type[Observation]] = Poisson
    domain: ClassVar[str] = "positive"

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
        return LogGammaOrLogitBeta(centre, 1 / spread)


register(Poisson, GammaPrior, PairLearner(PoissonGamma))
