"""What a fit holds."""

from jax import Array

from jaxeb.core.pytree import Pytree, static
from jaxeb.fitting.learned import Learned
from jaxeb.observations.base import Observation
from jaxeb.priors.base import Prior
from jaxeb.priors.regression import Units


class FitState(Pytree):
    """The fields of `Fit`, which documents them, without its members."""

    mean: Array
    sd: Array
    status: Array
    prior: Prior
    method: str = static()
    _learned: Learned
    _units: Units
    _training: Units | None = None  # set by `predict`, whose units are new

    @property
    def data(self) -> Observation:
        """The observation that the per-unit members describe."""
        return self._units.data
