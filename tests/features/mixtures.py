import jax.numpy as jnp
import numpy as np

import jaxeb as eb
from features import Feature, masks, normal_inputs

DATA, MASKS = normal_inputs(), masks()
RNG = np.random.default_rng(7)
SPLINE = eb.LogSplinePrior(
    support=np.linspace(-8, 8, 12, dtype="float32"), basis_size=2, penalty=0.3
)
FREQUENCIES = RNG.uniform(0.9, 1.1, (4, 6)) * 80 / np.arange(1, 7) ** 1.5


def moments(prior, **options):
    def function(y, se, where):
        fit = eb.fit(eb.Normal(y, se=se, where=where), prior, **options)
        return fit.mean, fit.sd

    return function


def spike_and_slab(y, se, mean, where):
    fit = eb.fit(eb.Normal(y, se=se, where=where), eb.PointNormalPrior(mean=mean))
    return fit.mean, fit.quantile(0.1)


def heavy_tails(y):
    return -jnp.log1p(y**2)


def normal_base(x):
    return -(x**2) / 2


def direct_rules(y, where):
    data = eb.Normal(y, se=1.0, where=where)
    return eb.tweedie(data, log_density=heavy_tails), eb.compound_sign(data)


FEATURES = {
    "nonparametric": Feature(moments(eb.NonparametricPrior(size=12)), DATA, MASKS, order=1),
    "scale mixture": Feature(moments(eb.ScaleMixturePrior(size=5)), DATA, MASKS, order=1),
    "point normal": Feature(spike_and_slab, (*DATA, np.full(4, 0.5)), MASKS, order=1),
    "log spline": Feature(moments(SPLINE), DATA, MASKS, order=1),
    "tweedie and compound_sign": Feature(direct_rules, DATA[:1], MASKS),
    "robbins": Feature(
        lambda counts, where: eb.robbins(eb.Poisson(counts, where=where)),
        (np.abs(DATA[0]) + 0.5,),
        MASKS,
        order=1,
    ),
    "tweedie_natural": Feature(
        lambda x, _: eb.tweedie_natural(x, log_base=normal_base),
        (RNG.normal(0, 2, (4, 24)),),
        order=1,
    ),
    "species": Feature(
        lambda f, t, _: (eb.unseen_species(f, t), eb.missing_mass(f)),
        (FREQUENCIES, np.array([0.3, 0.9, 1.7, 3.1])),
        order=1,
    ),
}
