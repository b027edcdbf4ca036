"""Where a function with one peak has its mass, found from its values alone. Not differentiable."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.roots import find_root

_LOG_DISTANCE = 40.0


def mode(function: Callable[[Array], Array], start: Array) -> Array:
    """The peak of an elementwise log density; for a monotone one, where it has levelled off."""
    slope_at = lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

    def propose(x: Array) -> tuple[Array, Array, Array]:
        slope, bend = jax.jvp(slope_at, (x,), (jnp.ones_like(x),))
        step = jnp.where(slope == 0, 0, jnp.where(bend < 0, -slope / bend, jnp.nan))
        return step, jnp.where(jnp.isnan(slope), x < start, slope > 0), jnp.abs(step * slope) < 1e-4

    return find_root(propose, start, 1.0)


def contours(function: Callable[[Array], Array], peak: Array, falls: tuple[float, ...]) -> Array:
    """Where the function is each of `falls` below its peak: first on the left, then the right."""
    column = lambda values: jnp.array(values, peak.dtype).reshape(-1, *(1,) * peak.ndim)
    sides, level = column([-1] * len(falls) + [1] * len(falls)), function(peak) - column(falls * 2)

    def bisect(state: tuple[Array, Array]) -> tuple[Array, Array]:
        log_distance, step = state
        values = jax.vmap(function)(peak + sides * jnp.exp(log_distance))
        above = (values > level) & (values < jnp.inf)  # far out, a density may overflow either way
        return log_distance + jnp.where(above, step, -step), step / 2

    start = (jnp.zeros_like(level), jnp.asarray(_LOG_DISTANCE / 2, peak.dtype))
    return peak + sides * jnp.exp(lax.while_loop(lambda s: s[1] > 1e-4, bisect, start)[0])
