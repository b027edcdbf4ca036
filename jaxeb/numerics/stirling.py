"""Log gamma functions in pieces that do not cancel, whatever the size of their arguments."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.numerics.special import polynomial

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# B₂ₙ / (2n(2n − 1)), the coefficients of Stirling's series.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def stirling_remainder(inverse: Array) -> Array:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π, at x = 1/inverse. It is smooth down to 0."""
    shift, terms = (3, 4) if inverse.dtype == jnp.float32 else (8, 7)
    small = inverse * shift > 1
    x = 1 / jnp.where(small, inverse, 1)
    # Γ(x + 1) = x Γ(x) carries a small x up to where the series converges.
    step = 1 / (x + shift)
    rising = math.prod((x + j) * step for j in range(1, shift))
    carried = (x + 0.5) * jnp.log1p(shift * jnp.where(small, inverse, 1)) - jnp.log(rising) - shift
    inverse = jnp.where(small, step, inverse)
    return inverse * polynomial(_STIRLING[:terms], inverse**2) + jnp.where(small, carried, 0)


def log_curve(excess: Array, ratio: Array) -> Array:
    """(log ratio − excess)/excess², which tends to −½. Both of ratio = 1 + excess are accurate."""
    near = jnp.abs(excess) < 0.25
    # With s = excess/(2 + excess), log ratio = 2 atanh s.
    inverse = 1 / (2 + jnp.where(near, excess, 0))
    s = jnp.where(near, excess, 0) * inverse
    terms = 4 if excess.dtype == jnp.float32 else 9
    series = polynomial([2 / (2 * n + 3) for n in range(terms)], s * s)
    far = 1 / jnp.where(near, 1, excess)
    logarithm = jnp.log(jnp.maximum(ratio, jnp.finfo(ratio.dtype).tiny ** 0.25)) + _underflow(ratio)
    return jnp.where(near, (s * series * inverse - 1) * inverse, (logarithm * far - 1) * far)


def _underflow(ratio: Array) -> Array:
    """The rest of a tiny ratio's logarithm. It has no derivatives, which would overflow."""
    tiny = jnp.finfo(ratio.dtype).tiny
    return jnp.log(jnp.clip(lax.stop_gradient(ratio), tiny, tiny**0.25) / tiny**0.25)


def log_poisson(count: Array, mean: Array) -> Array:
    """count · log mean − mean − log Γ(count + 1), with rounding error of the result's own size."""
    inverse = 1 / (count + 1)
    excess = (mean - count - 1) * inverse
    deviance = count * excess * (excess * log_curve(excess, mean * inverse))
    value = (
        deviance - excess + 0.5 * jnp.log(inverse) - HALF_LOG_TWO_PI - stirling_remainder(inverse)
    )
    return jnp.where(mean > 0, value, jnp.where(count > 0, -jnp.inf, 0))


def log_binomial(successes: Array, failures: Array, p: Array, q: Array) -> Array:
    """The binomial log probability, where q = 1 − p. It is a ratio of Poisson probabilities."""
    trials = successes + failures
    both = log_poisson(successes, trials * p) + log_poisson(failures, trials * q)
    return both - log_poisson(trials, trials)
