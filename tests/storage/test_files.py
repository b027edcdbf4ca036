"""Saved files: what each release wrote must give the same answers, and bad files clear errors.

`version_0` holds pickles that jaxeb 0.1.0 wrote, with its answers. `version_1` holds files that
`save` wrote, with theirs. Neither may ever be regenerated.
"""

import datetime
import decimal
import io
import json
import os
import pickle
import uuid
import zipfile
import zoneinfo
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from features.custom import Logistic
from numpy.testing import assert_allclose, assert_array_equal

import jaxeb as eb
from jaxeb.storage.labels import describe_label, rebuild_label
from jaxeb.storage.pickles import read_pickle

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "version_0/answers.json").read_text())
LATER = json.loads((HERE / "version_1/answers.json").read_text())


def released(name):
    return eb.load(HERE / f"version_0/{name}.pickle", classes=[Logistic])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.jaxeb"


def vectors_whole(fit):
    """The fit's table, with a vector's coordinates side by side as the stored answers have them."""
    table = fit.table()
    if not fit.data.event_ndim:
        return table
    names = ("raw", "estimate", "sd", "lower", "upper")
    return {x: np.stack([v for k, v in table.items() if k.startswith(x)], -1) for x in names}


def assert_answers(fit, answers):
    table, sd = vectors_whole(fit), np.array(answers["sd"])
    for column, values in answers.items():
        assert np.max(np.abs(table[column] - np.array(values)) / sd) < 0.002, column


@pytest.mark.parametrize("name", sorted(set(ANSWERS) - {"prior"}))
def test_a_released_pickle_keeps_its_answers_and_can_be_saved(name, path):
    fit = released(name)
    assert_answers(fit, ANSWERS[name])
    eb.save(path, fit)
    for again in eb.load(path, classes=[Logistic]), pickle.loads(pickle.dumps(fit)):
        assert_array_equal(again.interval(), fit.interval())


@pytest.mark.parametrize("name", LATER)
def test_a_version_1_file_keeps_its_answers(name):
    assert_answers(eb.load(HERE / f"version_1/{name}.jaxeb"), LATER[name])


def test_a_released_prior_keeps_its_fields():
    prior = released("prior")
    for name, values in ANSWERS["prior"].items():
        assert_allclose(getattr(prior, name), values)


def test_released_labels_and_column_names_survive(path):
    eb.save(path, released("dated_groups"))
    day, moment = np.datetime64("2020-01-02"), pd.Timestamp("2020-01-01", tz="Europe/Paris")
    assert eb.load(path)[day, moment, pd.Interval(0, 2)].mean.shape == (4,)
    eb.save(path, released("regression"), data=False)
    with pytest.raises(ValueError, match=r"the fit had \['a', 'b'\]"):
        eb.load(path).predict(covariates=pd.DataFrame({"b": [1.0], "a": [2.0]}))


def test_labels_of_every_kind_are_kept(path):
    labels = [1, "1", 1.5, (2, "a"), b"a", decimal.Decimal("0.1"), datetime.date(2020, 1, 1)]
    known = eb.NormalPrior(mean=0.0, variance=1.0)
    fit = eb.fit_groups(eb.Normal(np.arange(7.0), se=1.0), known, labels)
    eb.save(path, fit)
    assert [(x, type(x)) for x in eb.load(path)] == [(x, type(x)) for x in fit]


@pytest.mark.parametrize("name", ["binomial", "scale_mixture", "vectors", "groups"])
def test_a_file_without_data_holds_none_and_still_predicts(name, path):
    fit = released(name)
    eb.save(path, fit, data=False)
    with np.load(path) as arrays:
        held = np.concatenate(
            [
                arrays[key].ravel()
                for key in arrays
                if key.startswith("x.") and arrays[key].dtype.kind == "f"
            ]
        )
    assert not np.isin(np.concatenate([fit.mean, fit.data.raw]), held).any()

    bare = eb.load(path)
    groups = [np.resize(fit.labels, len(fit.mean))] if name == "groups" else []
    assert_allclose(
        bare.predict(fit.data, *groups).mean, fit.predict(fit.data, *groups).mean, atol=1e-5
    )
    for member in bare.table, bare.hyperparameters:
        with pytest.raises(ValueError, match="saved with `data=False`"):
            member()


