"""Checking new units against the ones that a prior was learned from."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxeb.core.arrays import ArrayLike, shape_of
from jaxeb.core.frames import as_row, column_names, require_same_columns
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation


def new_units(
    old: Units,
    data: Observation | None,
    covariates: ArrayLike | None,
    offset: ArrayLike | None,
    weights: ArrayLike | None,
) -> Units:
    """The arguments of `predict` as units, refused unless they match the fitted ones."""
    for name, before, now in (
        ("covariates", old.covariates, covariates),
        ("offset", old.offset, offset),
    ):
        if before is not None and now is None:
            raise ValueError(f"The fit used `{name}`, so `predict` needs the new units' `{name}`.")
    if old.covariates is None and covariates is not None:
        raise ValueError(
            "The fit had no `covariates`, so `predict` can't use any. Refit with them."
        )
    if old.covariates is not None:
        covariates = _like_the_fitted(covariates, old)

    dtype, batch = old.data.dtype, old.data.shape[:-1]
    if data is None:
        data = _unseen(old.data, _count(covariates, offset))
    if type(data) is not type(old.data):
        raise ValueError(
            f"`data` is a {type(data).__name__}; the fit is for {type(old.data).__name__}."
        )
    if data.shape[:-1] != batch:
        raise ValueError(
            f"`data` has shape {data.shape}, but the fit has batch shape {batch}. "
            "Put each dataset's new units along the last axis."
        )
    if data.event_ndim and offset is not None:
        raise ValueError("`offset` is for scalar θ. Subtract it from `y`, and add it back after.")
    if data.event_ndim and data.raw.shape[-1] != old.data.raw.shape[-1]:
        raise ValueError(
            f"`data` has {data.raw.shape[-1]} coordinates but the fit had {old.data.raw.shape[-1]}."
        )
    require_same_columns("y", data._columns, old.data._columns)
    converted = jax.tree.map(lambda x: x.astype(dtype), data)
    converted = converted._replace(_labels=data._labels, _columns=old.data._columns)
    units = Units.of(converted, covariates, offset, weights)
    return units._replace(names=old.names)


def _like_the_fitted(covariates: Any, old: Units) -> ArrayLike:
    """Require the same columns as before. A vector with a value for each is one unit's row."""
    assert old.covariates is not None
    shape, width = shape_of("covariates", covariates), old.covariates.shape[-1]
    if width > 1 and shape == (width,):
        covariates, shape = as_row(covariates), (1, width)
    require_same_columns("covariates", column_names(covariates), old.names)
    if (columns := shape[-1] if len(shape) > 1 else 1) != width:
        raise ValueError(
            f"`covariates` has {columns} columns but the fit had {width}. "
            f"Give a row per new unit, (..., m, {width})."
        )
    return covariates


def _count(covariates: ArrayLike | None, offset: ArrayLike | None) -> int:
    """How many units the covariates or offsets describe."""
    if covariates is not None:
        shape = shape_of("covariates", covariates)
        return shape[-2:][0] if shape else 1
    shape = () if offset is None else shape_of("offset", offset)
    return shape[-1] if shape else 1


def _unseen(like: Observation, count: int) -> Observation:
    axis = len(like.shape) - 1
    ones = jax.tree.map(
        lambda x: jnp.ones((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype), like
    )
    return ones.only(jnp.zeros(ones.shape, bool))
