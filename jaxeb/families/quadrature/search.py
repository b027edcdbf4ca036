"""The marginal likelihood by quadrature, and the climb to its peak."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.families.quadrature.integrator import Integrator
from jaxeb.families.quadrature.panels import Panels
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.predictor import centres
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.climb import climb
from jaxeb.numerics.linalg import inverse_cholesky
from jaxeb.numerics.optimise import Optimizer
from jaxeb.runtime.loops import select

_RANGE = 10.0  # how far a constrained field may move from its start, on its link's scale
_UNITS_FOR_START = 512


class QuadratureObjective(Pytree):
    """The log likelihood, or with `bayes` the log posterior density, per observed unit."""

    coordinates: Coordinates
    integrator: Integrator
    hyperprior: Hyperprior | None
    bayes: bool = static()

    @property
    def count(self) -> Array:
        return jnp.maximum(self.integrator.units.count, 1)


def log_total(posterior: Panels) -> Array:
    """Each unit's log marginal likelihood."""
    return posterior.log_total


def mean_height(x: Array, objective: QuadratureObjective) -> Array:
    """The objective at x."""
    prior, weighting = objective.coordinates.filled(x), objective.integrator.units.weighting
    value = weighting.total(objective.integrator.summarise(prior, log_total))
    if objective.bayes and prior.spread_name in objective.coordinates.prior.unknown:
        spread = prior.given_spread
        value += jnp.log(spread) + (objective.hyperprior or prior.simple_hyperprior)(spread)
    return value / objective.count


def _domains(prior: Prior) -> list[str]:
    return [prior.fields()[name].domain for name in prior.unknown]


def _start(objective: QuadratureObjective, scatter: Array) -> Array:
    """Try each field in turn at a few values of the sizes that the data suggest."""
    coordinates, link = objective.coordinates, objective.integrator.units.data.link
    objective = objective._replace(integrator=objective.integrator.thinned(_UNITS_FOR_START))
    level = objective.integrator.start
    log_scatter, typical = jnp.log(scatter), link.inverse(level)
    choices = {
        "real": [level, typical, 0, -level, scatter, 1],
        "positive": [
            log_scatter,
            2 * log_scatter,
            -2 * log_scatter,
            1.4,
            log_scatter - 2,
            jnp.log(jnp.abs(typical)),
        ],
        "probability": [0, level, -2, 2, -4, 4],
    }
    domains = _domains(coordinates.prior)
    table = jnp.array([choices[domain] for domain in domains], level.dtype).reshape(-1, 6)
    slopes = jnp.zeros(coordinates.size - len(domains), level.dtype)

    def attempt(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        n, _, best, highest = state
        field = n // 6 % len(table)
        x = best.at[field].set(table[field, n % 6])
        value = mean_height(x, objective)
        # After a gain, every other field is worth another try.
        return n + 1, *select(value > highest, (n - n % 6 + table.size, x, value), state[1:])

    first = jnp.concatenate([table[:, 0], slopes])
    state = (jnp.int32(0), jnp.int32(table.size), first, jnp.full_like(level, -jnp.inf))
    more = lambda state: state[0] < jnp.minimum(state[1], 2 * table.size)
    return lax.while_loop(more, attempt, state)[2] if domains else first


def find_peak(
    optimizer: Optimizer | None,
    objective: QuadratureObjective,
    scatter: Array,
    skip: Array,
) -> tuple[Array, Array, Array]:
    """The peak, which of its coordinates are not held at a bound, and whether it was reached."""
    coordinates, start = objective.coordinates, _start(objective, scatter)
    constrained = [domain != "real" for domain in _domains(coordinates.prior)]
    constrained += [False] * (len(start) - len(constrained))
    reach = np.where(constrained, _RANGE, np.inf).astype(start.dtype)
    value = partial(mean_height, objective=objective)
    x, converged = climb(value, start, (start - reach, start + reach), optimizer, skip)
    return x, (jnp.abs(x - start) < 0.999 * reach) & ~skip, converged


def level_and_scatter(units: Units) -> tuple[Array, Array]:
    """Roughly where the units lie on the link's scale, and how widely."""
    units = lax.stop_gradient(units)
    data = units.data
    estimates, errors = data.normal_approximation()
    estimates -= centres(units)
    # Units whose likelihood has no clear peak should not set the scale.
    smallest = jnp.min(jnp.where(data.observed, errors, jnp.inf))
    weights = jnp.where(data.observed, 1 / jnp.hypot(1, errors / smallest), 0)
    weights = units.weighting.repeated(weights)
    weights /= jnp.maximum(jnp.sum(weights), 1e-30)
    level = jnp.sum(weights * estimates)
    return level, jnp.sum(weights * (jnp.abs(estimates - level) + errors)) + ~data.observed.any()


def error_root(objective: QuadratureObjective, x: Array, free: Array) -> Array:
    """F, where FᵀF is the covariance of x. It only sizes intervals and grids, so is a constant."""
    objective, x = lax.stop_gradient((objective, x))
    information = -objective.count * jax.hessian(mean_height)(x, objective)
    root = inverse_cholesky(
        jnp.where(free & free[:, None], information, jnp.eye(len(x), dtype=x.dtype))
    )
    return jnp.where(jnp.isfinite(root).all(), root, jnp.eye(len(x), dtype=x.dtype))
