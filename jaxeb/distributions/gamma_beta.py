"""Gamma and beta distributions on the log and logit scales, and the way back to θ."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import static
from jaxeb.distributions.base import Component, Distribution
from jaxeb.distributions.links import Link
from jaxeb.distributions.mixture import Family, Mixture
from jaxeb.numerics import incomplete
from jaxeb.numerics.sampling import log_gamma
from jaxeb.runtime.loops import select

LEAST_SHAPE = 1e-7
"""A shape this small stands for 0: all but a trace of the mass is at the end of the range."""


class LogGammaOrLogitBeta(Component):
    """mode + sign·z, where z is log(Gamma(a)/a) or, given `b`, the centred logit of Beta(a, b)."""

    mode: Array
    a: Array
    b: Array | None = None
    sign: int = static(default=1)

    def moments(self) -> tuple[Array, Array]:
        """Rough values, which only start the search for quantiles."""
        return self.mode, 1 / self.a + (0 if self.b is None else 1 / self.b)

    def mean_and_sd(self) -> tuple[Array, Array]:
        return self.mode, jnp.sqrt(self.moments()[1])

    def log_density(self, x: Array) -> Array:
        """The log density on the link's scale."""
        return incomplete.log_density(self.sign * (x - self.mode), self.a, self.b)

    def widened(self, extra: Array) -> LogGammaOrLogitBeta:
        """About the same mean, with about `extra` more variance."""
        growth = extra / self.moments()[1]
        skew = 1 / self.a - (0 if self.b is None else 1 / self.b)
        a, b = self.a / (1 + growth), None if self.b is None else self.b / (1 + growth)
        return LogGammaOrLogitBeta(self.mode + self.sign * growth * skew / 2, a, b, self.sign)

    def tail_and_density(self, x: Array, side: Array | int) -> tuple[Array, Array, Array]:
        z = self.sign * (x - self.mode)
        tail, density, slope = incomplete.tail_and_density(z, self.a, self.b, self.sign * side)
        return tail, density, self.sign * slope

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self.tail_and_density(x, side)[0]

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        one = jnp.ones(1, self.mode.dtype)
        alone = Mixture(_Constant(self), None, one, one, jnp.array(True))
        return alone.quantile(probability, side, (self.mode, jnp.full_like(self.mode, jnp.inf)))

    def rough_quantile(self, score: Array, near: tuple[Array, Array]) -> tuple[Array, Array]:
        own = self.moments()[1]
        # `near` describes a log-normal, whose squared coefficient of variation is one over a shape.
        mode, variance = select(near[1] < 9, (near[0], jnp.expm1(near[1] ** 2)), (self.mode, own))
        part = lambda shape, score: incomplete.rough_quantile(
            score * jnp.sqrt(1 / (shape * own)), shape * (own / variance)
        )
        z = part(self.a, self.sign * score)
        z = z if self.b is None else z - part(self.b, -self.sign * score)
        return mode + self.sign * z, jnp.sqrt(variance) + variance

    def sample(self, key: Array) -> Array:
        draw = lambda key, a: log_gamma(key, jnp.broadcast_to(a, self.mode.shape))
        first, second = jax.random.split(key)
        z = draw(first, self.a) - (0 if self.b is None else draw(second, self.b))
        return self.mode + self.sign * z


class _Constant(Family):
    component: Component

    def at(self, node: None) -> Component:
        return self.component


def chi_square(df: Array) -> LogGammaOrLogitBeta:
    """The distribution of the logarithm of a chi-square variable."""
    return LogGammaOrLogitBeta(jnp.log(df), df / 2)


class Unlinked(Distribution):
    """θ = link⁻¹(z). Its mean and sd can't be had from those of z, so they are given."""

    linked: Distribution
    mean: Array
    sd: Array
    link: Link = static()

    def mean_and_sd(self) -> tuple[Array, Array]:
        return self.mean, self.sd

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        low, high = x <= self.link.lowest, x >= self.link.highest
        z = self.link.forward(jnp.where(low | high, 0.5, x))
        return jnp.where(low | high, high == (side < 0), self.linked.tail(z, side, inclusive))

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        centre = self.link.forward(near[0])
        relative = near[1] * jnp.exp(-self.link.log_slope(centre))
        variance = relative**2 if self.link.lowest < 0 else jnp.log1p(relative**2)  # a log-normal's
        usable = jnp.isfinite(centre) & (variance > 0)
        z = self.linked.quantile(
            probability, side, (centre, jnp.where(usable, jnp.sqrt(variance), jnp.inf))
        )
        if self.link.lowest < 0:
            return z
        end = jnp.abs(z) > 0.99 * jnp.log(jnp.finfo(z.dtype).max)
        limit = jnp.where(z < 0, self.link.lowest, self.link.highest)
        return jnp.where(end, limit, self.link.inverse(jnp.where(end, 0, z)))

    def sample(self, key: Array) -> Array:
        return self.link.inverse(self.linked.sample(key))


class ExactLimits(Distribution):
    """`lower` below its median and `upper` above it: how exact intervals for counts arise."""

    lower: LogGammaOrLogitBeta
    upper: LogGammaOrLogitBeta

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        own, other = select(side < 0, (self.lower, self.upper), (self.upper, self.lower))
        tail = own.tail(x, side, inclusive)
        return jnp.where(tail < 0.5, tail, jnp.maximum(other.tail(x, side, inclusive), 0.5))

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return select(side < 0, self.lower, self.upper).quantile(probability, side, near)

    def sample(self, key: Array) -> Array:
        choice, draw = jax.random.split(key)
        either = jax.random.bernoulli(choice, shape=self.lower.mode.shape)
        return select(either, self.lower, self.upper).sample(draw)
