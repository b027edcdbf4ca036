"""Learning a prior by quadrature, when the observation or the prior is the user's own."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.status import Status, status_of
from jaxeb.families.quadrature.fitted import FittedByQuadrature
from jaxeb.families.quadrature.integrator import Integrator
from jaxeb.families.quadrature.search import (
    QuadratureObjective,
    error_root,
    find_peak,
    level_and_scatter,
    mean_height,
)
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.learner import FittedPrior, Learner, Options, register
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.numerics.cubature import MOST_LATTICE_AXES, cubature
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.profiles import natural_axes
from jaxeb.observations.base import Observation
from jaxeb.runtime.blocks import one_at_a_time
from jaxeb.runtime.loops import remembered


class QuadratureLearner(Learner):
    """The fallback, for a pair with no closed form."""

    merges: ClassVar[bool] = True

    def methods(self, prior: Prior) -> tuple[str, ...]:
        return tuple(method for method in prior.methods if method in ("bayes", "ml"))

    def learn(
        self, prior: Prior, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, Prior, Array]:
        """Climb to a local maximum; under "bayes", integrate around it as well."""
        data, (level, scatter) = units.data, level_and_scatter(units)
        working, pooled = prior, jnp.array(True)
        if prior.spread_name and prior.given_spread is not None:
            # Quadrature needs a prior of some width, and no pooling needs no prior.
            pooled = prior.given_spread < jnp.inf
            least = jnp.finfo(data.dtype).eps * (scatter**2 + 1e-2 * level**2)
            working = prior._replace(
                **{prior.spread_name: jnp.where(pooled, jnp.maximum(prior.given_spread, least), 1)}
            )

        coordinates = Coordinates.of(working, units, level, scatter)
        objective = QuadratureObjective(
            coordinates, Integrator.of(units, level), options.hyperprior, method == "bayes"
        )
        if not coordinates.size:
            nothing = jnp.zeros(0, data.dtype)
            known = FittedByQuadrature(pooled, coordinates, nothing, nothing > 0)
            return known, prior, jnp.int32(Status.OK)

        needed = coordinates.size + (2 if objective.bayes and options.hyperprior is None else 0)
        too_few = units.count < needed
        search = partial(find_peak, options.optimizer)
        x, free, converged = one_at_a_time(search, lax.stop_gradient(objective), scatter, too_few)
        x = implicit_maximum(mean_height, x, objective, free)
        status = status_of(too_few, converged, ~free.all())
        learned = FittedByQuadrature(pooled & ~too_few, coordinates, x, free)
        filled = prior._replace(**coordinates.fields(x))
        return _with_points(learned, objective) if objective.bayes else learned, filled, status


register(Observation, Prior, QuadratureLearner())


def _with_points(learned: FittedByQuadrature, objective: QuadratureObjective) -> FittedByQuadrature:
    """Add a cubature over the hyperparameters' posterior."""
    ones, root = jnp.ones_like(learned.x), error_root(objective, learned.x, learned.free)
    peak, constant = lax.stop_gradient((learned.x, objective))
    if len(peak) > MOST_LATTICE_AXES:
        effects = constant.coordinates.effects(root, constant.integrator.units)
        root = matmul(natural_axes(effects), root)
    at = lambda x: constant.count * mean_height(x, constant)
    lines = lambda distances: lax.map(at, peak + distances[:, None] * root)
    rule = cubature(3 * ones[0], 0.9 * ones, 9 * ones, ones[0], fine=False)
    steps, volumes = remembered(rule.following(lines, ones).placed())
    points = peak + matmul(steps, root)
    logs = (
        objective.count * lax.map(jax.checkpoint(lambda x: mean_height(x, objective)), points)
        + volumes
    )
    learned = learned._replace(root=root, points=points, weights=_normalised(logs))
    prior, units = objective.coordinates.prior, objective.integrator.units
    if objective.hyperprior is not None or prior.given_spread is not None:
        return learned
    spreads = jax.vmap(lambda x: objective.coordinates.filled(x).given_spread)(points)
    noise = lax.stop_gradient(units.data).normal_approximation()[1] ** 2
    logs += jax.vmap(lambda x: prior.simple_reference_ratio(x, noise, units.weighting))(spreads)
    return learned._replace(reference_weights=_normalised(logs))


def _normalised(logs: Array) -> Array:
    return jax.nn.softmax(jnp.where(jnp.isnan(logs), -jnp.inf, logs))
