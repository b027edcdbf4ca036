"""Mixtures whose weights differ by unit, held as tables of components × units."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import static
from jaxeb.distributions.base import Component
from jaxeb.distributions.links import Link
from jaxeb.distributions.mixture import draw_index, solve_quantile
from jaxeb.numerics.special import normal_tail_and_density, safe_sqrt

_FAR = 1e4  # standard deviations beyond which any tail is 0


class Tabulated(Component):
    """Each unit's mixture of point masses and of components that are near normal on a link scale.

    Attributes:
        weights: Of shape `(m, k)`, to which the other tables broadcast.
        points: Where each component is on the scale of θ, if it is a point mass.
        means: Each component's mean on the link scale.
        variances: Their variances in `unit`², 0 for a point mass. None if all are point masses.
        skews: Their skewness, or None if they are exactly normal.
    """

    weights: Array
    points: Array
    means: Array
    variances: Array | None
    skews: Array | None
    unit: Array
    link: Link = static()

    @property
    def _is_atom(self) -> Array:
        return jnp.array(True) if self.variances is None else self.variances == 0

    def _sum(self, terms: Array | int, where: Array) -> Array:
        return jnp.sum(jnp.where(where, self.weights * terms, 0), axis=0)

    def _smooth(self, at: Array, side: Array | int) -> tuple[Array, Array, Array]:
        """The continuous part's tail, density and density's slope, at `at`·unit on the link."""
        assert self.variances is not None
        sd = jnp.sqrt(jnp.where(self._is_atom, 1, self.variances))
        z, stretch = jnp.clip((at - self.means / self.unit) / sd, -_FAR, _FAR), 1 / sd
        if self.skews is not None:
            # Hall's (1992) monotone cubic makes a skewed variable normal to second order.
            bent = self.skews * z / 6
            z, stretch = z * (1 - bent + bent**2 / 3) + self.skews / 6, stretch * (1 - bent) ** 2
        tail, density = normal_tail_and_density(side * z)
        terms = (tail, density * stretch, -(density * stretch * z) * stretch)
        return tuple(self._sum(term, ~self._is_atom) for term in terms)  # type: ignore[return-value]

    def moments(self) -> tuple[Array, Array]:
        """On the link's scale, in units."""
        assert self.variances is not None
        mean = jnp.sum(self.weights * self.means, axis=0) / self.unit
        squares = (self.means / self.unit - mean) ** 2 + self.variances
        return mean, jnp.sum(self.weights * squares, axis=0)

    def mean_and_sd(self) -> tuple[Array, Array]:
        mean, variance = self.moments()
        return mean, safe_sqrt(variance)

    def tail_and_density(self, x: Array, side: Array | int) -> tuple[Array, Array, Array]:
        return self._smooth(x, side)

    def _tails(self, x: Array, side: Array | int) -> tuple[Array, Array]:
        """The probability beyond x, without and with the point masses at x."""
        excess, smooth = side * (self.points - x), jnp.zeros_like(x)
        if self.variances is not None:
            low = self.link.lowest
            inside = (x > low) & (x < self.link.highest)
            at = self.link.forward(jnp.where(inside, x, 0.5)) / self.unit
            smooth = self._smooth(jnp.where(inside, at, jnp.where(x > low, 1e30, -1e30)), side)[0]
        beyond = (self._sum(1, self._is_atom & flag) for flag in (excess > 0, excess >= 0))
        return tuple(smooth + mass for mass in beyond)  # type: ignore[return-value]

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return jnp.minimum(self._tails(x, side)[inclusive], 1)

    def _tail_and_density(self, x: Array, probability: Array, side: Array) -> tuple[Array, ...]:
        tail, density, slope = self._smooth(x, side)
        beyond = self._is_atom & (side * (self.means / self.unit - x) > 0)
        return tail + self._sum(1, beyond), density, slope

    def _pick(self, table: Array, index: Array) -> Array:
        return jnp.sum(jnp.where(jnp.arange(len(self.weights))[:, None] == index, table, 0), axis=0)

    def _atom_holding(self, probability: Array, side: Array) -> Array:
        """Bisect over the point masses for one that holds the quantile; −1 if none does."""

        def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
            left, found = state
            count = jnp.sum(left, axis=0, dtype=probability.dtype)
            middle = jnp.sum(jnp.where(left, self.means, 0), axis=0) / jnp.maximum(count, 1)
            index = jnp.argmin(jnp.where(left, jnp.abs(self.means - middle), jnp.inf), axis=0)
            x = self._pick(self.points, index)
            # In a tie, the lower point is the quantile.
            exceeds = lambda p: (p > probability) | ((p == probability) & (side < 0) & (p > 0))
            outward, reached = map(exceeds, self._tails(x, side))
            hit = (count > 0) & reached & ~outward
            left &= ~hit & (jnp.where(outward, side, -side) * (self.points - x) > 0)
            return left, jnp.where(hit, index, found).astype(jnp.int32)

        # A continuous part reaches the end of the range, though its tail may round to 0 before.
        endless = (probability == 0) & jnp.any(~self._is_atom & (self.weights > 0), axis=0)
        left = self._is_atom & (self.weights > 0) & ~endless
        start = (left, jnp.full(left.shape[1], -1, jnp.int32))
        return lax.while_loop(lambda state: jnp.any(state[0]), halve, start)[1]

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        side = jnp.asarray(side, probability.dtype)
        constant = lax.stop_gradient(self)
        index = constant._atom_holding(lax.stop_gradient(probability), side)
        if self.variances is None:
            return self._pick(self.points, index)
        smooth, means = ~self._is_atom, self.means / self.unit
        share = self._sum(1, smooth) + jnp.finfo(means.dtype).tiny
        mean = self._sum(means, smooth) / share
        gaps = jnp.clip(means - mean, -1e15, 1e15)  # a component with no weight may be anywhere
        sd = safe_sqrt(self._sum(gaps**2 + self.variances, smooth) / share)
        # The bound is tight, because a long step might pass over a narrow component unseen.
        error = float(jnp.finfo(means.dtype).eps) ** 1.25
        root = solve_quantile(self, probability, side, (mean, sd), error, skip=index >= 0)
        finite = jnp.isfinite(root)
        found = self.link.inverse(jnp.where(finite, self.unit * jnp.where(finite, root, 0), root))
        return jnp.where(index >= 0, self._pick(self.points, index), found)

    def sample(self, key: Array) -> Array:
        choice_key, key = jax.random.split(key)
        index = draw_index(choice_key, self.weights)
        if self.variances is None:
            return self._pick(self.points, index)
        z = jax.random.normal(key, index.shape, self.weights.dtype)
        if self.skews is not None:
            skew = self._pick(self.skews, index)
            root = jnp.cbrt(1 - skew * (z - skew / 6) / 2)
            z = 3 * (z - skew / 6) / (1 + root + root**2)
        sd = self.unit * jnp.sqrt(self._pick(self.variances, index))
        smooth = self.link.inverse(self._pick(self.means, index) + sd * z)
        return jnp.where(sd > 0, smooth, self._pick(self.points, index))
