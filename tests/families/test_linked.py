"""The gamma, beta and inverse gamma priors, against R, exact optima and dense grids."""

import functools

import jax
import mpmath
import numpy as np
import pytest
from count_oracles import DenseCounts, SampledRegression, simulate
from numpy.testing import assert_allclose, assert_array_equal
from oracles import error_in_sds, reference
from scipy import optimize, stats

import jaxeb as eb

CASES = reference("conjugate")["cases"] | reference("hard_cases")["cases"]
MEANS, LOG_MARGINAL = {"float32": 2e-3, "float64": 1e-5}, {"float32": 0.02, "float64": 1e-4}
MODELS = {
    "poisson": (eb.Poisson, "exposure", eb.GammaPrior),
    "binomial": (eb.Binomial, "trials", eb.BetaPrior),
    "variance": (eb.SampleVariance, "df", eb.InverseGammaPrior),
}


def fit(model, first, second, width=20, **options):
    """Units of size 0 pad every case to one shape, and so to the same compiled code."""
    observation, name, prior = MODELS[model]
    pad = lambda x: np.pad(np.broadcast_to(x, len(first)), (0, width - len(first)))
    return eb.fit(observation(pad(first), **{name: pad(second)}), prior(), **options)


def assert_matches(result, mean, log_marginal, dtype):
    assert_allclose(result.mean[: len(mean)], mean, rtol=MEANS[dtype])
    assert_allclose(result.log_marginal, log_marginal, atol=LOG_MARGINAL[dtype])


def test_poisson_maximum_likelihood(dtype):
    pumps = eb.datasets.pumps()
    result, right = (
        fit("poisson", pumps["failures"], pumps["hours"], method="ml"),
        CASES["pumps"]["ml"],
    )
    assert_matches(result, right["mean"], right["log_marginal"], dtype)
    for name, status in [("negative_moment_variance", "BOUNDARY"), ("huge_counts_float32", "OK")]:
        case = CASES[name]
        result = fit("poisson", case["counts"], case["exposure"], method="ml")
        assert_matches(result, case["right"]["posterior_mean"], case["right"]["loglik"], dtype)
        assert result.status == eb.Status[status]

    huge = fit(
        "poisson", np.array(case["counts"]) * 1000, np.array(case["exposure"]) * 1000, method="ml"
    )
    assert_allclose(huge.mean[:6], np.divide(case["counts"], case["exposure"]), rtol=1e-5)
    assert_allclose(1 / huge.prior.dispersion, case["right"]["gamma_shape"], rtol=2e-3)
    assert_matches(fit("poisson", [0, 0, 0], [1, 5, 2], method="ml"), [0, 0, 0], 0, dtype)


def test_poisson_regression():
    case = CASES["ships_by_year"]
    result = fit(
        "poisson", case["counts"], case["exposure"], 34, covariates=case["covariates"], method="ml"
    )
    assert_matches(result, case["ml"]["mean"], case["ml"]["log_marginal"], "float32")
    assert_allclose([np.log(result.prior.mean), *result.prior.coef], case["ml"]["beta"], rtol=1e-4)


def test_binomial_maximum_likelihood(dtype):
    ml = functools.partial(fit, "binomial", width=844, method="ml")
    nodes, right = eb.datasets.lymph_nodes(), CASES["lymph_nodes"]["ml"]
    assert_matches(
        ml(nodes["positive"], nodes["removed"]), right["mean"], right["log_marginal"], dtype
    )
    for name in ["beta_binomial_limit", "all_zero_successes"]:
        case, right = CASES[name], CASES[name]["right"]
        for flip in [False, True]:
            result = ml(np.abs(flip * np.array(case["trials"]) - case["successes"]), case["trials"])
            assert_matches(
                result, np.abs(flip - np.array(right["posterior_mean"])), right["loglik"], dtype
            )
            assert result.status == eb.Status.BOUNDARY


