"""The outcome of fitting one dataset."""

import enum


class Status(enum.IntEnum):
    """What happened to one dataset. Compare it with `fit.status`, which holds one per dataset.

    Attributes:
        OK: The fit succeeded.
        BOUNDARY: The spread was estimated as exactly 0, so the units are pooled completely.
        TOO_FEW_UNITS: The prior can't be learned, so the raw estimates are returned.
        NOT_CONVERGED: The optimiser or the quadrature stopped short of its tolerance.
        INVALID_INPUT: Bad values arrived under a transformation, and the results are NaN.
    """

    OK = 0
    BOUNDARY = 1
    TOO_FEW_UNITS = 2
    NOT_CONVERGED = 3
    INVALID_INPUT = 4
