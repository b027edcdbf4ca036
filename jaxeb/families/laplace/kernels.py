"""Each unit's likelihood and posterior, given the centre and the spread of its own prior.

Throughout, `shift` is the centre and `error` its variance, in working units on the link's scale.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.distributions.base import Affine, Component, Distribution
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta, Unlinked
from jaxeb.distributions.links import IDENTITY, Link
from jaxeb.distributions.normal import Gaussian
from jaxeb.distributions.tabulated import Tabulated
from jaxeb.families.linked.pair import Pair
from jaxeb.families.normal.table import Table, by_quadrature, closed_form, has_closed_form
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.base import Observation
from jaxeb.observations.student_t import StudentT
from jaxeb.runtime.loops import select

type Mix = Callable[[Callable[..., Component]], Distribution]
"""Averages `member(kernel, shift, spread, error)` over the nodes that a method chose."""


class Kernel(Pytree):
    """Units' data, beside the centres that a shift of 0 gives them."""

    def heights(self, shift: Array, spread: Array) -> tuple[Array, Array, Array]:
        """The log marginal likelihood, its derivative in the shift, and minus its second."""
        raise NotImplementedError

    def information(self, bend: Array, spread: Array) -> Array:
        """What stands for that `bend` where it must be positive."""
        return jnp.maximum(bend, 0)

    def link_variance(self, shift: Array, spread: Array) -> Array:
        """Roughly, the prior's variance on the link's scale."""
        return spread

    def log_spread_prior(self, spread: Array) -> Array:
        """The default hyperprior's log density."""
        raise NotImplementedError

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        """The weight on the prior."""
        raise NotImplementedError

    def anchored(self, shift: Array, spread: Array) -> Self:
        """A copy that measures θ from near its posterior mean here, as the rest need."""
        raise NotImplementedError

    def moments(self, shift: Array, spread: Array, error: Array) -> Gaussian:
        """θ's posterior mean and variance, measured from the anchor."""
        raise NotImplementedError

    def on_link(self, shift: Array, spread: Array, error: Array) -> Component:
        """The posterior on the link's scale."""
        raise NotImplementedError

    def posterior(self, mix: Mix, peak: tuple[Array, Array, Array]) -> Distribution:
        """The posterior of θ. `peak` holds the last three arguments at the peak."""
        raise NotImplementedError

    def draw(self, key: Array, shift: Array, spread: Array) -> Array:
        """A draw of θ."""
        raise NotImplementedError

    def _mixed_moments(self, mix: Mix, peak: Any, unbounded: Array) -> tuple[Array, Array]:
        """An unseen rate has no mean under a heavy-tailed spread, so takes the peak's moments."""
        mixed = mix(type(self).moments).mean_and_sd()
        return select(unbounded, self.moments(*peak).mean_and_sd(), mixed)


