"""Lindsey's method: a log density that is linear in a basis, fitted by maximum likelihood.

Lindsey bins the data and runs a Poisson regression. This is its limit as the bins shrink.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from scipy.special import ndtr, ndtri

from jaxeb.numerics.climb import climb, implicit_maximum
from jaxeb.numerics.linalg import matmul, orthogonalise
from jaxeb.numerics.order import sort
from jaxeb.numerics.special import with_two_derivatives
from jaxeb.numerics.splines import natural_spline
from jaxeb.runtime.blocks import one_at_a_time

_FEWEST_UNITS = 20
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


class _Likelihood(NamedTuple):
    """At the quadrature's nodes: the basis less its mean over the data, and the log measure."""

    basis: Array
    log_mass: Array


def _value(coef: Array, inputs: _Likelihood) -> Array:
    return -jax.nn.logsumexp(inputs.log_mass + matmul(inputs.basis.T, coef))


def _maximise(inputs: _Likelihood, skip: Array) -> tuple[Array, Array]:
    return climb(lambda coef: _value(coef, inputs), jnp.zeros_like(inputs.basis[:, 0]), skip=skip)


def log_ratio_derivatives(
    x: Array, log_base: Callable[[Array], Array]
) -> tuple[tuple[Array, Array], Array, Array]:
    """Fit f = h·exp(s) on the range of x, where s is a natural spline plus a quadratic.

    Returns:
        s′ and s″ at x, whether the data could support a fit, and whether it converged.
    """
    k, ordered = len(x), sort(x)
    pieces = max(int(1.5 * np.log10(k)), 1)
    even = np.linspace(0, 1, pieces + 1, dtype=x.dtype)
    enough = (ordered[-1] > ordered[0]) & (k >= _FEWEST_UNITS)
    origin, length = ordered[0], jnp.where(enough, ordered[-1] - ordered[0], 1)
    # Evenly spaced normal scores put knots in the tails too, where sparse effects bend the density.
    ranks = (k * ndtr((1 - 2 * even.astype(float)) * ndtri(0.5 / k))).astype(int)
    quantiles = (ordered[ranks] - origin) / length
    knots = jnp.where(enough, 0.999 * quantiles + 0.001 * even, even)  # ties can't make two equal

    widths = jnp.diff(knots)[:, None]
    nodes = jnp.ravel(knots[:-1, None] + widths * ((_NODES + 1) / 2).astype(x.dtype))
    rule = jnp.asarray(np.tile(_WEIGHTS / 2 / pieces, pieces), x.dtype)
    log_mass = log_base(jnp.where(enough, origin + length * nodes, origin))
    log_mass += jnp.log(rule * jnp.repeat(widths, len(_NODES)))

    places = jnp.append(nodes, jnp.where(enough, (x - origin) / length, 0.5))
    functions = lambda t: jnp.concatenate([t[None] ** 2, natural_spline(t, knots)])
    values, slopes, bends = with_two_derivatives(functions, places)
    rows = values[:, :-k] - jnp.mean(values[:, -k:], axis=1, keepdims=True)

    # Newton's method starts from about equal mass on every piece, in a basis orthonormal for that.
    centred = lax.stop_gradient(rows - matmul(rows, rule)[:, None])
    transform, norms = orthogonalise(centred, rule)
    transform /= jnp.sqrt(norms)[:, None]
    start = matmul(transform, matmul(centred, rule * lax.stop_gradient(jnp.log(rule) - log_mass)))
    basis = matmul(transform, rows)
    log_mass += matmul(basis.T, start)
    inputs = _Likelihood(basis, log_mass - lax.stop_gradient(jnp.max(log_mass)))
    coef, converged = one_at_a_time(_maximise, lax.stop_gradient(inputs), ~enough)
    coef = start + implicit_maximum(_value, coef, inputs, jnp.full(coef.shape, enough))
    slope, bend = (matmul(d[:, -k:].T, matmul(transform.T, coef)) / length for d in (slopes, bends))
    return (slope, bend / length), enough, converged
