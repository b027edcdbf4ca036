"""Learning a mixture's coefficients: fit the shape, take a scoring step, and repeat."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.distributions.links import IDENTITY, damping
from jaxeb.families.mixture.components import combine
from jaxeb.families.mixture.posteriors import MixturePosteriors
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.mixture.regression import Regression, Side, tables_of
from jaxeb.families.mixture.rough_fit import rough_fit
from jaxeb.families.mixture.ties import tie_evidence
from jaxeb.families.normal.table import has_closed_form
from jaxeb.model.predictor import centres
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import diagonal, inner_products, inverse_cholesky, matmul
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.blocks import map_blocks, unbatched
from jaxeb.runtime.loops import batch_max, select, zeros_like_result

_MOST_ROUNDS = 12
_CLOSE = 0.02  # the squared length, in standard errors, of a step that is not worth taking
_EVIDENCE = 7.5  # the chi-square on 2 degrees of freedom at which a trend is believed
_EVEN_ODDS = 3.6  # the same at which one that is not believed counts as likely as not


def unit_scores(posteriors: MixturePosteriors) -> tuple[Array, Array, Array, Array]:
    """Each unit's scores for its shift and its log scale, and then their rough variances."""
    components = posteriors.components
    if not has_closed_form(posteriors.units.data):  # quadrature finds no slope at a point mass
        components = components._replace(variances=components.variances + 0.002)  # type: ignore[operator]

    def each(block: Units) -> tuple[Array, Array, Array, Array]:
        table, placed = components.table(block, posteriors.weights), components.placed(block)
        shares = combine(posteriors.weights, table.log_likelihood)[0]
        slopes, bends = (
            jnp.where(placed.moving & (shares > 0), x, 0) for x in (table.slope, table.bend)
        )
        average = lambda values: jnp.sum(shares * values, axis=0)
        slope = average(slopes)
        growth = average(slopes * placed.levers + placed.own_variances * (slopes**2 - bends))
        bend, variance = jnp.maximum(average(bends - (slopes - slope) ** 2), 0), growth**2
        if block.data.link is not IDENTITY:
            # A count of 0 has a small score, but the next event would have a large one.
            variance += bend * average(placed.own_variances * components.unit) ** 2
        return slope, growth, bend, variance

    return map_blocks(each, posteriors.units, posteriors.rows)


class _Columns(NamedTuple):
    """Standardised columns of both regressions: constants first, and a trend to be judged last.

    Attributes:
        places: Where the centre's covariates are among them, and where the scale's are.
        origins: What was subtracted from those covariates.
        sizes: What they were then divided by.
    """

    rows: Array
    for_scale: np.ndarray
    is_slope: np.ndarray
    is_judged: np.ndarray
    places: tuple[np.ndarray, ...]
    origins: tuple[Array, ...]
    sizes: tuple[Array, ...]

    @classmethod
    def of(cls, prior: MixturePrior, units: Units) -> _Columns:
        weighting, rows, kinds, origins, sizes = units.weighting, [], [], [], []
        for side, (table, fixed) in enumerate(
            zip(tables_of(units), prior.fixed_parts(), strict=True)
        ):
            origins.append(weighting.average(table) * (not fixed))
            table = jnp.where(weighting.used, table - origins[-1][:, None], 0)
            size = lax.stop_gradient(jnp.max(jnp.abs(table), axis=1, initial=0))
            size = jnp.where(size > 0, size, 1)
            size *= safe_sqrt(weighting.average((table / size[:, None]) ** 2))
            sizes.append(jnp.where(size > 0, size, 1))
            ranks = [1] * len(table)
            if prior._trend == "auto":
                ranks[-1] = 2
            constants = int(bool(ranks) and not fixed)
            rows += [
                jnp.ones((constants, *units.data.shape), table.dtype),
                table / sizes[-1][:, None],
            ]
            kinds += [(rank, side) for rank in [0] * constants + ranks]
        order = sorted(range(len(kinds)), key=kinds.__getitem__)
        ranks, sides = np.array(kinds)[order].T
        places = tuple(np.flatnonzero((ranks > 0) & (sides == side)) for side in (0, 1))
        stacked = jnp.concatenate(rows)[np.array(order)]
        return cls(stacked, sides == 1, ranks > 0, ranks == 2, places, tuple(origins), tuple(sizes))

    def regression(self, values: Array, root: Array, means: Array) -> Regression:
        """From the columns' coefficients, their loadings on errors, and their surest values."""
        centre, scale = (
            Side(values[at] / size, origin, root[:, at] / size, origin + size * means[at])
            for at, origin, size in zip(self.places, self.origins, self.sizes, strict=True)
        )
        return Regression(centre, scale)


class _Try(NamedTuple):
    """Coefficients to try, which of them are free, the doubt about a trend, and whether to try."""

    values: Array
    free: Array
    doubt: Array
    again: Array


