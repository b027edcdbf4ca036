import jax

import jaxeb as eb
from features import Feature, masks, normal_inputs


class Logistic(eb.Prior):
    scale: jax.Array | None
    field_domains = {"scale": "positive"}

    def log_density(self, theta):
        return jax.scipy.stats.logistic.logpdf(theta, -1, self.scale)


def moments(y, se, where):
    result = eb.fit(eb.Normal(y, se=se, where=where), Logistic())
    return result.mean, result.sd


FEATURES = {"custom prior": Feature(moments, normal_inputs(), masks(), order=1)}
