"""Mixtures whose weights may be any point of the simplex."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.checks import Check
from jaxeb.families.mixture.objective import MixtureObjective
from jaxeb.families.mixture.prior import MixturePrior, Peak
from jaxeb.model.fields import NOT_NEGATIVE, SHARE_AXIS, declared
from jaxeb.numerics.simplex import mixture_weights


def declared_weights() -> Any:
    """Declare the field `weights` of a `FreeWeights`."""
    return declared(NOT_NEGATIVE, axis=SHARE_AXIS, ndim=1, length="size")


class FreeWeights(MixturePrior):
    """A mixture whose field `weights` may be any point of the simplex."""

    has_own_solver: ClassVar[bool] = True

    def find_peak(self, objective: MixtureObjective, optimizer: Any) -> Peak:
        weights, converged = best_weights(self, objective)
        return Peak(weights, weights > 0, converged)

    def proportions(self) -> Array:
        weights = self.given["weights"]
        return weights / jnp.sum(weights)

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array | float:
        if method != "map" or "weights" not in unknown:
            return 0.0
        return jnp.sum(self.pseudo_counts(unit.dtype) * jnp.log(self.proportions()))

    def pseudo_counts(self, dtype: Any) -> np.ndarray:
        """Each component's share of `pseudo_units`."""
        size = vars(self)["size"]
        return np.full(size, self.pseudo_units / size, dtype)

    def handicaps(self) -> Array | float:
        """What multiplies each component's likelihood while the weights are learned."""
        return 1.0

    def _require_one_weight_each(self, grid_name: str, size: int) -> None:
        weights = self.given.get("weights")
        if weights is not None and weights.shape[-1:] != (size,):
            raise ValueError(
                f"`weights` has shape {weights.shape}. Give one for each of the {size} "
                f"values of `{grid_name}`."
            )

    def checks(self) -> list[Check]:
        weights = vars(self)["weights"]
        if weights is None:
            return super().checks()
        positive = jnp.sum(jnp.atleast_1d(weights), axis=-1) > 0
        return [*super().checks(), Check("weights", positive, "they can't all be 0.")]


def best_weights(
    prior: Any, objective: MixtureObjective, start: Array | None = None
) -> tuple[Array, Array]:
    """The best weights when all else is known, and whether their optimality gap was met."""
    units, components = objective.units, prior.components(objective.coordinates.unit)
    handicaps = prior.handicaps() * jnp.ones(1, units.data.dtype)
    solution = mixture_weights(
        lambda block: components.table(block).log_likelihood + jnp.log(handicaps)[:, None],
        units,
        units.weighting.counts(units.data.dtype),
        prior.size,
        prior.pseudo_counts(handicaps.dtype) if objective.method == "map" else None,
        start,
    )
    weights = solution.weights * handicaps
    return weights / jnp.sum(weights), solution.converged
