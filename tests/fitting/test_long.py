"""Long datasets, whose like units a direct call merges. Under `jit`, no unit is merged."""

import jax
import numpy as np
import pytest

import jaxeb as eb
from jaxeb.fitting.cells import Cells
from jaxeb.model.units import Units

K = 70_001
unmerged_default = jax.jit(eb.fit)


@pytest.fixture(autouse=True)
def merge_on_any_device(monkeypatch):
    """A GPU would merge only far longer datasets."""
    monkeypatch.setattr("jaxeb.fitting.long.block_elements", lambda: 2**15)


def awkward():
    """Sparse effects, with outliers, very precise units and missing ones."""
    rng = np.random.default_rng(0)
    theta, se = np.where(rng.random(K) < 0.7, 0, rng.normal(0, 3, K)), rng.uniform(0.6, 1.6, K)
    theta[:4], se[4:40] = [1e4, -300, 80, 25], 1e-4
    seen = (rng.random(K) < 0.9) | (np.arange(K) < 40)
    return eb.Normal(np.where(seen, rng.normal(theta, se), np.nan), se=se, where=seen)


def summaries(fit):
    return fit.mean, fit.sd, *fit.interval()


def errors(found, exact):
    """In posterior sds."""
    return np.abs(np.array(found) - np.array(exact)) / np.asarray(exact[1])


class LaplacePrior(eb.Prior):
    scale: jax.Array | None
    field_domains = {"scale": "positive"}

    def log_density(self, theta):
        return jax.scipy.stats.laplace.logpdf(theta, 0, self.scale)


def test_merged_fit_is_within_two_hundredths_of_an_sd():
    data = awkward()
    members = lambda fit: (summaries(fit), fit.false_sign_rate)
    job = lambda data: members(eb.fit(data, eb.ScaleMixturePrior(mean=0.0)))
    (found, rates), (exact, exact_rates) = job(data), jax.jit(job)(data)
    assert 0 < errors(found, exact).max() < 0.02
    np.testing.assert_allclose(rates, exact_rates, rtol=0.01, atol=1e-30)


def test_a_users_prior_is_merged_too():
    rng = np.random.default_rng(1)
    y = np.round(rng.normal(rng.laplace(0, 2, K)), 2)
    values, inverse, counts = np.unique(y, return_inverse=True, return_counts=True)
    fit = eb.fit(eb.Normal(y, se=1.0), LaplacePrior())
    exact = eb.fit(eb.Normal(values, se=1.0), LaplacePrior(), weights=counts)
    assert errors((fit.mean, fit.sd), np.array([exact.mean, exact.sd])[:, inverse]).max() < 0.02


@pytest.mark.parametrize("trials", [None, 12])
def test_counts_give_what_their_table_gives(trials):
    rng = np.random.default_rng(2)
    counts = rng.binomial(12, rng.beta(1, 1.5, K))
    observe = lambda x: eb.Binomial(x, trials=trials) if trials else eb.Poisson(x)
    prior = eb.NonparametricPrior(size=20)
    exact = summaries(eb.fit(observe(np.arange(13)), prior, weights=np.bincount(counts)))
    found = summaries(eb.fit(observe(counts), prior))
    assert errors(found, np.array(exact)[:, counts]).max() < 0.02
    np.testing.assert_array_equal(np.asarray(found[2]) == 0, counts == 0)


def test_ml_reaches_its_gap_on_the_units_themselves(dtype):
    rng = np.random.default_rng(3)
    se = rng.uniform(0.6, 1.6, K)
    data = eb.Normal(rng.normal(rng.standard_t(3, K).clip(-9, 9), se), se=se)
    grid = np.linspace(-9, 9, 37)
    fit = eb.fit(data, eb.NonparametricPrior(support=grid, bandwidth=0), method="ml")
    y, se, weights = (np.asarray(x, float) for x in (data.y, data.se, fit.prior.weights))
    table = np.exp(-0.5 * ((y - grid[:, None]) / se) ** 2)
    gap = np.max(np.mean(table / (weights @ table), axis=1)) - 1
    assert fit.status == eb.Status.OK
    assert gap < (1e-5 if dtype == "float32" else 1e-10)
    means = (weights * grid) @ table / (weights @ table)
    assert np.max(np.abs(fit.mean - means) / fit.sd) < 0.01


