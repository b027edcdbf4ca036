"""Data frames as they come: missing values, factors, dates, and columns that must match."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxeb as eb
from jaxeb.model.units import Units

TRIALS = eb.datasets.bcg()
DATA = eb.Normal(TRIALS["y"], se=TRIALS["se"])
COLUMNS = {name: TRIALS[name] for name in ("latitude", "year")}
THREE = eb.Normal([1, 2, 3], se=1)
DAYS = np.array(["2020-01-01", "NaT", "2020-03-01"], "datetime64[D]")


def read(covariates):
    return Units.of(THREE, covariates=covariates).covariates


@pytest.mark.parametrize(
    "frame",
    [pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).convert_dtypes()],
)
def test_mixed_columns_with_missing_values(frame):
    table = frame({"n": [1, None, 3], "x": [0.5, 1.5, None], "flag": [None, True, False]})
    assert_array_equal(read(table), [[1, 0.5, np.nan], [np.nan, 1.5, 1], [3, np.nan, 0]])


def test_dummies_are_read_as_numbers():
    columns = {"x": [0.5, 1.5, 2.5], "kind": ["a", "b", "c"]}
    expected = [[0.5, 0, 0], [1.5, 1, 0], [2.5, 0, 1]]
    assert_array_equal(read(pd.get_dummies(pd.DataFrame(columns), drop_first=True)), expected)
    assert_array_equal(read(pl.DataFrame(columns).to_dummies("kind", drop_first=True)), expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.Series(["a", "b", None]), "labels.*get_dummies"),
        (pd.Series(["10001", "94110", "60601"]), "labels"),
        (pd.Series([3, 1, 2], dtype="category"), "labels"),
        (pl.Series(["3", "1", "2"]), "labels"),
        (pl.Series(["3", "1", "2"], dtype=pl.Categorical), "labels"),
        (pl.Series(["3", "1", "2"], dtype=pl.Enum(["1", "2", "3"])), "labels"),
        (pd.Series(DAYS), "dates"),
        (pd.Series(DAYS - DAYS[0]), "dates or durations"),
        (pl.Series(DAYS), "dates"),
    ],
)
def test_what_only_looks_like_numbers_is_refused(column, message):
    with pytest.raises(ValueError, match=f"`exposure` holds {message}"):
        eb.Poisson([1, 2, 3], exposure=column)
    frame = pd.DataFrame if isinstance(column, pd.Series) else pl.DataFrame
    with pytest.raises(ValueError, match=rf"`covariates\['z'\]` holds {message}"):
        read(frame({"x": [1.0, 2.0, 3.0], "z": column}))


def test_a_frame_of_one_column_is_blamed_for_its_shape():
    table = pd.DataFrame(TRIALS)
    with pytest.raises(ValueError, match="The data are a column"):
        eb.Normal(table[["y"]], se=table["se"])


@pytest.fixture(scope="module")
def fit():
    return eb.fit(DATA, eb.NormalPrior(), covariates=pd.DataFrame(COLUMNS), method="dl")


def test_predict_takes_one_row_as_a_vector(fit):
    table = pd.DataFrame(COLUMNS)
    expected = fit.prior.mean + np.dot(fit.prior.coef, [55, 1949])
    for row in [table.iloc[1], table.iloc[1:2], [55, 1949], np.array([55, 1949])]:
        assert_allclose(fit.predict(covariates=row).mean, [expected], atol=1e-4)
    serve = jax.jit(lambda y, se, x: fit.predict(eb.Normal([y], se=se), covariates=x).mean[0])
    assert_allclose(serve(DATA.y[1], DATA.se[1], np.array([55, 1949])), fit.mean[1], rtol=1e-4)


def test_predict_refuses_other_columns(fit):
    table, names = pd.DataFrame(COLUMNS), r"but the fit had \['latitude', 'year'\]"
    swapped, renamed = table[["year", "latitude"]], pl.DataFrame(COLUMNS).rename({"year": "age"})
    again = pickle.loads(pickle.dumps(fit)).predict(covariates=[55, 1949])
    for fitted in (fit, again):
        for covariates in (swapped, swapped.iloc[0], renamed):
            with pytest.raises(ValueError, match=names):
                fitted.predict(covariates=covariates)
    with pytest.raises(ValueError, match="has 3 columns but the fit had 2"):
        fit.predict(covariates=np.ones((1, 3)))


def test_names_do_not_cause_a_compilation():
    named, plain = (
        Units.of(THREE, covariates=x) for x in (pd.DataFrame({"x": [1, 2, 3]}), [1, 2, 3])
    )
    assert jax.tree.structure(named) == jax.tree.structure(plain)


SERIES = pd.Series([1.0, 2, 3], [*"abc"])
LABELLED = eb.Normal(SERIES, se=1.0)
KNOWN = eb.NormalPrior(mean=0.0, variance=1.0)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("se", lambda x: eb.Normal(SERIES, se=x)),
        ("se", lambda x: eb.Normal(SERIES.to_frame().T, se=x)),
        ("where", lambda x: eb.Normal(SERIES, se=1, where=x > 0)),
        ("offset", lambda x: eb.fit(LABELLED, KNOWN, offset=x)),
        ("covariates", lambda x: Units.of(LABELLED, covariates=x.to_frame())),
        ("groups", lambda x: eb.fit_groups(LABELLED, KNOWN, x)),
        ("threshold", lambda x: eb.discoveries(eb.fit(LABELLED, KNOWN), threshold=x)),
        ("target", lambda x: eb.james_stein(LABELLED, target=x)),
    ],
)
def test_one_index_in_two_orders_is_refused(name, call):
    with pytest.raises(ValueError, match=f"`{name}` has the labels of `y` in another order"):
        call(SERIES[::-1])


def test_arguments_must_agree_with_each_other_too():
    with pytest.raises(ValueError, match="`offset` has the labels of `covariates`"):
        Units.of(THREE, covariates=SERIES.to_frame(), offset=SERIES[::-1])


def test_an_unrelated_index_is_matched_by_position():
    assert_array_equal(eb.Normal(SERIES, se=SERIES[::-1].reset_index(drop=True)).se, [3, 2, 1])


def test_a_learned_prior_refuses_its_columns_swapped(fit):
    with pytest.raises(ValueError, match=r"columns \['year', 'latitude'\], but the fit had"):
        eb.fit(DATA, fit.prior, covariates=pd.DataFrame(COLUMNS).iloc[:, ::-1])
    y = pd.DataFrame(COLUMNS) / 100
    prior = eb.MultivariateNormalPrior(cov=np.eye(2))
    learned = eb.fit(eb.MultivariateNormal(y, cov=np.eye(2)), prior)
    swapped = eb.MultivariateNormal(y.iloc[:, ::-1], cov=np.eye(2))
    for call in learned.predict, lambda data: eb.fit(data, learned.prior):
        with pytest.raises(ValueError, match="`y` has the columns"):
            call(swapped)
