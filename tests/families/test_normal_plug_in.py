"""REML, ML, Paule-Mandel and DerSimonian-Laird against metafor, exact optima and dense grids."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import (
    at_variances,
    awkward_dataset,
    design_matrix,
    error_in_sds,
    global_maximum,
    reference,
)
from scipy import stats

import jaxeb as eb

METAFOR, HARD = reference("metafor")["cases"], reference("hard_cases")
TOLERANCE = {"float32": 1e-3, "float64": 1e-6}
WIDTH = 20


def padded(values):
    """Every case gets the same shape, and so the same compiled code."""
    values = np.array(values, float)
    return np.concatenate([values, np.full((WIDTH - len(values), *values.shape[1:]), np.nan)])


def fit_case(case, method, prior=None):
    y, se = padded(case["y"]), padded(case["se"])
    covariates = padded(case["covariates"]) if "covariates" in case else None
    data = eb.Normal(y, se=se, where=~np.isnan(y + se))
    return eb.fit(data, prior or eb.NormalPrior(), covariates=covariates, method=method)


@pytest.mark.parametrize("method", ["reml", "ml", "pm", "dl"])
def test_metafor(method, dtype):
    for case in METAFOR.values():
        result, expected, k = fit_case(case, method), case[method], len(case["y"])
        sd = np.array(expected["blup_se"])
        assert error_in_sds(result.mean[:k], expected["mean"], sd) < TOLERANCE[dtype]
        assert error_in_sds(result.sd[:k], sd, sd) < TOLERANCE[dtype]
        assert_allclose(result.prior.variance, expected["variance"], rtol=TOLERANCE[dtype])
        beta = np.append(result.prior.mean, result.prior.coef if "covariates" in case else [])
        assert error_in_sds(beta, expected["beta"], expected["beta_se"]) < TOLERANCE[dtype]
        assert result.status == (eb.Status.OK if expected["variance"] else eb.Status.BOUNDARY)


def test_hyperparameter_intervals_are_wald_and_q_profile():
    case = METAFOR["bcg_latitude_year"]
    found = fit_case(case, "reml").hyperparameters(0.9)
    margin = stats.norm.ppf(0.95) * np.array(case["reml"]["beta_se"])
    expected = np.array(case["reml"]["beta"]) + np.outer([0, -1, 1], margin)
    assert_allclose(np.column_stack([found["mean"], found["coef"]]), expected, rtol=1e-3)

    y, se, limits = (
        np.array(case["y"]),
        np.array(case["se"]),
        np.array(found["variance"][1:], float),
    )
    residuals = at_variances(y, se, design_matrix(13, case["covariates"]), limits)["residuals"]
    q = np.sum(residuals**2 / (se**2 + limits[:, None]), axis=1)
    assert_allclose(stats.chi2.sf(q, 10), [0.05, 0.95], rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "scoring_never_converges",
        "missing_units",
        "zero_and_infinite_se",
        "tail_probability_cancels",
    ],
)
def test_hard_cases(name, dtype):
    case = dict(HARD["cases"][name])
    case["se"] = [1e-12 if se == 0 else se for se in case["se"]]
    right, k = case["right"], len(case["y"])
    result = fit_case(case, "reml")
    known = fit_case(case, "reml", result.prior)
    assert_allclose(result.prior.variance, right["variance"], rtol=TOLERANCE[dtype])
    assert_allclose(result.mean[:k], right["posterior_mean"], atol=TOLERANCE[dtype] / 100)
    assert_allclose(known.mean[:k], right["posterior_mean"], atol=TOLERANCE[dtype] / 100)
    assert_allclose(known.sd[:k], right["plugin_posterior_sd"], atol=TOLERANCE[dtype] / 100)
    if "plugin_false_sign_rate" in right:
        assert_allclose(
            known.false_sign_rate[:k], right["plugin_false_sign_rate"], rtol=TOLERANCE[dtype]
        )


def test_the_higher_of_two_peaks_is_found(dtype):
    for case in HARD["two_maxima"]:
        result = fit_case(case, case["method"].lower())
        assert_allclose(result.prior.variance, case["variance"], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize("covariates", [0, 2])
def test_awkward_datasets_reach_the_global_maximum(method, covariates):
    rng = np.random.default_rng(covariates)
    for _ in range(60):
        k = rng.integers(covariates + 3, WIDTH)
        y, se, x = awkward_dataset(rng, k, covariates)
        result = fit_case({"y": y, "se": se, **({"covariates": x} if covariates else {})}, method)
        design = design_matrix(k, x if covariates else None)
        exact = at_variances(y, se, design, [global_maximum(y, se, design, method)])
        sd = np.sqrt(exact["variance"][0])
        assert error_in_sds(result.mean[:k], exact["mean"][0], sd) < 1e-3
        assert error_in_sds(result.sd[:k], sd, sd) < 1e-3


def test_nearly_tied_peaks_are_told_apart():
    case = HARD["two_maxima"][0]
    winners = set()
    for outlier in np.linspace(-9.8, -11.5, 60):
        y, se = np.array([*case["y"][:4], outlier]), np.array(case["se"])
        expected = global_maximum(y, se, design_matrix(5), "reml")
        assert_allclose(fit_case({"y": y, "se": se}, "reml").prior.variance, expected, rtol=1e-3)
        winners.add(expected > 1)
    assert winners == {False, True}


@pytest.mark.parametrize("method", ["reml", "pm", "dl"])
@pytest.mark.parametrize("spread", [0.2, 3.0])
def test_a_tiny_se_gives_the_limit_of_an_exact_value(method, spread):
    y = 5 + spread * np.random.default_rng(1).normal(size=8)
    with jax.enable_x64(True):
        limit = jax.device_get(fit_case({"y": y, "se": [1e-5, *np.ones(7)]}, method))
    for tiny in [1e-4, 1e-8, 1e-15, 1e-30]:
        result = fit_case({"y": y, "se": [tiny, *np.ones(7)]}, method)
        assert result.status == limit.status
        assert_allclose(result.mean[:8], limit.mean[:8], atol=1e-5)
        assert_allclose(result.prior.variance, limit.prior.variance, rtol=1e-4)
        assert_allclose(result.sd[0], tiny, rtol=1e-3)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.adam(0.05)])
def test_any_optax_optimizer_finds_the_same_peak(optimizer):
    case = METAFOR["bcg"]
    data = eb.Normal(case["y"], se=case["se"])
    result = eb.fit(data, eb.NormalPrior(), method="reml", optimizer=optimizer)
    assert_allclose(result.prior.variance, case["reml"]["variance"], rtol=1e-4)


def test_an_optimizer_that_gets_nowhere_is_reported():
    data = eb.Normal(METAFOR["bcg"]["y"], se=METAFOR["bcg"]["se"])
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = eb.fit(data, eb.NormalPrior(), method="reml", optimizer=optax.sgd(1e-7))
    assert result.status == eb.Status.NOT_CONVERGED


def test_heterogeneity_matches_its_definition():
    case = METAFOR["bcg_latitude_year"]
    y, se = np.array(case["y"]), np.array(case["se"])
    for x, df in [(None, 12), (case["covariates"], 10)]:
        q = np.sum((at_variances(y, se, design_matrix(13, x), [0])["residuals"] / se) ** 2)
        result = eb.heterogeneity(eb.Normal(y, se=se), covariates=x)
        assert_allclose(result, [q, stats.chi2.sf(q, df), 1 - df / q], rtol=1e-4)


def test_heterogeneity_holds_for_many_units():
    y = np.random.default_rng(0).normal(size=1_000_000).astype("float32") * np.float32(1.003)
    q = np.sum((y - y.mean(dtype=float)) ** 2, dtype=float)
    assert_allclose(
        eb.heterogeneity(eb.Normal(y, se=1)).p_value, stats.chi2.sf(q, len(y) - 1), rtol=0.01
    )


def test_bundled_data_match_the_published_tables():
    for name in ["eight_schools", "baseball", "bcg"]:
        columns = getattr(eb.datasets, name)()
        assert_allclose([columns["y"], columns["se"]], [METAFOR[name]["y"], METAFOR[name]["se"]])
    trials = eb.datasets.bcg()
    assert_allclose(
        np.c_[trials["latitude"], trials["year"]], METAFOR["bcg_latitude_year"]["covariates"]
    )


@pytest.mark.parametrize("prior", [eb.NormalPrior(), eb.PointNormalPrior(null_weight=0.0)])
def test_a_schedule_may_start_from_zero(prior):
    y = np.random.default_rng(0).normal(0, 2.5, 20)
    warm = optax.adam(optax.warmup_cosine_decay_schedule(0.0, 0.1, 10, 2000))
    result = eb.fit(eb.Normal(y, se=1.0), prior, method="ml", optimizer=warm)
    assert_allclose(result.prior.variance, y.var() - 1, rtol=1e-3)
