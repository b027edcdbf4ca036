"""`evaluate` and `sure` against closed forms, and their handling of failure and bad input."""

import io
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxeb as eb
from jaxeb.evaluation import streaming
from jaxeb.evaluation.tally import Tally
from jaxeb.runtime.blocks import block_elements

KEY = jax.random.key(0)
SE = np.array([0.5, 1.0, 1.0, 2.0, 1.5, 0.7])
THETA = np.array([0.0, 1.0, -2.0, 0.5, 3.0, 1.0])
DESIGN = eb.Normal(np.zeros(6), se=SE)
N = 20_000


class Band(NamedTuple):
    mean: jax.Array
    sd: jax.Array

    def interval(self, level):
        margin = jax.scipy.special.ndtri((1 + level) / 2) * self.sd
        return self.mean - margin, self.mean + margin


def linear(weight, data):
    return Band(weight * data.y, weight * data.se)


def scaled(weight, data):
    return weight * data.raw


def agrees(result, name, exact):
    """Within 4.5 of its own standard errors, which must be small enough to mean something."""
    value, error = getattr(result, name), getattr(result, f"{name}_se")
    assert value.shape == np.shape(exact)
    assert np.all(np.abs(value - exact) <= 4.5 * error + 1e-5 * np.abs(exact)), (value, exact)
    assert np.all(error < 0.04 * (np.abs(exact).max() + 1))


def run(rule, truth=THETA, design=DESIGN, **options):
    return eb.evaluate(rule, design, truth, **{"key": KEY, "replicates": N, **options})


def test_a_fixed_truth_gives_exact_means_and_exact_errors():
    weight = 0.6
    result = run(Partial(linear, weight), level=0.9)
    bias, sd, z = (weight - 1) * THETA, weight * SE, stats.norm.ppf(0.95)
    coverage = stats.norm.cdf(z - bias / sd) - stats.norm.cdf(-z - bias / sd)
    loss_variance = 2 * sd**4 + 4 * bias**2 * sd**2
    binomial = coverage * (1 - coverage)
    exact = {
        "risk": (bias**2 + sd**2, loss_variance),
        "total_risk": (np.sum(bias**2 + sd**2), loss_variance.sum()),
        "bias": (bias, sd**2),
        "coverage": (coverage, binomial),
        "mean_coverage": (coverage.mean(), binomial.sum() / 36),
    }
    for name, (mean, variance) in exact.items():
        agrees(result, name, mean)
        assert_allclose(getattr(result, f"{name}_se"), np.sqrt(variance / N), rtol=0.05)
    assert_allclose(result.width, 2 * z * sd, rtol=1e-5)
    assert (result.replicates, result.failed) == (N, 0)
    assert_array_equal(result.table()["coverage_se"], result.coverage_se)
    assert "20,000 replicates, 0 failed" in repr(result)


def test_the_stated_errors_are_calibrated_against_steins_exact_risk():
    k, variance = 10, np.array([0.0, 1.0, 100.0])
    rule = partial(eb.james_stein, positive_part=False)
    design, truth = eb.Normal(np.zeros(k), se=1.0), eb.NormalPrior(mean=0.0, variance=variance)
    exact = k - (k - 2) / (1 + variance)
    results = [run(rule, truth, design, key=jax.random.key(i), replicates=3000) for i in range(200)]
    z = np.array([(r.total_risk - exact) / r.total_risk_se for r in results])
    assert np.all(np.abs(z.mean(axis=0)) < 4 / np.sqrt(200))
    assert_allclose(z.std(axis=0), 1, atol=0.15)


def test_a_prior_and_a_function_of_a_key_agree_with_the_closed_form():
    variance, weight = np.array([[0.0], [2.0]]), 0.6
    se = np.stack([SE, 2 * SE, np.where(SE > 1, np.inf, SE)])
    design, rule = eb.Normal(np.zeros((3, 6)), se=se), Partial(linear, weight)
    draw = lambda key: 1 + np.sqrt(variance[..., None]) * jax.random.normal(key, (6,))
    integrated = run(rule, eb.NormalPrior(mean=1.0, variance=variance), design)
    drawn = run(rule, draw, design)

    se = np.where(se < np.inf, se, np.nan)
    bias, sd = weight - 1, np.sqrt((weight * se) ** 2 + (weight - 1) ** 2 * variance[..., None])
    margin = stats.norm.ppf(0.975) * weight * se
    coverage = stats.norm.cdf((margin - bias) / sd) - stats.norm.cdf((-margin - bias) / sd)
    for result in (integrated, drawn):
        agrees(result, "total_risk", np.nansum(bias**2 + sd**2, axis=-1))
        agrees(result, "mean_coverage", np.nanmean(coverage, axis=-1))
        assert_allclose(result.risk, bias**2 + sd**2, rtol=0.05)  # NaN where unobserved
    assert np.all(integrated.mean_coverage_se[1] < drawn.mean_coverage_se[1])


