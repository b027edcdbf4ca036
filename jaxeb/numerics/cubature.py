"""Points for integrating over a density that is roughly a standard normal, in a few dimensions.

Up to two dimensions they are a lattice: Gauss and Hermite's if the density is nearly normal, or
else an even one, stretched to follow long tails. In more they are a quasi-random sample. Either
way the caller weights each point by the true density.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermegauss
lazy from scipy import special
lazy from scipy.stats import qmc

from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.profiles import Profiles
from jaxeb.runtime.blocks import unbatched
from jaxeb.runtime.loops import batch_max, select

MOST_LATTICE_AXES = 2
_RADIUS = {(1, False): 11, (2, False): 8, (1, True): 80, (2, True): 18}


class Cubature(Pytree):
    """A rule that suits one density.

    Attributes:
        effort: 1 or 2 for a nearly normal density, and 3 for any other.
        fine: Use many more points.
    """

    effort: Array
    fine: bool = static()

    @property
    def count(self) -> Array:
        """How many of the points are needed."""
        raise NotImplementedError

    @property
    def blur(self) -> Array:
        """The sd of a kernel that, put on each point, hides the gaps between them."""
        raise NotImplementedError

    def placed(self) -> tuple[Array, Array]:
        """The points, the origin first, and the log of the volume that each stands for."""
        raise NotImplementedError

    def following(self, line: Callable[[Array], Array], step: Array) -> Self:
        """The rule, fitted to the density along each axis if it has a use for that.

        The arguments are as for `Profiles.of`.
        """
        return self

    def turned(self, root: Array) -> Array:
        """The root of the same covariance, rootᵀ·root, that the points should multiply."""
        return root

    def tempered(self, log_weights: Array) -> Array:
        """The log weights of the first `count` points, made safe to use."""
        return log_weights


class Lattice(Cubature, stored_as="lattice rule"):
    """A Gauss-Hermite rule with `effort` points on each side, or at effort 3, an even one.

    Attributes:
        step: Per axis, the even lattice's spacing at the origin.
        reach: Per axis, how far out the density matters.
    """

    step: Array
    reach: Array

    @property
    def _radius(self) -> int:
        return _RADIUS[len(self.step), self.fine]

    @property
    def _points(self) -> np.ndarray:
        return _lattice_points(len(self.step), self._radius).astype(self.step.dtype)

    @property
    def _spacing(self) -> Array:
        return self.step * (_RADIUS[len(self.step), False] / self._radius)

    @property
    def count(self) -> Array:
        radius = jnp.where(self.effort < 3, self.effort + 0.45, jnp.max(self.reach / self._spacing))
        return jnp.sum(jnp.where(np.linalg.norm(self._points, axis=1) <= radius, 1, 0), dtype="i4")

    @property
    def blur(self) -> Array:
        gap = jnp.where(self.effort < 3, self._hermite(jnp.ones(()))[0], jnp.max(self._spacing))
        # A lattice's shadow on a line is finer than its spacing, if it has two dimensions.
        return 0.43 / len(self.step) * gap

    def placed(self) -> tuple[Array, Array]:
        points = jnp.asarray(self._points)
        if len(self.step) > 1:
            points = unbatched(points)  # or every dataset would pay for the greatest effort
        stretch = jnp.maximum(self.reach / (self._radius * self._spacing) - 1, 0)
        stretch *= (points / self._radius) ** 4
        even = points * self._spacing * (1 + stretch), self._spacing * (1 + 5 * stretch)
        places, widths = select(self.effort < 3, self._hermite(points), even)
        return places, jnp.sum(jnp.log(widths), axis=1)

    def _hermite(self, numbers: Array) -> tuple[Array, Array]:
        """The Gauss-Hermite nodes with these numbers, and their widths."""
        place = jnp.zeros_like(numbers, self.step.dtype)
        width = jnp.ones_like(place)
        for side in (1, 2):
            nodes, weights = (x[side:].tolist() for x in hermegauss(2 * side + 1))
            for number, (node, weight) in enumerate(zip(nodes, weights, strict=True)):
                chosen = (self.effort == side) & (jnp.abs(numbers) == number)
                place = jnp.where(chosen, jnp.where(numbers < 0, -node, node), place)
                width = jnp.where(chosen, weight * math.exp(node**2 / 2), width)
        return place, width


@functools.cache
def _lattice_points(dimensions: int, radius: int) -> np.ndarray:
    points = np.array(list(itertools.product(range(-radius, radius + 1), repeat=dimensions)))
    norms = np.linalg.norm(points, axis=1)
    return points[np.argsort(norms, kind="stable")[: np.sum(norms <= radius + 0.4)]]


class Sample(Cubature, stored_as="quasi-random rule"):
    """Quasi-random points, more for each step up in `effort`. The origin has no weight.

    Attributes:
        turn: Rules with different turns have different points, so their errors average out.
        profiles: If given, at effort 3 the points follow them along each axis, and not a normal.
    """

    turn: Array
    dimensions: int = static()
    profiles: Profiles | None = None

    @property
    def _counts(self) -> tuple[int, int, int]:
        fewest = 2 ** math.ceil(math.log2(4 * self.dimensions))
        most = 2048 if self.fine else 256 if self.profiles is None else 128
        return fewest, max(64, 2 * fewest), max(most, 4 * fewest)

    def _by_effort(self, values: tuple[float, float, float]) -> Array:
        return jnp.select([self.effort < 2, self.effort < 3], list(values[:2]), values[2])

    @property
    def _profiled(self) -> Array:
        return (self.effort >= 3) & (self.profiles is not None)

    @property
    def count(self) -> Array:
        return 1 + self._by_effort(self._counts).astype(jnp.int32)

    @property
    def blur(self) -> Array:
        finest = 0.08 if self.profiles is None else 0.04
        return self._by_effort((0.5, 0.18, finest)).astype(self.turn.dtype)

    def following(self, line: Callable[[Array], Array], step: Array) -> Self:
        # Flattening allows for a density that does not factorise. In many dimensions it only
        # makes the weights noisy.
        flattened = lambda x: line(x) / (1 + 4 / self.dimensions**2)
        needed = batch_max(self.effort >= 3)
        return self._replace(profiles=Profiles.of(flattened, step, needed))

    def placed(self) -> tuple[Array, Array]:
        dtype, ends = self.turn.dtype, itertools.pairwise((0, *self._counts))
        blocks = (normal_points(self.dimensions, end - start, start) for start, end in ends)
        normal = np.vstack(list(blocks)).astype(dtype)
        # A skewed density has one long tail, which a wider sample reaches.
        width = self._by_effort((1, 1, 1 + 0.6 / self.dimensions)).astype(dtype)
        width = unbatched(width)  # as for a lattice
        # Every density here leaves out the normal's constant.
        rule = width * normal, self.dimensions * jnp.log(width) + 0.5 * np.sum(normal**2, axis=1)
        if (profiles := self.profiles) is not None:
            levels = jnp.asarray(even_levels(self.dimensions, len(normal)).astype(dtype))
            levels = jnp.roll(levels, (97 * self.turn).astype(jnp.int32), axis=1)
            placed = lambda: select(self._profiled, profiles.quantiles(levels), rule)
            rule = lax.cond(batch_max(self._profiled), placed, lambda: rule)
        points, volumes = rule
        volumes -= jnp.log(self.count.astype(dtype) - 1)
        return jnp.pad(points, ((1, 0), (0, 0))), jnp.pad(volumes, (1, 0), constant_values=-jnp.inf)

    def turned(self, root: Array) -> Array:
        axes, turned = np.arange(1, self.dimensions + 1), root
        for seed in (0.618, 0.414):  # two reflections
            speeds, phases = (x.astype(root.dtype) for x in (1 + 2 * (seed * axes % 1), axes**2))
            normal = jnp.cos(self.turn * speeds + phases)
            turned -= 2 * normal[:, None] * matmul(turned.T, normal) / jnp.sum(normal**2)
        return jnp.where(self._profiled, root, turned)

    def tempered(self, log_weights: Array) -> Array:
        """In many dimensions a few points could take all the weight. Flatten them if so."""
        index = np.arange(len(log_weights))
        used = (index > 0) & (index < self.count)
        log_weights = jnp.where(used, log_weights, 0)
        weights = jax.nn.softmax(jnp.where(used, log_weights, -jnp.inf))
        power = jnp.minimum(1 / jnp.sum(weights**2) / 6, 1)  # 1 if six points or more count
        flattened = power * log_weights + (1 - power) * jnp.mean(log_weights, where=used)
        return jnp.where(used, flattened, -jnp.inf)


@functools.cache
def even_levels(dimensions: int, count: int) -> np.ndarray:
    """Mirrored, nearly uncorrelated points of the unit cube, evenly spaced along every axis."""
    points = normal_points(dimensions, count)
    for _ in range(4):
        levels = (np.argsort(np.argsort(points, axis=0), axis=0) + 0.5) / count
        points = special.ndtri(levels)
        points = points @ np.linalg.inv(np.linalg.cholesky(points.T @ points)).T
    return levels


@functools.cache
def normal_points(dimensions: int, count: int, skip: int = 0) -> np.ndarray:
    """Quasi-random normal points, mirrored and whitened to integrate every cubic exactly."""
    draws = qmc.MultivariateNormalQMC(np.zeros(dimensions), seed=0).random(
        2 ** math.ceil(math.log2((skip + count) // 2))
    )
    half = draws[skip // 2 :][: count // 2]
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.concatenate([half, -half])


def cubature(effort: Array, step: Array, reach: Array, turn: Array, fine: bool) -> Cubature:
    """The rule for as many dimensions as `step` has. See `Lattice` and `Sample`."""
    if len(step) <= MOST_LATTICE_AXES:
        return Lattice(effort, fine, step, reach)
    return Sample(effort, fine, turn, len(step))
