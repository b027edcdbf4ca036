"""Intervals for the prior's fields and the clusters' effects, after Laplace's method."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxeb.core.pytree import static
from jaxeb.distributions.mixture import Family, Mixture
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.laplace.model import Model
from jaxeb.families.laplace.nodes import Node
from jaxeb.model.learner import Intervals
from jaxeb.numerics.linalg import matmul, squared_norms

_BLUR = 0.5  # the share of x's sd that fills the gaps between the nodes


class _Coefficients(Family):
    """The natural coefficients less their values at the peak, each in its own `unit`."""

    model: Model
    peak: Node
    unit: Array

    def at(self, node: Node) -> Gaussian:
        natural = self.model.design.natural
        variance = jnp.sum((natural(node.root.T) / self.unit[:, None]) ** 2, axis=1)
        return Gaussian(natural(node.coef - self.peak.coef) / self.unit, variance)


class _Blurred(Family):
    """Narrow normals around the nodes' values, drawn in so that the total variance is kept."""

    model: Model
    mean: Array
    variance: Array

    def at(self, node: Node) -> Gaussian:
        gap = _natural(self.model, node.x) - self.mean
        return Gaussian((1 - _BLUR**2) ** 0.5 * gap, _BLUR**2 * self.variance)


class _Effects(Family):
    depth: int = static()

    def at(self, node: Node) -> Gaussian:
        by_coef = squared_norms(matmul(node.root, node.loadings[:, self.depth]))
        return Gaussian(node.effects[self.depth], node.own_variances[self.depth] + by_coef + 1e-16)


def _limits(mixture: Mixture, tail: Array) -> Array:
    near = mixture.mean_and_sd()
    return lax.map(lambda side: mixture.quantile(tail, side, near), jnp.array([-1, 1], tail.dtype))


def _natural(model: Model, x: Array) -> Array:
    """x with the scale's natural coefficients, and so with the spread at covariates of 0."""
    spread, working, levels = model.pieces(x)
    if not working.size:
        return x
    log_scale, scale_coef = model.natural_scale(working)
    logs = jnp.log(jnp.maximum(model.grown(spread), 1e-20)) + 2 * jnp.clip(log_scale, -8, 8)
    return jnp.concatenate([logs, scale_coef, levels])


def field_limits(
    fitted: Any, mix: Callable[[Family], Mixture], filled: Any, tail: Array
) -> Intervals:
    """Posterior quantiles under "bayes", and Wald limits in x under a plug-in method."""
    model, peak, sides = fitted.model, fitted.peak, jnp.array([[-1], [1]], tail.dtype)
    unless_unpooled = lambda margins: jnp.where(fitted.pooled, margins, sides * jnp.inf)
    ends: list[dict[str, Array]] = [{}, {}]
    if peak.coef.size:
        unit = lax.stop_gradient(jnp.max(jnp.abs(model.design.natural(peak.root.T)), axis=1))
        margins = model.unit * unit * _limits(mix(_Coefficients(model, peak, unit)), tail)
        limits = model.natural(peak.coef) + unless_unpooled(margins)
        ends = [filled.named_coefficients(model.design, end) for end in limits]
    if peak.x.size:
        if model.integrates:
            values = jax.vmap(lambda x: _natural(model, x))(fitted.nodes.x)
            mean = matmul(values.T, fitted.weights)
            variance = matmul((values - mean).T ** 2, fitted.weights) + 1e-12
            blurred = mix(_Blurred(model, mean, variance))._replace(usual=jnp.array(True))
            margins = _limits(blurred, tail)
        else:
            mean, slopes = _natural(model, peak.x), jax.jacfwd(_natural, 1)(model, peak.x)
            margins = -sides * ndtri(tail) * jnp.sqrt(squared_norms(matmul(fitted.root, slopes.T)))
        for fields, end in zip(ends, mean + unless_unpooled(margins), strict=True):
            fields |= _fields(model, end)
    return {name: (filled.given[name], ends[0][name], ends[1][name]) for name in ends[0]}


def _fields(model: Model, natural: Array) -> dict[str, Array]:
    spread, scale_coef, levels = model.pieces(natural)
    floors, fields = model.floors * model.unit * model.unit, {}
    if spread.size:
        grown = jnp.exp(spread[0]) if scale_coef.size else model.grown(spread[0])
        fields[model.prior.spread_name] = floors[0] * jnp.maximum(grown, 0)
    if scale_coef.size:
        fields["scale_coef"] = scale_coef
    if levels.size:
        fields["cluster_variance"] = floors[1:] * jnp.maximum(model.grown(levels), 0)
    return fields


def cluster_limits(mix: Callable[[Family], Mixture], depth: int, tail: Array) -> tuple[Array, ...]:
    """One level's effects in working units: their means, sds, and lower and upper limits."""
    mixture = mix(_Effects(depth))
    return *mixture.mean_and_sd(), *_limits(mixture, tail)
