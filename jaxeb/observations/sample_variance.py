"""Variances estimated from normal samples."""

import math
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta, Unlinked
from jaxeb.distributions.host import HUGE, HostGammaOrBeta, linked
from jaxeb.distributions.links import FAR
from jaxeb.numerics import incomplete
from jaxeb.numerics.sampling import log_gamma
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation

_ROUNDING_DEPTH = math.log(1e8)
_OUTLIER_DEPTH = math.log(1e20)


class SampleVariance(Observation, stored_as="SampleVariance"):
    """Sample variances s²ᵢ ~ θᵢ · χ²(dfᵢ)/dfᵢ, where θ is a variance.

    Args:
        s2: Shape `(..., k)`. One that is 0, or only rounding error, is left out of fitting the
            prior, and is still moderated.
        df: Their degrees of freedom. 0 marks a unit as unobserved.
        where: A boolean mask. Units where it is false are unobserved, and may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> eb.SampleVariance([0.5, 2.0], df=[4, 0]).observed
        Array([ True, False], dtype=bool)
    """

    s2: Array
    df: Array

    domain: ClassVar[str] = "positive"
    theta_name: ClassVar[str] = "variance"
    is_scale: ClassVar[bool] = True

    def __init__(self, s2: ArrayLike, *, df: ArrayLike, where: ArrayLike | None = None) -> None:
        self._store(where, s2=s2, df=df)

    @property
    def raw(self) -> Array:
        """The variances `s2`."""
        return self.s2

    @property
    def _informative(self) -> Array:
        return self.df != 0

    @property
    def used_in_fit(self) -> Array:
        return self.observed & (self.s2 > 0)

    @property
    def log_s2(self) -> Array:
        """log s², with 0 in place of −∞."""
        return jnp.log(jnp.where(self.s2 > 0, self.s2, 1))

    def _value_checks(self) -> list[Check]:
        return [self._non_negative("s2"), self._non_negative("df")]

    def without_rounding(
        self, offset: Array | None, weights: Array | None, centre: Array | None
    ) -> Self:
        """Least squares leaves a constant row a tiny variance, far below the others. Make it 0."""
        logs, weighting = (
            self.log_s2 - (0 if offset is None else offset),
            Weighting(self.used_in_fit, weights),
        )
        # The larger variances set the scale, because the tiny ones may be in the majority.
        larger = weighting.only(logs >= weighting.average(logs))
        typical, count = larger.average(logs), larger.count(self.dtype)
        scatter = larger.average(jnp.abs(logs - typical))
        # If they are few they may be the outliers, unless the gap is too wide for that.
        depth = jnp.where(4 * count < weighting.count(self.dtype), _OUTLIER_DEPTH, _ROUNDING_DEPTH)
        # Few degrees of freedom, or widely differing units, can give a tiny variance honestly.
        depth = jnp.maximum(jnp.maximum(depth, 10 * scatter), 25 / self.df)
        tiny = (logs < typical - depth) & (count >= 3)
        if centre is not None:
            tiny &= self.s2 < 1e-6 * centre
        return self._replace(s2=jnp.where(tiny, 0, self.s2))

    def log_density(self, theta: Array) -> Array:
        """An `s2` of 0 has density 0, so it gets the limit of the terms that depend on θ."""
        log_theta = jnp.log(jnp.where(theta > 0, theta, 1))
        value = incomplete.log_density(self.log_s2 - log_theta, self.df / 2) - self.log_s2
        return jnp.where(
            theta > 0, jnp.where(self.s2 > 0, value, -self.df / 2 * log_theta), -jnp.inf
        )

    def normal_approximation(self) -> tuple[Array, Array]:
        smallest = jnp.min(
            jnp.where(self.used_in_fit, self.log_s2, jnp.inf), axis=-1, keepdims=True
        )
        estimate = jnp.where(self.s2 > 0, self.log_s2, jnp.where(smallest < jnp.inf, smallest, 0))
        return estimate, jnp.sqrt(2 / self.df * (1 + 1 / self.df))

    def sample(self, key: Array, theta: Array) -> Array:
        shape = jnp.where(self.observed, self.df, 1) / 2
        return theta * jnp.exp(log_gamma(key, shape))

    def host_threshold(self, value: np.ndarray) -> HostGammaOrBeta:
        return HostGammaOrBeta(linked(self.domain, value), HUGE, np.asarray(self.df) / 2)

    def host_noise(self, theta: np.ndarray) -> np.ndarray:
        return 2 / np.asarray(self.df)

    def raw_distribution(self) -> Distribution:
        """The chi-square interval."""
        mode = jnp.where(self.s2 > 0, self.log_s2, -FAR)
        linked = LogGammaOrLogitBeta(mode, self.df / 2, sign=-1)
        return Unlinked(linked, self.s2, self.s2 * jnp.sqrt(2 / self.df), self.link)
