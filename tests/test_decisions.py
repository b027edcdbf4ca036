"""`discoveries`, `ranks` and `total`, against plain NumPy, closed forms and simulation."""

import math
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxeb as eb
from jaxeb.numerics import order, sampling

KEY = jax.random.key(0)
SPIKE = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)


def spiked(y, where=True):
    """A fit of 40 units, whose posteriors are known, or of a batch of such."""
    return eb.fit(eb.Normal(y, se=1.0, where=where), SPIKE)


def spike_posterior(y):
    """The slab's share, and each unit's distribution within it."""
    slab = 0.1 * stats.norm.pdf(y, 0, 10**0.5)
    return slab / (slab + 0.9 * stats.norm.pdf(y)), stats.norm(0.9 * y, 0.9**0.5)


def covers(summary, truth):
    return np.asarray((summary.lower <= truth) & (truth <= summary.upper))


@jax.jit
def totals(fit, weights):
    """With a key for each dataset, the limits from few draws cover as often as exact ones."""
    one = lambda fit, key, weights: eb.total(fit, key, weights=weights, draws=39)
    return jax.vmap(one)(fit, jax.random.split(KEY, len(weights)), weights)


def wrong_share(signs, theta):
    called = np.asarray(signs) != 0
    return np.mean(np.sum(called & (signs * theta <= 0), -1) / np.maximum(called.sum(-1), 1))


def test_discoveries_are_the_largest_set_within_the_level():
    rng = np.random.default_rng(0)
    for trial in range(60):
        y = np.round(rng.normal(0, 3, 40) * 2) / 2 + 0.1  # with many ties
        where, level = rng.random(40) < 0.8, rng.choice([0.01, 0.05, 0.3])
        threshold = rng.choice([0.0, 1.0], 40) * (trial % 2)
        share, slab = spike_posterior(y)
        at_most = share * slab.cdf(threshold) + (1 - share) * (threshold >= 0)
        at_least = share * slab.sf(threshold) + (1 - share) * (threshold <= 0)
        risk = np.where(where, np.minimum(at_most, at_least), 1)
        cutoff = max([c for c in risk if c < 0.5 and risk[risk <= c].mean() <= level], default=-1)
        expected = np.where(at_most < at_least, 1, -1) * (risk <= cutoff)
        for rows in (np.arange(40), rng.permutation(40)):
            fit = spiked(np.where(where, y, np.nan)[rows], where[rows])
            found = eb.discoveries(fit, level=level, threshold=threshold[rows])
            assert_array_equal(found, expected[rows])


def test_ranks_and_totals_match_draws_in_numpy():
    rng = np.random.default_rng(1)
    y, weights, where = rng.normal(0, 3, 40), rng.normal(size=40), np.arange(40) >= 4
    share, slab = spike_posterior(y)
    theta = slab.rvs((20_000, 40), rng) * (rng.random((20_000, 40)) < share)
    fit, untied = spiked(y, where), theta[:, where] + 1e-9 * rng.random((20_000, 36))
    expected = stats.rankdata(untied, axis=1)
    for level in (0.95, 0.5):
        ranks = eb.ranks(fit, KEY, level=level, draws=8000)
        assert np.isnan(np.array(ranks)[:, ~where]).all()
        estimate, sd, lower, upper = np.array(ranks)[:, where]
        assert_allclose(estimate, expected.mean(0), atol=0.25)
        assert_allclose(estimate.sum(), 36 * 37 / 2, rtol=1e-5)
        assert_allclose(sd, expected.std(0), atol=0.15)
        for beyond, at in (
            (expected < lower, expected == lower),
            (expected > upper, expected == upper),
        ):
            assert np.all(beyond.mean(0) < 1.25 * (1 - level) / 2)
            assert np.all((beyond | at).mean(0) > 0.75 * (1 - level) / 2)

    weights *= where
    total, sums = eb.total(fit, KEY, weights=weights, draws=8000), theta @ weights
    assert_allclose(total.estimate, weights @ (share * slab.mean()), rtol=1e-5)
    assert_allclose(total.sd, sums.std(), rtol=0.03)
    assert_allclose(np.mean(sums[:, None] < total[2:], 0), [0.025, 0.975], atol=0.006)
    assert_array_equal(eb.total(fit, KEY, weights=0, draws=8000), 0)


