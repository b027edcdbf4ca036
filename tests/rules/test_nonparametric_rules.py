"""Robbins's and Tweedie's rules, and the unseen species."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import reference
from scipy import stats

import jaxeb as eb

REFERENCE = reference("nonparametric")


def test_bare_ratio_gives_the_published_table():
    table = eb.datasets.insurance_claims()
    counts = np.repeat(table["claims"], table["policies"])
    estimates = np.asarray(eb.robbins(eb.Poisson(counts, exposure=2.0), monotone=False))
    first = np.searchsorted(counts, np.arange(7))
    assert [float(f"{2 * x:.3g}") for x in estimates[first]] == REFERENCE["claims"]["robbins"]


def test_default_robbins_beats_the_raw_counts_on_100_units():
    rng = np.random.default_rng(0)
    theta = rng.gamma(2, np.array([0.1, 1, 5])[:, None, None], (3, 30, 100))
    counts = rng.poisson(theta)
    estimates = np.asarray(eb.robbins(eb.Poisson(counts)))
    risk = lambda x: np.mean((x - theta) ** 2, axis=(1, 2))
    assert np.all(risk(estimates) < [0.2, 0.65, 1] * risk(counts))
    assert np.diff(np.take_along_axis(estimates, np.argsort(counts), -1)).min() > -1e-5


def test_tweedie_with_a_known_density_is_the_posterior_mean():
    log_density = lambda y: jnp.log(0.8 * jnp.exp(-(y**2) / 8) + 0.2 * jnp.exp(-((y - 6) ** 2) / 8))
    estimate = eb.tweedie(eb.Normal([4.0], se=2.0), log_density=log_density)
    assert_allclose(estimate, 2 * 1.58518747, rtol=1e-6)


def test_tweedie_comes_near_the_bayes_risk():
    rng = np.random.default_rng(1)
    theta = rng.choice([0.0, 3.0], (6, 16, 1000), p=[0.8, 0.2])
    y = rng.normal(theta)
    bayes = 3 / (1 + 4 * np.exp(4.5 - 3 * y))
    estimate = eb.tweedie(eb.Normal(y, se=1.0, where=True))
    assert np.mean((estimate - theta) ** 2) < 1.15 * np.mean((bayes - theta) ** 2)


def test_tweedie_natural_recovers_a_conjugate_posterior():
    """x ~ Gamma(3, rate) and rate ~ Gamma(6, 5), so that rate | x ~ Gamma(9, 5 + x)."""
    rng = np.random.default_rng(2)
    x = rng.gamma(3, 1 / rng.gamma(6, 1 / 5, 20_000))
    mean, variance = eb.tweedie_natural(x, log_base=lambda x: 2 * jnp.log(x))
    bulk = (x > np.quantile(x, 0.1)) & (x < np.quantile(x, 0.9))
    assert np.mean(np.abs(mean + 9 / (5 + x))[bulk]) < 0.02
    assert np.mean(np.abs(variance - 9 / (5 + x) ** 2)[bulk]) < 0.05


def test_compound_sign_has_the_known_error_rates():
    theta = np.where(np.arange(100) < np.array([10, 50])[:, None, None], 1, -1)
    y = np.random.default_rng(3).normal(theta, 1, (2, 3000, 100))
    errors = np.mean(eb.compound_sign(eb.Normal(y, se=1.0)) != theta, axis=(1, 2))
    assert_allclose(errors, [0.0754, 0.1622], atol=0.002)


def test_published_species_counts():
    words, butterflies = eb.datasets.shakespeare()["words"], REFERENCE["butterflies"]
    both = np.stack([words, np.pad(butterflies["species"], (0, 76))])
    estimate, sd = eb.unseen_species(both, [1.0, 0.5])
    expected = [REFERENCE["shakespeare"]["new_words_at_t_1"], butterflies["new_species_at_t_half"]]
    assert_allclose(estimate, expected, rtol=1e-6)
    assert_allclose(sd[0], REFERENCE["shakespeare"]["sd_at_t_1"], rtol=1e-6)
    assert_allclose(eb.missing_mass(both), both[:, 0] / (both @ np.arange(1, 101)), rtol=1e-6)


def test_species_curves_follow_the_formula_but_never_fall():
    case = REFERENCE["hard_cases"]["negative_extrapolation"]
    rng = np.random.default_rng(4)
    frequencies = rng.poisson(10 ** rng.uniform(-1, 3, (12, 1)) * rng.random((12, 8)) ** 3)
    frequencies[0], frequencies[1] = case["input"]["frequency_of_frequencies"], 0
    frequencies[2] = 4000 / np.arange(1, 9) ** 1.5
    t = np.sort(np.concatenate([np.linspace(0, 1.2, 150), np.geomspace(1.2, 1e7, 150), [2, 3, 5]]))
    with pytest.warns(RuntimeWarning, match="log n"):
        curves, sds = map(np.asarray, eb.unseen_species(frequencies, t[:, None]))

    assert np.isfinite(sds).all()
    assert np.all((curves >= 0) & (curves <= t[:, None] * frequencies[:, 0] * (1 + 1e-6)))
    assert np.all(np.diff(curves, axis=0) >= -1e-5 * curves[1:])
    assert_array_equal(curves[:, 1], 0)
    smoothed = case["right"]["smoothed_good_toulmin"]["new_species"]
    assert_allclose(curves[np.isin(t, [2, 3, 5]), 0], smoothed, rtol=1e-5)
    j = np.arange(1, 9)
    cut = np.ceil(np.log(frequencies[2] @ j * 9 / 2) / np.log(9))
    weights = -((-3.0) ** j) * stats.binom.sf(j - 1, cut, 2 / 5)
    assert_allclose(curves[t == 3, 2], weights @ frequencies[2], rtol=1e-5)
    assert_allclose(sds[t == 3, 2], np.sqrt(weights**2 @ frequencies[2]), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eb.robbins(eb.Normal([1, 2], se=1)), "eb.Poisson"),
        (lambda: eb.robbins(eb.Poisson([1, 2], exposure=[1, 2])), r"exposure\[1\]"),
        (lambda: eb.robbins(eb.Poisson([1, 2.5]), monotone=False), "whole numbers"),
        (lambda: eb.tweedie(eb.Normal([1, 2], se=[1, 2])), "NonparametricPrior"),
        (lambda: eb.tweedie_natural([1, -2], log_base=jnp.log), r"x\[1\]"),
        (lambda: eb.tweedie_natural([1, 2], log_base=0.0), "must be a function"),
        (lambda: eb.unseen_species([3, -1], 1.0), r"frequencies\[1\]"),
        (lambda: eb.unseen_species([3, 1], -1.0), "`t` is -1"),
        (lambda: eb.missing_mass([]), "np.bincount"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("shape", [2, 6, 1e4])
def test_a_nearly_saturated_sample_has_few_species_left(shape):
    rng, t = np.random.default_rng(0), np.array([0.5, 1, 2, 5])
    rates = rng.gamma(shape, 5 / shape, 40_000)
    left = np.sum(np.exp(-rates) * -np.expm1(-rates * t[:, None]), axis=1)
    frequencies = np.bincount(rng.poisson(rates), minlength=80)[1:80]
    assert_allclose(eb.unseen_species(frequencies, t).estimate, left, rtol=0.3)
