"""The components of a mixture prior, and what each of them implies for each unit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import IDENTITY
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.normal.table import (
    IMPOSSIBLE,
    Table,
    by_quadrature,
    closed_form,
    depth,
    has_closed_form,
    noisiest,
)
from jaxeb.model.predictor import shift, stretch
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.base import Observation
from jaxeb.runtime.loops import select

WIDEST_ON_LINK = 2.0
"""A larger sd on a log scale would give a rate with few data a huge mean."""


class Placed(NamedTuple):
    """The components, moved and stretched for each unit. Entries broadcast to `(m, k)`.

    Attributes:
        points: Their centres, on the scale of θ.
        centres: The same on the link scale.
        variances: In unit², with the units' `centre_variance`.
        own_variances: Without it.
        levers: How far each is from the unit's pivot, in units.
        inside: Which are not at an end of θ's range.
        moving: Which follow the unit's centre.
    """

    points: Array
    centres: Array
    variances: Array
    own_variances: Array
    levers: Array
    inside: Array
    moving: Array


class Components(Pytree):
    """Components that are normal on the link scale. Each field has length m or 1.

    Attributes:
        points: Their centres, on the scale of θ.
        variances: In `unit`², and 0 for a point mass. None if all are known to be point masses.
        unit: A typical standard error on the link scale. In it, squares don't overflow.
        outliers: If given, it is one more component, and the table's last row.
        pivot: The point on the link scale about which a unit's scale stretches them.
        pinned: Which of them ignore all but a unit's `offset`, if any do.
    """

    points: Array
    variances: Array | None
    unit: Array
    outliers: OutlierTail | None = None
    pivot: Array | float = 0.0
    pinned: Array | None = None

    def with_outliers(self, values: Array, last: Array | float) -> Array:
        """Values for the components, along the last axis, and `last` for the outliers' row."""
        if self.outliers is None:
            return values
        return jnp.concatenate([values, jnp.full_like(values[..., :1], last)], axis=-1)

    def shares(self, proportions: Array) -> Array:
        """Each row's prior weight, given the components' proportions."""
        faint = 0.0 if self.outliers is None else self.outliers.weight
        return self.with_outliers((1 - faint) * proportions, faint)

    def depth(self, data: Observation) -> int:
        """How many values each entry of a table is computed from."""
        return 1 if self.variances is None else depth(data)

    def _column(self, values: Array, last: float) -> Array:
        """Values for the components as a column of the table."""
        if self.outliers is not None:
            size = max(len(self.points), len(self.variances))  # type: ignore[arg-type]
            values = self.with_outliers(jnp.broadcast_to(values, size), last)
        return values[:, None]

    def placed(self, units: Units) -> Placed:
        """Where the components are for each of these cleaned units."""
        link, zero = units.data.link, jnp.zeros(1, units.data.dtype)
        points = self._column(self.points, 0.5)
        variances = self._column(zero if self.variances is None else self.variances, 0.5)
        centres, inside = link.clipped(points), (points > link.lowest) & (points < link.highest)
        moving = inside & (self._column(self.unpinned, 0) > 0)
        levers, moved, scale = centres - self.pivot, shift(units), stretch(units)
        if scale is not None:
            stretched, own = scale * levers, variances
            variances = own * scale**2
            if link is not IDENTITY:
                reach = jnp.maximum(jnp.abs(levers), 5 * WIDEST_ON_LINK)
                stretched = jnp.clip(stretched, -reach, reach)
                variances = jnp.minimum(
                    variances, jnp.maximum(own, (WIDEST_ON_LINK / self.unit) ** 2)
                )
            moved, levers = stretched - levers + (0 if moved is None else moved), stretched
        if moved is not None:
            centres += jnp.where(
                moving, moved, inside * (0 if units.offset is None else units.offset)
            )
            points = jnp.where(inside, link.inverse(jnp.where(inside, centres, 0)), points)
        total = variances
        if units.centre_variance is not None:
            total += jnp.where(moving, units.centre_variance / self.unit / self.unit, 0)
        levers = jnp.where(moving, levers / self.unit, 0)
        return Placed(points, centres, total, variances, levers, inside, moving)

    @property
    def unpinned(self) -> Array:
        """1 for each component that follows a unit's centre, and 0 for the pinned ones."""
        ones = jnp.ones_like(self.points)
        return ones if self.pinned is None else jnp.where(self.pinned, 0, ones)

    def table(self, units: Units, weights: Array | None = None) -> Table:
        """The table for cleaned units.

        An entry may be rough if it is negligible beside another of its unit, under `weights` that
        are equal unless given.
        """
        data, link = units.data, units.data.link
        points, centres, variances, _, _, inside, _ = self.placed(units)
        extra: Array | float = 0.0
        if self.outliers is not None:
            last = jnp.arange(len(points))[:, None] == len(points) - 1
            centre, sd, log_weight = self.outliers.stand_in(units, self.unit, noisiest(data))
            centres, points = select(last, (centre, link.inverse(centre)), (centres, points))
            variances = jnp.where(last, (sd / self.unit) ** 2, variances)
            extra = jnp.where(last, jnp.where(data.used_in_fit, log_weight, IMPOSSIBLE), 0)
        if has_closed_form(data) and (self.variances is not None or depth(data) == 1):
            table = closed_form(data, points, variances, self.unit)
            if self.variances is None:
                table = Table(table.log_likelihood, points, centres)
        elif self.variances is None:
            table = Table(data.log_density(points), points, centres)
        else:
            sd = jnp.where(inside, safe_sqrt(variances), 0)
            weights = jnp.ones(1, data.dtype) if weights is None else weights
            log_weights = jnp.log(lax.stop_gradient(weights))[:, None] + extra
            table = by_quadrature(data, points, centres, sd, self.unit, log_weights)
        logs = jnp.where(data.observed, table.log_likelihood, 0) + extra
        return table._replace(log_likelihood=jnp.where(logs < IMPOSSIBLE, IMPOSSIBLE, logs))


def combine(weights: Array, log_likelihood: Array) -> tuple[Array, Array]:
    """Each unit's posterior weights, and its log marginal likelihood.

    Their derivatives are right at a weight of 0 too.
    """
    weights, used = weights[:, None], weights[:, None] > 0
    logs = log_likelihood + jnp.where(used, jnp.log(jnp.where(used, weights, 1)), -jnp.inf)
    top = lax.stop_gradient(jnp.max(logs, axis=0))
    ratios = jnp.exp(jnp.minimum(log_likelihood - top, jnp.where(used, 85, 20)))
    terms = weights * ratios
    total = jnp.sum(terms, axis=0)
    # As a product of matrices, the Hessian in many weights needs no table for each of them.
    marginal = matmul(weights.T, ratios)[0] if len(weights) > 4 else total
    return terms * (1 / total), top + jnp.log(marginal)