def test_a_loss_and_a_condition():
    absolute = lambda estimate, theta, data: jnp.abs(estimate - theta) / data.se
    truth, rule = eb.NormalPrior(mean=0.0, variance=1.0), Partial(scaled, 1.0)
    result = run(rule, truth, loss=absolute, given=lambda data: data.y[1] > 0)
    agrees(result, "risk", np.full(6, np.sqrt(2 / np.pi)))
    # The winner's curse: E[y − θ | y > 0] = E[y/2 | y > 0] = 1/√π.
    agrees(result, "bias", np.eye(6)[1] / np.sqrt(np.pi))
    assert abs(result.replicates - N / 2) < 4 * np.sqrt(N / 4)
    assert result.coverage is None
    assert list(result.table()) == ["risk", "risk_se", "bias", "bias_se"]


SIZES, RATES = np.array([3.0, 10.0, 400.0]), np.array([0.1, 0.5, 0.8])


def test_counts_and_an_impossible_truth():
    design, variance = eb.Binomial(np.zeros(3), trials=SIZES), RATES * (1 - RATES) / SIZES
    with pytest.warns(RuntimeWarning, match="`truth` is possible"):
        result = run(Partial(scaled, 1.0), lambda key: np.stack([RATES, -RATES]), design)
    assert_array_equal(result.failed, [0, N])
    assert np.all(np.abs(result.risk[0] - variance) < 4.5 * result.risk_se[0])
    assert_allclose(result.risk[0], variance, rtol=0.1)
    assert np.isnan(result.risk[1]).all()


def test_a_prior_that_is_not_normal():
    """θ is inverse gamma with 20 degrees of freedom, so E θ² = 20²/(18 · 16)."""
    truth = eb.InverseGammaPrior(scale=[1.0, 0.5], dispersion=1 / 20)
    result = run(Partial(scaled, 1.0), truth, eb.SampleVariance(np.ones(3), df=10 * SIZES))
    agrees(result, "risk", np.outer([1, 0.25], 2 / (10 * SIZES) * 400 / 288))


class Flagged(NamedTuple):
    mean: jax.Array
    status: jax.Array

    def interval(self, level):
        return self.mean - 1, self.mean + 1


def test_failures_are_counted_and_all_rules_see_the_same_draws():
    bad = lambda data: data.y[0] > 0.5
    rules = {
        "whole": lambda data: data.y,
        "nan": lambda data: data.y.at[3].multiply(jnp.where(bad(data), jnp.nan, 1)),
        "status": lambda data: Flagged(data.y, bad(data) * int(eb.Status.NOT_CONVERGED)),
        "infinite loss": lambda data: data.y * jnp.where(bad(data), 1e30, 1),
    }
    with pytest.warns(RuntimeWarning, match="gave no answer") as caught:
        results = run(rules)
    assert len(caught) == 2
    assert list(results) == list(rules)
    share = stats.norm.sf(1)
    assert abs(results["nan"].failed - N * share) < 4 * np.sqrt(N * share)
    assert results["nan"].failed == results["status"].failed == N - results["nan"].replicates
    assert_allclose(results["nan"].risk, results["status"].risk, rtol=1e-6)
    agrees(results["nan"], "bias", np.eye(6)[0] * -0.5 * stats.norm.pdf(1) / (1 - share))
    assert results["whole"].failed == results["infinite loss"].failed == 0
    assert results["infinite loss"].total_risk == np.inf


def test_results_do_not_depend_on_blocks_jit_or_units(monkeypatch):
    rule, close = Partial(linear, 0.6), partial(assert_allclose, rtol=2e-5, atol=1e-7)
    usual = run(rule, replicates=N + 1)
    for unit in (1e-15, 1e15):
        other = run(rule, THETA * unit, eb.Normal(np.zeros(6), se=SE * unit), replicates=N + 1)
        close(np.float64(other.risk_se) / unit**2, usual.risk_se)

    # Many laps of tiny blocks, and the last of each incomplete.
    monkeypatch.setattr(streaming, "_block_size", lambda *_: 7)
    jax.tree.map(close, run(rule, replicates=N + 1), usual)
    traced = jax.jit(lambda design: run(rule, design=design, replicates=N + 1))
    jax.tree.map(close, traced(DESIGN), usual)
    invalid = traced(jax.tree.map(jnp.negative, DESIGN))
    assert invalid.failed == N + 1
    assert np.isnan(invalid.total_risk)


