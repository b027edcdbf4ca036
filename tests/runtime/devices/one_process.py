"""Run by `test_sharding.py`, because the number of CPU devices is fixed when JAX starts."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.tree_util import Partial
from numpy.testing import assert_allclose

jax.config.update("jax_num_cpu_devices", 4)

import jaxeb as eb  # noqa: E402

rng = np.random.default_rng(0)
Y, SE = 2 * rng.normal(size=(8, 12)).astype("float32"), rng.uniform(0.5, 1.5, 12)
close = partial(assert_allclose, rtol=2e-5, atol=2e-6)
AUTO, EXPLICIT = (
    jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind,) * 2)
    for kind in (AxisType.Auto, AxisType.Explicit)
)
BOTH = ("a", "b")


def split(array, mesh, *axes):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def estimates(y):
    """Paule and Mandel's loop has a length that depends on the data, and compiles quickly."""
    return eb.fit(eb.Normal(y, se=SE), eb.NormalPrior(), method="pm").mean


def stein(y):
    return eb.james_stein(eb.Normal(y, se=SE), target=None)


def run_compiled(function, y):
    """The result under `jit`, and the kinds of communication that it took."""
    compiled = jax.jit(function).lower(y).compile()
    pattern = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return compiled(y), set(re.findall(pattern, compiled.as_text()))


def lies_like(result, y):
    return result.sharding.is_equivalent_to(y.sharding, y.ndim)


def datasets_need_no_communication():
    expected = estimates(Y)
    for function, mesh in [(estimates, AUTO), (jax.vmap(estimates), EXPLICIT)]:
        y = split(Y, mesh, BOTH)
        result, communication = run_compiled(function, y)
        close(result, expected)
        assert lies_like(result, y)
        assert not communication
    y = split(Y, AUTO, BOTH)
    close(result := estimates(y), expected)
    assert lies_like(result, y)
    assert lies_like(eb.Normal(y, se=1.0).se, y)


def one_dataset_exchanges_only_sums():
    y = split(Y[0], EXPLICIT, BOTH)
    result, communication = run_compiled(estimates, y)
    close(result, estimates(Y)[0])
    assert lies_like(result, y)
    assert communication == {"all-reduce"}


def a_long_dataset_gives_what_merging_gives_on_one_device():
    y = rng.normal(rng.laplace(size=80_000)).astype("float32")
    fit = lambda y: eb.fit(eb.Normal(y, se=1.0), eb.ScaleMixturePrior(mean=0.0))
    merged, sharded = fit(y), fit(split(y, AUTO, BOTH))
    assert np.max(np.abs(np.asarray(sharded.mean) - merged.mean) / merged.sd) < 0.02


def rules_take_any_split():
    for y in [split(Y, AUTO, "a", "b"), split(Y, EXPLICIT, BOTH)]:
        close(result := stein(y), stein(Y))
        assert lies_like(result, y)
    gradient = jax.grad(lambda y: (stein(y) ** 2).sum())
    result, communication = run_compiled(gradient, y)
    close(result, jax.jit(gradient)(Y))
    assert not communication
    with pytest.raises(ValueError, match=r"`y\[5, 7\]` is nan"):
        stein(split(np.where(Y[5, 7] == Y, np.nan, Y), EXPLICIT, "b"))


def a_mesh_changes_neither_a_simulation_nor_its_gradient():
    rule = lambda weight, data: weight * data.y
    design, key = eb.Normal(np.zeros(12), se=SE), jax.random.key(0)

    def risk(weight, mesh):
        rules = Partial(rule, weight)
        result = eb.evaluate(rules, design, Y[0], key=key, replicates=600_001, mesh=mesh)
        return result.total_risk, result

    expected = risk(0.5, None)[1]
    jax.tree.map(close, risk(0.5, AUTO)[1], expected)
    slope, result = jax.grad(risk, has_aux=True)(0.5, EXPLICIT)
    jax.tree.map(close, result, expected)
    close(slope, (risk(1.5, None)[0] - risk(-0.5, None)[0]) / 2, atol=1e-4)  # exact for a parabola


datasets_need_no_communication()
one_dataset_exchanges_only_sums()
a_long_dataset_gives_what_merging_gives_on_one_device()
rules_take_any_split()
a_mesh_changes_neither_a_simulation_nor_its_gradient()
print("passed")
