"""Counts, proportions and variances against statsmodels, VGAM and limma.

An R peer that is not installed is skipped.
"""

import warnings

import jax
import numpy as np
from harness import header, measure, row
from r_bridge import rscript, time_job
from statsmodels.discrete.discrete_model import NegativeBinomial

import jaxeb as eb

DATASETS, UNITS, PEER_DATASETS = 4000, 30, 100
rng = np.random.default_rng(0)

VGAM = """
y <- matrix(a, ncol = 30, byrow = TRUE); n <- matrix(b, ncol = 30, byrow = TRUE)
job <- function() sapply(seq_len(nrow(y)), function(i) as.numeric(logLik(suppressWarnings(
  vglm(cbind(y[i, ], n[i, ] - y[i, ]) ~ 1, betabinomial)))))
"""
LIMMA = "job <- function() limma::squeezeVar(s2, df = 4)$var.post"


def assert_as_good(ours, theirs):
    """Our maxima are never lower, and usually the same. The peers struggle near dispersion 0."""
    gain = np.asarray(ours[: len(theirs)]) - theirs
    assert np.nanmin(gain) > -0.02
    assert np.nanmedian(np.abs(gain)) < 1e-3


def poisson():
    exposure = rng.uniform(0.5, 1.5, (DATASETS, UNITS))
    mean, dispersion = rng.uniform(1, 20, (DATASETS, 1)), rng.uniform(0.05, 1, (DATASETS, 1))
    counts = rng.poisson(exposure * rng.gamma(1 / dispersion, mean * dispersion, exposure.shape))

    def peer():
        with warnings.catch_warnings(action="ignore"):
            models = (
                NegativeBinomial(y, np.ones(UNITS), exposure=e)
                for y, e in zip(counts[:PEER_DATASETS], exposure, strict=False)
            )
            return np.array([model.fit(disp=0, skip_hessian=True).llf for model in models])

    theirs = measure(peer)
    seconds = theirs.steady * DATASETS / PEER_DATASETS
    fit = lambda method: eb.fit(
        eb.Poisson(counts, exposure=exposure), eb.GammaPrior(), method=method
    )
    ours = measure(lambda: fit("ml"))
    assert_as_good(ours.result.log_marginal, theirs.result)
    row('Poisson-gamma `"ml"`; statsmodels', ours, seconds)
    with jax.enable_x64(True):
        double = measure(lambda: fit("ml"))
        assert_as_good(double.result.log_marginal, theirs.result)
    row("the same in float64", double, seconds)
    row("the default's means and sds; the same", measure(lambda: fit("bayes")), seconds)
    row("the default with intervals; the same", measure(lambda: fit("bayes").interval()), seconds)


def binomial():
    trials = rng.integers(20, 60, (DATASETS, UNITS))
    mean, dispersion = rng.uniform(0.025, 0.5, (DATASETS, 1)), rng.uniform(0.01, 0.2, (DATASETS, 1))
    successes = rng.binomial(
        trials, rng.beta(mean / dispersion, (1 - mean) / dispersion, trials.shape)
    )
    ours = measure(
        lambda: eb.fit(eb.Binomial(successes, trials=trials), eb.BetaPrior(), method="ml")
    )
    seconds, maxima = time_job("VGAM", VGAM, a=successes[:PEER_DATASETS], b=trials[:PEER_DATASETS])
    assert_as_good(ours.result.log_marginal, maxima)
    row('Beta-binomial `"ml"`; VGAM', ours, seconds * DATASETS / PEER_DATASETS)


def variances():
    s2 = rng.chisquare(4, 1_000_000) / rng.chisquare(6, 1_000_000)
    single = s2.astype("float32")
    ours = measure(
        lambda: eb.fit(eb.SampleVariance(single, df=4), eb.InverseGammaPrior(), method="moments")
    )
    seconds, moderated = time_job("limma", LIMMA, s2=s2)
    np.testing.assert_allclose(ours.result.mean, moderated, rtol=2e-3)
    row('`"moments"` on 10⁶ variances; limma', ours, seconds)


if __name__ == "__main__":
    header(
        f"{DATASETS:,} datasets of {UNITS}; peers that loop are timed on {PEER_DATASETS} and scaled"
    )
    poisson()
    if rscript("VGAM"):
        binomial()
    if rscript("limma"):
        variances()