def test_a_file_names_no_module_or_private_class(path):
    eb.save(path, released("poisson"))
    text = zipfile.ZipFile(path).read("jaxeb.json").decode()
    assert not any(word in text for word in ("jaxeb", "Fitted", "Model", '"_'))


def test_a_users_class_must_be_passed(path):
    eb.save(path, Logistic(scale=2.0))
    assert eb.load(path, classes=[Logistic]).scale == 2
    for file in path, HERE / "version_0/own_prior.pickle":
        with pytest.raises(ValueError, match=r"pass `classes=\[Logistic\]`"):
            eb.load(file)


def test_a_pickle_runs_no_code(path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path.write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ValueError, match="holds a mkdir"):
        eb.load(path)
    assert not (tmp_path / "made").exists()


def test_cut_foreign_and_newer_files_are_refused(path):
    eb.save(path, released("normal"))
    whole, old = path.read_bytes(), (HERE / "version_0/normal.pickle").read_bytes()
    flipped = whole.replace(np.asarray(released("normal").mean).tobytes()[:8], bytes(8))
    for contents in b"", whole[:-30], flipped, old[:900], b"y,se\n1,2", pickle.dumps([1]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="cut short, damaged, or not"):
            eb.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("jaxeb.json", '{"version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        eb.load(path)


def test_a_float64_fit_is_not_rounded_silently(path):
    with jax.enable_x64(True):
        eb.save(
            path,
            jax.tree.map(lambda x: x.astype(float) if x.dtype == "f" else x, released("normal")),
        )
    with pytest.raises(ValueError, match="holds a float64 fit"):
        eb.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    eb.save(path, eb.NormalPrior(mean=1.0))

    def full_disk(*arguments, **options):
        raise OSError("no space left")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        eb.save(path, eb.NormalPrior(mean=2.0))
    assert eb.load(path).mean == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("kind", "prior"),
    [
        (
            lambda y: eb.Normal(y, se=1.0),
            eb.ScaleMixturePrior(mean=0.0, scales=[1.0], weights=[1.0]),
        ),
        (eb.Poisson, eb.GammaPrior(mean=1.0, dispersion=1.0)),
    ],
)
def test_a_function_that_returns_a_fit_can_be_exported(kind, prior):
    y = np.float32([1, 3])
    exported = jax.export.export(jax.jit(lambda y: eb.fit(kind(y), prior)))(y)
    fit = jax.export.deserialize(exported.serialize()).call(y)
    assert isinstance(fit, eb.Fit)
    assert_allclose(fit.mean, [0.5, 1.5] if kind is not eb.Poisson else [1, 2], rtol=1e-6)


def test_a_lone_row_does_not_show_through_its_groups_prior(path):
    data = eb.Normal([1, 9.125, 2, 3, 6], se=1.0)
    eb.save(path, eb.fit_groups(data, eb.NormalPrior(), [*"abaaa"], method="reml"), data=False)
    assert np.float32(9.125).tobytes() not in path.read_bytes()
    new = eb.load(path).predict(eb.Normal([4.0, 4.0], se=1.0), ["a", "b"])
    assert_allclose(new.mean, [4 - 1 / np.var([1, 2, 3, 6], ddof=1), 4], rtol=1e-5)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_labels_are_read_from_pickles_and_saved(protocol):
    labels = [
        *(pd.Period("2020-02-03", code) for code in ("M", "Q", "W", "Y", "D", "h")),
        pd.Timestamp("2020-01-01", tz="Europe/Paris"),
        datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")),
        uuid.UUID(int=7),
        np.datetime64("2020-01-01"),
        datetime.timedelta(3),
    ]
    read = read_pickle(io.BytesIO(pickle.dumps(labels, protocol)), {})
    assert list(map(str, read)) == list(map(str, labels))
    assert [rebuild_label(json.loads(json.dumps(describe_label(x)))) for x in labels] == labels
