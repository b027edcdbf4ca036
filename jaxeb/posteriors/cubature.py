"""Points for integrating over a density that is roughly a standard normal, in a few dimensions.

Up to two dimensions they are a lattice: Gauss and Hermite's if the density is nearly normal, or
else an even one, stretched to follow long tails. In more they are a quasi-random sample. Either
way the caller weights each point by the true density.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.hermite_e import hermegauss

from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.loops import select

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

    def turned(self, root: Array) -> Array:
        """The root of the same covariance, rootᵀ·root, that the points should multiply."""
        return root

    def tempered(self, log_weights: Array) -> Array:
        """The log weights of the first `count` points, made safe to use."""
        return log_weights


class Lattice(Cubature):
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


class Sample(Cubature):
    """Quasi-random points, more for each step up in `effort`. The origin has no weight.

    Attributes:
        turn: Rules with different turns have different points, so their errors average out.
    """

    turn: Array
    dimensions: int = static()

    @property
    def _counts(self) -> tuple[int, int, int]:
        fewest = 2 ** math.ceil(math.log2(4 * self.dimensions))
        return fewest, max(64, 2 * fewest), max(2048 if self.fine else 256, 4 * fewest)

    def _by_effort(self, values: tuple[float, float, float]) -> Array:
        return jnp.select([self.effort < 2, self.effort < 3], list(values[:2]), values[2])

    @property
    def count(self) -> Array:
        return 1 + self._by_effort(self._counts).astype(jnp.int32)

    @property
    def blur(self) -> Array:
        return self._by_effort((0.5, 0.18, 0.08)).astype(self.turn.dtype)

    def placed(self) -> tuple[Array, Array]:
        ends = itertools.pairwise((0, *self._counts))
        blocks = (normal_points(self.dimensions, end - start, start) for start, end in ends)
        points = np.vstack([np.zeros(self.dimensions), *blocks]).astype(self.turn.dtype)
        volumes = np.where(points.any(axis=1), 0.5 * np.sum(points**2, axis=1), -np.inf)
        # A skewed density has one long tail, which a wider sample reaches.
        width = self._by_effort((1, 1, 1 + 0.6 / self.dimensions)).astype(points.dtype)
        volume = self.dimensions * jnp.log(width) - jnp.log(self.count.astype(points.dtype) - 1)
        return width * points, volume + volumes

    def turned(self, root: Array) -> Array:
        axes = np.arange(1, self.dimensions + 1)
        for seed in (0.618, 0.414):  # two reflections
            speeds, phases = (x.astype(root.dtype) for x in (1 + 2 * (seed * axes % 1), axes**2))
            normal = jnp.cos(self.turn * speeds + phases)
            root -= 2 * normal[:, None] * matmul(root.T, normal) / jnp.sum(normal**2)
        return root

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
def normal_points(dimensions: int, count: int, skip: int = 0) -> np.ndarray:
    """Quasi-random normal points, mirrored and whitened to integrate every cubic exactly."""
    from scipy.stats import qmc  # slow to import, and rarely needed

    draws = qmc.MultivariateNormalQMC(np.zeros(dimensions), seed=0).random(
        2 ** math.ceil(math.log2((skip + count) // 2))
    )
    half = draws[skip // 2 :][: count // 2]
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.concatenate([half, -half])


def cubature(effort: Array, step: Array, reach: Array, turn: Array, fine: bool) -> Cubature:
    """The rule for as many dimensions as `step` has. See `Lattice` and `Sample`."""
    if (len(step), fine) in _RADIUS:
        return Lattice(effort, fine, step, reach)
    return Sample(effort, fine, turn, len(step))
