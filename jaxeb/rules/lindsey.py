"""Lindsey's method: a log density that is linear in a basis, fitted by maximum likelihood.

Lindsey bins the data and runs a Poisson regression. This is its limit as the bins shrink.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.numerics.climb import climb, implicit_maximum
from jaxeb.numerics.linalg import matmul, orthogonalise
from jaxeb.numerics.splines import natural_spline

_FEWEST_UNITS = 20
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


class _Likelihood(NamedTuple):
    """At the quadrature's nodes: the basis less its mean over the data, and the log measure."""

    basis: Array
    log_mass: Array


def _value(coef: Array, inputs: _Likelihood) -> Array:
    return -jax.nn.logsumexp(inputs.log_mass + matmul(inputs.basis.T, coef))


def fit_log_ratio(
    x: Array, log_base: Callable[[Array], Array]
) -> tuple[Callable[[Array], Array], Array, Array]:
    """Fit f = h·exp(s) on the range of x, where s is a natural spline plus a quadratic.

    Returns:
        s as a function of a scalar, whether the data could support it, and whether it converged.
    """
    k, ordered = len(x), jnp.sort(x)
    pieces = int(np.clip(round(k**0.25) - 1, 1, 12))
    even = jnp.linspace(0, 1, pieces + 1, dtype=x.dtype)
    enough = (ordered[-1] > ordered[0]) & (k >= _FEWEST_UNITS)
    origin, length = ordered[0], jnp.where(enough, ordered[-1] - ordered[0], 1)
    quantiles = (ordered[np.linspace(0, k - 1, pieces + 1).astype(int)] - origin) / length
    knots = jnp.where(enough, 0.99 * quantiles + 0.01 * even, even)  # ties can't make two equal

    def raw_basis(t: Array) -> Array:
        return jnp.concatenate([t[None] ** 2, natural_spline(t, knots)])

    widths = jnp.diff(knots)[:, None]
    nodes = jnp.ravel(knots[:-1, None] + widths * ((_NODES + 1) / 2).astype(x.dtype))
    rule = np.tile(_WEIGHTS / 2 / pieces, pieces).astype(x.dtype)
    logs = jnp.where(enough, log_base(jnp.where(enough, origin + length * nodes, origin)), 0)

    # Each piece holds as many units as the next, so this basis is near orthonormal on the data.
    rows = lax.stop_gradient(raw_basis(nodes))
    average = matmul(rows, jnp.asarray(rule))[:, None]
    transform, norms = orthogonalise(rows - average, jnp.asarray(rule))
    transform /= jnp.sqrt(norms)[:, None]
    basis = lambda t: matmul(transform, raw_basis(t) - average)
    log_mass = logs + jnp.log(rule * jnp.repeat(widths, len(_NODES)))
    start = lax.stop_gradient(matmul(basis(nodes), rule * (np.log(rule) - log_mass)))
    place = jnp.where(enough, (x - origin) / length, 0.5)
    centred = basis(nodes) - jnp.mean(basis(place), axis=1, keepdims=True)
    log_mass += matmul(centred.T, start)
    inputs = _Likelihood(centred, log_mass - lax.stop_gradient(jnp.max(log_mass)))
    constant = lax.stop_gradient(inputs)
    coef, converged = climb(lambda c: _value(c, constant), jnp.zeros_like(start), skip=~enough)
    coef = start + implicit_maximum(_value, coef, inputs, jnp.full(coef.shape, enough))
    return lambda x: jnp.sum(coef * basis((x[None] - origin) / length)[:, 0]), enough, converged
