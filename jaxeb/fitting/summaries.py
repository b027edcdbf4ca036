"""The per-dataset functions behind `Fit`'s members.

They decide what unobserved units, unpooled datasets and invalid datasets get.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.distributions.base import Distribution, Either, Flat, Unpadded
from jaxeb.distributions.gamma_beta import Unlinked
from jaxeb.model.learner import FittedPrior, Intervals
from jaxeb.model.units import Units
from jaxeb.runtime.arrays import lengthened
from jaxeb.runtime.loops import batch_max


class Dataset(Pytree):
    """One dataset's units, as the user gave them, and the prior to apply to them.

    Attributes:
        surely_pooled: Whether that is known beforehand, so no code for raw estimates is needed.
    """

    units: Units
    learned: FittedPrior
    valid: Array
    surely_pooled: bool = static(default=False)

    @property
    def _clean(self) -> Units:
        units = self.learned.prepared(self.units.cleaned(self.valid))
        return units.without_rounding(self.learned.centre(units)) if units.data.is_scale else units

    def _as_learned(self, units: Units) -> Units:
        return self.learned.prepared(units.cleaned(self.valid).for_learning())

    def _choose(self, pooled: Any, raw: Any, unknown: Any, either: Any) -> Any:
        """Each unit's posterior if it has one; if not, its raw estimate; failing that, nothing."""
        data = self._clean.data
        has_prior = data.per_theta(self.learned.pooled & self.units.located)
        other = unknown if self.surely_pooled else either(data.entries_observed, raw, unknown)
        return either(has_prior, pooled, other)

    def _posterior(self) -> Distribution:
        even = self._replace(units=self.units.padded_for_cpu())
        units, learned = even._clean, self.learned
        (posterior, centre), link = learned.posterior_and_centre(units), units.data.link
        flat = Unlinked(Flat(link.clipped(centre)), centre, jnp.full_like(centre, jnp.inf), link)
        whole = even._choose(posterior, units.data.raw_distribution(), flat, Either)
        return Unpadded(whole, *self.units.data.shape, *units.data.shape)

    def or_nan(self, result: Any) -> Any:
        """`result` if the dataset is valid."""
        return jax.tree.map(lambda x: jnp.where(self.valid, x, jnp.nan), result)

    def mean_and_sd(self) -> tuple[Array, Array]:
        return self.or_nan(self._posterior().mean_and_sd())

    def cov(self) -> Array:
        units = self._clean
        unknown = jnp.diag(jnp.full_like(units.data.raw[0], jnp.inf))
        either = lambda flags, first, second: jnp.where(flags[..., None], first, second)
        return self.or_nan(
            self._choose(self.learned.cov(units), vars(units.data)["cov"], unknown, either)
        )

    def shrinkage(self) -> Array:
        return self.or_nan(self._choose(self.learned.shrinkage(self._clean), 0, 1, jnp.where))

    def unit_log_marginals(self) -> Array:
        units = self._clean
        terms = self.learned.log_marginal(units) - units.data.log_likelihood_excess
        return self.or_nan(jnp.where(self.learned.pooled, terms, -jnp.inf))

    def log_marginal(self) -> Array:
        return self.or_nan(self._clean.weighting.total(self.unit_log_marginals()))

    def tail(self, x: Array, side: int) -> Array:
        """P(θ ≤ x) for side −1, and P(θ > x) for +1."""
        tail = self._posterior().tail(jnp.where(jnp.isnan(x), 0, x), side, inclusive=side < 0)
        return self.or_nan(jnp.where(jnp.isnan(x), jnp.nan, tail))

    def false_sign_rate(self) -> Array:
        zero = jnp.zeros_like(self.units.data.raw)
        return self.or_nan(self._posterior().both_tails(zero).min(axis=0))

    def log_tails_at_zero(self) -> tuple[Array, ...]:
        """The logs of the two chances of which `false_sign_rate` is the smaller."""
        return self.or_nan(
            tuple(jnp.log(self._posterior().both_tails(jnp.zeros_like(self.units.data.raw))))
        )

    def wrong_signs(self, point: Array) -> Array:
        """For observed units, the chances of being wrongly called above `point`, and below it."""
        even = self._replace(units=self.units.padded_for_cpu())._clean
        padded = lengthened(point, *even.data.shape)
        raw = even.data.raw_distribution().both_tails(padded)
        return jnp.where(self.learned.pooled, self.learned.wrong_signs(padded, even), raw)[
            :, : len(point)
        ]

    def quantiles(self, near: tuple[Array, Array], tail: Array, sides: Array) -> tuple[Array, ...]:
        """For each side, the point with probability `tail` beyond it."""
        posterior, ok = self._posterior(), (tail >= 0) & (tail <= 0.5)
        near = jax.tree.map(lambda x: jnp.where(self.valid, lax.stop_gradient(x), 1), near)
        safe = jnp.where(ok, tail, 0.5)
        found = jax.vmap(lambda side: posterior.quantile(safe, side, near))(sides)
        return self.or_nan(tuple(jnp.where(ok, x, jnp.nan) for x in found))

    def with_limits(self, near: tuple[Array, Array], tail: Array) -> tuple[Array, Array, Array]:
        """The raw estimates, and equal-tailed limits."""
        return self.widened(self.quantiles(near, tail, jnp.array([-1, 1], tail.dtype)), tail)

    def widened(self, limits: tuple[Array, ...], tail: Array) -> tuple[Array, Array, Array]:
        """The same, from the quantiles. A count of 0 has the lower limit 0."""
        data = self.units.data
        lower, upper = self._clean.data.widen(*limits)
        raw = lax.stop_gradient(jnp.where(data.entries_observed, data.raw, jnp.nan))
        return raw, jnp.where(jnp.isnan(tail), tail, lower), jnp.where(jnp.isnan(tail), tail, upper)

    def for_draws(self, key: Array, training: Units | None) -> Dataset:
        """A copy to call `draws` on. `training` is None if the prior came from these units."""
        training = self._as_learned(training or self.units)
        return self._replace(learned=self.learned.for_draws(key, training))

    def draws(self, keys: Array) -> Array:
        """A joint draw for each key. A unit with no posterior gets NaN."""
        units = self._clean
        pooled = self.learned.draws(keys, units)
        raw = lambda: jax.vmap(units.data.raw_distribution().sample)(keys)
        raw = lax.cond(batch_max(~self.learned.pooled), raw, lambda: pooled)
        return self.or_nan(self._choose(pooled, raw, jnp.nan, jnp.where))

    def sample(self, index: Array, training: Units | None, key: Array, n: int) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, index), n + 1)
        return self.for_draws(keys[n], training).draws(keys[:n])

    def hyperparameters(self, tail: Array) -> Intervals:
        training, terms = self._as_learned(self.units), self.learned.terms
        intervals = self.learned.hyperparameters(training, jnp.nan_to_num(tail, nan=0.25))
        intervals = intervals if terms is None else terms.split(intervals)
        return self._replace(valid=self.valid & ~jnp.isnan(tail)).or_nan(intervals)

    def cluster_effects(self, tail: Array, depth: int) -> tuple[Array, ...]:
        codes, *columns = self.learned.cluster_effects(depth, tail)
        known = self._replace(valid=self.valid & self.learned.pooled)
        return codes, *known.or_nan(columns)
