"""Whether one dataset's residuals reject its fitted prior, and what to try instead."""

from typing import NamedTuple

import numpy as np

from jaxeb.core.status import Status
from jaxeb.diagnostics.normality import (
    FEWEST,
    Misfit,
    centre_misfit,
    effective_size,
    goes_with,
    shape_misfit,
    spread_misfit,
)
from jaxeb.diagnostics.residuals import Residuals, one_per_unit
from jaxeb.fitting.state import FitState
from jaxeb.model.terms import COEFFICIENTS

_UNITS_ON_GRID = 5000  # more would detect the small error that is left between a grid's points


class Verdict(NamedTuple):
    """What the residuals' tests found.

    Attributes:
        shape: How the residuals' shape is wrong, if it is.
        instead: The name of the prior to try for that.
        given: How their centre or spread is wrong, by the given field that is to blame.
    """

    shape: Misfit | None
    instead: str | None
    given: dict[str, Misfit]


def has_prior(fit: FitState) -> bool:
    """Whether one dataset's units were pooled at all."""
    return bool(fit._learned.pooled) and int(fit.status) != Status.INVALID_INPUT


def has_clusters(fit: FitState) -> bool:
    """Whether the units share clusters' effects, so that their residuals are not independent."""
    return "cluster_variance" in fit.prior.given


def residuals_of(fit: FitState) -> Residuals | None:
    """One dataset's residuals, if it has a prior for scalar θ and a unit to compare with it."""
    if fit.data.event_ndim or not has_prior(fit) or has_clusters(fit):
        return None
    units = fit._units.without_rounding()
    if not len(one_per_unit(units)):
        return None
    return Residuals.of(units, fit.prior, _fields(fit)[0] if fit._training is None else [])


def is_checkable(fit: FitState) -> bool:
    """Whether a misfit could be blamed on the prior.

    New units would also show the error in the prior's fields, and a user's own likelihood has no
    exact residuals. The default prior has made its own checks.
    """
    few = fit.data.shape[-1] < FEWEST and fit._units.weights is None
    if fit._training is not None or not fit.data.has_threshold or few:
        return False
    fitted = int(fit.status) in (Status.OK, Status.BOUNDARY)
    return fitted and not fit.prior.judges_trend


def is_testable(fit: FitState) -> bool:
    """Whether another shape could mend one. A nonparametric prior has the data's own shape."""
    return is_checkable(fit) and not fit._learned.requested.learns_shape


def follows_precision(fit: FitState, residuals: Residuals) -> bool:
    """Whether the residuals' centre or size goes with precision, in a fit with no such trend."""
    if not fit.data.has_precision or "trend_coef" in fit.prior.given:
        return False
    z, precision = residuals.z, np.asarray(residuals.model.data.log_precision)[residuals.kept]
    if len(z) < FEWEST or np.ptp(precision) < 1e-4:
        return False
    # A wrong shape also makes the precise units' residuals differ in size from the others'.
    has_shape = is_testable(fit) and not shape_misfit(z, residuals.used_up)
    return goes_with(z, precision) or (has_shape and goes_with(np.abs(z), precision))


def verdict_on(fit: FitState, residuals: Residuals) -> Verdict | None:
    """The findings for a testable fit, or None if its residuals can't be judged."""
    z, model = residuals.z, residuals.model
    fractional = model.count_size is not None and np.any(np.asarray(model.data._first) % 1)
    if effective_size(z, residuals.used_up) < FEWEST or fractional:
        return None

    with np.errstate(all="ignore"):
        # No prior makes the data closer together than their own noise.
        cramped = int(fit.status) == Status.BOUNDARY and z.std() < 0.9
        shape = None if cramped else shape_misfit(z, residuals.used_up)
        if shape is Misfit.LUMPY and _grid_is_to_blame(fit, residuals):
            shape = None
        centre, spread = centre_misfit(z), spread_misfit(z, residuals.used_up)
    estimated, names = _fields(fit)
    blame = {fit.prior.centre_name: centre, fit.prior.spread_name: spread}
    given = {
        name: misfit
        for name in names
        if (misfit := blame.get(name, None if estimated else centre or spread))
    }

    only_tails = shape is Misfit.HEAVY and not fit._learned.requested.learns_tails
    instead = fit.data.heavy_tailed_prior if only_tails else "NonparametricPrior"
    return Verdict(shape, shape and instead, given)


def _grid_is_to_blame(fit: FitState, residuals: Residuals) -> bool:
    """Whether short tails may only show the gaps in a grid, which cost the estimates nothing."""
    estimated = _fields(fit)[0]
    if "weights" not in estimated or (between := fit.prior.off_grid()) is None:
        return False
    others = Residuals.of(fit._units.without_rounding(), between, estimated)
    return any(not shape_misfit(x.z, x.used_up, _UNITS_ON_GRID) for x in (residuals, others))


def _fields(fit: FitState) -> tuple[list[str], list[str]]:
    """The prior's fields that were estimated, and those that could have been but were given."""
    fields, terms = fit.prior.fields(), fit._learned.terms
    names = [name for name in fit.prior.given if fields[name].estimated or name in COEFFICIENTS]
    given = [*fit._learned.requested.given, *(terms.given if terms else [])]
    estimated = [name for name in names if name not in given]
    return estimated, [name for name in names if name not in estimated]
