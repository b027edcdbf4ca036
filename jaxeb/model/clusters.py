"""Which clusters each unit belongs to, as integer codes."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import broadcast
from jaxeb.core.checks import Check
from jaxeb.core.grouping import group_rows
from jaxeb.core.labels import Index, as_list
from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced, rearranged

type ClusterLabels = tuple[np.ndarray | None, ...]
"""For each level, the label of each code; None where the labels are their own codes."""

UNUSED = np.iinfo(np.int32).max
"""Fills up a sorted list of codes."""

_MOST_LEVELS = 8


class Clusters(Pytree, stored_as="clusters"):
    """Nested clusters, outermost first.

    Attributes:
        codes: Of shape `(..., k, levels)`.
        capacity: No dataset has more clusters at any level.
        coded: Whether any level's labels differ from its codes.
    """

    codes: Array
    capacity: int = static()
    coded: bool = static()

    @classmethod
    def of(
        cls, clusters: Any, data: Observation, known: ClusterLabels | None = None
    ) -> tuple[Self, ClusterLabels]:
        """Convert the user's argument. Labels that are `known` keep their codes."""
        columns = columns_of(clusters)
        if not 0 < len(columns) <= _MOST_LEVELS:
            raise ValueError(
                f"`clusters` has {len(columns)} columns; the limit is {_MOST_LEVELS}. Give one "
                "column of labels, or a list of nested columns, outermost first."
            )
        if known is not None and len(known) != len(columns):
            raise ValueError(f"`clusters` has {len(columns)} levels but the fit had {len(known)}.")
        for column in columns:
            data.require_aligned(clusters=column)
        found = [
            _encoded(column, old)
            for column, old in zip(columns, known or [None] * len(columns), strict=True)
        ]
        labels, most = tuple(labels for _, labels in found), data.shape[-1]
        if not is_traced(innermost := found[-1][0]):
            most = min(1 << (len(np.unique(innermost)) - 1).bit_length(), most)
        remedy = "Give one label per unit."
        codes = [broadcast("clusters", jax.device_put(x), data.shape, remedy) for x, _ in found]
        coded = any(level is not None for level in labels)
        stacked = rearranged(lambda xp, *x: xp.stack(x, axis=-1), *codes, size=codes[0].size)
        return cls(stacked, max(most, 1), coded), labels

    @property
    def levels(self) -> int:
        """How deeply they are nested."""
        return self.codes.shape[-1]

    def distinct(self, used: Array) -> Array:
        """Each level's sorted codes among one dataset's `used` units: `(levels, capacity)`."""
        size = self.capacity
        unique = lambda codes: jnp.unique(codes, size=size, fill_value=UNUSED)
        return jax.vmap(unique)(jnp.where(used, self.codes.T, UNUSED))

    def places(self, distinct: Array) -> tuple[Array, Array]:
        """Where each unit's clusters are among those, and whether they are there at all."""
        places = jax.vmap(jnp.searchsorted)(distinct, self.codes.T)
        places = jnp.minimum(places, distinct.shape[1] - 1)
        return places, jnp.take_along_axis(distinct, places, axis=1) == self.codes.T

    def parents(self, used: Array, places: Array) -> Array:
        """For each level but the first, the place of each cluster's parent."""
        none = jnp.zeros(self.capacity, places.dtype)
        parent = lambda outer, inner: none.at[inner].max(jnp.where(used, outer, 0))
        return jax.vmap(parent)(places[:-1], places[1:])

    def checks_on(self, weighting: Weighting, estimated: tuple[bool, bool, bool]) -> list[Check]:
        """Require that one dataset's clusters are nested, and that each level shows in the data.

        `estimated` says which of the intercept, the clusters' variances and the spread are.
        """
        used = weighting.used
        distinct = self.distinct(used)
        places, found = self.places(distinct)
        parents = jnp.take_along_axis(self.parents(used, places), places[1:], axis=1)
        crossed = (
            "a cluster lies in two clusters of the level before it, so the labels are crossed or "
            "out of order. Put the outermost column first. If the labels start again in each "
            "outer cluster, join the outer label to them."
        )
        nested = ~used | found.all(axis=0) & (parents == places[:-1]).all(axis=0)
        checks = [Check("clusters", nested.all(), crossed)]
        intercept, variances, spread = estimated
        if not variances:
            return checks
        counts, count = jnp.sum(distinct < UNUSED, axis=1), weighting.count(jnp.float32)
        alike = {
            "the outermost level has one cluster, which can't be told from the prior's mean. Drop "
            "that level.": intercept & (counts[0] == 1),
            "two levels have the same clusters, so their variances can't be told apart. Drop "
            "one.": jnp.any(counts[1:] == counts[:-1]),
            "every cluster of the innermost level has one unit, so it can't be told from the "
            "units. Drop that level.": spread & (counts[-1] >= count),
        }
        return checks + [Check("clusters", ~x | (count < 4), text) for text, x in alike.items()]


def columns_of(clusters: Any) -> list[Any]:
    """A column for each level, from one column, a list of them, or a data frame."""
    if hasattr(clusters, "columns"):
        return [clusters[name] for name in clusters.columns]
    listed = isinstance(clusters, list | tuple)
    if listed and (not clusters or isinstance(clusters[0], list) or _has_axes(clusters[0])):
        return list(clusters)
    return [clusters]


def _has_axes(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _encoded(column: Any, known: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
    """One level's codes, and their labels."""
    if is_traced(column):
        if known is not None:
            raise ValueError("`clusters` is traced, so the fit's labels must have been integers.")
        column = jnp.asarray(column)
        return jnp.where(column >= 0, column, -1).astype(jnp.int32), None
    is_table = isinstance(column, np.ndarray | Array) and column.ndim > 1
    shape = column.shape if is_table else (-1,)
    try:
        grouping = group_rows(np.ravel(column) if is_table else column)
    except ValueError as error:
        raise ValueError(str(error).replace("`groups", "`clusters")) from None
    labels, numbers = grouping.labels, grouping.numbers().reshape(shape).astype(np.int32)
    if known is not None:
        return _continued(known, labels, numbers)
    whole = labels.dtype.kind in "iuf" and np.all((labels >= 0) & (labels < UNUSED))
    if whole and not np.any(labels % 1):
        return labels.astype(np.int32)[numbers], None
    return numbers, labels


def _continued(
    known: np.ndarray, labels: np.ndarray, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Codes under which the `known` labels come first."""
    index, new = Index(known), list[Any]()

    def code(label: Any) -> int:
        if (found := index.find(label)) is None:
            new.append(label)
            return len(known) + len(new) - 1
        return found

    codes = np.array([code(label) for label in as_list(labels)], np.int32)
    return codes[numbers], _objects([*as_list(known), *new])


def _objects(labels: Sequence[Any]) -> np.ndarray:
    return np.fromiter(labels, object, len(labels))


def cluster_table(
    codes: np.ndarray, *columns: np.ndarray, labels: np.ndarray | None
) -> dict[str, np.ndarray]:
    """What `Fit.cluster_effects` returns, given results that are filled up with `UNUSED`."""
    rows = np.max(np.sum(codes < UNUSED, axis=-1), initial=0)
    codes = codes[..., :rows]
    used = codes < UNUSED
    label = np.where(used, codes, -1) if labels is None else labels[np.where(used, codes, 0)]
    values = (np.where(used, column[..., :rows], np.nan) for column in columns)
    return {"label": label, **dict(zip(("estimate", "sd", "lower", "upper"), values, strict=True))}
