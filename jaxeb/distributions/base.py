"""The interface of a distribution of θ, and the ways to wrap one."""

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.runtime.arrays import lengthened
from jaxeb.runtime.loops import batch_max, select


class Distribution(Pytree):
    """The marginal distribution of each unit's θ, for one dataset.

    `side` is −1 for the lower tail and +1 for the upper. Each tail is computed in its own right,
    never as one minus the other.
    """

    def mean_and_sd(self) -> tuple[Array, Array]:
        """The point estimate and its standard deviation."""
        raise NotImplementedError

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        """The probability beyond `x`; `inclusive` counts a point mass at `x` too."""
        raise NotImplementedError

    def both_tails(self, x: Array) -> Array:
        """P(θ ≤ x) and P(θ ≥ x)."""
        return lax.map(lambda side: self.tail(x, side, True), jnp.array([-1, 1], x.dtype))

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        """The point with `probability` ≤ 1/2 beyond it. `near` is a rough mean and sd."""
        raise NotImplementedError

    def sample(self, key: Array) -> Array:
        """One independent draw for each unit."""
        raise NotImplementedError


class Component(Distribution):
    """A distribution that can be part of a `Mixture`."""

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""
        raise NotImplementedError

    def tail_and_density(self, x: Array, side: Array | int) -> tuple[Array, Array, Array]:
        """The probability beyond `x`, the density at `x`, and the density's slope."""
        raise NotImplementedError

    def rough_quantile(self, score: Array, near: tuple[Array, Array]) -> tuple[Array, Array]:
        """A guess at the quantile with this normal score, and the scale of its error.

        It is for a mixture of distributions like this one, with the mean and sd `near`.
        """
        mean, sd = select(near[1] < jnp.inf, near, self.mean_and_sd())
        return mean + score * sd, sd


class Affine(Distribution):
    """The distribution of origin + unit·z.

    Working near each unit's own estimate, in units of order 1, keeps float32 accurate.
    """

    standard: Distribution
    origin: Array
    unit: Array

    def mean_and_sd(self) -> tuple[Array, Array]:
        mean, sd = self.standard.mean_and_sd()
        return self.origin + self.unit * mean, _scaled(sd, self.unit)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self.standard.tail(_scaled(x - self.origin, 1 / self.unit), side, inclusive)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        near = ((near[0] - self.origin) / self.unit, near[1] / self.unit)
        return self.origin + _scaled(self.standard.quantile(probability, side, near), self.unit)

    def sample(self, key: Array) -> Array:
        return self.origin + self.unit * self.standard.sample(key)


def _scaled(x: Array, factor: Array) -> Array:
    """x·factor, with no NaN in the derivative where x is infinite."""
    infinite = jnp.isinf(x)
    return jnp.where(infinite, x, jnp.where(infinite, 0, x) * factor)


class Either(Distribution):
    """`first` for the units where `flag` holds, and `second` for the others."""

    flag: Array
    first: Distribution
    second: Distribution

    def mean_and_sd(self) -> tuple[Array, Array]:
        return select(self.flag, self.first.mean_and_sd(), self.second.mean_and_sd())

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return select(self.flag, *(d.tail(x, side, inclusive) for d in (self.first, self.second)))

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        first = self.first.quantile(probability, side, near)
        # The second is seldom wanted, and may cost a search.
        either = lambda: select(self.flag, first, self.second.quantile(probability, side, near))
        return lax.cond(batch_max(~jnp.all(self.flag)), either, lambda: first)


class Unpadded(Distribution):
    """The first `count` of a distribution's `length` units."""

    whole: Distribution
    count: int = static()
    length: int = static()

    def mean_and_sd(self) -> tuple[Array, Array]:
        mean, sd = self.whole.mean_and_sd()
        return mean[: self.count], sd[: self.count]

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self.whole.tail(lengthened(x, self.length), side, inclusive)[: self.count]

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        # An infinite sd has the others start from their own moments.
        added = [(0, self.length - self.count)] + [(0, 0)] * (near[1].ndim - 1)
        near = lengthened(near[0], self.length), jnp.pad(near[1], added, constant_values=jnp.inf)
        return self.whole.quantile(probability, side, near)[: self.count]


class Flat(Distribution):
    """No knowledge at all: the limit of ever wider distributions around `centre`."""

    centre: Array

    def mean_and_sd(self) -> tuple[Array, Array]:
        return self.centre, jnp.full_like(self.centre, jnp.inf)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return jnp.where(jnp.isinf(x), side * x < 0, jnp.full_like(self.centre, 0.5))

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return jnp.where(probability == 0.5, self.centre, side * jnp.inf)