@pytest.mark.parametrize("k", [51, 3000])
def test_places_are_exact_unless_given_slack(k):
    rng = np.random.default_rng(6)
    spread, mask = rng.standard_cauchy(k), rng.random(k) < 0.5
    tiny = np.exp(rng.uniform(-87, 88, k)) * rng.choice([-1, 1], k)
    cases = [
        spread,
        np.round(spread),
        mask * spread,
        np.where(mask, np.inf, spread),
        tiny,
        0 * tiny,
    ]
    places = jax.jit(order.below_and_equal)
    for values in np.float32(cases):
        lowest, highest = (stats.rankdata(values, method) for method in ("min", "max"))
        below, equal = places(values, np.zeros_like(values))
        assert_array_equal([below + 1, below + equal], [lowest, highest])
        slack = np.float32(rng.uniform(20, 50, k))
        below, equal = places(values, slack)
        assert np.all((below < lowest) & (below + equal >= highest))
        assert np.all(equal <= np.maximum(slack, highest - lowest + 1))


def test_gamma_draws_and_their_derivatives_are_right_at_every_shape():
    shapes = np.float32([1e-7, 1e-3, 0.3, 1, 4, 300, 1e6, 1e13])[:, None].repeat(20_000, 1)
    draw = lambda a: jax.jvp(lambda a: sampling.log_gamma(KEY, a), (a,), (a,))
    for a, z, slope in zip(
        np.float64(shapes[:, 0]), *np.float64(jax.jit(draw)(shapes)), strict=True
    ):
        law = stats.loggamma(a, loc=-np.log(a)) if a < 1e9 else stats.norm(0, a**-0.5)
        assert stats.kstest(z, law.cdf).pvalue > 1e-3
        # In log a, the derivatives of z's mean and variance.
        mean, variance = special.digamma(a) - np.log(a), special.polygamma(1, a)
        for terms, expected in (
            (slope, a * variance - 1),
            (2 * (z - mean) * slope, a * special.polygamma(2, a)),
        ):
            assert_allclose(terms.mean(), expected, atol=4 * stats.sem(terms))
            assert terms.std() < 4 * abs(expected) + 2 * variance**0.5


def test_transformations_keep_the_answers_and_a_bad_dataset_apart():
    y = np.float32(np.random.default_rng(2).normal(0, 3, (3, 40)))
    y[2, 0] = np.nan

    def decide(y, level, key):
        fit = spiked(y)
        signs = eb.discoveries(fit, level=1 - level)
        total = eb.total(fit, key, weights=signs > 0, level=level, draws=8000)
        return signs, eb.ranks(fit, key, level=level, draws=8000), total

    found = jax.jit(jax.vmap(decide, (0, None, None)))(y, 0.9, KEY)
    for one, batch in zip(*map(jax.tree.leaves, (decide(y[1], 0.9, KEY), found)), strict=True):
        assert_allclose(batch[1], one, rtol=1e-4)
        assert_array_equal(batch[2], np.nan if one.dtype == "float32" else 0)
    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(lambda y: eb.ranks(spiked(y), KEY).estimate[0])(y[0])


def test_memory_does_not_grow_with_the_draws():
    def both(y):
        fit = eb.fit(eb.Normal(y, se=1.0), eb.NormalPrior(mean=0.0, variance=1.0))
        return eb.ranks(fit, KEY, draws=5000), eb.total(fit, KEY, draws=5000)

    program = jax.export.export(jax.jit(both), platforms=["cuda"])(np.zeros(10**6, "float32"))
    shapes = re.findall(r"tensor<((?:\d+x)+)", program.mlir_module())
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < 40 * 10**6
    assert "callback" not in program.mlir_module()


def test_a_total_of_variances_estimates_their_posterior_mean():
    s2, prior = np.array([0.5, 2.0, 1.0]), eb.InverseGammaPrior(scale=1.0, dispersion=1 / 6)
    total = eb.total(eb.fit(eb.SampleVariance(s2, df=4), prior), KEY)
    assert_allclose(total.estimate, np.sum((6 + 4 * s2) / (6 + 4 - 2)), rtol=0.03)


