"""One of the two processes that `test_sharding.py` starts: the example, and then further checks."""

import runpy
from functools import partial

import jax
import numpy as np
import pytest
from jax._src.lib import _jax
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

# The collectives listen wherever the host's name points, and JAX has no setting to change that.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
example = runpy.run_path("examples/many_processes.py", run_name="__main__")

import jaxeb as eb  # noqa: E402
from jaxeb.runtime.sharding import gathered  # noqa: E402

assert (jax.process_count(), jax.device_count()) == (2, 4)
print("risk", repr(float(example["result"].total_risk)))
assert_allclose(
    np.concatenate([shard.data for shard in example["estimates"].addressable_shards]),
    example["own"] * np.maximum(1 - 18 / np.sum(example["own"] ** 2, 1, keepdims=True), 0),
    atol=1e-5,
)


def split(array):
    sharding = NamedSharding(example["mesh"], PartitionSpec("devices"))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


# One dataset across both processes. With equal errors, DerSimonian and Laird's is the plain moment.
y = np.random.default_rng(0).normal(1, 2, 4000).astype("float32")
fit = eb.fit(eb.Normal(split(y), se=1.0), eb.NormalPrior(), method="dl")
assert not fit.mean.is_fully_addressable
assert_allclose(gathered(fit.mean), y - (y - y.mean()) / y.var(ddof=1), atol=1e-5)
assert_allclose(fit.table()["raw"], y)

# Only the second process holds the bad value, and both must raise.
y[-1] = np.nan
with pytest.raises(ValueError, match=r"`y\[3999\]` is nan"):
    eb.Normal(split(y), se=1.0)
print("passed")
