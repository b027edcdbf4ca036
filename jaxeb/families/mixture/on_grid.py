"""Mixtures whose components lie along a grid."""

from collections.abc import Mapping
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.checks import Check
from jaxeb.core.pytree import static
from jaxeb.distributions.links import LINKS, Link
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.grids import ordered, support_grid
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.model.fields import NOT_NEGATIVE, declared, remembered_by_fit
from jaxeb.model.units import Units
from jaxeb.runtime.arrays import is_traced


class OnGrid(MixturePrior):
    """A mixture whose components lie along a `support`, each with the sd `bandwidth`."""

    support: Array | None = declared(ndim=1, length="size", estimated=False)
    bandwidth: Array | None = declared(NOT_NEGATIVE, estimated=False)
    _discrete: bool | None = static(default=None, init=False)  # set only inside `fit`

    _pivot: Array | None = remembered_by_fit()

    on_grid: ClassVar[bool] = True
    moving_fields: ClassVar[tuple[str, ...]] = ("support",)
    stretching_fields: ClassVar[Mapping[str, int]] = {"bandwidth": 1}

    def fixed_parts(self) -> tuple[bool, bool]:
        return (self.support is not None,) * 2

    def pivot(self, link: Link) -> Array | float:
        return 0.0 if self._pivot is None else self._pivot

    def checks_on(self, units: Units) -> list[Check]:
        low, high = units.data.link.lowest, units.data.link.highest
        message = f"θ for {type(units.data).__name__} data lies between {low:g} and {high:g}."
        if self.support is None:
            return []
        return [
            Check("support", (self.support >= low) & (self.support <= high), message, self.support)
        ]

    @property
    def typical_sd(self) -> Array:
        return self.given["bandwidth"]

    def matched_to(self, units: Units) -> Self:
        # Knowing that there is no smoothing spares its quadrature, and changes no result.
        known = self.bandwidth is not None and not is_traced(self.bandwidth)
        terms = units.covariates, units.scale_covariates, units.clusters, self._trend
        discrete = (
            known and not np.any(np.asarray(self.bandwidth)) and all(x is None for x in terms)
        )
        return super().matched_to(units)._replace(_discrete=discrete or None)

    def for_users(self) -> Self:
        return self._replace(_discrete=None)

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        if units.scale_offset is not None and self._pivot is None:
            pivot = pilot.centre
            if not self.unknown:
                pivot = units.data.link.clipped(jnp.sum(self.proportions() * self.given["support"]))
            self = self._replace(_pivot=pivot)
        if self.support is not None and self.bandwidth is not None:
            return self
        support, bandwidth, values = self.support, self.bandwidth, ordered(pilot)
        spacing = jnp.zeros_like(pilot.count)
        if support is None:
            support, spacing = support_grid(units, pilot, values, vars(self)["size"])
        if bandwidth is None:
            # Any narrower, and the prior would draw precise units towards the grid's points.
            bandwidth = jnp.maximum(self._smoothing(pilot, values), 0.6 * spacing)
        return self._replace(support=support, bandwidth=bandwidth)

    def with_outliers(self, tail: OutlierTail) -> Self:
        # A bandwidth of 0 asks for θ to lie on the grid.
        weight = jnp.where(self.given["bandwidth"] > 0, tail.weight, 0)
        return super().with_outliers(tail._replace(weight=weight))

    def _smoothing(self, pilot: PilotEstimates, values: Array) -> Array | float:
        """The default bandwidth on a fine enough grid, given the `ordered` estimates."""
        return 0.0

    def components(self, unit: Array) -> Components:
        variances = None if self._discrete else (self.given["bandwidth"][None] / unit) ** 2
        return Components(
            self.given["support"], variances, unit, pivot=self.pivot(LINKS[self._domain])
        )
