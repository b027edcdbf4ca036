"""Points for integrating over a density that is roughly a standard normal, in a few dimensions.

Up to two dimensions they are a lattice, stretched to follow long tails. In more they are a fixed
quasi-random sample. Either way the caller weights each point by the true density.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.pytree import Pytree, static

_LATTICE_DIMENSIONS = 2
_RADIUS = {(1, False): 11, (2, False): 8, (1, True): 80, (2, True): 18}


@functools.cache
def unit_points(dimensions: int, fine: bool) -> np.ndarray:
    """The points before any scaling, nearest the origin first."""
    if dimensions <= _LATTICE_DIMENSIONS:
        radius = _RADIUS.get((dimensions, fine), 0)
        points = np.array(list(itertools.product(range(-radius, radius + 1), repeat=dimensions)))
        points = points[np.sum(points**2, axis=1) <= (radius + 0.4) ** 2].astype(float)
    else:
        from scipy.stats import qmc  # slow to import, and rarely needed

        count = 2 ** int(np.ceil(np.log2(max(256 if fine else 64, 2 * dimensions))))
        half = qmc.MultivariateNormalQMC(np.zeros(dimensions), seed=0).random(count)
        # Mirrored and whitened, the points integrate every cubic exactly.
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / count)).T
        points = np.concatenate([half, -half])
    return points[np.argsort(np.sum(points**2, axis=1), kind="stable")]


class Cubature(Pytree):
    """A rule that suits one density.

    Attributes:
        step: Per axis, the lattice's spacing at the origin.
        reach: Per axis, how far out the density matters.
        fine: Use many more points.
    """

    step: Array
    reach: Array
    fine: bool = static()

    @property
    def points(self) -> np.ndarray:
        """The unscaled points."""
        return unit_points(self.step.shape[-1], self.fine)

    @property
    def is_lattice(self) -> bool:
        """False for the quasi-random sample, which ignores `step` and `reach`."""
        return self.step.shape[-1] <= _LATTICE_DIMENSIONS

    @property
    def _radius(self) -> int:
        return _RADIUS.get((self.step.shape[-1], self.fine), 1)

    @property
    def _spacing(self) -> Array:
        return self.step * (_RADIUS.get((self.step.shape[-1], False), 1) / self._radius)

    @property
    def blur(self) -> Array:
        """The sd of a kernel that, put on each point, hides the gaps between them."""
        if not self.is_lattice:
            return jnp.full((), 0.25, self.step.dtype)
        # A lattice's shadow on a line is finer than its spacing, if it has two dimensions.
        return 0.5 / self.step.shape[-1] * jnp.max(self._spacing)

    @property
    def count(self) -> Array:
        """How many of the points are within reach."""
        if not self.is_lattice:
            return jnp.int32(len(self.points))
        radii = np.linalg.norm(self.points, axis=1).astype(self.step.dtype)
        return jnp.sum(radii <= jnp.max(self.reach / self._spacing, initial=0), dtype=jnp.int32)

    def place(self, point: Array) -> tuple[Array, Array]:
        """Where one of `points` goes, and the log of the volume that it stands for."""
        if not self.is_lattice:
            return point, 0.5 * jnp.sum(point**2)
        stretch = jnp.maximum(self.reach / (self._radius * self._spacing) - 1, 0)
        stretch *= (point / self._radius) ** 4
        volume = jnp.sum(jnp.log(self._spacing * (1 + 5 * stretch)))
        return point * self._spacing * (1 + stretch), volume
