"""Long tables: each group gets what it would get alone, whatever the labels and the row order."""

import datetime
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jaxeb as eb
from jaxeb.core.grouping import group_rows
from jaxeb.core.labels import Index
from jaxeb.groups import layout
from jaxeb.runtime.arrays import pick

KEY = jax.random.key(0)
# Tables with up to 8 groups of up to 32 rows share one compiled shape.
SIZES = {"a": 12, "b": 1, "c": 12, "d": 2, "e": 30}


def table(seed=0):
    rng = np.random.default_rng(seed)
    label = rng.permutation(np.repeat(list(SIZES), list(SIZES.values())))
    se, x, offset = rng.uniform(0.5, 1.5, len(label)), *rng.normal(size=(2, len(label)))
    level = 5.0 * np.unique(label, return_inverse=True)[1]
    y = level + x + offset + rng.normal(size=len(label)) * np.hypot(se, 2)
    return pd.DataFrame({"label": label, "y": y, "se": se, "x": x, "offset": offset})


def normal(df, **options):
    return eb.Normal(df["y"], se=df["se"], **options)


def reml(df, groups=None):
    groups = df["label"] if groups is None else groups
    return eb.fit_groups(normal(df), eb.NormalPrior(), groups, method="reml")


def regression(df):
    """The arguments of a fit with a mask, a covariate and an offset."""
    data = normal(df, where=df["y"].notna())
    options = {"covariates": df["x"], "offset": df["offset"], "method": "reml"}
    return {"data": data, "prior": eb.NormalPrior(), **options}


def close(found, expected, tolerance=1e-4):
    check = lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
    jax.tree.map(check, found, expected)


@pytest.fixture(scope="module")
def masked():
    """A table with covariates, offsets and a masked row; its fit; and group "a" fitted alone."""
    df = table()
    df.loc[df.index[df["label"] == "a"][3], "y"] = np.nan
    alone = eb.fit(**regression(df[df["label"] == "a"]))
    return df, eb.fit_groups(groups=df["label"], **regression(df)), alone


def test_every_member_is_that_of_the_group_alone(masked):
    df, fit, alone = masked
    rows = df["label"] == "a"
    a, theta, variance = df[rows], stats.norm(alone.mean, alone.sd), float(alone.prior.variance)
    for found, expected in [
        ((fit.mean, fit.sd), (alone.mean, alone.sd)),
        (fit.shrinkage, np.where(a["y"].isna(), 1, a["se"] ** 2 / (a["se"] ** 2 + variance))),
        ((fit.interval(0.9), fit.quantile(0.3)), (theta.interval(0.9), theta.ppf(0.3))),
        ((fit.cdf(df["x"]), fit.sf(1)), (theta.cdf(a["x"]), theta.sf(1))),
        (fit.false_sign_rate, np.minimum(theta.cdf(0), theta.sf(0))),
        (list(fit.table(0.8).values()), [a["y"], alone.mean, alone.sd, *theta.interval(0.8)]),
    ]:
        close(pick(found, rows), expected)
    per_group = lambda fit: (fit.status, fit.prior, fit.log_marginal, fit.hyperparameters(0.9))
    close(pick(per_group(fit), 0), per_group(alone))
    assert isinstance(fit["a"], eb.Fit)
    close(fit["a"], alone)


def test_summary_and_mapping(masked):
    _, fit, _ = masked
    summary = pd.DataFrame(fit.summary(0.9)).set_index("label")
    assert summary["rows"].to_dict() == SIZES
    assert summary["observed"].to_dict() == {**SIZES, "a": 11}
    assert summary["status"].tolist() == ["OK", "TOO_FEW_UNITS", "OK", "TOO_FEW_UNITS", "OK"]
    close(summary["coef_0_upper"].to_numpy(), fit.hyperparameters(0.9)["coef"][2][:, 0])
    assert pl.DataFrame(fit.summary(0.9)).schema["label"] == pl.String
    assert (len(fit), list(fit), "c" in fit, "z" in fit) == (5, list(SIZES), True, False)
    assert {label: len(group.mean) for label, group in fit.items()} == SIZES
    with pytest.raises(KeyError, match="label 'z'"):
        fit["z"]
    assert "57 rows in 5 groups\nstatus: 3 OK, 2 TOO_FEW_UNITS" in str(fit)
    close(pickle.loads(pickle.dumps(fit)).shrinkage, fit.shrinkage, 0)


