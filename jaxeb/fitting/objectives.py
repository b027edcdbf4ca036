"""The functions of the spread that methods maximise, and their global, differentiable peaks."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.fitting.hyperpriors import Hyperprior
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.peaks import Peaks, find_peaks
from jaxeb.priors.conjugate import Likelihood


class Objective(Pytree):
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
        optimizer: optax.GradientTransformation | None,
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


def _slope(x: Array, objective: Objective) -> Array:
    return objective.slope(x)


class ProfileLikelihood(Objective):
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
        return (zero, last), (zero, last + 1)


class SpreadPosterior(Objective):
    """The log posterior density of x = log spread. The default hyperprior is flat in the spread."""

    hyperprior: Hyperprior | None

    def spread(self, x: Array) -> Array:
        return jnp.exp(x)

    def log_prior(self, x: Array) -> Array:
        """The hyperprior's log density in x."""
        if self.hyperprior is None:
            return x
        density = jnp.asarray(self.hyperprior(self.likelihood.model.user_spread(jnp.exp(x))))
        if density.shape:
            raise ValueError(f"`hyperprior` must return a scalar, not shape {density.shape}.")
        return x + density.astype(x.dtype)

    def _prior_slope(self, x: Array) -> Array:
        return jax.jvp(self.log_prior, (x,), (jnp.ones_like(x),))[1]

    def value(self, x: Array) -> Array:
        return self.likelihood.value(jnp.exp(x), restricted=True) + self.log_prior(x)

    def slope(self, x: Array) -> Array:
        spread = jnp.exp(x)
        return self.likelihood.score(spread, spread, restricted=True) + self._prior_slope(x)

    def ranges(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        likelihood, info = self.likelihood, jnp.finfo(self.likelihood.floor.dtype)
        lowest = jnp.full_like(likelihood.floor, 0.9 * jnp.log(info.tiny))
        top = jnp.log(jnp.maximum(likelihood.ceiling, likelihood.widest))
        # Far enough up, the likelihood is a power of the spread to within rounding.
        highest = jnp.minimum(top - jnp.log(info.eps), jnp.log(likelihood.largest_spread))
        first, last = jnp.log(likelihood.floor) - 1.8, top + 0.6
        if self.hyperprior is not None:
            # It has its own scale, and is called in the user's units.
            shift = 2 * jnp.log(likelihood.model.scale)
            lowest = jnp.maximum(lowest, lowest - shift)
            highest = jnp.minimum(highest + 20, jnp.log(likelihood.largest_spread))
            highest = jnp.minimum(highest, 0.95 * jnp.log(info.max) - shift)
            first, last = first - 10, last + 10
        span = jnp.clip(first, lowest, highest), jnp.clip(last, lowest, highest)
        return span, (lowest, highest)

    def tail_slope(self) -> Array:
        """The slope as x → ∞. The spread's moments below minus this are finite."""
        highest = lax.stop_gradient(self.ranges()[1][1])
        slope = self._prior_slope(highest) - self.likelihood.residual_df / 2
        vanishes = ~(self.log_prior(highest) > -1e4)
        return jnp.where(vanishes | jnp.isnan(slope), -1e4, jnp.maximum(slope, -1e4))

    def head_slope(self) -> Array:
        """The slope as x → −∞, where the likelihood is level."""
        slope = self._prior_slope(lax.stop_gradient(self.ranges()[1][0]))
        return jnp.where(jnp.isfinite(slope), slope, 1e4)
