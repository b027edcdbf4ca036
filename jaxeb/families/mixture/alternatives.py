"""How wrong a fitted mixture prior may be: other priors that the data would also allow.

Each is a point in the fit's coordinates. They are worked out for draws only, so a fit never pays
for them. Not differentiable.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.families.mixture.objective import (
    MixtureObjective,
    error_root,
    location_error,
    only_weights,
)
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.model.units import Units
from jaxeb.numerics import quadratic
from jaxeb.numerics.cubature import normal_points
from jaxeb.numerics.linalg import inner_products, matmul
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.blocks import split
from jaxeb.runtime.loops import read_row, zeros_like_result

_REFITS = 128
_FEW_UNITS = 20_000  # with more, the likelihood is near normal, and fewer points describe it


class Alternatives(NamedTuple):
    """Points, one to a row, and their relative probabilities."""

    points: Array
    chances: Array


def importance_sample(prior: MixturePrior, objective: MixtureObjective, x: Array) -> Alternatives:
    """A few fields' posterior, by importance sampling from a normal around the peak x."""
    coordinates, units = objective.coordinates, objective.units
    lower, upper, _ = coordinates.ranges
    # Where the data say nothing, as of a slab that no unit is in, a vague belief must.
    vague = coordinates.filled(x).vague_precision(coordinates.unit, prior.unknown)
    root = error_root(coordinates, x, units, vague)
    z = normal_points(len(x), 512 if units.data.shape[-1] <= _FEW_UNITS else 128).astype(x.dtype)
    moves = matmul(jnp.asarray(z) * (1 + 2 / max(len(x), 4)), root)
    # The peak itself is one of them, so at least one is within bounds.
    moves, z = jnp.pad(moves, ((1, 0), (0, 0))), np.pad(z, ((1, 0), (0, 0)))
    inside = jnp.all((x + moves >= lower) & (x + moves <= upper), axis=1)
    points = jnp.where(inside[:, None], x + moves, x)

    # In these coordinates, the pseudo-units of "map" stand for a flat prior.
    penalty = lambda x: coordinates.filled(x).log_hyperprior(coordinates.unit, prior.unknown, "ml")
    logs = _log_likelihood_ratios(objective, x, points) + jax.vmap(penalty)(points)
    logs += (np.sum(z**2, axis=1) - jnp.sum(vague * moves**2, axis=1)) / 2
    chances = jax.nn.softmax(jnp.where(inside & ~jnp.isnan(logs), logs, -jnp.inf))
    # Ionides's (2008) truncation keeps one far point from taking all.
    return Alternatives(points, jnp.minimum(chances, len(chances) ** -0.5))


def _log_likelihood_ratios(objective: MixtureObjective, x: Array, points: Array) -> Array:
    """Each point's log likelihood less that of x, subtracted unit by unit to keep the digits."""
    coordinates, units = objective.coordinates, objective.units
    at = lambda x: MixturePosteriors.under(coordinates.filled(x), coordinates.unit, units)
    if not only_weights(coordinates.prior):
        peak = at(x).log_marginals()
        ratio = lambda x: units.weighting.total(at(x).log_marginals() - peak)
        return lax.map(ratio, points, batch_size=at(x).tables_at_once)
    weights = jax.vmap(lambda x: at(x).weights)(points)

    def block_sum(ratios: Array, used: Array, _: Array) -> Array:
        return jnp.sum(used * jnp.where(used > 0, jnp.log(matmul(weights, ratios)), 0), axis=1)

    return _sum_over_blocks(at(x), block_sum, len(points))


def _sum_over_blocks(posteriors: MixturePosteriors, function: Callable[..., Any], rows: int) -> Any:
    """Σ `function(ratios, used, number)`: a block's `likelihood_ratios`, counts and place."""
    units, rows = posteriors.units, max(rows, posteriors.rows)
    used = split(units.weighting.counts(units.data.dtype), rows, pad_with_zeros=True)
    blocks = (split(units, rows), used, jnp.arange(len(used), dtype=jnp.uint32))

    def term(block: tuple[Units, Array, Array]) -> Any:
        return function(posteriors.likelihood_ratios(posteriors.table(block[0])), *block[1:])

    zero = zeros_like_result(term, read_row(blocks, jnp.int32(0)))
    add = lambda total, block: (jax.tree.map(jnp.add, total, term(block)), None)
    return lax.scan(add, zero, blocks)[0]


def bootstrap(
    prior: MixturePrior, objective: MixtureObjective, x: Array, key: Array
) -> Alternatives:
    """Rubin's (1981) Bayesian bootstrap: refit the weights with a random weight on each unit.

    Many weights are near 0 and only their sums are well determined, so no normal describes them.
    One step of the solver does for each refit, and all the steps share one Hessian.
    """
    filled, unit = objective.coordinates.filled(x), objective.coordinates.unit
    points = jnp.tile(x, (_REFITS, 1))
    if "weights" in prior.unknown:
        points = points.at[:, -len(filled.proportions()) :].set(_refits(filled, objective, key))
    if "mean" in prior.unknown:  # by symmetry, its error is uncorrelated with the weights'
        z = normal_points(1, _REFITS)[:, 0].astype(x.dtype)
        points = points.at[:, 0].add(jnp.sqrt(location_error(filled, objective)) * z)
    return Alternatives(points, jnp.ones(_REFITS, unit.dtype))


def _refits(prior: Any, objective: MixtureObjective, key: Array) -> Array:
    handicaps = prior.handicaps() * jnp.ones(1, objective.count.dtype)
    w, pseudo = prior.proportions() / handicaps, prior.pseudo_counts(handicaps.dtype)
    w, total = w / jnp.sum(w), objective.count + pseudo.sum()
    strength = pseudo / total
    if objective.method == "ml":
        w += strength  # the steps need every weight above 0

    def block_sums(ratios: Array, used: Array, number: Array) -> tuple[Array, Array]:
        luck = jax.random.exponential(
            jax.random.fold_in(key, number), (_REFITS, len(used)), w.dtype
        )
        scores = jnp.where(used > 0, ratios * handicaps[:, None], 0)
        # An entry that stands for n units has the mean and variance of the sum of their luck.
        luck = used + safe_sqrt(used) * (luck / jnp.mean(luck, axis=0) - 1)
        return matmul(luck, scores.T), inner_products(scores * used, scores)

    peak = MixturePosteriors.under(prior, objective.coordinates.unit, objective.units)
    pulls, hessian = _sum_over_blocks(peak._replace(weights=w * handicaps), block_sums, _REFITS)
    ridge = 4 * len(w) * jnp.finfo(w.dtype).eps

    def refit(pull: Array) -> Array:
        found = quadratic.barrier(hessian / total, 1 - pull / total, w, strength, ridge)
        return jnp.where(jnp.isnan(jnp.sum(found)), w, found) * handicaps

    return lax.map(refit, pulls)