def test_predict(masked):
    df, fit, alone = masked
    new, fitted = table(1).query("label != 'c'"), df.query("label != 'a'")
    predict = lambda fit, df, *groups: fit.predict(
        normal(df), *groups, covariates=df["x"], offset=df["offset"]
    )
    rows, predicted = new["label"] == "a", predict(fit, new, new["label"])
    expected = predict(alone, new[rows])
    close((predicted.mean[rows], predicted.sd[rows]), (expected.mean, expected.sd))
    close(pick(predicted.hyperparameters(), 0), alone.hyperparameters())
    assert list(predicted) == ["a", "b", "d", "e"]
    close(predict(predicted, new, new["label"]).mean, predicted.mean)
    close(predict(fit, fitted, fitted["label"]).sd, fit.sd[df["label"] != "a"])

    unseen = fit.predict(groups=["e", "a", "b"], covariates=[0.0], offset=2.0)
    centre = fit.hyperparameters()["mean"]
    assert centre[1][0] < unseen.mean[1] - 2 < centre[2][0] < centre[1][4] < unseen.mean[0] - 2
    assert unseen.sd[2] == np.inf
    close(fit.predict(covariates=[0.0], offset=2.0).mean[[4, 0]], unseen.mean[:2])
    with pytest.raises(ValueError, match=r"`groups\[\d+\]` is 'c', which the fit has no prior"):
        predict(predicted, fitted, fitted["label"])
    with pytest.raises(ValueError, match="needs `groups`"):
        predict(fit, new)


def test_draws_are_joint_within_groups_only(monkeypatch):
    monkeypatch.setattr("jaxeb.groups.result._CELLS_PER_LAP", 256 * 1500)
    df = table()
    df["y"] = 0.1 * df["x"]  # pooled completely, so a group's draws move as one
    fit, big = reml(df), df["label"].isin(["a", "c"]).to_numpy()
    draws = fit.sample(KEY, 4000)
    assert len(np.unique(draws[:, 0])) > 3990
    close((draws.mean(0) - fit.mean) / fit.sd, 0, 0.07)
    close(draws.std(0) / fit.sd, 1, 0.03)
    labels = df["label"].to_numpy()[big]
    close(np.corrcoef(draws[:, big].T), labels == labels[:, None], 0.07)


@pytest.mark.parametrize("prior", [eb.NormalPrior(), eb.NormalPrior(mean=0.0)], ids=str)
def test_one_row_keeps_its_raw_estimate(prior):
    df = table()
    fit, row = eb.fit_groups(normal(df), prior, df["label"], method="reml"), df["label"] == "b"
    assert (fit["b"].status, fit["b"].prior.variance) == (eb.Status.TOO_FEW_UNITS, np.inf)
    close((fit.mean[row], fit.sd[row]), (df["y"][row].to_numpy(), df["se"][row].to_numpy()), 1e-6)


def test_a_known_prior_per_group_needs_no_other_rows():
    df, mean, variance = table(), np.arange(5.0), np.arange(1.0, 6.0)
    fit = eb.fit_groups(normal(df), eb.NormalPrior(mean=mean, variance=variance), df["label"])
    group = np.searchsorted(fit.labels, df["label"])
    on_data = variance[group] / (variance[group] + df["se"] ** 2)
    close(fit.mean, (on_data * df["y"] + (1 - on_data) * mean[group]).to_numpy())
    assert (fit.status == eb.Status.OK).all()
    close(eb.fit_groups(normal(df), fit.prior, df["label"]).mean, fit.mean, 0)


class LaplacePrior(eb.Prior):
    scale: jax.Array | None
    field_domains = {"scale": "positive"}

    def log_density(self, theta):
        return jax.scipy.stats.laplace.logpdf(theta, 0, self.scale)


def vectors(df):
    return eb.MultivariateNormal(df[["y", "x"]], cov=[[1.0, 0.2], [0.2, 0.3]])


@pytest.mark.parametrize(
    ("observe", "prior", "method"),
    [
        (normal, eb.NormalPrior(), "bayes"),
        (normal, eb.NonparametricPrior(size=20), None),
        (normal, LaplacePrior(scale=2.0), None),
        (vectors, eb.MultivariateNormalPrior(cov=np.eye(2)), "reml"),
    ],
    ids=["bayes", "grid", "own", "vectors"],
)
def test_padding_changes_nothing_for_other_models(observe, prior, method):
    df = table()
    rows, lone = df["label"] == "a", df["label"] == "b"
    fit = eb.fit_groups(observe(df), prior, df["label"], method=method)
    alone = eb.fit(observe(df[rows]), prior, method=method)
    close((fit.mean[rows], fit.sd[rows], fit["a"].prior), (alone.mean, alone.sd, alone.prior), 1e-3)
    if prior.unknown:
        assert fit["b"].status == eb.Status.TOO_FEW_UNITS
        close(fit.mean[lone], np.asarray(observe(df).raw)[lone])
    assert "5 groups" in str(fit)
    if observe is vectors:
        close(np.sqrt(np.diagonal(fit.cov, axis1=1, axis2=2)), fit.sd)


