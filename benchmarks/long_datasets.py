"""One long dataset, merged into cells by a direct call and unit by unit under `jit`.

    python benchmarks/run.py long_datasets [huge]

`huge` fits the default prior to 100 million units, and reports its time and memory.
"""

import resource
import sys
import time
from functools import partial

import jax
import numpy as np
from harness import header, measure, row

import jaxeb as eb

rng = np.random.default_rng(0)


def sparse(k):
    """In pieces, so that the peak memory is the fit's."""
    y, se = np.empty((2, k), np.float32)
    for start in range(0, k, n := 10**6):
        se[start : start + n] = own = rng.uniform(0.6, 1.6, n)
        y[start : start + n] = rng.normal(
            np.where(rng.random(n) < 0.9, 0, rng.normal(0, 3, n)), own
        )
    return y, se


def against_every_unit():
    header("A million units, against the same job under `jit`")
    estimates, counts = sparse(10**6), (rng.poisson(rng.gamma(2, 1, 10**6)), 1.0)
    normal, poisson = lambda y, se: eb.Normal(y, se=se), lambda y, n: eb.Poisson(y, exposure=n)
    for name, observe, inputs, prior, limits in (
        ("`ScaleMixturePrior`", normal, estimates, eb.ScaleMixturePrior(), False),
        ("`NonparametricPrior`", normal, estimates, eb.NonparametricPrior(), False),
        ("The default", normal, estimates, None, False),
        ("The default, with intervals", normal, estimates, None, True),
        (
            "`NonparametricPrior` on counts, as `robbins`",
            poisson,
            counts,
            eb.NonparametricPrior(),
            False,
        ),
    ):

        def job(*inputs, observe=observe, prior=prior, limits=limits):
            fit = eb.fit(observe(*inputs), prior)
            return fit.mean, fit.sd, *(fit.interval() if limits else ())

        ours, whole = (measure(partial(f, *inputs)) for f in (job, jax.jit(job)))
        errors = np.abs(np.subtract(ours.result, whole.result)) / whole.result[1]
        assert errors[:2].max() < 0.02
        assert np.quantile(errors, 0.9999) < 0.02  # a limit can jump from one mode to another
        row(f"{name}; largest error {errors.max():.3f} sd", ours, whole.steady)


def huge():
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    y, se = sparse(10**8)
    before, start = peak(), time.perf_counter()
    fit = jax.block_until_ready(eb.fit(eb.Normal(y, se=se)))
    seconds, memory = time.perf_counter() - start, (peak() - before) / (y.nbytes + se.nbytes)
    assert fit.status == eb.Status.OK
    print(f"{seconds:.1f} s, compiling included. It added {memory:.1f} times the inputs' memory.")


if __name__ == "__main__":
    huge() if sys.argv[1:] == ["huge"] else against_every_unit()
