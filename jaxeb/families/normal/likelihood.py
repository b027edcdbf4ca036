"""The marginal likelihood of normal data under a normal prior: weighted least squares."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import chex

from jaxeb.families.conjugate.likelihood import Likelihood, Node, WorkingModel
from jaxeb.model.hyperpriors import log_reference_ratio
from jaxeb.numerics.linalg import (
    inner_products,
    inverse_cholesky,
    log_diagonal,
    matmul,
    projections,
    solve,
    squared_norms,
    weighted_gram,
)
from jaxeb.numerics.special import reciprocal
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.normal import Normal
from jaxeb.runtime.loops import batch_max, select
from jaxeb.runtime.promotion import promoting


def working_scale(data: Normal, prior_variance: Array | None, weighting: Weighting) -> Array:
    """A typical standard error. In its units, squares neither overflow nor underflow."""
    data, prior_variance = lax.stop_gradient((data, prior_variance))
    resolvable = jnp.maximum(data.se, jnp.finfo(data.dtype).eps * jnp.abs(data.y))
    scale = jnp.exp(lax.stop_gradient(weighting).average(jnp.log(resolvable)))
    return scale if prior_variance is None else jnp.maximum(scale, jnp.sqrt(prior_variance))


def finest_se(scale: Array) -> Array:
    """Standard errors below this are as good as exact, and are raised to it."""
    return scale * float(jnp.finfo(scale.dtype).eps) ** 1.5


def working_variance(data: Normal, scale: Array) -> Array:
    """The sampling variances in working units; `inf` for units that say nothing."""
    useful = data.observed & (data.se * float(jnp.finfo(data.dtype).eps) ** 1.75 < scale)
    se = jnp.where(useful, jnp.maximum(data.se, finest_se(scale)), scale) / scale
    return jnp.where(useful, se * se, jnp.inf)


class _WeightedFit(NamedTuple):
    """Weighted least squares at one spread, with the weights scaled by `unit` to at most 1."""

    unit: Array
    weights: Array  # of one unit
    root: Array
    coef: Array
    residuals: Array


class NormalLikelihood(Likelihood):
    """yᵢ ~ N(columnsᵢ · coef, varianceᵢ + spread), in working units."""

    y: Array
    variance: Array
    columns: Array

    @classmethod
    def of(
        cls,
        model: WorkingModel,
        y: Array,
        variance: Array,
        columns: Array,
        weighting: Weighting,
        count: Array,
        floor: Array,
    ) -> Self:
        """Add the bounds that methods need to the working data."""
        chex.assert_equal_shape([y, variance])
        chex.assert_rank([y, count, floor], [1, 0, 0])
        residual_df = count - len(columns)
        widest = jnp.maximum(jnp.max(jnp.where(variance < jnp.inf, variance, 0)), floor)
        # At a peak, Σy²/(A + floor)² ≥ Σw²e² = tr P ≥ df/(A + widest). Solve that for A.
        half = weighting.total(y * y) / jnp.maximum(residual_df, 1) / 2
        ceiling = jnp.maximum(half + jnp.sqrt(half) * jnp.sqrt(half + 2 * widest), floor)
        bounds = lax.stop_gradient((floor, ceiling, widest))
        return cls(model, residual_df, *bounds, weighting, y, variance, columns)

    @property
    def tail_power(self) -> Array:
        return -self.residual_df / 2

    def _regress(self, spread: Array) -> _WeightedFit:
        unit = lax.stop_gradient(spread + self.floor)
        weights = reciprocal((self.variance + spread) * (1 / unit))
        size = len(self.columns)
        used = True if self.model.design.basis is None else self.weighting.used
        summed = self.weighting.repeated(weights)
        undetermined = (self.residual_df < 0) * jnp.eye(size, dtype=weights.dtype)
        root = inverse_cholesky(weighted_gram(self.columns, summed, used) + undetermined)
        coef, residuals = jnp.zeros(size, weights.dtype), self.y
        # With covariates, a second round clears the rounding that huge weights would magnify.
        for last in (False, True)[2 - min(size, 2) :]:
            change = solve(root, projections(self.columns, summed * residuals, used))
            change = change if last else lax.stop_gradient(change)  # one is exact from any start
            coef, residuals = coef + change, residuals - matmul(self.columns.T, change)
        return _WeightedFit(unit, weights, root, coef, residuals)

    def node(self, spread: Array, restricted: bool) -> Node:
        fit = self._regress(spread)
        return Node(spread, fit.coef, fit.root * jnp.sqrt(fit.unit))

    def pearson(self, spread: Array) -> Array:
        fit = self._regress(spread)
        return self.weighting.total(fit.weights * fit.residuals * fit.residuals) * (1 / fit.unit)

    def value(self, spread: Array, restricted: bool) -> Array:
        total = jnp.where(self.weighting.used, self.variance + spread, 1)
        value = -0.5 * (self.weighting.total(jnp.log(total)) + self.pearson(spread))
        return value + log_diagonal(self.node(spread, True).coef_root) if restricted else value

    def score(self, spread: Array, per: Array, restricted: bool) -> Array:
        fit = self._regress(spread)
        terms = fit.weights * fit.residuals**2 * (1 / fit.unit) - 1
        if restricted:
            terms += fit.weights * squared_norms(matmul(fit.root, self.columns))
        return 0.5 * self.weighting.total(fit.weights * terms) * (per / fit.unit)

    def integrated(self, spread: Array, peak: tuple[Node, Array] | None) -> tuple[Node, Array]:
        node = self.node(spread, True)
        return node, _gain(self, node, peak[0] if peak else node)

    def log_reference_ratio(self, node: Node) -> Array:
        return log_reference_ratio(self.variance, node.spread, self.weighting, tapered=False)

    def _log_ratio(self, node: Node, reference: Node) -> Array:
        # Every term is a difference in its own right, and all those in a sum have one sign.
        rising = node.spread >= reference.spread
        low, high = select(rising, (reference, node), (node, reference))
        gap = high.spread - low.spread
        growth = jnp.where(self.variance < jnp.inf, gap * reciprocal(self.variance + low.spread), 0)
        residuals = self.y - matmul(self.columns.T, low.coef)
        moved = matmul(self.columns.T, high.coef - low.coef)
        gain = (growth * residuals**2 + moved**2) * reciprocal(self.variance + high.spread)
        change = 0.5 * self.weighting.total(gain - jnp.log1p(growth))
        return (
            jnp.where(rising, change, -change)
            + log_diagonal(node.coef_root)
            - log_diagonal(reference.coef_root)
        )

    def moment_node(self, spread: Array | None) -> Node:
        spread = self._moment_estimate() if spread is None else spread
        return self.node(jnp.where(spread < 0, 0, spread), False)

    def _moment_estimate(self) -> Array:
        """DerSimonian and Laird's estimate."""
        zero = jnp.zeros_like(self.floor)
        fit = self._regress(zero)
        summed = self.weighting.repeated(fit.weights)
        own = _one_minus_leverage(fit._replace(weights=summed), self.columns)
        trace = jnp.sum(summed - fit.weights + fit.weights * own)
        return (self.pearson(zero) - self.residual_df) * fit.unit / jnp.where(trace > 0, trace, 1)


