"""The features that `sweep.py` times: their data, the call, and the baseline."""

from collections.abc import Callable
from typing import NamedTuple

import baselines
import jax
import jax.numpy as jnp
import numpy as np
from multivariate import scipy_ml

import jaxeb as eb


class Feature(NamedTuple):
    """Two arrays from `simulate(rng, shape)`, and covariates x, go to `call` and to `baseline`.

    Attributes:
        gap: The typical difference allowed between their first results, as a share of its sd.
            It is large where the baseline does an easier job, such as a plug-in fit.
        random: Whether that result comes from draws, and so differs between ways of calling it.
        largest: The most units that it takes.
        table: Whether `call` takes `fit=`, and so has a long-table form.
    """

    simulate: Callable
    call: Callable
    baseline: Callable
    gap: float = 0.01
    covariates: bool = False
    table: bool = False
    differentiable: bool = True
    random: bool = False
    largest: float = np.inf


def normal(rng, shape):
    se = np.exp(rng.uniform(-0.7, 0.7, shape))
    return rng.normal(rng.uniform(0.7, 1.5, (*shape[:-1], 1)) * rng.standard_t(5, shape), se), se


def equal_normal(rng, shape):
    return rng.normal(rng.normal(0, 2, shape)), np.ones(shape)


def counts(rng, shape):
    exposure, mean = rng.uniform(0.5, 1.5, shape), rng.uniform(2, 12, (*shape[:-1], 1))
    return rng.poisson(exposure * mean * rng.gamma(2, 0.5, shape)), exposure


def equal_counts(rng, shape):
    return rng.poisson(rng.gamma(2, 1, shape)), np.ones(shape)


def proportions(rng, shape):
    trials = rng.integers(20, 80, shape)
    return rng.binomial(trials, rng.beta(2, 6, shape)), trials


def variances(rng, shape):
    return rng.chisquare(6, shape) / rng.chisquare(5, shape), np.full(shape, 6)


def vectors(rng, shape):
    roots = rng.normal(size=(*shape, 3, 6)) / 6**0.5
    noise = (roots @ rng.normal(size=(*shape, 6, 1)))[..., 0]
    return rng.normal(0, 1.5, (*shape, 3)) + noise, roots @ roots.mT


def species(rng, shape):
    return rng.poisson(1000 / np.arange(1, shape[-1] + 1) ** 2, shape), np.ones(shape)


class LaplacePrior(eb.Prior):
    scale: jax.Array | None
    field_domains = {"scale": "positive"}

    def log_density(self, theta):
        return jax.scipy.stats.laplace.logpdf(theta, 0, self.scale)


class OwnNormal(eb.Observation):
    y: jax.Array
    se: jax.Array

    def log_density(self, theta):
        return jax.scipy.stats.norm.logpdf(self.y, theta, self.se)


OBSERVE = {
    normal: lambda y, se: eb.Normal(y, se=se),
    equal_normal: lambda y, se: eb.Normal(y, se=se),
    counts: lambda y, exposure: eb.Poisson(y, exposure=exposure),
    equal_counts: lambda y, exposure: eb.Poisson(y, exposure=exposure),
    proportions: lambda y, trials: eb.Binomial(y, trials=trials),
    variances: lambda s2, df: eb.SampleVariance(s2, df=df),
    vectors: lambda y, cov: eb.MultivariateNormal(y, cov=cov),
}
KEY, DRAWS = jax.random.key(0), baselines.DRAWS


def fitted(simulate, prior, method, baseline, gap, then=lambda fit: fit, **options):
    def call(first, second, x, fit=eb.fit):
        return then(fit(OBSERVE[simulate](first, second), prior, covariates=x, method=method))

    takes_covariates = prior.spread_name is not None and simulate is not vectors
    return Feature(simulate, call, baseline, gap, takes_covariates, True, **options)


def rule(function, baseline, simulate=normal, gap=0.01, **options):
    call = lambda first, second, x: function(OBSERVE[simulate](first, second))
    return Feature(simulate, call, baseline, gap, **options)


