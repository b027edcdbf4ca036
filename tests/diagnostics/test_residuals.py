"""`print(fit)`, and the residuals and tests behind its verdict on the prior."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxeb as eb
from jaxeb.diagnostics import normality
from jaxeb.diagnostics.normality import Misfit, shape_misfit
from jaxeb.diagnostics.predictive import Predictive
from jaxeb.diagnostics.residuals import Residuals
from jaxeb.fitting.verdict import residuals_of
from jaxeb.model.units import Units

K = 400
RNG = np.random.default_rng(0)
SE, X, NOISE = RNG.uniform(0.5, 1.5, K), RNG.normal(size=K), RNG.normal(size=K)
SIZE = np.ceil(10 ** RNG.uniform(0, 2.5, K)).astype(int)
TRUTHS = {
    "normal": RNG.normal(size=K),
    "sparse": (RNG.random(K) < 0.1) * RNG.normal(0, 5, K),
    "two peaks": RNG.choice([-2.0, 2.0], K),
    "skewed": RNG.exponential(3, K),
}


def regression(theta, se=SE):
    data = eb.Normal(theta + X + SE * NOISE, se=se)
    return eb.fit(data, eb.NormalPrior(), covariates=X, method="reml")


def note(fit):
    """The lines of the check, joined."""
    lines = str(fit).split("\nunit ")[0].partition("check: ")[2]
    return " ".join(lines.split())


def bracket(data, prior, covariates=None):
    return Predictive.of(Units.of(data, covariates=covariates), prior, np.arange(K)).bracket()


def residuals(data, prior):
    return Residuals.of(Units.of(data), prior, [])


def assert_scores(actual, law, value, atol):
    lower = law.cdf(value) < 0.5
    expected = np.where(lower, special.ndtri(law.cdf(value)), -special.ndtri(law.sf(value)))
    assert_allclose(np.clip(actual, -5, 5), np.clip(expected, -5, 5), atol=atol)


def test_a_true_prior_prints_no_check():
    lines = str(regression(TRUTHS["normal"])).splitlines()
    assert lines[:2] == ['Normal data with a NormalPrior, method "reml": 400 units', "status: OK"]
    assert lines[2].startswith("prior: ")
    assert f"variance {regression(TRUTHS['normal']).prior.variance:.4g}" in lines[2]
    assert lines[-13].startswith("heterogeneity: Q = ")
    assert lines[-12].split() == ["unit", "raw", "estimate", "sd", "2.5%", "97.5%"]
    assert lines[-1] == "... and 390 more; see table()"


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        ("sparse", "have heavy tails. Try eb.ScaleMixturePrior()."),
        ("two peaks", "several modes. Try eb.NonparametricPrior()."),
        ("skewed", "are skewed. Try eb.NonparametricPrior()."),
    ],
)
def test_a_wrong_shape_names_the_prior_to_try(truth, words):
    fit = regression(TRUTHS[truth])
    assert words in note(fit)
    assert str(fit) == str(fit)


def test_counts_name_the_nonparametric_prior_and_a_wrong_given_field():
    rng, prior = np.random.default_rng(1), eb.GammaPrior(mean=1.0, dispersion=0.1)
    check = lambda rates: note(eb.fit(eb.Poisson(rng.poisson(SIZE * rates), exposure=SIZE), prior))
    rates = rng.gamma(10, 0.1, K)
    assert check(rates) == ""
    assert check(rates * (rng.random(K) > 0.1)).endswith("Try eb.NonparametricPrior().")
    assert "given `mean`: they are off centre" in check(1.15 * rates)
    assert "given `dispersion`: they are too close together" in check(np.ones(K))
    fractional = eb.Poisson(SIZE * 1.0001 * (rng.random(K) > 0.3), exposure=SIZE)
    assert note(eb.fit(fractional, prior)) == ""


def test_what_no_prior_could_mend_is_not_blamed_on_this_one():
    cramped = regression(0.1 * TRUTHS["two peaks"] - SE * NOISE)
    assert cramped.status == eb.Status.BOUNDARY
    assert note(cramped) == ""
    for observed in (0, 3, 7):
        assert (
            note(regression(9 * TRUTHS["skewed"], np.where(np.arange(K) < observed, SE, np.inf)))
            == ""
        )


def test_a_scale_mixture_is_not_blamed_for_the_gaps_in_its_grid():
    rng, k = np.random.default_rng(0), 30_000
    fits = [
        eb.fit(eb.Normal(rng.normal(0, sd, k), se=1.0), eb.ScaleMixturePrior())
        for sd in (3.5, 4, 4.5, 9, 10, 11)
    ]
    assert sum(shape_misfit(residuals_of(fit).z, 1) is Misfit.LUMPY for fit in fits) >= 3
    assert not any(map(note, fits))
    peaks = eb.Normal(rng.normal(rng.choice([-1.0, 1.0], k)), se=1.0)
    assert "several modes" in note(eb.fit(peaks, eb.ScaleMixturePrior()))


def test_a_batch_checks_its_first_dataset():
    fits = [regression(TRUTHS[name]) for name in ("sparse", "normal")]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *fits)
    assert note(batch) == note(fits[0]) != ""


def test_normal_residuals_are_those_of_leaving_each_unit_out():
    se = np.where(np.arange(K) < 12, SE, np.inf)
    fit = regression(2 * TRUTHS["normal"], se)
    y, x = np.asarray(fit.data.y, float)[:12], np.c_[np.ones(12), X[:12]]
    variance, expected = SE[:12] ** 2 + float(fit.prior.variance), []
    for i in range(12):
        weighted = x.T * (np.arange(12) != i) / variance
        cov = np.linalg.inv(weighted @ x)
        error = y[i] - x[i] @ cov @ weighted @ y
        expected.append(error / np.sqrt(variance[i] + x[i] @ cov @ x[i]))
    assert_allclose(residuals_of(fit).z, expected, atol=1e-4)


@pytest.mark.parametrize(("mean", "shape"), [(0.02, 0.05), (1, 3), (1e4, 200), (5, np.inf)])
def test_poisson_scores_are_negative_binomial(mean, shape):
    means = mean * SIZE * np.exp(0.5 * X)
    law = stats.nbinom(shape, shape / (shape + means)) if shape < np.inf else stats.poisson(means)
    counts = law.rvs(random_state=1).astype(np.float32)
    prior = eb.GammaPrior(mean=mean, dispersion=1 / shape, coef=[0.5])
    lower, upper = bracket(eb.Poisson(counts, exposure=SIZE), prior, X)
    assert_scores(upper, law, counts.astype(float), atol=0.005)
    assert_scores(lower, law, counts.astype(float) - 1, atol=0.005)


@pytest.mark.parametrize(("mean", "size"), [(0.25, 0.4), (0.002, 300), (0.5, 100), (0.9, 1e5)])
def test_binomial_scores_are_beta_binomial(mean, size):
    means = special.expit(special.logit(mean) + X)
    law = stats.betabinom(SIZE, size * means, size * (1 - means))
    successes = law.rvs(random_state=1)
    prior = eb.BetaPrior(mean=mean, dispersion=1 / size, coef=[1.0])
    lower, upper = bracket(eb.Binomial(successes, trials=SIZE), prior, X)
    assert_scores(upper, law, successes, atol=0.03)
    assert_scores(lower, law, successes - 1, atol=0.03)


def test_variance_scores_are_f():
    law = stats.f(SIZE, 5, scale=2)
    s2 = law.rvs(random_state=1)
    prior = eb.InverseGammaPrior(scale=2.0, dispersion=0.2)
    assert_scores(bracket(eb.SampleVariance(s2, df=SIZE), prior)[1], law, s2, atol=1e-4)


@pytest.mark.parametrize("bandwidth", [0.0, 0.3])
def test_mixture_scores_match_direct_sums(bandwidth):
    nodes, weights = special.roots_hermitenorm(150)
    rates = np.array([0.0, 0.1, 1.0])[:, None, None] * np.exp(bandwidth * nodes)[:, None]
    counts = np.random.default_rng(1).poisson(np.minimum(SIZE, 30) * np.exp(X - 1))
    each = weights / weights.sum() @ stats.poisson.cdf(counts, np.minimum(SIZE, 30) * rates)
    prior = eb.NonparametricPrior(support=[0, 0.1, 1], weights=[2, 3, 5], bandwidth=bandwidth)
    upper = bracket(eb.Poisson(counts, exposure=np.minimum(SIZE, 30)), prior)[1]
    expected = special.ndtri(np.minimum([0.2, 0.3, 0.5] @ each, 1))
    assert_allclose(np.minimum(upper, 4), np.minimum(expected, 4), atol=0.03)


@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e25])
def test_scale_mixture_scores_in_any_unit(unit):
    y = TRUTHS["sparse"] + NOISE
    prior = eb.ScaleMixturePrior(mean=0.0, scales=[0, 3 * unit], weights=[0.9, 0.1])
    expected = 0.9 * special.ndtr(y / SE) + 0.1 * special.ndtr(y / np.hypot(SE, 3))
    upper = bracket(eb.Normal(y * unit, se=SE * unit), prior)[1]
    assert_allclose(upper, special.ndtri(expected), atol=1e-4)


class OwnNormal(eb.Prior):
    sd: jax.Array | None

    def log_density(self, theta):
        return jax.scipy.stats.norm.logpdf(theta, 30, self.sd)


class Laplace(eb.Observation):
    y: jax.Array

    def log_density(self, theta):
        return jax.scipy.stats.laplace.logpdf(self.y, theta)


class SimulatedLaplace(Laplace):
    def sample(self, key, theta):
        return theta + jax.random.laplace(key, self.shape)


@pytest.mark.parametrize("sd", [0.01, 1.0, 1000.0])
def test_a_users_prior_is_tabulated(sd):
    data = eb.Normal(30 + np.hypot(sd, SE) * NOISE, se=SE)
    assert_allclose(bracket(data, OwnNormal(sd=sd))[1], NOISE, atol=0.02)


@pytest.mark.parametrize("kind", [Laplace, SimulatedLaplace])
def test_a_users_likelihood(kind):
    upper = bracket(kind(2 * NOISE), eb.NormalPrior(mean=1.0, variance=0.0))[1]
    error = 4.5 * np.sqrt(0.25 / 999) if kind is SimulatedLaplace else 0.003
    assert_allclose(special.ndtr(upper), stats.laplace.cdf(2 * NOISE, 1), atol=error)


def test_ties_are_spread_whatever_the_order_of_the_rows():
    counts, prior = (
        np.random.default_rng(1).poisson(0.05, K),
        eb.GammaPrior(mean=0.05, dispersion=0),
    )
    z, again = (np.sort(residuals(eb.Poisson(x), prior).z) for x in (counts, np.sort(counts)))
    assert_array_equal(z, again)
    assert stats.kstest(z, "norm").pvalue > 0.9


def test_many_units_are_sampled_the_same_way_each_time():
    y = np.random.default_rng(1).normal(size=300_000)
    data, prior = eb.Normal(np.sort(y), se=1.0), eb.NormalPrior(mean=0.0, variance=0.0)
    first, second = residuals(data, prior), residuals(data, prior)
    assert (len(first.z), first.available) == (100_000, 300_000)
    assert_array_equal(first.z, second.z)
    assert shape_misfit(first.z, 0) is None


@pytest.mark.parametrize("n", [20, 400])
def test_the_statistics_match_scipys(n):
    z = np.sort(stats.zscore(TRUTHS["skewed"][:n]))
    assert_allclose(normality._skewness_score(z, n), stats.skewtest(z).statistic)
    assert_allclose(normality._kurtosis_score(z, n), stats.kurtosistest(z).statistic)


@pytest.mark.parametrize("n", [8, 30, 1000])
def test_false_alarms_are_rare(n):
    samples = np.random.default_rng(n).normal(size=(3000, n))
    assert 0 < np.mean([shape_misfit(z, 0) is not None for z in samples]) < 0.01


def test_one_outlier_among_many_is_found():
    z = np.random.default_rng(1).normal(size=100_000)
    assert shape_misfit(np.append(z, 6.5), 0) is Misfit.HEAVY
