"""The prior that `fit` uses when it is given none."""

from jaxeb.families.mixture.adaptive import AdaptivePrior
from jaxeb.families.multivariate.prior import MultivariateNormalPrior
from jaxeb.model.prior import Prior
from jaxeb.observations.base import Observation


def default_prior(data: Observation) -> Prior:
    """The family that assumes least about these data."""
    return MultivariateNormalPrior() if data.event_ndim else AdaptivePrior()
