"""Learning a conjugate prior, and the posteriors that follow."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.status import Status
from jaxeb.fitting.hyperparameters import coefficient_limits, spread_limits
from jaxeb.fitting.learned import Intervals, Learned, Options, draw_index, learn
from jaxeb.fitting.methods import METHODS, Estimate, plug_in
from jaxeb.posteriors.base import Distribution
from jaxeb.posteriors.mixture import Mixture
from jaxeb.priors.conjugate import ConjugatePrior, Model, Posteriors
from jaxeb.priors.regression import Units


@learn.register
def _learn_conjugate(
    prior: ConjugatePrior, units: Units, method: str, options: Options
) -> tuple[Learned, ConjugatePrior, Array]:
    given = prior.spread
    if given is not None:
        prior = prior._replace(**{prior.spread_name: jnp.where(given < jnp.inf, given, 1)})
    likelihood = prior.likelihood(units)
    model = likelihood.model

    if prior.spread is None:
        estimate = METHODS[method](likelihood, options)
        status, pooled = estimate.status, estimate.status != Status.TOO_FEW_UNITS
        spread = jnp.where(pooled, model.user_spread(estimate.peak.spread), jnp.inf)
    else:
        too_few = likelihood.residual_df < 0
        pooled, spread = ~too_few & (given < jnp.inf), given  # type: ignore[assignment, operator]
        estimate = plug_in(likelihood, prior.spread / model.scale / model.scale, ~pooled, True)
        status = jnp.where(too_few, Status.TOO_FEW_UNITS, Status.OK).astype(jnp.int32)

    fields = model.design.named(model.user_coefficients(estimate.peak.coef))
    filled = prior._replace(**fields, **{prior.spread_name: spread})
    return LearnedConjugate(pooled, prior, model, estimate), filled, status


class LearnedConjugate(Learned):
    """A conjugate prior's family and the nodes that a method chose."""

    prior: ConjugatePrior
    model: Model
    estimate: Estimate

    def centre(self, units: Units) -> Array:
        return self.model.centre(units, self.estimate.peak)

    def _mixture(self, family: Posteriors, units: Units) -> Mixture | None:
        _, peak, nodes, weights, finite_mean = self.estimate
        if nodes is None or weights is None or finite_mean is None:
            return None
        # A noisy unit's variance grows with the spread, and an unobserved one's without limit.
        reach = lax.stop_gradient(nodes.spread / peak.spread)
        return Mixture(family, nodes, weights, reach, units.data.observed | finite_mean)

    def posterior(self, units: Units) -> Distribution:
        family = self.model.posteriors(units, self.estimate.peak)
        return family.in_user_units(self._mixture(family, units) or family.at(self.estimate.peak))

    def shrinkage(self, units: Units) -> Array:
        family = self.model.posteriors(units, self.estimate.peak)
        mixture = self._mixture(family, units)
        if mixture is None:
            return family.shrinkage(self.estimate.peak)
        return mixture.expect(type(family).shrinkage, matters=mixture.weights > 0)

    def log_marginal(self, units: Units) -> Array:
        return self.model.log_marginal(units, self.estimate.peak)

    def sample(self, key: Array, units: Units) -> Array:
        _, node, nodes, weights, _ = self.estimate
        family = self.model.posteriors(units, node)
        node_key, key = jax.random.split(key)
        if weights is not None:
            index = draw_index(node_key, weights)
            node = jax.tree.map(lambda column: column[index], nodes)
        return family.sample(key, node)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        likelihood = self.prior.likelihood(training)
        model, peak = self.model, self.estimate.peak
        limits = coefficient_limits(likelihood, self.estimate, self.pooled, tail)
        columns = [model.design.named(x) for x in (model.user_coefficients(peak.coef), *limits)]
        intervals = {
            name: (x, columns[1][name], columns[2][name]) for name, x in columns[0].items()
        }
        if self.prior.spread is None:
            spreads = (peak.spread, *spread_limits(likelihood, self.estimate, tail))
            estimate, lower, upper = (
                jnp.where(self.pooled, model.user_spread(spread), otherwise)
                for spread, otherwise in zip(spreads, (jnp.inf, 0, jnp.inf), strict=True)
            )
            intervals[self.prior.spread_name] = (estimate, lower, upper)
        return intervals
