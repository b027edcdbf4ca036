"""A mixture prior's log likelihood, as a function of one vector of its estimated fields."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.families.mixture.components import combine
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import diagonal, inner_products, inverse_cholesky
from jaxeb.runtime.blocks import map_blocks, split


def only_weights(prior: Prior) -> bool:
    """Whether the components are the same, whatever is estimated."""
    return all(prior.fields()[name].length for name in prior.unknown)


def error_root(
    coordinates: Coordinates, x: Array, units: Units, precision: Array | float = 0.0
) -> Array:
    """R such that RᵀR is the covariance of x, by the outer product of the units' scores."""
    _, upper, least = coordinates.ranges
    counts = units.weighting.counts(x.dtype)

    def add(total: Array, block: tuple[Units, Array]) -> tuple[Array, None]:
        terms = lambda x: log_marginals(coordinates.filled(x), block[0], coordinates.unit)
        scores = jax.jacfwd(terms)(x).T
        return total + inner_products(scores * block[1], scores), None

    rows = len(x) * len(coordinates.filled(x).proportions())
    blocks = (split(units, rows), split(counts, rows, pad_with_zeros=True))
    information = lax.scan(add, jnp.diag(jnp.asarray(least) + precision), blocks)[0]
    if "weights" in coordinates.prior.unknown:  # their sum is known
        weights = (upper == 1).astype(x.dtype)
        information += (1 + units.count) * np.outer(weights, weights)
    size = lax.stop_gradient(jnp.sqrt(diagonal(information)))
    ridge = 2 * len(x) * jnp.finfo(x.dtype).eps * jnp.eye(len(x), dtype=x.dtype)
    return inverse_cholesky(information / size / size[:, None] + ridge) / size


def log_marginals(prior: MixturePrior, units: Units, unit: Array) -> Array:
    """Each unit's log likelihood under a filled-in prior."""
    return MixturePosteriors.under(prior, unit, units).log_marginals()


def location_derivatives(prior: MixturePrior, units: Units, unit: Array) -> tuple[Array, Array]:
    """The log likelihood's slope, and minus its curvature, as the prior moves by one `unit`."""
    posteriors = MixturePosteriors.under(prior, unit, units)
    components, weights = posteriors.components, posteriors.weights
    follows_mean = posteriors.per_row(prior.follows_mean())

    def each(block: Units) -> tuple[Array, ...]:
        table = components.table(block)
        shares = combine(weights, table.log_likelihood)[0]
        slopes = jnp.where(shares > 0, follows_mean * table.slope, 0)
        slope = jnp.sum(shares * slopes, axis=0)
        return slope, jnp.sum(shares * (follows_mean * table.bend - (slopes - slope) ** 2), axis=0)

    slopes, bends = map_blocks(each, units, len(weights) * components.depth(units.data))
    return units.weighting.total(slopes), units.weighting.total(bends)


class MixtureObjective(Pytree):
    """What a method maximises, per unit.

    Attributes:
        units: Cleaned, and masked to those that the prior is learned from.
        count: How many those are, and at least 1.
        typical_se: The coordinates' unit, but differentiable.
    """

    coordinates: Coordinates
    units: Units
    count: Array
    typical_se: Array
    method: str = static()

    @classmethod
    def of(cls, coordinates: Coordinates, units: Units, pilot: PilotEstimates, method: str) -> Self:
        """The objective for cleaned units."""
        return cls(coordinates, units, jnp.maximum(pilot.count, 1), pilot.typical_se, method)

    def log_likelihood(self, x: Array) -> Array:
        """The mean of the units' log likelihoods."""
        terms = log_marginals(self.coordinates.filled(x), self.units, self.coordinates.unit)
        return self.units.weighting.total(terms) / self.count

    def value(self, x: Array) -> Array:
        """That, with the method's pseudo-units or penalty."""
        return self.log_likelihood(x) + self.extra(x)

    def extra(self, x: Array) -> Array:
        """What the method adds to the mean log likelihood."""
        prior, unknown = self.coordinates.filled(x), self.coordinates.prior.unknown
        extra = prior.log_hyperprior(self.typical_se, unknown, self.method) / self.count
        if "weights" in unknown:  # nothing else settles their sum
            extra -= (jnp.sum(prior.given["weights"]) - 1) ** 2 / 2
        return extra


def location_error(prior: MixturePrior, objective: MixtureObjective) -> Array:
    """The variance, in unit², of a filled-in prior's estimated `mean`."""
    unit = objective.coordinates.unit
    information = jnp.maximum(location_derivatives(prior, objective.units, unit)[1], 0)
    # One unit of the widest component keeps it finite.
    widest = jnp.max(prior.components(unit).variances)  # type: ignore[arg-type]
    return 1 / (information + 1 / ((objective.typical_se / unit) ** 2 + widest))