class NormalKernel(Kernel):
    """For a prior that is normal on the link's scale.

    Attributes:
        origin: What was subtracted from estimates and their centres, to keep their digits.
        anchor: On the link's scale.
    """

    data: Any
    centre: Array
    origin: Array
    unit: Array
    anchor: Any = None

    @classmethod
    def of(cls, data: Observation, centre: Array, unit: Array) -> Self:
        """The kernel for cleaned data."""
        if not has_closed_form(data):
            return cls(data, centre, jnp.zeros_like(unit), unit)
        moved = data._replace(y=jnp.where(data.observed, data.y - centre, 0))
        return cls(moved, jnp.zeros_like(centre), centre, unit)

    def _table(self, shift: Array, spread: Array) -> Table:
        # A trace of spread keeps every posterior smooth.
        spread += jnp.finfo(spread.dtype).eps ** (1 if spread.dtype == jnp.float32 else 0.75)
        centres, spread = (
            jnp.broadcast_to(x, (1, *self.data.shape))
            for x in (self.centre + self.unit * shift, spread)
        )
        if has_closed_form(self.data):
            return closed_form(self.data, centres, spread, self.unit)
        points, sd = self.data.link.inverse(centres), jnp.sqrt(spread)
        return by_quadrature(self.data, points, centres, sd, self.unit, 0 * sd[:, :1], precise=True)

    def heights(self, shift: Array, spread: Array) -> tuple[Array, Array, Array]:
        table: Any = self._table(shift, spread)
        return table.log_likelihood[0], table.slope[0], table.bend[0]

    def information(self, bend: Array, spread: Array) -> Array:
        if not isinstance(self.data, StudentT):
            return super().information(bend, spread)
        noise = jnp.clip(self.data.se / self.unit, 1e-4, 1e12) ** 2
        return 1 / (spread + noise * (1 + 2 / (self.data.finite_df + 1)))

    def log_spread_prior(self, spread: Array) -> Array:
        # Few events can't rule out a huge variance.
        return 0 * spread if self.data.link is IDENTITY else -1.5 * jnp.log1p(spread / 2)

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        weights, table = self._table(shift, spread).flattened(jnp.ones((1, 1), shift.dtype))
        return jnp.where(self.data.observed, jnp.sum(weights * table.on_prior, axis=0), 1)

    def anchored(self, shift: Array, spread: Array) -> Self:
        means = self._table(shift, spread).means.reshape(-1, *self.data.shape)
        return self._replace(anchor=lax.stop_gradient(means[len(means) // 4]))

    def _widened(self, shift: Array, spread: Array, error: Array) -> tuple[Array, Table]:
        weights, table = self._table(shift, spread).flattened(jnp.ones((1, 1), shift.dtype))
        return weights, table.widened(table.on_prior**2 * error)

    def moments(self, shift: Array, spread: Array, error: Array) -> Gaussian:
        table = self._widened(shift, spread, error)[1]
        anchor, masses = self.data.link.inverse(self.anchor), table.masses[:, 0]  # type: ignore[index]
        excess = jnp.minimum(table.thetas(self.data.link, self.unit)[:, 0] / anchor, 1e15) - 1
        mean = jnp.sum(masses * excess, axis=0)
        return Gaussian(mean, jnp.sum(masses * (excess - mean) ** 2, axis=0))

    def on_link(self, shift: Array, spread: Array, error: Array) -> Component:
        weights, table = self._widened(shift, spread, error)
        means = (table.means - self.anchor) / self.unit
        if len(means) == 1 and table.skews is None:
            return Gaussian(means[0], table.variances[0])  # type: ignore[index]
        weights, one = jnp.broadcast_to(weights, means.shape), jnp.ones_like(self.unit)
        return Tabulated(weights, means, means, table.variances, table.skews, one, IDENTITY)

    def posterior(self, mix: Mix, peak: tuple[Array, Array, Array]) -> Distribution:
        link = self.data.link
        linked = Affine(mix(NormalKernel.on_link), self.origin + self.anchor, self.unit)
        if link is IDENTITY:
            return linked
        excess, sd = self._mixed_moments(mix, peak, ~self.data.observed & (link.highest > 1))
        anchor = link.inverse(self.anchor)
        return Unlinked(linked, anchor * (1 + excess), anchor * sd, link)

    def draw(self, key: Array, shift: Array, spread: Array) -> Array:
        z = self.on_link(shift, spread, jnp.zeros_like(self.unit)).sample(key)
        return self.data.link.inverse(self.origin + (self.anchor + self.unit * z))


class PairKernel(Kernel):
    """For a gamma, beta or inverse gamma prior, and the data that it is conjugate to."""

    pair: Pair
    constant: Array
    informed: Array  # units whose data bound their θ
    link: Link = static()
    anchor: Any = None

    def heights(self, shift: Array, spread: Array) -> tuple[Array, Array, Array]:
        height = self.pair.log_marginal(shift, spread) + self.constant
        return height, *self.pair.derivatives(shift, spread)

    def link_variance(self, shift: Array, spread: Array) -> Array:
        return self.pair.link_variance(jnp.broadcast_to(shift, self.constant.shape), spread)

    def log_spread_prior(self, spread: Array) -> Array:
        return self.pair.log_spread_prior(jnp.zeros_like(spread), spread)

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        return self.pair.shrinkage(shift, spread)

    def anchored(self, shift: Array, spread: Array) -> Self:
        return self._replace(anchor=self.pair.anchor(shift, spread))

    def moments(self, shift: Array, spread: Array, error: Array) -> Gaussian:
        rule, weights = (
            x[:, None].astype(shift.dtype) for x in np.polynomial.hermite_e.hermegauss(5)
        )
        at = lambda shift: self.pair.moments(shift, spread, self.anchor)
        means, variances = jax.vmap(at)(shift + safe_sqrt(error) * rule)
        average = lambda values: jnp.sum(weights / weights.sum() * values, axis=0)
        mean = average(means - 1)
        return Gaussian(mean, average(variances + (means - 1 - mean) ** 2))

    def _shapes(self, shift: Array, spread: Array) -> LogGammaOrLogitBeta:
        return self.pair.shapes(shift, spread + jnp.finfo(shift.dtype).eps ** 1.5, self.anchor)

    def on_link(self, shift: Array, spread: Array, error: Array) -> Component:
        # The error is symmetric, so each of the two shapes takes half of it.
        shapes, extra = self._shapes(shift, spread), self.shrinkage(shift, spread) ** 2 * error
        half = extra / (2 + extra / 2) + jnp.finfo(shift.dtype).eps ** 1.5
        b = 1 / half if shapes.b is None else 1 / (1 / shapes.b + half)
        return shapes._replace(a=1 / (1 / shapes.a + half), b=b)

    def posterior(self, mix: Mix, peak: tuple[Array, Array, Array]) -> Distribution:
        excess, sd = self._mixed_moments(mix, peak, ~self.informed & (not self.pair.bounded))
        mean, sd = self.pair.summaries(1 + excess, sd, self.anchor)
        unit = self.pair.unit(self.anchor)
        return Affine(Unlinked(mix(PairKernel.on_link), mean, sd, self.link), 0 * unit, unit)

    def draw(self, key: Array, shift: Array, spread: Array) -> Array:
        z = self._shapes(shift, spread).sample(key)
        return self.pair.unit(self.anchor) * self.link.inverse(z)
