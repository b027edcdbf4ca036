"""A prior of your own: Student's t, for A/B tests with a few large effects. Simulated data."""

import jax
import numpy as np

import jaxeb as eb


class StudentPrior(eb.Prior):
    scale: jax.Array | None
    df: jax.Array | None
    field_domains = {"scale": "positive", "df": "positive"}

    def log_density(self, theta):
        return jax.scipy.stats.t.logpdf(theta, self.df, scale=self.scale)


rng = np.random.default_rng(0)
effects = 0.4 * rng.standard_t(2.5, size=1000)
tests = eb.Normal(effects + rng.normal(size=1000), se=1.0)

for prior in [eb.NormalPrior(mean=0.0), StudentPrior()]:
    fit = eb.fit(tests, prior)
    print(f"{fit.prior}: mean squared error {np.mean((fit.mean - effects) ** 2):.3f}")
