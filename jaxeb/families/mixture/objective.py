"""A mixture prior's log likelihood, as a function of one vector of its estimated fields."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.core.pytree import Pytree, static
from jaxeb.families.mixture.components import combine
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.model.learner import Intervals
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import diagonal, inner_products, inverse_cholesky
from jaxeb.runtime.blocks import map_blocks, split


class _Range(NamedTuple):
    """A coordinate's bounds, and the precision of the vaguest belief about it."""

    lower: float
    upper: float
    precision: float


_RANGES = {
    "weights": _Range(0, 1, 12),
    "null_weight": _Range(0, 1, 12),
    "mean": _Range(-math.inf, math.inf, 1e-12),
    "variance": _Range(0, 70, 1e-2),
    "spline_coef": _Range(-math.inf, math.inf, 1e-2),
}


class Coordinates(Pytree):
    """The map from a vector x, whose entries are of order 1, to a prior's estimated fields.

    Attributes:
        prior: With its grid chosen, and its estimated fields still `None`.
        origin: Where `mean` is measured from. It and `unit` are constants under differentiation.
    """

    prior: MixturePrior
    origin: Array
    unit: Array

    @classmethod
    def of(cls, prior: MixturePrior, pilot: PilotEstimates, origin: Array) -> Self:
        """The coordinates for a prior whose grid is chosen."""
        return cls(prior, *lax.stop_gradient((origin, pilot.typical_se)))

    def _length(self, name: str) -> int:
        return getattr(
            self.prior, {"weights": "size", "spline_coef": "basis_size"}.get(name, ""), 1
        )

    @property
    def ranges(self) -> np.ndarray:
        """Rows of lower bounds, upper bounds and least precisions."""
        names = self.prior.unknown
        table = np.array([_RANGES[name] for name in names], self.unit.dtype)
        return np.repeat(table, [self._length(name) for name in names], axis=0).T

    def fields(self, x: Array) -> dict[str, Array]:
        """The estimated fields at x."""
        fields, start = {}, 0
        for name in self.prior.unknown:
            part = x[start : (start := start + self._length(name))]
            if name == "mean":
                part = self.origin + self.unit * part
            elif name == "variance":
                part = self.unit * (self.unit * jnp.expm1(part))
            elif name == "spline_coef":
                part = math.sqrt(vars(self.prior)["size"]) * part
            fields[name] = part if name in self.prior.field_ndim else part[0]
        return fields

    def filled(self, x: Array) -> MixturePrior:
        """The prior at x."""
        return self.prior._replace(**self.fields(x))

    @property
    def only_weights(self) -> bool:
        """Whether the components are the same at every x."""
        return not {"mean", "variance"} & set(self.prior.unknown)

    def error_root(self, x: Array, units: Units, precision: Array | float = 0.0) -> Array:
        """R such that RᵀR is the covariance of x, by the outer product of the units' scores."""
        _, upper, least = self.ranges
        used = units.data.used_in_fit.astype(x.dtype)

        def add(total: Array, block: tuple[Units, Array]) -> tuple[Array, None]:
            scores = jax.jacfwd(lambda x: log_marginals(self.filled(x), block[0], self.unit))(x).T
            return total + inner_products(scores * block[1], scores), None

        rows = len(x) * len(self.filled(x).proportions())
        blocks = (split(units, rows), split(used, rows, pad_with_zeros=True))
        information = lax.scan(add, jnp.diag(jnp.asarray(least) + precision), blocks)[0]
        if "weights" in self.prior.unknown:  # their sum is known
            weights = (upper == 1).astype(x.dtype)
            information += (1 + jnp.sum(used)) * np.outer(weights, weights)
        size = lax.stop_gradient(jnp.sqrt(diagonal(information)))
        ridge = 2 * len(x) * jnp.finfo(x.dtype).eps * jnp.eye(len(x), dtype=x.dtype)
        return inverse_cholesky(information / size / size[:, None] + ridge) / size

    def intervals(self, x: Array, units: Units, tail: Array, pooled: Array) -> Intervals:
        """Wald limits, cut to each field's range."""
        lower, upper, _ = self.ranges
        sd = jnp.linalg.norm(self.error_root(x, units), axis=0)
        margin = jnp.where(pooled, -ndtri(tail) * sd, jnp.inf)
        columns = [self.fields(jnp.clip(end, lower, upper)) for end in (x - margin, x + margin)]
        return {name: (v, columns[0][name], columns[1][name]) for name, v in self.fields(x).items()}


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
        bend = jnp.sum(shares * (follows_mean * table.bend - (slopes - slope) ** 2), axis=0)
        return tuple(jnp.where(block.data.observed, x, 0) for x in (slope, bend))

    slopes, bends = map_blocks(each, units, len(weights) * components.depth(units.data))
    return jnp.sum(slopes), jnp.sum(bends)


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

    def log_likelihood(self, x: Array) -> Array:
        """The mean of the units' log likelihoods."""
        terms = log_marginals(self.coordinates.filled(x), self.units, self.coordinates.unit)
        return jnp.sum(jnp.where(self.units.data.observed, terms, 0)) / self.count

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
