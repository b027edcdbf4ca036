import jax
import numpy as np

import jaxeb as eb
from features import Feature, masks, normal_inputs

DATA, MASKS = normal_inputs(), masks()
X, OFFSET = np.random.default_rng(6).normal(size=(4, 8, 2)), np.linspace(0, 0.1, 32).reshape(4, 8)
SCALARS = np.array([0.5, 0.3, 1.5, 2.0])


def fit(y, se, where, prior=None, **options):
    return eb.fit(eb.Normal(y, se=se, where=where), prior or eb.NormalPrior(), **options)


def moments(**options):
    return lambda *data: ((result := fit(*data, **options)).mean, result.sd)


def everything(result):
    return (
        result.mean,
        result.sd,
        result.shrinkage,
        result.sf(0.3),
        result.log_marginal,
        result.prior,
    )


def regression(y, se, x, offset, where):
    result = fit(y, se, where, covariates=x, offset=offset, method="reml")
    new = result.predict(covariates=x[..., :2, :], offset=offset[..., :2])
    return everything(result), new.mean, new.sd


def given_fields(y, se, mean, variance, where):
    result = fit(y, se, where, eb.NormalPrior(mean=mean, variance=variance))
    return everything(result), result.interval(0.9), result.false_sign_rate


def hyperparameters(method):
    return lambda *data: fit(*data, method=method).hyperparameters()


FEATURES = {
    "bayes": Feature(
        lambda *data: (r := fit(*data), r.mean, r.sd, r.quantile(0.1))[1:], DATA, MASKS
    ),
    "bayes tails": Feature(lambda *data: everything(fit(*data))[2:], DATA, MASKS, order=1),
    "hyperprior": Feature(
        moments(hyperprior=jax.tree_util.Partial(lambda a: -a / 4)), DATA, MASKS, order=1
    ),
    "adm": Feature(moments(method="adm"), DATA, MASKS),
    "ml": Feature(moments(method="ml"), DATA, MASKS),
    "pm": Feature(moments(method="pm"), DATA, MASKS),
    "dl": Feature(moments(method="dl"), DATA, MASKS),
    "reml regression": Feature(regression, (*DATA, X, OFFSET), MASKS),
    "given fields": Feature(given_fields, (*DATA, SCALARS, SCALARS[::-1]), MASKS),
    "reml hyperparameters": Feature(hyperparameters("reml"), DATA, MASKS, order=1),
    "heterogeneity": Feature(
        lambda y, se, where: eb.heterogeneity(eb.Normal(y, se=se, where=where)), DATA, MASKS
    ),
}
