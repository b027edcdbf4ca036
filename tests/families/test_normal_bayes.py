"""The integral over the variance, against dense grids; and the coverage that it buys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import (
    DenseBayes,
    at_variances,
    awkward_dataset,
    design_matrix,
    error_in_sds,
    reference,
)
from scipy import optimize, special, stats

import jaxeb as eb

SCHOOLS = eb.datasets.eight_schools()
Y, SE = SCHOOLS["y"], SCHOOLS["se"]


def assert_matches(result, dense, index=...):
    lower, upper = result.interval()
    for actual, expected in [
        (result.mean, dense.mean),
        (result.sd, dense.sd),
        (lower, dense.quantile(0.025)),
        (upper, dense.quantile(0.975)),
    ]:
        assert error_in_sds(np.asarray(actual)[index], expected, dense.sd) < 1e-3


@pytest.mark.parametrize("covariates", [0, 2])
def test_awkward_datasets_match_a_dense_grid(covariates, dtype):
    rng = np.random.default_rng(10 + covariates)
    for k in np.repeat([4, 5, 6, 8, 15, 30], 5) + covariates:
        y, se, x = awkward_dataset(rng, k, covariates)
        pad = lambda a: np.resize(a, (32, *a.shape[1:]))
        data = eb.Normal(pad(y), se=pad(se), where=np.arange(32) < k)
        result = eb.fit(data, eb.NormalPrior(), covariates=pad(x) if covariates else None)
        assert_matches(
            result, DenseBayes(y, se, design_matrix(k, x if covariates else None)), slice(k)
        )


def test_posteriors_with_two_peaks():
    for case in reference("hard_cases")["two_maxima"]:
        y, se = np.array(case["y"]), np.array(case["se"])
        k = len(y)
        data = eb.Normal(np.resize(y, 32), se=np.resize(se, 32), where=np.arange(32) < k)
        assert_matches(
            eb.fit(data, eb.NormalPrior()), DenseBayes(y, se, design_matrix(k)), slice(k)
        )


@pytest.mark.parametrize(("variances", "between"), [([1, 1], 0), ([1, 3], 0.5), ([1e-8, 1], 0)])
def test_ten_million_units_in_float32(variances, between):
    k = 10_000_000
    v = np.array(variances, "float32").astype(float)
    se = np.tile(np.sqrt(v).astype("float32"), k // 2)
    v = se[:2].astype(float) ** 2
    y = np.random.default_rng(2).standard_normal(k, "float32") * np.sqrt(
        se**2 + np.float32(between)
    )
    result = eb.fit(eb.Normal(y, se=se), eb.NormalPrior())

    # Two groups of equal variance make the exact likelihood cheap.
    groups = y.reshape(-1, 2).astype(float)
    means, scatter = groups.mean(axis=0), groups.var(axis=0)
    a = np.maximum(between + v[0] * np.linspace(-0.02, 0.02, 40_001), 0)
    a = np.unique(a)[:, None] + v[0] * 5e-7
    w = 1 / (v + a)
    mu = np.sum(w * means, axis=1, keepdims=True) / w.sum(axis=1, keepdims=True)
    terms = np.log(w) - w * (scatter + (means - mu) ** 2)
    weights = special.softmax(k / 4 * terms.sum(axis=1) - np.log(w.sum(axis=1)) / 2)
    first, shrinkage = y[:20].astype(float), np.tile(v * w, 10)
    centres = first - shrinkage * (first - mu)
    mean = weights @ centres
    variance = a * shrinkage + shrinkage**2 / (k / 2 * w.sum(axis=1, keepdims=True))
    sd = np.sqrt(weights @ (variance + (centres - mean) ** 2))
    assert error_in_sds(result.mean[:20], mean, sd) < 1e-3
    assert error_in_sds(result.sd[:20], sd, sd) < 1e-3


def test_every_member_on_eight_schools():
    result, dense = (
        eb.fit(eb.Normal(Y, se=SE), eb.NormalPrior()),
        DenseBayes(Y, SE, design_matrix(8)),
    )
    assert_matches(result, dense)
    assert_allclose(result.shrinkage, dense.weights @ dense.at["shrinkage"], atol=1e-5)
    for q in [1e-6, 0.5, 0.999]:
        assert_allclose(result.quantile(q), dense.quantile(q), rtol=1e-3)
    for x in [0, 60, 100]:  # down to 1e-18
        assert_allclose(result.sf(x), dense.cdf(x, side=-1), rtol=1e-3)
        assert_allclose(result.cdf(-x), dense.cdf(-x), rtol=1e-2)
    assert_allclose(result.false_sign_rate, np.minimum(dense.cdf(0), dense.cdf(0, -1)), rtol=1e-4)
    assert_allclose(result.cdf(np.inf) + result.sf(np.inf) + result.cdf(-np.inf), 1, rtol=1e-6)
    assert np.all(result.quantile(0) == -np.inf)
    assert np.all(result.quantile(1) == np.inf)

    sd = np.sqrt(SE**2 + result.prior.variance)
    assert_allclose(
        result.log_marginal, stats.norm.logpdf(Y, result.prior.mean, sd).sum(), rtol=1e-6
    )

    found = result.hyperparameters()
    assert_allclose(found["variance"][1:], dense.variance_quantile([0.025, 0.975]), rtol=5e-3)
    dense = dense.with_reference_prior(SE)
    coef = dense.at["coef"], dense.at["coef_cov"][:, 0]
    assert_allclose(
        found["mean"][1:], [dense.quantile(q, *coef)[0] for q in (0.025, 0.975)], rtol=1e-3
    )
    assert_allclose(
        [found["mean"][0], found["variance"][0]], [result.prior.mean, result.prior.variance]
    )

    unseen = result.predict()
    new = coef[0], coef[1] + dense.variances[:, None]
    assert_allclose([unseen.mean, unseen.sd], dense.moments(*new), rtol=1e-4)
    assert_allclose(unseen.interval(), [dense.quantile(q, *new) for q in (0.025, 0.975)], rtol=1e-3)


def test_draws_are_joint():
    result, dense = (
        eb.fit(eb.Normal(Y, se=SE), eb.NormalPrior()),
        DenseBayes(Y, SE, design_matrix(8)),
    )
    draws = np.asarray(result.sample(jax.random.key(0), 200_000))
    assert_allclose(draws.mean(axis=0), dense.mean, atol=0.1)
    assert_allclose(draws.std(axis=0), dense.sd, rtol=0.01)
    shrinkage = dense.at["shrinkage"].sum(axis=1)
    variance = dense.variances * shrinkage + shrinkage**2 * dense.at["coef_cov"][:, 0, 0]
    _, sd_of_total = dense.moments(dense.at["mean"].sum(axis=1), variance)
    assert_allclose(draws.sum(axis=1).std(), sd_of_total, rtol=0.01)

    draw = lambda y: (
        eb.fit(eb.Normal(y, se=SE), eb.NormalPrior()).sample(jax.random.key(0), 2).sum()
    )
    with pytest.raises(ValueError, match="no unbiased derivative"):
        jax.eval_shape(jax.grad(draw), Y)


@pytest.mark.parametrize(("k", "scale"), [(1, 5.0), (2, 5.0), (3, 0.01), (8, 25.0), (8, 1e4)])
def test_half_normal_hyperprior(k, scale):
    data = eb.Normal(Y, se=SE, where=np.arange(8) < k)
    result = eb.fit(data, eb.NormalPrior(), hyperprior=eb.half_normal(scale))
    density = lambda a: stats.halfnorm.logpdf(np.sqrt(a), scale=scale) - np.log(2 * np.sqrt(a))
    assert result.status == eb.Status.OK
    assert_matches(result, DenseBayes(Y[:k], SE[:k], design_matrix(k), density), slice(k))
    assert_allclose(
        eb.half_normal(scale)(jnp.float32(scale**2 / 3)), density(scale**2 / 3), rtol=1e-5
    )


def test_a_hyperprior_with_bounded_support():
    bounded = lambda a: jnp.where((a > 4) & (a < 100), 0.0, -jnp.inf)
    result = eb.fit(eb.Normal(Y, se=SE), eb.NormalPrior(), hyperprior=bounded)
    edges = np.linspace(np.log(4), np.log(100), 2001)
    assert_matches(
        result, DenseBayes(Y, SE, design_matrix(8), log_variances=(edges[1:] + edges[:-1]) / 2)
    )


def test_a_hyperprior_that_cannot_be_integrated_is_reported():
    with pytest.warns(RuntimeWarning, match="integrable near 0"):
        eb.fit(eb.Normal(Y, se=SE), eb.NormalPrior(), hyperprior=lambda a: -jnp.log(a))


def test_a_hyperprior_is_learnable():
    def first_mean(scale):
        return eb.fit(eb.Normal(Y, se=SE), eb.NormalPrior(), hyperprior=eb.half_normal(scale)).mean[
            0
        ]

    dense = lambda s: DenseBayes(
        Y, SE, design_matrix(8), lambda a: -a / (2 * s**2) - np.log(a) / 2
    ).mean[0]
    assert_allclose(jax.grad(first_mean)(10.0), (dense(10.01) - dense(9.99)) / 0.02, rtol=1e-3)


def test_adm_follows_morris_and_tang():
    x = design_matrix(8)
    adjusted = lambda t: t + at_variances(Y, SE, x, [np.exp(t)])["reml"][0]
    peak = optimize.minimize_scalar(lambda t: -adjusted(t), bracket=(2, 6)).x
    information = (2 * adjusted(peak) - adjusted(peak + 1e-3) - adjusted(peak - 1e-3)) / 1e-6
    at = {name: value[0] for name, value in at_variances(Y, SE, x, [np.exp(peak)]).items()}
    both = at["shrinkage"] * (1 - at["shrinkage"])
    sd = np.sqrt(at["variance"] + both**2 / (information + both) * at["residuals"] ** 2)
    result = eb.fit(eb.Normal(Y, se=SE), eb.NormalPrior(), method="adm")
    assert_allclose([result.mean, result.sd], [at["mean"], sd], rtol=1e-4)
    assert_allclose(result.interval(), at["mean"] + np.outer([-1.959964, 1.959964], sd), rtol=1e-3)


@pytest.mark.parametrize("method", ["bayes", "adm"])
def test_three_units_or_fewer_keep_their_raw_estimates(method):
    where = np.arange(8) < np.arange(5)[:, None]
    result = eb.fit(
        eb.Normal(np.tile(Y, (5, 1)), se=SE, where=where), eb.NormalPrior(), method=method
    )
    assert result.status.tolist() == [eb.Status.TOO_FEW_UNITS] * 4 + [eb.Status.OK]
    lower, upper = result.interval()
    assert_allclose([result.mean[3, :3], result.sd[3, :3]], [Y[:3], SE[:3]])
    assert_allclose(
        [lower[3, :3], upper[3, :3]], stats.norm.interval(0.95, Y[:3], SE[:3]), rtol=1e-5
    )
    assert_allclose(
        [result.mean[3, 3], result.sd[3, 3], upper[3, 3]], [Y[:3].mean(), np.inf, np.inf], rtol=1e-5
    )
    assert_allclose(result.shrinkage[3], ~where[3])

    limits = np.array(result.hyperparameters()["mean"][1:])
    assert_allclose(limits[:, 1], [-np.inf, np.inf])
    for k in [2, 3]:
        expected = stats.t.interval(0.95, k - 1, Y[:k].mean(), stats.sem(Y[:k]))
        assert_allclose(limits[:, k], expected, rtol=1e-4)


def test_a_prediction_is_finite_from_four_units():
    where = np.arange(8) < np.arange(3, 8)[:, None]
    result = eb.fit(eb.Normal(np.tile(Y, (5, 1)), se=SE, where=where), eb.NormalPrior())
    assert np.isinf(result.sd[:, -1]).tolist() == [True, False, False, False, False]
    for row, k in [(1, 4), (3, 6)]:
        dense = DenseBayes(Y[:k], SE[:k], design_matrix(k)).with_reference_prior(SE[:k])
        new = dense.at["coef"], dense.at["coef_cov"][:, 0] + dense.variances[:, None]
        assert_allclose(result.interval()[1][row, -1], dense.quantile(0.975, *new), rtol=1e-3)
        assert_allclose(result.sd[row, -1], dense.moments(*new)[1], rtol=1e-3)


def test_pooled_limits_and_predictions_of_awkward_datasets_match_a_dense_grid():
    rng = np.random.default_rng(3)
    for k in np.repeat([4, 5, 8, 30], 5):
        y, se, _ = awkward_dataset(rng, k)
        data = eb.Normal(np.resize(y, 32), se=np.resize(se, 32), where=np.arange(32) < k)
        result = eb.fit(data, eb.NormalPrior())
        dense = DenseBayes(y, se, design_matrix(k)).with_reference_prior(se)
        mean, variance = dense.at["coef"], dense.at["coef_cov"][:, 0]
        for found, extra in [
            (result.hyperparameters()["mean"][1:], 0),
            (np.array(result.interval())[:, -1], dense.variances[:, None]),
        ]:
            right = np.ravel([dense.quantile(q, mean, variance + extra) for q in (0.025, 0.975)])
            assert error_in_sds(found, right, np.ptp(right)) < 5e-3


def test_draws_of_an_unseen_unit_follow_its_interval():
    result = eb.fit(eb.Normal(Y, se=SE, where=np.arange(8) < 4), eb.NormalPrior())
    below = result.sample(jax.random.key(0), 20_000) < result.quantile(0.05)
    assert_allclose(below.mean(axis=0), 0.05, atol=0.006)


def four_units(model, spread, rng, n=4000):
    """Data, a prior, the true centre, new units, and the centre's se on the link's scale."""
    if model == "normal":
        theta = rng.normal(1, np.sqrt(spread), (n, 5))
        data, prior, noise = eb.Normal(rng.normal(theta[:, :4]), se=1.0), eb.NormalPrior(), 1
    elif model == "poisson":
        theta, noise = rng.gamma(1 / spread, spread, (n, 5)), 1 / 200
        data, prior = eb.Poisson(rng.poisson(200 * theta[:, :4]), exposure=200), eb.GammaPrior()
    else:
        theta, noise = 1 / rng.gamma(1 / spread, spread, (n, 5)), 2 / 30
        data = eb.SampleVariance(theta[:, :4] * rng.chisquare(30, (n, 4)) / 30, df=30)
        prior = eb.InverseGammaPrior()
    return data, prior, theta[:, 4:], np.sqrt((spread + noise) / 4)


@pytest.mark.parametrize(
    ("model", "spreads"), [("normal", [1, 30]), ("poisson", [0.02, 0.3]), ("variance", [0.1, 0.5])]
)
def test_four_units_give_usable_pooled_and_prediction_intervals(model, spreads):
    rng, link = np.random.default_rng(0), np.positive if model == "normal" else np.log
    for spread in spreads:
        data, prior, new, se = four_units(model, spread, rng)
        result = eb.fit(data, prior)
        _, lower, upper = result.hyperparameters()[prior.centre_name]
        assert np.mean((lower <= 1) & (upper >= 1)) > 0.935
        assert np.median(link(upper) - link(lower)) < 1.5 * 2 * stats.t.ppf(0.975, 3) * se
        below = result.predict().cdf(new)
        assert np.mean((below > 0.025) & (below < 0.975)) > 0.935


@pytest.mark.parametrize("k", [4, 20])
def test_intervals_cover_where_reml_does_not(k):
    rng, replicates = np.random.default_rng(k), 20_000
    worst = {"bayes": 1.0, "reml": 1.0}
    for v in [np.ones(k), np.geomspace(0.1, 10, k), np.append(0.01, np.ones(k - 1))]:
        for between in [0, 0.1, 0.3, 1, 10]:
            theta = rng.normal(size=(replicates, k)) * np.sqrt(between)
            data = eb.Normal(theta + rng.normal(size=theta.shape) * np.sqrt(v), se=np.sqrt(v))
            for method in worst:
                lower, upper = np.array(eb.fit(data, eb.NormalPrior(), method=method).interval())
                covered = np.mean((lower <= theta) & (theta <= upper), axis=0)
                worst[method] = min(worst[method], covered.min())
    assert worst["bayes"] >= 0.935
    assert worst["reml"] < 0.8


def test_a_bad_traced_hyperprior_is_invalid_input():
    fit = lambda scale: eb.fit(
        eb.Normal(Y, se=SE), eb.NormalPrior(), method="adm", hyperprior=eb.half_normal(scale)
    )
    result = jax.vmap(fit)(np.array([5, 0, -1, np.nan]))
    assert result.status.tolist() == [eb.Status.OK] + [eb.Status.INVALID_INPUT] * 3
    assert np.isnan(result.mean[1:]).all()
