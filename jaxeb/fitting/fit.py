"""`fit`: check the arguments, batch, and hand each dataset to its prior's learner."""

import warnings
from functools import partial
from typing import Any

import numpy as np
lazy import optax

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import first_index, require
from jaxeb.core.functions import Function
from jaxeb.core.status import Status
from jaxeb.families.mixture.adaptive import AdaptivePrior
from jaxeb.fitting.learning import fit_all
from jaxeb.fitting.long import each_dataset, fit_long, is_long
from jaxeb.fitting.result import Fit
from jaxeb.model.checks import batched_checks
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.learner import learner_for
from jaxeb.model.prior import Prior
from jaxeb.model.terms import COEFFICIENTS
from jaxeb.model.units import Units
from jaxeb.numerics.optimise import Optimizer
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.sharding import gathered

CONVERGENCE_ADVICE = (
    "If you gave an `optimizer`, try the default. If you gave a `hyperprior`, it must be smooth, "
    "and integrable near 0."
)


def fit(
    data: Observation,
    prior: Prior | None = None,
    *,
    covariates: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    scale_covariates: ArrayLike | None = None,
    scale_offset: ArrayLike | None = None,
    precision_trend: bool | None = None,
    clusters: Any = None,
    weights: ArrayLike | None = None,
    method: str | None = None,
    hyperprior: Hyperprior | None = None,
    optimizer: Optimizer | None = None,
) -> Fit:
    """Learn a prior from all the units, and give each unit its posterior.

    Unit i's prior is centred at `link(mean) + covariates[i] · coef + offset[i]`, and stretched by
    `exp(scale_covariates[i] · scale_coef + scale_offset[i])`. Leading axes of the data are
    independent datasets. The function is compiled, and differentiable in every array. Under a
    mixture prior, a direct call on over 65,536 units merges like ones, which moves results by
    about 0.02 sd at most.

    Args:
        data: The observation, such as `Normal(y, se=se)`, of shape `(..., k)`.
        prior: The family of priors. Fields left as `None` are estimated. The default,
            `AdaptivePrior()`, takes whatever shape the data show.
        covariates: Shape `(..., k, q)`, or `(k,)` for one. They hold no constant column.
        offset: A known shift of each unit's centre, such as a network's prediction.
        scale_covariates: What the log of each unit's scale depends on, shaped as `covariates`.
        scale_offset: A known part of each unit's log scale, such as a network's prediction.
        precision_trend: Whether the centre and scale follow the log of `se`, `exposure` or
            `trials`. If `None`, `AdaptivePrior` decides from the data, and the others don't.
        clusters: A column of labels, or a list of nested columns, outermost first. Each cluster
            has a normal effect on its units' centres. Under `jit` the labels are integers.
        weights: How many identical units each entry stands for, as in a table of counts. It
            equals repeating the entry. One with a weight of 0 is estimated, but teaches nothing.
        method: `"bayes"` integrates over the spread. `"adm"` approximates that
            quickly. `"reml"`, `"ml"`, `"pm"` (Paule-Mandel) and `"dl"` (DerSimonian-Laird) plug an
            estimate in, and their intervals can be far too short. Those are `NormalPrior`'s
            methods; every prior lists its own in `methods`, the default first.
        hyperprior: For `"bayes"` and `"adm"`, a log density in the variance or dispersion.
            Wrap it in `jax.tree_util.Partial` to give it learnable parameters.
        optimizer: Any optax optimizer, in place of the safeguarded Newton step.

    Returns:
        A `Fit`. Under a transformation, a dataset with bad values gets NaN and the status
        `INVALID_INPUT`, and the other datasets are unaffected.

    Raises:
        ValueError: For shapes or settings that don't fit and, in a direct call, for bad values.

    Example:
        >>> import jaxeb as eb
        >>> schools = eb.datasets.eight_schools()
        >>> fit = eb.fit(eb.Normal(schools["y"], se=schools["se"]), eb.NormalPrior())
        >>> print(f"{fit.mean[0]:.1f} ± {fit.sd[0]:.1f}")
        14.6 ± 10.5
    """
    prior = model_for(data, prior).with_trend(precision_trend, data, clusters)
    units = Units.of(
        data,
        covariates=covariates,
        offset=offset,
        scale_covariates=scale_covariates,
        scale_offset=scale_offset,
        clusters=clusters,
        weights=weights,
    )
    prior = prior.matched_to(units)
    method, hyperprior = resolve_options(units, prior, method, hyperprior, optimizer)
    result = fit_quietly(units, prior, hyperprior, method, optimizer)
    if not is_traced(result.status, result.mean, result.prior):
        _report(units, prior, np.asarray(gathered(result.status)))
    return result


