"""What the rules that shrink normal data towards a target share: checks, masks and the target."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.pytree import Pytree
from jaxeb.numerics.special import reciprocal
from jaxeb.observations.base import require_kind
from jaxeb.observations.normal import Normal
from jaxeb.runtime.batching import over_datasets


class Deviations(Pytree):
    """One dataset, measured from its target. Unobserved units have a deviation of 0.

    Attributes:
        df: The observed units, less one if the target was estimated.
    """

    y: Array
    se: Array
    observed: Array
    valid: Array
    target: Array
    deviation: Array
    df: Array

    @classmethod
    def of(cls, data: Normal, target: Array | None, power: int, *checks: Check) -> Self:
        """A target of None is estimated by the mean, with weights proportional to 1/se^power."""
        valid = passes([*data.checks(), *_target_checks(data, target), *checks])
        observed = data.observed & valid
        y, se = jnp.where(observed, data.y, 0), jnp.where(observed, data.se, 1)
        count = jnp.sum(jnp.where(observed, jnp.ones_like(y), 0))
        if target is not None:
            deviation = jnp.where(observed, y - target, 0)
            return cls(y, se, observed, valid, target, deviation, count)

        self = cls(y, se, observed, valid, y, y, count - 1)
        precision = self.relative_precision
        weights = jnp.where(observed, precision ** (power // 2), 0)
        # Measured from the most precise unit, its deviation keeps its digits, and equal y give 0.
        finest = observed & (precision == jnp.max(precision))
        anchor = lax.stop_gradient(jnp.max(jnp.where(finest, y, -jnp.inf)))
        anchor = jnp.where(count > 0, anchor, 0)
        shift = self.total(weights * (y - anchor)) / jnp.where(count > 0, jnp.sum(weights), 1)
        deviation = jnp.where(observed, y - anchor - shift, 0)
        return self._replace(target=anchor + shift, deviation=deviation)

    @property
    def relative_precision(self) -> Array:
        """1/se², scaled to at most 1 so that no unit of measurement overflows it."""
        finest = lax.stop_gradient(jnp.min(jnp.where(self.observed, self.se, jnp.inf)))
        return (jnp.where(self.observed, finest, 0) * reciprocal(self.se)) ** 2

    def total(self, terms: Array) -> Array:
        """A sum over the observed units."""
        return jnp.sum(jnp.where(self.observed, terms, 0))

    def sum_of_squares(self, weights: Array | float = 1.0) -> Array:
        """Σ weights·(deviation/se)²."""
        z = self.deviation * reciprocal(self.se)
        return self.total(weights * z * z)

    def shrunk(self, shrinkage: Array) -> Array:
        """The estimates. A shrinkage of 0 gives exactly y, and 1 exactly the target."""
        shrinkage = jnp.where(self.observed, shrinkage, 1)
        near = shrinkage < 0.5
        moved = jnp.where(near, -shrinkage, 1 - shrinkage) * self.deviation
        return jnp.where(self.valid, jnp.where(near, self.y, self.target) + moved, jnp.nan)


def _target_checks(data: Normal, target: Array | None) -> list[Check]:
    if target is None:
        return []
    message = "it must be finite. Pass `target=None` to have it estimated."
    if not target.ndim:
        return [Check("target", jnp.isfinite(target), message, target)]
    ok = ~data.observed | jnp.isfinite(target)
    return [Check("target", ok, message, jnp.broadcast_to(target, ok.shape))]


def apply_rule(
    rule: Callable[..., Array],
    data: Normal,
    target: ArrayLike | None,
    *own: Array,
    shared: tuple[Any, ...] = (),
    fixed: tuple[Hashable, ...] = (),
) -> Array:
    """Check the arguments, and call `rule(data, target, *own, *shared, *fixed)` on each dataset."""
    require_kind(data, Normal)
    common = separate = None
    if target is not None:
        data.require_aligned(target=target)
        target = as_float("target", target, data.dtype)
        # A target that all datasets share is not copied for each.
        if target.ndim > 1:
            remedy = "For one target per dataset, pass `target[..., None]`."
            separate = target = broadcast("target", target, data.shape, remedy, beside=data.y)
        else:
            remedy = "Give one per unit, or one per dataset as `target[..., None]`."
            shape = data.shape[-1:] if target.ndim else ()
            common = target = broadcast("target", target, shape, remedy)
        require(_target_checks, data, target)
    return over_datasets(
        _one, data.shape[:-1], data, separate, own, shared=(common, shared), fixed=(rule, *fixed)
    )


def _one(
    data: Normal,
    separate: Array | None,
    own: tuple[Array, ...],
    common: Array | None,
    shared: tuple[Any, ...],
    rule: Callable[..., Array],
    *fixed: Hashable,
) -> Array:
    return rule(data, common if separate is None else separate, *own, *shared, *fixed)
