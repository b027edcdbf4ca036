"""A faint, heavy tail beside a learned mixture, so that a unit far from the rest is believed.

A mixture of normals would drag such a unit to its nearest component, with a short interval. The
tail is so wide that any one unit sees it as flat. So in that unit's column of the table it is one
more normal, centred on the unit's own estimate and weighted by the tail's density there.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxeb.distributions.links import IDENTITY
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.model.predictor import centres, stretch
from jaxeb.model.units import Units
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI

_UNITS = 0.01  # its weight, in units' worth
_REACH = 3  # its scale, in typical distances from the centre
_WIDTH = 30  # of the normal that stands in for it, in the unit's standard errors
_WIDEST_ON_LINK = 2  # a count of 0 would follow a wider one down without end


class OutlierTail(NamedTuple):
    """Student's t on 2 degrees of freedom, on the link's scale, and its share of the prior."""

    weight: Array
    centre: Array
    scale: Array

    @classmethod
    def of(cls, pilot: PilotEstimates, centre: Array) -> Self:
        """The tail for these units. A few outliers among them hardly move it."""
        distances = jnp.hypot((pilot.estimate - centre) / pilot.typical_se, 1)
        scale = _REACH * pilot.typical_se * jnp.exp(pilot.weighting.average(jnp.log(distances)))
        return cls(_UNITS / (pilot.count + 1), centre, scale)

    def stand_in(self, units: Units, unit: Array, limit: float) -> tuple[Array, Array, Array]:
        """For each unit: the normal's centre and sd, and the log of its weight in the tail.

        Standard errors count as within a factor `limit` of `unit`.
        """
        estimate, se = units.data.normal_approximation()
        sd = _WIDTH * unit * jnp.clip(se / unit, 1 / limit, limit)
        if units.data.link is not IDENTITY:
            sd = jnp.minimum(sd, _WIDEST_ON_LINK)
        gap = estimate - centres(units, self.centre)
        scale = self.scale * (1 if (own := stretch(units)) is None else own)
        # Noise counts as distance, or a noisy unit would be given a share that swells its sd.
        distance = jnp.hypot(gap / scale, jnp.hypot(se / scale, 1))
        log_density = -jnp.log(2 * scale) - 3 * jnp.log(distance)
        return estimate, sd, log_density + jnp.log(sd) + HALF_LOG_TWO_PI
