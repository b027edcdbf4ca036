"""Learning a prior that is a finite mixture, and what a fit remembers of it."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import static
from jaxeb.core.status import Status, status_of
from jaxeb.distributions.mixture import draw_index
from jaxeb.families.mixture.alternatives import Alternatives, alternatives
from jaxeb.families.mixture.objective import (
    Coordinates,
    MixtureObjective,
    location_error,
    log_marginals,
)
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.mixture.scale import ScaleMixturePrior
from jaxeb.families.mixture.search import find_peak
from jaxeb.model.learner import FittedPrior, Intervals, Options, learn
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.runtime.blocks import one_at_a_time

_FEWEST_UNITS = {"map": 4, "ml": 2}


@learn.register
def _learn_mixture(
    prior: MixturePrior, units: Units, method: str, options: Options
) -> tuple[FittedPrior, MixturePrior, Array]:
    pilot, unknown = PilotEstimates.of(units, resolving=prior.on_grid), prior.unknown
    if not unknown:
        coordinates = Coordinates.of(
            prior.gridded(units, pilot), pilot, jnp.zeros_like(pilot.count)
        )
        learned = FittedMixture(
            jnp.array(True), coordinates, jnp.zeros(0, units.data.dtype), method
        )
        return learned, learned.prior.for_users(), jnp.array(Status.OK, jnp.int32)

    origin, gridded = pilot.densest(), prior.gridded(units, pilot)
    tail = OutlierTail.of(pilot, origin) if method == "map" else None
    if tail is not None and not prior.spans_the_data:
        gridded = gridded.with_outliers(tail)
    coordinates = Coordinates.of(gridded, pilot, origin)
    objective = _objective(coordinates, units, pilot, method)
    search = lambda objective: find_peak(objective.coordinates.prior, objective, options.optimizer)
    peak = one_at_a_time(search, lax.stop_gradient(objective))
    x = implicit_maximum(_value, peak.x, objective, peak.free)

    filled, pooled = coordinates.filled(x), pilot.count >= _FEWEST_UNITS[method]
    error = location_error(filled, objective) if "mean" in unknown else None
    learned = FittedMixture(pooled, coordinates, x, method, error, outliers=tail)
    status = status_of(~pooled, peak.converged, _is_one_point(filled, coordinates.unit))
    return learned, learned.prior.for_users(), status


def _objective(
    coordinates: Coordinates, units: Units, pilot: PilotEstimates, method: str
) -> MixtureObjective:
    used, count = units.for_learning(), jnp.maximum(pilot.count, 1)
    return MixtureObjective(coordinates, used, count, pilot.typical_se, method)


def _value(x: Array, objective: MixtureObjective) -> Array:
    return objective.value(x)


def _is_one_point(prior: MixturePrior, unit: Array) -> Array:
    components, used = prior.components(unit), prior.proportions() > 0
    ends = [jnp.max(jnp.where(used, side * components.points, -jnp.inf)) for side in (-1, 1)]
    spread = (
        0 if components.variances is None else jnp.max(jnp.where(used, components.variances, 0))
    )
    return (-ends[0] == ends[1]) & (spread == 0)


class FittedMixture(FittedPrior):
    """A mixture prior at its peak.

    Attributes:
        location_error: The variance of `mean` in unit², if it is estimated.
        others: Priors that the data would also allow, once `for_draws` has found them.
        outliers: The tail that "map" puts beside the components.
    """

    coordinates: Coordinates
    x: Array
    method: str = static()
    location_error: Array | None = None
    others: Alternatives | None = None
    outliers: OutlierTail | None = None

    @property
    def prior(self) -> MixturePrior:
        """With every field filled in."""
        prior = self.coordinates.filled(self.x)
        if self.location_error is not None:
            prior = prior._replace(_mean_sd=self.coordinates.unit * jnp.sqrt(self.location_error))
        return prior if self.outliers is None else prior.with_outliers(self.outliers)

    def _at_peak(self, units: Units) -> MixturePosteriors:
        return MixturePosteriors.under(self.prior, self.coordinates.unit, units)

    def centre(self, units: Units) -> Array:
        prior, link = self.prior, units.data.link
        mean = jnp.sum(prior.proportions() * prior.components(self.coordinates.unit).points)
        if units.offset is None:
            return jnp.full(units.data.shape, mean)
        return link.inverse(link.clipped(mean) + units.offset)

    def posterior(self, units: Units) -> MixturePosteriors:
        return self._at_peak(units).with_error(self.location_error, self.prior.follows_mean())

    def wrong_signs(self, point: Array, units: Units) -> Array:
        """As for any prior, but alike for a fit and for its prior when that is handed back.

        A scale mixture can't tell its point mass from its narrowest normals, and an estimated
        `mean` never falls exactly on the point. Either would give null effects a sign.
        """
        prior, unit = self.prior, self.coordinates.unit
        error = None if prior._mean_sd is None else (prior._mean_sd / unit) ** 2
        wrong = self._at_peak(units).with_error(error, prior.follows_mean()).both_tails(point)
        if not isinstance(prior, ScaleMixturePrior):
            return wrong
        gap = (prior.given["mean"] + (0 if units.offset is None else units.offset) - point) / unit
        # Savage and Dickey's chance, from odds of 10 to 1 against a mean within about one `unit`.
        chance = (
            gap == 0
            if error is None
            else jax.nn.sigmoid((jnp.log(100 + 100 / error) - gap**2 / error) / 2)
        )
        centred = prior._replace(mean=jnp.zeros_like(unit))
        null = MixturePosteriors.under(centred, unit, units._replace(offset=point)).wrong_signs()
        return (1 - chance) * wrong + chance * null

    def shrinkage(self, units: Units) -> Array:
        """Around one centre, its weight. On a grid, the share of the sampling variance removed."""
        if not self.prior.on_grid:
            return self._at_peak(units).on_prior()
        estimate, se = units.data.normal_approximation()
        raw_sd = se * jnp.exp(units.data.link.log_slope(estimate))
        kept = (self._at_peak(units).mean_and_sd()[1] / raw_sd) ** 2
        return jnp.where(units.data.observed, jnp.maximum(1 - kept, 0), 1)

    def log_marginal(self, units: Units) -> Array:
        return jnp.where(
            units.data.used_in_fit, log_marginals(self.prior, units, self.coordinates.unit), 0
        )

    def for_draws(self, key: Array, training: Units) -> Self:
        if not self.x.size:
            return self

        def search(key: Array, self: FittedMixture, training: Units) -> Alternatives:
            objective = _objective(
                self.coordinates, training, PilotEstimates.of(training), self.method
            )
            return alternatives(self.coordinates.prior, objective, self.x, key)

        return self._replace(
            others=one_at_a_time(search, key, *lax.stop_gradient((self, training)))
        )

    def draws(self, keys: Array, units: Units) -> Array:
        return one_at_a_time(FittedMixture._draws, self, keys, units)

    def _draws(self, keys: Array, units: Units) -> Array:
        coordinates, peak = self.coordinates, self._at_peak(units)
        if self.others is None:
            return peak.draws(keys, peak.weights[None])
        choices, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        points = self.others.points[jax.vmap(draw_index, (0, None))(choices, self.others.chances)]
        if coordinates.only_weights:
            proportions = jax.vmap(lambda x: coordinates.filled(x).proportions())(points)
            return peak.draws(keys, peak.components.shares(proportions))
        draw = lambda pair: self._replace(x=pair[1])._at_peak(units).sample(pair[0])
        return lax.map(draw, (keys, points), batch_size=peak.tables_at_once)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        if not self.x.size:
            return {}
        return self.coordinates.intervals(self.x, training, tail, self.pooled)
