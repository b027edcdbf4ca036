import numpy as np
from jax.tree_util import Partial

import jaxeb as eb
from features import Feature, masks, normal_inputs

DATA, MASKS = normal_inputs(), masks()
TARGET = np.linspace(0.5, 1, 32).reshape(4, 8)
A = np.array([2.0, 0.5, 1.5, 2.4])


def saturating(knee, s):
    return s / (knee + s)


def closed_forms(y, se, target, where):
    data = eb.Normal(y, se=se, where=where)
    return (
        eb.james_stein(data, target=target),
        eb.hudson_berger(data, target=None),
        eb.morris_minimax(data, positive_part=False),
        eb.baranchik(data, Partial(saturating, 3.0)),
    )


def hierarchical(y, se, a, where):
    equal = eb.Normal(y, se=se[..., :1], where=where)
    return (
        eb.strawderman(eb.Normal(y, se=se, where=where), a=a, target=None),
        eb.implied_variance(equal, a=a),
    )


FEATURES = {
    "closed-form rules": Feature(closed_forms, (*DATA, TARGET), MASKS),
    "strawderman": Feature(hierarchical, (*DATA, A), MASKS),
    "baranchik_r": Feature(
        lambda s, p, a, where: eb.baranchik_r(s, p, a),
        (np.array([0.1, 4, 90, 30]), np.array([3.0, 5, 100, 10]), A),
    ),
}
