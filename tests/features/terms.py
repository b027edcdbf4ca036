import numpy as np

import jaxeb as eb
from features import Feature, masks, normal_inputs

(Y, SE), MASKS = normal_inputs(), masks()
X = np.random.default_rng(8).normal(size=(4, 8))
LABELS = np.array([0, 0, 0, 5, 5, 2, 2, 2])


def default(y, se, where):
    fit = eb.fit(eb.Normal(y, se=se, where=where))
    return fit.mean, fit.sd


def clusters_and_scales(y, se, z, where):
    data = eb.StudentT(y, se=se, df=8, where=where)
    return eb.fit(data, eb.NormalPrior(), clusters=LABELS, scale_offset=z / 4).mean


def lognormal(counts, exposure, where):
    data = eb.Poisson(counts, exposure=exposure, where=where)
    return eb.fit(data, eb.NormalPrior(), method="ml").mean


def vectors(y, se, where):
    return eb.fit(eb.MultivariateNormal(y, se=se, where=where)).mean


def rows(values):
    return eb.encode(values, np.array([0, 0, 0, 1, 1, 1, 3, 4]), size=5)


def mixture_with_terms(y, se, x, where):
    data = eb.Normal(y, se=se, where=where)
    prior = eb.ScaleMixturePrior(size=4)
    return eb.fit(data, prior, covariates=x[..., None], scale_offset=x / 4).mean


def robust_lifts(mean, sd, _):
    data = eb.effects.relative_lift(mean, sd, 4, control_mean=2, control_sd=1, control_n=9)
    return eb.robust_interval(eb.fit(data, eb.NormalPrior(mean=0.0, variance=0.1)))


FEATURES = {
    "mixture with terms": Feature(mixture_with_terms, (Y, SE, X), MASKS, order=1),
    "effects and robust intervals": Feature(robust_lifts, (Y, SE), order=1),
    "default prior": Feature(default, (Y, SE), MASKS, order=1),
    "clusters and scales": Feature(clusters_and_scales, (Y, SE, X), MASKS, order=1),
    "lognormal": Feature(lognormal, (5 + 4 * Y**2, SE), MASKS, order=1),
    "default for vectors": Feature(
        vectors, (np.stack([Y, Y + X], -1), np.stack([SE, SE], -1)), MASKS, order=1
    ),
    "encode": Feature(lambda values, _: rows(values), (Y + 4 * (np.arange(8) // 3),), order=1),
}
