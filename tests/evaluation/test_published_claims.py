"""What Morris (1986) and the theory of hierarchical Bayes claim, and where the claims fail.

The expected figures come from separate NumPy simulations and quadrature. Each is written with its
own Monte Carlo error, if it has one. Designs with fewer units are masked, to share compiled code.
"""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxeb as eb

KEY = jax.random.key(1)
PRECISE, NOISY = [0.1] + [1] * 9, [1] * 9 + [10]
STEIN = {
    7: partial(eb.james_stein, positive_part=False),
    8: partial(eb.hudson_berger, positive_part=False),
    10: partial(eb.morris_minimax, positive_part=False),
}


def design_of(variances, k=None):
    """A dataset for each list of variances, padded with unobserved units."""
    k = k or max(map(len, variances))
    padded = np.array([[*v, *[np.inf] * (k - len(v))] for v in variances], float)
    return eb.Normal(np.zeros(padded.shape), se=np.sqrt(padded))


def around_zero(variance):
    return eb.NormalPrior(mean=0.0, variance=np.array(variance, float))


def flat_prior(data):
    return eb.fit(data, eb.NormalPrior(mean=0.0))


RULES = {**STEIN, "flat": lambda data: flat_prior(data).mean}


def matches(value, error, expected, its_error=0.0, rounding=5e-4):
    """Agreement within the errors, which must be small enough to tell a claim from its denial."""
    assert np.all(np.abs(value - np.array(expected)) < 4 * np.hypot(error, its_error) + rounding), (
        value
    )
    assert np.all(error < 0.02 * np.array(expected))


@cache
def frequentist():
    """Per rule, the summed risk over ΣV and the mean of risk/V, each with a bound on its error."""
    cases = [(PRECISE, 0), (NOISY, 10), ([0.01] + [1] * 9, 0), ([1] * 9 + [100], 30)]
    cases += [(PRECISE, 3), (NOISY, 0)]
    variances = np.array([v for v, _ in cases])
    theta = np.array([[0] * 9 + [last] for _, last in cases])
    results = eb.evaluate(RULES, design_of(variances), theta, key=KEY, replicates=50_000)
    return {
        name: {
            "summed": np.array([r.total_risk, r.total_risk_se]).T / variances.sum(1)[:, None],
            "weighted": np.array([r.risk / variances, r.risk_se / variances]).mean(2).T,
        }
        for name, r in results.items()
    }


@pytest.mark.parametrize(
    ("rule", "loss", "case", "expected", "error"),
    [
        pytest.param(7, "weighted", 0, 0.2, 0, id="(7) gains 1 - 2/k at the origin"),
        pytest.param(7, "weighted", 1, 0.621, 0.001, id="(7) gains under the weighted loss"),
        pytest.param(7, "summed", 1, 1.690, 0.002, id="(7) is not minimax for the summed loss"),
        pytest.param(8, "summed", 1, 0.596, 0.001, id="a: (8) gains there"),
        pytest.param(8, "weighted", 0, 1.203, 0.001, id="b: (8) is not minimax if weighted"),
        pytest.param(8, "weighted", 2, 9.22, 0.01, id="b: and can be far worse"),
        pytest.param(10, "summed", 3, 2.329, 0.002, id="c: (10) is not minimax if summed"),
        pytest.param(10, "weighted", 3, 1.135, 0.001, id="c: nor if weighted"),
        pytest.param("flat", "summed", 3, 8.04, 0.01, id="a rule near Bayes is not minimax"),
    ],
)
def test_risks_at_fixed_theta(rule, loss, case, expected, error):
    matches(*frequentist()[rule][loss][case], expected, error)


def test_each_minimax_rule_beats_the_data_under_its_own_loss():
    for rule, loss in [(7, "weighted"), (8, "summed")]:
        risk, error = frequentist()[rule][loss].T
        assert np.all(risk + 4 * error < 1)


def hard_designs():
    """The published cases; one precise unit among 30, the worst known; and random ones."""
    rng = np.random.default_rng(2)
    variances = [PRECISE, PRECISE, [1] * 10, [1e-4] + [1] * 30]
    variances += [np.exp(rng.uniform(-7, 7) * rng.random(k)) for k in (6, 6, 7, 9, 14, 31)]
    alpha = [1, 0.3, 1, 2 * np.sqrt(2 / 30), 0]
    alpha += [np.median(v) * np.exp(rng.normal()) for v in variances[5:]]
    return design_of(variances), around_zero(alpha)


def stretched(stretch, rule, data):
    """The rule's move away from y, times `stretch`."""
    return data.y + stretch * (rule(data) - data.y)


