import numpy as np

import jaxeb as eb
from features import Feature, masks

rng = np.random.default_rng(7)
# The second dataset is so tight in one coordinate that a plug-in covariance is singular.
Y = 0.7 + rng.normal(size=(4, 8, 2)) * np.array([[2.5, 2], [3, 0.1], [3, 4], [2, 2]])[:, None]
ROOTS = np.eye(2) + 0.2 * rng.normal(size=(4, 8, 2, 2))
MEAN = 0.7 + 0.1 * rng.normal(size=(4, 2))


def fit(y, roots, where, prior=None, **options):
    data = eb.MultivariateNormal(y, cov=roots @ roots.mT, where=where)
    return eb.fit(data, prior or eb.MultivariateNormalPrior(), **options)


def default(*data):
    result = fit(*data)
    return result.mean, result.sd, result.prior


def ml_around(y, roots, mean, where):
    result = fit(y, roots, where, eb.MultivariateNormalPrior(mean=mean), method="ml")
    return result.mean, result.sd


FEATURES = {
    "multivariate": Feature(default, (Y, ROOTS), masks()),
    "multivariate ml": Feature(ml_around, (Y, ROOTS, MEAN), masks(), order=1),
}
