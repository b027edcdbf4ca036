"""Sizes at which other code runs: blocks, padding, long sums, and the compiler's large kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxeb as eb
from jaxeb.numerics import order
from jaxeb.runtime import batching, threads
from jaxeb.runtime.batch_last import datasets_innermost

KEY = jax.random.key(0)


class HostNormal(eb.Prior):
    sd: jax.Array | None
    field_domains = {"sd": "positive"}

    def log_density(self, theta):
        return jax.scipy.stats.norm.logpdf(theta, 0, self.sd)


def test_many_vectors_converge_in_float32():
    rng, noise = np.random.default_rng(0), np.eye(3) / 2 + 0.3
    y = rng.multivariate_normal(np.zeros(3), noise + np.diag([2.0, 1, 3]), 400_000)
    fit = eb.fit(eb.MultivariateNormal(y, cov=noise), eb.MultivariateNormalPrior(), method="ml")
    assert fit.status == eb.Status.OK
    assert_allclose(fit.prior.cov, np.cov(y.T, ddof=0) - noise, atol=1e-4)


def test_batched_sums_of_broadcast_products_are_right():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(64, 100, 100, 1)), rng.uniform(size=(64, 1, 100, 50))
    products = jax.jit(datasets_innermost(jax.vmap(lambda a, b: -jnp.sum(a * b, axis=1))))
    assert_allclose(products(a, b), -a[..., 0] @ b[:, 0], rtol=1e-5)


def test_a_batch_of_nonparametric_fits_has_its_gradient():
    rng = np.random.default_rng(0)
    y, weights = rng.normal(0, 2, (64, 50)), rng.normal(size=(64, 50))
    loss = lambda y: jnp.sum(weights * eb.fit(eb.Normal(y, se=1.0), eb.NonparametricPrior()).mean)
    # Shifting a dataset shifts all its estimates.
    assert_allclose(jax.jit(jax.grad(loss))(y).sum(axis=1), weights.sum(axis=1), atol=5e-3)


def test_units_added_to_even_the_cores_shares_change_nothing(monkeypatch):
    monkeypatch.setattr(threads, "XLA_THREADS", 7)
    rng, k = np.random.default_rng(0), 601
    y, x, where = rng.normal(0, 2, k), rng.normal(size=k), rng.random(k) < 0.9
    data = eb.Normal(np.where(where, y, np.nan), se=1.0, where=where)
    fit = eb.fit(data, eb.NormalPrior(mean=0.0), offset=x, method="ml")
    total = np.mean((y - x)[where] ** 2)
    on_prior = np.where(where, 1 / total, 1)
    exact = stats.norm(y - on_prior * (y - x), np.sqrt(on_prior * (total - 1)))
    assert_allclose(
        [fit.mean, fit.sd, fit.cdf(y), fit.quantile(0.1)],
        [exact.mean(), exact.std(), exact.cdf(y), exact.ppf(0.1)],
        atol=2e-5,
    )


def test_added_units_keep_gradients_finite_with_covariates_far_from_zero(monkeypatch):
    monkeypatch.setattr(threads, "XLA_THREADS", 7)
    rng = np.random.default_rng(0)
    years = rng.integers(2000, 2021, 603)
    counts = rng.poisson(5 * np.exp(0.03 * (years - 2010)) * rng.gamma(3, 1 / 3, 603))
    prior = eb.GammaPrior(dispersion=0.3)
    total = lambda e: eb.fit(eb.Poisson(counts, exposure=e), prior, covariates=years).sd.sum()
    value, slope = jax.jit(jax.value_and_grad(total))(1.0)
    assert_allclose(slope, -value, rtol=1e-3)  # rates are per unit of exposure


def test_costly_datasets_get_threads_sooner_than_cheap_ones(monkeypatch):
    chunks = []
    monkeypatch.setattr(batching, "on_all_cores", lambda *arguments: chunks.append(arguments[-1]))
    monkeypatch.setattr(batching, "block_elements", lambda: 2**15)
    monkeypatch.setattr(threads, "on_cpu", lambda: True)
    rows = np.ones((20, 500), "float32")
    assert_allclose(batching.over_datasets(jnp.sum, (20,), rows), 500)
    assert not chunks
    batching.over_datasets(lambda x: jnp.sum(x * x[:, None]), (20,), rows)
    assert chunks[0] > 1


def test_moments_about_a_given_mean_on_many_units():
    y = np.random.default_rng(0).normal(0, 2, 5000)
    fit = eb.fit(eb.Normal(y, se=1.0), eb.NormalPrior(mean=0.0), method="dl")
    assert_allclose(fit.prior.variance, np.mean(y**2) - 1, rtol=1e-5)


def test_an_own_prior_on_many_sorted_units_matches_the_closed_form():
    y = np.sort(np.random.default_rng(0).normal(0, 300, 1500))
    where = np.arange(1500) % 2 == 1
    fit = eb.fit(eb.Normal(y, se=100.0, where=where), HostNormal())
    total = np.mean(y[where] ** 2)
    on_prior = np.where(where, 1e4 / total, 1)
    exact = stats.norm(y - on_prior * y, np.sqrt(on_prior * (total - 1e4)))
    assert_allclose([fit.mean, fit.quantile(0.1)], [exact.mean(), exact.ppf(0.1)], atol=0.1)
    assert stats.kstest(exact.cdf(fit.sample(KEY, 1)[0]), "uniform").pvalue > 0.01


def test_draws_made_a_few_at_a_time_are_independent():
    prior = eb.NormalPrior(mean=0.0, variance=1.0)
    draws = eb.fit(eb.Normal(np.zeros(400_000), se=1.0), prior).sample(KEY, 3)
    assert_allclose(np.cov(draws), np.eye(3) / 2, atol=5e-3)


def test_sorting_by_integer_keys_keeps_values_and_derivatives(dtype):
    values = np.array([3.5, -np.inf, 0, -1e-30, 7e30, -2, 1e-30, np.inf], dtype)
    ordered, change = jax.jvp(order.sort, (values,), (np.arange(8, dtype=dtype),))
    assert_array_equal(ordered, np.sort(values))
    assert_array_equal(change, np.argsort(values))
