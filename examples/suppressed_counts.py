"""A likelihood of your own: counts under 5 are suppressed, and coded as -1. Simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import poisson

import jaxeb as eb


class Suppressed(eb.Observation):
    counts: jax.Array
    exposure: jax.Array
    domain = "positive"

    def log_density(self, theta):
        mean = self.exposure * theta
        under_five = jax.nn.logsumexp(
            jnp.stack([poisson.logpmf(n, mean) for n in range(5)]), axis=0
        )
        return jnp.where(self.counts < 0, under_five, poisson.logpmf(jnp.abs(self.counts), mean))


rng = np.random.default_rng(0)
people = rng.uniform(1e3, 1e4, size=100)
cases = rng.poisson(people * rng.gamma(4, 0.001 / 4, size=100))  # mean 0.001, dispersion 0.25
print(eb.fit(Suppressed(np.where(cases < 5, -1, cases), exposure=people), eb.GammaPrior()))
