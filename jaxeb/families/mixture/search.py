"""How each family of mixture priors finds its maximum. Not differentiable."""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxeb.families.mixture.log_spline import LogSplinePrior
from jaxeb.families.mixture.objective import MixtureObjective, location_derivatives
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.point_normal import PointNormalPrior
from jaxeb.families.mixture.prior import FreeWeights, MixturePrior
from jaxeb.numerics.climb import climb
from jaxeb.numerics.roots import Bracket, safeguard
from jaxeb.numerics.simplex import mixture_weights
from jaxeb.numerics.special import logarithm
from jaxeb.numerics.tables import Likelihoods, in_blocks, per_item

Optimizer: TypeAlias = optax.GradientTransformation | None

_MEAN_STEPS = 100


class Peak(NamedTuple):
    """The maximum in the objective's coordinates, and which of them are not held at a bound."""

    x: Array
    free: Array
    converged: Array


@functools.singledispatch
def find_peak(prior: MixturePrior, objective: MixtureObjective, optimizer: Optimizer) -> Peak:
    """Maximise `objective` over the fields that `prior` leaves unknown."""
    raise NotImplementedError


def _weights(
    prior: Any, objective: MixtureObjective, start: Array | None = None
) -> tuple[Array, Array]:
    """The best weights when all else is known, and whether their optimality gap was met."""
    units, components = objective.units, prior.components(objective.coordinates.unit)
    solution = mixture_weights(
        lambda block: components.table(block).log_likelihood,
        units,
        units.data.observed.astype(units.data.dtype),
        prior.size,
        prior.pseudo_units if objective.method == "map" else None,
        start,
    )
    return solution.weights, solution.converged


@find_peak.register
def _free_weights(prior: FreeWeights, objective: MixtureObjective, optimizer: Optimizer) -> Peak:
    if "mean" in prior.unknown:
        return _mean_and_weights(prior, objective)
    weights, converged = _weights(prior, objective)
    return Peak(weights, weights > 0, converged)


class _Search(NamedTuple):
    """The next mean to try, and what was found at the last one."""

    trial: Array
    bracket: Bracket
    mean: Array
    slope: Array
    weights: Array
    solved: Array
    arrived: Array
    steps: int


def _mean_and_weights(prior: Any, objective: MixtureObjective) -> Peak:
    """The secant method on the profile likelihood's slope, from the densest part of the data."""
    origin, unit = objective.coordinates.origin, objective.coordinates.unit
    eps, known = jnp.finfo(unit.dtype).eps, prior.weights is not None

    def improve(last: _Search) -> _Search:
        x, weights, solved = last.trial, last.weights, last.solved
        moved = prior._replace(mean=origin + unit * x)
        if not known:
            weights, solved = _weights(moved, objective, weights)
        slope, bend = location_derivatives(moved._replace(weights=weights), objective.units, unit)
        # Letting the weights follow can only flatten the likelihood.
        secant = (last.slope - slope) / (x - last.mean)
        flattened = jnp.where(secant > 0, jnp.clip(secant, bend / 20, bend), bend)
        newton = jnp.where(slope == 0, 0, slope / jnp.maximum(flattened, 0))
        step, bracket = safeguard(x, newton, slope > 0, last.bracket)
        close = eps**0.7 / jnp.sqrt(jnp.maximum(bend / objective.count, 1e-12))
        arrived = jnp.abs(step) <= jnp.minimum(close, 1e-2) + 2 * eps * jnp.abs(moved.mean) / unit
        return _Search(x + step, bracket, x, slope, weights, solved, arrived, last.steps + 1)

    zero, true = jnp.zeros_like(unit), jnp.array(True)
    weights = prior.weights if known else jnp.zeros(prior.size, unit.dtype)
    bracket = Bracket(zero - jnp.inf, zero + jnp.inf, zero + 1)
    start = _Search(zero, bracket, zero, zero + jnp.nan, weights, true, ~true, 0)
    end = lax.while_loop(lambda s: ~s.arrived & (s.steps < _MEAN_STEPS), improve, start)
    x = end.mean[None] if known else jnp.append(end.mean, end.weights)
    return Peak(x, (x > 0).at[0].set(True), end.solved & end.arrived)


