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


FEATURES = {
    "default prior": Feature(default, (Y, SE), MASKS, order=1),
    "clusters and scales": Feature(clusters_and_scales, (Y, SE, X), MASKS, order=1),
    "lognormal": Feature(lognormal, (5 + 4 * Y**2, SE), MASKS, order=1),
    "default for vectors": Feature(
        vectors, (np.stack([Y, Y + X], -1), np.stack([SE, SE], -1)), MASKS, order=1
    ),
    "encode": Feature(lambda values, _: rows(values), (Y + 4 * (np.arange(8) // 3),), order=1),
}
