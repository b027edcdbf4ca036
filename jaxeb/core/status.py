"""The outcome of fitting one dataset."""

import enum

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """What happened to one dataset. Compare it with `fit.status`, which holds one per dataset.

    Attributes:
        OK: The fit succeeded.
        BOUNDARY: An estimate is at the end of its range. A spread of 0 pools the units completely.
        TOO_FEW_UNITS: The prior can't be learned, so the raw estimates are returned.
        NOT_CONVERGED: The optimiser or the quadrature stopped short of its tolerance.
        INVALID_INPUT: Bad values arrived under a transformation, and the results are NaN.
    """

    OK = 0
    BOUNDARY = 1
    TOO_FEW_UNITS = 2
    NOT_CONVERGED = 3
    INVALID_INPUT = 4


def status_of(too_few: Array | bool, converged: Array | bool, boundary: Array | bool) -> Array:
    """The status of a valid dataset."""
    return jnp.select(
        [too_few, jnp.logical_not(converged), boundary],
        [Status.TOO_FEW_UNITS, Status.NOT_CONVERGED, Status.BOUNDARY],
        Status.OK,
    ).astype(jnp.int32)
