"""`evaluate`: check the arguments, simulate, and report each rule's risk and coverage."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, overload

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import probability, require_key
from jaxeb.core.functions import Function
from jaxeb.evaluation.result import Evaluation
from jaxeb.evaluation.scoring import Experiment
from jaxeb.evaluation.streaming import MAX_REPLICATES, simulate
from jaxeb.evaluation.tally import Tally
from jaxeb.evaluation.truths import spread_over, truth_and_sweep
from jaxeb.model.prior import Prior
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import Shape, is_traced
from jaxeb.runtime.sharding import gathered

type Rule = Callable[[Any], Any]
type Source = ArrayLike | Prior | Callable[[Array], Array]


@overload
def evaluate(
    rules: Mapping[Any, Rule], design: Observation, truth: Source, **options: Any
) -> dict[Any, Evaluation]: ...
@overload
def evaluate(rules: Rule, design: Observation, truth: Source, **options: Any) -> Evaluation: ...
def evaluate(  # type: ignore[misc]
    rules: Rule | Mapping[Any, Rule],
    design: Observation,
    truth: Source,
    *,
    key: Array,
    replicates: int,
    level: ArrayLike = 0.95,
    loss: Callable[[Array, Array, Any], Array] | None = None,
    given: Callable[[Any], Array] | None = None,
    mesh: Mesh | None = None,
) -> Evaluation | dict[Any, Evaluation]:
    """Simulate the risk, bias and coverage of rules, with their Monte Carlo errors.

    Memory does not grow with `replicates`. A key gives the same result on any number of devices,
    up to rounding. The result is differentiable in the rules' parameters.

    Args:
        rules: A JAX function, or a dict of them, from one dataset's observation to estimates or to
            a `Fit`. Anything with `mean` and `interval(level)` will do for a `Fit`. All the rules
            see the same draws.
        design: An observation whose known parts, such as `se` and the mask, stay fixed. Its first
            field only gives the shape.
        truth: An array of θ, for frequentist risk; a prior with every field given, for empirical
            Bayes risk; or a function from a key to θ. Its batch axes broadcast with the design's
            to make a sweep, whose points share their random numbers.
        key: A JAX random key.
        replicates: How many datasets to draw at each point, at most 2³¹ − 1.
        level: The intervals' nominal coverage.
        loss: `loss(estimate, theta, data)`, one value per unit. Squared error by default.
        given: `given(data)`, a boolean. Only replicates where it holds are counted.
        mesh: A `jax.sharding.Mesh`, over whose devices the replicates are spread.

    Returns:
        An `Evaluation`, or a dict of them with the keys of `rules`. Replicates in which a rule
        gives no answer are counted in its `failed`, and a direct call warns of them.

    Example:
        >>> import jax, jaxeb as eb
        >>> design = eb.Normal([0.0] * 10, se=1.0)
        >>> halve = lambda data: data.y / 2
        >>> result = eb.evaluate(halve, design, 1.0, key=jax.random.key(0), replicates=100_000)
        >>> print(f"{result.total_risk:.1f} ± {result.total_risk_se:.3f}")
        5.0 ± 0.006
    """
    _check_settings(design, key, replicates, mesh)
    named = dict(rules) if isinstance(rules, Mapping) else {None: rules}
    if not named:
        raise ValueError("`rules` is empty. Give a function, or a dict of them.")
    design, truth = gathered((design, truth))  # every device simulates whole datasets
    source, sweep = truth_and_sweep(truth, design)
    if len(design.shape) > 1:
        flatten = lambda x: x.reshape(-1, *x.shape[len(sweep) :])
        design = jax.tree.map(flatten, spread_over(design, sweep))
    experiment = Experiment(
        key,
        [Function.of("rules", rule, "eb.james_stein") for rule in named.values()],
        design,
        source,
        probability("level", level),
        None
        if loss is None
        else Function.of("loss", loss, "lambda d, theta, data: abs(d - theta)"),
        None if given is None else Function.of("given", given, "lambda data: data.y[0] > 2"),
    )
    tallies = simulate(experiment, int(replicates), math.prod(sweep), mesh)
    finished = (_finish(tally, design, sweep, source.smooth_coverage) for tally in tallies)
    results = dict(zip(named, finished, strict=True))
    if not is_traced(tallies):
        _warn_of_gaps(results)
    return results if isinstance(rules, Mapping) else results[None]


def _check_settings(design: Any, key: Any, replicates: Any, mesh: Any) -> None:
    if not isinstance(design, Observation):
        raise ValueError(
            "`design` must be an observation, such as `eb.Normal(np.zeros(k), se=se)`."
        )
    require_key(key)
    number = isinstance(replicates, int | float | np.number)
    if not (number and 1 <= replicates <= MAX_REPLICATES and replicates % 1 == 0):
        raise ValueError(
            f"`replicates` is {replicates!r}: it must be a whole number from 1 to "
            f"{MAX_REPLICATES:,}, fixed under `jit`. For more, average runs with different keys."
        )
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError('`mesh` must be a mesh, such as `jax.sharding.Mesh(jax.devices(), "x")`.')


@partial(jax.jit, static_argnums=(2, 3))
def _finish(tally: Tally, design: Observation, sweep: Shape, smooth: bool) -> Evaluation:
    return Evaluation.of(tally, design.observed, sweep, smooth)


def _warn_of_gaps(results: dict[Any, Evaluation]) -> None:
    for name, result in results.items():
        rule = "The rule" if name is None else f"Rule {name!r}"
        if failed := int(np.sum(np.asarray(result.failed), dtype=np.int64)):
            message = (
                f"{rule} gave no answer in {failed:,} replicates, which are left out of its means; "
                "see `failed`. If all of them failed, check that `truth` is possible for `design`."
            )
        elif not np.all(np.asarray(result.replicates)):
            message = "`given` held in no replicate, so the means are NaN. Draw more, or relax it."
        else:
            continue
        warnings.warn(message, RuntimeWarning, stacklevel=3)
