"""The NPMLE against mixsqp, and the scale mixture against ashr and ashrink: the whole job.

    python benchmarks/run.py mixtures [mixsqp | ashr | ashrink] [largest k] [smallest k]

Both sides get the same grid and maximise the same likelihood. The R peers need `Rscript` on the
path, or its path in $RSCRIPT; a peer that is not installed is skipped.
"""

import importlib.util
import sys
import time
from pathlib import Path

import jax
import numpy as np
from harness import header, measure, row
from r_bridge import rscript, time_job

import jaxeb as eb

TRUTHS = {
    "sparse": lambda rng, shape: np.where(rng.random(shape) < 0.9, 0, rng.normal(0, 3, shape)),
    "two-point": lambda rng, shape: rng.choice([-2.0, 2.0], shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(3, shape),
}
JOBS = {
    "mixsqp": [
        *(((k,), 200, truth) for k in (10**4, 10**5) for truth in TRUTHS),
        ((10**6,), 200, "sparse"),
        *(((500, 200), 50, truth) for truth in TRUTHS),
    ],
    "ashr": [*(((k,), 20, "sparse") for k in (10**4, 10**5, 10**6)), ((500, 200), 20, "sparse")],
    "ashrink": [((10**3,), 20, "sparse"), ((5, 200), 20, "sparse")],
}


def installed(peer):
    if peer == "ashrink":
        return importlib.util.find_spec(peer) is not None
    return rscript(peer)


def run_peer(peer, y, se, grid):
    """The peer's seconds and posterior means."""
    if peer == "ashrink":
        import ashrink

        start, rows = time.perf_counter(), zip(*np.atleast_2d(y, se, grid), strict=True)
        means = [
            ashrink.fit(y, se, scales=grid[1:], tol=1e-5).posterior_mean for y, se, grid in rows
        ]
        return time.perf_counter() - start, np.reshape(means, y.shape)
    script = Path(__file__).with_name("mixture_peers.R").read_text()
    job = f"job <- function() sapply(seq_len(ncol(y)), by_{peer})"
    seconds, means = time_job(peer, script + job, y=y, se=se, grid=grid, k=y.shape[-1])
    return seconds, means.reshape(y.shape)


def compare(peer, shape, size, truth):
    rng = np.random.default_rng(0)
    se = rng.uniform(0.6, 1.6, shape)
    y = rng.normal(TRUTHS[truth](rng, shape), se)
    if peer == "mixsqp":
        grid = np.linspace(y.min(-1), y.max(-1), size, axis=-1)
    else:
        grid = np.insert(np.geomspace(0.06, 2 * np.abs(y).max(-1), size - 1, axis=-1), 0, 0, -1)

    def job():
        data = eb.Normal(y, se=se)
        if peer == "mixsqp":
            return eb.fit(data, eb.NonparametricPrior(support=grid, bandwidth=0), method="ml").mean
        fit = eb.fit(data, eb.ScaleMixturePrior(mean=0.0, scales=grid), method="ml")
        return fit.mean, fit.sd, fit.false_sign_rate

    ours = measure(job, seconds=0.5)
    with jax.enable_x64(True):
        double = measure(job, seconds=0.5)
    seconds, means = run_peer(peer, y, se, np.ascontiguousarray(grid))
    name = f"{' × '.join(f'{n:,}' for n in shape)}, {truth}, {size} components"
    for precision, timing in (("float32", ours), ("float64", double)):
        mean = np.asarray(timing.result if peer == "mixsqp" else timing.result[0])
        difference = np.sqrt(np.mean((mean - means) ** 2))
        assert difference < 0.01, f"the posterior means differ by {difference:.2g}"
        row(f"{name}, {precision}", timing, seconds)


if __name__ == "__main__":
    largest, smallest = [*map(float, sys.argv[2:]), *(np.inf, 0)[len(sys.argv[2:]) :]]
    for peer in sys.argv[1:2] or JOBS:
        if not installed(peer):
            print(f"\n{peer} is not installed.")
            continue
        header(f"Against {peer}")
        for shape, size, truth in JOBS[peer]:
            if smallest <= shape[-1] <= largest:
                compare(peer, shape, size, truth)
