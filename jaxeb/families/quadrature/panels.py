"""A posterior known only by its log density, integrated over panels that follow its shape."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.polynomial.legendre import leggauss

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.mixture import solve_quantile
from jaxeb.numerics.special import safe_sqrt

POINTS_PER_PANEL = 6
_POINTS, _WEIGHTS = leggauss(POINTS_PER_PANEL)


def _rule(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Gauss-Legendre points and weights, along a new first axis."""
    column = lambda x: x.astype(lower.dtype).reshape(-1, *(1,) * lower.ndim)
    half = (upper - lower) / 2
    return lower + half * column(1 + _POINTS), half * column(_WEIGHTS)


class Panels(Pytree):
    """Each unit's distribution on the link's scale.

    Attributes:
        density: A pytree whose `log(z)` is the unnormalised log density, for z of shape `(k,)`.
        edges: The panels' ends, of shape `(panels + 1, k)`. They are constants.
        masses: The probability at each point of each panel.
        log_total: The log of the density's integral.
    """

    density: Any
    edges: Array
    masses: Array
    log_total: Array

    @classmethod
    def of(cls, density: Any, edges: Array) -> Self:
        """Integrate `density` between sorted `edges`."""
        points, weights = _rule(edges[:-1], edges[1:])
        logs = jax.vmap(jax.vmap(density.log))(points)
        top = lax.stop_gradient(jnp.max(jnp.where(weights > 0, logs, -jnp.inf), axis=(0, 1)))
        masses = weights * jnp.exp(jnp.minimum(logs - top, 1))
        total = jnp.sum(masses, axis=(0, 1))
        return cls(density, edges, masses / total, top + jnp.log(total))

    def moments_of(self, transform: Any) -> tuple[Array, Array, Array]:
        """The mean and variance of `transform(z)`, and whether that variance has converged."""
        values = transform(jnp.where(self.masses > 0, _rule(self.edges[:-1], self.edges[1:])[0], 0))
        mean = jnp.sum(self.masses * values, axis=(0, 1))
        parts = jnp.sum((safe_sqrt(self.masses) * (values - mean)) ** 2, axis=0)
        beyond = jnp.minimum(self._beyond(-1), self._beyond(1)) < 1e-6
        variance = jnp.sum(parts, axis=0)
        return mean, variance, jnp.sum(jnp.where(beyond, parts, 0), axis=0) <= 0.1 * variance

    def moments(self) -> tuple[Array, Array]:
        """Half the width of the central 68%, squared, stands in for a variance that may diverge."""
        inner = lambda side: (
            side
            * jnp.min(
                jnp.where(self._beyond(side) < 0.16, side * self._ends(-side), jnp.inf), axis=0
            )
        )
        lower, upper = jnp.maximum(inner(-1), self.edges[0]), jnp.minimum(inner(1), self.edges[-1])
        return (lower + upper) / 2, ((upper - lower) / 2) ** 2

    def _ends(self, side: int) -> Array:
        return self.edges[1:] if side > 0 else self.edges[:-1]

    def _beyond(self, side: int) -> Array:
        """The probability in each panel and in all those on that side of it."""
        return lax.cumsum(jnp.sum(self.masses, axis=0), axis=0, reverse=side > 0)

    def tail_and_density(self, x: Array, side: Array | int) -> tuple[Array, Array, Array]:
        """As for a `Component`."""
        inside = jnp.clip(x, self.edges[0], self.edges[-1])
        inner = jnp.minimum(side * self.edges[:-1], side * self.edges[1:])
        whole = inner > side * inside
        end = side * jnp.min(
            jnp.where(
                side * self.edges > side * inside,
                side * self.edges,
                jnp.max(side * self.edges, axis=0),
            ),
            axis=0,
        )
        points, weights = _rule(inside, end)
        density = lambda z: jnp.exp(self.density.log(z) - self.log_total)
        part = side * jnp.sum(weights * jax.vmap(density)(points), axis=0)
        tail = part + jnp.sum(jnp.where(whole, self.masses, 0), axis=(0, 1))
        height, slope = jax.jvp(density, (inside,), (jnp.ones_like(inside),))
        return jnp.clip(tail, 0, 1), height, slope

    def _tail_and_density(self, x: Array, probability: Array, side: Array) -> tuple[Array, ...]:
        return self.tail_and_density(x, side)

    def quantile(self, probability: Array, side: Array | int) -> Array:
        """The point with `probability` beyond it."""
        (mean, variance), error = self.moments(), float(jnp.finfo(self.edges.dtype).eps) ** 0.7
        return solve_quantile(self, probability, side, (mean, safe_sqrt(variance)), error)