def test_bad_groups_fail_alone_and_are_named(masked):
    df, good, _ = masked
    df, row = df.copy(), df.index[df["label"] == "c"][5]
    df.loc[row, "offset"] = np.inf
    df.loc[df["label"] == "e", "x"] = 1.0
    causes = rf"2 of 5.*\nGroup 'c': `offset\[{row}\]` is inf.*\nGroup 'e': `covariates`.*collinear"
    with pytest.warns(RuntimeWarning, match=causes) as caught:
        fit = eb.fit_groups(groups=df["label"], **regression(df))
    assert [warning.filename for warning in caught] == [__file__]
    assert list(fit.failures) == ["c", "e"]
    assert (fit.status[[2, 4]] == eb.Status.INVALID_INPUT).all()
    close(fit.mean, np.where(df["label"].isin(["c", "e"]), np.nan, good.mean), 0)


def test_failures_in_every_tile_of_a_large_table():
    groups = np.arange(140_000) % 5000
    offset = np.where(groups % 100 == 0, np.nan, 0)
    data, prior = eb.Normal(np.ones(len(groups)), se=1.0), eb.NormalPrior(mean=0.0, variance=1.0)
    with pytest.warns(RuntimeWarning, match="50 of 5,000 groups") as caught:
        fit = eb.fit_groups(data, prior, groups, offset=offset)
    assert len(str(caught[0].message)) < 600
    assert fit.failures[4900].startswith("`offset[4900]` is nan")
    close(fit.mean, offset + 0.5)


def test_unconverged_groups_are_named():
    df, options = table(), {"method": "reml", "optimizer": optax.sgd(1e-9)}
    with pytest.warns(RuntimeWarning, match="Groups 'a', 'c'.*did not converge"):
        fit = eb.fit_groups(normal(df), eb.NormalPrior(), df["label"], **options)
    assert fit["a"].status == eb.Status.NOT_CONVERGED
    assert "b" not in fit.failures


def test_many_tiles_against_a_closed_form(monkeypatch):
    """With equal standard errors, REML's total variance is the sample variance."""
    monkeypatch.setattr(layout, "_LARGEST_TILE", 256)
    monkeypatch.setattr(layout, "_SHAPE_COST", 0)
    rng = np.random.default_rng(2)
    groups = rng.permutation(np.repeat(np.arange(60), [*rng.integers(3, 33, 59), 300]))
    df = pd.DataFrame({"label": groups, "y": groups + rng.normal(0, 2, len(groups)), "se": 1.0})
    fit, by = reml(df), df.groupby("label")["y"]
    assert [tile.shape for tile in fit._layout.tiles] == [(8, 32)] * 8 + [(1, 512)]
    on_prior = 1 / np.maximum(by.transform("var"), 1)
    expected = (df["y"] + on_prior * (by.transform("mean") - df["y"])).to_numpy()
    close(fit.mean, expected)
    close(fit.prior.variance, np.maximum(by.var().to_numpy() - 1, 0), 1e-3)
    close(fit[37].mean, expected[groups == 37])
    new = df[df["label"] < 59][::-3]
    close(fit.predict(normal(new), new["label"]).mean, expected[new.index])


@pytest.mark.parametrize(
    "sizes",
    [
        [100_000] + [1] * 50_000,
        np.geomspace(1, 100_000, 200).astype(int),
        100_000 // np.arange(1, 100_001),
        [1] * 300_000,
    ],
    ids=["giant", "geometric", "zipf", "singles"],
)
def test_few_shapes_and_little_padding(sizes):
    grouping = group_rows(np.repeat(np.arange(len(sizes)), sizes))
    tiles = layout.plan(grouping, np.arange(len(sizes)))
    assert len({tile.shape for tile in tiles}) <= 8
    assert sum(np.prod(tile.shape) for tile in tiles) <= 4.5 * np.sum(sizes)
    rows = np.concatenate([tile.rows for tile in tiles])
    assert np.array_equal(np.sort(rows), np.arange(np.sum(sizes)))


