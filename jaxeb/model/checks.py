"""What one dataset and its prior must satisfy together."""

import jax.numpy as jnp

from jaxeb.core.checks import Check
from jaxeb.model.predictor import Design, scale_side, without_last_column
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.runtime.batching import over_datasets


def all_checks(units: Units, prior: Prior) -> list[Check]:
    """Everything that one dataset and its prior must satisfy."""
    inner, seen, _ = prior.separated(units.cleaned(jnp.array(True)).for_learning())
    return [*units.checks(), *prior.checks(), *inner.checks_on(seen), *_term_checks(inner, seen)]


def _term_checks(prior: Prior, units: Units) -> list[Check]:
    """Require that the units can tell the estimated terms apart."""
    checks, fixed = [], prior.fixed_parts()
    sides = {"covariates": units, "scale_covariates": scale_side(units)}
    for (name, side), is_fixed in zip(sides.items(), fixed, strict=True):
        if prior._trend == "auto":  # a trend that the units can't show is just left out
            side = without_last_column(side)
        if side.covariates is not None:
            design = Design(jnp.zeros((), units.data.dtype) if is_fixed else None, None)
            checks.append(design.rank_check(side, name, prior._trend == "on"))
    if units.clusters is not None:
        estimated = not fixed[0], prior.cluster_variance is None, not fixed[1]
        checks += units.clusters.checks_on(units.weighting, estimated)
    return checks


def batched_checks(units: Units, prior: Prior) -> list[Check]:
    """`all_checks` for a batch."""
    return over_datasets(all_checks, units.data.shape[:-1], units, prior)