def model_for(data: Observation, prior: Prior | None) -> Prior:
    """The prior, or the default one. Refuse what is not an observation and a prior for it."""
    if not isinstance(data, Observation):
        raise ValueError("`data` must be an observation, such as `eb.Normal(y, se=se)`.")
    prior = AdaptivePrior() if prior is None else prior
    if not isinstance(prior, Prior):
        raise ValueError("`prior` must be an instance of a prior, such as `eb.NormalPrior()`.")
    prior = prior.suited_to(data)
    learner_for(Units(data), prior)
    return prior


def fit_quietly(
    units: Units,
    prior: Prior,
    hyperprior: Hyperprior | None,
    method: str,
    optimizer: Optimizer | None,
    lone: ArrayLike | None = None,
) -> Fit:
    """`fit` for a matched prior and resolved options. A failure shows only in `status`.

    `lone` flags the datasets that are one unit and padding. Nothing is estimated from those.
    """
    options: dict[str, Any] = {"hyperprior": hyperprior, "method": method, "optimizer": optimizer}
    own = units, prior, lone if prior.estimates_anything(units) else None
    mean, sd, status, filled, learned = (
        each_dataset(partial(fit_long, **options), *own)
        if is_long(units, prior, hyperprior)
        else fit_all(*own, **options)
    )
    filled = filled._replace(_columns=units.columns or prior._columns)
    return Fit(mean, sd, status, filled, method, learned, units)


def resolve_options(
    units: Units,
    prior: Prior,
    method: str | None,
    hyperprior: Hyperprior | None,
    optimizer: Optimizer | None,
) -> tuple[str, Hyperprior | None]:
    """Check the settings, and give the method's name and the hyperprior as a pytree."""
    inner, seen = _outline(prior, units)
    learner = learner_for(seen, inner)
    offered = learner.methods(prior)
    method = offered[0] if method is None else method
    if method not in offered:
        raise ValueError(f"`method` is {method!r}; {type(prior).__name__} offers {offered} here.")
    if prior.estimates_anything(units) and not _has_repeats(units):
        units.data.require_several_units()
    if hyperprior is not None:
        hyperprior = Function.of("hyperprior", hyperprior, "eb.half_normal(0.5)")
        if method not in ("bayes", "adm"):
            raise ValueError(f'`hyperprior` has no effect under {method!r}. Use method="bayes".')
        if prior.given_spread is not None:
            raise ValueError(f"`hyperprior` has no effect when `{prior.spread_name}` is given.")
    if optimizer is not None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError("`optimizer` must be an optax optimizer, such as `optax.lbfgs()`.")
        if not learner.searches(inner, seen, method):
            raise ValueError(
                f"`optimizer` would have no effect: under {method!r}, what this "
                f"{type(prior).__name__} leaves to estimate has its own solver. Leave it out."
            )
    return method, hyperprior


def _outline(prior: Prior, units: Units) -> tuple[Prior, Units]:
    """What `separated` would give, right only in which fields are None. It costs no arithmetic."""
    fields: dict[str, Any] = {}
    for table, coef, trend_coef in (
        ("covariates", "coef", "trend_coef"),
        ("scale_covariates", "scale_coef", "scale_trend_coef"),
    ):
        used = {coef: getattr(units, table) is not None, trend_coef: prior._trend is not None}
        known = [name in prior.given for name in used if used[name]]
        fields[table] = None if all(known) else units.data._first
        if table == "scale_covariates" and any(known):
            fields["scale_offset"] = units.data._first
    return prior._replace(**dict.fromkeys(COEFFICIENTS), _trend=None), units._replace(**fields)


def _has_repeats(units: Units) -> bool:
    """Whether a dataset's only entry may stand for several units."""
    if units.weights is None or units.data.shape[-1] > 1:
        return False
    return is_traced(units.weights) or bool(np.any(np.asarray(units.weights) > 1))


def _report(units: Units, prior: Prior, status: np.ndarray) -> None:
    """Raise for the first invalid dataset of a direct call, or warn of unconverged ones."""
    if status.max(initial=0) < Status.NOT_CONVERGED.value:
        return
    require(batched_checks, units, prior)
    if status.max() == Status.INVALID_INPUT:
        raise ValueError("`hyperprior` has a parameter that is NaN.")
    failed = status == Status.NOT_CONVERGED
    where = (
        f" for {int(failed.sum())} datasets, first at {first_index(failed)}" if status.ndim else ""
    )
    warnings.warn(
        f"The fit did not converge{where}; see `fit.status`. {CONVERGENCE_ADVICE}",
        RuntimeWarning,
        stacklevel=3,
    )
