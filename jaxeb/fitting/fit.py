"""`fit`: check the arguments, batch, and hand each dataset to its prior's learner."""

import sys
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import first_index, passes, require
from jaxeb.core.functions import Function
from jaxeb.core.status import Status
from jaxeb.fitting.result import Fit
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.hyperpriors import Hyperprior
from jaxeb.model.learner import FittedPrior, Options, learner_for
from jaxeb.model.prior import Prior, all_checks, batched_checks
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import over_datasets
from jaxeb.runtime.sharding import gathered

CONVERGENCE_ADVICE = (
    "If you gave an `optimizer`, try the default. If you gave a `hyperprior`, it must be smooth, "
    "and integrable near 0."
)


def fit(
    data: Observation,
    prior: Prior,
    *,
    covariates: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    method: str | None = None,
    hyperprior: Hyperprior | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Fit:
    """Learn a prior from all the units, and give each unit its posterior.

    Unit i's prior is centred at `link(mean) + covariates[i] · coef + offset[i]`. Leading axes of
    the data are independent datasets. The function is compiled, and differentiable in every array.

    Args:
        data: The observation, such as `Normal(y, se=se)`, of shape `(..., k)`.
        prior: The family of priors. Fields left as `None` are estimated.
        covariates: Shape `(..., k, q)`, or `(k,)` for one. They hold no constant column.
        offset: A known shift of each unit's centre, such as a network's prediction.
        weights: How many identical units each entry stands for, as in a table of counts. It
            equals repeating the entry. One with a weight of 0 is estimated, but teaches nothing.
        method: `"bayes"`, the default, integrates over the spread. `"adm"` approximates that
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
    require_model(data, prior)
    units = Units.of(data, covariates, offset, weights)
    prior = prior.matched_to(units)
    method, hyperprior = resolve_options(units, prior, method, hyperprior, optimizer)
    result = fit_quietly(units, prior, hyperprior, method, optimizer)
    if not is_traced(result.status, result.mean, result.prior):
        _report(units, prior, np.asarray(gathered(result.status)))
    return result


def require_model(data: Observation, prior: Prior) -> None:
    """Refuse arguments that are not an observation and a prior for it."""
    if not isinstance(data, Observation):
        raise ValueError("`data` must be an observation, such as `eb.Normal(y, se=se)`.")
    if not isinstance(prior, Prior):
        raise ValueError("`prior` must be an instance of a prior, such as `eb.NormalPrior()`.")
    learner_for(data, prior)


def fit_quietly(
    units: Units,
    prior: Prior,
    hyperprior: Hyperprior | None,
    method: str,
    optimizer: optax.GradientTransformation | None,
    lone: ArrayLike | None = None,
) -> Fit:
    """`fit` for a matched prior and resolved options. A failure shows only in `status`.

    `lone` flags the datasets that are one unit and padding. Nothing is estimated from those.
    """
    own = (units, prior, lone if prior.estimates_anything(units) else None)
    mean, sd, status, filled, learned = over_datasets(
        _fit_one, units.data.shape[:-1], *own, shared=(hyperprior,), fixed=(method, optimizer)
    )
    filled = filled._replace(_columns=units.columns or prior._columns)
    return Fit(mean, sd, status, filled, method, learned, units)


def resolve_options(
    units: Units,
    prior: Prior,
    method: str | None,
    hyperprior: Hyperprior | None,
    optimizer: optax.GradientTransformation | None,
) -> tuple[str, Hyperprior | None]:
    """Check the settings, and give the method's name and the hyperprior as a pytree."""
    learner = learner_for(units.data, prior)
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
        if not learner.searches(prior, units, method):
            raise ValueError(
                f"`optimizer` would have no effect: under {method!r}, what this "
                f"{type(prior).__name__} leaves to estimate has its own solver. Leave it out."
            )
    return method, hyperprior


def _has_repeats(units: Units) -> bool:
    """Whether a dataset's only entry may stand for several units."""
    if units.weights is None or units.data.shape[-1] > 1:
        return False
    return is_traced(units.weights) or bool(np.any(np.asarray(units.weights) > 1))


def _fit_one(
    units: Units,
    prior: Prior,
    lone: Array | None,
    hyperprior: Hyperprior | None,
    method: str,
    optimizer: optax.GradientTransformation | None,
) -> tuple[Array, Array, Array, Prior, FittedPrior]:
    chex.assert_rank(units.data.observed, 1)
    valid = passes(all_checks(units, prior))
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    for parameter in filter(is_float, jax.tree.leaves(hyperprior)):
        valid &= ~jnp.isnan(parameter).any()
    without_nan = lambda x: jnp.where(jnp.isnan(x), 1, x) if is_float(x) else x
    hyperprior = jax.tree.map(without_nan, hyperprior)
    length = units.data.shape[-1] if units.weights is None else sys.maxsize
    cleaned = prior.cleaned(valid), units.padded_for_cpu().cleaned(valid).for_learning()
    learner = learner_for(units.data, prior)
    learned, filled, status = learner.learn(
        *cleaned, method, Options(hyperprior, optimizer, length)
    )
    chex.assert_shape([learned.pooled, status], ())
    if lone is not None:
        lone &= cleaned[1].count <= 1
        learned = learned._replace(pooled=learned.pooled & ~lone)
        status = jnp.where(lone, Status.TOO_FEW_UNITS, status)
        if (name := prior.spread_name) and prior.given_spread is None:
            filled = filled._replace(**{name: jnp.where(lone, jnp.inf, filled.given[name])})
    dataset = Dataset(units, learned, valid)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    mean, sd = dataset.mean_and_sd()
    chex.assert_equal_shape([mean, sd, units.data._first])
    return mean, sd, status, dataset.or_nan(filled), learned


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