_gain = jax.custom_jvp(NormalLikelihood._log_ratio)


@_gain.defjvp
@promoting
def _gain_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The plain value's derivative is as accurate, and half the work. The peak's is left out."""
    value = lambda likelihood, node: likelihood.value(node.spread, True)
    return _gain(*primals), jax.jvp(value, primals[:2], tangents[:2])[1]


def _one_minus_leverage(fit: _WeightedFit, columns: Array) -> Array:
    """1 − hᵢᵢ. Near hᵢᵢ = 1 it is Σⱼ≠ᵢ hᵢⱼ²/hᵢᵢ, which does not cancel."""
    whitened = jnp.broadcast_to(matmul(fit.root, columns), (len(columns), len(fit.weights)))
    leverage = fit.weights * jnp.sum(whitened**2, axis=0)
    high = leverage > 0.9

    def by_the_others() -> Array:
        slots = jnp.arange(1, len(columns) / 0.9 + 1, dtype=jnp.int32)
        selected = high & (jnp.cumsum(high) == slots[:, None])
        rows = inner_products(selected.astype(columns.dtype), whitened)
        squares = jnp.where(selected, 0, fit.weights * matmul(rows, whitened) ** 2)
        stable = jnp.sum(selected * jnp.sum(squares, axis=-1)[:, None], axis=0) * fit.weights
        return jnp.where(high, stable / jnp.where(high, leverage, 1), 1 - leverage)

    return lax.cond(batch_max(jnp.max(leverage) > 0.9), by_the_others, lambda: 1 - leverage)
