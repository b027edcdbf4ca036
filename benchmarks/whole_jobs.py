"""The default prior, clusters, vectors and raw data, each against the tool that it replaces.

    python benchmarks/run.py whole_jobs [name of a job ...]

jaxeb works in float32 unless a row says otherwise, and the peers in float64.
A peer that is not installed is skipped.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from harness import header, measure, row
from r_bridge import rscript, time_job

import jaxeb as eb

rng = np.random.default_rng(0)


def agree(ours, theirs, within):
    gap = np.sqrt(np.mean((np.ravel(ours) - np.ravel(theirs)) ** 2))
    assert gap < within, f"the answers differ by {gap:.2g}"


def in_float64(job):
    with jax.enable_x64(True):
        return measure(job)


def default():
    """The peer is our own `NonparametricPrior`."""
    for shape in (100_000,), (200, 300):
        se = np.exp(rng.uniform(-0.7, 0.7, shape))
        for name, slope in ("no trend", 0), ("a trend", 1):
            data = eb.Normal(rng.normal(slope * np.log(se) + rng.standard_t(4, shape), se), se=se)
            peer = measure(lambda data=data: eb.fit(data, eb.NonparametricPrior()).mean)
            ours = measure(lambda data=data: eb.fit(data).mean)
            row(f"The default on {shape}, {name}, against NonparametricPrior", ours, peer.steady)


def student(k=16_000):
    se = np.sqrt(rng.chisquare(5, k) / 5)
    theta = np.where(rng.random(k) < 0.8, 0, rng.normal(0, 3, k))
    y = theta + se * rng.standard_t(5, k)

    def job():
        fit = eb.fit(eb.StudentT(y, se=se, df=5), eb.ScaleMixturePrior(mean=0.0))
        return fit.mean, fit.sd, fit.false_sign_rate

    if rscript("ashr"):
        ours, (seconds, means) = (
            measure(job),
            time_job("ashr", "job <- function() get_pm(ash(y, se, df = 5))", y=y, se=se),
        )
        # Its components are uniform and ours normal, so both are compared with the truth.
        agree(ours.result[0], theta, 1.01 * np.sqrt(np.mean((means - theta) ** 2)))
        row("StudentT with a scale mixture, 16,000 genes, against ashr", ours, seconds)


def clusters(k=100_000):
    inner = rng.integers(0, 2000, k)
    outer, exposure = inner // 40, rng.uniform(2, 20, k)
    logs = rng.normal(0, 0.4, 50)[outer] + rng.normal(0, 0.3, 2000)[inner] + rng.normal(0, 0.2, k)
    counts = rng.poisson(exposure * np.exp(logs))
    model = "y ~ offset(log(e)) + (1 | a) + (1 | b) + (1 | unit)"
    setup = f"job <- function() fitted(glmer({model}, family = poisson)) / e"
    if not rscript("lme4"):
        return
    seconds, rates = time_job(
        "lme4", setup, y=counts, e=exposure, a=outer, b=inner, unit=np.arange(k)
    )
    for name, options in {
        'NormalPrior, "ml"': {"prior": eb.NormalPrior(), "method": "ml"},
        'NormalPrior, "bayes"': {"prior": eb.NormalPrior()},
        "The default prior": {},
    }.items():
        job = lambda x=options: (
            eb.fit(eb.Poisson(counts, exposure=exposure), clusters=[outer, inner], **x).mean
        )
        agree(np.log((ours := measure(job)).result), np.log(rates), 0.03)
        row(f"{name}, 100,000 counts in two levels, against lme4", ours, seconds)
    row("The same in float64", in_float64(job), seconds)


def vectors(k=100_000):
    kinds = rng.choice(3, (k, 1), p=[0.9, 0.07, 0.03])
    theta = rng.normal(0, 3, (k, 1)) * np.where(kinds == 1, 1, (kinds == 2) * np.eye(5)[0])
    se = rng.uniform(0.7, 1.3, (k, 5))
    y = rng.normal(theta, se)
    setup = """
    data <- mash_set_data(matrix(y, ncol = 5, byrow = TRUE), matrix(se, ncol = 5, byrow = TRUE))
    job <- function() t(get_pm(mash(data, cov_canonical(data), verbose = FALSE)))
    """
    if rscript("mashr"):
        ours = measure(job := lambda: eb.fit(eb.MultivariateNormal(y, se=se)).mean)
        seconds, means = time_job("mashr", setup, y=y, se=se)
        agree(ours.result, means, 0.03)
        row("The default on 100,000 vectors of 5, against mashr", ours, seconds)
        row("The same in float64", in_float64(job), seconds)


def linear_models(rows=50_000):
    design = np.column_stack([np.ones(12), np.arange(12) % 2, rng.normal(size=12)])
    y, weights = rng.normal(8, 1, (rows, 12)), rng.uniform(0.5, 2, (rows, 12))
    setup = """
    y <- matrix(y, ncol = 12, byrow = TRUE)
    w <- matrix(w, ncol = 12, byrow = TRUE)
    job <- function() t(lmFit(y, matrix(x, ncol = 3, byrow = TRUE), weights = w)$coefficients)
    """
    if rscript("limma"):
        ours = measure(lambda: eb.linear_models(y, design, weights=weights).coef)
        seconds, coef = time_job("limma", setup, y=y, w=weights, x=design)
        agree(ours.result, coef, 1e-5)
        row("linear_models on 50,000 weighted rows, against limma", ours, seconds)


def encoding(rows=1_000_000):
    from sklearn.preprocessing import TargetEncoder

    for size in (1000, 100_000):
        ids = rng.integers(0, size, rows)
        values = (truth := rng.normal(0, 0.5, size)[ids]) + rng.normal(size=rows)
        ours = measure(lambda v=values, i=ids, n=size: eb.encode(v, i, size=n))
        peer = measure(
            lambda v=values, i=ids: TargetEncoder(target_type="continuous").fit_transform(
                i[:, None], v
            )
        )
        errors = [np.sqrt(np.mean((np.ravel(x.result) - truth) ** 2)) for x in (ours, peer)]
        name = f"encode, a million rows with {size:,} ids, against scikit-learn"
        row(f"{name} (errors {errors[0]:.4f} and {errors[1]:.4f})", ours, peer.steady)


def training(size=2000, rows=1024):
    """The peer is the same step with the prior's variance fixed."""
    x, ids, values = rng.normal(size=(size, 16)), rng.integers(0, size, rows), rng.normal(size=rows)
    weights = [0.1 * rng.normal(size=shape) for shape in ((16, 32), (32, 32), (32,))]
    history = rng.integers(0, size, 20 * size)
    state = eb.aggregate(rng.normal(rng.normal(size=size)[history]), history, size=size)

    def timing(prior):
        def loss(weights, state):
            centre = jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]) @ weights[2]
            state = state.decayed(0.99) + eb.aggregate(values, ids, size=size)
            return -eb.fit(state.normal(), prior, offset=centre, method="ml").log_marginal, state

        step, on_device = jax.jit(jax.grad(loss, has_aux=True)), jax.device_put(weights)
        return measure(lambda: step(on_device, state))

    fixed = timing(eb.NormalPrior(mean=0.0, variance=1.0))
    row(
        "A training step, against one with a fixed variance",
        timing(eb.NormalPrior(mean=0.0)),
        fixed.steady,
    )


JOBS = {
    x.__name__: x for x in (default, student, clusters, vectors, linear_models, encoding, training)
}

if __name__ == "__main__":
    header("Whole jobs")
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
