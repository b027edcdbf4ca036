import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxeb.numerics import incomplete, sampling, stirling
from jaxeb.numerics.special import normal_tail_and_density

TOLERANCE = {"float32": 1e-5, "float64": 1e-11}
SHAPES = np.array([0.01, 0.1, 0.5, 1, 2.5, 10, 100, 1e4, 1e6])
TAILS = np.array([1e-25, 1e-10, 1e-3, 0.05, 0.3, 0.5])


def rounded(dtype, *arrays):
    return (x.astype(dtype).astype(float) for x in np.broadcast_arrays(*arrays))


def test_normal_tail_keeps_its_relative_accuracy(dtype):
    z = np.linspace(-12, 12, 97)
    tail, _ = normal_tail_and_density(jnp.asarray(z, dtype))
    assert_allclose(tail, special.ndtr(-z), rtol=TOLERANCE[dtype] / 5)


def test_poisson_and_binomial_probabilities_hold_at_any_size(dtype):
    counts = np.array([0, 1, 2.5, 7, 40, 1e4, 3e7, 5e9])[:, None]
    counts, means = rounded(
        dtype, counts, (counts + 0.1) * np.array([1e-6, 0.5, 0.9999, 1, 1.2, 30])
    )
    with mpmath.workdps(40):
        exact = np.vectorize(lambda y, m: float(y * mpmath.log(m) - m - mpmath.loggamma(y + 1)))
        expected = exact(counts, means)
    actual = jax.jit(stirling.log_poisson)(counts.astype(dtype), means.astype(dtype))
    assert_allclose(actual, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])

    successes, p = np.arange(21.0)[:, None], np.array([0, 2.0**-20, 0.25, 1])
    actual = jax.jit(stirling.log_binomial)(
        *(x.astype(dtype) for x in (successes, 20 - successes, p, 1 - p))
    )
    assert_allclose(
        actual, stats.binom.logpmf(successes, 20, p), rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype]
    )


def assert_tails_match(actual, expected, shape, dtype):
    # z's own rounding is magnified by √shape; a tiny shape's larger tail is one minus the other.
    allowed = 3 * TOLERANCE[dtype] * (1 + np.sqrt(shape) / 3 + 0.1 / shape)
    usable = expected > 1e-30
    assert usable.mean() > 0.7
    assert np.max(np.abs(actual[usable] / expected[usable] - 1) / allowed[usable]) < 1


@pytest.mark.parametrize("side", [-1, 1])
def test_gamma_tails_match_scipy(dtype, side):
    a = SHAPES[:-1, None]
    x = np.hstack([special.gammaincinv(a, TAILS), special.gammainccinv(a, TAILS)])
    z, a = rounded(dtype, np.log(np.maximum(x, 1e-200) / a), a)
    tail = jax.jit(incomplete.tail_and_density)(z.astype(dtype), a.astype(dtype), None, side)[0]
    expected = (special.gammainc if side < 0 else special.gammaincc)(a, a * np.exp(z))
    assert_tails_match(np.asarray(tail), expected, a, dtype)


def test_beta_tails_match_scipy(dtype):
    a, b = SHAPES[:, None, None], SHAPES[:, None]
    x = np.clip(special.betaincinv(a, b, TAILS), 1e-200, 1 - 1e-15)
    z, a, b = rounded(dtype, special.logit(x) - np.log(a / b), a, b)
    logit = z + np.log(a / b)
    lower = np.where(
        logit < 0,
        special.betainc(a, b, special.expit(logit)),
        special.betaincc(b, a, special.expit(-logit)),
    )
    tail = jax.jit(incomplete.tail_and_density)
    z, a, b = (x.astype(dtype) for x in (z, a, b))
    assert_tails_match(np.asarray(tail(z, a, b, -1)[0]), lower, np.minimum(a, b), dtype)
    assert_tails_match(np.asarray(tail(-z, b, a, 1)[0]), lower, np.minimum(a, b), dtype)


def test_count_draws_have_the_right_variance_at_any_size():
    n, key = 100_000, jax.random.key(0)
    trials, p = np.array(
        [[10, 5e3, 9e5, 9e5, 1e8, 1e8], [0.3, 0.9, 1e-3, 0.4, 1e-7, 0.5]], "float32"
    )
    mean = np.array([0.2, 30, 1900, 1e4, 1e7, 3e9], "float32")
    tiled = lambda x: jnp.tile(x, (n, 1))
    for draws, centre, variance in [
        (sampling.poisson(key, tiled(mean)), mean, mean),
        (sampling.binomial(key, tiled(trials), tiled(p)), trials * p, trials * p * (1 - p)),
    ]:
        z = (np.asarray(draws, float) - centre) / np.sqrt(variance)
        assert_allclose(z.mean(axis=0), 0, atol=4.5 / n**0.5)
        assert_allclose(z.var(axis=0), 1, atol=4.5 * (3 / n) ** 0.5)
