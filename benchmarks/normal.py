"""The normal model against PyMARE's batched REML and NumPyro's NUTS, and its peak memory."""

import resource
import subprocess
import sys
import time

import jax
import numpy as np
from harness import header, measure, row

import jaxeb as eb

UNITS = 30


def simulate(datasets, dtype):
    """Variances spread 20 to 1, and anything from no heterogeneity to a great deal."""
    rng = np.random.default_rng(0)
    v = rng.random((datasets, UNITS), dtype)
    np.power(20, v, out=v)
    v /= 10
    y = rng.standard_normal(v.shape, dtype)
    y *= np.sqrt(v + rng.uniform(0, 1.5, (datasets, 1)).astype(dtype))
    return y, np.sqrt(v, out=v)


def fit(y, se, method=None):
    return eb.fit(eb.Normal(y, se=se), eb.NormalPrior(), method=method)


def against_pymare(datasets=30_000):
    from pymare.estimators import VarianceBasedLikelihoodEstimator

    header(f"{datasets:,} datasets of {UNITS}, against PyMARE's batched REML")
    double = simulate(datasets, np.float64)
    y, v = double[0].T.copy(), double[1].T.copy() ** 2
    estimator = VarianceBasedLikelihoodEstimator(method="REML")
    peer = measure(lambda: estimator.fit(y=y, v=v, X=np.ones((UNITS, 1))).params_["tau2"])

    single = jax.device_put([x.astype("float32") for x in double])
    for name, data in [("float32", single), ("float64", double)]:
        with jax.enable_x64(name == "float64"):
            data = jax.device_put(data)
            ours = measure(lambda data=data: fit(*data, "reml"))
            close = np.isclose(
                np.asarray(ours.result.prior.variance), np.ravel(peer.result), atol=1e-4
            )
            assert close.mean() > 0.999  # PyMARE now and then stops on a lower peak
            row(f'`"reml"`, {name}', ours, peer.steady)
    row("the default's means and sds", measure(lambda: fit(*single)), peer.steady)
    row("the default with 95% intervals", measure(lambda: fit(*single).interval()), peer.steady)
    for name, transformed in [("jit", jax.jit), ("vmap", jax.vmap)]:
        reml = transformed(lambda y, se: (result := fit(y, se, "reml"), result.mean, result.sd)[1:])
        row(f'`"reml"` under `{name}`', measure(lambda reml=reml: reml(*single)), peer.steady)
    gradient = jax.jit(jax.grad(lambda y, se: fit(y, se, "reml").mean[:, 0].sum()))
    row('`"reml"` under `grad`', measure(lambda: gradient(*single)), peer.steady)


def first_call(library):
    schools = eb.datasets.eight_schools()
    if library == "jaxeb":
        job = lambda: fit(schools["y"], schools["se"]).mean
    else:
        import numpyro
        from numpyro import distributions, infer

        def model():
            mean = numpyro.sample("mean", distributions.Normal(0, 5))
            sd = numpyro.sample("sd", distributions.HalfCauchy(5))
            z = numpyro.sample("z", distributions.Normal().expand([8]))
            numpyro.sample(
                "y", distributions.Normal(mean + sd * z, schools["se"]), obs=schools["y"]
            )

        def job():
            chain = infer.MCMC(
                infer.NUTS(model), num_warmup=500, num_samples=2000, progress_bar=False
            )
            chain.run(jax.random.key(0))
            return chain.get_samples()

    start = time.perf_counter()
    jax.block_until_ready(job())
    print(f"First call on eight schools, {library}: {time.perf_counter() - start:.1f} s")


def memory(method):
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    imports = peak()
    y, se = simulate(300_000, np.float32)
    jax.block_until_ready(fit(y, se, method))
    used, arrays = peak() - imports, 4 * y.nbytes / 2**20
    print(f"Peak memory, {method}: {used:.0f} MiB, {used / arrays:.1f} times y, se, mean and sd")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"first_call": first_call, "memory": memory}[sys.argv[1]](sys.argv[2])
    else:
        # Each of these needs a fresh process, started while this one is still small.
        for job in ["first_call jaxeb", "first_call numpyro", "memory reml", "memory bayes"]:
            subprocess.run([sys.executable, __file__, *job.split()], check=True)
        against_pymare()