@cache
def relative_risks(stretch):
    """Per rule, each unit's empirical Bayes risk over its V, and the error of that."""
    design, truth = hard_designs()
    rules = {name: Partial(stretched, stretch, rule) for name, rule in RULES.items()}
    replicates = 16_000 if stretch == 1 else 3000
    results = eb.evaluate(rules, design, truth, key=KEY, replicates=replicates)
    return {name: np.array([r.risk, r.risk_se]) / design.se**2 for name, r in results.items()}


@pytest.mark.parametrize(
    ("rule", "case", "unit", "expected", "error"),
    [
        pytest.param(8, 0, 0, 5.77, 0.01, id="a: (8) breaks (9)"),
        pytest.param(8, 1, 0, 8.69, 0.02, id="a: by more at a smaller variance"),
        pytest.param(7, 0, 0, 1.261, 0.002, id="so does (7)"),
        pytest.param(10, 1, [0, 9], [0.878, 0.362], 0.001, id="c: (10) keeps it"),
        pytest.param(10, 0, [0, 9], [0.938, 0.589], 0.001, id="c: at a larger variance too"),
        pytest.param("flat", 0, [0, 9], [0.934, 0.564], 0.001, id="the default does better"),
    ],
)
def test_empirical_bayes_risks(rule, case, unit, expected, error):
    matches(*relative_risks(1.0)[rule][:, case, unit], expected, error)


def morris_ratio(rule):
    """Q = E d² / 2 E[d d₀], from the risk's parabola in the stretch. (9) holds if Q ≤ 1."""
    behind, raw, ahead = (relative_risks(stretch)[rule][0] for stretch in (-2.0, 0.0, 2.0))
    return (behind + ahead - 2 * raw) / (behind - ahead) / 2


def test_morris_rule_and_the_default_are_empirical_bayes_minimax_with_room_to_spare():
    assert_allclose(morris_ratio(7)[2, :10].mean(), 0.5, atol=0.02)
    assert_allclose(morris_ratio("flat")[3, 0], 0.63, atol=0.03)
    for rule in (10, "flat"):
        assert np.nanmax(morris_ratio(rule)) < 0.75
    assert np.nanmax(morris_ratio(8)) > 1


THIRDS = np.array([0.25, 1, 4])


def by_third(values):
    return np.reshape(values, (3, -1)).mean(axis=1)


def test_d_steins_relatives_are_inconsistent():
    design = design_of([np.repeat(THIRDS, 1000), [1] * 10])
    run = partial(eb.evaluate, STEIN, design, around_zero([1, 4]), key=KEY, replicates=2000)
    risks, shrinkages = run(), run(loss=lambda estimate, theta, data: 1 - estimate / data.y)
    expected = {
        10: ([0.091, 0.364, 0.800], [1.074, 1.075, 1.001]),
        8: ([0.538, 0.135, 0.034], [1.714, 1.535, 4.667]),
        7: ([0.364, 0.364, 0.364], [1.167, 1.075, 2.190]),
    }
    for rule, (shrinkage, over_bayes) in expected.items():
        assert_allclose(by_third(shrinkages[rule].risk[0]), shrinkage, rtol=0.01, atol=5e-4)
        assert_allclose(
            by_third(risks[rule].risk[0]) / (THIRDS / (THIRDS + 1)), over_bayes, rtol=0.01
        )
    # With equal variances, (k − 2)/s is unbiased for the Bayes shrinkage.
    matches(shrinkages[7].risk[1, 0], shrinkages[7].risk_se[1, 0], 1 / (1 + 4), rounding=0)


class Symmetric(NamedTuple):
    mean: jax.Array
    sd: jax.Array

    def interval(self, level):
        return self.mean - 1.96 * self.sd, self.mean + 1.96 * self.sd


def stein_interval(data, corrected):
    """Two readings of the interval that Morris gives for (12), with V = 1."""
    k = jnp.sum(data.observed, dtype=data.dtype)
    shrinkage = jnp.minimum((k - 2) / jnp.sum(data.y**2), (k - 2) / k if corrected else 1)
    variance = 1 - shrinkage + corrected * 2 * shrinkage**2 / (k - 2) * data.y**2
    return Symmetric((1 - shrinkage) * data.y, jnp.sqrt(variance))


INTERVALS = {
    "naive": partial(stein_interval, corrected=False),
    "corrected": partial(stein_interval, corrected=True),
    "flat": lambda data: Symmetric((fit := flat_prior(data)).mean, fit.sd),
    "adm": lambda data: eb.fit(data, eb.NormalPrior(mean=0.0), method="adm"),
}
POINTS = [(10, 1), (100, 0.163), (4, 0.001), (20, 0.75), (100, 0.42), (1000, 0.032), (1000, 0.13)]


