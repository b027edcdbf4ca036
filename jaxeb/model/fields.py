"""Declaring a prior's field. Its checks, its place in a search and its limits follow from that."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxeb.distributions.links import LINKS


class Values(NamedTuple):
    """The values that a field may be given, and what to tell a user who gives another."""

    allows: Callable[[Array], Array]
    message: str


_OR_ESTIMATED = "Leave it as None to have it estimated."
FINITE = Values(jnp.isfinite, f"it must be finite. {_OR_ESTIMATED}")
SPREAD = Values(lambda x: x >= 0, f"it must be 0 or more. {_OR_ESTIMATED}")
NOT_NEGATIVE = Values(lambda x: (x >= 0) & (x < jnp.inf), "it must be finite and 0 or more.")
POSITIVE = Values(lambda x: (x > 0) & (x < jnp.inf), "it must be positive and finite.")
SHARE = Values(lambda x: (x >= 0) & (x <= 1), "it must be from 0 to 1.")


def inside(domain: str) -> Values:
    """The values strictly inside "real", "positive" or "probability"."""
    link = LINKS[domain]
    allows = lambda x: (x > link.lowest) & (x < link.highest)
    return Values(allows, f'it is outside the domain "{domain}".')


class Axis(NamedTuple):
    """A coordinate of order 1, along which a search moves a field.

    Attributes:
        to_field: Gives the field from the coordinate and the `Coordinates` that hold it.
        least_precision: That of the vaguest belief about the coordinate.
    """

    to_field: Callable[[Array, Any], Array]
    lower: float = -math.inf
    upper: float = math.inf
    least_precision: float = 0.0


LOCATION_AXIS = Axis(lambda x, frame: frame.origin + frame.unit * x, least_precision=1e-12)
VARIANCE_AXIS = Axis(lambda x, frame: frame.unit * (frame.unit * jnp.expm1(x)), 0, 70, 1e-2)
SHARE_AXIS = Axis(lambda x, frame: x, 0, 1, 12)


class Field(NamedTuple):
    """One of a prior's array fields.

    Attributes:
        values: None if the prior checks it itself.
        domain: Without an `axis`, a search moves the field along this domain's link.
        ndim: The axes that it has in one dataset.
        length: For a vector as long as a grid or a basis, the prior's setting that gives that.
        estimated: Whether it is estimated if left as None, and not chosen by rule.
    """

    values: Values | None = FINITE
    domain: str = "real"
    axis: Axis | None = None
    ndim: int = 0
    length: str | None = None
    estimated: bool = True

    @property
    def search_axis(self) -> Axis:
        """`axis`, or the domain's link."""
        return self.axis or Axis(lambda x, frame: LINKS[self.domain].inverse(x))


def declared(values: Values | None = FINITE, **options: Any) -> Any:
    """Declare a field of a prior, with the attributes of `Field`."""
    return dataclasses.field(metadata={"field": Field(values, **options)})


def remembered_by_fit(ndim: int = 0) -> Any:
    """Declare a private field, which a fit fills in beside the public ones."""
    field = Field(None, ndim=ndim, estimated=False)
    return dataclasses.field(default=None, init=False, kw_only=True, metadata={"field": field})


def term(values: Values = FINITE, ndim: int = 0) -> Any:
    """Declare a field that is estimated only if the fit has the term that it belongs to."""
    field = Field(values, ndim=ndim, estimated=False)
    return dataclasses.field(default=None, kw_only=True, metadata={"field": field})
