"""Spread a simulation and a batch of estimates over the devices of several processes.

With no arguments this is one process with two CPU devices. For two processes on one machine:

    python many_processes.py --processes 2 --rank 0 &
    python many_processes.py --processes 2 --rank 1

On several machines, start one on each, and give them all rank 0's address as `--coordinator`.
"""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxeb as eb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--coordinator", default="127.0.0.1:29500")
options = parser.parse_args()

# Both settings must come before JAX first computes anything.
jax.config.update("jax_num_cpu_devices", 2)
if options.processes > 1:
    jax.distributed.initialize(
        coordinator_address=options.coordinator,
        coordinator_bind_address=options.coordinator,  # by default it listens on every interface
        num_processes=options.processes,
        process_id=options.rank,
        cluster_detection_method="deactivate",
    )
mesh = Mesh(jax.devices(), "devices")

# Every process makes the same call, and every process gets the whole result.
design, truth = eb.Normal(np.zeros(20), se=1.0), eb.NormalPrior(mean=0.0, variance=1.0)
result = eb.evaluate(
    eb.james_stein, design, truth, key=jax.random.key(0), replicates=200_000, mesh=mesh
)
print(f"rank {options.rank} of {options.processes}, {mesh.size} devices: {result}")

# Each process loads only its own datasets, and keeps only their estimates.
own = np.random.default_rng(options.rank).normal(0, 2, (1000, 20)).astype("float32")
y = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("devices")), own)
estimates = eb.james_stein(eb.Normal(y, se=1.0))
held = sum(len(shard.data) for shard in estimates.addressable_shards)
print(f"rank {options.rank} holds {held:,} of {len(estimates):,} datasets")
