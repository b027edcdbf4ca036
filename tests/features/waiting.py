"""A conjugate pair that the library does not have, written as docs/architecture.md says."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxeb as eb
from features import Feature, masks
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.distributions.host import HUGE, HostGammaOrBeta
from jaxeb.families.linked.pair import Pair
from jaxeb.families.linked.prior import PairLearner
from jaxeb.model.learner import register
from jaxeb.numerics.stirling import negative_binomial_kernel, poisson_constant


class Waiting(eb.Observation):
    """The time until a set number of events, which come at the rate θ."""

    time: jax.Array
    events: jax.Array
    domain = "positive"

    def log_density(self, theta):
        return jax.scipy.stats.gamma.logpdf(self.time, self.events, scale=1 / theta)

    def normal_approximation(self):
        return jnp.log(self.events / self.time), self.events**-0.5

    def host_threshold(self, value):
        return HostGammaOrBeta(np.log(self.events / value), self.events, HUGE)


class WaitingGamma(Pair):
    events: jax.Array
    time: jax.Array
    rate: jax.Array

    @classmethod
    def of(cls, data, centre, weighting):
        events, time = (jnp.where(data.observed, x, 0) for x in (data.events, data.time))
        return cls(events, time, jnp.exp(centre))

    def log_marginal(self, shift, spread):
        return negative_binomial_kernel(self.events, self.time * self.rate * jnp.exp(shift), spread)

    def constant(self, data):
        return poisson_constant(data.events) + jnp.log(data.events / data.time)

    def moments(self, shift, spread, anchor):
        rate, gain = self.rate * jnp.exp(shift), 1 + self.events * spread
        mean = rate / anchor * gain / (1 + self.time * rate * spread)
        return mean, mean**2 * spread / gain

    def shapes(self, shift, spread, anchor):
        mean = self.moments(shift, spread, anchor)[0]
        return LogGammaOrLogitBeta(jnp.log(mean), self.events + 1 / spread)


register(Waiting, eb.GammaPrior, PairLearner(WaitingGamma))


def moments(time, weights, where):
    fit = eb.fit(
        Waiting(time, events=5, where=where), eb.GammaPrior(), weights=weights, method="ml"
    )
    return fit.mean, fit.sd


rng = np.random.default_rng(0)
INPUTS = np.exp(rng.normal(0, 1.2, (4, 8))), rng.uniform(0.5, 3, (4, 8))
FEATURES = {"a new pair, with weights": Feature(moments, INPUTS, masks(), order=1)}
