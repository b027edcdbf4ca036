"""What a fit remembers of a mixture prior, and the posteriors that follow."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.core.pytree import static
from jaxeb.distributions.mixture import draw_index
from jaxeb.families.mixture.alternatives import Alternatives, bootstrap, importance_sample
from jaxeb.families.mixture.free_weights import best_weights
from jaxeb.families.mixture.objective import (
    MixtureObjective,
    error_root,
    log_marginals,
    only_weights,
)
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.posteriors import MixturePosteriors, Moves
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.mixture.regression import Regression
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.learner import FittedPrior, Intervals
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.runtime.blocks import one_at_a_time


class FittedMixture(FittedPrior, stored_as="mixture fit"):
    """A mixture prior at its peak.

    Attributes:
        location_error: The variance of `mean` in unit², if it is estimated.
        others: Priors that the data would also allow, once `for_draws` has found them.
        outliers: The `OutlierTail` that "map" puts beside the components.
        regression: The estimated terms. The prior here is for a unit that they do not move.
        converged: Set only while it is being learned.
    """

    coordinates: Coordinates
    x: Array
    method: str = static()
    location_error: Array | None = None
    others: Alternatives | None = None
    outliers: Array | None = None
    regression: Regression | None = None
    converged: Any = None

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

    @property
    def needs_all_units(self) -> bool:
        """The classical estimate promises a gap in the likelihood of the data themselves."""
        return (
            self.method == "ml"
            and self.coordinates.prior.has_own_solver
            and "weights" in self.requested.unknown
        )

    def finished(self, units: Units) -> tuple[Self, dict[str, Array], Array]:
        prior, unit = self.prior, self.coordinates.unit
        objective = MixtureObjective(self.coordinates, self._moved(units), units.count, unit, "ml")
        weights, converged = best_weights(prior, objective, prior.proportions())
        moved = self._replace(x=self.x.at[-len(weights) :].set(weights))
        return moved, {"weights": weights}, converged

    def _moved(self, units: Units) -> Units:
        return units if self.regression is None else self.regression.moved(units)

    def at_peak(self, moved: Units) -> MixturePosteriors:
        """The posteriors of units whose terms are known, if the prior were the truth."""
        return MixturePosteriors.under(self.prior, self.coordinates.unit, moved)

    def centre(self, units: Units) -> Array:
        return self._centre(self._moved(units))

    def _centre(self, moved: Units) -> Array:
        prior = self.prior
        points = prior.components(self.coordinates.unit).placed(moved).points
        mean = jnp.sum(prior.proportions()[:, None] * points, axis=0)
        return jnp.broadcast_to(mean, moved.data.shape)

    def posterior_and_centre(self, units: Units) -> tuple[MixturePosteriors, Array]:
        posterior = self.posterior(units)
        return posterior, self._centre(posterior.units)

    def _posterior(self, units: Units, error: Array | None) -> MixturePosteriors:
        posteriors = self.at_peak(self._moved(units)).with_error(error, self.prior.follows_mean())
        if self.regression is None:
            return posteriors
        errors = self.regression.variances(units, self.coordinates.unit)
        return posteriors._replace(term_errors=errors)

    def posterior(self, units: Units) -> MixturePosteriors:
        return self._posterior(units, self.location_error)

    def wrong_signs(self, point: Array, units: Units) -> Array:
        """The error comes from `prior`, so that it makes the same calls when it is handed back."""
        prior, unit = self.prior, self.coordinates.unit
        error = None if prior._mean_sd is None else (prior._mean_sd / unit) ** 2
        return prior.wrong_signs(self._posterior(units, error), point)

    def cluster_effects(self, depth: int, tail: Array) -> tuple[Array, ...]:
        return self.regression.clustered.cluster_effects(depth, tail)  # type: ignore[union-attr]

    def shrinkage(self, units: Units) -> Array:
        """Around one centre, its weight. On a grid, the share of the sampling variance removed."""
        posteriors = self.at_peak(self._moved(units))
        if not self.prior.on_grid:
            return posteriors.on_prior()
        estimate, se = units.data.normal_approximation()
        raw_sd = se * jnp.exp(units.data.link.log_slope(estimate))
        kept = (posteriors.mean_and_sd()[1] / raw_sd) ** 2
        return jnp.where(units.data.observed, jnp.maximum(1 - kept, 0), 1)

    def log_marginal(self, units: Units) -> Array:
        return log_marginals(self.prior, self._moved(units), self.coordinates.unit)

    def for_draws(self, key: Array, training: Units) -> Self:
        if not self.x.size:
            return self
        training.require_data("A mixture's draws")

        def search(key: Array, self: FittedMixture, training: Units) -> Alternatives:
            objective = MixtureObjective.of(
                self.coordinates, training, PilotEstimates.of(training), self.method
            )
            prior = objective.coordinates.prior
            if "weights" in prior.fields():
                return bootstrap(prior, objective, self.x, key)
            return importance_sample(prior, objective, self.x)

        return self._replace(
            others=one_at_a_time(search, key, *lax.stop_gradient((self, self._moved(training))))
        )

    def draws(self, keys: Array, units: Units) -> Array:
        return one_at_a_time(FittedMixture._draws, self, keys, units)

    def _moves(self, keys: Array, units: Units) -> Moves | None:
        """For each key, a joint draw of the errors that other points x do not stand for."""
        regression, dtype = self.regression, self.x.dtype
        if regression is None and not self.prior.is_centred_by_rule:
            return None
        first, second = jax.vmap(jax.random.split, out_axes=1)(keys)
        count = 1 if regression is None else 1 + len(regression.scale.root)
        noise = jax.vmap(lambda key: jax.random.normal(key, (count,), dtype))(first).T
        shift = scale = cluster = jnp.zeros((*units.data.shape, len(keys)), dtype)
        centre = shift + noise[0]
        if regression is not None:
            shift, scale = (
                matmul(x.T, noise[1:]) for x in regression.loadings(units, self.coordinates.unit)
            )
            if regression.clustered is not None:
                cluster = regression.clustered.standard_errors(second, units).T
        return Moves(centre, shift, jnp.clip(scale, -2, 2), cluster)

    def _draws(self, keys: Array, units: Units) -> Array:
        coordinates, moved = self.coordinates, self._moved(units)
        peak, moves = (
            self.at_peak(moved),
            self._moves(jax.vmap(jax.random.fold_in, (0, None))(keys, 2**31), units),
        )
        if self.prior.is_centred_by_rule:
            peak = peak.with_error(self.location_error, self.prior.follows_mean())
        if self.others is None:
            return peak.draws(keys, peak.weights[None], moves)
        choices, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        points = self.others.points[jax.vmap(draw_index, (0, None))(choices, self.others.chances)]
        if only_weights(coordinates.prior):
            proportions = jax.vmap(lambda x: coordinates.filled(x).proportions())(points)
            return peak.draws(keys, peak.components.shares(proportions), moves)

        def draw(one: tuple[Array, Array, Any]) -> Array:
            posteriors = self._replace(x=one[1]).at_peak(moved)
            own = jax.tree.map(lambda x: x[:, None], one[2])
            return posteriors.draws(one[0][None], posteriors.weights[None], own)[0]

        each = keys, points, jax.tree.map(jnp.transpose, moves)
        return lax.map(draw, each, batch_size=peak.tables_at_once)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        coordinates, regression, limits = self.coordinates, self.regression, {}
        prior, link = self.prior, training.data.link
        if self.x.size:
            root = error_root(coordinates, self.x, self._moved(training))
            limits = coordinates.wald_limits(self.x, root, tail, self.pooled)
        if prior.is_centred_by_rule and self.location_error is not None:
            margin = jnp.where(self.pooled, -ndtri(tail) * prior.given["_mean_sd"], jnp.inf)
            centre = link.clipped(prior.given["mean"])
            limits["mean"] = (
                prior.given["mean"],
                link.inverse(centre - margin),
                link.inverse(centre + margin),
            )
        if regression is None:
            return limits
        at_zero = lambda fields: regression.filled(prior._replace(**fields), training).given
        ends = [at_zero({name: x[end] for name, x in limits.items()}) for end in range(3)]
        found = {name: (ends[0][name], ends[1][name], ends[2][name]) for name in limits}
        if "mean" in limits:
            estimate, _, upper = map(link.clipped, limits["mean"])
            below, above = regression.intercept_margins(upper - estimate, training, tail)
            centre = link.clipped(found["mean"][0])
            found["mean"] = (
                found["mean"][0],
                link.inverse(centre - below),
                link.inverse(centre + above),
            )
        return found | regression.limits(training, tail, self.pooled)
