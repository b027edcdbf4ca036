"""Learning a prior that is a finite mixture, and what a fit remembers of it."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import static
from jaxeb.core.status import Status, status_of
from jaxeb.distributions.mixture import draw_index
from jaxeb.families.mixture.alternatives import Alternatives, bootstrap, importance_sample
from jaxeb.families.mixture.objective import (
    MixtureObjective,
    error_root,
    location_error,
    log_marginals,
    only_weights,
)
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.learner import FittedPrior, Intervals, Learner, Options
from jaxeb.model.predictor import shift
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.runtime.blocks import one_at_a_time

_FEWEST_UNITS = {"map": 4, "ml": 2}


class MixtureLearner(Learner):
    """Chooses the grid, and has the prior find its own peak."""

    def searches(self, prior: MixturePrior, units: Units, method: str) -> bool:
        return bool(prior.unknown) and not prior.has_own_solver

    def learn(
        self, prior: MixturePrior, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, MixturePrior, Array]:
        pilot, unknown = PilotEstimates.of(units, resolving=prior.on_grid), prior.unknown
        if not unknown:
            coordinates = Coordinates.of(
                prior.gridded(units, pilot), units, jnp.zeros_like(pilot.count), pilot.typical_se
            )
            learned = FittedMixture(
                jnp.array(True), coordinates, jnp.zeros(0, units.data.dtype), method
            )
            return learned, learned.prior.for_users(), jnp.array(Status.OK, jnp.int32)

        origin, gridded = pilot.densest(), prior.gridded(units, pilot)
        tail = OutlierTail.of(pilot, origin) if method == "map" else None
        if tail is not None and not prior.spans_the_data:
            gridded = gridded.with_outliers(tail)
        coordinates = Coordinates.of(gridded, units, origin, pilot.typical_se)
        objective = _objective(coordinates, units, pilot, method)
        search = lambda objective: objective.coordinates.prior.find_peak(
            objective, options.optimizer
        )
        peak = one_at_a_time(search, lax.stop_gradient(objective))
        x = implicit_maximum(_value, peak.x, objective, peak.free)

        filled, pooled = coordinates.filled(x), pilot.count >= _FEWEST_UNITS[method]
        error = location_error(filled, objective) if "mean" in unknown else None
        learned = FittedMixture(
            pooled,
            coordinates,
            x,
            method,
            error,
            outliers=None if tail is None else jnp.stack(tail),
        )
        status = status_of(~pooled, peak.converged, _is_one_point(filled, coordinates.unit))
        return learned, learned.prior.for_users(), status


def _objective(
    coordinates: Coordinates, units: Units, pilot: PilotEstimates, method: str
) -> MixtureObjective:
    return MixtureObjective(
        coordinates, units, jnp.maximum(pilot.count, 1), pilot.typical_se, method
    )


def _value(x: Array, objective: MixtureObjective) -> Array:
    return objective.value(x)


def _is_one_point(prior: MixturePrior, unit: Array) -> Array:
    components, used = prior.components(unit), prior.proportions() > 0
    ends = [jnp.max(jnp.where(used, side * components.points, -jnp.inf)) for side in (-1, 1)]
    spread = (
        0 if components.variances is None else jnp.max(jnp.where(used, components.variances, 0))
    )
    return (-ends[0] == ends[1]) & (spread == 0)


class FittedMixture(FittedPrior, stored_as="mixture fit"):
    """A mixture prior at its peak.

    Attributes:
        location_error: The variance of `mean` in unit², if it is estimated.
        others: Priors that the data would also allow, once `for_draws` has found them.
        outliers: The `OutlierTail` that "map" puts beside the components.
    """

    coordinates: Coordinates
    x: Array
    method: str = static()
    location_error: Array | None = None
    others: Alternatives | None = None
    outliers: Array | None = None

    draws_at_once: ClassVar[int] = 16  # they share one table

    @property
    def requested(self) -> Prior:
        return self.coordinates.prior

    @property
    def prior(self) -> MixturePrior:
        """With every field filled in."""
        prior = self.coordinates.filled(self.x)
        if self.location_error is not None:
            prior = prior._replace(_mean_sd=self.coordinates.unit * jnp.sqrt(self.location_error))
        return prior if self.outliers is None else prior.with_outliers(OutlierTail(*self.outliers))

    def _at_peak(self, units: Units) -> MixturePosteriors:
        return MixturePosteriors.under(self.prior, self.coordinates.unit, units)

    def centre(self, units: Units) -> Array:
        prior, link = self.prior, units.data.link
        mean = jnp.sum(prior.proportions() * prior.components(self.coordinates.unit).points)
        if (moved := shift(units)) is None:
            return jnp.full(units.data.shape, mean)
        return link.inverse(link.clipped(mean) + moved)

    def posterior(self, units: Units) -> MixturePosteriors:
        return self._at_peak(units).with_error(self.location_error, self.prior.follows_mean())

    def wrong_signs(self, point: Array, units: Units) -> Array:
        """They depend on `prior` alone, so that it makes the same calls when it is handed back."""
        prior, unit = self.prior, self.coordinates.unit
        error = None if prior._mean_sd is None else (prior._mean_sd / unit) ** 2
        wrong = self._at_peak(units).with_error(error, prior.follows_mean()).both_tails(point)
        return prior.allowing_for_nulls(wrong, point, units, unit)

    def shrinkage(self, units: Units) -> Array:
        """Around one centre, its weight. On a grid, the share of the sampling variance removed."""
        if not self.prior.on_grid:
            return self._at_peak(units).on_prior()
        estimate, se = units.data.normal_approximation()
        raw_sd = se * jnp.exp(units.data.link.log_slope(estimate))
        kept = (self._at_peak(units).mean_and_sd()[1] / raw_sd) ** 2
        return jnp.where(units.data.observed, jnp.maximum(1 - kept, 0), 1)

    def log_marginal(self, units: Units) -> Array:
        return log_marginals(self.prior, units, self.coordinates.unit)

    def for_draws(self, key: Array, training: Units) -> Self:
        if not self.x.size:
            return self
        training.require_data("A mixture's draws")

        def search(key: Array, self: FittedMixture, training: Units) -> Alternatives:
            objective = _objective(
                self.coordinates, training, PilotEstimates.of(training), self.method
            )
            prior = objective.coordinates.prior
            if "weights" in prior.fields():
                return bootstrap(prior, objective, self.x, key)
            return importance_sample(prior, objective, self.x)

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
        if only_weights(coordinates.prior):
            proportions = jax.vmap(lambda x: coordinates.filled(x).proportions())(points)
            return peak.draws(keys, peak.components.shares(proportions))
        draw = lambda pair: self._replace(x=pair[1])._at_peak(units).sample(pair[0])
        return lax.map(draw, (keys, points), batch_size=peak.tables_at_once)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        if not self.x.size:
            return {}
        return self.coordinates.wald_limits(
            self.x, error_root(self.coordinates, self.x, training), tail, self.pooled
        )
