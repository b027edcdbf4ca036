"""The units' posteriors under a mixture prior, worked out a block of units at a time."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.distributions.base import Distribution
from jaxeb.distributions.links import IDENTITY
from jaxeb.families.mixture.components import Components, Table, combine
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.mixture.tabulated import Tabulated
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import normal_tail_and_density, safe_sqrt
from jaxeb.runtime.blocks import block_elements, map_blocks


class MixturePosteriors(Distribution):
    """Posteriors that never hold more than a block of the components × units table.

    Attributes:
        centre_error: The variance of each component's estimated centre, in unit², if it has one.
    """

    components: Components
    weights: Array
    centre_error: Array | None
    units: Units

    @classmethod
    def under(cls, prior: MixturePrior, unit: Array, units: Units) -> Self:
        """The posteriors if a filled-in prior were the truth."""
        components = prior.all_components(unit)
        return cls(components, components.shares(prior.proportions()), None, units)

    @property
    def rows(self) -> int:
        """How many values a unit's column of the table is computed from."""
        return len(self.weights) * self.components.depth(self.units.data)

    @property
    def tables_at_once(self) -> int:
        """How many whole tables make up a block."""
        return max(block_elements() // (self.rows * self.units.data.shape[-1]), 1)

    def table(self, block: Units) -> Table:
        """The table for some of the units."""
        return self.components.table(block, self.weights)

    def log_marginals(self) -> Array:
        """Each unit's log likelihood."""
        marginal = lambda block: combine(self.weights, self.table(block).log_likelihood)[1]
        return map_blocks(marginal, self.units, self.rows)

    def likelihood_ratios(self, table: Table) -> Array:
        """Each component's likelihood over the unit's marginal likelihood."""
        logs, weights = table.log_likelihood, self.weights[:, None]
        ratios = jnp.exp(jnp.minimum(logs - jnp.max(logs + jnp.log(weights), axis=0), 80))
        return ratios * (1 / jnp.sum(weights * ratios, axis=0))

    def _map(self, function: Callable[..., Any], *per_unit: Array) -> Any:
        """`function(shares, table, *per_unit)`, where shares are the posterior weights."""

        def on_block(block: tuple[Any, ...]) -> Any:
            table = self.table(block[0])
            if self.centre_error is not None and table.variances is not None:
                variances = table.variances + table.on_prior**2 * self.centre_error
                table = table._replace(variances=variances)
            return function(combine(self.weights, table.log_likelihood)[0], table, *block[1:])

        return map_blocks(on_block, (self.units, *per_unit), self.rows)

    def _tabulated(self, shares: Array, table: Table) -> Tabulated:
        parts = (table.points, table.means, table.variances, table.skews)
        return Tabulated(shares, *parts, self.components.unit, self.units.data.link)

    def _each(self, member: Callable[..., Any], *per_unit: Array) -> Any:
        on_block = lambda shares, table, *rest: member(self._tabulated(shares, table), *rest)
        return self._map(on_block, *per_unit)

    def with_error(self, variance: Array | None, follows_mean: Array | float) -> Self:
        """Count the error in the components' estimated `mean`.

        A point mass there would otherwise claim to know the sign of every null effect.
        """
        if variance is None:
            return self
        return self._replace(centre_error=self.per_row(follows_mean) * variance)

    def per_row(self, follows_mean: Array | float) -> Array:
        """A prior's `follows_mean` as a column of the table."""
        components = len(self.weights) - (self.components.outliers is not None)
        ones = jnp.ones(components, self.weights.dtype)
        return self.components.with_outliers(follows_mean * ones, 0)[:, None]

    def mean_and_sd(self) -> tuple[Array, Array]:
        data, unit = self.units.data, self.components.unit

        def moments(shares: Array, table: Table) -> tuple[Array, Array]:
            if table.nodes is not None and table.masses is not None:
                theta, shares = table.nodes, shares * table.masses
            elif table.variances is None:
                theta = table.points
            else:
                return _moments(shares, table.means, unit, table.variances)
            if not data.is_scale:
                return _moments(shares, theta, unit if data.link is IDENTITY else None)
            mean, sd = _moments(shares, 1 / jnp.where(theta > 0, theta, jnp.inf), None)
            return 1 / mean, sd / mean / mean

        return self._map(moments)

    def on_prior(self) -> Array:
        """The weight that each unit's mean puts on its components' centres."""
        return self._map(lambda shares, table: jnp.sum(shares * table.on_prior, axis=0))

    def wrong_signs(self) -> Array:
        """P(θ ≤ centre) and P(θ ≥ centre), for normal components around one centre.

        A component whose sd is at most half a unit's standard error counts as a point mass.
        """

        def on_block(shares: Array, table: Table) -> Array:
            assert table.variances is not None
            null = jnp.asarray(table.on_prior >= 0.8)
            z = (table.means - table.points[0]) / self.components.unit / jnp.sqrt(table.variances)
            tails = (jnp.where(null, 1, normal_tail_and_density(side * z)[0]) for side in (1, -1))
            return jnp.stack([jnp.sum(shares * tail, axis=0) for tail in tails], axis=1)

        return self._map(on_block).T

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self._each(lambda block, x: block.tail(x, side, inclusive), x)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return self._each(lambda block: block.quantile(probability, side, near))

    def sample(self, key: Array) -> Array:
        return self.draws(key[None], self.weights[None])[0]

    def draws(self, keys: Array, weights: Array) -> Array:
        """A draw for each key, from one table. `weights` has a row for each, or one for all."""

        def on_block(block: tuple[Units, Array]) -> Array:
            table = self.table(block[0])
            ratios = self.likelihood_ratios(table)
            own = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, block[1][0])))(keys)
            chosen = _choose(own[:, 0], weights, ratios)

            def draw(key: Array, chosen: Array) -> Array:
                pick = lambda x: jnp.take_along_axis(
                    jnp.broadcast_to(x, ratios.shape), chosen[None], 0, mode="clip"
                )
                parts = jax.tree.map(pick, (ratios, table._replace(nodes=None, masses=None)))
                return self._tabulated(*parts).sample(key)

            return jax.vmap(draw)(own[:, 1], chosen).T

        place = jnp.arange(self.units.data.shape[-1], dtype=jnp.uint32)
        return map_blocks(on_block, (self.units, place), max(self.rows, 128)).T


def _choose(keys: Array, weights: Array, ratios: Array) -> Array:
    """For each row of weights and each unit, a component with chance ∝ weight × ratio.

    One number holds what is left of a uniform level and, once that runs out, minus the choice.
    So the loop is one kernel, and never holds draws × components × units.
    """

    def spend(left: Array, row: tuple[Array, Array, Array]) -> tuple[Array, None]:
        mass = row[0][:, None] * row[1]
        return jnp.where(left >= mass, left - mass, jnp.where(left < 0, left, -row[2])), None

    luck = jax.vmap(lambda key: jax.random.uniform(key, ratios.shape[1:], ratios.dtype))(keys)
    rows = (weights.T, ratios, jnp.arange(1, len(ratios) + 1, dtype=ratios.dtype))
    left = lax.scan(spend, luck * matmul(weights, ratios), rows)[0]
    # If rounding leaves some over, any likely component will do.
    masses = weights[0][:, None] * ratios
    likely = jnp.max(jnp.where(masses >= jnp.mean(masses, axis=0) / 2, rows[2][:, None], 1), axis=0)
    return jnp.where(left < 0, -left, likely).astype(jnp.int32) - 1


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