def test_a_similar_table_compiles_nothing(caplog):
    other = table(3)[:40].replace({"label": {"b": "z", "d": "a"}})
    data = normal(other)
    assert reml(table()).shrinkage.shape == (57,)
    jax.config.update("jax_log_compiles", True)  # for every thread
    try:
        fit = eb.fit_groups(data, eb.NormalPrior(), other["label"], method="reml")
        assert fit.shrinkage.shape == (40,)
        assert "40 rows" in str(fit)
        assert "Compiling" not in caplog.text
        eb.Normal(np.zeros((3, 39)), se=1.0)
        assert "Compiling" in caplog.text  # so the log does show them
    finally:
        jax.config.update("jax_log_compiles", False)


def test_progress_shows_only_on_long_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(layout, "_QUIET_SECONDS", 1e3)
    reml(table())
    assert not capsys.readouterr().err
    monkeypatch.setattr(layout, "_QUIET_SECONDS", 0)
    reml(table())
    assert "rows" in capsys.readouterr().err


def test_decisions_are_per_group():
    df = table()
    prior = eb.NormalPrior(mean=np.arange(5.0), variance=np.arange(1.0, 6.0))
    fit, rows = eb.fit_groups(normal(df), prior, df["label"]), (df["label"] == "a").to_numpy()
    calls = eb.discoveries(fit, level=0.1, threshold=df["x"])
    assert set(calls[rows]) == {-1, 0, 1}
    close(calls[rows], eb.discoveries(fit["a"], level=0.1, threshold=df["x"][rows]), 0)

    # Under a known prior the units are independent normals.
    gaps = (fit.mean[rows, None] - fit.mean[rows]) / np.hypot(fit.sd[rows, None], fit.sd[rows])
    ranks = eb.ranks(fit, KEY, descending=True)
    np.testing.assert_allclose(ranks.estimate[rows], 0.5 + stats.norm.sf(gaps).sum(1), atol=0.2)
    assert ranks.upper[df["label"] == "b"] == 1
    for weights in (1.0, df["x"]):
        terms = df.assign(mean=weights * fit.mean, var=(weights * fit.sd) ** 2).groupby("label")
        total = eb.total(fit, KEY, weights=weights)
        close(total.estimate, terms["mean"].sum().to_numpy())
        np.testing.assert_allclose(total.sd, terms["var"].sum() ** 0.5, rtol=0.06)
    with pytest.raises(ValueError, match=r"`weights\[7\]` is nan"):
        eb.total(fit, KEY, weights=df["x"].where(df.index != 7))


