import numpy as np

import jaxeb as eb
from features import Feature, masks

rng = np.random.default_rng(7)
SIZES = rng.uniform(20, 40, (4, 8))
# The second dataset is so even that the estimated dispersion is 0.
COUNTS = SIZES * 0.3 * np.exp(rng.uniform(-1, 1, (4, 8)) * np.array([[1.1], [0.05], [1.1], [1.0]]))
DATA, MASKS = (COUNTS, SIZES), masks()
FIELDS = np.array([0.2, 0.3, 0.4, 0.5]), np.array([0.5, 0.01, 0.1, 1.0])


def poisson(counts, exposure, where, **options):
    result = eb.fit(eb.Poisson(counts, exposure=exposure, where=where), eb.GammaPrior(), **options)
    return result.mean, result.sd, result.log_marginal


def binomial_tails(successes, trials, mean, dispersion, where):
    data = eb.Binomial(successes, trials=trials, where=where)
    result = eb.fit(data, eb.BetaPrior(mean=mean, dispersion=dispersion))
    return result.mean, result.sd, result.sf(0.3), result.quantile(0.1), result.log_marginal


def moderated_t(s2, df, where):
    return eb.moderated_t(df / 10, eb.SampleVariance(s2, df=df, where=where), unscaled_se=0.5)


FEATURES = {
    "poisson bayes": Feature(lambda *data: poisson(*data)[0], DATA, MASKS, order=1),
    "poisson ml": Feature(lambda *data: poisson(*data, method="ml"), DATA, MASKS),
    "beta tails": Feature(binomial_tails, (*DATA, *FIELDS), MASKS, order=1),
    "moderated t": Feature(moderated_t, DATA, MASKS),
}
