"""How often `print(fit)` rejects a prior: when it is true, and when it is not. Simulated data.

Name any of `normal`, `poisson`, `binomial`, `variance`, `mixture`, `power` and `speed` to run
only those.
"""

import sys
import time
from collections import Counter

import jax
import numpy as np
from scipy.special import expit

import jaxeb as eb
from jaxeb.diagnostics.normality import shape_misfit
from jaxeb.diagnostics.residuals import Residuals
from jaxeb.fitting.verdict import is_testable, residuals_of, verdict_on
from jaxeb.model.units import Units

rng = np.random.default_rng(0)


def verdicts(fits):
    """One for each dataset of a batch."""
    fits = jax.device_get(fits)
    for i in range(len(fits.status)):
        fit = jax.tree.map(lambda x, i=i: x[i], fits)
        residuals = residuals_of(fit) if is_testable(fit) else None
        yield residuals and verdict_on(fit, residuals)


def uneven(shape):
    """Factors that make the units' precisions span two orders of magnitude."""
    return 10 ** rng.uniform(-1, 1, shape)


def per_dataset(shape, choices):
    return rng.choice(choices, (shape[0], 1))


def normal(shift, where):
    se = np.sqrt(uneven(shift.shape))
    theta = shift + per_dataset(shift.shape, [0, 0.3, 1, 3]) * rng.normal(size=shift.shape)
    return eb.Normal(rng.normal(theta, se), se=se, where=where), eb.NormalPrior()


def poisson(shift, where):
    exposure = per_dataset(shift.shape, [0.1, 1, 30]) * uneven(shift.shape)
    shape = per_dataset(shift.shape, [0.5, 3, 100])
    counts = rng.poisson(exposure * rng.gamma(shape, np.exp(shift) / shape))
    return eb.Poisson(counts, exposure=exposure, where=where), eb.GammaPrior()


def binomial(shift, where):
    trials = np.ceil(per_dataset(shift.shape, [1, 10, 300]) * uneven(shift.shape)).astype(int)
    mean = expit(shift + per_dataset(shift.shape, [-3, 0]))
    size = per_dataset(shift.shape, [2, 20, 500])
    successes = rng.binomial(trials, rng.beta(size * mean, size * (1 - mean)))
    return eb.Binomial(successes, trials=trials, where=where), eb.BetaPrior()


def variance(shift, where):
    df, prior_df = np.ceil(3 * uneven(shift.shape)), per_dataset(shift.shape, [2, 8, 100])
    s2 = np.exp(shift) * rng.f(df, prior_df)
    return eb.SampleVariance(s2, df=df, where=where), eb.InverseGammaPrior()


def mixture(shift, where):
    se = np.sqrt(uneven(shift.shape))
    theta = (rng.random(shift.shape) < per_dataset(shift.shape, [0, 0.1, 0.5])) * 3.0
    y = rng.normal(theta * rng.normal(size=shift.shape), se)
    return eb.Normal(y, se=se, where=where), eb.ScaleMixturePrior()


def false_alarms(model):
    """Small datasets are padded to one shape, which compiles once."""
    cells = []
    for sizes, each in [([5, 12, 30, 100], 1000), ([2000], 300), ([100_000], 20)]:
        if model is normal:
            each *= 5
        method = "ml" if model is binomial and len(sizes) > 1 else None  # "bayes" takes minutes
        k = np.repeat(sizes, each)
        x = rng.normal(size=(len(k), max(sizes), 2))
        x[..., 1] = x[..., 1] > 0.5
        x[:, :2, 1] = [0, 1]
        data, prior = model(x @ [0.4, -0.5], np.arange(max(sizes)) < k[:, None])
        x = None if model is mixture else x
        fits = jax.jit(eb.fit, static_argnames="method")(data, prior, covariates=x, method=method)
        alarms = np.array([bool(v and v.shape) for v in verdicts(fits)])
        cells += [f"{alarms[k == size].sum()} of {each:,}" for size in sizes]
    print(f"| {type(prior).__name__} | {' | '.join(cells)} |", flush=True)


TRUTHS = {
    "Sparse: 10% from N(0, 4²)": lambda s: (rng.random(s) < 0.1) * rng.normal(0, 4, s),
    "Student's t, 2 df": lambda s: rng.standard_t(2, s),
    "Two peaks, at ±2": lambda s: rng.choice([-2, 2], s),
    "Exponential, mean 3": lambda s: rng.exponential(3, s),
}
RATES = {
    "Poisson: 30% structural zeros": lambda s: (rng.random(s) > 0.3) * rng.gamma(10, 0.1, s),
    "Poisson: 5% at five times the rate": lambda s: 1 + 4 * (rng.random(s) < 0.05),
}


def power(sizes=(30, 100, 1000), each=200):
    k = np.repeat(sizes, each)
    where = np.arange(max(sizes)) < k[:, None]
    for name, draw in (TRUTHS | RATES).items():
        theta, noise = draw(where.shape), rng.uniform(0.5, 1.5, where.shape)
        if name in TRUTHS:
            data, prior = (
                eb.Normal(rng.normal(theta, noise), se=noise, where=where),
                eb.NormalPrior(),
            )
        else:
            counts = rng.poisson(10 * noise * theta)
            data, prior = eb.Poisson(counts, exposure=10 * noise, where=where), eb.GammaPrior()
        named = np.array([v.instead if v else None for v in verdicts(eb.fit(data, prior))])
        cells = [f"{np.mean(named[k == size].astype(bool)):.0%}" for size in sizes]
        usual, count = (tally := Counter(filter(None, named))).most_common(1)[0]
        print(
            f"| {name} | {' | '.join(cells)} | {usual}, {count / tally.total():.0%} |", flush=True
        )


def speed(k=1_000_000):
    """The check's own CPU time, first and later. The priors are given, to spare the fitting."""
    size = np.ceil(30 * uneven(k)).astype(int)
    for data, prior in [
        (eb.Normal(rng.normal(0, 2**0.5, k), se=1.0), eb.NormalPrior(mean=0.0, variance=1.0)),
        (
            eb.Poisson(rng.poisson(size * rng.gamma(2, 0.5, k)), exposure=size),
            eb.GammaPrior(mean=1.0, dispersion=0.5),
        ),
        (
            eb.Binomial(rng.binomial(size, rng.beta(2, 2, k)), trials=size),
            eb.BetaPrior(mean=0.5, dispersion=0.25),
        ),
    ]:
        units, times = Units.of(data), []
        for _ in range(2):
            start = time.process_time()
            z = Residuals.of(units, prior, []).z
            shape_misfit(z, 0)
            times.append(f"{time.process_time() - start:.2f} s")
        print(f"| {type(prior).__name__} | {len(z):,} | {' | '.join(times)} |")


if __name__ == "__main__":
    for model in (normal, poisson, binomial, variance, mixture):
        if model.__name__ in sys.argv or len(sys.argv) == 1:
            false_alarms(model)
    for job in (power, speed):
        if job.__name__ in sys.argv or len(sys.argv) == 1:
            job()
