"""Sharded fits on two CPU devices, and how often one huge dataset makes them communicate."""

import gzip
import json
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from harness import header, measure, row
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxeb as eb

jax.config.update("jax_num_cpu_devices", 2)
SPLIT = NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec("devices"))


@partial(jax.jit, static_argnums=0)
def estimates(method, y, se):
    return eb.fit(eb.Normal(y, se=se), eb.NormalPrior(), method=method).mean


def sums_exchanged(job):
    """The all-reduces that each device runs, counted in a profile."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(job())
        events = json.loads(gzip.decompress(next(Path(folder).rglob("*.json.gz")).read_bytes()))
    names = (event.get("args", {}).get("hlo_op", "") for event in events["traceEvents"])
    return sum(name.startswith("all-reduce") for name in names) // jax.device_count()


header("Under jit, on two devices. The peer is the same call on one.")
rng = np.random.default_rng(0)
for method, shape in [("reml", (131_072, 30)), ("bayes", (4_000_000,))]:
    se = rng.uniform(0.5, 2, shape).astype("float32")
    y = rng.normal(0, np.hypot(1, se)).astype("float32")
    job = partial(estimates, method, *jax.device_put((y, se), SPLIT))
    two, one = measure(job), measure(partial(estimates, method, *jax.device_put((y, se))))
    np.testing.assert_allclose(two.result, one.result, atol=1e-3)
    row(f"{method}, shape {shape}: {sums_exchanged(job)} all-reduces", two, one.steady)
