"""The algebra of a conjugate likelihood and prior, for one dataset.

Every method takes `shift`, how far each unit's prior centre has moved on the link's scale, and
the spread. Unobserved units have no counts and no exposure, so they drop out by themselves.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta


class Pair(Pytree):
    """Units' data, and their priors' centres at a shift of 0."""

    @classmethod
    def of(cls, data: Any, centre: Array) -> Self:
        """The pair for cleaned data, with `centre` on the link's scale."""
        raise NotImplementedError

    @staticmethod
    def prior_shapes(centre: Array, spread: Array) -> LogGammaOrLogitBeta:
        """The prior on the link's scale."""
        raise NotImplementedError

    def log_marginal(self, shift: Array, spread: Array) -> Array:
        """Each unit's log marginal likelihood, less `constant`."""
        raise NotImplementedError

    def constant(self, data: Any) -> Array:
        """The part of the log marginal likelihood that depends on the data alone."""
        raise NotImplementedError

    def log_marginal_change(self, shift: Array, move: Array, spread: Array) -> Array:
        """How `log_marginal` changes with a move of the shift, up to a constant."""
        raise NotImplementedError

    change_needs_spread = True
    """Whether `change` has no derivatives at a spread of 0."""

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        """The first derivative of `log_marginal` in the shift, and minus the second."""
        raise NotImplementedError

    def link_variance(self, shift: Array, spread: Array) -> Array:
        """Roughly, the prior's variance on the link's scale."""
        raise NotImplementedError

    def link_noise(self, shift: Array) -> Array:
        """Roughly, each unit's sampling variance on the link's scale. A count's is at most 1."""
        raise NotImplementedError

    def finest_spread(self, shift: Array) -> Array:
        """The smallest spread that the data could tell from 0."""
        raise NotImplementedError

    def extreme(self) -> Array:
        """−1 or +1 if the likelihood is highest with every θ at that end of its range, else 0."""
        raise NotImplementedError

    def tail_power(self, coefficients: int) -> Array:
        """The power of a huge spread that the likelihood is proportional to."""
        raise NotImplementedError

    # The default hyperprior. `typical` is the average unit's shift.

    hyperprior_power = -2
    """The power of a huge spread that its density is proportional to."""

    slope_sd = 2.5
    """The prior sd of a whitened covariate's coefficient."""

    def log_spread_prior(self, typical: Array, spread: Array) -> Array:
        """The log density of the spread."""
        raise NotImplementedError

    def log_centre_prior(self, typical: Array) -> Array:
        """The log density of the intercept, on the link's scale."""
        raise NotImplementedError

    # The posterior. `anchor` is near its mean, so that ratios to it lose no digits.

    bounded = False
    """Whether θ's range is bounded, so that all its moments are finite."""

    def moments(self, shift: Array, spread: Array, anchor: Array) -> tuple[Array, Array]:
        """The mean and variance, in units of `anchor`, of θ or else of 1/θ."""
        raise NotImplementedError

    def unit(self, anchor: Array) -> Array:
        """The unit of θ in `summaries` and `shapes`."""
        return anchor

    def summaries(self, mean: Array, sd: Array, anchor: Array) -> tuple[Array, Array]:
        """θ's estimate and sd, from the averaged `moments`."""
        return mean, sd

    def shapes(self, shift: Array, spread: Array, anchor: Array) -> LogGammaOrLogitBeta:
        """The posterior on the link's scale, for a positive spread."""
        raise NotImplementedError

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        """The weight on the prior."""
        raise NotImplementedError


def moderate_exp(x: Array) -> Array:
    """exp(x), capped where its square would soon overflow."""
    return jnp.exp(jnp.minimum(x, 0.4 * jnp.log(jnp.finfo(x.dtype).max)))
