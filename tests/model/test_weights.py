"""A weight equals repeating its entry, for every prior and method."""

import jax
import numpy as np
import pytest
from features.custom import Logistic
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxeb as eb

rng = np.random.default_rng(0)
WEIGHTS = np.array([3, 1, 0, 7, 2, 1, 5, 1, 4])
REPEATS = np.repeat(np.arange(9), WEIGHTS)
Y, SE, X = rng.normal(1, 2.5, 9), rng.uniform(0.5, 1.5, 9), rng.normal(size=9)
COUNTS, VECTORS = np.array([0, 2, 9, 1, 14, 5, 3, 0, 7]), rng.normal(0, 2, (9, 2))

normal = lambda i, where: eb.Normal(Y[i], se=SE[i], where=where)
poisson = lambda i, where: eb.Poisson(COUNTS[i], exposure=SE[i], where=where)
binomial = lambda i, where: eb.Binomial(COUNTS[i], trials=20, where=where)
variances = lambda i, where: eb.SampleVariance(np.exp(Y[i]), df=4 * SE[i], where=where)
vectors = lambda i, where: eb.MultivariateNormal(
    VECTORS[i], cov=SE[i, None, None] * np.eye(2), where=where
)
MODELS = {
    **{method: (normal, eb.NormalPrior(), method) for method in ("bayes", "ml", "pm")},
    "dl regression": (normal, eb.NormalPrior(), "dl"),
    "poisson": (poisson, eb.GammaPrior(), None),
    "binomial regression": (binomial, eb.BetaPrior(), "ml"),
    "moments": (variances, eb.InverseGammaPrior(), "moments"),
    "vectors": (vectors, eb.MultivariateNormalPrior(), None),
    "scale mixture": (normal, eb.ScaleMixturePrior(), None),
    "point normal": (normal, eb.PointNormalPrior(), None),
    "log spline": (normal, eb.LogSplinePrior(), None),
    "own prior": (normal, Logistic(), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_table_equals_its_entries_repeated(name):
    """Both are in one batch, so that one compilation serves. Masked entries hold a NaN weight."""
    observe, prior, method = MODELS[name]
    rows = np.stack([np.resize(np.arange(9), 24), REPEATS])
    where = np.arange(24) < np.array([[9], [24]])
    weights = np.where(where, [np.resize(WEIGHTS, 24), np.ones(24)], np.nan)
    covariates = X[rows, None] if "regression" in name else None
    fit = eb.fit(observe(rows, where), prior, covariates=covariates, weights=weights, method=method)
    mean, sd = np.array([fit.mean, fit.sd])
    assert np.max(np.abs(mean[0, REPEATS] - mean[1]) / sd[1]) < 2e-3
    assert_allclose(sd[0, REPEATS], sd[1], rtol=2e-3)
    assert_allclose(*fit.log_marginal, rtol=1e-4)
    assert_array_equal(fit.status, eb.Status.OK)


def test_everything_that_follows_from_a_table():
    prior, key = eb.NonparametricPrior(size=12), jax.random.key(0)
    table = eb.fit(normal(np.arange(9), None), prior, weights=WEIGHTS)
    long = eb.fit(normal(REPEATS, None), prior)
    assert_allclose(table.mean[REPEATS], long.mean, atol=1e-3)
    assert_allclose(
        table.hyperparameters()["weights"], long.hyperparameters()["weights"], atol=2e-3
    )
    for level in 0.01, 0.03, 0.1:
        assert_array_equal(
            eb.discoveries(table, level=level)[REPEATS], eb.discoveries(long, level=level)
        )
    with pytest.raises(ValueError, match=r"`fit.predict\(repeated_data\)`"):
        eb.total(table, key)
    assert_allclose(eb.total(table.predict(long.data), key), eb.total(long, key), rtol=0.05)


def test_a_published_table_of_claims():
    claims = eb.datasets.insurance_claims()
    counts, people = (np.asarray(x) for x in claims.values())
    fit = eb.fit(eb.Poisson(counts), eb.GammaPrior(), weights=people, method="ml")
    assert_allclose(fit.prior.mean, np.average(counts, weights=people), rtol=1e-5)
    shape = 1 / float(fit.prior.dispersion)
    height = lambda a: people @ stats.nbinom.logpmf(counts, a, a / (a + float(fit.prior.mean)))
    assert height(shape) > max(height(shape * 1.002), height(shape / 1.002))
    assert_allclose(fit.log_marginal, height(shape), rtol=1e-5)


def test_the_residual_check_counts_the_weights():
    data = eb.Normal([-6.0, -5.5, 5.5, 6.0], se=1.0)
    assert "check:" in str(eb.fit(data, eb.NormalPrior(), weights=100, method="dl"))


def test_groups_take_weights_even_for_a_single_row():
    data = eb.Normal([1.0, 9.0, 2.0, 6.0], se=1.0)
    fit = eb.fit_groups(data, eb.NormalPrior(), [*"abaa"], weights=[2, 5, 1, 3], method="dl")
    assert_allclose(fit.prior.variance, [np.var([1, 1, 2, 6, 6, 6], ddof=1) - 1, 0], rtol=1e-5)
    ones = eb.fit_groups(data, eb.NormalPrior(), [*"abaa"], weights=1, method="dl")
    assert ones.status[1] == eb.Status.TOO_FEW_UNITS


@pytest.mark.parametrize("bad", [-1, np.inf, np.nan])
def test_bad_weights_are_refused(bad):
    data = eb.Normal([-6.0, -5.5, 5.5, 6.0], se=1.0)
    with pytest.raises(ValueError, match=r"`weights\[2\]` is"):
        eb.fit(data, eb.NormalPrior(), weights=[1, 1, bad, 1], method="dl")


def test_an_entry_with_no_weight_is_called_only_if_it_is_sure():
    data, wide = eb.Normal([9, 8, 0.05, -5], se=1.0), eb.NormalPrior(mean=0.0, variance=1e4)
    assert_array_equal(eb.discoveries(eb.fit(data, wide, weights=[1, 1, 0, 0])), [1, 1, 0, -1])
