"""Learning a conjugate prior, and the posteriors that follow."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxeb.core.status import Status
from jaxeb.distributions.base import Distribution
from jaxeb.families.conjugate.averaging import draw, expectation, mix
from jaxeb.families.conjugate.likelihood import WorkingModel
from jaxeb.families.conjugate.limits import coefficient_limits, spread_limits
from jaxeb.families.conjugate.methods import METHODS, Estimate, with_known_spread
from jaxeb.families.conjugate.prior import ConjugatePrior
from jaxeb.model.learner import FittedPrior, Intervals, Learner, Options
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units


class ConjugateLearner(Learner):
    """Hands the prior's `Likelihood` to one of the methods."""

    def takes(self, units: Units) -> bool:
        return units.clusters is None and units.scale_covariates is None

    def searches(self, prior: ConjugatePrior, units: Units, method: str) -> bool:
        return prior.given_spread is None and method not in ("pm", "dl", "moments")

    def learn(
        self, prior: ConjugatePrior, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, Prior, Array]:
        given = prior.given_spread
        if given is not None:
            prior = prior._replace(**{prior.spread_name: jnp.where(given < jnp.inf, given, 1)})
        likelihood = prior.likelihood(units)
        model = likelihood.model

        if prior.given_spread is None:
            estimate = METHODS[method](likelihood, options)
            status, pooled = estimate.status, estimate.status != Status.TOO_FEW_UNITS
            spread = jnp.where(pooled, model.user_spread(estimate.peak.spread), jnp.inf)
        else:
            pooled, spread = (likelihood.residual_df >= 0) & (given < jnp.inf), given  # type: ignore[assignment, operator]
            estimate = with_known_spread(
                likelihood, prior.given_spread / model.scale / model.scale, method, pooled
            )
            status = estimate.status

        filled = prior.with_coefficients(
            model.design, model.user_coefficients(estimate.peak.coef), units
        )
        filled = filled._replace(**{prior.spread_name: spread})
        return FittedConjugate(pooled, prior, model, estimate), filled, status


class FittedConjugate(FittedPrior, stored_as="conjugate fit"):
    """A conjugate prior's family and the nodes that a method chose."""

    prior: ConjugatePrior
    model: WorkingModel
    estimate: Estimate

    @property
    def requested(self) -> Prior:
        return self.prior

    def centre(self, units: Units) -> Array:
        return jnp.broadcast_to(self.model.centre(units, self.estimate.peak), units.data.shape)

    def posterior(self, units: Units) -> Distribution:
        family = self.model.posteriors(units, self.estimate.peak)
        return family.combine(partial(mix, self.estimate, observed=units.data.observed))

    def shrinkage(self, units: Units) -> Array:
        family = self.model.posteriors(units, self.estimate.peak)
        return expectation(self.estimate, family, type(family).shrinkage)

    def log_marginal(self, units: Units) -> Array:
        return self.model.log_marginal(units, self.estimate.peak)

    def sample(self, key: Array, units: Units) -> Array:
        family = self.model.posteriors(units, self.estimate.peak)
        return draw(key, self.estimate, family, units.data.observed)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        likelihood = self.prior.likelihood(training)
        model, peak = self.model, self.estimate.peak
        limits = coefficient_limits(likelihood, self.estimate, self.pooled, tail)
        columns = [
            self.prior.named_coefficients(model.design, x)
            for x in (model.user_coefficients(peak.coef), *limits)
        ]
        intervals = {
            name: (x, columns[1][name], columns[2][name]) for name, x in columns[0].items()
        }
        if self.prior.given_spread is None:
            spreads = (peak.spread, *spread_limits(likelihood, self.estimate, tail))
            estimate, lower, upper = (
                jnp.where(self.pooled, model.user_spread(spread), otherwise)
                for spread, otherwise in zip(spreads, (jnp.inf, 0, jnp.inf), strict=True)
            )
            intervals[self.prior.spread_name] = (estimate, lower, upper)
        return intervals
