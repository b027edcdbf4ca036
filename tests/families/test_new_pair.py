"""The pair in `features/waiting.py` gets all that a built-in one has."""

import numpy as np
from features.waiting import Waiting
from numpy.testing import assert_allclose
from scipy import stats

import jaxeb as eb
from jaxeb.fitting.verdict import residuals_of

rng = np.random.default_rng(0)


def waited(rates):
    return Waiting(rng.gamma(20, 1 / rates), events=20)


def test_a_given_prior_has_the_textbook_posterior_and_residuals():
    data = waited(rng.gamma(4, 0.5, 300))
    fit, time = eb.fit(data, eb.GammaPrior(mean=2.0, dispersion=0.25)), np.asarray(data.time)
    exact = stats.gamma(24, scale=1 / (2 + time))
    assert_allclose(
        [fit.mean, fit.sd, fit.quantile(0.1)],
        [exact.mean(), exact.std(), exact.ppf(0.1)],
        rtol=1e-4,
    )
    assert_allclose(fit.shrinkage, 2 / (2 + time), rtol=1e-4)
    marginal = stats.betaprime(20, 4, scale=2)
    assert_allclose(fit.log_marginal, marginal.logpdf(time).sum(), rtol=1e-5)
    assert_allclose(residuals_of(fit).z, stats.norm.ppf(marginal.sf(time)), atol=1e-4)


def test_the_default_learns_the_prior_and_checks_its_shape():
    right = eb.fit(waited(rng.gamma(4, 0.5, 300)), eb.GammaPrior())
    assert_allclose([right.prior.mean, right.prior.dispersion], [2, 0.25], rtol=0.2)
    assert "check:" not in str(right)
    wrong = eb.fit(waited(rng.choice([1.0, 8.0], 300)), eb.GammaPrior())
    assert "the residuals reject the prior's shape" in str(wrong)
