"""The functions of the spread that methods maximise, and their global, differentiable peaks."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.families.conjugate.likelihood import Likelihood
from jaxeb.model.hyperpriors import Hyperprior, log_density_of
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.optimise import Optimizer
from jaxeb.numerics.peaks import Peaks, find_peaks
from jaxeb.runtime.loops import select


class SpreadObjective(Pytree):
    """A function of a coordinate x, in which the likelihood varies on a scale of about 1."""

    likelihood: Likelihood

    def spread(self, x: Array) -> Array:
        """The working spread at x."""
        raise NotImplementedError

    def value(self, x: Array) -> Array:
        """The objective, up to a constant."""
        raise NotImplementedError

    def slope(self, x: Array) -> Array:
        """Its derivative."""
        raise NotImplementedError

    def ranges(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """The range of x to scan, and the bounds on x."""
        raise NotImplementedError

    def peak(
        self,
        optimizer: Optimizer | None,
        skip: Array,
        depth: Array | float = 0.0,
    ) -> tuple[Array, Peaks]:
        """The maximiser with its derivatives, and the search's constant findings."""
        constant = lax.stop_gradient(self)
        span, limits = constant.ranges()
        peaks = find_peaks(
            constant.value,
            constant.slope,
            span,
            limits,
            optimizer=optimizer,
            skip=skip,
            depth=depth,
        )
        free = (peaks.best.x > limits[0]) & ~skip
        return implicit_root(_slope, peaks.best.x, self, free), peaks


def _slope(x: Array, objective: SpreadObjective) -> Array:
    return objective.slope(x)


class ProfileLikelihood(SpreadObjective):
    """The likelihood in x = log(1 + spread/floor), which reaches a spread of exactly 0."""

    restricted: bool = static()

    def spread(self, x: Array) -> Array:
        return self.likelihood.floor * jnp.expm1(x)

    def value(self, x: Array) -> Array:
        return self.likelihood.value(self.spread(x), self.restricted)

    def slope(self, x: Array) -> Array:
        spread = self.spread(x)
        return self.likelihood.score(spread, spread + self.likelihood.floor, self.restricted)

    def ranges(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        last = jnp.log(self.likelihood.ceiling) - jnp.log(self.likelihood.floor)
        zero = jnp.zeros_like(last)
        return (zero, last), (zero, last + 14)


class SpreadPosterior(SpreadObjective):
    """The log posterior density of x = log spread, under the user's hyperprior or the family's.

    If the user's is 0 outside an interval, x maps the whole line onto that interval, so the
    density stays smooth.

    Attributes:
        least: The lower end of the hyperprior's support.
        log_width: The log of the support's length, which is usually infinite.
    """

    hyperprior: Hyperprior | None
    least: Array | None = None
    log_width: Array | None = None

    @classmethod
    def of(cls, likelihood: Likelihood, hyperprior: Hyperprior | None) -> Self:
        """Find where the hyperprior is positive."""
        if hyperprior is None:
            return cls(likelihood.with_own_hyperprior(), None)
        constant = lax.stop_gradient(cls(likelihood, hyperprior))
        lowest, highest = constant.ranges()[1]
        alive = jax.vmap(lambda x: constant.log_prior(x) > -jnp.inf)
        knots = jnp.linspace(lowest, highest, 1024)
        first, last = jnp.argmax(alive(knots)), jnp.argmax(alive(knots[::-1]))
        inside = jnp.stack([knots[first], knots[-1 - last]])

        def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            return select(alive(middle), (middle, ends[1]), (ends[0], middle))

        inside, _ = lax.fori_loop(0, 60, bisect, (inside, jnp.stack([lowest, highest])))
        margin = 64 * jnp.finfo(lowest.dtype).eps
        least = jnp.where(first > 0, jnp.exp(inside[0]) * (1 + margin), 0)
        log_width = jnp.log(jnp.exp(inside[1]) * (1 - margin) - least)
        return cls(
            likelihood, hyperprior, least, jnp.where(inside[1] < highest - 12, log_width, jnp.inf)
        )

    @property
    def bounded(self) -> Array:
        """Whether the hyperprior caps the spread."""
        return jnp.array(False) if self.log_width is None else self.log_width < jnp.inf

    def _log_room(self, x: Array) -> Array:
        """The log of the share of the support that lies above x."""
        if self.log_width is None:
            return jnp.zeros_like(x)
        return jax.nn.log_sigmoid(jnp.minimum(self.log_width, 1e4) - x)

    def spread(self, x: Array) -> Array:
        if self.least is None or self.log_width is None:
            return jnp.exp(x)
        share = jax.nn.sigmoid(x - jnp.minimum(self.log_width, 1e4))
        width = jnp.exp(jnp.where(self.bounded, self.log_width, 0))
        return self.least + jnp.where(self.bounded, width * share, jnp.exp(x))

    def log_prior(self, x: Array) -> Array:
        """The log density in x of the user's hyperprior, or else of a flat one."""
        if self.hyperprior is None:
            return x
        density = log_density_of(self.hyperprior, self.likelihood.model.user_spread(self.spread(x)))
        return x + 2 * self._log_room(x) + density

    def _prior_slope(self, x: Array) -> Array:
        return jax.jvp(self.log_prior, (x,), (jnp.ones_like(x),))[1]

    def value(self, x: Array) -> Array:
        return self.likelihood.value(self.spread(x), restricted=True) + self.log_prior(x)

    def slope(self, x: Array) -> Array:
        per = jnp.exp(x + 2 * self._log_room(x))
        return self.likelihood.score(self.spread(x), per, restricted=True) + self._prior_slope(x)

    def ranges(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        likelihood, info = self.likelihood, jnp.finfo(self.likelihood.floor.dtype)
        lowest = jnp.log(likelihood.smallest_spread)
        top = jnp.log(jnp.maximum(likelihood.ceiling, likelihood.widest))
        # Far enough up, the likelihood is a power of the spread to within rounding.
        highest = jnp.minimum(top - jnp.log(info.eps), jnp.log(likelihood.largest_spread))
        first, last = jnp.log(likelihood.floor) - 1.8, top + 0.6
        if self.hyperprior is not None:
            # It has its own scale, and is called in the user's units.
            shift = 2 * jnp.log(likelihood.model.scale)
            lowest = jnp.maximum(lowest, 0.9 * jnp.log(info.tiny) - shift)
            highest = jnp.minimum(highest + 20, jnp.log(likelihood.largest_spread))
            highest = jnp.minimum(highest, 0.95 * jnp.log(info.max) - shift)
            first, last = first - 10, last + 10
        span = jnp.clip(first, lowest, highest), jnp.clip(last, lowest, highest)
        return span, (lowest, highest)

    def tail_slope(self) -> Array:
        """The slope as x → ∞. The spread's moments below minus this are finite."""
        highest = lax.stop_gradient(self.ranges()[1][1])
        slope = self._prior_slope(highest) + jnp.where(self.bounded, 0, self.likelihood.tail_power)
        vanishes = ~(self.log_prior(highest) > -1e4)
        return jnp.where(vanishes | jnp.isnan(slope), -1e4, jnp.maximum(slope, -1e4))

    def head_slope(self) -> Array:
        """The slope as x → −∞, where the likelihood is level."""
        slope = self._prior_slope(lax.stop_gradient(self.ranges()[1][0]))
        return jnp.where(jnp.isfinite(slope), slope, 1e4)