def test_float32_sums_stay_accurate_over_a_billion_draws():
    """A million blocks of 1,024, merged one by one: far worse than the laps that are used."""
    blocks = (1 + 0.01 * np.random.default_rng(0).normal(size=(1024, 16, 1))).astype("float32")
    tallies = jax.vmap(lambda x: Tally.of({"x": x}, x > 0, x < 0), in_axes=1)(blocks)
    add = lambda i, total: total.merged(jax.tree.map(lambda x: x[i % 16], tallies))
    total = jax.lax.fori_loop(0, 2**20, add, jax.tree.map(lambda x: 0 * x[0], tallies))
    mean, error = total.estimates()["x"]
    assert total.count == 2**30
    assert_allclose(mean, blocks.mean(dtype=float), rtol=2e-7)
    assert_allclose(error, blocks.std(dtype=float) / 2**15, rtol=0.02)


def test_memory_does_not_grow_with_replicates_even_for_a_gradient():
    def memory(replicates):
        risk = lambda weight: run(Partial(scaled, weight), replicates=replicates).total_risk
        return jax.jit(jax.grad(risk)).lower(0.5).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**9) < 120 * block_elements()  # the draws themselves would take 24 GB


def test_optax_finds_the_bayes_rule_through_a_closure():
    truth, optimizer = eb.NormalPrior(mean=0.0, variance=2.0), optax.sgd(0.15)
    risk = lambda weights: run(lambda data: weights * data.y, truth, replicates=1000).total_risk
    gradient = jax.jit(jax.grad(risk))
    weights = jnp.ones(6)
    state = optimizer.init(weights)
    for _ in range(80):
        updates, state = optimizer.update(gradient(weights), state)
        weights = optax.apply_updates(weights, updates)
    assert_allclose(weights, 2 / (2 + SE**2), atol=1e-4)


@pytest.mark.usefixtures("x64")
def test_derivatives_and_vmap_match_finite_differences():
    def summary(x):
        design, truth = (
            eb.Normal(np.zeros(6), se=x[0] * SE),
            eb.NormalPrior(mean=0.0, variance=x[1]),
        )
        result = run(lambda data: linear(x[2], data), truth, design, replicates=20, level=x[3])
        return result.total_risk + result.total_risk_se + 10 * result.mean_coverage

    x, steps = np.array([1.1, 2.0, 0.4, 0.8]), 1e-6 * np.eye(4)
    ahead, behind = jax.vmap(summary)(np.concatenate([x + steps, x - steps])).reshape(2, 4)
    assert ahead.dtype == "float64"
    assert_allclose(jax.grad(summary)(x), (ahead - behind) / 2e-6, rtol=1e-6)


COUNTS = eb.Poisson(np.zeros(3))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda x: run(Partial(linear, x)).mean_coverage, "Coverage is a count"),
        (lambda x: run(Partial(scaled, 1.0), x, COUNTS).total_risk, "Counts move in jumps"),
        (lambda x: run(Partial(scaled, 1.0), x, given=lambda d: d.y[0] > 0).total_risk, "`given`"),
    ],
)
def test_a_biased_derivative_raises_but_only_if_asked_for(objective, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.grad(objective), 0.5)


def test_new_values_are_not_traced_again():
    run(Partial(linear, 0.6))
    events = []
    listener = lambda event, seconds, **details: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    run(Partial(linear, 0.3), 2 * THETA, replicates=3 * N, level=0.5)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not events


