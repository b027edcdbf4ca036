"""Whether one dataset's residuals reject its fitted prior, and what to try instead."""

from typing import NamedTuple

import numpy as np

from jaxeb.core.status import Status
from jaxeb.diagnostics.normality import (
    FEWEST,
    Misfit,
    centre_misfit,
    effective_size,
    shape_misfit,
    spread_misfit,
)
from jaxeb.diagnostics.residuals import Residuals
from jaxeb.families.mixture.nonparametric import NonparametricPrior
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.mixture.scale import ScaleMixturePrior
from jaxeb.fitting.state import FitState
from jaxeb.observations.normal import Normal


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


def residuals_of(fit: FitState) -> Residuals | None:
    """One dataset's residuals, if it has a prior for scalar θ and a unit to compare with it."""
    if fit.data.event_ndim or not has_prior(fit) or not np.asarray(fit.data.used_in_fit).any():
        return None
    estimated = _fields(fit)[0] if fit._training is None else []
    units = fit._units._replace(data=fit.data.without_rounding(fit._units.offset))
    return Residuals.of(units, fit.prior, estimated)


def is_testable(fit: FitState) -> bool:
    """Whether a misfit could be blamed on the prior, and another prior could mend it.

    New units would also show the error in the prior's fields, and a user's own likelihood has no
    exact residuals. A nonparametric prior already has whatever shape the data ask for.
    """
    if fit._training is not None or fit.data.is_custom or fit.data.shape[-1] < FEWEST:
        return False
    free_form = isinstance(fit.prior, NonparametricPrior) and "weights" in _fields(fit)[0]
    return int(fit.status) in (Status.OK, Status.BOUNDARY) and not free_form


def verdict_on(fit: FitState, residuals: Residuals) -> Verdict | None:
    """The findings for a testable fit, or None if its residuals can't be judged."""
    z, model = residuals.z, residuals.model
    fractional = model.per_unit is not None and np.any(np.asarray(model.data._first) % 1)
    if effective_size(z, residuals.used_up) < FEWEST or fractional:
        return None

    with np.errstate(all="ignore"):
        # No prior makes the data closer together than their own noise.
        cramped = int(fit.status) == Status.BOUNDARY and z.std() < 0.9
        shape = None if cramped else shape_misfit(z, residuals.used_up)
        centre, spread = centre_misfit(z), spread_misfit(z, residuals.used_up)
    estimated, names = _fields(fit)
    blame = {fit.prior.centre_name: centre, getattr(fit.prior, "spread_name", None): spread}
    given = {
        name: misfit
        for name in names
        if (misfit := blame.get(name, None if estimated else centre or spread))
    }

    symmetric = shape is Misfit.HEAVY and isinstance(fit.data, Normal)
    tried = isinstance(fit.prior, ScaleMixturePrior) and "weights" in estimated
    instead = ScaleMixturePrior if symmetric and not tried else NonparametricPrior
    return Verdict(shape, shape and instead.__name__, given)


def _fields(fit: FitState) -> tuple[list[str], list[str]]:
    """The prior's fields that were estimated, and those that could have been but were given."""
    asked = getattr(fit._learned, "coordinates", fit._learned).prior  # type: ignore[union-attr]
    names = asked.estimable if isinstance(asked, MixturePrior) else fit.prior.given
    public = [name for name in names if name[0] != "_"]
    estimated = [name for name in public if getattr(asked, name) is None]
    return estimated, [name for name in public if name not in estimated]
