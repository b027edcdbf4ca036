"""Running means and their Monte Carlo errors, in fixed memory and accurate in float32."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.arrays import Shape


class Tally(Pytree):
    """One rule's replicates so far. Arrays have a row for each point of the sweep.

    The quantities lie side by side in the columns, which keeps the compiled code small.

    Attributes:
        count: The replicates that are in the sums.
        remainder: What rounding has dropped from `total`.
        spread: The root of the sum of squared deviations, since the sum itself might overflow.
        shapes: Each quantity's name, and its shape at one point.
    """

    count: Array
    failed: Array
    total: Array
    remainder: Array
    spread: Array
    shapes: tuple[tuple[str, Shape], ...] = static()

    @classmethod
    def of(cls, values: dict[str, Array], counts: Array, failed: Array) -> Self:
        """The tally of one block, from arrays with leading axes `(replicate, point)`."""
        number = lambda flags: jnp.sum(flags.astype(jnp.float32), axis=0).astype(jnp.int32)
        count = number(counts)
        sums = [_sums(x, counts, count) for x in values.values()]
        total, remainder, spread = (
            jnp.concatenate([x.reshape(len(count), -1) for x in parts], axis=1)
            for parts in zip(*sums, strict=True)
        )
        shapes = tuple((name, x.shape[2:]) for name, x in values.items())
        return cls(count, number(failed), total, remainder, spread, shapes)

    @property
    def _n(self) -> Array:
        return self.count[:, None].astype(self.total.dtype)

    @property
    def _mean(self) -> Array:
        return (self.total + self.remainder) / jnp.maximum(self._n, 1)

    def merged(self, other: Self) -> Self:
        """Knuth's two-sum for the totals, and Chan, Golub and LeVeque's update for the spreads."""
        total, dropped = _two_sum(self.total, other.total)
        # Handed back at once, the remainder stays too small for its own rounding to matter.
        total, remainder = _two_sum(total, self.remainder + other.remainder + dropped)
        weight = self._n * (other._n / jnp.maximum(self._n + other._n, 1))
        between = (other._mean - self._mean) * jnp.sqrt(weight)
        size = lax.stop_gradient(self.spread + other.spread + jnp.abs(between))
        unit = jnp.where(size > 0, size, 1)
        squares = (self.spread / unit) ** 2 + (other.spread / unit) ** 2 + (between / unit) ** 2
        return self._replace(
            count=self.count + other.count,
            failed=self.failed + other.failed,
            total=total,
            remainder=remainder,
            spread=unit * safe_sqrt(squares),
        )

    def estimates(self) -> dict[str, tuple[Array, Array]]:
        """Each quantity's mean and its standard error, or NaN where too few replicates counted."""
        n = self._n
        means = jnp.where(n > 0, self._mean, jnp.nan)
        errors = jnp.where(n > 1, self.spread / jnp.sqrt(jnp.maximum(n * (n - 1), 1)), jnp.nan)
        ends = np.cumsum([math.prod(shape) for _, shape in self.shapes])[:-1]
        columns = zip(
            self.shapes, jnp.split(means, ends, 1), jnp.split(errors, ends, 1), strict=True
        )
        return {
            name: (mean.reshape(-1, *shape), error.reshape(-1, *shape))
            for (name, shape), mean, error in columns
        }


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding dropped."""
    total = a + b
    kept = total - a
    dropped = (a - (total - kept)) + (b - kept)
    return total, lax.stop_gradient(jnp.where(jnp.isfinite(total), dropped, 0))


def _sums(values: Array, counts: Array, count: Array) -> tuple[Array, Array, Array]:
    """The total, what its rounding dropped, and the spread."""
    widened = lambda x: x.reshape(x.shape + (1,) * (values.ndim - 2))
    total = jnp.sum(jnp.where(widened(counts), values, 0), axis=0)
    mean = total / widened(jnp.maximum(count, 1)).astype(total.dtype)
    size = lax.stop_gradient(jnp.abs(mean))
    unit = jnp.where(size > jnp.finfo(size.dtype).tiny, size, 1)
    gaps = jnp.where(widened(counts), values - mean, 0)
    dropped = lax.stop_gradient(jnp.where(jnp.isfinite(total), jnp.sum(gaps, axis=0), 0))
    return total, dropped, unit * safe_sqrt(jnp.sum((gaps * (1 / unit)) ** 2, axis=0))
