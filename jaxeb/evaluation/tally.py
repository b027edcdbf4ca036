"""Running means and their Monte Carlo errors, in fixed memory and accurate in float32."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.numerics.special import safe_sqrt


class Moments(Pytree):
    """One quantity, summed over the replicates that count.

    Attributes:
        remainder: What rounding has dropped from `total`.
        spread: The root of the sum of squared deviations, since the sum itself might overflow.
    """

    total: Array
    remainder: Array
    spread: Array

    @classmethod
    def of(cls, values: Array, counts: Array, count: Array) -> Self:
        """Sum over the first axis, where `counts` holds. That is at `count` places."""
        counts = _leading(counts, values)
        total = jnp.sum(jnp.where(counts, values, 0), axis=0)
        mean = total / _divisor(count, total)
        unit = lax.stop_gradient(jnp.where(jnp.abs(mean) > 1e-30, jnp.abs(mean), 1))
        squares = jnp.sum(jnp.where(counts, ((values - mean) * (1 / unit)) ** 2, 0), axis=0)
        return cls(total, jnp.zeros_like(total), unit * safe_sqrt(squares))

    def mean(self, count: Array) -> Array:
        """The mean of `count` values, or 0 of none."""
        return (self.total + self.remainder) / _divisor(count, self.total)

    def error(self, count: Array) -> Array:
        """The standard error of that mean."""
        n, df = _divisor(count, self.total), _divisor(count - 1, self.total)
        return self.spread / jnp.sqrt(n * df)

    def merged(self, count: Array, other: Self, other_count: Array) -> Self:
        """Knuth's two-sum for the totals, and Chan, Golub and LeVeque's update for the spreads."""
        total = self.total + other.total
        kept = total - self.total
        dropped = lax.stop_gradient((self.total - (total - kept)) + (other.total - kept))
        remainder = self.remainder + other.remainder + jnp.where(jnp.isfinite(total), dropped, 0)
        share = _leading(other_count, total).astype(total.dtype) / _divisor(
            count + other_count, total
        )
        between = (other.mean(other_count) - self.mean(count)) * jnp.sqrt(
            _leading(count, total).astype(total.dtype) * share
        )
        return type(self)(total, remainder, _norm(self.spread, other.spread, between))


class Tally(Pytree):
    """One rule's replicates so far, at each point of the sweep."""

    count: Array
    failed: Array
    moments: dict[str, Moments]

    @classmethod
    def of(cls, values: dict[str, Array], counts: Array, failed: Array) -> Self:
        """The tally of one block, whose first axis is its replicates."""
        number = lambda flags: jnp.sum(flags.astype(jnp.float32), axis=0).astype(jnp.int32)
        count = number(counts)
        moments = {name: Moments.of(x, counts, count) for name, x in values.items()}
        return cls(count, number(failed), moments)

    def merged(self, other: Self) -> Self:
        """The tally of both sets of replicates."""
        moments = {
            name: own.merged(self.count, other.moments[name], other.count)
            for name, own in self.moments.items()
        }
        return type(self)(self.count + other.count, self.failed + other.failed, moments)

    def estimate(self, name: str) -> tuple[Array, Array]:
        """A quantity's mean and its standard error, or NaN where too few replicates counted."""
        moments = self.moments[name]
        count = _leading(self.count, moments.total)
        return (
            jnp.where(count > 0, moments.mean(self.count), jnp.nan),
            jnp.where(count > 1, moments.error(self.count), jnp.nan),
        )


def _leading(x: Array, like: Array) -> Array:
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def _divisor(count: Array, like: Array) -> Array:
    return _leading(jnp.maximum(count, 1), like).astype(like.dtype)


def _norm(*terms: Array) -> Array:
    size = lax.stop_gradient(sum(jnp.abs(term) for term in terms))
    unit = jnp.where(size > 0, size, 1)
    return unit * safe_sqrt(jnp.asarray(sum((term / unit) ** 2 for term in terms)))