def test_the_beta_binomial_approaches_the_binomial(dtype):
    case = CASES["beta_binomial_limit"]
    right = case["right"]["loglik_at"]
    data = eb.Binomial(np.tile(case["successes"], (5, 1)), trials=case["trials"])
    result = eb.fit(data, eb.BetaPrior(mean=0.03, dispersion=1 / np.array(right["concentration"])))
    assert_allclose(result.log_marginal, right["loglik"], atol=LOG_MARGINAL[dtype] / 100)


def test_a_beta_tail_is_differentiable_in_the_shapes():
    case, right = (
        CASES["no_gradient_through_beta_tail"],
        CASES["no_gradient_through_beta_tail"]["right"],
    )
    data = eb.Binomial(case["successes"], trials=case["trials"])
    known = lambda a, b: eb.fit(data, eb.BetaPrior(mean=a / (a + b), dispersion=1 / (a + b)))
    slopes = jax.jit(jax.jacfwd(lambda a, b: known(a, b).sf(0.25), (0, 1)))(2.0, 6.0)
    assert_allclose(slopes, [right["d_by_alpha"], right["d_by_beta"]], rtol=1e-3)
    assert_allclose(
        known(2, 6).interval(), [[0, *right["lower_95"][1:]], right["upper_95"]], rtol=1e-4
    )


def test_moments_match_limma(dtype):
    genes, zeros = CASES["simulated_genes"], CASES["zero_variances"]
    result = fit("variance", genes["s2"], genes["df"], 200, method="moments")
    assert_allclose(result.mean, genes["limma"]["moderated"], rtol=MEANS[dtype])
    found = [1 / result.prior.dispersion, result.prior.scale]
    assert_allclose(
        found, [genes["limma"]["prior_df"], genes["limma"]["prior_scale"]], rtol=MEANS[dtype]
    )
    result = fit("variance", zeros["s2"], zeros["df"], 200, method="moments")
    assert_allclose(result.mean[:10], zeros["right"]["posterior_variance"], rtol=MEANS[dtype])
    assert_allclose(
        fit("variance", [1, 1.1, 1.5], 4, 200, method="moments").mean, 1.2, rtol=MEANS[dtype]
    )


def test_moderated_t():
    genes = CASES["simulated_genes"]
    estimate = np.linspace(-3, 3, 200)
    result = eb.moderated_t(estimate, eb.SampleVariance(genes["s2"], df=4), unscaled_se=0.5)
    t, df = estimate / 0.5 / np.sqrt(genes["limma"]["moderated"]), 4 + genes["limma"]["prior_df"]
    assert_allclose([result.t, result.df / df], [t, np.ones(200)], rtol=1e-5)
    assert_allclose(result.p_value, 2 * stats.t.sf(np.abs(t), df), rtol=1e-4)