def test_default_method_keeps_its_promises():
    rng = np.random.default_rng(3)
    theta, se = rng.normal(size=(1000, 20)), rng.uniform(0.5, 1.5, (1000, 20))
    y, where = rng.normal(theta, se), np.ones((1000, 20), bool)
    where[:2, 3:] = False
    fit = eb.fit(eb.Normal(y, se=se, where=where), eb.NormalPrior())
    signs = np.asarray(eb.discoveries(fit))
    assert 0.02 < wrong_share(signs, theta) < 0.055
    ranks = eb.ranks(fit, KEY, draws=199, descending=True)
    assert covers(ranks, stats.rankdata(-theta, axis=1))[2:].mean() > 0.95
    for weights in (np.ones_like(y), signs > 0):
        total = totals(fit, np.float32(weights))
        assert 0.92 < covers(total, np.sum(weights * theta, 1))[weights.any(1)].mean() < 0.97

    # With too few units to learn a prior, nothing bounds an unobserved one.
    weights = np.where(np.arange(1000)[:, None] == 0, 1, where)
    total = np.array(totals(fit, np.float32(weights)))
    assert_array_equal(total[1:, 0], [np.inf, -np.inf, np.inf])
    assert_allclose(total[0, 1], y[1, :3].sum(), rtol=1e-5)
    assert_allclose(total[1, 1], np.linalg.norm(se[1, :3]), rtol=0.35)


def test_a_scale_mixture_keeps_its_promises_on_sparse_effects():
    rng, shape = np.random.default_rng(4), (300, 100)
    theta = rng.normal(0, 3, shape) * (rng.random(shape) < 0.2)
    fit = eb.fit(eb.Normal(rng.normal(theta), se=1.0), eb.ScaleMixturePrior())
    signs = np.asarray(eb.discoveries(fit))
    assert wrong_share(signs, theta) < 0.055  # though its estimated peak is never exactly at 0
    assert np.mean(signs[np.abs(theta) > 5] != 0) > 0.98
    for weights in (np.ones(shape), signs > 0):
        total, truth = totals(fit, np.float32(weights)), np.sum(weights * theta, axis=1)
        assert covers(total, truth).mean() > 0.915
        assert_allclose(np.mean(total.sd), np.std(total.estimate - truth), rtol=0.12)


@pytest.mark.parametrize(
    "prior",
    [
        eb.PointNormalPrior(mean=30.0, variance=0.0),
        eb.NonparametricPrior(support=[0.0, 30.0], bandwidth=0),
    ],
    ids=["importance sampling", "bootstrap"],
)
def test_draws_of_new_units_count_the_error_in_the_weights(prior):
    """The groups are so far apart that the number of effects is beta-binomial."""
    fit = eb.fit(eb.Normal(np.repeat([0.0, 30.0], [70, 30]), se=1.0), prior)
    effects = np.sum(fit.predict(offset=np.zeros(400)).sample(KEY, 2000), axis=1) / 30
    expected = stats.betabinom(400, 31, 71)
    assert_allclose(effects.mean(), expected.mean(), rtol=0.02)
    assert_allclose(
        effects.std(), expected.std(), rtol=0.12
    )  # with fixed weights, it is 0.45 of it