DAYS = [datetime.date(1500, 1, 1), datetime.date(2024, 2, 29), datetime.date(2024, 3, 1)]
TIMES = [datetime.datetime(2024, 1, 1, hour) for hour in (0, 5, 9)]
ZONED = [time.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2))) for time in TIMES]
TEXT, LEVELS = ["01", "1", "1.0"], ["low", "mid", "high"]
COLUMNS = {
    "text list": (TEXT, list),
    "text array": (TEXT, np.array),
    "text pandas": (TEXT, pd.Series),
    "text objects": (["", "None", "nan"], lambda x: pd.Series(x, dtype=object)),
    "text polars": (TEXT, pl.Series),
    "small integers": ([-128, 0, 127], lambda x: np.array(x, np.int8)),
    "neighbouring large integers": ([2**63 + 1, 2**63 + 2, 2**63 + 3], np.array),
    "scattered integers": ([-(2**62), 7, 2**62 + 1], pd.Series),
    "huge integers": ([-1, 2**63, 2**63 + 1], list),
    "nullable integers": ([1, 2**60, 2**60 + 1], lambda x: pd.Series(x, dtype="Int64")),
    "jax integers": ([1, 2, 5], jax.numpy.array),
    "floats": ([-2.5, -0.1, 0.1], lambda x: np.array(x, np.float32)),
    "floats polars": ([-2.5, -0.1, np.inf], pl.Series),
    "booleans": ([False, True], pd.Series),
    "dates list": (DAYS, list),
    "dates array": (DAYS, lambda x: np.array(x, "M8[D]")),
    "dates polars": (DAYS, pl.Series),
    "times pandas": (TIMES, lambda x: pd.Series(x, dtype="M8[ns]")),
    "zoned pandas": (ZONED, pd.Series),
    "zoned polars": (ZONED, pl.Series),
    "durations": ([datetime.timedelta(hours=n) for n in (1, 2, 30)], pd.Series),
    "periods": (list(pd.period_range("2024-01", periods=3, freq="M")), pd.Index),
    "categories": (LEVELS, lambda x: pd.Series(pd.Categorical(x, ["none", *LEVELS]))),
    "enum polars": (LEVELS, lambda x: pl.Series(x, dtype=pl.Enum(["none", *LEVELS]))),
    "categories polars": (sorted(LEVELS), lambda x: pl.Series(x, dtype=pl.Categorical)),
    "tuples": ([("a", 1), ("a", 2), ("b", 1)], list),
    "frame pandas": ([("a", 1), ("a", 2), ("b", 1)], pd.DataFrame),
    "frame of one": (TEXT, pd.DataFrame),
    "multi-index": ([("a", 1), ("a", 2), ("b", 1)], pd.MultiIndex.from_tuples),
    "frame polars": ([(1, day) for day in DAYS], lambda x: pl.DataFrame(x, orient="row")),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("order", ["shuffled", "descending", "repeats late"])
def test_labels(kind, order):
    labels, column = COLUMNS[kind]
    codes = np.repeat(np.arange(len(labels)), 4)[::-1]
    if order == "shuffled":
        codes = np.random.default_rng(0).permutation(codes)
    if order == "repeats late":
        codes = np.concatenate([codes, np.zeros(5000, int), codes])
    grouping = group_rows(column([labels[code] for code in codes]))
    assert np.array_equal(grouping.numbers(), codes)
    assert np.array_equal(grouping.rows([1]), np.flatnonzero(codes == 1))
    for names in (labels, grouping.labels):
        assert list(map(Index(grouping.labels).find, names)) == list(range(len(labels)))


def test_labels_stay_what_they_are():
    assert group_rows(["1", 1, "01", 1.0]).labels.tolist() == ["1", 1, "01"]
    assert group_rows(np.array([0.0, -0.0])).sizes.tolist() == [2]
    assert Index(group_rows(["1"]).labels).find(1) is None
    days = Index(group_rows(pl.Series(DAYS)).labels)
    assert days.find("2024-03-01") == days.find(pd.Timestamp("2024-03-01")) == 2
    assert days.find("soon") is days.find([1]) is None


@pytest.mark.parametrize(
    "column",
    [
        ["a", None, "b", None],
        ["a", float("nan"), "b", float("nan")],
        ["a", pd.NA, "b", pd.NaT],
        [("a", 1), ("a", None), ("b", 1), (None, 1)],
        np.array([1, np.nan, 2, -np.nan]),
        np.array(["2024", "NaT", "2025", "NaT"], "M8[D]"),
        np.ma.array([1, 1, 2, 2], mask=[0, 1, 0, 1]),
        *(pd.Series(["a", None, "b", None], dtype=t) for t in (object, "string", "category")),
        *(pd.Series([1, None, 2, None], dtype=t) for t in (float, "Int64", "M8[ns]")),
        pd.DataFrame({"a": [1, 1, 2, 2], "b": ["a", None, "b", None]}),
        pl.Series(["a", None, "b", None]),
        pl.Series([1.0, np.nan, 2.0, np.nan]),
    ],
)
def test_missing_labels_are_named(column):
    with pytest.raises(ValueError, match=r"`groups\[1\]` is missing \(.+\), like 1 more"):
        group_rows(column)


def test_bad_arguments():
    df, prior = table(), eb.NormalPrior()
    data, labels = normal(df), df["label"]
    for arguments, message in [
        ((data, prior, labels[1:]), "56 labels but the data have 57 rows"),
        ((data, prior, "label"), "`groups` is 'label'. Give a column"),
        ((data, prior, np.zeros((57, 1))), r"`groups` has shape \(57, 1\)"),
        ((data, prior, [[1]] * 57), "must hold strings"),
        ((df, prior, labels), "must be an observation"),
        ((eb.Normal(df[["y"]], se=1.0), prior, labels), "one unit per row"),
        ((data, eb.NormalPrior(mean=df["x"]), labels), "one for each of the 5 sorted labels"),
        ((data, eb.GammaPrior(), labels), "for Poisson data"),
    ]:
        with pytest.raises(ValueError, match=message):
            eb.fit_groups(*arguments)
    with pytest.raises(ValueError, match="`method` is 'mle'"):
        eb.fit_groups(data, prior, labels, method="mle")
    with pytest.raises(ValueError, match="runs on the host"):
        jax.jit(lambda data: eb.fit_groups(data, prior, labels).mean)(data)


def test_a_groups_own_fit_remembers_the_covariates_names():
    frame = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [1.0, 0, 0, 1]})
    prior = eb.NormalPrior(mean=0.0, variance=1.0, coef=[1.0, 2.0])
    fit = eb.fit_groups(eb.Normal([1, 2, 3, 4], se=1), prior, list("xxyy"), covariates=frame)
    with pytest.raises(ValueError, match="column"):
        fit["x"].predict(covariates=frame[["b", "a"]])