def test_variance_maximum_likelihood_and_its_profile():
    s2 = np.array(CASES["simulated_genes"]["s2"][:20])
    result = fit("variance", s2, 4, method="ml")
    likelihood = lambda scale, dispersion: stats.f.logpdf(s2, 4, 1 / dispersion, scale=scale).sum()
    best = optimize.minimize(
        lambda x: -likelihood(*np.exp(x)), [-3, -2], method="Nelder-Mead", tol=1e-9
    )
    assert_allclose([result.prior.scale, result.prior.dispersion], np.exp(best.x), rtol=1e-4)
    assert_allclose(result.log_marginal, -best.fun, atol=1e-3)
    upper = float(result.hyperparameters()["dispersion"][2])
    profile = optimize.minimize_scalar(lambda x: -likelihood(np.exp(x), upper), (-4, -3))
    assert_allclose(2 * (profile.fun - best.fun), stats.chi2.ppf(0.95, 1), rtol=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_the_default_matches_a_dense_grid(model):
    rng = np.random.default_rng(3)
    cases = [simulate(rng, model, k) for k in [4, 5, 5, 8, 8, 20]]
    if model == "variance":  # an outlier that flattens the scale's posterior
        cases.append((np.array([8.7e-5, 1.356, 0.4125, 0.4644, 0.7112]), np.geomspace(1, 30, 5)))
    else:
        cases.append((np.zeros(5), np.array([20.0, 35, 50, 15, 80])))
    for first, second in cases:
        result, dense, k = fit(model, first, second), DenseCounts(model, first, second), len(first)
        assert_allclose((result.mean[:k] - dense.mean) / dense.sd, 0, atol=0.01)
        assert_allclose(result.sd[:k] / dense.sd, 1, atol=0.01)
        for q in [0.025, 0.975]:
            quantile = np.array(result.quantile(q)[:k], float)
            if model == "variance":  # its sd is the precision's, so compare on that scale
                margin = 0.01 * dense.sd / dense.mean**2
                assert np.all(dense.cdf(1 / (1 / quantile + margin)) <= q)
                assert np.all(dense.cdf(1 / np.maximum(1 / quantile - margin, 1e-30)) >= q)
            else:
                assert dense.brackets(q, quantile, 0.01).all()


def test_the_default_with_a_covariate_or_a_given_dispersion():
    rng = np.random.default_rng(4)
    x = rng.normal(size=6)
    counts, exposure = rng.poisson(np.exp(0.5 * x)), np.ones(6)
    data = eb.Poisson(counts, exposure=exposure)
    for result, dense in [
        (
            eb.fit(data, eb.GammaPrior(), covariates=x),
            DenseCounts("poisson", counts, exposure, x, size=(30, 40, 30)),
        ),
        (
            eb.fit(data, eb.GammaPrior(dispersion=0.5)),
            DenseCounts("poisson", counts, exposure, dispersion=0.5),
        ),
    ]:
        assert_allclose((result.mean - dense.mean) / dense.sd, 0, atol=0.01)
        assert_allclose(result.sd / dense.sd, 1, atol=0.01)
    draws = np.asarray(result.sample(jax.random.key(0), 20_000))
    assert_allclose(draws.mean(axis=0), dense.mean, rtol=0.02)
    assert np.corrcoef(draws.T)[0, 1] > 0.05


def test_upper_limits_with_a_covariate_and_no_events():
    x, zeros, exposure = np.linspace(-1, 1, 6) ** 3, np.zeros(6), np.ones(6)
    result = eb.fit(eb.Poisson(zeros, exposure=exposure), eb.GammaPrior(), covariates=x)
    dense = DenseCounts("poisson", zeros, exposure, x, size=(30, 70, 30))
    assert dense.brackets(0.975, np.array(result.interval()[1], float), 0.01).all()


def test_the_default_with_several_covariates():
    rng = np.random.default_rng(1)
    x, exposure = rng.normal(size=(20, 3)), rng.uniform(0.3, 2, 20)
    counts = rng.poisson(2 * exposure * np.exp(0.4 * x[:, 0]) * rng.gamma(3, 1 / 3, 20))
    result = eb.fit(eb.Poisson(counts, exposure=exposure), eb.GammaPrior(), covariates=x)
    sampled = SampledRegression(counts, exposure, x, draws=2**10)
    assert_allclose((result.mean - sampled.mean) / sampled.sd, 0, atol=0.01)
    assert_allclose(result.sd / sampled.sd, 1, atol=0.01)


def test_three_units_get_exact_raw_intervals():
    y, n = np.array([0, 3, 10]), np.array([5, 8, 10])
    raw = {
        "poisson": (stats.gamma.ppf(0.025, y + 1e-300) / n, stats.gamma.ppf(0.975, y + 1) / n),
        "binomial": np.transpose(
            [stats.binomtest(*pair).proportion_ci() for pair in zip(y, n, strict=True)]
        ),
        "variance": (y * n / stats.chi2.ppf(0.975, n), y * n / stats.chi2.ppf(0.025, n)),
    }
    for model, limits in raw.items():
        result = fit(model, y, n)
        assert result.status == eb.Status.TOO_FEW_UNITS
        assert [result.quantile(0.025)[3], result.cdf(0)[3]] == [0, 0]
        assert_allclose(result.mean[:3], y if model == "variance" else y / n, rtol=1e-6)
        assert_allclose([result.quantile(0.025)[:3], result.quantile(0.975)[:3]], limits, rtol=1e-4)


def test_infinite_moments_are_reported_as_such():
    pumps = eb.datasets.pumps()
    result = fit("poisson", pumps["failures"], pumps["hours"])
    assert_allclose(result.mean[-1], result.prior.mean, rtol=1e-5)
    assert result.sd[-1] == np.inf
    assert 1 < result.quantile(0.975)[-1] < 10

    zeros = CASES["zero_variances"]
    result = fit("variance", zeros["s2"], zeros["df"])
    assert_allclose(
        result.mean[8], result.prior.scale / (1 + 4 * result.prior.dispersion), rtol=1e-5
    )
    assert_array_equal(result.mean[:8], fit("variance", zeros["s2"][:8], 4).mean[:8])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eb.Poisson([1, -2]), r"`counts\[1\]` is -2"),
        (lambda: eb.Poisson([1, 2], exposure=[1, 0]), r"`counts\[1\]` is 2.*`exposure` is 0"),
        (lambda: eb.Binomial([1, 7], trials=5), r"`successes\[1\]` is 7.*more than"),
        (lambda: eb.SampleVariance([1, np.nan], df=3), r"`s2\[1\]` is nan"),
        (lambda: eb.BetaPrior(mean=1.5), "from 0 to 1"),
        (lambda: eb.InverseGammaPrior(scale=0.0), "positive"),
        (lambda: eb.fit(eb.Poisson([1, 2]), eb.BetaPrior()), "for Binomial data"),
        (lambda: eb.fit(eb.Poisson([1, 2]), eb.GammaPrior(), method="reml"), "offers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


RISING = np.array([0.0, 3, 9, 2, 25, 7, 14, 40])


@pytest.mark.parametrize("years", [np.arange(2000.0, 2008), np.arange(2008.0, 2000, -1)])
def test_a_fitted_prior_survives_an_intercept_beyond_the_floats(years):
    result = eb.fit(eb.Poisson(RISING), eb.GammaPrior(), covariates=years, method="ml")
    known = eb.fit(eb.Poisson(RISING), result.prior, covariates=years, method="ml")
    assert_allclose(known.mean, result.mean, rtol=2e-3)


def test_an_overflowing_prediction_stays_out_of_the_gradient():
    @jax.jit
    @jax.grad
    def slope(counts, x, where):
        data = eb.Poisson(counts, where=where)
        return eb.fit(data, eb.GammaPrior(), covariates=x, method="ml").mean[1]

    x = np.arange(8.0)
    assert_allclose(slope(RISING, np.r_[x[:7], 9999], x < 7), slope(RISING, x, x < 7), atol=1e-6)
    assert_array_equal(slope(RISING, x, x < 2), x == 1)  # too few units: the raw estimate


def test_a_level_with_no_events_converges():
    level = np.arange(8.0) > 3
    result = eb.fit(eb.Poisson(RISING * level), eb.GammaPrior(), covariates=level, method="ml")
    assert result.status == eb.Status.OK
    assert_allclose(result.mean[:4], 0, atol=1e-5)


def test_moments_with_a_given_scale_are_consistent():
    rng = np.random.default_rng(0)
    s2 = rng.chisquare(6, 50_000) / 6 / rng.chisquare(1, 50_000)
    result = eb.fit(eb.SampleVariance(s2, df=6), eb.InverseGammaPrior(scale=1.0), method="moments")
    assert_allclose(result.prior.dispersion, 1, rtol=0.03)


def test_complete_pooling_of_huge_overdispersed_counts():
    counts = np.round(1e7 * np.random.default_rng(0).gamma(4, 0.25, 6))
    result = eb.fit(eb.Poisson(counts, exposure=np.ones(6)), eb.GammaPrior(dispersion=0.0))
    assert_allclose(result.sd, counts.sum() ** 0.5 / 6, rtol=1e-3)


def test_a_peak_beyond_a_flat_shoulder_is_reached():
    s2 = [0.00794084, 0.61509705, 1.20379102, 1.15574789, 1.88837075]
    result = fit("variance", s2, np.geomspace(1, 30, 5))
    assert result.status == eb.Status.OK  # Newton's steps could cycle with the end of the bracket


@pytest.mark.parametrize("name", ["86 events", "226 events"])
def test_thirty_one_dummies_match_mcmc_in_any_order(name):
    case, rng = reference("count_regressions")["cases"][name], np.random.default_rng(0)
    x, data = np.eye(32)[np.arange(128) % 32], eb.Poisson(case["counts"])
    result = eb.fit(data, eb.GammaPrior(), covariates=x[:, 1:])
    assert error_in_sds(result.mean, case["mean"], np.array(case["sd"])) < 0.02
    assert_allclose(result.sd, case["sd"], rtol=0.06)
    # Another order of the columns, and another level left out.
    other = eb.fit(data, eb.GammaPrior(), covariates=x[:, rng.permutation(31)])
    assert error_in_sds(other.mean, result.mean, result.sd) < 0.005
    assert_allclose(other.sd, result.sd, rtol=0.01)


@pytest.mark.parametrize("method", ["moments", "ml", "bayes"])
def test_variances_that_are_rounding_error_count_as_zero(method):
    rng = np.random.default_rng(0)
    s2 = np.tile(0.05 * rng.chisquare(4, 200) / 4 * 8 / rng.chisquare(8, 200), (5, 1))
    s2[:3, :10], s2[3:, :120] = [[0], [1e-30], [1e-12]], [[0], [1e-30]]
    result = eb.fit(eb.SampleVariance(s2, df=4), eb.InverseGammaPrior(), method=method)
    assert_allclose(result.mean, result.mean[np.array([0, 0, 0, 3, 3])], rtol=1e-5)
    assert 4 < 1 / result.prior.dispersion[0] < 20


def test_variances_that_really_differ_hugely_are_kept():
    s2 = np.geomspace(1e-12, 1e12, 200)
    result = eb.fit(eb.SampleVariance(s2, df=100), eb.InverseGammaPrior(), method="ml")
    assert_allclose(result.mean[10:], s2[10:], rtol=0.01)


def test_log_p_values_survive_float32():
    s2 = np.random.default_rng(0).chisquare(198, 6) / 198
    test = eb.moderated_t([0, 0.1, -1, 12, 60, 1e5], eb.SampleVariance(s2, df=198), unscaled_se=1)
    t, df, _, _ = np.array(test, float)
    tail = lambda t, df: mpmath.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True)
    right = [float(mpmath.log(tail(*pair))) for pair in zip(t, df, strict=True)]
    assert_allclose(test.log_p_value, right, rtol=1e-4)

    y = np.linspace(-1, 1, 11) * np.array([[0.1], [3], [30], [1e4]])
    test = eb.heterogeneity(eb.Normal(y, se=1.0))
    right = [mpmath.log(mpmath.gammainc(5, q / 2, regularized=True)) for q in np.sum(y**2, axis=1)]
    assert_allclose(test.log_p_value, np.array(right, float), rtol=1e-4, atol=1e-6)


def test_a_few_huge_variances_do_not_make_the_rest_rounding_error():
    s2 = np.random.default_rng(0).chisquare(100, 200) / 100 * np.where(np.arange(200) < 3, 1e10, 1)
    result = eb.fit(eb.SampleVariance(s2, df=100), eb.InverseGammaPrior(), method="ml")
    assert_allclose(result.mean[3:], s2[3:], rtol=0.05)
    given = eb.InverseGammaPrior(scale=1e-10, dispersion=0.1)
    result = eb.fit(eb.SampleVariance([1, 1.1, 0.9, 5e-10], df=10), given)
    assert_allclose(result.mean[-1], 3e-10, rtol=1e-5)
