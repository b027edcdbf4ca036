"""A prior that is symmetric and peaked, with tails of any weight: Stephens's adaptive shrinkage."""

from collections.abc import Mapping
from typing import ClassVar, Self

from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.core.pytree import static
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.grids import scale_grid
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.prior import FreeWeights
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal


class ScaleMixturePrior(FreeWeights):
    """θ ~ Σⱼ weightsⱼ · N(mean, scalesⱼ²), for `Normal` data whose effects may be sparse.

    A field left as `None` is estimated or chosen by rule.

    Args:
        mean: The common centre. ashr's prior has `mean=0.0`.
        scales: The components' standard deviations; 0 is a point mass. By default they are 0 and
            a geometric series from below the standard errors to beyond the data.
        weights: One per given scale. They are rescaled to sum to 1.
        size: The number of default scales, 20 unless stated.

    Example:
        >>> import jaxeb as eb
        >>> prior = eb.ScaleMixturePrior(mean=0.0, scales=[0.0, 3.0], weights=[0.9, 0.1])
        >>> eb.fit(eb.Normal([1.0, 5.0], se=1.0), prior).mean
        Array([0.04..., 4.49...], dtype=float32)
    """

    mean: Array | None
    scales: Array | None
    weights: Array | None
    size: int = static()

    observation: ClassVar[type[Observation]] = Normal
    field_ndim: ClassVar[Mapping[str, int]] = {"scales": 1, "weights": 1, "_outliers": 1}
    pseudo_units: ClassVar[float] = 5.0
    estimable: ClassVar[tuple[str, ...]] = ("mean", "weights")

    def __init__(
        self,
        *,
        mean: ArrayLike | None = None,
        scales: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        size: int | None = None,
    ) -> None:
        vars(self)["size"] = None
        self._store_with_grid(
            "scales", size, 20, "weights", mean=mean, scales=scales, weights=weights
        )
        self._require_one_weight_each("scales", self.size)

    def checks(self) -> list[Check]:
        return [*self._check_finite("mean"), *self._check_spread("scales"), *super().checks()]

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        if self.scales is not None:
            return self
        centre = pilot.densest() if self.mean is None else self.mean
        return self._replace(scales=scale_grid(pilot, centre, self.size))

    def components(self, unit: Array) -> Components:
        return Components(self.given["mean"][None], (self.given["scales"] / unit) ** 2, unit)
