"""`fit_groups`: lay a long table out in tiles, and fit each as a batch."""

import itertools
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.grouping import group_rows
from jaxeb.core.status import Status
from jaxeb.fitting.fit import fit_quietly, model_for, resolve_options
from jaxeb.fitting.long import is_long
from jaxeb.fitting.result import Fit
from jaxeb.groups.failures import causes, warn_of
from jaxeb.groups.layout import Layout, Tile, plan
from jaxeb.groups.result import GroupedFit, require_rows
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.optimise import Optimizer
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import CPU_OPTIONS
from jaxeb.runtime.threads import in_order


def fit_groups(
    data: Observation,
    prior: Prior | None = None,
    groups: Any = None,
    *,
    covariates: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    scale_covariates: ArrayLike | None = None,
    scale_offset: ArrayLike | None = None,
    precision_trend: bool | None = None,
    clusters: Any = None,
    weights: ArrayLike | None = None,
    method: str | None = None,
    hyperprior: Hyperprior | None = None,
    optimizer: Optimizer | None = None,
) -> GroupedFit:
    """Fit a long table, with one dataset per label. Each group learns its own prior.

    A group gets what `fit` gives its rows alone. One with too few units, even one row, gets its raw
    estimates and the status `TOO_FEW_UNITS`. This runs on the host, so not under `jit` or `grad`.

    Args:
        data: An observation with one unit per row, in any order.
        prior: As in `fit`. A given field is one value for all groups, or has a first axis with
            one per group, in the order of the sorted labels.
        groups: Each row's label: a pandas, polars or NumPy column or a list, of strings, numbers,
            dates or categories. A data frame of several columns gives labels that are tuples.
        covariates: Shape `(rows, q)`, or `(rows,)` for one. Each group has its own coefficients.
        offset: A known shift of each row's centre.
        scale_covariates: As in `fit`.
        scale_offset: As in `fit`.
        precision_trend: As in `fit`.
        clusters: As in `fit`. The same label in two groups means two clusters.
        weights: How many identical units each entry stands for.
        method: As in `fit`.
        hyperprior: As in `fit`.
        optimizer: As in `fit`.

    Returns:
        A `GroupedFit`, whose per-unit members are NumPy arrays in the rows' order.

    Raises:
        ValueError: For a missing label, and for shapes or settings that don't fit.

    Warns:
        RuntimeWarning: Naming the groups that can't be fitted, and why. The rest are unaffected.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.Normal([1.0, 9.0, 2.0, 3.0, 6.0], se=1.0)
        >>> fit = eb.fit_groups(data, eb.NormalPrior(), ["a", "b", "a", "a", "a"], method="reml")
        >>> fit.mean.round(2)
        array([1.43, 9.  , 2.21, 3.  , 5.36], dtype=float32)
        >>> fit.summary()["status"].tolist()
        ['OK', 'TOO_FEW_UNITS']
    """
    prior = model_for(data, prior).with_trend(precision_trend, data, clusters)
    if groups is None:
        raise ValueError("`fit_groups` needs `groups`: a label for each row.")
    columns: dict[str, Any] = {
        "covariates": covariates,
        "offset": offset,
        "scale_covariates": scale_covariates,
        "scale_offset": scale_offset,
        "weights": weights,
    }
    if is_traced(data, prior, columns, hyperprior):
        raise ValueError(
            "`fit_groups` runs on the host, so it can't be transformed. Pad the groups into a "
            "batch, mask the padding with `where=`, and call `fit`."
        )
    require_rows(data)
    rows, grouping = Units.of(data, **columns, clusters=clusters), group_rows(groups, data.shape[0])
    data.require_aligned(**columns, groups=groups)
    prior.require_columns_of(rows)
    per_group = _fields_per_group(prior, len(grouping.labels))
    layout = Layout(grouping, plan(grouping, np.arange(len(grouping.labels))))
    table = layout.arranged(rows)

    def arguments(tile: Tile) -> tuple[Any, ...]:
        units = tile.units(table)
        own = prior._replace(**{name: value[tile.lines] for name, value in per_group.items()})
        own = own.matched_to(units)
        name, density = resolve_options(units, own, method, hyperprior, optimizer)
        return units, own, density, name, optimizer, tile.lengths == 1

    def fit_tile(tile: Tile) -> Fit:
        fit = _compiled(*arguments(tile))
        fit.status.block_until_ready()
        return fit

    # A direct call uses every core by itself, and merges a long group's like units.
    is_direct = lambda tile: len(layout.tiles) == 1 or is_long(rows, prior, length=tile.shape[1])
    direct = lambda tile: fit_quietly(*arguments(tile))._replace(_units=None)
    short = [tile for tile in layout.tiles if not is_direct(tile)]
    results = itertools.chain(
        in_order(fit_tile, short, _compiled.trace(*arguments(short[0]))) if short else (),
        map(direct, layout.tiles[len(short) :]),
    )
    arriving, kept = itertools.tee(layout.with_progress(results))
    moments, fits = layout.to_rows((fit.mean, fit.sd) for fit in arriving), list(kept)
    failed: dict[int, str] = {}
    for tile, fit in zip(layout.tiles, fits, strict=True):
        # Not in `fit_tile`: finding the causes needs the threads that it occupies.
        if np.asarray(fit.status)[: len(tile.groups)].max() >= Status.NOT_CONVERGED:
            failed.update(causes(tile, fit.status, *arguments(tile)[:2]))
    result = GroupedFit(rows, layout, fits, moments, failed)
    warn_of(result.failures, len(result))
    return result


@partial(jax.jit, static_argnums=(3, 4), compiler_options=CPU_OPTIONS)
def _compiled(*arguments: Any) -> Fit:
    """One tile's fit, on one core. It leaves out the units, which the table holds already."""
    return fit_quietly(*arguments)._replace(_units=None)


def _fields_per_group(prior: Prior, groups: int) -> dict[str, np.ndarray]:
    """The given fields that have a value for each group."""
    fields = {}
    for name, value in prior.given.items():
        batch = prior.batch_shapes[name]
        if batch == (groups,):
            fields[name] = np.asarray(value)
        elif batch not in ((), (1,)):
            raise ValueError(
                f"The prior's `{name}` has shape {value.shape}. Give one value for all groups, or "
                f"one for each of the {groups:,} sorted labels. For a centre per row use `offset=`."
            )
    return fields
