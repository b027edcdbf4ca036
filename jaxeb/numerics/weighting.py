"""Sums over units, of which some are left out and each may stand for several."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import Pytree


class Weighting(Pytree):
    """Which entries of the last axis count, and how many times. Without `weights`, once each."""

    used: Array
    weights: Array | None = None

    def repeated(self, terms: Array) -> Array:
        """Each entry's term times its weight, for a sum that a matrix product makes."""
        return terms if self.weights is None else terms * self.weights

    def terms(self, values: Array) -> Array:
        """Each entry's share of their sum. An unused entry may hold anything."""
        return self.repeated(jnp.where(self.used, values, 0))

    def total(self, terms: Array) -> Array:
        """The sum. XLA's CPU code is faster for the `where` in it."""
        return jnp.sum(self.terms(terms), axis=-1)

    def counts(self, dtype: Any) -> Array:
        """How many units each entry adds."""
        return self.repeated(self.used.astype(dtype))

    def count(self, dtype: Any) -> Array:
        """How many units there are."""
        return jnp.sum(self.counts(dtype), axis=-1)

    def average(self, values: Array) -> Array:
        """The mean, or 0 if there are no units."""
        count = self.count(values.dtype)
        return self.total(values) / jnp.where(count > 0, count, 1)

    def only(self, keep: Array | bool) -> Self:
        """A copy that also leaves out the entries where `keep` is false."""
        return self._replace(used=self.used & keep)


def typical_se(se: Array, weighting: Weighting) -> Array:
    """A geometric mean that one unit which is all but exact, or all but useless, hardly moves."""
    logs = jnp.log(se)
    typical = weighting.average(logs)
    for _ in range(3):
        typical += weighting.average(jnp.clip(logs - typical, -3, 3))
    return jnp.exp(typical)
