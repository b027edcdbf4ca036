"""A density in several dimensions, approximated by the product of its shapes along the axes.

A level of a factor with few events has a wall on one side and a long tail on the other. No normal
comes near that, but along the right axes such densities nearly factorise. Not differentiable.
"""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.numerics.linalg import matmul, squared_norms
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI

# The knots on each side aim at these values of √(2 · the fall in log density).
_SCORES = np.cumsum([0.3, 0.3, 0.35, 0.35, 0.4, 0.4, 0.45, 0.55, 0.7, 1.0])
_TIE = 1e-3


def natural_axes(effects: Array) -> Array:
    """The rotation whose every axis moves the unit that the axes before it leave least certain.

    It depends on the units alone, and so not on the order or coding of a regression's columns.

    Args:
        effects: How far each unit moves along each of some axes, of shape `(axes, units)`.
    """
    size = len(effects)

    def add_axis(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rotation, variances = state
        # Near ties go to the first unit, or rounding would settle them.
        chosen = jnp.argmax(variances >= (1 - _TIE) * jnp.max(variances))
        axis = jnp.sum(jnp.where(jnp.arange(len(variances)) == chosen, effects, 0), axis=1)
        for _ in range(2):  # the second pass clears the first's rounding
            axis -= matmul(rotation.T, matmul(rotation, axis))
            axis /= jnp.sqrt(jnp.sum(axis**2))
        rotation = jnp.where(jnp.arange(size)[:, None] == j, axis, rotation)
        return rotation, variances - matmul(effects.T, axis) ** 2

    start = jnp.zeros((size, size), effects.dtype), squared_norms(effects)
    rotation = lax.fori_loop(0, size, add_axis, start)[0]
    identity = jnp.eye(size, dtype=effects.dtype)
    # Too few units leave some axes undetermined.
    orthogonal = jnp.max(jnp.abs(matmul(rotation, rotation.T) - identity)) < 1e-3
    return jnp.where(orthogonal, rotation, identity)


class Profiles(Pytree, stored_as="axis profiles"):
    """Along each axis, a log density that is linear between knots. Both are `(knots, axes)`."""

    knots: Array
    logs: Array

    @classmethod
    def of(cls, line: Callable[[Array], Array], step: Array, needed: Array) -> Self:
        """Walk out from the origin, which should be near the peak, in both directions.

        Args:
            line: Maps a distance for each axis to the log density there, along that axis alone.
            step: For each axis, the longest first step that can't pass a wall.
            needed: If false, nothing is evaluated, and the result is a stand-in.
        """
        scores = _SCORES.astype(step.dtype)

        def walk(side: Array, origin: Array) -> tuple[Array, Array]:
            def advance(state: Any, aim: Any) -> Any:
                place, score, length, highest = state
                place += length
                height = jnp.nan_to_num(line(side * place) - origin, nan=-60, neginf=-60)
                highest = jnp.maximum(highest, height)
                reached = jnp.sqrt(2 * (highest - height))
                growth = (aim - reached) / jnp.maximum(reached - score, 1e-3)
                length *= jnp.clip(growth, 0.5, 2)
                return (place, reached, length, highest), (side * place, jnp.maximum(height, -60))

            zero = jnp.zeros_like(step)
            start = zero, zero, jnp.minimum(step, scores[0]), zero
            return lax.scan(advance, start, np.append(scores[1:], scores[-1]))[1]

        def both_ways() -> tuple[Array, ...]:
            origin = line(jnp.zeros_like(step))
            found = lax.map(lambda side: walk(side, origin), jnp.array([-1, 1], step.dtype))
            return tuple(jnp.concatenate([x[0, ::-1], 0 * x[0, :1], x[1]]) for x in found)

        even = np.concatenate([-scores[::-1], [0], scores]).astype(step.dtype)
        normal = jnp.broadcast_to(even[:, None], (len(even), len(step)))
        return cls(*lax.cond(needed, both_ways, lambda: (normal, -(normal**2) / 2)))

    def quantiles(self, levels: Array) -> tuple[Array, Array]:
        """The points at these levels, `(points, axes)`, and minus their log densities.

        Those leave out a standard normal's constant.
        """
        logs = self.logs - jnp.max(self.logs, axis=0)
        widths, rises = jnp.diff(self.knots, axis=0), jnp.diff(logs, axis=0)
        rises = jnp.where(jnp.abs(rises) < 1e-4, 1e-4, rises)
        masses = widths * jnp.exp(logs[:-1]) * jnp.expm1(rises) / rises
        before, total = jnp.cumsum(masses, axis=0) - masses, jnp.sum(masses, axis=0)
        wanted = levels * total
        cell = jnp.sum(jnp.where(wanted >= before[1:, None], 1, 0), axis=0)
        below, start, log, slope = (
            jnp.take_along_axis(x, cell, axis=0, mode="promise_in_bounds")
            for x in (before, self.knots[:-1], logs[:-1], rises / widths)
        )
        rise = jnp.log1p(jnp.maximum((wanted - below) * slope * jnp.exp(-log), 1e-6 - 1))
        volumes = jnp.log(total) - HALF_LOG_TWO_PI - log - rise
        return start + rise / slope, jnp.sum(volumes, axis=1)
