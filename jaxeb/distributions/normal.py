"""The normal distribution, point masses included."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.distributions.base import Component
from jaxeb.numerics.special import normal_tail_and_density, safe_sqrt


class Gaussian(Component):
    """N(mean, variance). A variance of 0 is a point mass."""

    mean: Array
    variance: Array

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.variance

    def mean_and_sd(self) -> tuple[Array, Array]:
        return self.mean, safe_sqrt(self.variance)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        excess = side * (x - self.mean)
        smooth = (self.variance > 0) & ~jnp.isinf(x)
        z = jnp.where(smooth, excess, 0) * lax.rsqrt(jnp.where(smooth, self.variance, 1))
        beyond = excess <= 0 if inclusive else excess < 0
        return jnp.where(smooth, normal_tail_and_density(z)[0], beyond)

    def tail_and_density(self, x: Array, side: Array | int) -> tuple[Array, Array, Array]:
        # With divisions, XLA computes each of these once, and not again for every use.
        sd = jnp.sqrt(self.variance)
        z = side * (x - self.mean) / sd
        tail, density = normal_tail_and_density(z)
        return tail, density / sd, -side * density * z / self.variance

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        end = probability == 0
        x = self.mean - side * ndtri(jnp.where(end, 0.5, probability)) * safe_sqrt(self.variance)
        return jnp.where(end & (self.variance > 0), side * math.inf, x)

    def sample(self, key: Array) -> Array:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + safe_sqrt(self.variance) * noise