@find_peak.register
def _log_spline(prior: LogSplinePrior, objective: MixtureObjective, optimizer: Optimizer) -> Peak:
    coordinates, units = objective.coordinates, objective.units
    components, dtype = prior.components(coordinates.unit), units.data.dtype
    table = Likelihoods(lambda block: components.table(block).log_likelihood, units, prior.size)
    used = in_blocks(units.data.observed.astype(dtype), prior.size, pad_with_zeros=True)

    def log_likelihood(x: Array) -> Array:
        """The objective's, less a constant, from a table that is worked out once."""
        weights = coordinates.filled(x).proportions()
        term = lambda rows, used: (
            jnp.sum(logarithm(jnp.where(used > 0, per_item(rows, weights), 1))),
            None,
        )
        return table.scan(term, used)[0] / objective.count

    # The penalty has a cusp at 0, which is the maximum unless the likelihood is steeper there.
    zero = jnp.zeros(prior.basis_size, prior.penalty.dtype)
    slope = jax.grad(log_likelihood)(zero)
    steepness = jnp.linalg.norm(slope)
    excess = steepness - prior.penalty * prior.size**0.5 / objective.count
    flat = ~(excess > 0)
    # The likelihood's curvature is at most the basis's, so this step is sure to go up.
    start = jnp.where(flat, 0, slope * excess / (steepness * prior.basis_size))
    value = lambda x: log_likelihood(x) + objective.extra(x)
    x, converged = climb(value, start, optimizer=optimizer, skip=flat)
    return Peak(x, jnp.full(x.shape, ~flat), converged)


@find_peak.register
def _point_normal(
    prior: PointNormalPrior, objective: MixtureObjective, optimizer: Optimizer
) -> Peak:
    coordinates = objective.coordinates
    lower, upper, _ = coordinates.ranges
    origin = jnp.where(lower == -np.inf, coordinates.origin / coordinates.unit, 0)

    def climb_from_best(candidates: Array) -> tuple[Array, Array, Array]:
        values = lax.map(objective.value, candidates)
        start = candidates[jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))]
        x, converged = climb(objective.value, start, (lower, upper), optimizer, origin=origin)
        return (
            x,
            converged,
            objective.value(x) - _remoteness(coordinates.filled(x)) / objective.count,
        )

    xs, converged, values = lax.map(climb_from_best, _point_normal_scan(prior, objective))
    best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
    return Peak(xs[best], (xs[best] > lower) & (xs[best] < upper), converged[best])


def _remoteness(prior: MixturePrior) -> Array | float:
    """What a peak must gain for a slab far from most units: more than one outlier can give it."""
    if prior._outliers is None:
        return 0.0
    _, centre, scale = prior._outliers
    reach = jnp.hypot(prior.given["mean"] - centre, jnp.sqrt(prior.given["variance"])) / scale
    return 5 * jnp.log(jnp.hypot(reach, 1))


def _point_normal_scan(prior: PointNormalPrior, objective: MixtureObjective) -> Array:
    """Starting points, in groups: a slab that is rare, common or dominant may each have a peak."""
    pilot, unit = PilotEstimates.of(objective.units), objective.coordinates.unit
    z = pilot.estimate / unit
    low, high = pilot.extreme(z, -1), pilot.extreme(z, 1)
    average = jnp.sum(z) / objective.count
    rare = 1 / (objective.count + 4)
    choices = {
        "null_weight": jnp.stack([1 - rare, 1 - jnp.sqrt(rare) / 2, 0.6, 0.1]),
        "mean": jnp.stack([average, low, high, (low + average) / 2, (high + average) / 2]),
        "variance": jnp.log1p(1 + jnp.maximum(-low, high) ** 2)
        * np.array([0.02, 0.2, 0.5, 0.9], z.dtype),
    }
    choices["mean"] -= objective.coordinates.origin / unit
    grids = jnp.meshgrid(*(choices[name] for name in prior.unknown), indexing="ij")
    groups = jnp.stack(grids, axis=-1).reshape(len(grids[0]), -1, len(grids))
    if prior._outliers is None:
        return groups
    # An outlier puts all those far from the other units, so one more group starts among them.
    bulk = {
        "null_weight": 0.2,
        "mean": 0,
        "variance": jnp.log1p((prior._outliers[2] / unit / 3) ** 2),
    }
    start = jnp.array([bulk[name] for name in prior.unknown], z.dtype)
    return jnp.concatenate([groups, jnp.broadcast_to(start, groups[:1].shape)])
