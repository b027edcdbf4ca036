"""What `eb.plot` draws, read back from the axes and set beside the fit's own numbers."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from numpy.testing import assert_allclose
from scipy import stats

import jaxeb as eb

SCHOOLS = eb.datasets.eight_schools()
Y, SE = SCHOOLS["y"], SCHOOLS["se"]
AWKWARD = ["$5 to $10", "_hidden", r"$\nonsense$", r"a\b", r"\$", "100%", "x^2", "{}"]
OF_FITS = ["shrinkage", "forest", "prior", "residuals"]
K = 2500


def draw(name, *arguments, **options):
    """Plot on given axes, and render them, which is when bad text fails."""
    ax = Figure().subplots()
    assert getattr(eb.plot, name)(*arguments, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def texts(artists):
    """What is shown: matplotlib would typeset, or unescape, any text that it parses."""
    return [text.get_text() for text in artists if not text.get_parse_math()]


def bars(collection):
    return np.array(collection.get_segments())[:, :, 0].T


def steps(ax):
    return [patch.get_data() for patch in ax.patches if isinstance(patch, StepPatch)]


def schools(se=SE):
    return eb.fit(eb.Normal(Y, se=se), eb.NormalPrior())


@pytest.fixture(scope="module")
def sparse():
    """Many units, some masked, under the prior that they were drawn from."""
    rng = np.random.default_rng(0)
    se, where = rng.uniform(0.5, 1.5, K), np.arange(K) >= 10
    y = rng.normal((rng.random(K) < 0.6) * rng.normal(1, 2, K), se)
    prior = eb.PointNormalPrior(null_weight=0.4, mean=1.0, variance=4.0)
    return eb.fit(eb.Normal(np.where(where, y, np.nan), se=se, where=where), prior)


@pytest.fixture(scope="module")
def results():
    """A rule with intervals, and one without that has three times its risk."""
    rule = lambda data: eb.fit(data, eb.NormalPrior(mean=0.0, variance=1.0))
    design, theta = eb.Normal([0.0] * 10, se=1.0), [[0.0], [1.0], [2.0]]
    half = jax.device_get(eb.evaluate(rule, design, theta, key=jax.random.key(0), replicates=100))
    bare = half._replace(total_risk=3 * half.total_risk, _coverage=None, _mean_coverage=None)
    return {"_raw $1$": bare, r"$\half$": half}


def test_matplotlib_is_optional():
    script = """
