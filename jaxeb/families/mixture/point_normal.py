"""The spike-and-slab prior: most effects are exactly 0, and the rest are normal."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.families.mixture.components import Components
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal


class PointNormalPrior(MixturePrior):
    """θ = 0 with probability `null_weight`, and otherwise N(mean, variance), for `Normal` data.

    A field left as `None` is estimated. A given field is fixed, and has one value per dataset.

    Args:
        null_weight: The share of units with no effect.
        mean: The mean of the other units' effects.
        variance: Their variance.

    Example:
        >>> import jaxeb as eb
        >>> prior = eb.PointNormalPrior(null_weight=0.9, mean=0.0, variance=9.0)
        >>> eb.fit(eb.Normal([1.0, 5.0], se=1.0), prior).false_sign_rate
        Array([9.5...e-01, 3.7...e-04], dtype=float32)
    """

    null_weight: Array | None
    mean: Array | None
    variance: Array | None

    observation: ClassVar[type[Observation]] = Normal
    estimable: ClassVar[tuple[str, ...]] = ("null_weight", "mean", "variance")
    field_ndim: ClassVar[Mapping[str, int]] = {"_outliers": 1}
    spans_the_data: ClassVar[bool] = False

    def __init__(
        self,
        *,
        null_weight: ArrayLike | None = None,
        mean: ArrayLike | None = None,
        variance: ArrayLike | None = None,
    ) -> None:
        self._store(null_weight=null_weight, mean=mean, variance=variance)

    def checks(self) -> list[Check]:
        share = self._check("null_weight", lambda x: (x >= 0) & (x <= 1), "it must be from 0 to 1.")
        return [*share, *self._check_finite("mean"), *self._check_spread("variance")]

    def components(self, unit: Array) -> Components:
        after_null = lambda x: jnp.pad(x[None], (1, 0))
        variance = self.given["variance"] / unit / unit
        return Components(after_null(self.given["mean"]), after_null(variance), unit)

    def proportions(self) -> Array:
        return jnp.stack([self.given["null_weight"], 1 - self.given["null_weight"]])

    def follows_mean(self) -> Array:
        return jnp.array([0, 1], self.given["mean"].dtype)

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array | float:
        total: Array | float = 0.0
        if method == "map" and "null_weight" in unknown:
            total += self.pseudo_units * jnp.mean(jnp.log(self.proportions()))
        if method == "map" and "variance" in unknown:
            # Near 0 this is Morris's adjustment, which keeps the slab from collapsing.
            variance = self.given["variance"] / unit / unit
            total += jnp.log(variance) - jnp.log1p(variance)
        return total

    def vague_precision(self, unit: Array, unknown: tuple[str, ...]) -> Array:
        spread = 1 + self.given["variance"] / unit / unit
        precisions = {"null_weight": 0.0, "mean": 0.25 / spread, "variance": 0.25}
        return jnp.array([precisions[name] for name in unknown], unit.dtype)
