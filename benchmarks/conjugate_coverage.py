"""The lowest coverage of the conjugate priors' default 95% intervals, over a grid of designs.

Run it with any of: normal, poisson, binomial, variance. Add "covariate" for a regression.
"""

import itertools
import sys

import jax
import numpy as np

import jaxeb as eb

rng = np.random.default_rng(2027)
COVARIATE = "covariate" in sys.argv
REPLICATES = 1000 if COVARIATE else 2000


def normal(k):
    patterns = (
        np.ones(k),
        np.geomspace(0.3, 3, k),
        np.geomspace(0.1, 10, k),
        np.r_[0.01, np.ones(k - 1)],
    )
    for v, between in itertools.product(patterns, [0, 0.01, 0.1, 0.3, 1, 3, 10, 100]):
        theta = rng.normal(size=(20_000, k)) * np.sqrt(between)
        yield theta, eb.Normal(rng.normal(theta, np.sqrt(v)), se=np.sqrt(v)), eb.NormalPrior()


def effect(k):
    return np.exp(0.6 * covariate(k)) if COVARIATE else np.ones(k)


def covariate(k):
    return np.cos(2.4 * np.arange(k))


def poisson(k, n=REPLICATES):
    exposure = np.geomspace(0.1, 3, k)
    for mean, dispersion in itertools.product([0.2, 1.5, 12], [1e-6, 0.05, 0.5, 2]):
        theta = rng.gamma(1 / dispersion, mean * effect(k) * dispersion, (n, k))
        yield theta, eb.Poisson(rng.poisson(theta * exposure), exposure=exposure), eb.GammaPrior()


def binomial(k, n=REPLICATES):
    trials = np.geomspace(3, 60, k).astype(int)
    for odds, dispersion in itertools.product([0.02, 0.15, 0.7], [1e-6, 0.05, 0.5, 2]):
        mean = odds * effect(k) / (1 + odds * effect(k))
        total = (1 + odds) ** 2 / odds / dispersion
        theta = rng.beta(mean * total, (1 - mean) * total, (n, k))
        yield theta, eb.Binomial(rng.binomial(trials, theta), trials=trials), eb.BetaPrior()


def variance(k, n=REPLICATES):
    for df, prior_df in itertools.product([np.full(k, 2), np.geomspace(1, 30, k)], [2, 7, 40, 1e6]):
        theta = effect(k) * prior_df / rng.chisquare(prior_df, (n, k))
        yield (
            theta,
            eb.SampleVariance(theta * rng.chisquare(df, (n, k)) / df, df=df),
            eb.InverseGammaPrior(),
        )


def worst_coverage(design, k):
    """For the smallest, middle and largest unit. Predicting those alone keeps the run short."""
    worst, checked = 1.0, np.array([0, k // 2, k - 1])
    for theta, data, prior in design(k):
        x = covariate(k) if COVARIATE else None
        few = jax.tree.map(lambda field: field[:, checked], data)
        fit = eb.fit(data, prior, covariates=x).predict(
            few, covariates=x if x is None else x[checked]
        )
        # θ is in the interval if neither tail beyond it is under 2.5%, or that limit was widened.
        below = np.asarray(fit.cdf(theta[:, checked]))
        lower, upper = np.array(few.widen(np.ones_like(below), np.zeros_like(below)))
        covered = ((below >= 0.025) | (lower == 0)) & ((below <= 0.975) | (upper == 1))
        worst = min(worst, covered.mean(axis=0).min())
    return worst


if __name__ == "__main__":
    for design in (normal, poisson, binomial, variance):
        if design.__name__ in sys.argv:
            for k in [4, 8, 20, 100] if design is normal else [5, 20]:
                print(f"{design.__name__}, {k} units: {worst_coverage(design, k):.3f}", flush=True)
