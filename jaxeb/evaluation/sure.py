"""Stein's unbiased risk estimate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.checks import passes
from jaxeb.core.functions import Function, closes_over_tracer, without_closure
from jaxeb.evaluation.scoring import estimates_in
from jaxeb.observations.normal import Normal
from jaxeb.runtime.batching import over_datasets
from jaxeb.runtime.blocks import block_elements

MAX_UNITS = 100_000


def sure(rule: Callable[[Normal], Any], data: Normal) -> Array:
    """Stein's unbiased estimate of a rule's summed squared error, from the data alone.

    It is Σ (dᵢ − yᵢ)² + seᵢ² (2 ∂dᵢ/∂yᵢ − 1) over the observed units, where d is the rule's
    estimate. The derivatives are exact, by autodiff, and include all that the rule learns from the
    data. They take one pass per unit, so the time grows as k², and k is limited to 100,000.

    Args:
        rule: A JAX function from one dataset's observation to estimates or to a `Fit`. It must be
            continuous in `y`. Kinks are fine, but a jump, as in a hard threshold, adds a bias.
        data: A `Normal` observation, of shape `(..., k)`.

    Returns:
        One value per dataset. It can be negative. It is differentiable in the rule's parameters.

    Example:
        >>> import jaxeb as eb
        >>> print(eb.sure(lambda data: data.y / 2, eb.Normal([2.0, -4.0, 0.0], se=1.0)))
        5.0
    """
    if not isinstance(data, Normal):
        raise ValueError("`data` must be an `eb.Normal(y, se=se)`. For others, use `eb.evaluate`.")
    if data.shape[-1] > MAX_UNITS:
        raise ValueError(
            f"`data` has {data.shape[-1]:,} units; the limit is {MAX_UNITS:,}, since the time "
            "grows as their square. Use a random subset of them, or `eb.evaluate`."
        )
    function = Function.of("rule", rule, "eb.james_stein")
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[-1:], x.dtype), data)
    estimates = jax.tree_util.Partial(_estimates)
    if closes_over_tracer(_estimates, function, one):  # only arguments can be differentiated
        estimates = without_closure(_estimates, function, one)
    # Small datasets take their units singly, in case a caller's `vmap` brings many more.
    at_once = max(min(data.shape[-1] // 64, block_elements() // max(data.y.size, 1)), 1)
    return over_datasets(
        _sure, data.shape[:-1], data, shared=(estimates, function), fixed=(at_once,)
    )


@jax.jit
def _estimates(rule: Function, data: Normal) -> Array:
    return estimates_in(rule(data), data)


def _sure(
    data: Normal, estimates: Callable[[Function, Normal], Array], rule: Function, at_once: int
) -> Array:
    valid = passes(data.checks())
    observed = data.observed & valid
    harmless = lambda x, value: jnp.where(observed, x, value)
    data = data._replace(y=harmless(data.y, 0), se=jnp.where(data.se > 0, data.se, 1))
    estimate, change = jax.linearize(lambda y: estimates(rule, data._replace(y=y)), data.y)
    units = jnp.arange(data.shape[-1])

    @jax.checkpoint
    def own_slope(unit: Array) -> Array:
        return jnp.sum(jnp.where(units == unit, change((units == unit).astype(data.dtype)), 0))

    # Equal groups of units, the last one padded, stay in cache with one compiled body.
    groups = -(-len(units) // at_once)
    padded = jnp.arange(groups * -(-len(units) // groups)).reshape(groups, -1)
    slopes = lax.map(jax.vmap(own_slope), padded).ravel()[: len(units)]
    terms = harmless(estimate - data.y, 0) ** 2 + harmless(data.se, 0) ** 2 * harmless(
        2 * slopes - 1, 0
    )
    return jnp.where(valid, jnp.sum(terms), jnp.nan)
