"""Peak memory of the NPMLE on ten million units and 200 grid points. Linux only."""

import resource
import time

import numpy as np

import jaxeb as eb

rng, k = np.random.default_rng(0), 10**7
y = rng.normal(np.where(rng.random(k) < 0.9, 0, rng.normal(0, 3, k))).astype("float32")
start = time.perf_counter()
fit = eb.fit(eb.Normal(y, se=1.0), eb.NonparametricPrior(size=200, bandwidth=0), method="ml")
status, seconds = eb.Status(int(fit.status)), time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"{status.name} in {seconds:.0f} s, with a peak of {peak:.1f} GiB")