def learn_terms(
    learn_shape: Callable[[MixturePrior, Units], Any], prior: MixturePrior, units: Units
) -> Any:
    """What `learn_shape` gives once the units' terms are learned, with its `regression`.

    It takes a few steps at most, and its derivatives are those of the steps that it takes.
    """
    columns, weighting, dtype = _Columns.of(prior, units), units.weighting, units.data.dtype
    rows, for_scale, size = columns.rows, columns.for_scale, len(columns.rows)
    no_errors = jnp.zeros((size + 1, size), dtype), jnp.zeros(size, dtype)

    @jax.jit  # traced once, for its shapes and for the loop
    def attempt(last: _Try, is_first: Array) -> tuple[_Try, Any]:
        moved = columns.regression(last.values, *no_errors).moved(units)
        learned = learn_shape(prior, moved)
        unit = learned.coordinates.unit
        slope, growth, bend, variance = unit_scores(learned.at_peak(moved))
        scores = jnp.where(for_scale[:, None], growth, slope)
        # Half from the scores' products, and half from what steadies them when units are few.
        steady = weighting.terms(jnp.where(for_scale[:, None], variance, bend))
        information = inner_products(weighting.terms(rows * scores), rows * scores)
        information += (for_scale == for_scale[:, None]) * inner_products(rows * steady, rows)
        # A normal prior keeps the scale's slopes within reason. Counts say less, and need more.
        belief = (for_scale & columns.is_slope).astype(dtype) * (
            1 if units.data.link is IDENTITY else 6
        )
        ridge = belief + 1e-5 * diagonal(information) + 1e-20
        root = inverse_cholesky(information / 2 + jnp.diag(ridge))
        gradient = jnp.sum(weighting.terms(rows * scores), axis=1) - belief * last.values
        whitened, free, doubt = matmul(root, gradient), last.free, last.doubt
        chance = jnp.zeros((), dtype)
        if columns.is_judged.any():
            square = jnp.sum(whitened[-2:] ** 2)
            is_clear = square > _EVIDENCE * units.count / (units.count + 5)
            # A trend that is left out for want of evidence may still be as large as it seemed.
            chance = jnp.where(is_clear, 0, jax.nn.sigmoid((square - _EVEN_ODDS) / 2))
            seen = is_first & is_clear
            tied, own_doubt = _ties(moved, rows[-2] * columns.sizes[0][-1], seen)
            free, doubt = free | seen & ~tied, jnp.where(seen, own_doubt, doubt)
        in_user_units = jnp.where(for_scale, 1, unit) * columns.is_slope
        root *= in_user_units
        ignored = safe_sqrt(chance) * matmul(root.T, jnp.where(free, 0, whitened))
        whitened = jnp.where(free, whitened, 0)
        step = matmul(root.T, whitened)
        root *= jnp.where(free, 1, safe_sqrt(chance))[:, None]
        on_link = for_scale | (units.data.link is not IDENTITY)
        step *= damping(jnp.max(jnp.where(on_link, jnp.abs(step), 0)))
        # A trend that a tie might explain may be wrong by as much as it is large.
        root = jnp.vstack([root, ignored + jnp.sqrt(2 * doubt) * last.values * columns.is_judged])
        means = jnp.sum(rows * steady, axis=1) / (jnp.sum(steady, axis=1) + 1e-20)
        has_constant = np.where(for_scale, *(not x for x in prior.fixed_parts()[::-1]))
        regression = columns.regression(last.values, root, means * has_constant.astype(dtype))
        again = learned.pooled & (jnp.sum(whitened[columns.is_slope] ** 2) > _CLOSE)
        return _Try(last.values + step, free, doubt, again), learned._replace(regression=regression)

    def turn(state: tuple[_Try, Any], number: Array) -> tuple[tuple[_Try, Any], None]:
        go_on = lambda: select(state[0].again, attempt(state[0], number == 0), state)
        return lax.cond(batch_max(state[0].again), go_on, lambda: state), None

    values, zero = jnp.zeros(size, dtype), jnp.zeros((), dtype)
    if (at := np.flatnonzero(columns.is_slope & ~for_scale & ~columns.is_judged)).size:
        values = values.at[at].set(
            rough_fit(units._replace(covariates=None, scale_covariates=None), rows[at]).coef
        )
    # Most datasets take one round, and a few take many.
    start = _Try(unbatched(values), jnp.asarray(~columns.is_judged), zero, jnp.array(True))
    state = start, zeros_like_result(attempt, start, start.again)[1]
    learned = lax.scan(jax.checkpoint(turn), state, jnp.arange(_MOST_ROUNDS))[0][1]
    estimated = int(np.sum(columns.is_slope & ~columns.is_judged))
    return learned._replace(pooled=learned.pooled & (units.count >= 4 + estimated))


def _ties(units: Units, log_se: Array, wanted: Array) -> tuple[Array, Array]:
    """Whether the standard errors seem to follow the estimates' own noise, and whether they may."""
    neither = jnp.array(False), jnp.zeros((), log_se.dtype)
    if units.data.link is not IDENTITY:  # an exposure or a number of trials can't
        return neither
    estimate, se = units.data.normal_approximation()
    inputs = lax.stop_gradient((estimate, centres(units), se, log_se, units.weighting))
    return lax.cond(batch_max(wanted), lambda: tie_evidence(*inputs), lambda: neither)
