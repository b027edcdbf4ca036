"""The posteriors under a mixture over covariances, worked out a block of units at a time."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.links import IDENTITY
from jaxeb.distributions.mixture import draw_index
from jaxeb.distributions.tabulated import Tabulated
from jaxeb.families.covariances.components import Conditionals, Evidence, gains
from jaxeb.families.covariances.prior import CovarianceMixturePrior
from jaxeb.families.mixture.components import combine
from jaxeb.model.learner import FittedPrior, Intervals
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import diagonal
from jaxeb.runtime.blocks import map_blocks


class _Posteriors(Distribution):
    """In each coordinate's unit."""

    factors: tuple[Array, Array]
    weights: Array
    evidence: Evidence

    def _map(self, function: Callable[..., Any], *per_unit: Array) -> Any:
        """`function(shares, conditionals, *per_unit)`, with the conditionals of each group."""

        def on_block(block: tuple[Any, ...]) -> Any:
            shares = combine(self.weights, gains(self.factors, block[0]))[0]
            return function(
                shares, [Conditionals.of(x, block[0]) for x in self.factors], *block[1:]
            )

        rows = len(self.weights) * self.evidence.pull.shape[1]
        return map_blocks(on_block, (self.evidence, *per_unit), rows)

    def _each_coordinate(self, member: Callable[..., Any], *per_entry: Array) -> Any:
        def on_block(shares: Array, groups: list[Conditionals], *per_entry: Array) -> Any:
            means, variances = (
                _joined([getattr(x, name) for x in groups]) for name in ("means", "variances")
            )
            rows, size, count = means.shape
            flat = lambda x: jnp.broadcast_to(x, means.shape).reshape(rows, -1)
            table = Tabulated(
                flat(shares[:, None]),
                flat(means),
                flat(means),
                flat(variances),
                None,
                jnp.ones((), means.dtype),
                IDENTITY,
            )
            found = member(table, *(x.T.ravel() for x in per_entry))
            return jax.tree.map(lambda x: x.reshape(size, count).T, found)

        return self._map(on_block, *per_entry)

    def mean_and_sd(self) -> tuple[Array, Array]:
        return self._each_coordinate(Tabulated.mean_and_sd)

    def tail(self, x: Array, side: Array | int, inclusive: bool) -> Array:
        return self._each_coordinate(lambda table, x: table.tail(x, side, inclusive), x)

    def quantile(self, probability: Array, side: Array | int, near: tuple[Array, Array]) -> Array:
        return self._each_coordinate(lambda table: table.quantile(probability, side, near))

    def tails_with_nulls(self, point: Array, noise: Array) -> Array:
        """As `both_tails`, where a component that is narrow beside the noise counts as 0."""
        sizes = _joined([jnp.sum(x**2, axis=-1) for x in self.factors])
        size = sizes.shape[1]

        def tails(table: Tabulated, point: Array, noise: Array) -> tuple[Array, Array]:
            null = jnp.repeat(sizes, len(point) // size, axis=1) <= jnp.minimum(noise, 1) / 2
            parts = {
                name: jnp.where(null, 0, getattr(table, name))
                for name in ("points", "means", "variances")
            }
            below, above = table._replace(**parts).both_tails(point)
            return below, above

        return jnp.stack(self._each_coordinate(tails, point, noise))

    def cov(self) -> Array:
        def on_block(shares: Array, groups: list[Conditionals]) -> Array:
            means, weights = _joined([x.means for x in groups]), _split(shares, groups)
            gaps = means - jnp.sum(shares[:, None] * means, axis=0)
            total = jnp.einsum("mk,mak,mbk->kab", shares, gaps, gaps, precision="highest")
            for own, group in zip(weights, groups, strict=True):
                total += jnp.einsum(
                    "mk,rmak,rmbk->kab", own, group.loadings, group.loadings, precision="highest"
                )
            return total

        return self._map(on_block)

    def draws(self, keys: Array) -> Array:
        """A joint draw for each key."""

        def on_block(shares: Array, groups: list[Conditionals], place: Array) -> Array:
            def draw(key: Array) -> Array:
                choice, key = jax.random.split(jax.random.fold_in(key, place[0]))
                index, total = draw_index(choice, shares) - 1, jnp.zeros((), shares.dtype)
                noise = jax.random.normal(key, groups[-1].scores[:, :1].shape, shares.dtype)
                for group in groups:
                    count, at = len(group.gains), index[None, None, None]
                    loadings, scores = (
                        jnp.take_along_axis(x, jnp.clip(at, 0, count - 1), 1) for x in group[1:]
                    )
                    own = jnp.sum(loadings * (scores + noise[: len(scores)]), axis=(0, 1))
                    total, index = (
                        total + jnp.where((index >= 0) & (index < count), own, 0),
                        index - count,
                    )
                return total

            return jax.vmap(draw)(keys).transpose(2, 0, 1)

        place = jnp.arange(len(self.evidence.pull), dtype=jnp.uint32)
        return self._map(on_block, place).swapaxes(0, 1)


def _joined(groups: list[Array]) -> Array:
    """The groups' rows, after one of zeros for no effect."""
    return jnp.concatenate([jnp.zeros_like(groups[0][:1]), *groups])


def _split(shares: Array, groups: list[Conditionals]) -> list[Array]:
    return jnp.split(shares[1:], [len(groups[0].gains)])


class FittedCovariances(FittedPrior, stored_as="covariance mixture fit"):
    """The prior as it was given and as it was filled in, and each coordinate's typical se."""

    prior: CovarianceMixturePrior
    filled: CovarianceMixturePrior
    unit: Array

    draws_at_once: ClassVar[int] = 16  # they share one table

    @property
    def requested(self) -> Prior:
        return self.prior

    def _posteriors(self, units: Units) -> _Posteriors:
        thin, full = (x / self.unit[:, None] for x in self.filled.factors())
        weights, data = self.filled.given["weights"], units.data
        return _Posteriors((thin, full), weights / jnp.sum(weights), Evidence.of(data, self.unit))  # type: ignore[arg-type]

    def centre(self, units: Units) -> Array:
        return jnp.zeros_like(units.data.raw)

    def posterior(self, units: Units) -> Distribution:
        return Affine(self._posteriors(units), jnp.zeros_like(self.unit), self.unit)

    def wrong_signs(self, point: Array, units: Units) -> Array:
        noise = diagonal(vars(units.data)["cov"]) / self.unit**2
        return self._posteriors(units).tails_with_nulls(point / self.unit, noise)

    def cov(self, units: Units) -> Array:
        return self._posteriors(units).cov() * self.unit * self.unit[:, None]

    def shrinkage(self, units: Units) -> Array:
        """The share of each coordinate's sampling variance that is removed."""
        kept = self.posterior(units).mean_and_sd()[1] ** 2 / diagonal(vars(units.data)["cov"])
        return jnp.where(units.data.entries_observed, jnp.maximum(1 - kept, 0), 1)

    def log_marginal(self, units: Units) -> Array:
        found = self._posteriors(units)
        height = lambda block: combine(found.weights, gains(found.factors, block))[1]
        return found.evidence.null_height + map_blocks(height, found.evidence, len(found.weights))

    def draws(self, keys: Array, units: Units) -> Array:
        return self.unit * self._posteriors(units).draws(keys)

    def hyperparameters(self, training: Units, tail: Array) -> Intervals:
        """The patterns overlap, so no one weight is determined."""
        return {}
