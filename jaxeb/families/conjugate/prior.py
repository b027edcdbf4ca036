"""A prior with a regression for its centre and one scalar spread."""

from typing import ClassVar, Self

from jax import Array

from jaxeb.families.conjugate.likelihood import Likelihood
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

    def named_coefficients(self, design: Design, natural: Array) -> dict[str, Array]:
        """The estimated intercept and coefficients, on the link's scale, as the prior's fields."""
        return design.named(natural)

    def with_coefficients(self, design: Design, natural: Array, units: Units) -> Self:
        """A copy with those fields filled in."""
        return self._replace(**self.named_coefficients(design, natural))
