"""First estimates of the units, from which a mixture's grid and starting points are chosen."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import IDENTITY
from jaxeb.model.predictor import centres, stretch
from jaxeb.model.units import Units
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.roots import find_root
from jaxeb.numerics.weighting import Weighting, typical_se


class PilotEstimates(Pytree):
    """The units' approximate estimates less their offsets, on the link scale.

    Attributes:
        weighting: Which units the prior is learned from. The others' estimates are 0.
        typical_se: The geometric mean of their standard errors.
        resolved_se: The se at which k equal units would show the prior in as much detail.
        centre: From a `rough_fit`, if there was one. Units with scales are stretched about it.
    """

    estimate: Array
    se: Array
    weighting: Weighting
    count: Array
    typical_se: Array
    resolved_se: Array
    centre: Array | None = None

    @classmethod
    def of(
        cls, units: Units, resolving: bool = False, centre: Array | None = None
    ) -> PilotEstimates:
        """`resolved_se` is just `typical_se`, unless `resolving`."""
        (estimate, se), weighting = units.data.normal_approximation(), units.weighting
        estimate, used, count = estimate - centres(units), weighting.used, units.count
        if units.centre_variance is not None:
            se = jnp.sqrt(se**2 + units.centre_variance)
        if centre is not None and units.data.link is not IDENTITY:
            # An event or two on little exposure is no reason to extend the grid.
            estimate -= jnp.clip(estimate - centre, -1.5 * se, 1.5 * se)
        if centre is not None and (scale := stretch(units)) is not None:
            estimate, se = centre + (estimate - centre) / scale, se / scale
        typical, estimate = typical_se(se, weighting), jnp.where(used, estimate, 0)
        pilot = cls(estimate, se, weighting, count, typical, typical, centre)
        if resolving:
            pilot = pilot._resolved(units.data.link is IDENTITY)
        elif units.data.link is IDENTITY:
            # A very noisy unit must not stretch the grid.
            middle, slack = pilot._centre(typical), 3 * jnp.maximum(se - 4 * typical, 0)
            near = jnp.abs(estimate - middle) < slack
            pulled = jnp.where(near, middle, estimate - jnp.sign(estimate - middle) * slack)
            pilot = pilot._replace(estimate=jnp.where(used, pulled, 0))
        for side, end in ((1, units.data.link.lowest), (-1, units.data.link.highest)):
            if math.isfinite(end):
                pilot = pilot._bounded(units.data.raw == end, side)
        return pilot

    @property
    def used(self) -> Array:
        """Which units the prior is learned from."""
        return self.weighting.used

    def _weighted_mean(self, values: Array, weights: Array) -> Array:
        return self.weighting.total(weights * values) / (self.weighting.total(weights) + 1e-30)

    def _centre(self, scale: Array) -> Array:
        return self._weighted_mean(self.estimate, 1 / (1 + jnp.minimum(self.se / scale, 1e15) ** 2))

    def _resolved(self, rescale: bool) -> PilotEstimates:
        """Let precise units set the scale, if they show a prior narrower than the typical se.

        With `rescale`, each noisier estimate moves to where it would lie if it were as precise.
        """
        finest = _resolved_se(self.se, self.weighting, self.count, self.typical_se)
        centre, noise = self._centre(finest), jnp.minimum(self.se / finest, 1e6)
        gaps = (self.estimate - centre) / finest
        # The precise units' sd, from the mean of their logarithms so that outliers count little.
        weights = (1 + noise**2) ** -2
        width = 1.45 * jnp.exp(self._weighted_mean(jnp.log(jnp.hypot(gaps, 0.25)), weights))
        # The prior's variance, on the high side where only a few units show it.
        doubt = self._weighted_mean(weights, weights) / (self.weighting.total(weights) + 1e-30)
        variance = jnp.maximum(width**2 * (1 + 8 * doubt) - 1, 0)
        # On a link's scale the se follows the estimate, so only large differences in it count.
        least = jnp.maximum(finest / self.typical_se, 0.4) if rescale else 2.0
        wanted = jnp.sqrt(variance + least**2)
        resolved = self._replace(resolved_se=jnp.minimum(self.typical_se, finest * wanted))
        if not rescale:
            return resolved
        total = jnp.hypot(jnp.sqrt(variance + 1e-12), self.se / finest)
        # A unit that is further out than chance allows is left where it is.
        real = jnp.clip(jnp.abs(gaps) / total - jnp.sqrt(2 * jnp.log(self.count + 2)) - 0.3, 0, 1)
        kept = real + (1 - real) * jnp.minimum(wanted / total, 1)
        moved = jnp.where(kept < 1, centre + kept * (self.estimate - centre), self.estimate)
        return resolved._replace(estimate=jnp.where(self.used, moved, 0))

    def _bounded(self, at_end: Array, side: int) -> PilotEstimates:
        """A count of 0 on little exposure is no reason to extend the grid to high rates."""
        tightest = self.extreme(self.estimate, -side)
        limit = self.extreme(jnp.where(at_end, tightest, self.estimate), side)
        past = self.used & (side * (self.estimate - limit) > 0)
        return self._replace(estimate=jnp.where(past, limit, self.estimate))

    def extreme(self, values: Array, side: int) -> Array:
        """The used units' smallest value for side −1, and largest for +1; 0 if there are none."""
        largest = jnp.max(jnp.where(self.used, side * values, -jnp.inf))
        return jnp.where(largest > -jnp.inf, side * largest, 0)

    def densest(self) -> Array:
        """A centre that outliers don't move: towards the median first, then a Cauchy location."""

        def reweigh(step: Array, centre: Array) -> Array:
            gap = (self.estimate - centre) / self.typical_se
            square = jnp.clip((self.se / self.typical_se) ** 2 + gap**2, 1e-6, 1e30)
            weights = 1 / jnp.where(step < 6, jnp.sqrt(square), square)
            return centre + self.typical_se * self._weighted_mean(gap, weights)

        middle = self.weighting.average(self.estimate)
        return lax.fori_loop(0, 10, reweigh, middle)


def smoothing_ratio(count: Array) -> Array:
    """The bandwidth over the se, for equal units and a narrow prior."""
    return 0.3 + 1.3 * jnp.maximum(count, 1) ** -0.4


def _resolved_se(se: Array, weighting: Weighting, count: Array, typical: Array) -> Array:
    """A unit holds (h²/(h² + se²))² of all there is to know about smoothing by h. Match the total.

    So the precise units decide, but one alone can't.
    """
    logs = jnp.clip(jnp.log(se / typical), -15, 15)
    inputs = (logs, weighting, jnp.log(smoothing_ratio(count)))
    constant = lax.stop_gradient(inputs)

    def propose(x: Array) -> tuple[Array, Array, Array]:
        excess, slope = jax.jvp(lambda x: _excess_detail(x, constant), (x,), (jnp.ones_like(x),))
        return -excess / slope, excess < 0, excess**2 < jnp.finfo(x.dtype).eps

    root = find_root(propose, jnp.zeros_like(typical), 2.0, done=count == 0)
    return typical * jnp.exp(implicit_root(_excess_detail, root, inputs, count > 0))


def _excess_detail(x: Array, inputs: tuple[Array, Weighting, Array]) -> Array:
    logs, weighting, log_ratio = inputs
    detail = lambda log_se: jax.nn.sigmoid(2 * (log_ratio - log_se)) ** 2
    return jnp.log((weighting.average(detail(logs - x)) + 1e-30) / detail(0))