def test_a_log_spline_knows_a_total_no_better_than_the_data_do():
    """A prior that is free to move adds nothing to Σy, whose sd is √k."""
    y = np.random.default_rng(5).normal(0, 2**0.5, 2000)
    fit = eb.fit(eb.Normal(y, se=1.0), eb.LogSplinePrior())
    assert np.linalg.norm(fit.sd) < 0.8 * 2000**0.5
    assert_allclose(eb.total(fit, KEY, draws=1000).sd, 2000**0.5, rtol=0.08)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: eb.discoveries(fit.mean), "result of `eb.fit`"),
        (lambda fit: eb.discoveries(fit, level=5), "`level` is 5"),
        (lambda fit: eb.discoveries(fit, threshold=np.nan), "`threshold` is nan"),
        (lambda fit: eb.total(fit, 0), "jax.random.key"),
        (lambda fit: eb.total(fit, jax.random.split(KEY)), "one JAX random key"),
        (lambda fit: eb.total(fit, KEY, weights=[1, 2]), "does not broadcast"),
        (lambda fit: eb.total(fit, KEY, weights=[1, np.inf] * 20), r"weights\[1\]` is inf"),
        (lambda fit: eb.total(fit, KEY, draws=38), "39 or more"),
        (lambda fit: eb.ranks(fit, KEY, draws=100.0), "must be an integer"),
        (lambda fit: eb.ranks(fit, KEY, draws=10**9), "limit is 1,000,000"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(spiked(np.zeros(40)))


def test_a_total_ignores_an_overflowing_draw_with_no_weight():
    data = eb.SampleVariance([100.0, 200.0, 1.0], df=10, where=[True, True, False])
    fit = eb.fit(data, eb.InverseGammaPrior(scale=100.0, dispersion=20.0))
    assert np.isfinite(eb.total(fit, KEY, weights=[1.0, 1.0, 0.0])).all()


@pytest.mark.parametrize("mean", [0.0, None])
def test_a_learned_prior_makes_the_same_calls_when_handed_back(mean):
    rng = np.random.default_rng(0)
    data = eb.Normal(rng.normal(0.8 * rng.standard_t(3, 3000)), se=1.0)
    fit = eb.fit(data, eb.ScaleMixturePrior(mean=mean))
    calls = eb.discoveries(fit)
    assert np.count_nonzero(calls) > 100
    assert_array_equal(eb.discoveries(eb.fit(data, fit.prior)), calls)


def test_a_total_of_rates_has_an_sd_with_one_area_missing():
    rng = np.random.default_rng(0)
    counts = rng.poisson(30 * rng.gamma(5, 0.2, 50))
    fit = eb.fit(eb.Poisson(counts, exposure=30, where=np.arange(50) > 0), eb.GammaPrior())
    total = eb.total(fit, KEY, weights=np.arange(50) < 2)
    assert_allclose(total.sd, (total.upper - total.lower) / 3.92, rtol=0.1)


def test_rates_need_a_threshold():
    fit = eb.fit(eb.Poisson([3, 9, 40], exposure=10.0), eb.GammaPrior(mean=1.0, dispersion=1.0))
    for call in eb.discoveries, jax.jit(eb.discoveries):
        with pytest.raises(ValueError, match="`threshold` is 0: θ for Poisson"):
            call(fit)
    with pytest.raises(ValueError, match=r"`threshold\[1\]` is 0"):
        eb.discoveries(fit, threshold=[1, 0, 1])
    assert not jax.jit(lambda x: eb.discoveries(fit, threshold=x))(0.0).any()


def test_best_and_contrast_under_transformations():
    """A known prior gives normal posteriors with mean y/2 and variance 1/2."""
    key, y = jax.random.key(1), np.array([[0.0, 2.0], [np.nan, 1.0]], np.float32)
    fit = lambda y: eb.fit(eb.Normal(y, se=1.0), eb.NormalPrior(mean=0.0, variance=1.0))
    both = lambda y: (eb.best(fit(y), key).probability[1], eb.contrast(fit(y), key, 0).upper[1])
    chance, upper = jax.jit(jax.vmap(both))(y)
    np.testing.assert_allclose(chance, [0.8413, np.nan], atol=0.03)
    np.testing.assert_allclose(upper, [2.96, np.nan], atol=0.2)
    slopes = jax.jit(jax.grad(lambda y: eb.contrast(fit(y), key, 0).upper[1]))(y[0])
    np.testing.assert_allclose(slopes, [-0.5, 0.5], atol=1e-5)


@pytest.mark.parametrize(
    ("data", "prior"),
    [
        (eb.Normal([2, np.nan, 4], se=1, where=[True, False, True]), eb.NormalPrior()),
        (eb.Binomial([2, 0, 4], trials=[9, 0, 9]), eb.BetaPrior()),
    ],
)
def test_a_contrast_with_a_unit_that_has_no_posterior_is_as_open_as_its_total(data, prior):
    fit = eb.fit(data, prior)
    assert fit.status == eb.Status.TOO_FEW_UNITS
    found, total = np.array(eb.contrast(fit, KEY, 1)), eb.total(fit, KEY, weights=[1, -1, 0])
    assert_allclose(found[:, 0], total, atol=0.05)
    assert found[1, 0] == np.inf
    assert not found[:, 1].any()
