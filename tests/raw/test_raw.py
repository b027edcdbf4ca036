"""Effect sizes, linear models and rows with ids, against metafor, SciPy and NumPy."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxeb as eb

SIZES = json.loads((Path(__file__).parents[1] / "reference/structured.json").read_text())[
    "effect_sizes"
]
ARMS = {
    "mean": [5.0, 1.0],
    "sd": [2, 3],
    "n": [9, 1],
    "control_mean": 4,
    "control_sd": 1,
    "control_n": 20,
}


@pytest.mark.parametrize("name", SIZES)
def test_effects_match_escalc(name):
    case = dict(SIZES[name])
    y, se = case.pop("y"), case.pop("se")
    data = getattr(eb.effects, name)(**case)
    assert_allclose(data.y, y, atol=2e-6)
    assert_allclose(data.se, se, rtol=2e-6)
    if "events" in case:
        assert_array_equal(data.observed, np.add(case["events"], case["control_events"]) > 0)


def test_a_difference_is_welchs_and_a_lift_is_the_delta_methods():
    data = eb.effects.difference(**ARMS)
    right = stats.ttest_ind_from_stats(5, 2, 9, 4, 1, 20, equal_var=False)
    assert_allclose(2 * stats.t.sf(data.y[0] / data.se[0], data.df[0]), right.pvalue, rtol=1e-5)
    assert data.observed.tolist() == [True, False]
    lift = eb.effects.relative_lift(**ARMS)
    assert_allclose(
        [lift.y[0], lift.se[0]], [0.25, 1.25 * (4 / 9 / 25 + 1 / 20 / 16) ** 0.5], rtol=1e-6
    )


def table(events):
    return eb.effects.log_odds_ratio(events, 10, control_events=2, control_trials=10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: table([1, 11]), r"`events\[1\]` is 11: it is more"),
        (lambda: table([1, -1]), r"`events\[1\]` is -1"),
        (lambda: eb.effects.difference(**ARMS | {"sd": [-1, 1]}), r"`sd\[0\]` is -1"),
        (lambda: eb.effects.relative_lift(**ARMS | {"control_mean": 0}), "positive"),
        (lambda: eb.aggregate([1.0, 2.0], [0, 3], size=3), r"`ids\[1\]` is 3"),
        (lambda: eb.aggregate([1.0, 2.0], [0, 2**32], size=3), r"`ids\[1\]`"),
        (lambda: eb.aggregate([1.0, 2.0], [0, 0.5], size=3), "integer id"),
        (lambda: eb.linear_models([[1, 2, 3]], [[1, 2], [1, 2], [1, 2]]), "collinear"),
        (lambda: eb.linear_models([[1, 2, 3]], [[1], [1]]), "for each sample"),
        (lambda: eb.linear_models(1e7 + np.eye(3), np.ones((3, 1))), "float32 cannot hold"),
        (lambda: eb.linear_models(np.eye(3), np.eye(3)).test(0), "no variance to test with"),
    ],
)
def test_impossible_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_traced_bad_input_makes_a_fit_invalid():
    status = lambda data: eb.fit(data, eb.NormalPrior(mean=0.0, variance=1.0)).status
    assert jax.jit(lambda x: status(table(x)))(jnp.array([1.0, 11.0])) == eb.Status.INVALID_INPUT
    by_ids = lambda ids: status(eb.aggregate(jnp.ones(2), ids, size=2).normal())
    assert jax.jit(by_ids)(jnp.array([0, 2])) == eb.Status.INVALID_INPUT


def test_linear_models_match_least_squares_with_weights_and_gaps():
    rng = np.random.default_rng(0)
    design = pd.DataFrame({"one": 1, "treated": np.arange(8) % 2, "age": rng.uniform(40, 60, 8)})
    y, weights = rng.normal(10, 1, (40, 8)), rng.uniform(0.2, 5, (40, 8))
    y[1, :2] = y[2, 1::2] = np.nan  # row 2 has no treated sample
    weights[3, 1::2] *= 1e-3
    models = eb.linear_models(y, design, weights=weights)
    test = models.test("treated")
    for i in range(40):
        seen = ~np.isnan(y[i])
        x, root = design.to_numpy()[seen], np.sqrt(weights[i, seen])
        coef, _, rank, _ = np.linalg.lstsq(x * root[:, None], y[i, seen] * root)
        df, known = seen.sum() - rank, [True, i != 2, True]
        s2 = np.sum((root * (y[i, seen] - x @ coef)) ** 2) / df
        assert_allclose(np.asarray(models.coef)[i], np.where(known, coef, np.nan), atol=2e-4)
        assert_allclose(
            np.asarray([models.variances.s2, models.variances.df])[:, i], [s2, df], rtol=2e-4
        )
        if i != 2:
            variance = np.linalg.inv(x.T * weights[i, seen] @ x)[1, 1] * np.asarray(test.s2_post)[i]
            assert_allclose(np.asarray(test.t)[i], coef[1] / variance**0.5, rtol=1e-3, atol=1e-4)
    assert_array_equal(test.data.observed, np.arange(40) != 2)
    assert_allclose(test.data.y / test.data.se, test.t, rtol=1e-6)


def test_merged_batches_keep_their_digits_around_a_large_mean():
    rng = np.random.default_rng(1)
    ids = rng.integers(0, 6, 600)
    values = (1e6 + ids + rng.normal(size=600)).astype("float32")
    sums = eb.aggregate(values[:0], ids[:0], size=7)
    for rows in np.split(np.arange(600), 30):
        sums += eb.aggregate(values[rows], ids[rows], size=7)
    exact = pd.Series(values.astype(float)).groupby(ids)
    assert_allclose(sums.mean[:6], exact.mean(), atol=0.04)
    assert_allclose(sums.variance, np.average(exact.var(), weights=exact.size() - 1), rtol=1e-4)
    assert_array_equal(sums.poisson().observed, np.arange(7) < 6)
    faded = sums.decayed(0.25)
    assert_allclose([faded.variance, faded.count.sum()], [sums.variance, 150], rtol=1e-5)


def test_ids_that_determine_the_values_are_encoded_as_those_values():
    ids = np.arange(150) % 60
    assert_allclose(eb.encode(ids % 7, ids, size=60), ids % 7, atol=1e-4)


def test_encoding_leaves_each_row_out():
    rng = np.random.default_rng(2)
    ids = rng.integers(0, 60, 150)
    values = rng.normal(size=60)[ids] + rng.normal(size=150)
    sums = eb.aggregate(values, ids, size=60)
    prior = eb.fit(sums.normal(), eb.NormalPrior(), method="reml").prior
    ratio, others = sums.variance / prior.variance, (ids == ids[:, None]) ^ np.eye(150, dtype=bool)
    right = (ratio * prior.mean + others @ values) / (ratio + others.sum(axis=1))
    assert_allclose(eb.encode(values, ids, size=60), right, atol=1e-4)


def test_linear_models_under_transformations():
    rng = np.random.default_rng(0)
    design, y = np.c_[np.ones(6), rng.normal(size=6)], rng.normal(size=(2, 3, 6))
    y[1, 0, 0] = np.inf
    coef = lambda y: eb.linear_models(y, design).coef
    good, bad = jax.jit(jax.vmap(coef))(y)
    np.testing.assert_allclose(good, y[0] @ np.linalg.pinv(design).T, atol=1e-5)
    assert np.isnan(bad).all()
    slopes = jax.jit(jax.grad(lambda y: coef(y)[0, 1]))(y[0])
    np.testing.assert_allclose(slopes[0], np.linalg.pinv(design)[1], atol=1e-5)


def test_a_named_contrast_is_read_by_name():
    design = pd.get_dummies(pd.Categorical(["ctl", "A", "B"] * 2, ["ctl", "A", "B"]))
    models = eb.linear_models(
        np.tile([0, 1, 5], (4, 2)) + np.outer([1, 2, 3, 4], [1, 1, 1, -1, -1, -1]), design
    )
    for contrast in ({"B": 1, "A": -1}, pd.Series({"B": 1, "A": -1, "ctl": 0})):
        assert_allclose(models.test(contrast).data.y, 4, atol=1e-5)
    with pytest.raises(ValueError, match="names 'C'"):
        models.test({"C": 1})


def test_effects_take_a_mask_and_name_an_arm_with_no_conversions():
    control = {"control_mean": 0.1, "control_sd": 0.3, "control_n": 100}
    data = eb.effects.relative_lift(
        [0.2, np.nan], [0.4, np.nan], 100, **control, where=[True, False]
    )
    assert_array_equal(data.observed, [True, False])
    assert_allclose(data.y[0], 1, rtol=1e-6)
    with pytest.raises(ValueError, match=r"`sd\[1\]` is 0: so is its `mean`"):
        eb.effects.relative_lift([0.2, 0], [0.4, 0], 100, **control)


def test_a_lifts_own_standard_error_does_not_fake_a_trend():
    rng = np.random.default_rng(0)
    n = rng.integers(2000, 50_000, (60, 150))
    truth = np.where(rng.random(n.shape) < 0.7, 0, rng.normal(0.01, 0.05, n.shape))
    treated, control = (rng.normal(0.02 * x, 0.14 / n**0.5) for x in (1 + truth, 1))
    data = eb.effects.relative_lift(
        treated, 0.14, n, control_mean=control, control_sd=0.14, control_n=n
    )
    # The same numbers as plain estimates get a trend about 25 times.
    assert np.count_nonzero(eb.fit(data).prior.trend_coef) <= 9


SQUARE = np.arange(16)
DESIGNS = {
    "doses": np.c_[np.ones(16), SQUARE % 2, np.repeat([0, 0.01, 1, 1000], 4)],
    "years": np.c_[np.ones(16), SQUARE % 2, 2018 + SQUARE // 4, SQUARE < 4],
    "pairs": np.c_[np.eye(8)[SQUARE // 2], SQUARE % 2],
}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize(("missing", "decades"), [(0.5, 0), (0.3, 5)])
def test_gaps_and_uneven_weights_match_float64(name, missing, decades):
    rng, design = np.random.default_rng(0), DESIGNS[name]
    y = np.where(rng.random((200, 16)) < missing, np.nan, rng.normal(8, 1, (200, 16)))
    weights = 10 ** rng.uniform(0, decades, y.shape)
    models = jax.device_get(eb.linear_models(y, design, weights=weights))
    for i, seen in enumerate(~np.isnan(y)):
        x, root = design[seen], np.sqrt(weights[i, seen])
        rank = np.linalg.matrix_rank(x)
        known = [np.linalg.matrix_rank(np.vstack([x, e])) == rank for e in np.eye(x.shape[1])]
        inverse = np.linalg.pinv(x * root[:, None], 1e-13) * root
        assert models.variances.df[i] == seen.sum() - rank
        assert_array_equal(~np.isnan(models.coef[i]), known)
        errors = np.abs(models.coef[i] - inverse @ y[i, seen])
        assert np.all(errors[known] < 0.01 * np.linalg.norm(inverse[known], axis=1))


@pytest.mark.parametrize("faint", [0, 1])
def test_a_group_with_tiny_weights_keeps_its_mean(faint):
    group = np.arange(6) // 3
    weights = np.where(group == faint, 1e-8, 1)
    models = eb.linear_models(
        [[1, 1.2, 0.8, 3, 3.5, 2.5]], np.c_[np.ones(6), group], weights=weights
    )
    assert_allclose(models.coef, [[1, 2]], rtol=1e-5)


def test_a_row_that_cannot_be_tested_still_teaches_the_variances_prior():
    rng = np.random.default_rng(0)
    y = rng.normal(0, rng.lognormal(0, 0.5, (300, 1)), (300, 6))
    y[:100] *= 3
    y[:100, 3:] = np.nan
    models = eb.linear_models(y, np.c_[np.ones(6), np.arange(6) // 3])
    test, pooled = (
        models.test(1),
        eb.fit(models.variances, eb.InverseGammaPrior(), method="moments"),
    )
    assert_allclose(test.s2_post, pooled.mean, rtol=1e-6)
    assert_array_equal(test.data.observed, np.arange(300) >= 100)
    assert_array_equal(test.p_value[:100], 1)


def test_columns_that_are_named_by_numbers():
    design = pd.get_dummies(pd.Series([1, 1, 2, 2, 3, 3]))
    models = eb.linear_models([[1, 1, 2, 2, 5, 5.2], [1, 2, 3, 4, 5, 6]], design)
    for contrast in (pd.Series({3: 1, 1: -1, 2: 0}), {3: 1, 1: -1}, pd.Series([-1, 0, 1])):
        assert_allclose(models.test(contrast).data.y, [4.1, 4], rtol=1e-6)
    with pytest.raises(ValueError, match="one column's name and another's position"):
        models.test(1)


def test_effects_subtract_before_they_round():
    gaps, base = np.array([0.04, -0.03, 0.3]), 1234567.85
    arms = {"sd": 0.1, "n": 100, "control_mean": base, "control_sd": 0.1, "control_n": 100}
    assert_allclose(eb.effects.difference(base + gaps, **arms).y, gaps, rtol=1e-5)
    assert_allclose(eb.effects.relative_lift(base + gaps, **arms).y, gaps / base, rtol=1e-5)
    table = {"trials": 10**9, "control_events": 10**9 - 20, "control_trials": 10**9}
    assert_allclose(eb.effects.log_odds_ratio([10**9 - 10], **table).y, np.log(2), rtol=1e-5)
    assert_allclose(eb.effects.log_risk_ratio([10**9 - 10], **table).y, 1e-8, rtol=1e-5)
    with pytest.raises(ValueError, match="it is more than"):
        eb.effects.log_risk_ratio([10**9 + 1], **table)


@pytest.mark.parametrize("samples", [4, 12])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["constant", "constant beside a year", "constant in each group"])
def test_rows_that_are_fitted_exactly_teach_the_variances_prior_nothing(samples, weighted, kind):
    rng, group = np.random.default_rng(0), np.arange(samples) % 2
    other = rng.normal(size=samples)
    columns = [2015 + 3 * other, group, 1 - group] if "year" in kind else [other**0, group, other]
    design, y = np.column_stack(columns), rng.normal(25, 0.2, (2000, samples))
    y[:1700] = rng.normal(22, 1, (1700, 1)) + group * ("group" in kind)
    weights = rng.uniform(0.5, 2, y.shape) if weighted else np.ones(samples)
    contrast = [1, 0, 0] if "year" in kind else [0, 0, 1]
    models = eb.linear_models(y, design, weights=weights)
    assert not models.variances.s2[:1700].any()
    assert models.test(contrast).p_value[:1700].min() > 0.99
    alone = eb.linear_models(y[1700:], design, weights=weights[1700:] if weighted else weights)
    assert_allclose(models.test(contrast).t[1700:], alone.test(contrast).t, rtol=1e-3, atol=1e-3)


def test_a_matrix_keeps_its_rows_labels_and_refuses_ambiguous_names():
    rng = np.random.default_rng(0)
    y = pd.DataFrame(rng.normal(size=(50, 6)), index=rng.permutation(50))
    design = pd.DataFrame(rng.normal(size=(6, 3)), columns=["a", "b", "b"])
    models, level = eb.linear_models(y, design), y.mean(axis=1)
    test = models.test("a", covariates=level)
    with pytest.raises(ValueError, match="labels of `y` in another order"):
        models.test("a", covariates=level.sort_index())
    with pytest.raises(ValueError, match="labels of `y` in another order"):
        eb.fit(test.data, covariates=level.sort_index())
    with pytest.raises(ValueError, match="several columns named 'b'"):
        models.test("b")
