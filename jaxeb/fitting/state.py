"""What a fit holds."""

from jax import Array

from jaxeb.core.pytree import Pytree, static
from jaxeb.model.learner import FittedPrior
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation


class FitState(Pytree):
    """The fields of `Fit`, which documents them, without its members."""

    mean: Array
    sd: Array
    status: Array
    prior: Prior
    method: str = static()
    _learned: FittedPrior
    _units: Units
    _training: Units | None = None  # set by `predict`, whose units are new

    @property
    def data(self) -> Observation:
        """The observation that the per-unit members describe."""
        return self._units.data
