"""Learning a prior that is a finite mixture, and what a fit remembers of it."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import static
from jaxeb.core.status import Status, status_of
from jaxeb.fitting.learned import Intervals, Learned, Options, learn
from jaxeb.fitting.mixture_error import Alternatives, alternatives
from jaxeb.fitting.mixture_maxima import find_peak
from jaxeb.fitting.mixture_objective import (
    Coordinates,
    Objective,
    location_error,
    log_marginals,
)
from jaxeb.fitting.mixture_posteriors import MixturePosteriors
from jaxeb.numerics.blocks import one_at_a_time
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.posteriors.mixture import draw_index
from jaxeb.priors.grids import Rough
from jaxeb.priors.mixture import MixturePrior
from jaxeb.priors.regression import Units
from jaxeb.priors.scale_mixture import ScaleMixturePrior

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
        learned = LearnedMixture(jnp.array(True), coordinates, jnp.zeros(0, origin.dtype), method)
        return learned, learned.prior.for_users(), jnp.array(Status.OK, jnp.int32)

    objective = _objective(coordinates, units, rough, method)
    search = lambda objective: find_peak(objective.coordinates.prior, objective, options.optimizer)
    peak = one_at_a_time(search, lax.stop_gradient(objective))
    x = implicit_maximum(_value, peak.x, objective, peak.free)
    filled, pooled = coordinates.filled(x), rough.count >= _FEWEST_UNITS[method]
    error = location_error(filled, objective) if "mean" in unknown else None
    learned = LearnedMixture(pooled, coordinates, x, method, error)
    status = status_of(~pooled, peak.converged, _is_one_point(filled, coordinates.unit))
    return learned, filled.for_users(), status


def _objective(coordinates: Coordinates, units: Units, rough: Rough, method: str) -> Objective:
    used, count = units.only_instructive(), jnp.maximum(rough.count, 1)
    return Objective(coordinates, used, count, rough.typical_se, method)


def _value(x: Array, objective: Objective) -> Array:
    return objective.value(x)


def _is_one_point(prior: MixturePrior, unit: Array) -> Array:
    kernels, used = prior.kernels(unit), prior.proportions() > 0
    ends = [jnp.max(jnp.where(used, side * kernels.points, -jnp.inf)) for side in (-1, 1)]
    spread = 0 if kernels.variances is None else jnp.max(jnp.where(used, kernels.variances, 0))
    return (-ends[0] == ends[1]) & (spread == 0)


class LearnedMixture(Learned):
    """A mixture prior at its peak.

    Attributes:
        location_error: The variance of `mean` in unit², if it is estimated.
        others: Priors that the data would also allow, once `for_draws` has found them.
    """

    coordinates: Coordinates
    x: Array
    method: str = static()
    location_error: Array | None = None
    others: Alternatives | None = None

    @property
    def prior(self) -> MixturePrior:
        """With every field filled in."""
        return self.coordinates.filled(self.x)

    def _at_peak(self, units: Units) -> MixturePosteriors:
        return MixturePosteriors.under(self.prior, self.coordinates.unit, units)

    def centre(self, units: Units) -> Array:
        prior, link = self.prior, units.data.link
        mean = jnp.sum(prior.proportions() * prior.kernels(self.coordinates.unit).points)
        if units.offset is None:
            return jnp.full(units.data.shape, mean)
        return link.inverse(link.clipped(mean) + units.offset)

    def posterior(self, units: Units) -> MixturePosteriors:
        posteriors = self._at_peak(units)
        if self.location_error is None:
            return posteriors
        # A point mass at an estimated mean would claim to know the sign of every null effect.
        return posteriors._replace(centre_error=self.prior.movers() * self.location_error)

    def allowing_for_nulls(self, wrong: Array, point: Array, units: Units) -> Array:
        """Raise each unit's P(θ ≤ point) and P(θ ≥ point), if a fitted peak may be exactly there.

        A scale mixture can't tell its point mass from its narrowest normals, and an estimated
        `mean` never falls exactly on the point. Either would give null effects a sign.
        """
        if not self.x.size or not isinstance(self.prior, ScaleMixturePrior):
            return wrong
        unit, error = self.coordinates.unit, self.location_error
        gap = (
            self.prior.given["mean"] + (0 if units.offset is None else units.offset) - point
        ) / unit
        # Savage and Dickey's chance, from odds of 10 to 1 against a mean within about one `unit`.
        chance = (
            gap == 0
            if error is None
            else jax.nn.sigmoid((jnp.log(100 + 100 / error) - gap**2 / error) / 2)
        )
        centred = self.prior._replace(mean=jnp.zeros_like(unit))
        null = MixturePosteriors.under(centred, unit, units._replace(offset=point)).wrong_signs()
        return jnp.where(self.pooled, (1 - chance) * wrong + chance * null, wrong)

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

    def for_draws(self, key: Array, training: Units) -> Self:
        if not self.x.size:
            return self

        def search(key: Array, self: LearnedMixture, training: Units) -> Alternatives:
            objective = _objective(self.coordinates, training, Rough.of(training), self.method)
            return alternatives(self.coordinates.prior, objective, self.x, key)

        return self._replace(
            others=one_at_a_time(search, key, *lax.stop_gradient((self, training)))
        )

    def draws(self, keys: Array, units: Units) -> Array:
        return one_at_a_time(LearnedMixture._draws, self, keys, units)

    def _draws(self, keys: Array, units: Units) -> Array:
        coordinates, peak = self.coordinates, self._at_peak(units)
        if self.others is None:
            return peak.draws(keys, peak.weights[None])
        choices, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        points = self.others.points[jax.vmap(draw_index, (0, None))(choices, self.others.chances)]
        if coordinates.only_weights:
            return peak.draws(keys, jax.vmap(lambda x: coordinates.filled(x).proportions())(points))
        draw = lambda pair: self._replace(x=pair[1])._at_peak(units).sample(pair[0])
        return lax.map(draw, (keys, points), batch_size=peak.tables_at_once)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        if not self.x.size:
            return {}
        return self.coordinates.intervals(self.x, training, tail, self.pooled)