def test_a_rules_parameters_have_derivatives_for_counts_and_conditions():
    given = lambda data: data.counts[0] >= 0
    risk = lambda x: run(Partial(scaled, x), 2.0, COUNTS, given=given).total_risk
    assert_allclose(jax.jvp(risk, (1.0,), (1.0,)), [3 * 2.0, 3 * 2 * 2.0], rtol=0.05)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(monkeypatch, terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(streaming, "_QUIET_SECONDS", 0)
    run(Partial(linear, 0.6), replicates=10**6)
    assert ("replicates" in screen.getvalue()) == terminal


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"design": SE}, "`design` must be an observation"),
        ({"key": 0}, "`key` must be one"),
        ({"key": jax.random.split(KEY)}, "`key` must be one"),
        ({"replicates": 0}, "`replicates` is 0"),
        ({"replicates": 2.5}, "whole number"),
        ({"replicates": 2**31}, "2,147,483,647"),
        ({"level": 95}, "`level` is 95"),
        ({"mesh": "cpu"}, "`mesh` must be"),
        ({"rule": {}}, "`rules` is empty"),
        ({"rule": [eb.james_stein]}, "`rules` must be a function"),
        ({"rule": lambda data: data.y.mean()}, r"`rule` returned shape \(\)"),
        ({"rule": lambda data: None}, "`rule` returned a NoneType"),
        ({"loss": lambda estimate, theta, data: 1.0}, "one value per unit"),
        ({"given": lambda data: data.y > 0}, "one boolean"),
        ({"given": lambda data: data.y[0]}, "must return a boolean"),
        ({"truth": THETA[:4]}, r"`truth` has shape \(4,\)"),
        ({"truth": np.where(SE == 2, np.nan, 0)}, r"`truth\[3\]` is nan"),
        ({"truth": lambda key: jnp.zeros(4)}, r"`truth` has shape \(4,\)"),
        ({"truth": np.zeros((0, 6))}, "empty sweep"),
        ({"truth": eb.NormalPrior(mean=0.0)}, "left as None"),
        ({"truth": eb.NormalPrior(mean=0.0, variance=np.inf)}, "`truth.variance` is inf"),
        ({"truth": eb.NormalPrior(mean=1e8, variance=1.0)}, "float32 cannot hold"),
        ({"truth": 1e8}, "float32 cannot hold"),
        ({"truth": [1, -1, 1], "design": COUNTS}, r"`truth\[1\]` is -1"),
        ({"truth": eb.NormalPrior(mean=0.0, variance=1.0, coef=[1.0])}, "function from a key"),
        ({"truth": eb.NormalPrior(mean=[0.0, 1.0], variance=[1.0] * 3)}, "its own axis"),
        ({"truth": eb.BetaPrior(), "design": COUNTS}, "`design` is a Poisson"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        run(**{"rule": Partial(scaled, 1.0), **changes})


def test_sure_is_steins_formula_for_james_stein():
    y = np.random.default_rng(1).normal(0, 1.5, (2, 301))  # more units than one group holds
    y[1, :50] = np.nan
    data = eb.Normal(3 * y, se=3.0, where=~np.isnan(y))
    k, s = np.array([301, 251]), np.nansum(y**2, axis=-1)
    assert_allclose(eb.sure(eb.james_stein, data), 9 * (k - (k - 2) ** 2 / s), rtol=1e-5)


@pytest.mark.usefixtures("x64")
def test_sure_counts_all_that_a_fit_learns():
    rule = lambda data: eb.fit(data, eb.NormalPrior(), method="pm")
    y, steps = 2 * THETA, 1e-5 * np.eye(6)
    means = rule(eb.Normal(np.concatenate([y + steps, y - steps, [y]]), se=SE)).mean
    slopes = np.diagonal(means[:6] - means[6:12]) / 2e-5
    expected = np.sum((means[12] - y) ** 2 + SE**2 * (2 * slopes - 1))
    assert_allclose(eb.sure(rule, eb.Normal(y, se=SE)), expected, rtol=1e-7)


def test_sure_is_differentiable_in_a_closure_and_in_a_partial():
    data = eb.Normal(THETA, se=SE)
    exact = 2 * (0.3 - 1) * np.sum(THETA**2) + 2 * np.sum(SE**2)
    assert_allclose(jax.grad(lambda w: eb.sure(lambda d: w * d.y, data))(0.3), exact, rtol=1e-5)
    assert_allclose(jax.grad(lambda w: eb.sure(Partial(scaled, w), data))(0.3), exact, rtol=1e-5)


def test_sure_refuses_other_data_and_too_many_units():
    with pytest.raises(ValueError, match=r"use `eb\.evaluate`"):
        eb.sure(eb.james_stein, COUNTS)
    with pytest.raises(ValueError, match="the limit is 100,000"):
        eb.sure(eb.james_stein, eb.Normal(np.zeros(100_001), se=1.0))


def test_a_masked_units_nan_stays_out_of_the_gradient():
    def risk(a, last_se):
        design = eb.Normal(np.zeros(3), se=jnp.array([1, 2, last_se]), where=[True, True, False])
        rule = lambda data: data.y * a / (a + data.se**2)
        return eb.evaluate(rule, design, 1.0, key=jax.random.key(0), replicates=100).total_risk

    slope = jax.jit(jax.grad(risk))
    assert slope(2.0, np.nan) == slope(2.0, 3.0) != 0
