"""Every feature, through every way of calling it, in both precisions and at four sizes.

Each cell runs in a fresh process, so its first call and its memory are its own. The whole sweep
has about a thousand cells; the options choose some. It runs on JAX's default device.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

# Datasets, units and covariates. Features that take no covariates go without.
SIZES = {
    "tiny": (1, 8, 0),
    "batch": (3000, 50, 2),
    "few": (4, 5000, 0),
    "long": (1, 10**6, 0),
}
CALLS = ("plain", "jit", "vmap", "grad", "table")
PEER_DATASETS = 20  # a baseline that loops is timed on this many, and scaled


def job_for(feature, call, inputs):
    """A function of no arguments, or None if the feature has no such form."""
    import jax

    import jaxeb as eb

    shape, rng = inputs[0].shape[:2], np.random.default_rng(1)
    if call == "table":
        if not feature.table:
            return None
        order = rng.permutation(np.prod(shape))
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], inputs)
        return partial(feature.call, *rows, fit=partial(eb.fit_groups, groups=order // shape[1]))
    if shape[0] == 1 and call != "vmap":
        inputs = jax.tree.map(lambda x: x[0], inputs)
    inputs = jax.device_put(inputs)
    if call == "grad":
        loss = lambda *inputs: jax.numpy.sum(first_result(feature.call(*inputs)) ** 2)
        return partial(jax.jit(jax.grad(loss)), *inputs) if feature.differentiable else None
    transformed = {"plain": lambda f: f, "jit": jax.jit, "vmap": lambda f: jax.jit(jax.vmap(f))}
    return partial(transformed[call](feature.call), *inputs)


def first_result(result):
    while isinstance(result, tuple):
        result = result[0]
    return result if hasattr(result, "shape") else result.mean


def peak_bytes(device):
    """On a CPU, which must run Linux, it is the peak since the last call."""
    if device.platform != "cpu":
        return device.memory_stats()["peak_bytes_in_use"]
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * peak


def time_baseline(feature, inputs, ours):
    """Its seconds, once it is seen to give about our answers."""
    import jax
    from harness import measure

    datasets = count = len(inputs[0])
    job = partial(feature.baseline, *inputs)
    if getattr(feature.baseline, "loops", False):
        count = min(datasets, PEER_DATASETS)
        each = [jax.tree.map(lambda x, i=i: x[i], inputs) for i in range(count)]
        job = lambda: np.array([feature.baseline(*one) for one in each])
    peer = measure(job, 0.1)
    theirs = first_result(peer.result)
    gap = np.median(np.abs(np.reshape(ours, (datasets, *theirs.shape[1:]))[:count] - theirs))
    size = np.std(theirs) if theirs.size > 4 else np.sqrt(np.mean(theirs**2) + inputs[0].size)
    assert gap <= feature.gap * size, f"the answers differ by {gap / size:.2g} sd"
    return peer.steady * datasets / count


def run_cell(cell, peers, timing_lock):
    name, size, call, precision = cell
    import jax

    jax.config.update("jax_enable_x64", precision == "float64")
    from features import FEATURES
    from harness import measure

    feature, rng = FEATURES[name], np.random.default_rng(0)
    *shape, q = SIZES.get(size) or map(int, size.split("x"))
    x = rng.normal(size=(*shape, q)) if q and feature.covariates else None
    inputs = jax.tree.map(lambda x: x.astype(precision), (*feature.simulate(rng, shape), x))
    if shape[1] > feature.largest or (job := job_for(feature, call, inputs)) is None:
        return None
    device = jax.devices()[0]
    peak_bytes(device)
    before, start = peak_bytes(device), time.perf_counter()
    result = jax.block_until_ready(job())
    row = {"first": time.perf_counter() - start, "memory": peak_bytes(device) - before}
    with timing_lock:
        clock, start = time.process_time(), time.perf_counter()
        ours = measure(job, 0.2)
        row["cores"] = (time.process_time() - clock) / (time.perf_counter() - start)
        row["steady"] = min(ours.first, ours.steady)
        if peers and call == "plain":
            row["peer"] = time_baseline(feature, inputs, first_result(result))
    return {**row, "device": device.device_kind, "jax": jax.__version__}


def feature_names():
    from features import FEATURES

    return list(FEATURES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", help="names from features.py")
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="names, or such as 100x30x2")
    parser.add_argument("--calls", nargs="+", default=CALLS, choices=CALLS)
    parser.add_argument("--precisions", nargs="+", default=("float32", "float64"))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="cells to compile at once")
    parser.add_argument("--json", default=os.devnull, help="a file to append the rows to")
    options = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1)
    with pool, context.Manager() as manager, open(options.json, "a") as record:
        names, lock, peers = (
            options.features or pool.submit(feature_names).result(),
            manager.Lock(),
            {},
        )
        cells = list(itertools.product(names, options.sizes, options.calls, options.precisions))
        running = [pool.submit(run_cell, cell, not options.no_peers, lock) for cell in cells]
        print("| Feature | Size | Call | Precision | First | Steady | Cores | Memory | Ratio |")
        print("|---" * 9 + "|")
        for cell, future in zip(cells, running, strict=True):
            if future.exception():
                print(f"| {' | '.join(cell)} | FAILED: {future.exception()!r:.200} |", flush=True)
            elif row := future.result():
                key = (*cell[:2], cell[3])
                peers[key] = peer = row.get("peer", peers.get(key, np.nan))
                figures = (
                    f"{row['first']:.1f} s | {row['steady'] * 1e3:,.2f} ms | {row['cores']:.1f} | "
                    f"{row['memory'] / 2**20:.0f} MiB | {peer / row['steady']:.3g}"
                )
                print(f"| {' | '.join(cell)} | {figures.removesuffix('nan')} |", flush=True)
                print(json.dumps({"cell": cell, **row}), file=record, flush=True)
    raise SystemExit(any(future.exception() for future in running))


if __name__ == "__main__":
    main()
