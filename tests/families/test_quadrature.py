"""Observations and priors that users write, against closed forms and SciPy's quadrature."""

import jax
import joblib
import numpy as np
import pytest
from jax.scipy import stats as densities
from numpy.testing import assert_allclose
from scipy import stats

import jaxeb as eb
from jaxeb.numerics.climb import implicit_maximum

PUMPS = eb.datasets.pumps()
BUILT_IN = eb.Poisson(PUMPS["failures"], exposure=PUMPS["hours"])


class Counts(eb.Observation):
    counts: jax.Array
    exposure: jax.Array = 1.0
    domain = "positive"

    def log_density(self, theta):
        return densities.poisson.logpmf(self.counts, self.exposure * theta)


class Gamma(eb.Prior):
    mean: jax.Array | None
    dispersion: jax.Array | None
    field_domains = {"mean": "positive", "dispersion": "positive"}

    def log_density(self, theta):
        return densities.gamma.logpdf(theta, 1 / self.dispersion, scale=self.mean * self.dispersion)


class Student(eb.Prior):
    scale: jax.Array | None
    df: jax.Array | None
    field_domains = {"scale": "positive", "df": "positive"}

    def log_density(self, theta):
        return densities.t.logpdf(theta, self.df, scale=self.scale)


OWN = Counts(PUMPS["failures"], exposure=PUMPS["hours"])


def test_a_conjugate_pair_written_by_hand_matches_the_built_in_one():
    members = lambda fit: [fit.mean, fit.sd, fit.quantile(0.025), fit.sf(0.5)]
    own, built_in = eb.fit(OWN, Gamma()), eb.fit(BUILT_IN, eb.GammaPrior(), method="ml")
    assert_allclose(members(own), members(built_in), rtol=1e-3, atol=1e-9)
    assert_allclose(own.prior.dispersion, built_in.prior.dispersion, rtol=1e-4)
    assert_allclose(own.log_marginal, built_in.log_marginal, atol=1e-4)
    assert_allclose(OWN.raw, BUILT_IN.raw, rtol=1e-3)


def test_a_conjugate_prior_keeps_its_default_method_with_a_custom_likelihood():
    own, built_in = eb.fit(OWN, eb.GammaPrior(mean=0.6)), eb.fit(BUILT_IN, eb.GammaPrior(mean=0.6))
    assert_allclose([own.mean, own.sd], [built_in.mean, built_in.sd], rtol=2e-3)


def test_a_heavy_tailed_prior_gives_two_peaked_posteriors():
    y, theta = np.array([0.0, 3, 4.5, -8, 40]), np.linspace(-60, 60, 240_001)
    result = eb.fit(eb.Normal([*y, 0], se=[1, 1, 1, 1, 1, np.inf]), Student(scale=0.05, df=2.0))
    joint = stats.norm.pdf(y[:, None], theta) * stats.t.pdf(theta, 2, scale=0.05)
    weights = joint / joint.sum(axis=1, keepdims=True)
    assert_allclose(result.mean[:5], weights @ theta, atol=2e-4)
    assert_allclose(result.sd[:5] ** 2, weights @ theta**2 - (weights @ theta) ** 2, rtol=1e-3)
    upper = [np.interp(0.975, np.cumsum(w) - w / 2, theta) for w in weights]
    assert_allclose(result.quantile(0.975), [*upper, stats.t.ppf(0.975, 2, scale=0.05)], rtol=1e-3)
    assert result.sd[5] == np.inf
    draws = result.sample(jax.random.key(0), 2000)
    assert_allclose(np.mean(draws < result.quantile(0.3), axis=0), 0.3, atol=0.04)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Counts([1, np.nan]), ValueError, r"`counts\[1\]` is nan"),
        (lambda: Counts([1, 2], exposur=1), TypeError, "exposur"),
        (lambda: Student(scale=-1.0), ValueError, "`scale` is -1"),
        (lambda: eb.fit(OWN, eb.NormalPrior()), ValueError, "for Normal data"),
        (lambda: eb.fit(OWN, Gamma(), clusters=np.arange(10) // 2), ValueError, "built-in prior"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_subclass_of_a_built_in_prior_gets_its_own_density():
    class Wider(eb.NormalPrior):
        def log_density(self, theta):
            return densities.norm.logpdf(theta, self.mean, 3 * self.variance**0.5)

    result = eb.fit(eb.Normal([0, 10], se=1), Wider(mean=0.0, variance=1.0))
    assert_allclose(result.mean, [0, 9], atol=1e-4)


def test_a_given_spread_may_be_zero_or_infinite():
    data = Counts(np.tile(PUMPS["failures"], (2, 1)), exposure=PUMPS["hours"])
    result = eb.fit(data, eb.GammaPrior(mean=0.6, dispersion=[0, np.inf]))
    assert_allclose(result.mean, [np.full(10, 0.6), BUILT_IN.raw], rtol=1e-3)
    assert_allclose(result.sd[0], 0, atol=1e-3)


def test_mixtures_use_the_density_of_a_subclass_of_normal():
    class Heavy(eb.Normal):
        def log_density(self, theta):
            return densities.cauchy.logpdf(self.y, theta, self.se)

    fit = eb.fit(Heavy([2.0], se=1.0), eb.NonparametricPrior.empirical([0.0, 3.0]))
    assert_allclose(fit.mean, 3 * (1 / 2) / (1 / 2 + 1 / 5), rtol=1e-6)
    with pytest.raises(ValueError, match="its own `log_density`"):
        eb.fit(Heavy([2.0, 1.0], se=1.0), eb.ScaleMixturePrior())


def test_a_maximum_on_a_plateau_has_the_derivatives_of_its_other_coordinates():
    value = lambda x, a: 1e-7 * x[0] ** 2 - (x[1] - 3 * a) ** 2
    peak = lambda a: implicit_maximum(value, np.float32([0, 3]), a, np.array([True, True]))
    assert_allclose(jax.jacrev(peak)(1.0), [0, 3], rtol=1e-5)


def test_the_order_of_the_columns_does_not_matter():
    x = np.random.default_rng(0).normal(size=(10, 3))
    one, other = (eb.fit(OWN, eb.GammaPrior(), covariates=columns) for columns in (x, x[:, ::-1]))
    assert np.max(np.abs(one.mean - other.mean) / one.sd) < 0.005


def test_your_own_classes_reach_joblibs_workers():
    class Waits(eb.Observation):
        time: jax.Array
        domain = "positive"

        def log_density(self, theta):
            return jax.numpy.log(theta) - theta * self.time

    class Exponential(eb.Prior):
        rate: jax.Array | None
        field_domains = {"rate": "positive"}

        def log_density(self, theta):
            return jax.numpy.log(self.rate) - self.rate * theta

    job = lambda: eb.fit(Waits([0.5, 3.0]), Exponential(rate=2.0)).mean.tolist()
    (means,) = joblib.Parallel(2)([joblib.delayed(job)()])
    assert_allclose(means, [2 / 2.5, 2 / 5], rtol=1e-4)