import sys, numpy, jaxeb as eb
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
eb.plot.risk(eb.Evaluation(*[numpy.ones(2)] * 8))
"""
    root = Path(eb.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert "ImportError: `eb.plot` needs matplotlib" in done.stderr


def test_shrinkage_joins_raw_to_shrunken():
    fit = schools()
    ends = np.array(draw("shrinkage", fit).collections[0].get_segments())[:, :, 1]
    assert_allclose(ends, np.c_[Y, fit.mean])


def test_shrinkage_scatters_many_units_and_counts_the_masked(sparse):
    ax = draw("shrinkage", sparse, labels=range(K))
    points = np.concatenate([line.get_xydata() for line in ax.lines[:3]])
    expected = np.c_[sparse.data.y, sparse.mean][10:]
    assert_allclose(np.sort(points, axis=0), np.sort(expected, axis=0))
    assert ax.get_title("left") == "Not drawn: 10 units without data"
    assert str(np.argmax(sparse.mean)) in texts(ax.texts)


def test_forest_draws_the_fits_intervals():
    fit = schools()
    ax = draw("forest", fit, level=0.8)
    raw, shrunken, new = map(bars, ax.collections)
    assert_allclose(raw, stats.norm.interval(0.8, Y, SE), rtol=1e-4)
    assert_allclose(shrunken, fit.interval(0.8))
    assert_allclose(new, fit.predict().interval(0.8))
    estimate, lower, upper = fit.hyperparameters(0.8)["mean"]
    assert_allclose(ax.patches[0].get_xy()[:3, 0], [lower, estimate, upper])
    assert texts(ax.get_yticklabels())[-2:] == ["Pooled", "New unit"]
    assert "14.6  [−2.9, 38.4]" in [text.get_text() for text in draw("forest", fit).texts]


def test_forest_sorts_many_units_with_their_labels(sparse):
    ax = draw("forest", sparse, labels=range(K))
    order = np.argsort(-sparse.mean, stable=True)
    assert_allclose(bars(ax.collections[0]), np.array(sparse.interval())[:, order])
    assert texts(ax.get_yticklabels())[::11] == [str(order[0]), str(order[-1])]


@pytest.mark.parametrize(
    "column", [list, np.array, pl.Series, lambda x: pd.Series(x, index=range(8, 0, -1))]
)
def test_labels_are_drawn_as_typed(column):
    fit = schools()
    assert texts(draw("forest", fit, labels=column(AWKWARD)).get_yticklabels())[:8] == AWKWARD
    notes = draw("shrinkage", fit, labels=column(AWKWARD)).texts
    assert dict(zip(texts(notes), (n.xy[1] for n in notes), strict=True)) == dict(
        zip(AWKWARD, Y, strict=True)
    )


def test_too_few_units_and_infinite_limits():
    fit = schools(np.where(np.arange(8) < 3, SE, np.inf))
    for name in OF_FITS:
        ax = draw(name, fit)
        assert "too few units" in ax.get_title("left")
    ax = draw("forest", fit)
    assert np.abs(ax.get_xlim()).max() < 100
    arrows = {line.get_marker(): len(line.get_xdata()) for line in ax.lines}
    assert arrows["<"] == arrows[">"] == 5


def test_prior_shows_the_density_and_what_it_predicts():
    fit = schools()
    ax = draw("prior", fit)
    (heights, edges, _), (expected, *_) = steps(ax)
    mean, variance = float(fit.prior.mean), float(fit.prior.variance)
    assert_allclose(heights, np.histogram(Y, edges)[0])
    chances = stats.norm.cdf(edges[:, None], mean, np.sqrt(variance + SE**2))
    assert_allclose(expected, np.diff(chances.sum(axis=1)), rtol=1e-5)
    x, curve = ax.lines[-1].get_data()
    assert_allclose(
        curve, 8 * np.diff(edges)[0] * stats.norm.pdf(x, mean, variance**0.5), rtol=1e-3
    )


def test_prior_shows_a_point_mass_apart_from_the_rest(sparse):
    ax = draw("prior", sparse)
    assert [(text.get_text(), text.xy[0]) for text in ax.texts] == [("40%", 0)]
    (heights, edges, _), (expected, *_) = steps(ax)
    x, curve = ax.lines[-1].get_data()
    assert_allclose(curve, 0.6 * (K - 10) * np.diff(edges)[0] * stats.norm.pdf(x, 1, 2), rtol=1e-3)
    assert np.abs((heights - expected) / np.sqrt(expected + 1)).max() < 4


def test_counts_with_covariates_get_whole_bins():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 50)
    law = stats.nbinom(2, 2 / (2 + 4 * 0.3 * np.exp(x)))
    data = eb.Poisson(law.rvs(random_state=0), exposure=4)
    fit = eb.fit(data, eb.GammaPrior(mean=0.3, dispersion=0.5, coef=[1.0]), covariates=x)
    ax = draw("prior", fit)
    expected, edges, _ = steps(ax)[1]
    assert_allclose(4 * edges % 1, 0.5)
    assert_allclose(expected, np.diff(law.cdf(4 * edges[:, None]).sum(axis=1)), rtol=1e-4)
    rate, curve = ax.lines[-1].get_data()
    density = stats.gamma.pdf(rate[:, None], 2, scale=0.15 * np.exp(x)).sum(axis=1)
    assert_allclose(curve, np.diff(edges)[0] * density, rtol=0.01)


def test_variances_go_on_a_log_scale_without_their_zeros():
    data = eb.SampleVariance([0, 0.01, 0.5, 2, 40], df=3)
    fit = eb.fit(data, eb.InverseGammaPrior(scale=1.0, dispersion=0.25))
    ax = draw("shrinkage", fit, style="points")
    assert (ax.get_xscale(), ax.get_title("left")) == ("log", "Not drawn: 1 unit off the scale")
    expected, edges, _ = steps(draw("prior", fit))[1]
    assert_allclose(expected, 4 * np.diff(stats.f.cdf(edges, 3, 4)), rtol=1e-4)
    z = draw("residuals", fit).lines[-1].get_ydata()
    assert_allclose(z, stats.norm.ppf(stats.f.cdf(data.s2[1:], 3, 4)), atol=1e-4)


def test_residuals_carry_the_verdict(sparse):
    assert draw("residuals", sparse).get_title("left").endswith("do not reject the prior")
    outlier = eb.fit(eb.Normal(np.r_[900, Y[1:]], se=SE), eb.NormalPrior())
    assert draw("residuals", outlier).get_title("left").endswith("Try ScaleMixturePrior.")


def test_curves_follow_the_sweep_under_the_rules_own_names(results):
    half = results[r"$\half$"]
    ax = draw("risk", results, pd.Series([2, 1, 0], name="$x$"), relative_to="_raw $1$")
    assert texts(ax.get_legend().get_texts()) == list(results)
    assert texts([ax.xaxis.label]) == ["$x$"]
    assert_allclose(ax.lines[1].get_ydata(), 1 / 3, rtol=1e-6)
    assert_allclose(draw("risk", half, [2, 1, 0]).lines[0].get_ydata()[::-1], half.total_risk)

    ax = draw("coverage", results, AWKWARD[:3])
    assert texts(ax.get_legend().get_texts()) == [r"$\half$", "nominal 95%"]
    assert texts(ax.get_xticklabels()) == AWKWARD[:3]
    assert_allclose(ax.lines[0].get_ydata(), half.mean_coverage)


def test_without_a_sweep_curves_show_each_unit(results):
    point = jax.tree.map(lambda x: np.asarray(x)[1], results[r"$\half$"])
    assert_allclose(draw("risk", point).lines[0].get_ydata(), point.risk)
    assert_allclose(draw("coverage", point).lines[0].get_ydata(), point.coverage)


@pytest.mark.parametrize("name", OF_FITS)
def test_what_cannot_be_drawn_gets_a_remedy(name):
    fit = schools()
    vectors = eb.MultivariateNormal(np.zeros((8, 2)), cov=np.eye(2))
    for bad, remedy in [
        (jax.tree.map(lambda x: np.stack([x, x]), fit), r"batch .* x\[0\], fit"),
        (fit._replace(_units=fit._units._replace(data=vectors)), "vector θ.*table"),
        (fit._replace(status=np.int32(eb.Status.INVALID_INPUT)), "INVALID_INPUT"),
        (fit.data, "result of `eb.fit`"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            draw(name, bad)


def test_bad_arguments_are_named(results):
    fit, grid = schools(), jax.tree.map(lambda x: np.stack([x, x]), results)
    for name, subject, options, message in [
        ("forest", fit, {"labels": "ABCDEFGH"}, "`labels` must be a list"),
        ("forest", fit, {"level": 95}, "`level`"),
        ("shrinkage", fit, {"labels": ["a"]}, "`labels` has 1 values, but the fit has 8"),
        ("shrinkage", fit, {"style": "bars"}, "`style`"),
        ("prior", fit, {"bins": 0}, "`bins`"),
        ("risk", grid, {}, r"sweep of shape \(2, 3\).*a\[:, 0\]"),
        ("risk", results, {"x": [1, 2]}, "Give 3 values"),
        ("risk", results, {"relative_to": "best"}, "the rules are"),
        ("risk", fit, {}, "what `eb.evaluate` returned"),
        ("coverage", results["_raw $1$"], {}, "no intervals"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw(name, subject, **options)


def test_labels_in_another_order_are_refused_and_hidden_units_are_counted():
    y = pd.Series([1.0, 2.0, np.nan, 4.0], [3, 1, 0, 2])
    fit = eb.fit(eb.Normal(y, se=1.0, where=y.notna()), eb.NormalPrior(mean=0.0, variance=1.0))
    with pytest.raises(ValueError, match="`labels` has the labels of `y` in another order"):
        eb.plot.forest(fit, labels=y.sort_index().astype(str))
    assert "Not drawn: 1 unit" in eb.plot.funnel(fit).get_title("left")
    assert "4 units, 1 unobserved" in str(fit)
    assert texts(eb.plot.forest(fit, labels=list("abcd")).get_yticklabels())[:4] == [
        "a",
        "b",
        "c (no data)",
        "d",
    ]


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_the_forests_numbers_stay_apart_and_inside_the_figure(layout):
    fit = eb.fit(eb.Normal(-1e-4 * np.array(Y), se=1e-4 * np.array(SE)), eb.NormalPrior())
    figure = Figure(layout=layout)
    ax = eb.plot.forest(fit, ax=figure.add_subplot())
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) == 18
    assert max(box.x1 for box in boxes[:10]) < min(box.x0 for box in boxes[10:])
    assert max(box.x1 for box in boxes) <= figure.bbox.x1


def test_a_falling_transform_keeps_the_lower_limit_first():
    ax = draw("forest", schools(), transform=jax.numpy.negative)
    assert "−14.6  [−38.4, 2.9]" in [text.get_text() for text in ax.texts]
