"""A prior with a regression for its centre and one scalar spread."""

from typing import ClassVar, Self

from jax import Array

from jaxeb.core.checks import Check
from jaxeb.families.conjugate.likelihood import Likelihood, WorkingModel
from jaxeb.model.predictor import Design
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units


class ConjugatePrior(Prior):
    """A prior with fields for its centre, `coef`, and a spread."""

    spread_name: ClassVar[str]

    def design(self) -> Design:
        """The given parts of the regression."""
        raise NotImplementedError

    def likelihood(self, units: Units) -> Likelihood:
        """The marginal likelihood of one dataset's cleaned units."""
        raise NotImplementedError

    def filled(self, model: WorkingModel, coef: Array, units: Units) -> Self:
        """A copy with its centre and `coef` filled in from working coefficients."""
        return self._replace(**model.fields(model.user_coefficients(coef)))

    def checks_on(self, units: Units) -> list[Check]:
        return [self.design().rank_check(units.for_learning())]
