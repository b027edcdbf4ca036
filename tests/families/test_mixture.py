"""The mixture priors, against other tools' answers and against plain NumPy."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import reference
from scipy import optimize, special, stats

import jaxeb as eb
from jaxeb.model.units import Units
from jaxeb.numerics import simplex, tables

REFERENCE = reference("nonparametric")
SPARSE, NODES = REFERENCE["npmle"]
EFFECTS = eb.Normal(SPARSE["y"], se=SPARSE["se"])
LYMPH = eb.Binomial(NODES["successes"], trials=NODES["trials"])


def column(values):
    return np.asarray(values, float)[..., None]


def likelihood_and_gap(table, weights):
    """The log likelihood, and the bound on its shortfall per unit, in float64."""
    weights = np.asarray(weights, float) / np.sum(np.asarray(weights, float))
    f = table @ weights
    return np.log(f).sum(), (table / f[:, None]).mean(axis=0).max() - 1


@pytest.mark.parametrize(("case", "error"), [(SPARSE, 2e-4), (NODES, 2.5e-3)], ids=["y", "nodes"])
def test_npmle_matches_mixsqp(case, error):
    if case is SPARSE:
        data, table = (
            EFFECTS,
            stats.norm.pdf(column(case["y"]), case["support"], column(case["se"])),
        )
    else:
        counts = column(case["successes"]), column(case["trials"])
        data, table = LYMPH, stats.binom.pmf(*counts, case["support"])
    fit = eb.fit(data, eb.NonparametricPrior(support=case["support"], bandwidth=0), method="ml")
    value, gap = likelihood_and_gap(table, fit.prior.weights)
    assert value > case["log_marginal"] - 1e-3
    assert gap < 1.1e-5
    assert_allclose(fit.mean, case["mean"], atol=error)


def test_scale_mixture_matches_ashr():
    case = REFERENCE["scale_mixture"]
    fit = eb.fit(EFFECTS, eb.ScaleMixturePrior(mean=0.0, scales=case["scales"]), method="ml")
    assert_array_equal(np.asarray(fit.prior.weights) == 0, np.equal(case["weights"], 0))
    assert_allclose(fit.log_marginal, case["log_marginal"], atol=5e-4)
    assert_allclose(fit.mean, case["mean"], atol=1e-4)
    assert_allclose(fit.predict(EFFECTS).sd, case["sd"], atol=1e-4)
    assert_allclose(fit.false_sign_rate, case["lfsr"], atol=2e-5)


def test_log_spline_matches_deconvolver():
    case = REFERENCE["log_spline"]
    fit = eb.fit(LYMPH, eb.LogSplinePrior(support=case["support"]))
    assert_allclose(fit.prior.weights, case["weights"], rtol=1e-4)


def test_log_spline_leaves_precise_units_where_they_are():
    rng, index = np.random.default_rng(6), np.arange(2000)
    for se in (np.where(index < 50, 1e-3, 1), index * 0 + 1e-3, 10 ** rng.uniform(-4, 0, 2000)):
        y, precise = rng.normal(rng.normal(0, 2, 2000), se), se <= 1e-3
        fit = eb.fit(eb.Normal(y, se=se), eb.LogSplinePrior())
        assert fit.status == eb.Status.OK
        assert np.max(np.abs((fit.mean - y) / se)[precise]) < 0.1
        assert_allclose(fit.sd[precise], se[precise], rtol=0.01)


def test_a_far_component_is_accurate_if_it_has_all_the_weight():
    prior = eb.NonparametricPrior(support=[1e-5, 30.0], weights=[1.0, 0.0], bandwidth=0.3)
    z = np.linspace(-16, 0, 20_001)
    mass = special.softmax(30 * z - np.exp(z) + stats.norm.logpdf(z, np.log(1e-5), 0.3))
    assert_allclose(eb.fit(eb.Poisson([30]), prior).mean, mass @ np.exp(z), rtol=1e-4)


def test_solver_recovers_from_a_zero_weight_without_storing_its_table(monkeypatch):
    case = REFERENCE["hard_cases"]["npmle_false_convergence"]
    y, grid = (np.float32(case["input"][name]) for name in ("y", "grid"))
    y = np.tile(y, 8001)  # several blocks, the last of them padded
    monkeypatch.setattr(tables, "_STORED_BYTES", 0)
    log_table = lambda block: -0.5 * (block - grid[:, None]) ** 2
    start = np.float32([0.5, 0.5, 0])
    solution = jax.jit(lambda y: simplex.mixture_weights(log_table, y, y * 0 + 1, 3, None, start))(
        y
    )
    assert solution.converged
    assert_allclose(solution.weights, case["right"]["weights"], atol=1e-5)
    assert solution.weights[1] == 0


def test_solver_meets_its_gap_with_a_sampled_hessian():
    rng = np.random.default_rng(5)

    @jax.jit
    def solve(y, grid):
        log_table = lambda block: -0.5 * (block - grid[:, None]) ** 2
        return simplex.mixture_weights(log_table, y, y * 0 + 1, len(grid), None)

    for theta in (rng.standard_t(3, 40_000), rng.normal(0, 30, 40_000)):
        y = rng.normal(theta).astype("float32")
        grid = np.linspace(y.min(), y.max(), 120, dtype="float32")
        table = np.exp(-0.5 * (column(y) - grid) ** 2)
        assert likelihood_and_gap(table, solve(y, grid).weights)[1] < 2e-5


def test_members_match_a_direct_calculation():
    y, se = np.array([0.3, -1.9, 2.6, 12.0, np.nan]), np.array([1, 0.7, 1.2, 1, 1])
    scales, weights = np.array([0, 0.05, 3]), np.array([0.7, 0.2, 0.1])
    prior = eb.ScaleMixturePrior(mean=0.0, scales=scales, weights=10 * weights)
    fit = eb.fit(eb.Normal(y, se=se, where=~np.isnan(y)), prior)

    total = column(np.where(np.isnan(y), 1e8, se)) ** 2 + scales**2
    joint = weights * stats.norm.pdf(column(np.nan_to_num(y)), 0, np.sqrt(total))
    shares, on_data = joint / column(joint.sum(1)), scales**2 / total
    means, sds = on_data * column(np.nan_to_num(y)), scales * np.sqrt(1 - on_data)

    def cdf(x):
        smooth = shares[:, 1:] * stats.norm.cdf(column(x), means[:, 1:], sds[:, 1:])
        return smooth.sum(1) + shares[:, 0] * (np.asarray(x) >= 0)

    mean = (shares * means).sum(1)
    assert_allclose(fit.mean, mean, rtol=1e-5, atol=1e-7)
    assert_allclose(fit.sd**2, (shares * (sds**2 + (means - column(mean)) ** 2)).sum(1), rtol=1e-5)
    assert_allclose(fit.shrinkage, 1 - (shares * on_data).sum(1), rtol=1e-5)
    assert_allclose(fit.cdf(0.0), cdf(0.0), rtol=1e-4)
    assert cdf(0.0)[3] < 1e-25
    for q in (0.001, 0.1, 0.5, 0.9, 0.999):
        x = np.asarray(fit.quantile(q))
        inside = (cdf(-1e-30) < q) & (q <= cdf(0.0))
        assert_array_equal(x == 0, inside)
        assert_allclose(np.minimum(cdf(x), 1 - cdf(x))[~inside], min(q, 1 - q), rtol=1e-4)
    assert_array_equal(fit.quantile(0.0), -np.inf)

    draws = np.asarray(fit.sample(jax.random.key(0), 4000))
    assert_allclose(np.mean(draws == 0, axis=0), shares[:, 0], atol=0.03)
    assert_allclose(np.mean(draws <= 1, axis=0), cdf(1.0), atol=0.03)
    with pytest.raises(ValueError, match="no unbiased derivative"):
        jax.jvp(lambda fit: fit.sample(jax.random.key(0), 1), (fit,), (tangent(fit),))


def tangent(tree):
    floating = lambda x: np.issubdtype(x.dtype, np.floating)
    one = lambda x: (
        np.ones(x.shape, x.dtype) if floating(x) else np.zeros(x.shape, jax.dtypes.float0)
    )
    return jax.tree.map(one, tree)


def test_quantiles_of_the_empirical_prior_are_its_own_values():
    theta = np.float32([3.0, 0.1, 0.0, 7.3, 0.1, 1.7])
    counts = np.array([0, 1, 4, 9])
    fit = eb.fit(eb.Poisson(counts), eb.NonparametricPrior.empirical(theta))
    ordered = np.sort(theta)
    shares = stats.poisson.pmf(column(counts), ordered.astype(float))
    shares /= column(shares.sum(1))
    assert_allclose(fit.mean, shares @ ordered, rtol=1e-5)
    for q in (0.0, 0.02, 0.4, 0.9):
        assert_array_equal(fit.quantile(q), ordered[np.argmax(shares.cumsum(1) > q, axis=1)])


def test_smoothed_prior_for_variances_matches_dense_quadrature():
    s2, df = np.array([0.0, 0.02, 1.3, 9.0, 2.2]), np.array([4, 2, 5, 12, 40_000])
    offset, support = np.array([0, 0.3, -0.2, 0.5, 0]), np.array([0.5, 1.0, 4.0])
    prior = eb.NonparametricPrior(support=support, weights=[0.5, 0.3, 0.2], bandwidth=0.5)
    fit = eb.fit(eb.SampleVariance(s2, df=df), prior, offset=offset)

    z = np.linspace(-8, 8, 80_001)
    density = stats.norm.pdf(column(z - column(offset)), np.log(support), 0.5) @ [0.5, 0.3, 0.2]
    logs = -column(df) / 2 * (z + column(s2) * np.exp(-z))
    mass = density * special.softmax(logs, axis=1)
    mass /= column(mass.sum(1))
    precision = mass @ np.exp(-z)
    assert_allclose(fit.mean, 1 / precision, rtol=2e-4)
    assert_allclose(fit.sd, np.sqrt(mass @ np.exp(-2 * z) - precision**2) / precision**2, rtol=2e-3)
    tails = [
        np.interp(x, z, c) for x, c in zip(np.log(fit.quantile(0.025)), mass.cumsum(1), strict=True)
    ]
    assert_allclose(tails, 0.025, atol=1.5e-3)


def test_draws_from_a_smoothed_prior_follow_its_link():
    prior = eb.NonparametricPrior(support=[1.0, 100.0], weights=[0.75, 0.25], bandwidth=0.5)
    matched = prior.matched_to(Units.of(eb.Poisson([0, 1, 4, 9])))
    logs = np.log(jax.jit(lambda key: matched.sample(key, (4000,)))(jax.random.key(1)))
    cdf = lambda x: stats.norm.cdf(column(x), np.log([1, 100]), 0.5) @ [0.75, 0.25]
    assert stats.kstest(logs, cdf).pvalue > 0.01


def test_point_normal_finds_the_global_maximum():
    rng = np.random.default_rng(1)
    slabs = [(0.8, 0, 3), (0.5, 2, 0), (0.95, -4, 1), (0, 1, 1), (0.7, 1, 0.5), (0.97, 6, 0)]
    se = rng.uniform(0.5, 1.5, (len(slabs) + 1, 150))
    theta = [np.where(rng.random(150) < p, 0, rng.normal(m, s, 150)) for p, m, s in slabs]
    y = np.vstack([rng.normal(theta, se[:-1]), np.resize([0.1, -0.1], 150) * se[-1] ** 2])
    fit = eb.fit(eb.Normal(y, se=se), eb.PointNormalPrior(), method="ml")
    assert_array_equal(fit.status, [eb.Status.OK] * len(slabs) + [eb.Status.BOUNDARY])

    def loss(x, y, se):
        density = lambda mean, v: np.exp(-0.5 * (y - mean) ** 2 / v) / np.sqrt(v)
        return -np.log(
            x[0] * density(0, se**2) + (1 - x[0]) * density(x[1], se**2 + x[2]) + 1e-300
        ).sum()

    ours = np.array([fit.prior.null_weight, fit.prior.mean, fit.prior.variance], float).T
    bounds = [(0, 1), (None, None), (0, None)]
    for x, *data in zip(ours, y, se, strict=True):
        starts = [(p, m, 2) for p in (0.3, 0.9) for m in (-3, 0, 3)]
        best = min(optimize.minimize(loss, s, tuple(data), bounds=bounds).fun for s in starts)
        assert loss(x, *data) < best + 1e-3


def test_another_optimizer_finds_the_same_peak_and_limits_match_the_binomial():
    y = np.repeat([0.0, 30.0], [70, 30])  # so far apart that the null weight is a proportion
    prior = eb.PointNormalPrior(mean=30.0, variance=1.0)
    fit = eb.fit(eb.Normal(y, se=1.0), prior, method="ml", optimizer=optax.lbfgs())
    margin = 1.959964 / np.sqrt(100 / 0.21 + 12)
    assert_allclose(
        fit.hyperparameters()["null_weight"], 0.7 + np.array([0, -margin, margin]), 1e-4
    )


def truths(rng, shape):
    return np.stack(
        [
            rng.normal(0, 1, shape),
            rng.normal(0, 10, shape),
            rng.standard_t(3, shape),
            rng.choice([-1.0, 1.0], shape),
            rng.choice([-2.0, 2.0], shape),
            np.where(rng.random(shape) < 0.9, 0, rng.normal(0, 3, shape)),
        ]
    )


@pytest.mark.parametrize(
    ("prior", "winners"),
    [(eb.ScaleMixturePrior(), 0.9), (eb.NonparametricPrior(), 0.85)],
    ids=["scales", "locations"],
)
def test_default_intervals_cover(prior, winners):
    rng = np.random.default_rng(2)

    def covered(theta, where):
        y = rng.normal(theta)
        lower, upper = eb.fit(eb.Normal(y, se=1.0, where=where), prior).interval()
        return y, np.asarray((lower <= theta) & (theta <= upper))

    y, inside = covered(truths(rng, (16, 1000)), True)
    assert inside.mean(axis=(1, 2)).min() >= 0.92
    assert np.take_along_axis(inside[-1], np.argsort(-y[-1])[:, :100], 1).mean() >= winners
    for k in (4, 12):
        _, inside = covered(truths(rng, (250, 12)), np.arange(12) < k)
        assert inside[..., :k].mean(axis=(1, 2)).min() >= 0.89


@pytest.mark.parametrize(
    "prior", [eb.ScaleMixturePrior(), eb.NonparametricPrior()], ids=["scales", "locations"]
)
def test_awkward_datasets(prior):
    """They are padded to the shape of the coverage test, which has compiled it."""
    base = np.random.default_rng(3).normal(0, 1.5, 1000)
    y, se, where = (
        np.tile(base, (96, 1)),
        np.ones((96, 1000)),
        np.tile(np.arange(1000) < 200, (96, 1)),
    )
    for row, unit in ((1, 1e-18), (2, 1e17)):
        y[row], se[row] = unit * base, unit
    y[3] += 5e4
    y[4, 0] = 1e12
    y[5, 0] = se[5, 0] = 1e20
    se[6, 0] = 1e-20
    y[7] = 3.0
    where[8, 3:] = False
    shaped = lambda x: x.reshape(6, 16, 1000)
    fit = eb.fit(eb.Normal(shaped(y), se=shaped(se), where=shaped(where)), prior)
    mean, lower, upper = (
        np.asarray(x, float).reshape(96, 1000)[:, :200] for x in (fit.mean, *fit.interval())
    )

    assert_array_equal(np.flatnonzero(fit.status), [8])
    assert fit.status[0, 8] == eb.Status.TOO_FEW_UNITS
    assert_allclose(upper[8, :3], base[:3] + 1.959964, atol=1e-5)
    rounding = 3e-7 * np.abs(mean)
    assert np.all((lower <= mean + rounding) & (mean - rounding <= upper))
    assert_allclose(upper[1:3] / [[1e-18], [1e17]], [upper[0]] * 2, atol=1e-3)
    assert_allclose(mean[3] - 5e4, mean[0], atol=0.02)
    assert_allclose(mean[[4, 6], 0], y[[4, 6], 0], rtol=1e-6)
    assert np.sqrt(np.mean((mean[4:7, 1:] - mean[0, 1:]) ** 2, axis=1)).max() < 0.1
    assert_allclose(mean[7], 3.0, atol=1e-3)


def test_an_estimated_mean_does_not_make_discoveries_of_null_effects():
    y = np.random.default_rng(4).normal(size=(6, 16, 1000))
    fit = eb.fit(eb.Normal(y, se=1.0, where=True), eb.ScaleMixturePrior())
    lower, upper = fit.interval()
    assert np.mean((lower > 0) | (upper < 0)) < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eb.NonparametricPrior(weights=[1.0]), "`support` must be too"),
        (lambda: eb.NonparametricPrior(support=[0, 1], weights=[1, 2, 3]), "one for each of the 2"),
        (lambda: eb.NonparametricPrior(support=[0, 1], weights=[1, -1]), r"weights\[1\]"),
        (lambda: eb.NonparametricPrior(support=[0, 1], weights=[0, 0]), "can't all be 0"),
        (lambda: eb.NonparametricPrior(support=[0, 1], size=5), "Drop `size`"),
        (lambda: eb.NonparametricPrior(size=10**6), "the limit is 2000"),
        (lambda: eb.LogSplinePrior(support=np.broadcast_to(1, 10**12)), "the limit is 2000"),
        (lambda: eb.ScaleMixturePrior(scales=[1.0] * 2001), "the limit is 2000"),
        (lambda: eb.NonparametricPrior(bandwidth=-1), "`bandwidth` is -1"),
        (lambda: eb.ScaleMixturePrior(scales=2.0), "a value per component"),
        (lambda: eb.PointNormalPrior(null_weight=2), "from 0 to 1"),
        (lambda: eb.LogSplinePrior(support=[2, 1, 3], basis_size=1), r"support\[1\]"),
        (lambda: eb.LogSplinePrior(support=[1, 2, 3]), "`basis_size` is 5"),
        (lambda: eb.fit(LYMPH, eb.ScaleMixturePrior()), "for Normal data"),
        (
            lambda: eb.fit(EFFECTS, eb.PointNormalPrior(), covariates=0 * np.array(SPARSE["se"])),
            "collinear",
        ),
        (lambda: eb.fit(EFFECTS, eb.ScaleMixturePrior(), optimizer=optax.sgd(1.0)), "own solver"),
        (
            lambda: eb.fit(eb.Poisson([0, 1, 4, 9]), eb.NonparametricPrior.empirical([1, -1] * 3)),
            r"support\[1\]` is -1",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_log_spline_converges_when_its_outliers_are_very_unlikely():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 1.5, 100_000), -35, -20, 40]
    prior = eb.LogSplinePrior(support=np.linspace(-40, 40, 81), bandwidth=0.5)
    result = eb.fit(eb.Normal(y, se=1.0), prior)
    assert result.status == eb.Status.OK
    assert np.min(result.prior.proportions()) < 1e-20  # its square is past float32's range
    assert_allclose(result.mean[-2], -20, atol=1)


@pytest.mark.parametrize(
    "prior",
    [eb.NonparametricPrior(), eb.LogSplinePrior(), eb.ScaleMixturePrior(), eb.PointNormalPrior()],
    ids=lambda prior: type(prior).__name__,
)
def test_far_units_are_believed_and_a_typo_spoils_no_others(prior):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 1.1, 200)
    clean = eb.fit(eb.Normal(y, se=0.5), prior)
    y[0] = 1500
    fit = eb.fit(eb.Normal(y, se=0.5), prior)
    assert np.sqrt(np.mean(((fit.mean - clean.mean) / clean.sd)[1:] ** 2)) < 0.2
    assert_allclose(np.mean(fit.sd[1:]), np.mean(clean.sd[1:]), rtol=0.1)

    far = np.resize([30.0, 700.0, -1000.0, 2e4], 200)
    for new in fit.predict(eb.Normal(far, se=0.5)), eb.fit(eb.Normal(far, se=0.5), fit.prior):
        assert_allclose(new.mean, far, atol=0.15)
        assert_allclose(new.sd, 0.5, rtol=0.05)
    unseen, noisy = np.array(fit.predict(eb.Normal(far, se=np.resize([np.inf, 1e6], 200))).sd[:2])
    assert_allclose(noisy, unseen, rtol=0.01)


def test_a_far_count_is_believed():
    fit = eb.fit(eb.Poisson(np.random.default_rng(0).poisson(3, 50)), eb.NonparametricPrior())
    new = fit.predict(eb.Poisson([1e4, 50], exposure=[1, 1e6]))
    assert_allclose(new.mean, [1e4, 5e-5], rtol=0.01)
    assert_allclose(new.sd, [100, 50**0.5 * 1e-6], rtol=0.03)


def test_a_typo_among_few_units_does_not_capture_the_slab():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(60, 15))
    y = np.where(np.arange(15) > 0, rng.normal(theta, 0.5), 1500)
    error = eb.fit(eb.Normal(y, se=0.5), eb.PointNormalPrior()).mean - theta
    assert np.mean(error[:, 1:] ** 2) < 0.27  # the raw error is 0.25, and guessing 0 gives 1


def test_the_nonparametric_prior_follows_its_precise_units():
    rng = np.random.default_rng(0)
    theta = rng.normal(0, 0.09, (10, 600))
    for se in np.exp(rng.normal(-0.8, 0.75, 600)), np.where(np.arange(600) % 10, 1, 0.02):
        fit = eb.fit(eb.Normal(rng.normal(theta, se), se=se), eb.NonparametricPrior())
        assert np.mean((fit.mean - theta) ** 2) < np.mean(theta**2)
