"""The result of `fit_groups`."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast
from jaxeb.core.checks import require, require_key, whole_number
from jaxeb.core.grouping import Grouping, group_rows
from jaxeb.core.labels import Index, as_list, quoted
from jaxeb.fitting.prediction import new_units
from jaxeb.fitting.reports import as_html, as_plain
from jaxeb.fitting.result import Fit, by_coordinate
from jaxeb.fitting.summary import has_rows
from jaxeb.groups.layout import Layout, Tile, plan
from jaxeb.groups.printing import Overview
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import pick

_CELLS_PER_LAP = 2**23  # of draws, padding included


class GroupedFit(Mapping[Any, Fit]):
    """One fit per label of a long table, and a read-only mapping from each label to its `Fit`.

    Members are NumPy arrays. Per-unit ones mean what they do in `Fit`, and are in the rows' order.
    Per-group ones are in the order of `labels`.

    Attributes:
        mean: Each row's estimate: its posterior mean.
        sd: Each row's posterior standard deviation.
        labels: The distinct labels, sorted. Categories keep their own order.
        failures: A dict from the label of each group that could not be fitted to the cause.
        method: The name of the method that learned the priors.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.Normal([1.0, 9.0, 2.0, 3.0, 6.0], se=1.0)
        >>> fit = eb.fit_groups(data, eb.NormalPrior(), ["a", "b", "a", "a", "a"], method="reml")
        >>> list(fit), fit["b"].mean
        (['a', 'b'], Array([9.], dtype=float32))
    """

    def __init__(
        self,
        rows: Units,
        layout: Layout,
        fits: list[Fit],
        moments: tuple[np.ndarray, np.ndarray],
        failed: dict[int, str],
    ) -> None:
        self.mean, self.sd = moments
        self._rows, self._layout, self._fits, self._failed = rows, layout, fits, failed
        self.labels, self.method = layout.grouping.labels, fits[0].method
        self._index, groups = Index(self.labels), sorted(failed)
        labels = as_list(self.labels[groups])
        self.failures = {label: failed[group] for label, group in zip(labels, groups, strict=True)}

    @property
    def data(self) -> Observation:
        """The observation that the per-unit members describe."""
        return self._rows.data

    @property
    def cov(self) -> np.ndarray:
        """For `MultivariateNormal` data, each row's posterior covariance."""
        return self._per_row(lambda fit: fit.cov)

    @property
    def shrinkage(self) -> np.ndarray:
        """Each row's weight on its group's prior."""
        return self._per_row(lambda fit: fit.shrinkage)

    @property
    def false_sign_rate(self) -> np.ndarray:
        """The chance of being wrong about each row's sign."""
        return self._per_row(lambda fit: fit.false_sign_rate)

    def interval(self, level: ArrayLike = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Each row's equal-tailed posterior interval, as `(lower, upper)`."""
        return self._per_row(lambda fit: fit.interval(level))

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """Each row's posterior quantile at the scalar probability `q`."""
        return self._per_row(lambda fit: fit.quantile(q))

    def cdf(self, x: ArrayLike) -> np.ndarray:
        """P(θ ≤ x) for each row. `x` is a scalar, or has one value per row."""
        return self._per_row(Fit.cdf, self._tiled("x", x))

    def sf(self, x: ArrayLike) -> np.ndarray:
        """P(θ > x) for each row, accurate however small it is."""
        return self._per_row(Fit.sf, self._tiled("x", x))

    def sample(self, key: Array, n: int) -> np.ndarray:
        """`n` draws of θ, of shape `(n, rows)`: joint within a group, and independent across."""
        require_key(key)
        self._rows.require_data("Draws")
        n = whole_number("n", n, 1)
        draws = np.empty((n, *self.mean.shape), self.mean.dtype)

        def fill(fit: Fit, tile: Tile, key: Array) -> None:
            size = math.ceil(n / math.ceil(n * fit.mean.size / _CELLS_PER_LAP))
            for start in range(0, n, size):
                lap = np.asarray(fit.sample(jax.random.fold_in(key, start), size))[: n - start]
                tile.scatter(np.moveaxis(lap, 0, 2), draws[start : start + size].swapaxes(0, 1))

        list(self._each(fill, self._layout.tiles, self._keys(key)))
        return draws

    def table(self, level: ArrayLike = 0.95) -> dict[str, np.ndarray]:
        """Columns `raw`, `estimate`, `sd`, `lower` and `upper`, for `df.assign(**table)`."""
        columns = self._per_row(lambda fit: OrderedDict(fit._columns(level)))  # JAX sorts a dict
        return by_coordinate(dict(columns), self.data)

    @cached_property
    def status(self) -> np.ndarray:
        """One `Status` per group."""
        return self._layout.to_groups([fit.status for fit in self._fits])

    @cached_property
    def prior(self) -> Prior:
        """The prior with every field filled in, along a first axis of groups."""
        priors = self._layout.to_groups([fit.prior for fit in self._fits])
        return priors._replace(_columns=self._rows.columns)

    @property
    def log_marginal(self) -> np.ndarray:
        """Per group, the log likelihood of its data at its prior."""
        return self._per_group(lambda fit: fit.log_marginal)

    def hyperparameters(self, level: ArrayLike = 0.95) -> dict[str, tuple[np.ndarray, ...]]:
        """A dict from each estimated field to `(estimate, lower, upper)`, each per group."""
        return self._per_group(lambda fit: fit.hyperparameters(level))

    def summary(self, level: ArrayLike = 0.95) -> dict[str, np.ndarray]:
        """Columns with a row per group, ready for a data frame.

        They are `label`, `rows`, `observed`, `status` by name and `log_marginal`, then each
        estimated field with its limits, as `mean`, `mean_lower` and `mean_upper`. A vector gives
        `coef_0`, `coef_1` and so on, which `fit[label].summary()` names. A mixture's weights
        are left to `hyperparameters`.
        """
        intervals = self.hyperparameters(level) if has_rows(self.prior) else {}
        return self._overview.columns(self.log_marginal, intervals)

    def predict(
        self,
        data: Observation | None = None,
        groups: Any = None,
        *,
        covariates: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        scale_covariates: ArrayLike | None = None,
        scale_offset: ArrayLike | None = None,
        clusters: Any = None,
        weights: ArrayLike | None = None,
    ) -> GroupedFit:
        """A `GroupedFit` for new rows of the fitted groups, without refitting.

        Args:
            data: The new rows' data. Without it, the result predicts units not yet seen.
            groups: The new rows' labels. With no `data` either, there is one new row per group.
            covariates: The new rows' covariates, if the fit had any.
            offset: The new rows' offsets, if the fit had any.
            scale_covariates: Likewise.
            scale_offset: Likewise.
            clusters: The new rows' labels. A cluster that the fit knows has its learned effect.
                Any other is a new one, as is each row's if there are no labels.
            weights: How many identical units each entry stands for.
        """
        if data is not None:
            require_rows(data)
            if groups is None:
                raise ValueError("`predict` needs `groups`: a label for each row of `data`.")
        columns: dict[str, Any] = {
            "covariates": covariates,
            "offset": offset,
            "scale_covariates": scale_covariates,
            "scale_offset": scale_offset,
            "weights": weights,
        }
        rows = new_units(self._rows, data, **columns, clusters=clusters)
        require(Units.checks, rows)
        rows.data.require_aligned(**columns, groups=groups)
        groups = self.labels if groups is None else groups
        alike = data is None and rows.data.shape == (1,)
        grouping = group_rows(groups, None if alike else rows.data.shape[0])
        if alike:
            rows = pick(rows, np.zeros(grouping.sizes.sum(), int))

        old, known = self._layout, np.empty(len(grouping.labels), int)
        for group, label in enumerate(as_list(grouping.labels)):
            if (number := self._index.find(label)) is None:
                raise ValueError(
                    f"`groups[{grouping.first_rows(group)}]` is {quoted(label)}, which "
                    "the fit has no prior for. Keep the rows whose labels are in `fit.labels`."
                )
            known[group] = number
        # What is learned in tiles of different widths has different shapes, so they stay apart.
        tiles, sources = [], old.tile_of[known]
        order = np.argsort(sources, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(sources[order])) + 1):
            tiles += plan(grouping, members, tallest=old.tiles[sources[members[0]]].shape[0])
        layout = Layout(grouping, tiles)
        table = layout.arranged(rows)

        def predict_tile(tile: Tile) -> Fit:
            new, lines = tile.units(table), known[tile.lines]
            fit = pick(self._whole(old.tile_of[lines[0]]), old.line_of[lines])
            return fit._for_units(new)._replace(_units=None)

        fits = list(layout.with_progress(map(predict_tile, tiles)))
        moments = layout.to_rows((fit.mean, fit.sd) for fit in fits)
        failed = {i: self._failed[g] for i, g in enumerate(known.tolist()) if g in self._failed}
        return GroupedFit(rows, layout, fits, moments, failed)

    def __getitem__(self, label: Any) -> Fit:
        """The `Fit` of exactly this group's rows, in their order in the table."""
        if (group := self._index.find(label)) is None:
            raise KeyError(f"No group has the label {quoted(label)}; see `fit.labels`.")
        layout = self._layout
        fit = pick(self._fits[layout.tile_of[group]], layout.line_of[group])
        rows = layout.grouping.rows([group])
        mean, sd = pick((fit.mean, fit.sd), slice(len(rows)))
        fit = jax.device_put(fit._replace(mean=mean, sd=sd, _units=pick(self._rows, rows)))
        units = fit._units.named_like(self._rows)
        return fit._replace(_units=units, prior=fit.prior._replace(_columns=units.columns))

    def __contains__(self, label: Any) -> bool:
        return self._index.find(label) is not None

    def __iter__(self) -> Iterator[Any]:
        return iter(as_list(self.labels))

    def __len__(self) -> int:
        return len(self.labels)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return as_plain(self._overview.report(self.values()))

    def _repr_html_(self) -> str:
        return as_html(self._overview.report(self.values()))

    @property
    def _overview(self) -> Overview:
        return Overview(self._layout.grouping, self._rows, self.prior, self.status, self.method)

    @cached_property
    def _table(self) -> Units:
        return self._layout.arranged(self._rows)

    def _whole(self, number: int) -> Fit:
        """A tile's fit with its units, which are padded afresh to save keeping them."""
        units = self._layout.tiles[number].units(self._table)
        return self._fits[number]._replace(_units=units if self._layout.rows else units.emptied())

    def _without_data(self) -> GroupedFit:
        """A copy with the groups' priors and no rows, which still predicts."""
        none = np.zeros(len(self), np.intp)
        grouping = Grouping(self.labels, none, none, None)
        tiles = [Tile(grouping, tile.groups, *tile.shape) for tile in self._layout.tiles]
        fits = [fit._replace(_training=None)._without_data() for fit in self._fits]
        failed = dict.fromkeys(self._failed, "it could not be fitted.")  # a cause quotes the data
        moments = self.mean[:0], self.sd[:0]
        return GroupedFit(self._rows.emptied(), Layout(grouping, tiles), fits, moments, failed)

    def _each(self, member: Callable[..., Any], *per_tile: Any) -> Iterator[Any]:
        """`member(fit, *own)` for each tile's fit, and its own part of each argument."""
        self._rows.require_data("That result")
        results = map(member, map(self._whole, range(len(self._fits))), *per_tile, strict=True)
        return self._layout.with_progress(map(jax.device_get, results))

    def _per_row(self, member: Callable[..., Any], *per_tile: Any) -> Any:
        return self._layout.to_rows(self._each(member, *per_tile))

    def _per_group(self, member: Callable[..., Any], *per_tile: Any) -> Any:
        return self._layout.to_groups(self._each(member, *per_tile))

    def _tiled(self, name: str, values: ArrayLike) -> Iterable[np.ndarray]:
        """Values that broadcast to the rows, as tiles with 0 in the padding."""
        self.data.require_aligned(**{name: values})
        given, shape = as_float(name, values, self.data.dtype), self.mean.shape
        if given.ndim:  # a scalar is spread on the host, which compiles nothing
            given = broadcast(name, given, shape, "Give a scalar, or one value per row.")
        column = self._layout.arranged(np.broadcast_to(given, shape))
        return (tile.gather(column) for tile in self._layout.tiles)

    def _keys(self, key: Array) -> list[Array]:
        return [jax.random.fold_in(key, number) for number in range(len(self._fits))]


def require_rows(data: Any) -> None:
    """Refuse an observation that is a batch, and not the rows of one table."""
    if isinstance(data, Observation) and len(data.shape) != 1:
        raise ValueError(
            f"`data` has shape {data.shape}, but a long table has one unit per row. Give flat "
            "columns. If each row is a dataset already, use `fit`."
        )
