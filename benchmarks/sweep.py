"""Every feature, through every way of calling it, in both precisions and at four sizes.

Each cell runs in a fresh process, so its first call and its memory are its own. It fails if it does
not converge, is not finite, or disagrees with its baseline or with another way of calling it. There
are about 2,000 cells; the options choose some. It runs on JAX's default device.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from sweep_tables import line_for, summaries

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
        loss = lambda *inputs: sum_of_squares(feature.call(*inputs))
        return partial(jax.jit(jax.grad(loss)), *inputs) if feature.differentiable else None
    transformed = {"plain": lambda f: f, "jit": jax.jit, "vmap": lambda f: jax.jit(jax.vmap(f))}
    return partial(transformed[call](feature.call), *inputs)


def first_result(result):
    while isinstance(result, tuple):
        result = result[0]
    return result if hasattr(result, "shape") else result.mean


def sum_of_squares(result):
    """Of a fit's means, or of every finite value in any other result."""
    import jax
    import jax.numpy as jnp

    parts = jax.tree.leaves(result) if isinstance(result, tuple) else [first_result(result)]
    return sum(jnp.sum(jnp.where(jnp.isfinite(x), x, 0) ** 2) for x in parts)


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


def run_cell(cell, peers):
    name, size, call, precision = cell
    import jax

    jax.config.update("jax_enable_x64", precision == "float64")
    from features import FEATURES
    from harness import measure

    from jaxeb import Status

    feature, rng = FEATURES[name], np.random.default_rng(0)
    *shape, q = SIZES.get(size) or map(int, size.split("x"))
    x = rng.normal(size=(*shape, q)) if q and feature.covariates else None
    inputs = jax.tree.map(lambda x: x.astype(precision), (*feature.simulate(rng, shape), x))
    if shape[1] > feature.largest or (job := job_for(feature, call, inputs)) is None:
        return None
    warnings.filterwarnings("error", ".*converge")
    device = jax.devices()[0]
    peak_bytes(device)
    before, start = peak_bytes(device), time.perf_counter()
    whole = jax.block_until_ready(job())
    row = {"first": time.perf_counter() - start, "memory": peak_bytes(device) - before}
    result = first_result(whole)
    assert np.isfinite(result).all(), "some values are not finite"
    assert np.all(getattr(whole, "status", 0) < Status.NOT_CONVERGED), "it did not converge"
    if isinstance(whole, tuple):
        assert not any(np.isnan(x).any() for x in jax.tree.leaves(whole)), "some values are NaN"
    del whole
    clock, start = time.process_time(), time.perf_counter()
    jax.block_until_ready(job())
    row["steady"] = time.perf_counter() - start
    if row["steady"] < 1:
        row["steady"] = measure(job, 0.2).steady
    row["cores"] = (time.process_time() - clock) / (time.perf_counter() - start)
    if peers and call == "plain":
        row["peer"] = time_baseline(feature, inputs, result)
    if call != "table" and not feature.random:  # a table's rows are shuffled
        some = np.random.default_rng(0).integers(result.size, size=200)
        row["sample"] = np.ravel(result)[some].astype(float).round(5).tolist()
    return {**row, "cell": cell, "device": device.device_kind, "jax": jax.__version__}


def require_agreement(row, rows):
    """Compare a cell's values with the first other way of getting them."""
    job = lambda row: (*row["cell"][:2], row["cell"][2] == "grad", "sample" in row)
    other = next((other for other in rows if job(other) == job(row)), row)
    if "sample" in row:
        ours, theirs = np.array(row["sample"]), np.array(other["sample"])
        gap = np.quantile(np.abs(ours - theirs), 0.98)
        assert gap <= 0.01 * np.sqrt(np.mean(theirs**2)) + 1e-4, f"it differs from {other['cell']}"


def feature_names():
    from features import FEATURES

    return list(FEATURES)


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", help="names from features.py")
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="names, or such as 100x30x2")
    parser.add_argument("--calls", nargs="+", default=CALLS, choices=CALLS)
    parser.add_argument("--precisions", nargs="+", default=("float32", "float64"))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", default=os.devnull, help="this machine's rows, to resume from")
    options = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    multiprocessing.set_forkserver_preload(["jaxeb", "scipy.optimize"])
    names, failed = options.features or in_a_fresh_process(feature_names), False
    with open(options.json, "a+") as record:
        record.seek(0)
        rows = [json.loads(line) for line in record]
        print("| Feature | Size | Call | Precision | First | Steady | Cores | Memory | Ratio |")
        print("|---" * 9 + "|", flush=True)
        for cell in itertools.product(names, options.sizes, options.calls, options.precisions):
            try:
                if any(tuple(row["cell"]) == cell for row in rows):
                    continue
                if row := in_a_fresh_process(run_cell, cell, not options.no_peers):
                    require_agreement(row, rows)
                    rows.append(row)
                    print(json.dumps(row), file=record, flush=True)
                    print(line_for(row, rows), flush=True)
            except Exception as error:
                failed = True
                print(f"| {' | '.join(cell)} | FAILED: {error!r:.200} |", flush=True)
    print(summaries(rows))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
