"""Which code learns a prior from which data, and what it must remember."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.base import Distribution
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.prior import Prior
from jaxeb.model.terms import Terms
from jaxeb.model.units import Units
from jaxeb.numerics.optimise import Optimizer
from jaxeb.observations.base import Observation
from jaxeb.runtime.blocks import largest_array

type Intervals = dict[str, tuple[Array, Array, Array]]


class FittedPrior(Pytree):
    """One dataset's fitted prior, with its uncertainty. Its size does not depend on k.

    Every method takes cleaned units, which need not be the ones that it was learned from.

    Attributes:
        pooled: False if the prior says nothing, so that units keep their raw estimates.
        terms: What to apply to units before they are passed in, if anything.
    """

    pooled: Array
    terms: Terms | None = dataclasses.field(default=None, kw_only=True)

    values_per_draw: ClassVar[int] = 1
    """How many values one unit's draw is worked out from."""

    draws_at_once: ClassVar[int] = 1
    """The fewest draws to make together, if they share costly work."""

    @property
    def requested(self) -> Prior:
        """The prior as it was given, with the estimated fields still `None`."""
        raise NotImplementedError

    def prepared(self, units: Units) -> Units:
        """Cleaned units, as the other methods need them."""
        return units if self.terms is None else self.terms.applied(units)

    @property
    def needs_all_units(self) -> bool:
        """Whether, if it was learned from merged units, it must be `finished` on the real ones."""
        return False

    def finished(self, units: Units) -> tuple[FittedPrior, dict[str, Array], Array]:
        """A copy that has gone on to these units' peak, its changed fields, and if it got there."""
        raise NotImplementedError

    def cluster_effects(self, depth: int, tail: Array) -> tuple[Array, ...]:
        """One level's codes, and each cluster's estimate, sd, lower limit and upper limit."""
        raise NotImplementedError

    def centre(self, units: Units) -> Array:
        """The centre of each unit's prior."""
        raise NotImplementedError

    def posterior(self, units: Units) -> Distribution:
        """The marginal posterior of each unit."""
        raise NotImplementedError

    def posterior_and_centre(self, units: Units) -> tuple[Distribution, Array]:
        """Both, for a prior in which they share costly work."""
        return self.posterior(units), self.centre(units)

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

    def without_data(self) -> FittedPrior:
        """A copy that holds no unit's own values."""
        return self

    def for_draws(self, key: Array, training: Units) -> FittedPrior:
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
    """The user's settings, and the most units that a dataset may have."""

    hyperprior: Hyperprior | None
    optimizer: Optimizer | None
    length: int


class Learner:
    """Learns a kind of prior from a kind of data."""

    merges: ClassVar[bool] = False
    """Whether each unit costs so much that a long dataset's like units should be merged."""

    def takes(self, units: Units) -> bool:
        """Whether it can fit these units' terms. If not, the next learner for the pair is asked."""
        return True

    def methods(self, prior: Any) -> tuple[str, ...]:
        """The methods on offer, the default first."""
        return prior.methods

    def searches(self, prior: Any, units: Units, method: str) -> bool:
        """Whether it runs a search that a user's `optimizer` could take over."""
        return prior.estimates_anything(units)

    def learn(
        self, prior: Any, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, Prior, Array]:
        """What one dataset's units say about the prior, the prior filled in, and the status.

        The units are cleaned, and only those to learn from are observed.
        """
        raise NotImplementedError


_LEARNERS: list[tuple[type[Observation], type[Prior], Learner]] = []


def register(observation: type[Observation], prior: type[Prior], learner: Learner) -> None:
    """Have `learner` fit this pair, and its subclasses that keep the same densities.

    `Observation` stands for any data. With `Prior` too, this is the fallback. The first to
    be registered is asked first.
    """
    _LEARNERS.append((observation, prior, learner))


def learner_for(units: Units, prior: Prior) -> Learner:
    """The first learner for this pair that takes the units' terms, or else the fallback."""
    data = units.data
    for learner in registered(type(data), type(prior)):
        if learner.takes(units):
            return learner
    name, wanted = type(prior).__name__, prior.observation.__name__
    if not suits(data, prior):
        raise ValueError(
            f"`prior` is a {name}, which is for {wanted} data, but `data` is a "
            f"{type(data).__name__}."
        )
    if not prior.has_density:
        raise ValueError(
            f"A {name} needs the {wanted} likelihood, but `data` has its own `log_density`. "
            "Use `eb.NonparametricPrior()`."
        )
    if units.clusters is not None:
        raise ValueError(
            f"`clusters` needs a built-in prior, and for a {name} a built-in observation. With "
            "data of your own, leave `prior` out."
        )
    return next(learner for _, kind, learner in _LEARNERS if kind is Prior)


def suits(data: Observation, prior: Prior) -> bool:
    """Whether they belong together. Data that have priors of their own take no other's."""
    if isinstance(data, prior.observation) or registered(type(data), type(prior)):
        return True
    has_own = any(
        has_density_of(type(data), kind) for kind, *_ in _LEARNERS if kind is not Observation
    )
    return prior.has_density and data.domain == prior.domain and not has_own


def has_density_of(cls: Any, kind: Any) -> bool:
    """Whether `cls` is `kind`, or a subclass to which the same closed forms apply."""
    return issubclass(cls, kind) and cls.log_density is kind.log_density


def registered(data: type[Observation], prior: type[Prior]) -> list[Learner]:
    """The learners for a pair, in the order that they are asked."""
    return [
        learner
        for observation, kind, learner in _LEARNERS
        if kind is not Prior
        and has_density_of(prior, kind)
        and (observation is Observation or has_density_of(data, observation))
    ]
