"""The components of a mixture prior, and what each of them implies for each unit."""

import math
from typing import NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import FAR
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.model.learner import has_density_of
from jaxeb.model.predictor import shift
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import safe_sqrt, shares
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal
from jaxeb.runtime.loops import select

_NODES = {4: 9, 8: 17}  # of Gauss and Hermite's rule, by the float type's size
_IMPOSSIBLE = -1e30  # a log likelihood of −∞, which can still be subtracted from itself
_MODE_STEPS = 30
_NEGLIGIBLE = 40  # in log likelihood


class Table(NamedTuple):
    """Each component's posterior for each unit. Every entry broadcasts to `(m, k)`.

    Attributes:
        log_likelihood: Of the unit's data, if θ came from the component.
        points: Where the component is, on the scale of θ.
        means: The posterior mean on the link scale.
        variances: The posterior variance there, in unit². None for point masses.
        skews: The posterior skewness there. None if it is exactly 0.
        slope: The log likelihood's derivative as the component moves, per unit of distance.
            It and the next two are only for normal data.
        bend: Minus its second derivative.
        on_prior: The weight that the posterior mean puts on the component's centre.
        nodes: θ at the quadrature's nodes, with a leading axis; None if there is no quadrature.
        masses: The posterior's weights on those nodes.
    """

    log_likelihood: Array
    points: Array
    means: Array
    variances: Array | None = None
    skews: Array | None = None
    slope: Array | float = 0.0
    bend: Array | float = 0.0
    on_prior: Array | float = 1.0
    nodes: Array | None = None
    masses: Array | None = None


class Components(Pytree):
    """Components that are normal on the link scale. Each field has length m or 1.

    Attributes:
        points: Their centres, on the scale of θ.
        variances: In `unit`², and 0 for a point mass. None if all are known to be point masses.
        unit: A typical standard error on the link scale. In it, squares don't overflow.
        outliers: If given, it is one more component, and the table's last row.
    """

    points: Array
    variances: Array | None
    unit: Array
    outliers: OutlierTail | None = None

    def with_outliers(self, values: Array, last: Array | float) -> Array:
        """Values for the components, along the last axis, and `last` for the outliers' row."""
        if self.outliers is None:
            return values
        return jnp.concatenate([values, jnp.full_like(values[..., :1], last)], axis=-1)

    def shares(self, proportions: Array) -> Array:
        """Each row's prior weight, given the components' proportions."""
        faint = 0.0 if self.outliers is None else self.outliers.weight
        return self.with_outliers((1 - faint) * proportions, faint)

    def depth(self, data: Observation) -> int:
        """How many values each entry of a table is computed from."""
        closed = self.variances is None or _has_closed_form(data)
        return 1 if closed else _NODES[data.dtype.itemsize]

    def table(self, units: Units, weights: Array | None = None) -> Table:
        """The table for cleaned units.

        An entry may be rough if it is negligible beside another of its unit, under `weights` that
        are equal unless given.
        """
        data, link = units.data, units.data.link
        per_row = lambda x: x[:, None]
        if self.outliers is not None:
            size = max(len(self.points), len(self.variances))  # type: ignore[arg-type]
            per_row = lambda x: self.with_outliers(jnp.broadcast_to(x, size), 0.5)[:, None]
        points = per_row(self.points)
        variances = per_row(jnp.zeros(1, data.dtype) if self.variances is None else self.variances)
        centres, inside = link.clipped(points), (points > link.lowest) & (points < link.highest)
        if (moved := shift(units)) is not None:
            centres = jnp.where(inside, centres + moved, centres)
            points = jnp.where(inside, link.inverse(jnp.where(inside, centres, 0)), points)
        extra: Array | float = 0.0
        if self.outliers is not None:
            last = jnp.arange(len(points))[:, None] == size
            centre, sd, log_weight = self.outliers.stand_in(units, self.unit, _noisiest(data))
            centres, points = select(last, (centre, link.inverse(centre)), (centres, points))
            variances = jnp.where(last, (sd / self.unit) ** 2, variances)
            extra = jnp.where(last, jnp.where(data.used_in_fit, log_weight, _IMPOSSIBLE), 0)
        if _has_closed_form(data):
            table = _closed_form(data, points, variances, self.unit)
            if self.variances is None:
                table = Table(table.log_likelihood, points, centres)
        elif self.variances is None:
            table = Table(data.log_density(points), points, centres)
        else:
            sd = jnp.where(inside, safe_sqrt(variances), 0)
            weights = jnp.ones(1, data.dtype) if weights is None else weights
            log_weights = jnp.log(lax.stop_gradient(weights))[:, None] + extra
            table = _by_quadrature(data, points, centres, sd, self.unit, log_weights)
        logs = jnp.where(data.observed, table.log_likelihood, 0) + extra
        return table._replace(log_likelihood=jnp.where(logs < _IMPOSSIBLE, _IMPOSSIBLE, logs))


def _noisiest(data: Observation) -> float:
    """The largest ratio of standard errors whose square is safe."""
    return float(jnp.finfo(data.dtype).eps) ** -1.5


def _has_closed_form(data: Observation) -> TypeGuard[Normal]:
    return has_density_of(type(data), Normal)


