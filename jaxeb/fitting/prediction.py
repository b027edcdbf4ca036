"""Checking new units against the ones that a prior was learned from."""

from typing import Any

import jax
import numpy as np

from jaxeb.core.arrays import ArrayLike, shape_of
from jaxeb.core.frames import as_row, column_names, require_same_columns
from jaxeb.model.clusters import ClusterLabels, columns_of
from jaxeb.model.units import PREDICTORS, Units
from jaxeb.observations.base import Observation


def new_units(old: Units, data: Observation | None, **arguments: Any) -> Units:
    """The arguments of `predict` as units, refused unless they match the fitted ones."""
    for name in PREDICTORS:
        before, now = getattr(old, name), arguments[name]
        if before is not None and now is None:
            raise ValueError(f"The fit used `{name}`, so `predict` needs the new units' `{name}`.")
        if name.endswith("covariates") and now is not None:
            arguments[name] = _like_the_fitted(name, now, old)
    if old.scale_offset is None and arguments["scale_offset"] is not None:
        raise ValueError("The fit had no `scale_offset`, so `predict` can't use one.")
    known = _known_labels(old, arguments["clusters"])

    dtype, batch = old.data.dtype, old.data.shape[:-1]
    if data is None:
        data = unseen(old.data, _count(arguments))
    if type(data) is not type(old.data):
        raise ValueError(
            f"`data` is a {type(data).__name__}; the fit is for {type(old.data).__name__}."
        )
    if data.shape[:-1] != batch:
        raise ValueError(
            f"`data` has shape {data.shape}, but the fit has batch shape {batch}. "
            "Put each dataset's new units along the last axis."
        )
    if data.event_ndim and arguments["offset"] is not None:
        raise ValueError("`offset` is for scalar θ. Subtract it from `y`, and add it back after.")
    if data.event_ndim and data.raw.shape[-1] != old.data.raw.shape[-1]:
        raise ValueError(
            f"`data` has {data.raw.shape[-1]} coordinates but the fit had {old.data.raw.shape[-1]}."
        )
    require_same_columns("y", data._columns, old.data._columns)
    converted = jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(dtype)), data)
    converted = converted._replace(_labels=data._labels, _columns=old.data._columns)
    units = Units.of(converted, known, **arguments)
    return units._replace(
        names=old.names, scale_names=old.scale_names, fresh=old.clusters is not None
    )


def _known_labels(old: Units, clusters: Any) -> ClusterLabels | None:
    if clusters is None:
        return None
    if old.clusters is None:
        raise ValueError("The fit had no `clusters`, so `predict` can't use any. Refit with them.")
    if old.clusters.coded and old.cluster_labels is None:
        raise ValueError(
            "The fit has lost its clusters' labels in a transformation. Fit with integer labels."
        )
    return old.cluster_labels or (None,) * old.clusters.levels


def _like_the_fitted(name: str, covariates: Any, old: Units) -> ArrayLike:
    """Require the same columns as before. A vector with a value for each is one unit's row."""
    if (before := getattr(old, name)) is None:
        raise ValueError(f"The fit had no `{name}`, so `predict` can't use any. Refit with them.")
    shape, width = shape_of(name, covariates), before.shape[-1]
    if width > 1 and shape == (width,):
        covariates, shape = as_row(covariates), (1, width)
    names = old.names if name == "covariates" else old.scale_names
    require_same_columns(name, column_names(covariates), names)
    if (columns := shape[-1] if len(shape) > 1 else 1) != width:
        raise ValueError(
            f"`{name}` has {columns} columns but the fit had {width}. "
            f"Give a row per new unit, (..., m, {width})."
        )
    return covariates


def _count(arguments: dict[str, Any]) -> int:
    """How many units the covariates, offsets or clusters describe."""
    counts = [1]
    for name in PREDICTORS:
        if arguments[name] is not None:
            shape = shape_of(name, arguments[name])
            counts += shape[-2:][:1] if name.endswith("covariates") else shape[-1:]
    if arguments["clusters"] is not None:
        first = columns_of(arguments["clusters"])[0]
        counts += first.shape[-1:] if hasattr(first, "shape") else [len(first)]
    return next((count for count in counts if count != 1), 1)


def unseen(like: Observation, count: int) -> Observation:
    """That many unobserved units of the same kind."""
    axis = len(like.shape) - 1
    ones = jax.tree.map(
        lambda x: np.ones((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype), like
    )
    return jax.device_put(ones._replace(_mask=np.zeros(ones.shape, like.dtype)))
