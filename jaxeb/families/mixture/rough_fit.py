"""A quick regression under a normal prior, in which outliers count little."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.distributions.links import IDENTITY, damping
from jaxeb.families.mixture.components import Components
from jaxeb.model.predictor import centres, stretch
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import (
    matmul,
    ridged_root,
    solve,
)
from jaxeb.numerics.weighting import typical_se
from jaxeb.observations.normal import Normal

_STEPS = 10
_FARTHEST = 4.0  # a residual's square, past which it counts for less


class RoughFit(NamedTuple):
    """The intercept on the link's scale, its sd, and the other coefficients."""

    centre: Array
    sd: Array
    coef: Array


def rough_fit(units: Units, columns: Array | None = None) -> RoughFit:
    """A fixed number of scoring steps, for cleaned units and standardised `columns`."""
    data, weighting = units.data, units.weighting
    (estimate, se), used = data.normal_approximation(), weighting.used
    unit, known, scale = typical_se(se, weighting), centres(units), stretch(units)
    ones = jnp.ones((1, *data.shape), data.dtype)
    columns = ones if columns is None else jnp.concatenate([ones, columns])
    is_linear, growth = data.link is IDENTITY, 1.0 if scale is None else scale**2
    if is_linear:
        units = units._replace(data=Normal(estimate, se=se, where=used))

    def regress(weights: Array, weighted: Array, push: Array | float = 0.0) -> tuple[Array, Array]:
        root = ridged_root(columns, weighting.terms(weights), used)
        return solve(root, matmul(columns, weighting.terms(weighted)).at[0].add(push)), root

    def improve(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        coef, variance = state
        moved = units._replace(offset=known + unit * matmul(columns.T, coef), explained=None)
        origin = data.link.inverse(jnp.zeros(1, data.dtype))
        table = Components(origin, variance[None], unit).table(moved)
        slopes, bends = table.slope[0], jnp.maximum(table.bend[0], 1e-30)  # type: ignore[index]
        # A rare event is no outlier, so a count is judged by its estimated effect.
        squares = slopes**2 * (1 / bends if is_linear else variance * growth)
        shares = _FARTHEST / jnp.maximum(squares, _FARTHEST)
        push: Array | float = 0.0
        if data.count_size is not None:  # half an event, as in Jeffreys's prior, in case of none
            level = weighting.average(jnp.broadcast_to(moved.offset, data.shape))  # type: ignore[arg-type]
            push = unit * jax.grad(data.link.log_slope)(level) / 2
        step, root = regress(shares * bends, shares * slopes, push)
        if not is_linear:
            step *= damping(unit * jnp.max(jnp.abs(matmul(columns.T, step))))
        excess = growth * (shares * slopes**2 - bends)
        information = weighting.total((growth * bends) ** 2 + excess**2 / 4) + 1e-30
        wanted = variance + weighting.total(excess) / information
        variance = jnp.clip(wanted, jnp.maximum(variance / 16, 0.05), 4 * variance)
        return (coef + step, variance), jnp.linalg.norm(root[:, 0])

    gaps = jnp.clip(jnp.where(used, estimate - known, 0) / unit, -1e12, 1e12)
    noise = 1 + jnp.minimum(se / unit, 1e8) ** 2

    def reweigh(residuals: Array, _: None) -> tuple[Array, Array]:
        """A step towards least absolute deviations, which a wild outlier can't hold back."""
        weights = lax.rsqrt(noise * (noise + residuals**2))
        coef = regress(weights, weights * gaps)[0]
        return gaps - matmul(columns.T, coef), coef

    residuals, coefs = lax.scan(reweigh, 0 * gaps, length=_STEPS)
    logs = weighting.total(jnp.log1p(residuals**2) / noise) / (weighting.total(1 / noise) + 1e-20)
    coef, variance = coefs[-1], 1.5 * jnp.expm1(logs) + 0.05
    (coef, _), sds = lax.scan(improve, (coef, variance), length=_STEPS)
    return RoughFit(unit * coef[0], unit * jnp.minimum(sds[-1], 1e6), unit * coef[1:])
