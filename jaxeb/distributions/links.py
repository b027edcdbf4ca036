"""Maps from the range of θ to the whole line."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

FAR = 1000.0
"""On a link's scale, this stands for the end of θ's range: its inverse is exactly 0 or 1."""


class Link(NamedTuple):
    """A link function, for θ strictly between `lowest` and `highest`.

    Attributes:
        log_slope: The log of dθ/dz, as a function of z = forward(θ).
    """

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log_slope: Callable[[Array], Array]
    lowest: float
    highest: float

    def clipped(self, theta: Array) -> Array:
        """`forward`, but ±`FAR` at the ends of the range and beyond, with derivative 0."""
        low, high = theta <= self.lowest, theta >= self.highest
        inside = self.forward(jnp.where(low | high, 0.5, theta))
        return jnp.where(low, -FAR, jnp.where(high, FAR, inside))


def _finite_exp(z: Array) -> Array:
    """One unit's overflow would put NaN into the gradients of all."""
    return jnp.exp(jnp.minimum(z, 0.99 * jnp.log(jnp.finfo(z.dtype).max)))


def _log_sigmoid_slope(z: Array) -> Array:
    return jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)


IDENTITY = Link(jnp.positive, jnp.positive, jnp.zeros_like, -jnp.inf, jnp.inf)
LOG = Link(jnp.log, _finite_exp, jnp.positive, 0.0, jnp.inf)
LOGIT = Link(jax.scipy.special.logit, jax.nn.sigmoid, _log_sigmoid_slope, 0.0, 1.0)

LINKS = {"real": IDENTITY, "positive": LOG, "probability": LOGIT}


def damping(longest: Array) -> Array:
    """The share of Newton's step to take on a log or logit scale, if it moves a unit so far."""
    far = jnp.maximum(longest, 0.5)
    return (0.5 + 0.5 * jnp.log(2 * far)) / far
