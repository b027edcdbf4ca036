"""The terms of each unit's centre and scale, reduced to what a learner has to know.

A learner sees `covariates` and `scale_covariates` only if it must estimate their coefficients.
Terms with given coefficients reach it as known shifts, and a trend in precision as a last column.
"""

from collections.abc import Callable
from typing import Any, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import Link
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul

_FARTHEST = 4.0  # sds of log precision, beyond which a unit counts as no more extreme


class TermFields(TypedDict, total=False):
    """The fields that every prior for a scalar θ has."""

    coef: ArrayLike | None
    scale_coef: ArrayLike | None
    trend_coef: ArrayLike | None
    scale_trend_coef: ArrayLike | None
    cluster_variance: ArrayLike | None


TERM_FIELDS = tuple(TermFields.__annotations__)

# For the centre and for the scale: the units' columns and known part, and the prior's two fields.
_SIDES = (
    ("covariates", "explained", "coef", "trend_coef"),
    ("scale_covariates", "scale_offset", "scale_coef", "scale_trend_coef"),
)
COEFFICIENTS = tuple(name for side in _SIDES for name in side[2:])


class Terms(Pytree, stored_as="terms"):
    """One dataset's given coefficients, and how its precision is measured if it has a trend.

    Attributes:
        precisions: The typical log precision, and the least and greatest distances from it.
        base: What is added to every centre, and to every log scale.
    """

    coef: Array | None = None
    scale_coef: Array | None = None
    trend_coef: Array | None = None
    scale_trend_coef: Array | None = None
    precisions: Array | None = None
    base: Array | None = None

    @property
    def given(self) -> list[str]:
        """The names of the given coefficients."""
        return [name for name in COEFFICIENTS if getattr(self, name) is not None]

    def measured_on(self, units: Units) -> Self:
        """A copy with the `precisions` of one dataset's cleaned units."""
        weighting = units.weighting
        logs = jnp.where(weighting.used, units.data.log_precision, 0)
        # Measured from one of them, equal values are exactly 0.
        first = jnp.where(
            weighting.used.any(), jnp.max(logs, where=weighting.used, initial=-1e4), 0
        )
        logs -= first
        kept = logs
        for _ in range(4):
            typical = weighting.average(kept)
            reach = _FARTHEST * 1.25 * weighting.average(jnp.abs(kept - typical))
            kept = jnp.clip(logs, typical - reach, typical + reach)
        typical = weighting.average(kept)
        gaps = jnp.where(weighting.used, kept - typical, 0)
        # Smaller differences are rounding, as when each se was worked out alike.
        gaps = jnp.where(jnp.max(gaps) - jnp.min(gaps) > 1e-4, gaps, 0)
        return self._replace(precisions=jnp.stack([first + typical, gaps.min(), gaps.max()]))

    def trend_column(self, units: Units) -> Array:
        """Each unit's log precision less the typical one. An unobserved unit counts as typical."""
        assert self.precisions is not None
        typical, least, greatest = self.precisions
        gaps = units.data.log_precision - typical
        # Wider by a hair, so that the units at the ends keep their whole derivatives.
        gaps = jnp.clip(gaps, 1.0001 * least, 1.0001 * greatest)
        return jnp.where(units.data.observed, gaps, 0)

    def applied(self, units: Units, product: Callable[[Any, Any], Any] = matmul) -> Units:
        """Cleaned units, as a learner sees them. The host passes its own `product`."""
        trend = None if self.precisions is None else self.trend_column(units)[:, None]
        for side, (table, known, coef, trend_coef) in enumerate(_SIDES):
            parts, unknown = [], []
            for columns, name in ((getattr(units, table), coef), (trend, trend_coef)):
                if columns is not None and (values := getattr(self, name)) is not None:
                    parts.append(product(columns, values if values.ndim else values[None]))
                elif columns is not None:
                    unknown.append(columns)
            if parts and self.base is not None:
                parts.append(self.base[side])
            if (total := getattr(units, known)) is not None:
                parts.append(total)
            columns = jnp.concatenate(unknown, axis=1) if unknown else None
            total = sum(parts[1:], parts[0]) if parts else None
            units = units._replace(**{table: columns, known: total})
        return units

    def split(self, estimated: dict[str, Any]) -> dict[str, Any]:
        """A learner's estimates by field, with each trend's taken from the end of its vector."""
        fields = dict(estimated)
        for _, _, coef, trend_coef in _SIDES:
            if self.precisions is None or getattr(self, trend_coef) is not None:
                continue
            whole = fields.pop(coef)
            fields[trend_coef] = jax.tree.map(lambda x: x[-1], whole)
            if len(jax.tree.leaves(whole)[0]) > 1:
                fields[coef] = jax.tree.map(lambda x: x[:-1], whole)
        return fields


def split_base(shift: Array, log_scale: Array, link: Link) -> tuple[Array, Array]:
    """A move and a stretch, as the parts that a prior's fields can take, and its `_base`.

    A fit works at the average covariates, but reports its prior at covariates of 0. With years,
    say, that prior can lie where θ's own scale overflows.
    """
    most = np.array([np.inf if link.lowest < 0 else 8, 8], shift.dtype)
    whole = jnp.stack([shift, log_scale])
    held = jnp.clip(whole, -most, most)
    return held, whole - held
