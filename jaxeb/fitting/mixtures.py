"""Learning a prior that is a finite mixture, and what a fit remembers of it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.status import Status
from jaxeb.fitting.learned import Intervals, Learned, Options, learn
from jaxeb.fitting.mixture_maxima import find_peak
from jaxeb.fitting.mixture_objective import (
    Coordinates,
    Objective,
    location_derivatives,
    log_marginals,
)
from jaxeb.fitting.mixture_posteriors import MixturePosteriors
from jaxeb.numerics.blocks import one_at_a_time
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.priors.grids import Rough
from jaxeb.priors.mixture import MixturePrior
from jaxeb.priors.regression import Units

_FEWEST_UNITS = {"map": 4, "ml": 2}


@learn.register
def _learn_mixture(
    prior: MixturePrior, units: Units, method: str, options: Options
) -> tuple[Learned, MixturePrior, Array]:
    rough, unknown = Rough.of(units), prior.unknown
    origin = rough.densest() if "mean" in unknown else jnp.zeros_like(rough.count)
    coordinates = Coordinates(
        prior.gridded(units, rough), *lax.stop_gradient((origin, rough.typical_se))
    )
    if not unknown:
        learned = LearnedMixture(jnp.array(True), coordinates, jnp.zeros(0, origin.dtype), None)
        return learned, learned.prior.for_users(), jnp.array(Status.OK, jnp.int32)

    used = units._replace(data=units.data.only(rough.used))
    objective = Objective(coordinates, used, jnp.maximum(rough.count, 1), rough.typical_se, method)
    search = lambda objective: find_peak(objective.coordinates.prior, objective, options.optimizer)
    peak = one_at_a_time(search, lax.stop_gradient(objective))
    x = implicit_maximum(_value, peak.x, objective, peak.free)
    filled, pooled = coordinates.filled(x), rough.count >= _FEWEST_UNITS[method]
    learned = LearnedMixture(pooled, coordinates, x, _location_error(filled, objective))
    status = jnp.select(
        [~pooled, ~peak.converged, _is_one_point(filled, coordinates.unit)],
        [Status.TOO_FEW_UNITS, Status.NOT_CONVERGED, Status.BOUNDARY],
        Status.OK,
    )
    return learned, filled.for_users(), status.astype(jnp.int32)


def _value(x: Array, objective: Objective) -> Array:
    return objective.value(x)


def _location_error(prior: MixturePrior, objective: Objective) -> Array | None:
    """The variance, in unit², of where the prior lies, if it is continuous and free to move."""
    unit, unknown = objective.coordinates.unit, objective.coordinates.prior.unknown
    variances = prior.kernels(unit).variances
    if variances is None or not ("mean" in unknown or prior.on_grid):
        return None
    information = jnp.maximum(location_derivatives(prior, objective.units, unit)[1], 0)
    # One unit of the widest component keeps it finite.
    error = 1 / (information + 1 / ((objective.typical_se / unit) ** 2 + jnp.max(variances)))
    return jnp.where(jnp.max(variances) > 0, error, 0) if prior.on_grid else error


def _is_one_point(prior: MixturePrior, unit: Array) -> Array:
    kernels, used = prior.kernels(unit), prior.proportions() > 0
    ends = [jnp.max(jnp.where(used, side * kernels.points, -jnp.inf)) for side in (-1, 1)]
    spread = 0 if kernels.variances is None else jnp.max(jnp.where(used, kernels.variances, 0))
    return (-ends[0] == ends[1]) & (spread == 0)


class LearnedMixture(Learned):
    """A mixture prior at its peak.

    Attributes:
        location_error: See `_location_error`. Draws count it, and so do the marginal posteriors
            if it is the error of the field `mean`.
    """

    coordinates: Coordinates
    x: Array
    location_error: Array | None

    @property
    def prior(self) -> MixturePrior:
        """With every field filled in."""
        return self.coordinates.filled(self.x)

    def _at_peak(self, units: Units) -> MixturePosteriors:
        prior = self.prior
        return MixturePosteriors(
            prior.kernels(self.coordinates.unit), prior.proportions(), None, units
        )

    def centre(self, units: Units) -> Array:
        prior, link = self.prior, units.data.link
        mean = jnp.sum(prior.proportions() * prior.kernels(self.coordinates.unit).points)
        if units.offset is None:
            return jnp.full(units.data.shape, mean)
        return link.inverse(link.clipped(mean) + units.offset)

    def posterior(self, units: Units) -> MixturePosteriors:
        posteriors = self._at_peak(units)
        if self.location_error is None or self.prior.on_grid:
            return posteriors
        # A point mass at an estimated mean would claim to know the sign of every null effect.
        return posteriors._replace(centre_error=self.prior.movers() * self.location_error)

    def shrinkage(self, units: Units) -> Array:
        """Around one centre, its weight. On a grid, the share of the sampling variance removed."""
        if not self.prior.on_grid:
            return self._at_peak(units).on_prior()
        estimate, se = units.data.rough()
        raw_sd = se * jnp.exp(units.data.link.log_slope(estimate))
        kept = (self._at_peak(units).mean_and_sd()[1] / raw_sd) ** 2
        return jnp.where(units.data.observed, jnp.maximum(1 - kept, 0), 1)

    def log_marginal(self, units: Units) -> Array:
        return jnp.where(
            units.data.instructive, log_marginals(self.prior, units, self.coordinates.unit), 0
        )

    def sample(self, key: Array, units: Units) -> Array:
        def draw(key: Array, self: LearnedMixture, units: Units) -> Array:
            posteriors, link = self._at_peak(units), units.data.link
            if self.location_error is None:
                return posteriors.sample(key)
            shift_key, key = jax.random.split(key)
            kernels, noise = posteriors.kernels, jax.random.normal(shift_key, (), self.x.dtype)
            shift = jnp.ravel(
                self.prior.movers() * kernels.unit * jnp.sqrt(self.location_error) * noise
            )
            moved = jnp.where(
                shift == 0, kernels.points, link.inverse(link.clipped(kernels.points) + shift)
            )
            return posteriors._replace(kernels=kernels._replace(points=moved)).sample(key)

        return one_at_a_time(draw, key, self, units)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        if not self.x.size:
            return {}
        return self.coordinates.intervals(self.x, training, tail, self.pooled)
