"""A prior with a regression for its centre and one scalar spread."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxeb.core.checks import Check
from jaxeb.families.conjugate.likelihood import Likelihood, WorkingModel, log_reference_ratio
from jaxeb.model.predictor import Design
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation


class ConjugatePrior(Prior):
    """A prior with fields for its centre, `coef`, and a spread."""

    coef: Array | None

    spread_name: ClassVar[str]

    @property
    def spread(self) -> Array | None:
        """The field that measures how far the units differ, if it is given."""
        return getattr(self, self.spread_name)

    def searches(self, units: Units, method: str) -> bool:
        return self.spread is None and method not in ("pm", "dl", "moments")

    def design(self) -> Design:
        """The given parts of the regression."""
        raise NotImplementedError

    def likelihood(self, units: Units) -> Likelihood:
        """The marginal likelihood of one dataset's cleaned units."""
        raise NotImplementedError

    def filled(self, model: WorkingModel, coef: Array, units: Units) -> Self:
        """A copy with its centre and `coef` filled in from working coefficients."""
        return self._replace(**model.fields(model.user_coefficients(coef)))

    def checks(self) -> list[Check]:
        finite = "it must be finite. Leave it as None to have it estimated."
        positive = "it must be 0 or more. Leave it as None to have it estimated."
        return [
            Check(name, value >= 0, positive, value)
            if name == self.spread_name
            else Check(name, jnp.isfinite(value), finite, value)
            for name, value in self.given.items()
        ]

    def checks_on(self, units: Units) -> list[Check]:
        return [self.design().rank_check(units.for_learning())]

    def _suits_custom(self, data: Observation) -> bool:
        return data.is_custom and data.domain == self.domain

    @staticmethod
    def simple_hyperprior(spread: Array) -> Array:
        """The default log density of the spread, for a likelihood of the user's own."""
        return jnp.zeros_like(spread)

    @staticmethod
    def simple_reference_ratio(spread: Array, noise: Array, used: Array) -> Array:
        """`Likelihood.log_reference_ratio` for that density, given the sampling variances."""
        return log_reference_ratio(noise, spread, used, False)
