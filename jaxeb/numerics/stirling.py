"""Log gamma functions in pieces that do not cancel, whatever the size of their arguments."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.numerics.special import polynomial

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# B₂ₙ / (2n(2n − 1)), the coefficients of Stirling's series.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)

# By the float type's size: how large the series' argument must be, and how many terms it needs.
_SHIFT_AND_TERMS = {4: (3, 4), 8: (8, 7)}


@jax.jit
def stirling_remainder(inverse: Array) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π, at x = 1/inverse. It is smooth down to 0."""
    shift, terms = _SHIFT_AND_TERMS[inverse.dtype.itemsize]
    small = inverse * shift > 1
    x = 1 / jnp.where(small, inverse, 1)
    # Γ(x + 1) = x Γ(x) carries a small x up to where the series converges.
    step = 1 / (x + shift)
    rising = math.prod((x + j) * step for j in range(1, shift))
    carried = (
        (x + 0.5) * jnp.log(1 + shift * jnp.where(small, inverse, 1)) - jnp.log(rising) - shift
    )
    inverse = jnp.where(small, step, inverse)
    return inverse * polynomial(_STIRLING[:terms], inverse**2) + jnp.where(small, carried, 0)


@jax.jit
def log_curve(excess: Array, ratio: Array) -> Array:
    """(log ratio − excess)/excess², which tends to −½. Both of ratio = 1 + excess are accurate."""
    near = jnp.abs(excess) < 0.25
    # With s = excess/(2 + excess), log ratio = 2 atanh s.
    inverse = 1 / (2 + jnp.where(near, excess, 0))
    s = jnp.where(near, excess, 0) * inverse
    terms = 4 if excess.dtype == jnp.float32 else 9
    series = polynomial([2 / (2 * n + 3) for n in range(terms)], s * s)
    far = 1 / jnp.where(near, 1, excess)
    return jnp.where(near, (s * series * inverse - 1) * inverse, (_tame_log(ratio) * far - 1) * far)


@jax.custom_jvp
def _tame_log(x: Array) -> Array:
    """log x, kept finite. Where x is tiny it has no derivatives, which would overflow."""
    return jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))


@_tame_log.defjvp
def _tame_log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return _tame_log(x), dx / jnp.where(x > jnp.finfo(x.dtype).tiny ** 0.25, x, jnp.inf)


def poisson_kernel(count: Array, mean: Array) -> Array:
    """`log_poisson` less `poisson_constant`. It is near 0 where the mean suits the count."""
    inverse = 1 / (count + 1)
    excess = (mean - count - 1) * inverse
    return count * excess * (excess * log_curve(excess, mean * inverse)) - excess


def poisson_constant(count: Array) -> Array:
    """The part of `log_poisson` that does not depend on the mean."""
    inverse = 1 / (count + 1)
    return 0.5 * jnp.log(inverse) - HALF_LOG_TWO_PI - stirling_remainder(inverse)


@jax.jit
def log_poisson(count: Array, mean: Array) -> Array:
    """count · log mean − mean − log Γ(count + 1), with rounding error of the result's own size."""
    value = poisson_kernel(count, mean) + poisson_constant(count)
    return jnp.where(mean > 0, value, jnp.where(count > 0, -jnp.inf, 0))


@jax.jit
def negative_binomial_kernel(count: Array, mean: Array, dispersion: Array) -> Array:
    """The log probability less `poisson_constant`. It is smooth down to a dispersion of 0.

    By Bayes's rule it is likelihood × prior / posterior at any rate. At the posterior mean, each
    of the three is small.
    """
    on_prior, gain = 1 / (1 + mean * dispersion), 1 + count * dispersion
    residual, ratio = (count - mean) * on_prior, gain * on_prior
    excess = dispersion * residual
    prior = excess * log_curve(excess, ratio) * residual - stirling_remainder(dispersion)
    posterior = 0.5 * jnp.log(gain) - stirling_remainder(dispersion / gain)
    return poisson_kernel(count, mean * ratio) + prior - posterior


def log_binomial(successes: Array, failures: Array, p: Array, q: Array) -> Array:
    """The binomial log probability, where q = 1 − p. It is a ratio of Poisson probabilities."""
    trials = successes + failures
    both = log_poisson(successes, trials * p) + log_poisson(failures, trials * q)
    return both - log_poisson(trials, trials)


# Asymptotic series for log x − ψ(x) and for ψ′(x), in 1/x², after their first terms.
_DIGAMMA = tuple(c * (2 * n + 1) for n, c in enumerate(_STIRLING))
_TRIGAMMA = tuple(c * (2 * n + 2) for n, c in enumerate(_DIGAMMA))


def _polygamma_parts(inverse: Array) -> tuple[Array, Array]:
    """For x = 1/inverse and the shift n: log(x + n) − ψ(x + 1), and ψ′(x + 1)."""
    shift, terms = _SHIFT_AND_TERMS[inverse.dtype.itemsize]
    *steps, last = (inverse / (1 + j * inverse) for j in range(1, shift + 1))
    first = sum(steps) + last / 2 + last**2 * polynomial(_DIGAMMA[:terms], last**2)
    second = sum(s * s for s in steps) + last * (
        1 + last / 2 + last**2 * polynomial(_TRIGAMMA[:terms], last**2)
    )
    return first, second


def log_gamma_mean(inverse: Array) -> Array:
    """E log G = ψ(x) − log x, for a gamma G with mean 1 and shape x = 1/inverse."""
    shift = _SHIFT_AND_TERMS[inverse.dtype.itemsize][0]
    return jnp.log1p(shift * inverse) - inverse - _polygamma_parts(inverse)[0]


def log_gamma_variance(inverse: Array) -> Array:
    """Var log G = ψ′(x), for a gamma G with shape x = 1/inverse."""
    return inverse**2 + _polygamma_parts(inverse)[1]


@jax.jit
def rising_derivatives(count: Array, inverse: Array) -> tuple[Array, Array]:
    """x(ψ(x + count) − ψ(x)) and x²(ψ′(x) − ψ′(x + count)), for x = 1/inverse.

    Both tend to `count` as `inverse` falls to 0, and are smooth there.
    """
    shift, terms = _SHIFT_AND_TERMS[inverse.dtype.itemsize]
    first = second = jnp.zeros_like(count * inverse)
    for j in range(shift + 1):
        # x/(x + j) and x/(x + count + j). Their difference is count·inverse times their product.
        own, moved = 1 / (1 + j * inverse), 1 / (1 + (count + j) * inverse)
        gap, weight = count * inverse * own * moved, 0.5 if j == shift else 1
        first, second = first + weight * gap, second + weight * gap * (own + moved)
    excess = count * inverse * own
    first += count * own * (1 + excess * log_curve(excess, 1 + excess))
    second += count * own * moved
    for sign, ratio in ((1, own), (-1, moved)):
        step = ratio * inverse
        first += sign * ratio * step * polynomial(_DIGAMMA[:terms], step**2)
        second += sign * ratio**2 * step * polynomial(_TRIGAMMA[:terms], step**2)
    return first, second
