"""The default prior, for numbers and for vectors, and the terms that every mixture takes."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxeb as eb

KEY, SHAPE = jax.random.key(0), (30, 200)
RNG = np.random.default_rng(11)
LOG_SE, Z, LUCK = RNG.uniform(-0.7, 0.7, SHAPE), RNG.normal(size=SHAPE), RNG.random(SHAPE)
SE = np.exp(LOG_SE)
NOISE = SE * RNG.normal(size=SHAPE)
GRID = np.linspace(-12, 12, 601)[:, None, None]
normal = stats.norm.pdf
# θ, and its true density on the grid.
TRUTHS = {
    "bell": (1 + Z, normal(GRID, 1)),
    "sparse": (
        np.where(LUCK < 0.15, 2 + Z, 0),
        0.85 * 25 * (np.abs(GRID) < 1e-9) + 0.15 * normal(GRID, 2),
    ),
    "lumps": (np.where(LUCK < 0.5, -2, 3) + 0.3 * Z, normal(GRID, -2, 0.3) + normal(GRID, 3, 0.3)),
    "trend": (2 * LOG_SE + SE * Z, normal(GRID, 2 * LOG_SE, SE)),
}


def coverage(fit, theta):
    lower, upper = fit.interval()
    return np.mean((lower <= theta) & (theta <= upper))


@pytest.mark.parametrize("name", TRUTHS)
def test_the_default_is_near_the_oracle_and_honest(name):
    theta, density = TRUTHS[name]
    fit = eb.fit(eb.Normal(theta + NOISE, se=SE))
    joint = density * normal(theta + NOISE, GRID, SE)
    oracle = np.sum(GRID * joint, 0) / joint.sum(0)
    assert np.mean((fit.mean - theta) ** 2) < 1.3 * np.mean((oracle - theta) ** 2)
    assert coverage(fit, theta) > 0.93
    calls = np.asarray(eb.discoveries(fit))
    assert np.sum((calls != 0) & (calls != np.sign(theta))) < 0.07 * np.sum(calls != 0)
    assert abs(np.mean(fit.prior.trend_coef != 0) - (name == "trend")) < 0.15


def test_a_trend_too_weak_to_fit_still_widens_the_noisy_units_intervals():
    rng, shape = np.random.default_rng(0), (2000, 20)
    se = np.exp(np.sort(rng.uniform(-0.8, 0.8, shape)))
    theta = rng.normal(0, se**1.5)
    fit = eb.fit(eb.Normal(rng.normal(theta, se), se=se))
    lower, upper = fit.interval()
    assert np.mean(fit.prior.scale_trend_coef == 0) > 0.8
    assert np.mean(((lower <= theta) & (theta <= upper))[:, 15:]) > 0.9


def test_an_se_that_was_computed_from_the_estimate_is_no_trend():
    rng = np.random.default_rng(0)
    n, theta = np.ceil(150 * np.exp(LOG_SE / 2)), 0.1 * np.exp(0.25 * Z)
    p = (rng.binomial(n.astype(int), theta) + 0.5) / (n + 1)
    for y in (p, p - 0.1):  # the second has lost the mark of a proportion
        fit = eb.fit(eb.Normal(y, se=np.sqrt(p * (1 - p) / n)))
        assert coverage(fit, theta + (y - p)) > 0.9


def test_units_of_measurement_and_order_change_nothing():
    y = TRUTHS["trend"][0] + NOISE
    fit, other = (
        eb.fit(eb.Normal(y, se=SE)),
        eb.fit(eb.Normal(1e-6 * y[:, ::-1], se=1e-6 * SE[:, ::-1])),
    )
    assert np.max(np.abs(1e6 * other.mean[:, ::-1] - fit.mean) / fit.sd) < 0.02


@pytest.fixture(scope="module")
def zones():
    table = eb.datasets.commuting_zones()
    # Adding and subtracting the same noise splits each estimate into two independent ones.
    noise = table["se"] * np.random.default_rng(0).normal(size=595)
    return eb.Normal(table["y"] + noise / 3, se=table["se"] * (10 / 9) ** 0.5), table[
        "y"
    ] - 3 * noise


def test_commuting_zones_need_the_trend(zones, tmp_path):
    data, held_out = zones
    default, named = eb.fit(data), eb.fit(data, eb.NormalPrior(), method="reml")
    assert "depend on the units' precision" in str(named)
    assert "check:" not in str(default)
    assert "mixture whose 5%" in str(default)
    top = lambda fit: held_out[np.argsort(-fit.mean)[:60]].mean()
    assert top(default) > top(named) + 0.3
    assert "precision" in eb.plot.funnel(named).get_title("left")

    eb.save(tmp_path / "fit", default, data=False)
    assert_allclose(eb.load(tmp_path / "fit").predict(data).mean, default.mean, atol=1e-5)
    assert_allclose(eb.fit(data, default.prior).mean, default.mean, atol=1e-4)


def test_cross_validation_scores_each_unit_without_its_own_fold(zones):
    y, se = (np.asarray(x[:12], float) for x in (zones[0].y, zones[0].se))
    models = {
        "known": eb.NormalPrior(mean=0.0, variance=1.0),
        "mean": eb.NormalPrior(variance=0.01),
    }
    table = eb.compare(eb.Normal(y, se=se), models, KEY, folds=12)
    w = 1 / (se**2 + 0.01)
    scores = [
        stats.norm.logpdf(y, 0, np.hypot(se, 1)),
        stats.norm.logpdf(y, (w @ y - w * y) / (w.sum() - w), w**-0.5),
    ]
    assert_allclose(table["log_likelihood"], np.sum(scores, axis=1), rtol=1e-4)
    assert_allclose(table["se"], [np.std(scores[1] - scores[0], ddof=1) * 12**0.5, 0], rtol=1e-3)


def test_a_mixture_learns_a_centre_and_a_scale_far_from_covariates_of_0():
    rng = np.random.default_rng(4)
    year, size = 2000 + rng.normal(0, 5, 1200), rng.normal(3, 1, 1200)
    theta = 0.3 * (year - 2000) + np.exp(0.5 * (size - 3)) * rng.laplace(0, 1, 1200)
    data = eb.StudentT(theta + 0.5 * rng.standard_t(4, 1200), se=0.5, df=4)
    terms = {"covariates": pd.DataFrame({"year": year}), "scale_covariates": size}
    fit = eb.fit(data, eb.ScaleMixturePrior(size=10), **terms)
    rows = pd.DataFrame(fit.summary()).set_index("name")
    for name, truth, sd in ("year", 0.3, 0.012), ("scale_coef_0", 0.5, 0.06), ("mean", -600, 24):
        assert abs(rows.estimate[name] - truth) < 3 * rows.sd[name] < 3 * sd
    assert 0.93 < coverage(fit, theta) < 0.97
    assert np.max(np.abs(eb.fit(data, fit.prior, **terms).mean - fit.mean) / fit.sd) < 0.01


def test_the_default_for_counts_in_clusters():
    rng = np.random.default_rng(5)
    labels, trials = np.arange(180) // 4, rng.integers(200, 3000, 180)
    theta = 0.02 * np.exp(rng.normal(0, 0.7, 45)[labels] + rng.normal(0, 0.15, 180))
    data = eb.Binomial(rng.binomial(trials, theta), trials=trials)
    fit = eb.fit(data, clusters=labels)
    assert np.mean(np.log(fit.mean / theta) ** 2) < 0.6 * np.mean(
        np.log((data.raw + 1e-3) / theta) ** 2
    )
    assert coverage(fit, theta) > 0.9
    draws = np.asarray(fit.sample(KEY, 1000))
    assert_allclose(draws.std(0), fit.sd, rtol=0.3)
    alike = np.corrcoef(draws.T)
    assert alike[::4, 1::4].diagonal().mean() > 0.15 > 5 * abs(alike[:-4:4, 4::4].diagonal().mean())


@pytest.fixture(scope="module")
def genes():
    rng = np.random.default_rng(6)
    kinds = rng.choice(3, (1200, 1), p=[0.8, 0.15, 0.05])
    theta = rng.normal(0, 3, (1200, 1)) * np.where(kinds == 1, 1, (kinds == 2) * np.eye(3)[0])
    se, correlation = rng.uniform(0.7, 1.3, (1200, 3)), 0.2 + 0.8 * np.eye(3)
    y = theta + se * rng.multivariate_normal(np.zeros(3), correlation, 1200)
    where = rng.random((1200, 3)) > 0.05
    frame = pd.DataFrame(np.where(where, y, np.nan), columns=["liver", "lung", "skin"])
    return (
        theta,
        y,
        se,
        where,
        eb.fit(eb.MultivariateNormal(frame, se=se, correlation=correlation, where=where)),
    )


def test_sparse_vectors_get_few_wrong_signs(genes):
    theta, y, se, where, fit = genes
    calls = np.asarray(eb.discoveries(fit))
    assert np.sum((calls != 0) & (calls != np.sign(theta))) < 0.07 * np.sum(calls != 0)
    assert np.sum(calls != 0) > 1.2 * np.sum(
        stats.false_discovery_control(2 * stats.norm.sf(np.abs(y / se)[where])) < 0.05
    )
    table = pd.DataFrame(fit.table())
    assert (table["raw_lung"].isna() == ~where[:, 1]).all()
    assert (
        np.mean((table["lower_skin"] <= theta[:, 2]) & (theta[:, 2] <= table["upper_skin"])) > 0.95
    )


def test_vector_posteriors_match_the_dense_formulas(genes):
    _, y, se, where, fit = genes
    prior = jax.tree.map(lambda x: np.asarray(x, float), fit.prior)
    patterns = [np.outer(u, u) for u in prior.directions] + [root @ root.T for root in prior.roots]
    covs = np.array([np.zeros((3, 3))] + [u * scale**2 for u in patterns for scale in prior.scales])
    total, draws = 0, np.asarray(fit.sample(KEY, 2000))
    for i in np.flatnonzero(where.any(axis=1)):
        seen = np.flatnonzero(where[i])
        both = (covs + np.outer(se[i], se[i]) * (0.2 + 0.8 * np.eye(3)))[:, seen][:, :, seen]
        pulls = np.linalg.solve(both, y[i, seen])
        joint = (
            prior.weights
            * np.exp(-pulls @ y[i, seen] / 2)
            / np.sqrt(np.linalg.det(2 * np.pi * both))
        )
        total += np.log(joint.sum())
        mean = joint @ np.einsum("mab,mb->ma", covs[:, :, seen], pulls) / joint.sum()
        assert_allclose(np.asarray(fit.mean)[i], mean, atol=2e-3)
    assert_allclose(fit.log_marginal, total, rtol=1e-4)
    assert_allclose(np.diagonal(fit.cov, 0, 1, 2), fit.sd**2, rtol=1e-3, atol=1e-5)
    assert_allclose(draws.var(0).mean(), np.mean(fit.sd**2), rtol=0.02)
    assert_allclose(draws.mean(0), fit.mean, atol=0.25)


def test_a_sentinel_among_the_estimates_leaves_the_others_alone():
    y = np.where(np.arange(200) == 0, 9_999_999, 1 + Z + NOISE)
    fit = eb.fit(eb.Normal(y, se=SE))
    assert_allclose(fit.mean[:, 0], 9_999_999, rtol=1e-6)
    assert np.median(fit.sd / SE) < 0.8
    assert coverage(fit, np.where(y > 1e6, y, 1 + Z)) > 0.93


def test_no_events_at_all_leave_room_for_the_rates_that_would_often_give_none():
    exposure = np.linspace(5, 50, 30)
    _, upper = eb.fit(eb.Poisson(0 * exposure, exposure=exposure)).interval()
    assert 3 < exposure.sum() * upper.min() < exposure.sum() * upper.max() < 15
