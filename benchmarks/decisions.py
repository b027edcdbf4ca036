"""The time of `discoveries`, `total` and `ranks`, with their default draws, beside plain NumPy.

python benchmarks/decisions.py [k ...]
"""

import sys
import time
from functools import partial

import jax
import numpy as np

import jaxeb as eb
from jaxeb.decisions.deciding import Plan

KEY = jax.random.key(0)
JOBS = (eb.discoveries, partial(eb.total, key=KEY), partial(eb.ranks, key=KEY))


def seconds(job, fit):
    """One run, after compiling, and its result."""
    compiled = jax.jit(job).lower(fit).compile()
    return timed(lambda: jax.block_until_ready(compiled(fit)))


def timed(job):
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def numpy_draws(mean, sd, draws):
    """Independent normal draws in float32. They leave out the error in the prior."""
    rng = np.random.default_rng(1)
    return (mean + sd * rng.standard_normal(len(mean), np.float32) for _ in range(draws))


def numpy_total(*posterior):
    sums = [theta.sum() for theta in numpy_draws(*posterior)]
    return np.mean(sums), np.std(sums), *np.quantile(sums, [0.025, 0.975])


def numpy_ranks(mean, sd, draws):
    """Unlike `eb.ranks`, this holds every draw's ranks at once."""
    ranks, places = np.empty((draws, len(mean)), np.float32), np.arange(1.0, len(mean) + 1)
    for row, theta in zip(ranks, numpy_draws(mean, sd, draws), strict=True):
        row[np.argsort(theta)] = places
    moments, beyond = (ranks.mean(axis=0), ranks.std(axis=0)), draws // 40
    ranks.sort(axis=0)
    return *moments, ranks[beyond - 1], ranks[-beyond]


if __name__ == "__main__":
    print("| Units | Prior | `discoveries` | `total` | `ranks` |")
    for k in map(int, sys.argv[1:] or (10**3, 10**6)):
        rng = np.random.default_rng(0)
        data = eb.Normal(rng.normal(rng.standard_t(3, k)), se=1.0)
        for prior in (eb.ScaleMixturePrior(mean=0.0), eb.NormalPrior()):
            fit = jax.block_until_ready(eb.fit(data, prior))
            times, results = zip(*(seconds(job, fit) for job in JOBS), strict=True)
            cells = " | ".join(f"{x:.2g} s" for x in times)
            print(f"| {k:,} | `{type(prior).__name__}` | {cells} |", flush=True)

        posterior = np.asarray(fit.mean), np.asarray(fit.sd), Plan.of(fit, KEY, 0.95, None).draws
        for_total, _ = timed(partial(numpy_total, *posterior))
        for_ranks, expected = timed(partial(numpy_ranks, *posterior))
        for found, wanted in zip(results[2], expected, strict=True):
            assert np.median(np.abs(found - wanted) / (expected[1] + 1)) < 0.2
        print(f"| {k:,} | Normal draws in NumPy | | {for_total:.2g} s | {for_ranks:.2g} s |")