def member(function, baseline):
    """A REML fit and one of its members."""
    return fitted(normal, NORMAL, "reml", baseline, 0.01, lambda fit: (fit.mean, function(fit)))


def clustered(y, se, x, fit=eb.fit):
    return fit(eb.Normal(y, se=se), NORMAL, clusters=np.arange(y.shape[-1]) // 4)


def trend(y, se, x, fit=eb.fit):
    return fit(eb.Normal(y, se=se), precision_trend=True)


def student(y, se, x, fit=eb.fit):
    return fit(eb.StudentT(y, se=se, df=20), eb.ScaleMixturePrior(mean=0.0))


def with_intervals(fit):
    return fit.mean, fit.interval()


def half(s):
    return 0.5


def normal_base(x):
    return -(x**2) / 2


def stein_risk(theta, se, x):
    design = eb.Normal(jnp.zeros(theta.shape[-1], theta.dtype), se=1.0)
    return eb.evaluate(eb.james_stein, design, theta, key=KEY, replicates=DRAWS).risk


def numpy_stein_risk(theta, se, x):
    rng = np.random.default_rng(0)
    draws = (theta + rng.standard_normal(theta.shape, theta.dtype) for _ in range(DRAWS))
    return sum((baselines.james_stein(y, 1) - theta) ** 2 for y in draws) / DRAWS


NORMAL, GAMMA, BETA = eb.NormalPrior(), eb.GammaPrior(), eb.BetaPrior()
INVERSE_GAMMA = eb.InverseGammaPrior()
VECTORS_BY_SCIPY = baselines.one_at_a_time(
    lambda y, cov, x: scipy_ml(y.astype(float), cov.astype(float))
)
FEATURES = {
    "reml": fitted(normal, NORMAL, "reml", baselines.reml, 0.01),
    "normal": fitted(normal, NORMAL, None, baselines.bayes, 0.01),
    "normal-intervals": fitted(
        normal, NORMAL, None, baselines.bayes_intervals, 0.01, with_intervals
    ),
    **{name: fitted(normal, NORMAL, name, baselines.reml, 0.4) for name in ("adm", "pm", "dl")},
    "tails": member(lambda fit: fit.sf(0.0), baselines.tails),
    "sample": member(lambda fit: fit.sample(KEY, 10), baselines.sample),
    "hyperparameters": member(lambda fit: fit.hyperparameters(), baselines.reml),
    "predict": rule(lambda data: eb.fit(data, NORMAL, method="reml").predict(data), baselines.reml),
    "own-likelihood": Feature(
        normal,
        lambda y, se, x: eb.fit(OwnNormal(y, se=se), NORMAL, method="ml"),
        baselines.own_likelihood,
        0.05,
    ),
    "poisson-ml": fitted(counts, GAMMA, "ml", baselines.negative_binomial, 0.01),
    "poisson": fitted(counts, GAMMA, None, baselines.negative_binomial, 0.2),
    "poisson-intervals": fitted(
        counts, GAMMA, None, baselines.negative_binomial, 0.2, with_intervals
    ),
    "binomial-ml": fitted(proportions, BETA, "ml", baselines.beta_binomial, 0.01),
    "binomial": fitted(proportions, BETA, None, baselines.beta_binomial, 0.2),
    "moments": fitted(variances, INVERSE_GAMMA, "moments", baselines.moderated_variances, 0.01),
    "variances": fitted(variances, INVERSE_GAMMA, None, baselines.moderated_variances, 0.4),
    "vectors": fitted(
        vectors,
        eb.MultivariateNormalPrior(),
        "ml",
        VECTORS_BY_SCIPY,
        0.01,
    ),
    "default": fitted(normal, eb.AdaptivePrior(), None, baselines.grid_mixture, 0.5),
    "default-counts": fitted(counts, eb.AdaptivePrior(), None, baselines.negative_binomial, 0.4),
    "trend": Feature(normal, trend, baselines.grid_mixture, 0.5, table=True),
    "student-t": Feature(normal, student, baselines.scale_mixture, 0.3, table=True),
    "clusters": Feature(normal, clustered, baselines.reml, 0.4),
    "lognormal": fitted(counts, NORMAL, None, baselines.negative_binomial, 0.3),
    "default-vectors": fitted(vectors, eb.AdaptivePrior(), None, VECTORS_BY_SCIPY, 0.5),
    "best": member(lambda fit: eb.best(fit, KEY, draws=DRAWS), baselines.sample)._replace(
        differentiable=False
    ),
    "contrast": member(
        lambda fit: eb.contrast(fit, KEY, 0, draws=DRAWS), baselines.sample
    )._replace(table=False),
    "robust-interval": member(eb.robust_interval, baselines.reml),
    "point-normal": fitted(
        normal, eb.PointNormalPrior(mean=0.0), None, baselines.point_normal, 0.3
    ),
    "scale-mixture": fitted(
        normal, eb.ScaleMixturePrior(mean=0.0), None, baselines.scale_mixture, 0.3
    ),
    "nonparametric": fitted(normal, eb.NonparametricPrior(), None, baselines.grid_mixture, 0.5),
    "log-spline": fitted(normal, eb.LogSplinePrior(), None, baselines.log_spline, 0.3),
    "own-prior": fitted(normal, LaplacePrior(), None, baselines.laplace_prior, 0.05),
    "discoveries": fitted(
        normal, NORMAL, "reml", baselines.discoveries, 0.01, eb.discoveries, differentiable=False
    ),
    "total": fitted(
        normal, NORMAL, "reml", baselines.total, 0.3, lambda fit: eb.total(fit, KEY, draws=DRAWS)
    ),
    "ranks": fitted(
        normal,
        NORMAL,
        "reml",
        baselines.ranks,
        0.2,
        lambda fit: eb.ranks(fit, KEY, draws=DRAWS),
        differentiable=False,
        random=True,
    ),
    "james-stein": rule(eb.james_stein, baselines.james_stein),
    "hudson-berger": rule(eb.hudson_berger, baselines.hudson_berger),
    "morris-minimax": rule(eb.morris_minimax, baselines.morris_minimax),
    "baranchik": rule(lambda data: eb.baranchik(data, half), baselines.james_stein, gap=0.2),
    "implied-variance": rule(eb.implied_variance, baselines.implied_variance, equal_normal),
    "strawderman": rule(eb.strawderman, baselines.strawderman),
    "compound-sign": rule(eb.compound_sign, baselines.compound_sign, differentiable=False),
    "robbins": rule(eb.robbins, baselines.robbins, equal_counts, 1.0),
    "tweedie": rule(eb.tweedie, baselines.lindsey, equal_normal, 0.7),
    "tweedie-natural": Feature(
        equal_normal,
        lambda y, se, x: eb.tweedie_natural(y, log_base=normal_base),
        baselines.lindsey,
        0.7,
    ),
    "missing-mass": Feature(species, lambda f, _, x: eb.missing_mass(f), baselines.missing_mass),
    "baranchik-r": Feature(
        variances,
        lambda s2, df, x: eb.baranchik_r(10 * s2, df),
        lambda s2, df, x: baselines.baranchik_r(10 * s2, df),
    ),
    "heterogeneity": Feature(
        normal,
        lambda y, se, x: eb.heterogeneity(eb.Normal(y, se=se), covariates=x),
        baselines.heterogeneity,
        covariates=True,
    ),
    "moderated-t": Feature(
        variances,
        lambda s2, df, x: eb.moderated_t(
            s2**0, eb.SampleVariance(s2, df=df), unscaled_se=1.0, covariates=x
        ),
        baselines.moderated_t,
        covariates=True,
    ),
    "species": Feature(species, lambda f, _, x: eb.unseen_species(f, 0.5), baselines.good_toulmin),
    "sure": rule(
        lambda data: eb.sure(eb.james_stein, data), baselines.sure, equal_normal, largest=10**5
    ),
    "evaluate": Feature(equal_normal, stein_risk, numpy_stein_risk, 0.5, random=True),
}
