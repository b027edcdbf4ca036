"""Learning a multivariate normal prior."""

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.status import status_of
from jaxeb.families.multivariate.fitted import FittedMultivariate, vectors_of
from jaxeb.families.multivariate.objective import CovarianceObjective
from jaxeb.families.multivariate.prior import MultivariateNormalPrior
from jaxeb.families.multivariate.search import peak
from jaxeb.model.learner import FittedPrior, Learner, Options, register
from jaxeb.model.units import Units
from jaxeb.numerics.factors import Covariance
from jaxeb.numerics.linalg import diagonal
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.multivariate_normal import (
    MultivariateNormal,
    unbounded,
)


class MultivariateLearner(Learner):
    """Climbs to a peak in the covariance, with the mean worked out at each."""

    def searches(self, prior: MultivariateNormalPrior, units: Units, method: str) -> bool:
        return prior.cov is None

    def learn(
        self, prior: MultivariateNormalPrior, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, MultivariateNormalPrior, Array]:
        if options.hyperprior is not None:
            raise ValueError("`hyperprior` is for a scalar spread. Leave it out, or give `cov`.")
        data = vectors_of(units)
        size, count = data.y.shape[-1], units.count
        identity = jnp.eye(size, dtype=data.dtype)
        origin = _most_precise(data) if prior.mean is None else prior.mean
        # With no units at all, the placeholders keep the arithmetic finite.
        weighting = Weighting(data.observed | (count == 0), units.weights)
        y = jnp.where(data.observed[:, None], data.y - origin, 0)
        objective = CovarianceObjective(
            y, weighting, Covariance.of(data.cov), prior.mean is None, method
        )
        df = count - (prior.mean is None)

        basis = cov_errors = None
        if prior.cov is None:
            pooled = df > (size + 1 if method == "adm" else 0)
            chart, x, converged = peak(objective, options.optimizer, ~pooled)
            cov = chart.cov(x)
            status = status_of(~pooled, converged, jnp.min(chart.sizes) == 0)
        else:
            pooled = (df >= 0) & ~unbounded(prior.cov)
            cov = Covariance.of(jnp.where(pooled, prior.cov, identity))
            status = status_of(df < 0, True, False)

        fit = objective.regress(cov)
        if prior.cov is None and method == "adm":
            basis, cov_errors = (
                chart.basis,
                chart.tangent(x, objective.errors(fit, chart, x, pooled)),
            )

        shift, mean_root = fit.shift, None
        if prior.mean is None:
            shift = jnp.where(pooled, shift, weighting.average(y.T))
            mean_root = fit.mean_root
        learned = FittedMultivariate(
            pooled, origin, shift, cov, mean_root, basis, cov_errors, prior
        )
        estimate = jnp.where(pooled, cov.matrix, jnp.where(identity > 0, jnp.inf, identity))
        filled = prior._replace(
            mean=origin + shift, cov=estimate if prior.cov is None else prior.cov
        )
        return learned, filled, status


register(MultivariateNormal, MultivariateNormalPrior, MultivariateLearner())


def _most_precise(data: MultivariateNormal) -> Array:
    """The most precise unit's estimate. Measured from there, the units keep their digits."""
    sizes = jnp.sum(jnp.log(diagonal(data.cov)), axis=-1)
    return lax.stop_gradient(data.y[jnp.argmin(jnp.where(data.observed, sizes, jnp.inf))])
