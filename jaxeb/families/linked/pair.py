"""The algebra of a conjugate likelihood and prior, for one dataset.

Every method takes `shift`, how far each unit's prior centre has moved on the link's scale, and
the spread. A new pair needs the first four methods. The rest have defaults, which the built-in
pairs replace where they can be faster or keep more digits.
"""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.families.conjugate.likelihood import Node
from jaxeb.numerics.special import with_two_derivatives
from jaxeb.numerics.weighting import Weighting


class Pair(Pytree):
    """Units' data, and their priors' centres at a shift of 0."""

    bounded: ClassVar[bool] = False
    """Whether θ's range is bounded, so that all its moments are finite."""

    change_needs_spread: ClassVar[bool] = False
    """Whether `log_marginal_change` has no derivatives at a spread of 0."""

    hyperprior_power: ClassVar[int] = -2
    """The power of a huge spread that the default hyperprior is proportional to."""

    slope_sd: ClassVar[float] = 2.5
    """The prior sd of a whitened covariate's coefficient."""

    influence: ClassVar[float] = 0.0
    """The power of a large spread by which a node can count for more than its weight."""

    @classmethod
    def of(cls, data: Any, centre: Array, weighting: Weighting) -> Self:
        """The pair for cleaned data, with `centre` on the link's scale.

        An unobserved unit must have its prior as its posterior.
        """
        raise NotImplementedError

    def log_marginal(self, shift: Array, spread: Array) -> Array:
        """Each unit's log marginal likelihood, less `constant`. The spread may be 0."""
        raise NotImplementedError

    def moments(self, shift: Array, spread: Array, anchor: Array) -> tuple[Array, Array]:
        """The posterior mean and variance of θ, or else of 1/θ.

        They are in units of `anchor`, which is near that mean, so that no digits are lost.
        """
        raise NotImplementedError

    def shapes(self, shift: Array, spread: Array, anchor: Array) -> LogGammaOrLogitBeta:
        """The posterior of θ/`unit` on the link's scale, for a positive spread."""
        raise NotImplementedError

    # The likelihood.

    def constant(self, data: Any) -> Array | float:
        """The part of the log marginal likelihood that depends on the data alone."""
        return 0.0

    def log_marginal_change(self, shift: Array, move: Array, spread: Array) -> Array:
        """How `log_marginal` changes with a move of the shift, up to a constant."""
        return self.log_marginal(shift + move, spread)

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        """The first derivative of `log_marginal` in the shift, and minus the second."""
        _, slope, bend = with_two_derivatives(lambda x: self.log_marginal(x, spread), shift)
        return slope, -bend

    def link_variance(self, shift: Array, spread: Array) -> Array:
        """Roughly, the prior's variance on the link's scale."""
        return jnp.broadcast_to(spread, shift.shape)

    def link_noise(self, shift: Array) -> Array:
        """Roughly, each unit's sampling variance on the link's scale. A count's is at most 1."""
        return 1 / (1 + jnp.abs(self.derivatives(shift, jnp.zeros((), shift.dtype))[1]))

    def finest_spread(self, shift: Array) -> Array:
        """The smallest spread that the data could tell from 0."""
        return jnp.min(self.link_noise(shift))

    def extreme(self, weighting: Weighting) -> Array | float:
        """−1 or +1 if the likelihood is highest with every θ at that end of its range, else 0."""
        return 0.0

    def is_interior(self) -> Array | bool:
        """Which units rule out a huge spread, as a count of 0 does not."""
        return True

    def tail_power(self, weighting: Weighting, coefficients: int) -> Array:
        """The power of a huge spread that the likelihood is proportional to."""
        return -weighting.only(self.is_interior()).count(jnp.float32)

    def moment_node(self, likelihood: Any, spread: Array | None) -> Node:
        """As `Likelihood.moment_node`, for a prior that offers "moments"."""
        raise NotImplementedError

    # The default hyperprior. `typical` is the average unit's shift.

    def log_spread_prior(self, typical: Array, spread: Array) -> Array:
        """The log density of the spread."""
        return -2 * jnp.log1p(spread)

    def log_centre_prior(self, typical: Array) -> Array:
        """The log density of the intercept, on the link's scale."""
        return jnp.zeros_like(typical)

    # The posterior.

    def anchor(self, shift: Array, spread: Array) -> Array:
        """A constant near the first of `moments`."""
        mean = lax.stop_gradient(self.moments(shift, spread, jnp.ones_like(shift))[0])
        return jnp.where(mean > 0, jnp.minimum(mean, jnp.finfo(mean.dtype).max / 4), 1)

    def unit(self, anchor: Array) -> Array:
        """The unit of θ in `summaries` and `shapes`."""
        return anchor

    def summaries(self, mean: Array, sd: Array, anchor: Array) -> tuple[Array, Array]:
        """θ's estimate and sd, from the averaged `moments`."""
        return mean, sd

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        """The weight on the prior."""
        return 1 / (1 + self.link_variance(shift, spread) * (1 / self.link_noise(shift) - 1))
