"""A smooth prior on a grid: Efron's g-modelling."""

import math
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike, float_type
from jaxeb.core.checks import Check, whole_number
from jaxeb.core.pytree import static
from jaxeb.distributions.host import HostDistribution, HostMixture, HostTabulated
from jaxeb.families.mixture.learner import MixtureLearner
from jaxeb.families.mixture.objective import MixtureObjective
from jaxeb.families.mixture.on_grid import OnGrid
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.prior import Peak
from jaxeb.model.fields import (
    NOT_NEGATIVE,
    Axis,
    declared,
    remembered_by_fit,
)
from jaxeb.model.learner import register
from jaxeb.model.terms import TermFields
from jaxeb.model.units import Units
from jaxeb.numerics.climb import climb
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import logarithm, safe_sqrt
from jaxeb.numerics.splines import natural_spline
from jaxeb.numerics.tables import Likelihoods, in_blocks, per_item
from jaxeb.observations.base import Observation

_MAX_BASIS = 50
_SPLINE_AXIS = Axis(lambda x, frame: math.sqrt(frame.prior.size) * x, least_precision=1e-2)


class LogSplinePrior(OnGrid, stored_as="LogSplinePrior"):
    """A prior on a grid whose log weights are a natural cubic spline, for any scalar θ.

    The basis and the penalty are those of Efron (2016) and the R package deconvolveR. The penalty
    applies under both methods; `penalty=0` is plain maximum likelihood.

    Args:
        support: The grid of θ, in increasing order. By default it spans the data.
        spline_coef: The `basis_size` coefficients, for a given `support`. Estimated if `None`.
        bandwidth: The sd of a normal around each point, on the link scale. By default it is 0 for
            a given `support`, and otherwise just fills the gaps, so that θ can lie between points.
        basis_size: The spline's degrees of freedom.
        penalty: This times the coefficients' Euclidean length is taken from the log likelihood.
        size: The number of points in the default support, 200 unless stated.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> eb.LogSplinePrior(support=[1.0, 2.0, 3.0], spline_coef=[1.0], basis_size=1).weights
        Array([0.14..., 0.28..., 0.57...], dtype=float32)
    """

    spline_coef: Array | None = declared(axis=_SPLINE_AXIS, ndim=1, length="basis_size")
    penalty: Array = declared(NOT_NEGATIVE, estimated=False)
    basis_size: int = static(default=0)
    size: int = static(default=0)
    _basis: Array | None = remembered_by_fit(ndim=2)  # set only inside `fit`

    def __init__(
        self,
        *,
        support: ArrayLike | None = None,
        spline_coef: ArrayLike | None = None,
        bandwidth: ArrayLike | None = None,
        basis_size: int = 5,
        penalty: ArrayLike = 1.0,
        size: int | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        vars(self).update(size=None, basis_size=whole_number("basis_size", basis_size, 1))
        if support is not None and bandwidth is None:
            bandwidth = np.zeros((), float_type(support))
        fields = {"support": support, "spline_coef": spline_coef, "bandwidth": bandwidth}
        self._store_with_grid(
            "support",
            size,
            200,
            "spline_coef",
            **fields,
            penalty=0 if penalty is None else penalty,
            **terms,
        )
        if basis_size > min(self.size - 1, _MAX_BASIS):
            raise ValueError(
                f"`basis_size` is {basis_size}: it must be less than the {self.size} points of "
                f"`support`, and at most {_MAX_BASIS}."
            )
        if self.spline_coef is not None and self.spline_coef.shape[-1:] != (basis_size,):
            raise ValueError(
                f"`spline_coef` has shape {self.spline_coef.shape}; `basis_size` is {basis_size}."
            )

    @property
    def weights(self) -> Array:
        """The probability of each point of the support, once the fields are filled in."""
        if self.spline_coef is None:
            raise AttributeError("`weights` needs `spline_coef`. Use the `prior` of a fit.")
        return _batched_weights(self.support, self.spline_coef)

    def checks(self) -> list[Check]:
        if (support := self.support) is None:
            return super().checks()
        x = jnp.atleast_1d(support)
        rising = (jnp.diff(x, prepend=-jnp.inf) >= 0) & (x[..., -1:] != x[..., :1])
        message = "its values must increase. Sort them."
        return [
            *super().checks(),
            Check("support", rising.reshape(support.shape), message, support),
        ]

    def find_peak(self, objective: MixtureObjective, optimizer: Any) -> Peak:
        return _penalised_peak(self, objective, optimizer)

    def for_drawing(self, distribution: HostDistribution) -> HostDistribution:
        """The weights stand for a smooth density."""
        if not isinstance(distribution, HostMixture) or len(points := distribution.points) < 2:
            return distribution
        knots = np.r_[points[0], (points[1:] + points[:-1]) / 2, points[-1]]
        with np.errstate(divide="ignore"):
            logs = np.log(distribution.weights / np.diff(knots))
        return HostTabulated.of(distribution.shift, knots, logs)._replace(scale=distribution.scale)

    def cleaned(self, valid: Array) -> Self:
        cleaned = super().cleaned(valid)
        if self.support is None:
            return cleaned
        harmless = jnp.linspace(0.25, 0.75, self.size, dtype=self.support.dtype)
        return cleaned._replace(support=jnp.where(valid, self.support, harmless))

    def gridded(self, units: Units, pilot: PilotEstimates) -> Self:
        prior = super().gridded(units, pilot)
        return prior._replace(_basis=_spline_basis(prior.given["support"], self.basis_size))

    def for_users(self) -> Self:
        return super().for_users()._replace(_basis=None)

    def proportions(self) -> Array:
        # Far from a million units the spline can underflow, which would strand an outlier.
        return _weights(self.given["support"], self.given["spline_coef"], self._basis) + 1e-30

    def log_hyperprior(self, unit: Array, unknown: tuple[str, ...], method: str) -> Array:
        return -self.penalty * safe_sqrt(jnp.sum(self.given["spline_coef"] ** 2))

    def vague_precision(self, unit: Array, unknown: tuple[str, ...]) -> Array:
        """The penalty's curvature, with its cusp rounded off."""
        length = jnp.linalg.norm(self.given["spline_coef"])
        curvature = self.size * self.penalty**2 / (self.basis_size + 1 + self.penalty * length)
        return jnp.full(self.basis_size, curvature + 1e-2)


def _spline_basis(support: Array, size: int) -> Array:
    """Rows that are centred and of unit length, with knots at the support's quantiles."""
    place = np.linspace(0, len(support) - 1, size + 1)
    below = np.minimum(place.astype(int), len(support) - 2)
    knots = support[below] + (place - below).astype(support.dtype) * jnp.diff(support)[below]
    basis = natural_spline(support, knots)
    basis -= jnp.mean(basis, axis=1, keepdims=True)
    return basis / jnp.linalg.norm(basis, axis=1, keepdims=True)


def _weights(support: Array, coef: Array, basis: Array | None = None) -> Array:
    basis = _spline_basis(support, len(coef)) if basis is None else basis
    return jax.nn.softmax(matmul(basis.T, coef))


_batched_weights = jax.jit(jnp.vectorize(_weights, signature="(m),(p)->(m)"))


register(Observation, LogSplinePrior, MixtureLearner())


def _penalised_peak(prior: LogSplinePrior, objective: MixtureObjective, optimizer: Any) -> Peak:
    coordinates, units = objective.coordinates, objective.units
    components, dtype = prior.components(coordinates.unit), units.data.dtype
    table = Likelihoods(lambda block: components.table(block).log_likelihood, units, prior.size)
    used = in_blocks(units.weighting.counts(dtype), prior.size, pad_with_zeros=True)

    def log_likelihood(x: Array) -> Array:
        """The objective's, less a constant, from a table that is worked out once."""
        weights = coordinates.filled(x).proportions()
        term = lambda rows, used: (
            jnp.sum(used * logarithm(jnp.where(used > 0, per_item(rows, weights), 1))),
            None,
        )
        return table.scan(term, used)[0] / objective.count

    # The penalty has a cusp at 0, which is the maximum unless the likelihood is steeper there.
    zero = jnp.zeros(prior.basis_size, prior.penalty.dtype)
    slope = jax.grad(log_likelihood)(zero)
    steepness = jnp.linalg.norm(slope)
    excess = steepness - prior.penalty * prior.size**0.5 / objective.count
    flat = ~(excess > 0)
    # The likelihood's curvature is at most the basis's, so this step is sure to go up.
    start = jnp.where(flat, 0, slope * excess / (steepness * prior.basis_size))
    value = lambda x: log_likelihood(x) + objective.extra(x)
    x, converged = climb(value, start, optimizer=optimizer, skip=flat)
    return Peak(x, jnp.full(x.shape, ~flat), converged)
