"""Learning a prior that is a finite mixture."""

from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.status import Status, status_of
from jaxeb.families.laplace.learner import LaplaceLearner
from jaxeb.families.mixture.fitted import FittedMixture
from jaxeb.families.mixture.objective import (
    MixtureObjective,
    location_error,
)
from jaxeb.families.mixture.outliers import OutlierTail
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.mixture.regression import Regression
from jaxeb.families.mixture.rough_fit import rough_fit
from jaxeb.families.mixture.scoring import learn_terms
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.model.coordinates import Coordinates
from jaxeb.model.learner import FittedPrior, Learner, Options
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.runtime.blocks import one_at_a_time

_FEWEST_UNITS = {"map": 4, "ml": 2}


class MixtureLearner(Learner):
    """Chooses the grid, and has the prior find its own peak."""

    merges: ClassVar[bool] = True

    def searches(self, prior: MixturePrior, units: Units, method: str) -> bool:
        return bool(prior.unknown) and not prior.has_own_solver

    def learn(
        self, prior: MixturePrior, units: Units, method: str, options: Options
    ) -> tuple[FittedPrior, MixturePrior, Array]:
        learn_shape = partial(_learn_shape, method, options.optimizer)
        if units.clusters is not None:
            learned = _with_clusters(learn_shape, prior, units, options)
        elif units.covariates is None and units.scale_covariates is None:
            learned = learn_shape(prior, units)
        else:
            learned = learn_terms(learn_shape, prior, units)
        filled = learned.prior.for_users()
        one_point = bool(prior.unknown) and _is_one_point(filled, learned.coordinates.unit)
        status = status_of(~learned.pooled, learned.converged, one_point)
        if learned.regression is not None:
            filled = learned.regression.filled(filled, units)
        return learned._replace(converged=None), filled, status


def _learn_shape(method: str, optimizer: Any, prior: MixturePrior, units: Units) -> FittedMixture:
    """Learn the prior's own fields, from units whose shifts and scales are known."""
    unknown, centre, rough = prior.unknown, None, None
    if unknown and (prior.is_centred_by_rule or units.scale_offset is not None):
        rough = rough_fit(units)
        given = prior.fixed_parts()[0] and "_pivot" not in prior.fields()
        centre = prior.pivot(units.data.link) + 0 * rough.centre if given else rough.centre
    pilot, yes = PilotEstimates.of(units, prior.on_grid, centre), jnp.array(True)
    gridded = prior.gridded(units, pilot)
    if not unknown:
        coordinates = Coordinates.of(gridded, units, jnp.zeros_like(pilot.count), pilot.typical_se)
        return FittedMixture(
            yes, coordinates, jnp.zeros(0, units.data.dtype), method, converged=yes
        )

    origin = centre if prior.is_centred_by_rule and centre is not None else pilot.densest()
    tail = OutlierTail.of(pilot, origin) if method == "map" else None
    if tail is not None and not prior.spans_the_data:
        gridded = gridded.with_outliers(tail)
    coordinates = Coordinates.of(gridded, units, origin, pilot.typical_se)
    objective = MixtureObjective.of(coordinates, units, pilot, method)
    search = lambda objective: objective.coordinates.prior.find_peak(objective, optimizer)
    peak = one_at_a_time(search, lax.stop_gradient(objective))
    x = implicit_maximum(_value, peak.x, objective, peak.free)

    error = location_error(coordinates.filled(x), objective) if "mean" in unknown else None
    if rough is not None and prior.is_centred_by_rule and not prior.fixed_parts()[0]:
        error = (rough.sd / coordinates.unit) ** 2
    return FittedMixture(
        pilot.count >= _FEWEST_UNITS[method],
        coordinates,
        x,
        method,
        error,
        outliers=None if tail is None else jnp.stack(tail),
        converged=peak.converged,
    )


def _with_clusters(
    learn_shape: Any, prior: MixturePrior, units: Units, options: Options
) -> FittedMixture:
    """A normal prior's fit places each unit from the others. The shape is learned around that."""
    normal = NormalPrior()._replace(cluster_variance=prior.cluster_variance)
    pilot, _, status = LaplaceLearner().learn(
        normal, units, "pilot", options._replace(optimizer=None)
    )
    regression = Regression.after(pilot, units, prior.fixed_parts())
    learned = learn_shape(prior, regression.moved(units))
    return learned._replace(
        pooled=learned.pooled & pilot.pooled,
        converged=learned.converged & (status != Status.NOT_CONVERGED),
        regression=regression,
    )


def _value(x: Array, objective: MixtureObjective) -> Array:
    return objective.value(x)


def _is_one_point(prior: MixturePrior, unit: Array) -> Array:
    components, used = prior.components(unit), prior.proportions() > 0
    ends = [jnp.max(jnp.where(used, side * components.points, -jnp.inf)) for side in (-1, 1)]
    spread = (
        0 if components.variances is None else jnp.max(jnp.where(used, components.variances, 0))
    )
    return (-ends[0] == ends[1]) & (spread == 0)
