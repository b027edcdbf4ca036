"""The units' posteriors under a mixture prior, worked out a block of units at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.distributions.base import Distribution
from jaxeb.distributions.links import IDENTITY, LOGIT
from jaxeb.distributions.tabulated import Tabulated
from jaxeb.families.mixture.components import Components, combine
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.normal.table import Table
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.blocks import block_elements, map_blocks


class MixturePosteriors(Distribution):
    """Posteriors that never hold more than a block of the components × units table.

    Attributes:
        centre_error: The variance of each component's estimated centre, in unit², if it has one.
        term_errors: For each unit, the variances of its estimated shift, in unit², and log scale.
    """

    components: Components
    weights: Array
    centre_error: Array | None
    units: Units
    term_errors: tuple[Array, Array] | None = None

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

    def _levers(self, block: Units, table: Table) -> tuple[Array, Array]:
        """How far each posterior mean moves, in units, with the unit's shift and its log scale."""
        placed, unit = self.components.placed(block), self.components.unit
        follows = jnp.where(placed.moving, table.on_prior, 0)
        pulled = jnp.where(placed.moving, table.means - placed.centres, 0) / unit
        return follows, jnp.clip(follows * (placed.levers + 2 * pulled), -1e6, 1e6)

    def _with_errors(self, block: Units, term_errors: Any) -> tuple[Array, Table]:
        """The posterior weights, and a table that counts the errors in the prior."""
        table, extra = self.table(block), list[Array]()
        if self.centre_error is not None and table.variances is not None:
            extra.append(table.on_prior**2 * self.centre_error)
        if term_errors is not None and table.variances is not None:
            levers = self._levers(block, table)
            extra += [x**2 * variance for x, variance in zip(levers, term_errors, strict=True)]
            # A scale that may be larger counts for more than one that may be smaller.
            grown, kept = jnp.expm1(2 * term_errors[1]), jnp.minimum(table.on_prior, 1)
            extra.append(table.variances * kept * grown / (1 + (1 - kept) * grown))
        if extra:
            total, unit = sum(extra[1:], extra[0]), self.components.unit
            is_linear = block.data.link is IDENTITY
            table = table.widened(total if is_linear else jnp.minimum(total, 1 / unit / unit))
        return combine(self.weights, table.log_likelihood)[0], table

    def _map(self, function: Callable[..., Any], *per_unit: Array) -> Any:
        """`function(shares, table, *per_unit)`, where shares are the posterior weights."""

        def on_block(block: tuple[Any, ...]) -> Any:
            shares, table = self._with_errors(*block[:2])
            return function(*table.flattened(shares), *block[2:])

        return map_blocks(on_block, (self.units, self.term_errors, *per_unit), self.rows)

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
            if table.scores is not None and table.masses is not None:
                theta, shares = table.narrowed().thetas(data.link, unit), shares * table.masses
            elif table.variances is None:
                theta = table.points
            else:
                return _moments(shares, table.means, unit, table.variances)
            if data.is_scale:
                theta = 1 / jnp.where(theta > 0, theta, jnp.inf)
            mean, sd = _moments(shares, theta, unit if data.link is IDENTITY else None)
            if table.added is not None:
                # The prior's errors widen a posterior, but on a curved link they must not move it.
                slopes, size = jnp.ones_like(unit), unit
                if data.link is not IDENTITY:
                    size = jnp.where(mean > 0, mean, 1)
                    slopes = theta * (1 - theta) if data.link is LOGIT else theta
                    slopes = jnp.minimum(unit * slopes / size, 1e15)
                added = jnp.sum(shares * slopes**2 * table.added, axis=(0, 1))
                sd = size * safe_sqrt((sd / size) ** 2 + added)
            return (1 / mean, sd / mean / mean) if data.is_scale else (mean, sd)

        return self._map(moments)

    def on_prior(self) -> Array:
        """The weight that each unit's mean puts on its components' centres."""
        return self._map(lambda shares, table: jnp.sum(shares * table.on_prior, axis=0))

    def tails_with_nulls(self, point: Array, is_null: Callable[..., Array]) -> Array:
        """P(θ ≤ point) and P(θ ≥ point), if some components count as point masses there.

        `is_null` picks them by their distances from it, their variances and the noise, in units.
        """

        def on_block(block: tuple[Units, Any, Array]) -> Array:
            (units, errors, point), unit = block, self.components.unit
            shares, table = self._with_errors(units, errors)
            placed, noise = self.components.placed(units), units.data.normal_approximation()[1]
            null = is_null((placed.points - point) / unit, placed.variances, (noise / unit) ** 2)
            if self.components.outliers is not None:
                null &= np.arange(len(null))[:, None] < len(null) - 1
            rest = self._tabulated(*table.flattened(jnp.where(null, 0, shares)))
            return (rest.both_tails(point) + jnp.sum(jnp.where(null, shares, 0), axis=0)).T

        return map_blocks(on_block, (self.units, self.term_errors, point), self.rows).T

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self._each(lambda block, x: block.tail(x, side, inclusive), x)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return self._each(lambda block: block.quantile(probability, side, near))

    def draws(self, keys: Array, weights: Array, moves: Moves | None = None) -> Array:
        """A draw for each key, from one table. `weights` has a row for each, or one for all."""

        def on_block(block: tuple[Units, Array, Any]) -> Array:
            units, place, own_moves = block
            table, levers = self.table(units), None
            ratios = self.likelihood_ratios(table)
            own = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, place[0])))(keys)
            chosen = _choose(own[:, 0], weights, ratios)
            if moves is not None:
                table, levers = self._shared_parts(units, table)
            has_parts = table.has_parts
            table = table._replace(scores=None, masses=table.masses if has_parts else None)

            def draw(key: Array, chosen: Array, moved: Any) -> Array:
                def pick(x: Array) -> Array:
                    x = jnp.broadcast_to(x, jnp.broadcast_shapes(jnp.shape(x), ratios.shape))
                    index = chosen.reshape((1,) * (x.ndim - 1) + chosen.shape)
                    return jnp.take_along_axis(x, index, -2, mode="clip")

                ratio, picked = jax.tree.map(pick, (ratios, table))
                if levers is not None:
                    move = self.components.unit * sum(
                        pick(x) * y for x, y in zip(levers, moved, strict=True)
                    )
                    means = picked.means + move
                    points = jnp.where(move == 0, picked.points, units.data.link.inverse(means))
                    picked = picked._replace(means=means, points=points)
                return self._tabulated(*picked.flattened(ratio)).sample(key)

            return jax.vmap(draw, (0, 0, 1))(own[:, 1], chosen, own_moves).T

        place = jnp.arange(self.units.data.shape[-1], dtype=jnp.uint32)
        return map_blocks(on_block, (self.units, place, moves), max(self.rows, 128)).T

    def _shared_parts(self, units: Units, table: Table) -> tuple[Table, tuple[Any, ...]]:
        """The table less the variance that a cluster's units share, and the lever of each move."""
        shift, scale = self._levers(units, table)
        centre = table.on_prior * (0 if self.centre_error is None else jnp.sqrt(self.centre_error))
        cluster = jnp.zeros_like(shift)
        if units.centre_variance is not None and table.variances is not None:
            variance = units.centre_variance / self.components.unit / self.components.unit
            left = jnp.maximum(1 - variance * table.bend, 1e-6)
            shared = jnp.minimum(shift**2 * variance / left, table.variances)
            cluster, table = safe_sqrt(shared), table._replace(variances=table.variances - shared)
        return table, (centre, shift, scale, cluster)


class Moves(NamedTuple):
    """The errors in each unit's prior, with a column for each draw.

    Attributes:
        centre: That of the prior's `mean`, in its sds.
        shift: That of the unit's shift, in units.
        log_scale: That of its log scale.
        cluster: That of its clusters' effects, in their sds.
    """

    centre: Array
    shift: Array
    log_scale: Array
    cluster: Array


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
