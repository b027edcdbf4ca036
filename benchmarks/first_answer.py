"""Seconds from data to table in a new process: with nothing cached, and then with the cache.

python benchmarks/run.py first_answer [name of a job ...]
"""

import os
import subprocess
import sys
import tempfile

SCRIPT = """
import time
import numpy as np, jaxeb as eb
rng = np.random.default_rng(0)
k = {k}
se, x, labels = rng.uniform(0.5, 2, k), rng.normal(size=(k, 2)), rng.integers(0, 20, k)
y, n = rng.normal(rng.normal(size=k), se), rng.integers(20, 200, k)
counts = rng.binomial(n, rng.beta(4, 30, k))
start = time.perf_counter()
{job}.table()
print(time.perf_counter() - start)
"""
NORMAL, POISSON = "eb.Normal(y, se=se)", "eb.Poisson(counts, exposure=n)"
JOBS = {
    "normal": f"eb.fit({NORMAL}, eb.NormalPrior())",
    "default": f"eb.fit({NORMAL})",
    "scale mixture": f"eb.fit({NORMAL}, eb.ScaleMixturePrior())",
    "nonparametric": f"eb.fit({NORMAL}, eb.NonparametricPrior())",
    "default, Student's t": "eb.fit(eb.StudentT(y, se=se, df=4))",
    "normal, clusters": f"eb.fit({NORMAL}, eb.NormalPrior(), clusters=labels)",
    "gamma, covariates": f"eb.fit({POISSON}, eb.GammaPrior(), covariates=x)",
    "beta": "eb.fit(eb.Binomial(counts, trials=n), eb.BetaPrior())",
    "lognormal": f"eb.fit({POISSON}, eb.NormalPrior())",
    "default, counts": f"eb.fit({POISSON})",
    "default, counts in clusters": f"eb.fit({POISSON}, clusters=labels)",
    "default, vectors": "eb.fit(eb.MultivariateNormal(x + y[:, None], se=se[:, None]))",
}


def seconds(job, k, folder):
    script, settings = SCRIPT.format(job=job, k=k), os.environ | {"JAXEB_CACHE": folder}
    return float(subprocess.check_output([sys.executable, "-c", script], env=settings))


if __name__ == "__main__":
    print("| Model | Nothing cached | A later process, another size |\n|---|---|---|")
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            times = [seconds(JOBS[name], k, folder) for k in (300, 400)]
        print(f"| {name} | {times[0]:.1f} s | {times[1]:.2f} s |", flush=True)
