"""What comes from draws differs between float types, so `test_decisions.py` checks that."""

import jax

import jaxeb as eb
from features import Feature, masks, normal_inputs

Y, SE = normal_inputs()


def gain_of_the_calls(y, se, weights, where):
    fit = eb.fit(eb.Normal(y, se=se, where=where), eb.NormalPrior(mean=0.5, variance=4.0))
    return eb.total(
        fit, jax.random.key(0), weights=weights * eb.discoveries(fit).astype(y.dtype), draws=39
    ).estimate


FEATURES = {
    "discoveries and total": Feature(gain_of_the_calls, (Y, SE, SE[::-1].copy()), masks(), order=1)
}
