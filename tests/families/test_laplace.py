"""Clusters, scales and pairs that are not conjugate, against metafor, dense formulas and grids."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxeb as eb

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/structured.json").read_text())
KEY = jax.random.key(0)


def assert_matches(fit, mean, sd, within=0.005):
    assert np.max(np.abs(fit.mean - np.array(mean)) / sd) < within
    assert_allclose(fit.sd, sd, rtol=within)


def test_nested_reml_matches_metafor():
    case = REFERENCE["nested"]["with_year"]
    data, x = eb.Normal(case["y"], se=case["se"]), pd.DataFrame({"year": case["x"]})
    fit = eb.fit(data, eb.NormalPrior(), covariates=x, clusters=case["cluster"], method="reml")
    assert_matches(fit, case["mean"], case["sd"])
    rows = pd.DataFrame(fit.summary()).set_index("name")
    assert_allclose(rows.estimate[["mean", "year"]], case["coefficients"], rtol=1e-3)
    assert_allclose(rows.sd[["mean", "year"]], case["coefficient_se"], rtol=1e-3)
    assert_allclose(fit.prior.cluster_variance, case["cluster_variance"], rtol=1e-3)


def test_location_and_scale_match_metafor():
    case = REFERENCE["location_scale"]["bangertdrowns2004"]
    terms = {"covariates": case["z"], "scale_covariates": case["z"]}
    fit = eb.fit(
        data := eb.Normal(case["y"], se=case["se"]), eb.NormalPrior(), **terms, method="reml"
    )
    assert_matches(fit, case["mean"], case["sd"])
    found = np.log(fit.prior.variance), 2 * fit.prior.scale_coef[0]
    assert_allclose(found, case["log_variance_coefficients"], rtol=1e-3)
    # A given coefficient is a known scale, for which the closed form serves.
    prior = eb.NormalPrior(scale_coef=fit.prior.scale_coef)
    assert_matches(eb.fit(data, prior, **terms, method="reml"), case["mean"], case["sd"])


def test_logit_normal_matches_metafor():
    case = REFERENCE["logit_normal_ml"]["pritz1997"]
    fit = eb.fit(
        eb.Binomial(case["successes"], trials=case["trials"]), eb.NormalPrior(), method="ml"
    )
    assert_allclose(
        [fit.prior.mean, fit.prior.variance], [case["mean"], case["variance"]], rtol=1e-3
    )


@pytest.fixture(scope="module")
def two_levels():
    """A fit with known variances, and the exact normal posterior of 30 units and 4 new ones."""
    rng = np.random.default_rng(1)
    inner = np.append(rng.integers(0, 9, 30), [2, 2, 11, 11])
    outer = inner // 3
    se, y = rng.uniform(0.3, 2, 30), rng.normal(5, 2, 30)
    same = lambda labels: labels == labels[:, None]
    cov = 1.5 * same(outer) + 0.7 * same(inner) + 0.4 * np.eye(34)
    precision, noise = np.linalg.inv(cov), np.append(se**-2, np.zeros(4))
    precision -= np.outer(precision.sum(0), precision.sum(0)) / precision.sum()  # a flat mean
    cov = np.linalg.inv(precision + np.diag(noise))
    labels = [np.array(list("abcd"))[outer], inner]
    prior = eb.NormalPrior(variance=0.4, cluster_variance=[1.5, 0.7])
    fit = eb.fit(eb.Normal(y, se=se), prior, clusters=[x[:30] for x in labels])
    return fit, [x[30:] for x in labels], cov[:, :30] @ (y / se**2), cov


def test_two_levels_match_the_dense_formulas(two_levels):
    fit, new_labels, mean, cov = two_levels
    sd, new = np.sqrt(np.diag(cov)), fit.predict(clusters=new_labels)
    assert_matches(fit, mean[:30], sd[:30], 1e-3)
    assert_matches(new, mean[30:], sd[30:], 1e-3)
    for part, at in (fit, slice(30)), (new, slice(30, None)):
        drawn = np.cov(np.asarray(part.sample(KEY, 20_000)).T)
        assert np.max(np.abs(drawn - cov[at, at]) / np.outer(sd[at], sd[at])) < 0.04
    assert fit.cluster_effects()["label"].tolist() == ["a", "b", "c"]


def test_a_new_units_data_update_its_cluster(two_levels):
    fit, new_labels, mean, cov = two_levels
    new = fit.predict(eb.Normal([9.0], se=1.0), clusters=[x[:1] for x in new_labels])
    weight = cov[30, 30] / (cov[30, 30] + 1)
    assert_matches(new, mean[30] + weight * (9 - mean[30]), weight**0.5, 0.02)


def test_contrasts_and_chances_use_joint_draws(two_levels):
    fit, _, mean, cov = two_levels
    found = eb.contrast(fit, KEY, against=0, draws=10_000)
    sd = np.sqrt(np.diag(cov)[:30] + cov[0, 0] - 2 * cov[0, :30])
    assert_allclose(found.estimate, mean[:30] - mean[0], atol=2e-3)
    assert_allclose(found.sd, sd, rtol=0.04, atol=1e-4)
    assert_allclose(found.upper - found.lower, 3.92 * sd, rtol=0.06, atol=1e-4)

    draws = np.random.default_rng(0).multivariate_normal(mean[:30], cov[:30, :30], 40_000)
    contests = draws.reshape(-1, 5, 6)
    in_top = contests >= np.sort(contests)[..., -2:-1]
    found = eb.best(fit, KEY, top=2, among=np.arange(30) // 6, draws=10_000)
    assert_allclose(found.probability, in_top.mean(0).ravel(), atol=0.025)
    loss = (contests.max(-1, keepdims=True) - contests).mean(0).ravel()
    assert_allclose(found.expected_loss, loss, atol=0.06)


def test_clustered_fits_are_saved_with_their_labels(two_levels, tmp_path):
    fit, new_labels, *_ = two_levels
    for with_data in (True, False):
        eb.save(tmp_path / "fit", fit, data=with_data)
        again = eb.load(tmp_path / "fit").predict(clusters=new_labels)
        assert_allclose(again.mean, fit.predict(clusters=new_labels).mean, rtol=1e-6)


def test_five_clusters_cover_the_units_and_the_pooled_mean():
    rng = np.random.default_rng(2)
    labels = np.repeat(np.arange(5), [1, 2, 3, 6, 12])
    theta = rng.normal(0, 1, (1000, 5))[:, labels] + rng.normal(0, 0.5, (1000, 24))
    fit = eb.fit(eb.Normal(rng.normal(theta, 0.7), se=0.7), eb.NormalPrior(), clusters=labels)
    assert np.mean(np.abs(fit.mean - theta) < 1.96 * fit.sd) > 0.93
    _, lower, upper = fit.hyperparameters()["mean"]
    assert 0.93 < np.mean((lower < 0) & (upper > 0)) < 0.99


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        ([np.arange(12) % 2, np.arange(12) // 3], "crossed"),
        ([np.arange(12) // 3, np.arange(12) // 3], "same clusters"),
        ([np.arange(12) // 3, np.arange(12)], "has one unit"),
        ([np.zeros(12, int), np.arange(12) // 3], "has one cluster"),
        ([["a"] * 11 + [None], np.arange(12) // 3], r"`clusters\[11\]` is missing"),
    ],
)
def test_clusters_that_make_no_sense_are_refused(clusters, message):
    prior = eb.NormalPrior()
    with pytest.raises(ValueError, match=message):
        eb.fit(eb.Normal(np.arange(12.0), se=1.0), prior, clusters=clusters, method="reml")


Z = np.linspace(-14, 14, 28_001)[:, None]
LOW, HIGH = np.array([0, 1, 7, 20, 3, 0]), np.array([4, 9, 7, np.inf, 3, 0])
RANGES = eb.Poisson(LOW, exposure=3.0, at_most=HIGH)
IN_RANGE = stats.poisson.cdf(HIGH, 3 * np.exp(Z)) - stats.poisson.cdf(LOW - 1, 3 * np.exp(Z))
Y, DF = np.array([0.0, 2.0, -4.0, 9.0, 1.0]), np.array([2, 3, 5, 4, np.inf])
NORMAL, GAMMA = eb.NormalPrior(mean=0.2, variance=0.8), eb.GammaPrior(mean=1.5, dispersion=0.5)
ON_GRID = {
    "t": (eb.StudentT(Y, se=0.8, df=DF), NORMAL, stats.t.pdf(Y, DF, Z, 0.8), np.positive, 0.01),
    "lognormal ranges": (RANGES, NORMAL, IN_RANGE, np.exp, 0.03),
    "gamma ranges": (RANGES, GAMMA, IN_RANGE, np.exp, 0.03),
}


@pytest.mark.parametrize("name", ON_GRID)
def test_a_known_prior_matches_a_grid(name):
    data, prior, likelihood, to_theta, within = ON_GRID[name]
    density = stats.norm.pdf(Z, 0.2, 0.8**0.5)
    if prior is GAMMA:
        density = stats.gamma.pdf(np.exp(Z), 2, scale=0.75) * np.exp(Z)
    joint, theta = density * likelihood * 1e-3, to_theta(Z)
    masses, fit = joint / joint.sum(0), eb.fit(data, prior)
    mean = np.sum(masses * theta, 0)
    assert_matches(fit, mean, np.sqrt(np.sum(masses * (theta - mean) ** 2, 0)), within)
    assert_allclose(fit.log_marginal, np.log(joint.sum(0)).sum(), atol=0.02)
    lower, upper = map(np.asarray, fit.interval())
    inside = np.sum(masses * ((theta >= lower) & (theta <= upper)), 0)
    assert_allclose(inside, np.where(lower == 0, 0.975, 0.95), atol=0.012)  # a count may be 0


def test_a_dispersion_that_differs_by_unit_is_at_its_maximum():
    rng = np.random.default_rng(3)
    z, exposure = rng.normal(size=60), rng.uniform(5, 40, 60)
    shape = 4 * np.exp(-z)
    counts = rng.poisson(exposure * rng.gamma(shape, 1 / shape))
    fit = eb.fit(
        eb.Poisson(counts, exposure=exposure), eb.GammaPrior(), scale_covariates=z, method="ml"
    )

    def loss(x):
        shape = np.exp(-x[1] - 2 * x[2] * z)
        return -stats.nbinom.logpmf(
            counts, shape, special.expit(np.log(shape / exposure) - x[0])
        ).sum()

    best = optimize.minimize(loss, np.zeros(3))
    found = np.log(fit.prior.mean), np.log(fit.prior.dispersion), fit.prior.scale_coef[0]
    assert_allclose(found, best.x, atol=2e-3)
    assert_allclose(fit.log_marginal, -best.fun, rtol=1e-5)


def test_clusters_a_thousand_standard_errors_apart_converge_in_float32():
    labels, y = np.arange(30) // 5, np.random.default_rng(0).normal(0, 2, 30)
    fit = eb.fit(
        eb.Normal(y + 1e3 * labels, se=1.0), eb.NormalPrior(), clusters=labels, method="reml"
    )
    within = y.reshape(6, 5).var(axis=1, ddof=1).mean()
    assert_allclose(
        [fit.prior.variance, fit.prior.cluster_variance[0]], [within - 1, 3.5e6], rtol=3e-3
    )