def test_order_batches_and_predictions_agree():
    data, order = awkward(), np.random.default_rng(4).permutation(K)
    prior = eb.ScaleMixturePrior(mean=0.0)
    one = eb.fit(data, prior)
    both = eb.fit(jax.tree.map(lambda x: np.stack([x, x[order]]), data), prior)
    np.testing.assert_array_equal(both.mean[0], one.mean)
    assert np.max(np.abs(both.mean[1] - one.mean[order]) / one.sd[order]) < 1e-3
    np.testing.assert_array_equal(one.predict(data).mean, one.mean)
    few = one.predict(jax.tree.map(lambda x: x[:60], data))
    assert np.max(np.abs(few.mean - one.mean[:60]) / few.sd) < 0.005


def test_a_gradient_matches_differences_of_merged_fits():
    rng = np.random.default_rng(6)
    se = rng.uniform(0.6, 1.6, K)
    y = rng.normal(rng.laplace(size=K), se)

    def spread(factor):
        return eb.fit(eb.Normal(y, se=factor * se), eb.ScaleMixturePrior(mean=0.0)).mean.var()

    slope = (spread(1.01) - spread(0.99)) / 0.02
    np.testing.assert_allclose(jax.grad(spread)(1.0), slope, rtol=0.01)


def test_a_bad_weight_is_named():
    weights = np.where(np.arange(K) == 777, -1, 1)
    with pytest.raises(ValueError, match=r"weights\[777\]"):
        eb.fit(awkward(), eb.ScaleMixturePrior(mean=0.0), weights=weights)


@pytest.mark.parametrize("seed", range(4))
def test_cells_keep_the_moments(seed):
    rng = np.random.default_rng(seed)
    se = 10.0 ** rng.integers(-8, 8) * np.exp(rng.normal(0, 0.2 * seed, K))
    y, weights = se * rng.normal(1, 2, K), rng.integers(0, 4, K)
    few = Cells.of(Units.of(eb.Normal(y, se=se), weights=weights)).condensed()

    def moments(y, own, weights):
        x, logs = y / se.mean(), np.log(own / se.mean())
        return np.array([x**0, x, x**2, x**3, logs, logs**2, x * logs], float) @ weights / K

    assert len(few.weights) < K / 4
    found = moments(few.data.y, few.data.se, few.weights)
    np.testing.assert_allclose(found, moments(y, se, weights), rtol=1e-4, atol=1e-5)


def test_a_sampled_hessian_does_not_stall_on_precise_units():
    rng = np.random.default_rng(0)
    se, theta = rng.uniform(0.6, 1.6, 300_000), rng.normal(size=300_000)
    theta[:5], se[5:200] = [1e4, -300, 80, 25, 1e3], 1e-4
    status = jax.jit(lambda y: eb.fit(eb.Normal(y, se=se), eb.NonparametricPrior()).status)
    assert status(rng.normal(theta, se)) == eb.Status.OK


def test_an_empirical_prior_has_a_limit():
    with pytest.raises(ValueError, match="the limit is 100,000"):
        eb.NonparametricPrior.empirical(np.zeros(100_001))


@pytest.mark.parametrize(("width", "rise"), [(0.1, 3), (0.01, 3), (0.03, 0.1), (0.3, 10)])
def test_a_steep_trend_in_precision_is_kept(width, rise):
    rng = np.random.default_rng(5)
    u = rng.uniform(-1, 1, K)
    se = 1.03 * np.exp(width * u)
    data = eb.Normal(rng.normal(rng.normal(rise * u, 0.3), se), se=se)
    fit, exact = eb.fit(data), unmerged_default(data)
    assert fit.prior.trend_coef == pytest.approx(rise / width, rel=0.2)
    assert errors((fit.mean, fit.sd), (exact.mean, exact.sd)).max() < 0.02


def test_long_groups_beside_short_ones_under_strict_settings():
    data, prior = awkward(), eb.ScaleMixturePrior(mean=0.0)
    table = jax.tree.map(lambda x: np.concatenate([x, x, x[:50]]), data)
    with jax.numpy_dtype_promotion("strict"), jax.enable_x64(True):
        grouped = eb.fit_groups(table, prior, np.arange(2 * K + 50) // K)
        found = np.array(summaries(grouped))[:, :K]
    assert np.quantile(errors(found, summaries(eb.fit(data, prior))), 0.9999) < 1e-3


def test_like_fractional_weights_add_up():
    cells = Cells.of(Units.of(eb.Poisson(np.arange(300_000) % 2), weights=10.3))
    np.testing.assert_allclose(cells.weights, 150_000 * 10.3, rtol=1e-6)
