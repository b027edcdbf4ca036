"""The result of `fit`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import probability, require, require_key, whole_number
from jaxeb.core.status import Status
from jaxeb.fitting.long import (
    LOG_TAILS,
    QUANTILES,
)
from jaxeb.fitting.prediction import new_units
from jaxeb.fitting.printing import describe
from jaxeb.fitting.reports import Report, as_html, as_plain
from jaxeb.fitting.routing import RoutedFit
from jaxeb.fitting.summaries import Dataset
from jaxeb.fitting.summary import ONE_SD, has_rows, summary_rows
from jaxeb.model.clusters import cluster_table
from jaxeb.model.learner import Intervals
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import is_traced, pick
from jaxeb.runtime.sharding import gathered


class Fit(RoutedFit, stored_as="Fit"):
    """The posterior of every unit, and what was learned about the prior. A pytree.

    Per-unit members have the shape of the data, `(..., k)`; per-dataset ones have the batch shape.
    Where θ is a vector, per-unit members describe each coordinate: `(..., k, d)`.

    Attributes:
        mean: Each unit's estimate: its posterior mean.
        sd: Each unit's posterior standard deviation. It is `inf` for an unobserved unit when
            the others don't bound it.
        status: One `Status` per dataset.
        prior: The prior with every field filled in, at the peak. Passing it to `fit` treats it as
            known.
        method: The name of the method that learned it.
        data: The observation that the per-unit members describe.
    """

    @property
    def cov(self) -> Array:
        """For `MultivariateNormal` data, each unit's posterior covariance: `(..., k, d, d)`."""
        if not self.data.event_ndim:
            raise AttributeError("`cov` is for `MultivariateNormal` data. Use `sd`.")
        return self._per_unit(Dataset.cov)

    @property
    def shrinkage(self) -> Array:
        """Each unit's weight on the prior: 0 keeps the raw estimate, and 1 ignores it."""
        return self._per_unit(Dataset.shrinkage)

    @property
    def log_marginal(self) -> Array:
        """Per dataset, the log likelihood of the data at `prior`, constants included."""
        return self._whole(Dataset.log_marginal)

    @property
    def false_sign_rate(self) -> Array:
        """min(P(θ ≤ 0), P(θ ≥ 0)): the chance of being wrong about each unit's sign."""
        if (logs := self._by_cells(LOG_TAILS)) is not None:
            return programs.run(_smaller_chance, (), *logs)
        return self._per_unit(Dataset.false_sign_rate)

    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """Each unit's equal-tailed posterior interval, as `(lower, upper)`."""
        return self._with_limits(level)[1:]

    def _with_limits(self, level: ArrayLike) -> tuple[Array, Array, Array]:
        tail = self._tail(level)
        if limits := self._by_cells(QUANTILES, tail, self._cast(np.array([-1, 1]))):
            return self._each(Dataset.widened, limits, shared=(tail,))
        return self._per_unit(Dataset.with_limits, (self.mean, self.sd), shared=(tail,))

    def quantile(self, q: ArrayLike) -> Array:
        """Each unit's posterior quantile at the scalar probability `q`."""
        q = probability("q", q, ends=True)
        upper = q > 0.5
        shared = (self._cast(upper + (1 - 2 * upper) * q), self._cast(2 * upper - 1)[None])
        found = self._by_cells(QUANTILES, *shared)
        return (found or self._per_unit(Dataset.quantiles, (self.mean, self.sd), shared=shared))[0]

    def cdf(self, x: ArrayLike) -> Array:
        """P(θ ≤ x) for each unit. `x` is a scalar, or broadcasts to the units."""
        return self._per_unit(Dataset.tail, self._threshold(x), fixed=(-1,))

    def sf(self, x: ArrayLike) -> Array:
        """P(θ > x) for each unit, accurate however small it is."""
        return self._per_unit(Dataset.tail, self._threshold(x), fixed=(1,))

    def sample(self, key: Array, n: int) -> Array:
        """`n` joint draws of θ, of shape `(n, ..., k)`.

        Each draw takes one spread and one set of coefficients for all its units, so sums,
        contrasts and ranks of the draws have the right spread.
        """
        require_key(key)
        n = whole_number("n", n, 1)
        batch = self.status.shape
        index = np.arange(self.status.size, dtype=np.uint32).reshape(batch)
        draws = self._each(Dataset.sample, index, self._training, shared=(key,), fixed=(n,))
        return jnp.moveaxis(draws, len(batch), 0)

    def hyperparameters(self, level: ArrayLike = 0.95) -> Intervals:
        """A dict from each estimated field of the prior to `(estimate, lower, upper)`."""
        trained = self._replace(_units=self._training or self._units)
        return trained._whole(Dataset.hyperparameters, shared=(self._tail(level),))

    def summary(self, level: ArrayLike = 0.95) -> dict[str, np.ndarray]:
        """Columns `name`, `estimate`, `sd`, `lower` and `upper`, with a row per estimated number.

        Coefficients and levels of clusters have the names of their columns, if any. `sd` is half
        the width of the 68% interval, which exists even where a variance's own sd does not. A
        mixture's weights are left to `hyperparameters`. In a batch, rows are the last axis.
        """
        found: Iterator[Intervals] = (
            gathered(self.hyperparameters(x)) if has_rows(self.prior) else {}
            for x in (level, ONE_SD)
        )
        return summary_rows(self.prior, self._training or self._units, self.status.ndim, *found)

    def cluster_effects(self, depth: int = 0, level: ArrayLike = 0.95) -> dict[str, np.ndarray]:
        """Columns `label`, `estimate`, `sd`, `lower` and `upper`, with a row per cluster.

        An effect is on the link's scale, and is the cluster's own: it leaves out those of the
        clusters that hold it. In a batch, datasets with fewer clusters are filled up with NaN.

        Args:
            depth: The level, counted from 0 for the outermost.
            level: The intervals' probability.
        """
        units = self._training or self._units
        if units.clusters is None:
            raise ValueError("The fit has no clusters. Pass `clusters=` to `fit`.")
        if whole_number("depth", depth, 0) >= units.clusters.levels:
            raise ValueError(
                f"`depth` is {depth}, but the last level is {units.clusters.levels - 1}."
            )
        tail = self._tail(level)
        found = self._each_with(None, Dataset.cluster_effects, (), (tail,), (False, depth))
        return cluster_table(
            *map(np.asarray, gathered(found)), labels=(units.cluster_labels or {depth: None})[depth]
        )

    def predict(
        self,
        data: Observation | None = None,
        *,
        covariates: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        scale_covariates: ArrayLike | None = None,
        scale_offset: ArrayLike | None = None,
        clusters: Any = None,
        weights: ArrayLike | None = None,
    ) -> Fit:
        """A `Fit` for new units, which keeps the uncertainty about the prior without refitting.

        Args:
            data: The new units' data, with this fit's batch shape. Without it, the result is the
                prediction for units not yet seen: one per row of `covariates` or `offset`, or else
                a single one.
            covariates: The new units' covariates, if the fit had any.
            offset: The new units' offsets, if the fit had any.
            scale_covariates: Likewise.
            scale_offset: Likewise.
            clusters: The new units' labels. A cluster that the fit knows has its learned effect.
                Any other is a new one, as is each unit's if there are no labels.
            weights: How many identical units each entry stands for.
        """
        training = self._training or self._units
        units = new_units(
            training,
            data,
            covariates=covariates,
            offset=offset,
            scale_covariates=scale_covariates,
            scale_offset=scale_offset,
            clusters=clusters,
            weights=weights,
        )
        result = self._for_units(units)
        if not is_traced(result.status) and Status.INVALID_INPUT in np.asarray(
            gathered(result.status)
        ):
            require(Units.checks, units)
        return result

    def table(self, level: ArrayLike = 0.95) -> dict[str, np.ndarray]:
        """NumPy columns `raw`, `estimate`, `sd`, `lower` and `upper`, for `df.assign(**table)`.

        `raw` is NaN for an unobserved unit. Where θ is a vector, each coordinate has its own
        columns, such as `estimate_0`, or `estimate_liver` if `y` was a data frame.
        """
        return by_coordinate(self._columns(level), self.data)

    def _columns(self, level: ArrayLike = 0.95) -> dict[str, np.ndarray]:
        raw, lower, upper = self._with_limits(level)
        columns = {"raw": raw, "estimate": self.mean, "sd": self.sd, "lower": lower, "upper": upper}
        return {name: np.array(gathered(column)) for name, column in columns.items()}

    def _report(self) -> Report:
        arrays = all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(self))
        if not arrays or is_traced(self):
            return [f"Fit({type(self.prior).__name__}, method={self.method!r})"]
        on_host = jax.device_get(gathered(self))
        names = {
            name: getattr(on_host, name).named_like(own)
            for name in ("_units", "_training")
            if (own := getattr(self, name))
        }
        return describe(on_host._replace(**names))

    def __repr__(self) -> str:
        return as_plain(self._report())

    def _repr_html_(self) -> str:
        return as_html(self._report())

    def _without_data(self) -> Fit:
        """A copy with no units, which still predicts."""
        nothing = (slice(None),) * self.status.ndim + (slice(0),)
        mean, sd = pick((self.mean, self.sd), nothing)
        units = self._training or self._units
        units = units and units.emptied()
        too_few = np.asarray(self.status) == Status.TOO_FEW_UNITS

        def blanked(x: Any) -> Any:
            """What was learned from so few units all but repeats them."""
            flags = too_few.reshape(too_few.shape + (1,) * (x.ndim - too_few.ndim))
            return np.where(flags & np.isfinite(x), np.nan, x) if x.dtype.kind == "f" else x

        prior, learned = jax.tree.map(blanked, (self.prior, self._learned.without_data()))
        prior = prior._replace(_columns=self.prior._columns)
        return Fit(mean, sd, self.status, prior, self.method, learned, units)

    def _cast(self, x: Any) -> Any:
        return x.astype(self.data.dtype)

    def _tail(self, level: ArrayLike) -> Any:
        return self._cast((1 - probability("level", level)) / 2)

    def _threshold(self, x: ArrayLike) -> Array:
        return self.data.per_unit("x", x)


def by_coordinate(table: dict[str, np.ndarray], data: Observation) -> dict[str, np.ndarray]:
    """Columns of vectors as columns of numbers."""
    if not data.event_ndim:
        return table
    names = enumerate(data._columns or range(data._first.shape[-1]))
    return {f"{column}_{name}": table[column][..., j] for j, name in names for column in table}


def _smaller_chance(first: Array, second: Array) -> Array:
    return jnp.exp(jnp.minimum(jnp.minimum(first, second), 0))