@cache
def intervals():
    """Equal variances at each (k, α) above, and last the three variances of claim (d)."""
    design = design_of([*([1] * k for k, _ in POINTS), np.repeat(THIRDS, 100)])
    truth = around_zero([*(alpha for _, alpha in POINTS), 1])
    return eb.evaluate(INTERVALS, design, truth, key=KEY, replicates=1500)


def exact_coverage(name, k, alpha):
    """Quadrature over one unit's y and the others' sum of squares, from closed forms."""
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    y = np.sqrt(1 + alpha) * z[:, None]
    s, m = y**2 + (1 + alpha) * chi_square_nodes(k - 1), k / 2 - 1
    if name == "flat":
        ratio = lambda j: special.gammainc(m + j, s / 2) / special.gammainc(m, s / 2)
        b = 2 * m / s * ratio(1)
        v = 4 * m * (m + 1) / s**2 * ratio(2) - b**2
    elif name == "adm":
        b = 2 * m / (s / 2 + m + 1 + np.sqrt((s / 2 - m - 1) ** 2 + 2 * s))
        v = (b * (1 - b)) ** 2 / (m * (1 - b) ** 2 + b)
    else:
        b = np.minimum((k - 2) / s, 1 if name == "naive" else (k - 2) / k)
        v = (name != "naive") * 2 * b**2 / (k - 2)
    margin, miss = 1.96 * np.sqrt(1 - b + v * y**2), (1 / (1 + alpha) - b) * y
    below = lambda x: special.ndtr(x / np.sqrt(alpha / (1 + alpha)))
    return np.average((below(miss + margin) - below(miss - margin)).mean(axis=1), weights=weights)


@cache
def chi_square_nodes(df):
    return stats.chi2.ppf((np.arange(500) + 0.5) / 500, df)


@pytest.mark.parametrize(
    ("name", "works", "fails", "lowest"),
    [
        ("naive", 0.870, 0.791, [0.713, 0.625, 0.590, 0.545, 0.538]),
        ("corrected", 0.946, 0.896, [0.950, 0.944, 0.933, 0.896, 0.826]),
        ("flat", 0.958, 0.963, [0.950, 0.948, 0.946, 0.941, 0.937]),
        ("adm", 0.962, 0.974, [0.9500, 0.9500, 0.9500, 0.9499, 0.9496]),
    ],
)
def test_12_holds_only_approximately(name, works, fails, lowest):
    result = intervals()[name]
    coverage, error = result.mean_coverage[:-1], result.mean_coverage_se[:-1]
    matches(coverage[:2], error[:2], [works, fails])
    matches(coverage, error, [exact_coverage(name, *point) for point in POINTS], rounding=1e-3)
    alphas = np.geomspace(1e-3, 100, 26)
    worst = [min(exact_coverage(name, k, a) for a in alphas) for k in (4, 10, 20, 100, 1000)]
    if name == "naive":  # it falls all the way to α = 0, so its lowest value depends on the grid
        assert np.all((np.array(worst) > 0.5) & (worst < np.array(lowest) + 0.003))
    else:
        assert_allclose(worst, lowest, atol=0.003)


def test_d_the_default_is_consistent_for_every_unit():
    over_bayes = by_third(intervals()["flat"].risk[-1, :300]) / (THIRDS / (THIRDS + 1))
    assert_allclose(over_bayes, [1.003, 1.005, 1.004], atol=0.001)


def strawderman(a, data):
    return eb.strawderman(data, a=a)


@pytest.mark.parametrize(
    ("p", "a", "norms", "risks"),
    [
        pytest.param(5, 2.0, [0, 2, 4, 6], [0.400, 0.631, 0.883, 0.951], id="harmonic prior"),
        pytest.param(6, 0.5, [0, 2, 4, 6], [0.161, 0.463, 0.865, 0.967], id="proper Bayes"),
        pytest.param(5, -2.0, [5] * 4, [1.299] * 4, id="below the range"),
        pytest.param(3, 0.5, [5] * 4, [1.094] * 4, id="no proper minimax rule at p = 3"),
        pytest.param(4, 0.5, [5] * 4, [1.033] * 4, id="nor at p = 4"),
    ],
)
def test_strawdermans_minimax_range(p, a, norms, risks):
    design = eb.Normal(np.zeros(6), se=1.0, where=np.arange(6) < p)
    theta = np.outer(norms, np.eye(6)[0])
    result = eb.evaluate(Partial(strawderman, a), design, theta, key=KEY, replicates=100_000)
    matches(result.total_risk / p, result.total_risk_se / p, risks)
    assert np.all(result.total_risk < p) == eb.strawderman_properties(p, a).minimax
