"""The units' posteriors under a mixture prior, worked out a block of units at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.blocks import map_blocks
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.posteriors.base import Distribution
from jaxeb.posteriors.links import IDENTITY
from jaxeb.posteriors.tabulated import Tabulated
from jaxeb.priors.kernels import Kernels, Table, combine
from jaxeb.priors.regression import Units


class MixturePosteriors(Distribution):
    """Posteriors that never hold more than a block of the components × units table.

    Attributes:
        centre_error: The variance of each component's estimated centre, in unit², if it has one.
    """

    kernels: Kernels
    weights: Array
    centre_error: Array | None
    units: Units

    def _map(self, function: Callable[..., Any], *per_unit: Array) -> Any:
        """`function(shares, table, *per_unit)`, where shares are the posterior weights."""

        def on_block(block: tuple[Any, ...]) -> Any:
            table = self.kernels.table(block[0])
            if self.centre_error is not None and table.variances is not None:
                variances = table.variances + table.on_prior**2 * self.centre_error
                table = table._replace(variances=variances)
            return function(combine(self.weights, table.log_likelihood)[0], table, *block[1:])

        rows = len(self.weights) * self.kernels.depth(self.units.data)
        return map_blocks(on_block, (self.units, *per_unit), rows)

    def _each(self, member: Callable[..., Any], *per_unit: Array) -> Any:
        def on_block(shares: Array, table: Table, *per_unit: Array) -> Any:
            parts = (table.points, table.means, table.variances, table.skews)
            return member(
                Tabulated(shares, *parts, self.kernels.unit, self.units.data.link), *per_unit
            )

        return self._map(on_block, *per_unit)

    def mean_and_sd(self) -> tuple[Array, Array]:
        data, unit = self.units.data, self.kernels.unit

        def moments(shares: Array, table: Table) -> tuple[Array, Array]:
            if table.nodes is not None and table.masses is not None:
                theta, shares = table.nodes, shares * table.masses
            elif table.variances is None:
                theta = table.points
            else:
                return _moments(shares, table.means, unit, table.variances)
            if not isinstance(data, SampleVariance):
                return _moments(shares, theta, unit if data.link is IDENTITY else None)
            mean, sd = _moments(shares, 1 / jnp.where(theta > 0, theta, jnp.inf), None)
            return 1 / mean, sd / mean / mean

        return self._map(moments)

    def on_prior(self) -> Array:
        """The weight that each unit's mean puts on its components' centres."""
        return self._map(lambda shares, table: jnp.sum(shares * table.on_prior, axis=0))

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self._each(lambda block, x: block.tail(x, side, inclusive), x)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return self._each(lambda block: block.quantile(probability, side, near))

    def sample(self, key: Array) -> Array:
        place = jnp.arange(self.units.data.shape[-1], dtype=jnp.uint32)
        return self._each(lambda block, i: block.sample(jax.random.fold_in(key, i[0])), place)


def _moments(
    shares: Array, values: Array, unit: Array | None, variances: Array | float = 0.0
) -> tuple[Array, Array]:
    """The mean and sd over all axes but the last. Without a `unit`, the mean is one."""
    total = lambda terms: jnp.sum(shares * terms, axis=tuple(range(shares.ndim - 1)))
    anchor = lax.stop_gradient(total(values))
    if unit is None:
        unit = jnp.where(anchor > jnp.finfo(anchor.dtype).tiny ** 0.75, anchor, 1)
    gaps = jnp.clip((values - anchor) * (1 / unit), -1e15, 1e15)
    shift = total(gaps)
    return anchor + unit * shift, unit * safe_sqrt(total(gaps**2 + variances) - shift**2)
