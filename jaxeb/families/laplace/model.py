"""One dataset's model in working units, as a function of the vector x that a search moves.

x holds whichever of these are estimated: the spread, the scale's coefficients, and the clusters'
variances. A variance is its floor times exp(x). For a plug-in method it is exp(x) − 1, to reach 0.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.distributions.links import IDENTITY
from jaxeb.families.laplace.kernels import Kernel, NormalKernel, PairKernel
from jaxeb.families.laplace.tree import Nesting
from jaxeb.families.linked.prior import pair_for
from jaxeb.model.clusters import UNUSED
from jaxeb.model.predictor import Design, scale_side
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import inverse_cholesky, matmul, projections, solve, weighted_gram
from jaxeb.numerics.weighting import typical_se


class Parts(NamedTuple):
    """What x stands for: the average unit's spread, working coefficients, and the levels'."""

    spread: Array
    scale_coef: Array
    variances: Array


class FirstGuess(NamedTuple):
    """Where the searches start, and the estimates' total variance about those coefficients."""

    x: Array
    coef: Array
    variance: Array


class Model(Pytree, stored_as="laplace model"):
    """Its size depends on the clusters, but not on the units.

    Attributes:
        prior: As it was given.
        origin: What is added to an estimated intercept.
        unit: A working unit on the link's scale.
        floors: For the spread and for each level, about the least that the data could show.
        scale_design: That of the log scale, whose intercept is the spread.
    """

    prior: Any
    design: Design
    scale_design: Design
    nesting: Nesting
    origin: Array
    unit: Array
    floors: Array
    method: str = static()

    @classmethod
    def of(cls, prior: Any, units: Units, method: str) -> tuple[Self, FirstGuess]:
        """The model for cleaned units, and where to start."""
        (estimate, se), weighting = units.data.normal_approximation(), units.weighting
        unit, given, used = jnp.ones((), se.dtype), prior.design(), weighting.used
        if units.data.link is IDENTITY:
            unit = typical_se(se, weighting)
        noise = jnp.clip(se / unit, 1e-3, 1e6) ** 2
        weights = weighting.terms(1 / (1 + noise))
        weights /= jnp.maximum(jnp.sum(weights), 1e-20)
        design = Design.of(units, given.intercept, given.coef, weights)
        gaps = jnp.where(used, estimate - design.known(units), 0)
        origin = jnp.sum(weights * gaps) * (given.intercept is None)
        gaps, columns = (gaps - origin) / unit, design.columns(units)
        ridge = 1e-6 * jnp.eye(len(columns), dtype=se.dtype)
        root = inverse_cholesky(weighted_gram(columns, weights, used) + ridge)
        coef = solve(root, projections(columns, weights * gaps, used))
        typical = jnp.sum(weights * noise) + ~used.any()
        total = jnp.sum(weights * (gaps - matmul(columns.T, coef)) ** 2) + typical / 2

        nesting, count = Nesting.of(units), jnp.maximum(units.count, 1)
        shares = jnp.sum(nesting.distinct < UNUSED, axis=1).astype(se.dtype) / count
        intercept = None if prior.given_spread is None else jnp.zeros_like(unit)
        scale_design = Design.of(scale_side(units), intercept, None, None)
        model = cls(prior, design, scale_design, nesting, origin, unit, shares, method)
        on_link = model.kernel(units).link_variance(0 * noise, 1e-4 + 0 * unit) * 1e4
        per_spread = weighting.average(on_link + 0 * noise) + ~used.any()
        floors = typical * jnp.append(1 / per_spread, jnp.clip(shares, 1e-6, 1))

        # The search starts with the variance shared equally among the levels.
        ratios = total / len(floors) / 2 / jnp.append(typical, floors[1:])
        logs = jnp.log(ratios) if model.integrates else jnp.log1p(ratios)
        spreads, scales, levels = model.sizes
        x = jnp.concatenate([logs[:spreads], jnp.zeros(scales, logs.dtype), logs[1:][:levels]])
        return model._replace(floors=lax.stop_gradient(floors)), FirstGuess(x, coef, total)

    @property
    def integrates(self) -> bool:
        """Whether the method is "bayes", or the rougher form of it that serves as a pilot."""
        return self.method in ("bayes", "pilot")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """How many entries of x are for each of `Parts`."""
        centre = self.scale_design.centre
        return (
            int(self.prior.given_spread is None),
            0 if centre is None else len(centre),
            len(self.nesting.distinct) * (self.prior.cluster_variance is None),
        )

    def pieces(self, x: Array) -> list[Array]:
        """x, cut by `sizes`."""
        return jnp.split(x, np.cumsum(self.sizes[:2]))

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest x."""
        least = -20 if self.integrates else 0
        ends = np.repeat([[least, 40], [-6, 6], [least, 40]], self.sizes, axis=0)
        return tuple(ends.T.astype(self.unit.dtype))

    def grown(self, x: Array) -> Array:
        """A variance over its floor."""
        return jnp.exp(x) if self.integrates else jnp.expm1(x)

    def parts(self, x: Array) -> Parts:
        """What x stands for."""
        spread, scale_coef, variances = self.pieces(x)
        working = lambda given: jnp.where(given < jnp.inf, given, 1) / self.unit / self.unit
        given, levels = self.prior.given_spread, self.prior.cluster_variance
        return Parts(
            self.floors[0] * self.grown(spread[0]) if given is None else working(given),
            scale_coef,
            self.floors[1:] * self.grown(variances) if levels is None else working(levels),
        )

    def scale_columns(self, units: Units) -> Array:
        """What the scale's working coefficients multiply. They are orthonormal."""
        columns = self.scale_design.columns(scale_side(units))
        return columns[len(columns) - self.sizes[1] :]

    def natural_scale(self, working: Array) -> tuple[Array, Array]:
        """The log scale at covariates of 0, and the scale's coefficients."""
        if not (padding := self.sizes[0]):
            return jnp.zeros_like(self.unit), self.scale_design.natural(working)
        values = self.scale_design.natural(jnp.pad(working, (padding, 0)))
        return values[0], values[1:]

    def spreads(self, parts: Parts, units: Units) -> Array:
        """Each unit's spread."""
        logs = matmul(self.scale_columns(units).T, parts.scale_coef)
        logs += 0 if units.scale_offset is None else units.scale_offset
        return parts.spread * jnp.exp(2 * jnp.clip(logs, -20, 20))

    def natural(self, coef: Array) -> Array:
        """Working coefficients as the estimated intercept and covariates' coefficients."""
        return self.design.natural_around(self.origin, self.unit * coef)

    def kernel(self, units: Units) -> Kernel:
        """The kernel for cleaned units."""
        data, centre = units.data, self.design.known(units) + self.origin
        if self.prior.is_normal_on_link:
            return NormalKernel.of(data, centre, self.unit)
        pair = pair_for(data, self.prior).of(data, centre, units.weighting)
        constant = jnp.broadcast_to(pair.constant(data), data.shape)
        return PairKernel(pair, constant, data.used_in_fit, data.link)
