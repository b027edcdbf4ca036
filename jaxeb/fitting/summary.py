"""The estimated fields of a prior as named rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxeb.model.learner import Intervals
from jaxeb.model.prior import Prior
from jaxeb.model.terms import TERM_FIELDS
from jaxeb.model.units import Units

ONE_SD = 0.6826894921370859
"""The probability that a normal variable is within one sd of its mean."""

TRENDS = ("trend_coef", "scale_trend_coef")


def entry_names(field: str, shape: tuple[int, ...], units: Units) -> Iterator[tuple[str, Any]]:
    """A name for each entry of a field with this shape, and the entry's index."""
    named = {"coef": units.names, "scale_coef": units.scale_names}
    names = (named | {"cluster_variance": units.level_names}).get(field, units.data._columns)
    for index in np.ndindex(shape):
        parts = [names[i] if names else str(i) for i in index]
        yield parts[0] if names and field == "coef" else "_".join((field, *parts)), index


def has_rows(prior: Prior) -> bool:
    """Whether a filled-in prior has any field that could be reported."""
    fields = prior.fields()
    scalar = lambda name: fields[name].estimated and not fields[name].length
    return any(scalar(name) or name in (*TERM_FIELDS, prior.centre_name) for name in prior.given)


def summary_rows(
    prior: Prior, units: Units, batch_ndim: int, wide: Intervals, narrow: Intervals
) -> dict[str, np.ndarray]:
    """What `Fit.summary` returns, from the wanted intervals and from those of `ONE_SD`."""
    names, rows = [], []
    for field in filter(wide.__contains__, prior.given):
        # Where all the units are equally precise, there is no trend to speak of.
        is_idle = field in TRENDS and not np.asarray(prior.given["_precisions"])[..., 1:].any()
        if prior.fields()[field].length or is_idle:
            continue
        (estimate, lower, upper), (_, below, above) = (
            map(np.asarray, x[field]) for x in (wide, narrow)
        )
        for name, index in entry_names(field, estimate.shape[batch_ndim:], units):
            names.append(name)
            rows.append([x[..., *index] for x in (estimate, (above - below) / 2, lower, upper)])
    empty = np.zeros((0, 4, *units.data.shape[:batch_ndim]), units.data.dtype)
    columns = np.moveaxis(np.array(rows) if rows else empty, 0, -1)
    return {
        "name": np.array(names, object),
        **dict(zip(("estimate", "sd", "lower", "upper"), columns, strict=True)),
    }
