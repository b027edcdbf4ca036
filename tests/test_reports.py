"""Robust intervals, printing for notebooks, and choices in long tables."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxeb as eb
from jaxeb.fitting.findings import prior_quantiles
from jaxeb.fitting.verdict import residuals_of

EBCI = json.loads((Path(__file__).parent / "reference/ebci.json").read_text())
KEY = jax.random.key(0)


def test_robust_intervals_match_ebci():
    zones = eb.datasets.commuting_zones()
    slope, intercept = np.polyfit(zones["stayers"], zones["y"], 1, w=1 / zones["se"])
    prior = eb.NormalPrior(mean=intercept, coef=[slope], variance=EBCI["variance"])
    fit = eb.fit(eb.Normal(zones["y"], se=zones["se"]), prior, covariates=zones["stayers"])
    lower, upper = eb.robust_interval(fit, 0.9)
    assert_allclose((lower + upper) / 2, EBCI["estimate"], atol=2e-5)
    assert_allclose((upper - lower) / 2, EBCI["half_length"], rtol=1e-3)
    with pytest.raises(ValueError, match="is for `Normal` data with a `NormalPrior`"):
        eb.robust_interval(eb.fit(eb.Poisson([1, 2]), eb.GammaPrior(mean=1.0, dispersion=1.0)))


def test_a_printed_meta_analysis_has_what_a_paper_reports():
    trials = eb.datasets.bcg()
    fit = eb.fit(eb.Normal(trials["y"], se=trials["se"]), eb.NormalPrior(), method="reml")
    words = " ".join(str(fit).split())
    # metafor's: the pooled log risk ratio, the variance with its limits, and the prediction.
    for part in (
        "mean -0.7145 -1.067 -0.3622",
        "variance 0.3132 0.1197 1.111",
        "new unit -0.7145 -1.867 0.4376",
        "Q = 152.2",
    ):
        assert part in words


@pytest.fixture(scope="module")
def grouped():
    data = eb.Normal([0.0, 50.0, 9.0, 70.0, 5.0, 60.0, 1.0, 65.0], se=0.05)
    return eb.fit_groups(data, eb.NormalPrior(), ["<b>$a$</b>", "z"] * 4, method="reml")


def test_labels_stay_text_in_a_notebook(grouped):
    assert "&lt;b&gt;$a$&lt;/b&gt;" in grouped._repr_html_()
    x = pd.DataFrame({"<i>": [0, 1, 3, 2, 5, 4]})
    page = eb.fit(
        eb.Normal(x["<i>"] ** 2, se=1.0), eb.NormalPrior(), covariates=x, method="reml"
    )._repr_html_()
    assert "<td>&lt;i&gt;</td>" in page


def test_choices_in_a_long_table_stay_within_each_group(grouped):
    chances = eb.best(grouped, KEY, among=[0, 0, 0, 0, 1, 1, 1, 1])
    assert_allclose(chances.probability, [0, 0, 1, 1, 1, 0, 0, 1], atol=1e-6)
    gaps = eb.contrast(grouped, KEY, against=[2, 1] * 4)
    assert_allclose(gaps.estimate, [-9, 0, 0, 20, -4, 10, -8, 15], atol=0.01)
    with pytest.raises(ValueError, match=r"`against\[1\]` is a row of another group"):
        eb.contrast(grouped, KEY, against=0)
    lower, upper = eb.robust_interval(grouped)
    assert_allclose(upper - lower, 2 * 1.96 * 0.05, rtol=2e-3)


@pytest.mark.parametrize("library", [pd, pl])
def test_cluster_variances_take_their_columns_names(library, tmp_path):
    rows = np.arange(48)
    table = library.DataFrame({"district": rows // 12, "school": rows // 4})
    data = eb.Normal(np.random.default_rng(0).normal(rows // 12), se=1.0)
    fit = eb.fit(data, eb.NormalPrior(), clusters=table, method="reml")
    eb.save(tmp_path / "fit", fit)
    for found in (fit, eb.load(tmp_path / "fit")):
        names = list(found.summary()["name"][-2:])
        assert names == ["cluster_variance_district", "cluster_variance_school"]
    unnamed = eb.fit(data, eb.NormalPrior(), clusters=[table["district"], rows // 4], method="reml")
    assert list(unnamed.summary()["name"][-2:]) == ["cluster_variance_0", "cluster_variance_1"]


def test_robust_intervals_need_the_data_that_a_variance_came_from(grouped, tmp_path):
    eb.save(tmp_path / "fit", grouped, data=False)
    loaded = eb.load(tmp_path / "fit")
    for new in (loaded.predict(), loaded["z"].predict()):
        with pytest.raises(ValueError, match="Robust intervals can't be had without"):
            eb.robust_interval(new)
    assert "2 groups, saved without their data" in str(loaded)
    assert str(loaded["z"]).splitlines()[-1].startswith("prior: mean 61.25, variance 72.9")


def test_a_pooled_rate_is_a_rate():
    fit = eb.fit(eb.Poisson([20, 31, 45, 28, 52, 36], exposure=10), eb.NormalPrior(), method="ml")
    pooled = np.exp(fit.hyperparameters()["mean"])
    assert 2 < pooled[1] < pooled[2] < 5.2
    assert "pooled rate {:.4g} {:.4g} {:.4g}".format(*pooled) in " ".join(str(fit).split())
    ax = eb.plot.forest(fit, ax=Figure().add_subplot())
    assert_allclose(ax.patches[0].get_xy()[[1, 0, 2], 0], pooled, rtol=1e-6)
    assert_allclose(ax.lines[-1].get_xdata(), pooled[0], rtol=1e-6)


def test_a_mixture_is_described_at_the_average_covariates_with_its_zeros_in_place():
    rng = np.random.default_rng(0)
    year = pd.Series(rng.normal(2000, 1, 2000), name="year")
    theta = np.where(rng.random(2000) < 0.6, 0, year - 1994)
    fit = eb.fit(eb.Normal(rng.normal(theta, 0.3), se=0.3), covariates=year)
    points = prior_quantiles(fit)
    assert_allclose([points["25%"], points["75%"]], [0, 6], atol=0.3)
    assert_allclose(residuals_of(fit).z.std(), 1, atol=0.1)
    assert list(fit.summary()["name"]) == ["mean", "year"]  # equal se leave no room for a trend


def test_mean_differences_get_cochrans_q_and_enough_digits():
    means = 1000 + np.array([0.0, 0.3, -0.2, 0.1, 0.5])
    data = eb.effects.difference(means, 0.3, 18, control_mean=0, control_sd=0.3, control_n=18)
    q = np.sum((means - means.mean()) ** 2) / 0.01
    assert_allclose(eb.heterogeneity(data).q, q, rtol=1e-3)
    text = " ".join(str(eb.fit(data, eb.NormalPrior(), method="ml")).split())
    assert f"Q = {q:.1f}" in text
    assert "mean 1000.1" in text


def test_the_average_unit_counts_each_entry_as_often_as_its_weight():
    y, offset, counts = np.array([[1, 14, 18, 37, 75], [0, 10, 20, 30, 70], [1, 1, 1, 1, 20]])
    weighted = eb.fit(eb.Normal(y, se=1), eb.NormalPrior(), offset=offset, weights=counts)
    y, offset = y.repeat(counts), offset.repeat(counts)
    repeated = eb.fit(eb.Normal(y, se=1), eb.NormalPrior(), offset=offset)
    line = lambda fit: next(x for x in str(fit).splitlines() if "average offset" in x).split()
    assert line(weighted) == line(repeated)
