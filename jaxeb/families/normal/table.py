"""What priors that are normal on the link's scale imply for each unit, whatever the data."""

import math
from functools import partial
from typing import NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.distributions.links import FAR, Link
from jaxeb.distributions.student import precision_nodes
from jaxeb.model.learner import has_density_of
from jaxeb.numerics.special import safe_sqrt, shares
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Estimates, Normal
from jaxeb.observations.student_t import StudentT

IMPOSSIBLE = -1e30
"""A log likelihood of −∞, which can still be subtracted from itself."""

_NODES = {4: 9, 8: 17}  # of Gauss and Hermite's rule, by the float type's size
_MODE_STEPS = 30
_NEGLIGIBLE = 40  # in log likelihood


class Table(NamedTuple):
    """Each normal component's posterior for each unit. Entries broadcast to `(m, k)`.

    For Student's t, each posterior has a normal part for each value of the precision. Then
    `means`, `variances`, `on_prior` and `masses` have one more axis, in front.

    Attributes:
        log_likelihood: Of the unit's data, if θ came from the component.
        points: Where the component is, on the scale of θ.
        means: The posterior mean on the link scale.
        variances: The posterior variance there, in unit². None for point masses.
        skews: The posterior skewness there. None if it is exactly 0.
        slope: The log likelihood's derivative as the component moves, per unit of distance.
        bend: Minus its second derivative.
        on_prior: How far the posterior mean moves with the component's centre.
        scores: The quadrature's nodes in posterior sds, along a first axis, if there is one.
        masses: The posterior's weights on those nodes, or on the parts.
        added: How much of `variances` was added by `widened`, if there is a quadrature.
    """

    log_likelihood: Array
    points: Array
    means: Array
    variances: Array | None = None
    skews: Array | None = None
    slope: Array | float = 0.0
    bend: Array | float = 0.0
    on_prior: Array | float = 1.0
    scores: Array | None = None
    masses: Array | None = None
    added: Array | None = None

    @property
    def has_parts(self) -> bool:
        """Whether it is for Student's t."""
        return self.masses is not None and self.scores is None

    def widened(self, extra: Array) -> Self:
        """With more posterior variance, from an error that is normal."""
        assert self.variances is not None
        variances = self.variances + extra
        if self.skews is None:
            return self._replace(variances=variances)
        kept = self.variances / jnp.where(variances > 0, variances, 1)
        return self._replace(
            variances=variances, skews=self.skews * kept * safe_sqrt(kept), added=extra
        )

    def narrowed(self) -> Self:
        """With the variances that it had before it was `widened`."""
        if self.added is None or self.variances is None:
            return self
        return self._replace(variances=jnp.maximum(self.variances - self.added, 0))

    def flattened(self, weights: Array) -> tuple[Array, Self]:
        """The rows' posterior weights and the table, with a row for each part of a component."""
        if self.masses is None or not self.has_parts:
            return weights, self
        shape = self.masses.shape
        flat = lambda x: jnp.broadcast_to(x, shape).reshape(-1, shape[-1])
        return flat(weights * self.masses), jax.tree.map(flat, self._replace(masses=None))

    def thetas(self, link: Link, unit: Array) -> Array:
        """θ at the quadrature's nodes."""
        assert self.variances is not None
        assert self.scores is not None
        smooth, sd = self.variances > 0, unit * safe_sqrt(self.variances)
        nodes = jnp.where(smooth, self.means, 0) + sd * self.scores
        return jnp.where(smooth, link.inverse(nodes), self.points)


def has_closed_form(data: Observation) -> TypeGuard[Estimates]:
    """Whether the table needs no quadrature over θ."""
    return has_density_of(type(data), Normal) or has_density_of(type(data), StudentT)


def depth(data: Observation) -> int:
    """How many values each entry of a table is computed from."""
    if has_density_of(type(data), Normal):
        return 1
    return _NODES[data.dtype.itemsize] * (2 if has_closed_form(data) else 1)


def noisiest(data: Observation) -> float:
    """The largest ratio of standard errors whose square is safe."""
    return float(jnp.finfo(data.dtype).eps) ** -1.5


def closed_form(data: Estimates, points: Array, variances: Array, unit: Array) -> Table:
    """The table for components at `points`, with `variances` in `unit`²."""
    limit = noisiest(data)
    # A unit that is too noisy to square has the same likelihood under every component.
    faint = ~data.observed | (data.se > limit * unit)
    noise = jnp.clip(data.se / unit, 1 / limit, limit) ** 2
    if student := isinstance(data, StudentT):
        factors, chances = (x[:, None] for x in precision_nodes(data.finite_df))
        noise = jnp.minimum(noise * factors, 1e8 * limit**2)
    on_prior, on_data = shares(jnp.where(faint, jnp.inf, noise), variances)
    gap, precision = data.y - points, 1 / (noise + variances)
    distance = gap * jnp.where(faint, 0, 1 / unit)
    slope, bend, masses = distance * precision, precision, None
    squares = slope * distance
    if student:
        # Measured from the widest part's, no exponent overflows.
        least = lax.stop_gradient(squares[-1])
        masses = chances * jnp.sqrt(precision) * jnp.exp((least - squares) / 2)
        total = jnp.sum(masses, axis=0)
        logs, masses = jnp.log(total) - least / 2, masses / total
        typical = jnp.sum(masses * precision, axis=0)
        slope = distance * typical
        bend = typical - jnp.sum(masses * (distance * (precision - typical)) ** 2, axis=0)
    else:
        logs = 0.5 * (jnp.log(precision) - squares)
    logs = jnp.where(faint, data.log_density(points[0]), logs - (jnp.log(unit) + HALF_LOG_TWO_PI))
    # Measured from the nearer end, a precise estimate and a point mass both keep their digits.
    means = jnp.where(on_prior < 0.5, data.y - on_prior * gap, points + on_data * gap)
    posterior = variances * on_prior
    return Table(logs, points, means, posterior, None, slope, bend, on_prior, None, masses)