def _closed_form(data: Normal, points: Array, variances: Array, unit: Array) -> Table:
    limit = _noisiest(data)
    # A unit that is too noisy to square has the same likelihood under every component.
    faint = ~data.observed | (data.se > limit * unit)
    noise = jnp.clip(data.se / unit, 1 / limit, limit) ** 2
    on_prior, on_data = shares(jnp.where(faint, jnp.inf, noise), variances)
    gap, precision = data.y - points, 1 / (noise + variances)
    distance = gap * jnp.where(faint, 0, 1 / unit)
    slope = distance * precision
    logs = 0.5 * (jnp.log(precision) - slope * distance) - (jnp.log(unit) + HALF_LOG_TWO_PI)
    logs = jnp.where(faint, data.log_density(points[0]), logs)
    # Measured from the nearer end, a precise estimate and a point mass both keep their digits.
    means = jnp.where(on_prior < 0.5, data.y - on_prior * gap, points + on_data * gap)
    return Table(logs, points, means, variances * on_prior, None, slope, precision, on_prior)


def _by_quadrature(
    data: Observation, points: Array, centres: Array, sd: Array, unit: Array, log_weights: Array
) -> Table:
    """Gauss-Hermite quadrature around each posterior's mode, in u = (link(θ) − centre)/sd."""
    inputs = (data, points, centres, sd * unit)
    mode, width = _mode(*lax.stop_gradient((*inputs, log_weights)))
    rule, widths = np.polynomial.hermite_e.hermegauss(_NODES[data.dtype.itemsize])
    nodes = rule[:, None, None].astype(data.dtype)
    log_rule = np.log(widths / math.sqrt(2 * math.pi)) + rule**2 / 2
    theta, logs = _integrand(mode + width * nodes, *inputs)
    logs += log_rule[:, None, None].astype(data.dtype)
    top = lax.stop_gradient(jnp.max(logs, axis=0))
    masses = jnp.exp(logs - top)
    total = jnp.sum(masses, axis=0)
    masses /= total

    shift = jnp.sum(masses * nodes, axis=0)
    spread = jnp.maximum(jnp.sum(masses * (nodes - shift) ** 2, axis=0), 1e-2)
    skew = jnp.sum(masses * (nodes - shift) ** 3, axis=0) / (spread * jnp.sqrt(spread))
    mean, variance = mode + width * shift, width**2 * spread
    return Table(
        log_likelihood=top + jnp.log(total * width),
        points=points,
        means=centres + sd * unit * mean,
        variances=sd**2 * variance,
        skews=jnp.clip(skew, -1, 1),
        nodes=theta,
        masses=masses,
    )


def _integrand(
    u: Array, data: Observation, points: Array, centres: Array, sd: Array
) -> tuple[Array, Array]:
    smooth = sd > 0
    theta = jnp.where(smooth, data.link.inverse(jnp.where(smooth, centres, 0) + sd * u), points)
    logs = jnp.where(data.observed, jnp.maximum(data.log_density(theta), _IMPOSSIBLE), 0)
    return theta, logs - u**2 / 2


def _mode(
    data: Observation, points: Array, centres: Array, sd: Array, log_weights: Array
) -> tuple[Array, Array]:
    """Newton's method by parabolas through three points, which needs no derivatives."""
    estimate, se = data.normal_approximation()
    usable = data.observed & (jnp.abs(centres) < FAR)
    width = jnp.where(usable, se / jnp.hypot(se, sd), 1)
    start = jnp.where(usable, (estimate - centres) * sd * (width / se) ** 2, 0)
    stencil = np.array([-1, 0, 1], data.dtype)[:, None, None]

    def refine(state: tuple[Array, Array, Array, int]) -> tuple[Array, Array, Array, int]:
        mode, width, moving, count = state
        left, middle, right = _integrand(mode + width * stencil, data, points, centres, sd)[1]
        bend = jnp.clip(2 * middle - left - right, width**2, 16)
        step = jnp.clip(width * (right - left) / (2 * bend), -1 / sd, 1 / sd)
        # Far from the data, rounding swamps the differences, and the component has no weight.
        moving &= jnp.isfinite(step) & (jnp.abs(middle) * jnp.finfo(mode.dtype).eps < 0.01)
        new = jnp.where(moving, mode + step, mode), jnp.where(moving, width / jnp.sqrt(bend), width)
        # The slowest to settle are the least likely, and the peak's height can be foreseen.
        height = middle + log_weights + jnp.log(width)
        rise = (right - left) ** 2 / jnp.maximum(4 * bend, 8 * width**2)
        moving &= height + rise > jnp.max(height, axis=0) - _NEGLIGIBLE
        return *new, moving & ((jnp.abs(step) > width / 4) | (jnp.abs(bend - 1) > 0.5)), count + 1

    state = (start, jnp.broadcast_to(width, start.shape), jnp.ones(start.shape, bool), 0)
    return lax.while_loop(lambda s: jnp.any(s[2]) & (s[3] < _MODE_STEPS), refine, state)[:2]


def combine(weights: Array, log_likelihood: Array) -> tuple[Array, Array]:
    """Each unit's posterior weights, and its log marginal likelihood.

    Their derivatives are right at a weight of 0 too.
    """
    weights, used = weights[:, None], weights[:, None] > 0
    logs = log_likelihood + jnp.where(used, jnp.log(jnp.where(used, weights, 1)), -jnp.inf)
    top = lax.stop_gradient(jnp.max(logs, axis=0))
    ratios = jnp.exp(jnp.minimum(log_likelihood - top, jnp.where(used, 85, 20)))
    terms = weights * ratios
    total = jnp.sum(terms, axis=0)
    # As a product of matrices, the Hessian in many weights needs no table for each of them.
    marginal = matmul(weights.T, ratios)[0] if len(weights) > 4 else total
    return terms * (1 / total), top + jnp.log(marginal)
