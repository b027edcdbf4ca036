"""The time of `discoveries`, `total` and `ranks`, with their default draws.

python benchmarks/decisions.py [k ...]
"""

import sys
import time
from functools import partial

import jax
import numpy as np

import jaxeb as eb

KEY = jax.random.key(0)
JOBS = (eb.discoveries, partial(eb.total, key=KEY), partial(eb.ranks, key=KEY))


def seconds(job, fit):
    """One run, after compiling."""
    compiled = jax.jit(job).lower(fit).compile()
    start = time.perf_counter()
    jax.block_until_ready(compiled(fit))
    return time.perf_counter() - start


if __name__ == "__main__":
    print("| Units | Prior | `discoveries` | `total` | `ranks` |")
    for k in map(int, sys.argv[1:] or (10**3, 10**6)):
        rng = np.random.default_rng(0)
        data = eb.Normal(rng.normal(rng.standard_t(3, k)), se=1.0)
        for prior in (eb.NormalPrior(), eb.ScaleMixturePrior(mean=0.0)):
            fit = jax.block_until_ready(eb.fit(data, prior))
            times = " | ".join(f"{seconds(job, fit):.2g} s" for job in JOBS)
            print(f"| {k:,} | `{type(prior).__name__}` | {times} |", flush=True)
