"""The rules that choose a mixture prior's grid and bandwidth from one dataset's cleaned units."""

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.families.mixture.pilot import PilotEstimates, smoothing_ratio
from jaxeb.model.units import Units
from jaxeb.numerics.order import sort

_MARGIN = 2  # standard errors of grid beyond the extreme units
_LONGEST_GAP = 6  # standard errors between neighbours, past which the grid jumps


def scale_grid(pilot: PilotEstimates, centre: Array, size: int, most: float | None = None) -> Array:
    """0, then a geometric series from the least scale that k units can detect to beyond the data.

    Finer scales would only draw the pseudo-units towards complete pooling.
    """
    finest = jnp.maximum(pilot.extreme(pilot.se, -1), pilot.typical_se / 20)
    finest *= jnp.maximum(pilot.count, 1) ** -0.3
    reach = pilot.extreme(jnp.abs(pilot.estimate - centre) - pilot.se, 1)
    widest = 2 * jnp.maximum(reach, 2 * pilot.typical_se)
    if most is not None:
        widest = jnp.minimum(widest / 3, most)
        finest = jnp.minimum(finest, widest / 4)
    return jnp.pad(ladder(finest, widest, size - 1, 0.5), (1, 0))


def ladder(finest: Array | float, widest: Array, size: int, longest_step: float) -> Array:
    """A geometric series. If it must reach a wild outlier, only its last few steps are long."""
    steps, span = jnp.linspace(0, 1, size, dtype=widest.dtype), jnp.log(widest / finest)
    even = jnp.minimum(span, longest_step * (size - 1))
    return finest * jnp.exp(even * steps + (span - even) * steps**6)


def ordered(pilot: PilotEstimates) -> Array:
    """The used estimates in order, followed by copies of the largest."""
    return sort(jnp.where(pilot.used, pilot.estimate, pilot.extreme(pilot.estimate, 1)))


def support_grid(
    units: Units, pilot: PilotEstimates, values: Array, size: int
) -> tuple[Array, Array]:
    """Evenly spaced points that jump over long gaps in the ordered `values`, and their spacing.

    An outlier then costs the bulk of the data a few points, however far away it is.
    """
    data, margin = units.data, _MARGIN * pilot.resolved_se

    def beyond(end: float, last: Array, side: int) -> Array:
        """A count of 0 allows any θ near the end of its range, down to what k units can detect."""
        reach = side * (pilot.estimate - last) + jnp.log1p(pilot.count) + 1
        return jnp.maximum(pilot.extreme(jnp.where(data.raw == end, reach, 0), 1), margin)

    below, above = beyond(data.link.lowest, values[0], -1), beyond(data.link.highest, values[-1], 1)
    gaps = jnp.diff(values, prepend=values[:1])

    def shorten(_: Array, longest: Array) -> Array:
        """A gap keeps two spacings, so that the units on each side of it have a point nearby."""
        spacing = (jnp.sum(jnp.minimum(gaps, longest)) + below + above) / (size - 1)
        return jnp.maximum(2 * spacing, _LONGEST_GAP * pilot.resolved_se)

    longest = lax.fori_loop(0, 12, shorten, jnp.full_like(margin, jnp.inf))
    along = jnp.cumsum(jnp.minimum(gaps, longest))
    spacing = (along[-1] + below + above) / (size - 1)
    wanted = spacing * jnp.arange(size, dtype=values.dtype) - below
    after = jnp.minimum(jnp.searchsorted(along, wanted), len(along) - 1)
    before = jnp.maximum(after - 1, 0)
    nearest = jnp.where(wanted - along[before] < along[after] - wanted, before, after)
    return data.link.inverse(values[nearest] + (wanted - along[nearest])), spacing


def bandwidth(pilot: PilotEstimates, values: Array) -> Array:
    """Smoothing that keeps intervals honest: more with fewer units, and with a wider spread."""
    count = jnp.maximum(pilot.count, 1)
    quarter = jnp.floor((count - 1) / 4)
    lower, upper = values[_places(pilot, jnp.stack([quarter, count - 1 - quarter]))]
    spread = (upper - lower) / 1.35
    by_noise = pilot.resolved_se * smoothing_ratio(count)
    return by_noise * jnp.sqrt(1 + (0.5 * count**-0.2 * spread / by_noise) ** 2)


def _places(pilot: PilotEstimates, ranks: Array) -> Array:
    """Where the units with these ranks, counted from 0, are among the `ordered` estimates."""
    if pilot.weighting.weights is None:
        return ranks.astype(jnp.int32)
    order = jnp.argsort(jnp.where(pilot.used, pilot.estimate, jnp.inf))
    ends = jnp.cumsum(pilot.weighting.counts(ranks.dtype)[order])
    return jnp.minimum(jnp.searchsorted(ends, ranks + 0.5), len(ends) - 1)
