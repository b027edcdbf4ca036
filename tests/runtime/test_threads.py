"""What the worker threads must take over from their caller, and how many there are."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxeb as eb
from jaxeb.runtime import threads


def test_local_settings_reach_a_rule():
    seen = []
    settings = jax.default_matmul_precision, jax.threefry_partitionable
    rule = lambda data: seen.append(tuple(setting.value for setting in settings)) or data.y
    with jax.default_matmul_precision("highest"), jax.threefry_partitionable(False):
        eb.evaluate(
            rule, eb.Normal(np.zeros(10), se=1), 1.0, key=jax.random.key(0), replicates=4096
        )
    assert set(seen) == {("highest", False)}


def test_unsharded_data_run_inside_a_mesh():
    y = np.random.default_rng(0).normal(0, 2, (8192, 20))
    calls = (
        lambda: eb.james_stein(eb.Normal(y, se=1.0)),
        lambda: eb.fit(eb.Normal(y, se=1.0), eb.NormalPrior(), method="dl").mean,
    )
    for call in calls:
        with jax.set_mesh(jax.make_mesh((1,), ("x",))):
            inside = np.asarray(call())
        assert_allclose(inside, call(), atol=1e-5)


def test_threads_stay_within_the_cpu_quota(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib reads it beside the container's quota
    assert threads.cores.__wrapped__() == 1


def test_the_installed_compiler_adds_correctly():
    rng = np.random.default_rng(0)
    x, m = rng.normal(size=(40_000, 3)).astype("f"), rng.normal(size=(3, 3)).astype("f")
    squares = jax.jit(lambda m, x: jax.vmap(lambda row: ((m @ row) ** 2).sum())(x))
    with jax.default_matmul_precision("highest"):
        assert_allclose(squares(m, x), ((x @ m.T) ** 2).sum(axis=1), rtol=1e-3, atol=1e-3)
