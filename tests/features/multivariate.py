import numpy as np

import jaxeb as eb
from features import Feature, masks

rng = np.random.default_rng(7)
# The second dataset is so tight in one coordinate that a plug-in covariance is singular.
Y = 0.7 + rng.normal(size=(4, 8, 2)) * np.array([[2.5, 2], [3, 0.1], [3, 4], [2, 2]])[:, None]
ROOTS = np.eye(2) + 0.2 * rng.normal(size=(4, 8, 2, 2))
MEAN, LOADING = rng.normal(size=(4, 2)), rng.normal(size=(4, 2, 1))


def fit(y, roots, where, prior=None, **options):
    data = eb.MultivariateNormal(y, cov=roots @ roots.mT, where=where)
    return eb.fit(data, prior or eb.MultivariateNormalPrior(), **options)


def moments(**options):
    return lambda *data: ((result := fit(*data, **options)).mean, result.sd, result.prior)


def given_singular(y, roots, mean, loading, where):
    result = fit(y, roots, where, eb.MultivariateNormalPrior(mean=mean, cov=loading * loading.mT))
    return result.mean, result.cov


FEATURES = {
    "multivariate": Feature(moments(), (Y, ROOTS), masks()),
    "multivariate ml": Feature(moments(method="ml"), (Y, ROOTS), masks(), order=1),
    "multivariate given": Feature(given_singular, (Y, ROOTS, MEAN, LOADING), masks(), order=1),
}
