"""Data as users hold it, in any units, and what is said of bad input."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxeb as eb
from jaxeb.model.units import Units
from jaxeb.runtime import batching, threads
from jaxeb.runtime.arrays import aligned_empty
from jaxeb.runtime.batching import over_datasets

SCHOOLS = eb.datasets.eight_schools()
Y, SE, X = SCHOOLS["y"], SCHOOLS["se"], np.array([3.0, 1, 4, 1, 5, 9, 2, 6])
DATA, PRIOR = eb.Normal(Y, se=SE), eb.NormalPrior()


def changed(values, index, value):
    values = np.array(values, float)
    values[index] = value
    return values


@pytest.mark.parametrize(
    "hold",
    [
        list,
        tuple,
        np.int64,
        jnp.int16,
        np.float16,
        pd.Series,
        pl.Series,
        lambda x: pd.Series(x, dtype="Int64"),
    ],
)
def test_any_container_gives_the_same_fit(hold):
    result = eb.fit(eb.Normal(hold(Y), se=hold(SE)), PRIOR, covariates=hold(X))
    assert_array_equal(result.mean, eb.fit(DATA, PRIOR, covariates=X).mean)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_with_missing_values(frame):
    table = frame({"y": [None, *Y[1:]], "x": X})
    data = eb.Normal(table["y"], se=SE, where=np.arange(8) > 0)
    result = eb.fit(data, PRIOR, covariates=table[["x"]])
    columns = pd.DataFrame(index=range(8)).assign(**result.table())
    assert list(columns) == ["raw", "estimate", "sd", "lower", "upper"]
    assert columns.isna().sum().tolist() == [1, 0, 0, 0, 0]


def test_large_integers_round_and_do_not_wrap():
    assert_allclose(eb.Normal(np.array([2**40, 1]), se=2**33).y, [2.0**40, 1])


def test_row_order_does_not_matter():
    order = np.random.default_rng(0).permutation(8)
    shuffled = eb.fit(eb.Normal(Y[order], se=SE[order]), PRIOR, covariates=X[order])
    assert_allclose(shuffled.mean, eb.fit(DATA, PRIOR, covariates=X).mean[order], rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-25, 1e-8, 1e12, 1e25])
def test_units_of_measurement_do_not_matter(unit):
    base = eb.fit(DATA, PRIOR, covariates=X)
    result = eb.fit(eb.Normal((Y + 1000) * unit, se=SE * unit), PRIOR, covariates=(X + 2000) * unit)
    assert_allclose(np.float64(result.sd) / unit, base.sd, rtol=1e-4)
    assert_allclose(np.float64(result.interval()) / unit - 1000, base.interval(), atol=5e-3)
    assert_allclose(result.prior.coef, base.prior.coef, rtol=1e-3)


def test_an_unobserved_unit_changes_nothing():
    base = eb.fit(eb.Normal(Y[:7], se=SE[:7]), PRIOR, covariates=X[:7])
    new = base.predict(covariates=X[7:])
    for data in [
        eb.Normal(changed(Y, 7, np.nan), se=changed(SE, 7, -1), where=np.arange(8) < 7),
        eb.Normal(changed(Y, 7, 1e30), se=changed(SE, 7, np.inf)),
    ]:
        result = eb.fit(data, PRIOR, covariates=X)
        assert_allclose(result.mean, np.append(base.mean, new.mean), rtol=1e-5)
        assert_allclose(result.sd, np.append(base.sd, new.sd), rtol=1e-4)
        assert_allclose(result.log_marginal, base.log_marginal, rtol=1e-6)
    lost = eb.fit(data, PRIOR, covariates=changed(X, 7, np.nan))
    assert_allclose(lost.sd, [*base.sd, np.inf], rtol=1e-4)


def test_an_offset_shifts_the_centres():
    result = eb.fit(DATA, eb.NormalPrior(coef=2.0), covariates=X, offset=X)
    assert_allclose(result.mean, eb.fit(eb.Normal(Y - 3 * X, se=SE), PRIOR).mean + 3 * X, rtol=1e-5)


def test_predicting_the_same_units_repeats_the_fit():
    result = eb.fit(DATA, PRIOR, covariates=X)
    again = result.predict(DATA, covariates=X)
    assert_allclose([again.mean, again.sd], [result.mean, result.sd], rtol=1e-6)


def test_a_known_prior_works_on_one_unit_each():
    variance = np.array([0, 1, 10, 100, 1e3, 1e4, 1e30, np.inf])
    result = eb.fit(
        eb.Normal(Y[:, None], se=SE[:, None]), eb.NormalPrior(mean=X, variance=variance)
    )
    shrinkage = SE**2 / (SE**2 + variance)
    assert_allclose(result.mean[:, 0], Y - shrinkage * (Y - X), rtol=1e-6)
    assert_allclose(result.sd[:, 0], SE * np.sqrt(1 - shrinkage), rtol=1e-6)
    assert [result.quantile(0.01)[0], result.cdf(X[0])[0], result.sf(X[0])[0]] == [X[0], 1, 0]


def test_gradients_in_a_whole_observation_and_prior():
    def loss(data, prior):
        result = eb.fit(data, prior)
        return result.mean.sum() + result.sd.sum()

    data = eb.Normal(Y, se=SE, where=np.arange(8) > 0)
    by_data, by_prior = jax.jit(jax.grad(loss, (0, 1)))(
        data, eb.NormalPrior(mean=1.0, variance=0.0)
    )
    assert_array_equal([by_data.y, by_data.se], 0)
    assert_allclose(
        [by_prior.mean, by_prior.variance], [8, np.sum((Y - 1)[1:] / SE[1:] ** 2)], rtol=1e-5
    )


def test_a_fit_is_a_pytree_that_pickles_and_prints():
    result = eb.fit(DATA, PRIOR)
    assert_array_equal(pickle.loads(pickle.dumps(result)).interval(), result.interval())
    mapped = jax.vmap(lambda y: eb.fit(eb.Normal(y, se=SE), PRIOR))(np.stack([Y, -Y]))
    assert_allclose(mapped.interval()[1][1], -result.interval()[0], rtol=1e-4)
    assert "status: OK" in str(result)
    assert "14.64" in str(mapped)
    assert "Fit(" in repr(jax.eval_shape(lambda: result))


def test_blocks_threads_and_layouts_agree_with_single_calls():
    y = np.random.default_rng(0).normal(size=(3, 3331, 8)) * 2 * SE  # no block size divides this
    fit = lambda y: eb.fit(eb.Normal(y, se=SE), PRIOR, covariates=X, method="reml").mean
    direct = fit(y)
    assert_allclose(jax.jit(jax.vmap(fit))(y), direct, atol=1e-3)
    for index in [(0, 0), (1, 1664), (1, 1665), (2, 3330)]:
        assert_allclose(direct[index], fit(y[index]), atol=1e-3)


def fit_with(prior=PRIOR, **options):
    return lambda: eb.fit(DATA, prior, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eb.Normal(changed(Y, 1, np.nan), se=SE), r"`y\[1\]` is nan.*where="),
        (lambda: eb.Normal(np.ma.masked_equal(Y, 7), se=SE), r"`y\[3\]` is nan"),
        (lambda: eb.Normal(Y, se=changed(SE, 2, 0)), r"`se\[2\]` is 0.*positive"),
        (lambda: eb.Normal(Y, se=SE[:3]), r"`se` has shape \(3,\)"),
        (lambda: eb.Normal(Y, se=SE, where=np.arange(8)), r"`where\[2\]` is 2.*boolean"),
        (lambda: eb.Normal(["a", "b"], se=1), "real numbers"),
        (lambda: eb.Normal([[1, 2], [3]], se=1), "rectangular"),
        (lambda: eb.Normal(1.0, se=1), "no axis of units"),
        (lambda: eb.Normal([], se=1), "no axis of units"),
        (lambda: eb.Normal(Y + 1e7, se=SE), "jax_enable_x64"),
        (lambda: eb.NormalPrior(variance=-1.0), "`variance` is -1"),
        (lambda: eb.half_normal(0), "`scale` is 0"),
        (lambda: eb.fit(eb.Normal(Y[:, None], se=1), PRIOR), "flatten a column"),
        (lambda: eb.fit(Y, PRIOR), "must be an observation"),
        (lambda: eb.fit(eb.SampleVariance(SE, df=3), PRIOR), "for Normal data"),
        (fit_with(eb.NormalPrior), "instance of a prior"),
        (fit_with(eb.NormalPrior(mean=Y)), "use `offset=`"),
        (fit_with(eb.NormalPrior(coef=[1.0])), "no `covariates`"),
        (fit_with(eb.NormalPrior(coef=[1.0, 2.0]), covariates=X), "one for each"),
        (fit_with(offset=X[:, None]), r"offset\[..., 0\]"),
        (fit_with(covariates=X[None]), "a row per unit"),
        (fit_with(covariates=np.zeros((8, 501))), "limit is 500"),
        (fit_with(covariates=changed(X, 4, np.inf)), r"`covariates\[4, 0\]` is inf"),
        (fit_with(covariates=np.full(8, 0.1)), "collinear"),
        (fit_with(covariates=np.c_[X, X / 7 + 2000], method="dl"), "collinear"),
        (fit_with(method="REML"), "offers"),
        (fit_with(method="reml", hyperprior=eb.half_normal(1)), "no effect"),
        (fit_with(optimizer=optax.adam), "optax optimizer"),
        (lambda: eb.fit(DATA, PRIOR).interval(95), "between 0 and 1"),
        (lambda: eb.fit(DATA, PRIOR).quantile([0.1, 0.9]), "scalar"),
        (lambda: eb.fit(DATA, PRIOR).predict(covariates=X), "had no `covariates`"),
        (lambda: eb.fit(DATA, PRIOR, covariates=X).predict(DATA), "needs the new units'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def _triangular_factor(matrix):
    return jnp.linalg.qr(matrix)[1]


def test_programs_that_call_lapack_are_not_run_side_by_side():
    matrices = np.random.default_rng(0).normal(size=(8000, 5, 5)).astype("float32")
    r = over_datasets(_triangular_factor, (8000,), matrices)  # two at once would never return
    assert_allclose(np.abs(r), np.abs(np.linalg.qr(matrices, "r")), atol=1e-3)
    assert threads._factorises(jax.make_jaxpr(jax.jit(_triangular_factor))(matrices).jaxpr)
    assert not threads._factorises(jax.make_jaxpr(jax.jit(jnp.sin))(matrices).jaxpr)
    assert not threads._factorises(jax.make_jaxpr(_triangular_factor)(matrices[0]).jaxpr)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("method", "order"), [("bayes", 1), ("ml", 2)])
def test_derivatives_hold_in_blocks_with_datasets_innermost(method, order, monkeypatch):
    monkeypatch.setattr(batching, "block_elements", lambda: 2 * 8 * 40)
    rng = np.random.default_rng(0)
    y, direction, weights = rng.normal(0, 3, (3, 71, 8))

    def lower_order(y):
        loss = lambda y: jnp.sum(weights * eb.fit(eb.Normal(y, se=1.0), prior, method=method).sd)
        return loss(y) if order == 1 else jnp.sum(jax.grad(loss)(y) * weights)

    prior, step = eb.NormalPrior(), 1e-5
    both = jax.jit(jax.value_and_grad(lower_order))
    change = (both(y + step * direction)[0] - both(y - step * direction)[0]) / (2 * step)
    assert_allclose(np.sum(both(y)[1] * direction), change, rtol=1e-5)


def test_one_bad_value_in_a_huge_batch_is_named():
    y = np.zeros((70_001, 30), "float32")
    assert eb.Normal(y, se=1.0).shape == y.shape
    y[70_000, 29] = np.nan
    with pytest.raises(ValueError, match=r"`y\[70000, 29\]` is nan"):
        eb.Normal(y, se=1.0)


def test_a_hyperprior_with_a_nan_parameter_is_an_error():
    with pytest.raises(ValueError, match="`hyperprior` has a parameter that is NaN"):
        eb.fit(DATA, PRIOR, hyperprior=jax.tree.map(lambda x: x * np.nan, eb.half_normal(1.0)))


def test_an_offset_in_one_prediction_is_not_required_of_the_next():
    fit = eb.fit(DATA, PRIOR)
    assert_array_equal(fit.predict(DATA, offset=X).predict(DATA).mean, fit.predict(DATA).mean)


def test_a_seed_is_not_a_key():
    with pytest.raises(ValueError, match="one JAX random key"):
        eb.fit(DATA, PRIOR).sample(0, 10)


@pytest.mark.parametrize("size", [16, 100_000])
def test_what_is_stored_does_not_share_the_callers_memory(size):
    buffer = aligned_empty((size,), np.dtype("float32"))
    buffer[:] = 1
    data = eb.Normal(buffer, se=buffer, where=buffer)
    stored = Units.of(data, covariates=buffer[:, None], offset=buffer), eb.NormalPrior(mean=buffer)
    buffer[:] = 0
    assert all(np.all(x == 1) for x in jax.tree.leaves(stored))


def test_masked_arrays_keep_their_masks_inside_a_list():
    row = np.ma.masked_equal([1, -999, 3], -999)
    with pytest.raises(ValueError, match=r"`y\[0, 1, 1\]` is nan"):
        eb.Normal([[[1, 2, 3], row]], se=1.0)


@pytest.mark.parametrize(
    ("successes", "trials", "message"),
    [([0, 0.3, 1], 50, "look like proportions"), ([999_999_990], 10**9, "loses the failures")],
)
def test_mistaken_successes_are_refused(successes, trials, message):
    with pytest.raises(ValueError, match=message):
        eb.Binomial(successes, trials=trials)
    assert eb.Binomial([0.5, 2.5, 10, 5e8], trials=[1, 9, 1e9, 1e9]).shape == (4,)


@pytest.mark.parametrize(
    ("prior", "method"),
    [
        (PRIOR, "dl"),
        (PRIOR, "pm"),
        (eb.NormalPrior(variance=1.0), "bayes"),
        (eb.ScaleMixturePrior(), "map"),
        (eb.PointNormalPrior(null_weight=0.5, mean=0.0, variance=1.0), "map"),
    ],
)
def test_an_optimizer_that_would_be_ignored_is_refused(prior, method):
    with pytest.raises(ValueError, match="`optimizer` would have no effect"):
        eb.fit(DATA, prior, method=method, optimizer=optax.adam(0.1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class HalfNormalModule:
    """Mutable and hashed by identity, as a neural network's module is."""

    scale: float
    key: jax.Array

    def __call__(self, variance):
        return -variance / self.scale**2 / 2 - jnp.log(variance) / 2


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.__call__, jax.tree_util.Partial])
def test_a_module_as_hyperprior_is_not_frozen(wrap):
    module = HalfNormalModule(0.1, jax.random.key(0))
    variance = lambda h: eb.fit(DATA, PRIOR, method="adm", hyperprior=h).prior.variance
    variance(hyperprior := wrap(module))
    module.scale = 10.0
    assert_allclose(variance(hyperprior), variance(eb.half_normal(10.0)), rtol=1e-4)