@partial(jax.jit, static_argnames="precise")
def by_quadrature(
    data: Observation,
    points: Array,
    centres: Array,
    sd: Array,
    unit: Array,
    log_weights: Array,
    precise: bool = False,
) -> Table:
    """Gauss-Hermite quadrature around each posterior's mode, in u = (link(θ) − centre)/sd.

    `sd` is in `unit`s. An entry may be rough if it is negligible under `log_weights`. `slope` and
    `bend` are rough if the sd is under a hundredth of the se, unless the table is `precise`. That
    takes more nodes, the likelihood's derivatives, and an sd above 0.
    """
    link_sd = sd * unit
    inside = (points > data.link.lowest) & (points < data.link.highest) | (link_sd > 0)
    at_ends: Array | float = 0.0
    if not precise:
        at_ends = jnp.maximum(data.log_density(jnp.where(inside, 0.5, points)), IMPOSSIBLE)
        at_ends = jnp.where(data.observed & ~inside, at_ends, 0)
    inputs = (data, inside, centres, link_sd)
    mode, width = _mode(*lax.stop_gradient((*inputs, log_weights + at_ends)))
    if precise:
        # Where the data outweigh the prior, derivatives keep more digits if the nodes stay put.
        still, (old_centres, old_sd) = width**2 < 0.5, lax.stop_gradient((centres, link_sd))
        ratio = jnp.where(still, old_sd / link_sd, 1)
        mode = mode * ratio + jnp.where(still, (old_centres - centres) / link_sd, 0)
        width *= ratio
    rule, widths = np.polynomial.hermite_e.hermegauss(_NODES[data.dtype.itemsize] + 4 * precise)
    nodes = rule[:, None, None].astype(data.dtype)
    log_rule = np.log(widths / math.sqrt(2 * math.pi)) + rule**2 / 2
    logs = _integrand(mode + width * nodes, *inputs) + log_rule[:, None, None].astype(data.dtype)
    top = lax.stop_gradient(jnp.max(logs, axis=0))
    masses = jnp.exp(logs - top)
    total = jnp.sum(masses, axis=0)
    masses /= total
    average = lambda values: jnp.sum(masses * values, axis=0)

    shift = average(nodes)
    spread = jnp.maximum(average((nodes - shift) ** 2), 1e-2)
    skew = average((nodes - shift) ** 3) / (spread * jnp.sqrt(spread))
    mean, variance = mode + width * shift, width**2 * spread
    inverse = jnp.where(sd > 0, 1 / jnp.where(sd > 0, sd, 1), 0)
    slope, bend = mean * inverse, (1 - variance) * inverse**2
    if precise:
        along = lambda function, z: jax.jvp(function, (z,), (jnp.ones_like(z) * unit,))
        z = centres + link_sd * (mode + width * nodes)
        first, second = along(lambda z: along(data.log_density_on_link, z)[1], z)
        own = average(first)
        slope = jnp.where(still, slope, own)
        bend = jnp.where(still, bend, -average(second + (first - own) ** 2))
    return Table(
        log_likelihood=top + jnp.log(total * width) + at_ends,
        points=points,
        means=centres + link_sd * mean,
        variances=sd**2 * variance,
        skews=jnp.clip(skew, -1, 1),
        slope=slope,
        bend=bend,
        on_prior=variance,
        scores=(nodes - shift) / jnp.sqrt(spread),
        masses=masses,
    )


def _integrand(u: Array, data: Observation, inside: Array, centres: Array, sd: Array) -> Array:
    """A component that is not `inside` θ's range is a point mass, whose likelihood is left out."""
    logs = data.log_density_on_link(jnp.where(inside, centres, 0) + sd * u)
    return jnp.where(data.observed & inside, jnp.maximum(logs, IMPOSSIBLE), 0) - u**2 / 2


def _mode(
    data: Observation, inside: Array, centres: Array, sd: Array, log_weights: Array
) -> tuple[Array, Array]:
    """Newton's method by parabolas through three points, which needs no derivatives."""
    estimate, se = data.normal_approximation()
    usable = data.observed & (jnp.abs(centres) < FAR)
    width = jnp.where(usable, se / jnp.hypot(se, sd), 1)
    start = jnp.where(usable, (estimate - centres) * sd * (width / se) ** 2, 0)
    stencil = np.array([-1, 0, 1], data.dtype)[:, None, None]

    def refine(state: tuple[Array, Array, Array, int]) -> tuple[Array, Array, Array, int]:
        mode, width, moving, count = state
        left, middle, right = _integrand(mode + width * stencil, data, inside, centres, sd)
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
