"""What a fit remembers about the prior, whichever family and method it came from."""

import functools
from typing import ClassVar, NamedTuple, TypeAlias

import optax
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.base import Distribution
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.runtime.blocks import largest_array

Intervals: TypeAlias = dict[str, tuple[Array, Array, Array]]


class FittedPrior(Pytree):
    """One dataset's fitted prior, with its uncertainty. Its size does not depend on k.

    Every method takes cleaned units, which need not be the ones that it was learned from.

    Attributes:
        pooled: False if the prior says nothing, so that units keep their raw estimates.
    """

    pooled: Array

    values_per_draw: ClassVar[int] = 1
    """How many values one unit's draw is worked out from."""

    def centre(self, units: Units) -> Array:
        """The centre of each unit's prior."""
        raise NotImplementedError

    def posterior(self, units: Units) -> Distribution:
        """The marginal posterior of each unit."""
        raise NotImplementedError

    def wrong_signs(self, point: Array, units: Units) -> Array:
        """Each unit's chances of being wrongly called above `point`, and below it."""
        return self.posterior(units).both_tails(point)

    def cov(self, units: Units) -> Array:
        """The posterior covariance of each unit's θ, where that is a vector."""
        raise NotImplementedError

    def shrinkage(self, units: Units) -> Array:
        """Each unit's weight on the prior."""
        raise NotImplementedError

    def log_marginal(self, units: Units) -> Array:
        """Each observed unit's log likelihood under the prior at the peak."""
        raise NotImplementedError

    def sample(self, key: Array, units: Units) -> Array:
        """One joint draw of all the units' θ."""
        raise NotImplementedError

    def for_draws(self, key: Array, training: Units) -> "FittedPrior":
        """A copy to call `draws` on, if the prior's error is worked out only when it is needed."""
        return self

    def draws(self, keys: Array, units: Units) -> Array:
        """A joint draw for each key."""
        at_once = max(largest_array() // (self.values_per_draw * units.data.raw.size), 1)
        return lax.map(lambda key: self.sample(key, units), keys, batch_size=at_once)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        """The estimated fields, with intervals that leave out `tail` on each side."""
        raise NotImplementedError


class Options(NamedTuple):
    """The user's settings, and the length of the units' axis."""

    hyperprior: Hyperprior | None
    optimizer: optax.GradientTransformation | None
    length: int


@functools.singledispatch
def learn(
    prior: Prior, units: Units, method: str, options: Options
) -> tuple[FittedPrior, Prior, Array]:
    """What one dataset's cleaned units say about the prior, the prior filled in, and the status.

    Each kind of prior registers its own learner.
    """
    raise NotImplementedError(f"There is no way to fit a {type(prior).__name__}.")
