"""Fitting long datasets through their cells."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.status import Status
from jaxeb.fitting.cells import Cells
from jaxeb.fitting.interpolation import interpolated
from jaxeb.fitting.learning import fit_all, learn_one
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.learner import FittedPrior, learner_for
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import is_plain, pick
from jaxeb.runtime.blocks import block_elements
from jaxeb.runtime.promotion import promoting


def is_long(units: Units, prior: Prior, *others: Any, length: int | None = None) -> bool:
    """Whether this is a direct call on so many units, of a costly kind, that merging repays."""
    data = units.data
    if (
        (length or data.shape[-1]) <= 2 * block_elements()
        or not data.is_mergeable
        or not math.prod(data.shape)
    ):
        return False
    if units.predictors or units.clusters is not None or not is_plain(units, prior, others):
        return False
    return learner_for(Units(data), prior).merges


def each_dataset(function: Callable[..., Any], units: Units, *others: Any) -> Any:
    """`function(units, *others)` for one dataset after another, with the results stacked."""
    if not (batch := units.data.shape[:-1]):
        return function(units, *others)
    stacked = lambda *x: jax.device_put(np.stack(x).reshape(*batch, *x[0].shape))
    return jax.tree.map(
        stacked, *(function(*pick((units, *others), index)) for index in np.ndindex(batch))
    )


def fit_long(
    units: Units, prior: Prior, lone: Any, hyperprior: Any, method: str, optimizer: Any
) -> Any:
    """What `fit_one` gives, through cells if merging helps."""
    cells = Cells.of(units, for_trend=prior._trend is not None)
    few = cells.condensed()
    if not 1 < (count := few.data.shape[0]) <= units.data.shape[0] // 2:
        return fit_all(units, prior, lone, hyperprior, method, optimizer)
    step = max(1 << (count - 1).bit_length(), 512) // 4  # two lengths for each doubling
    few = few.filled_up(count + -count % step)
    status, filled, learned = programs.run(
        _learn, (method, optimizer), few, prior, hyperprior, busy=True
    )
    if np.asarray(status) == Status.INVALID_INPUT:  # the units themselves have the last word
        return fit_all(units, prior, lone, hyperprior, method, optimizer)
    if learned.needs_all_units:
        status, filled, learned = programs.run(_finish, (), units, status, filled, learned)
    return *_read(cells, MOMENTS, learned, status), status, filled, learned


class Reading(NamedTuple):
    """Results that can be read from cells.

    Attributes:
        exact: From a `Dataset`, the scale on which errors are judged, and then the results.
        width: That of a cell, in standard errors.
    """

    exact: Callable[..., list[Array]]
    width: float = 0.25


def _moments(dataset: Dataset) -> list[Array]:
    mean, sd = dataset.mean_and_sd()
    return [sd, mean, sd]


def _quantiles(dataset: Dataset, tail: Array, sides: Array) -> list[Array]:
    near = dataset.mean_and_sd()
    return [near[1], *dataset.quantiles(near, tail, sides)]


def _log_tails(dataset: Dataset) -> list[Array]:
    logs = dataset.log_tails_at_zero()
    return [jnp.full_like(logs[0], 0.25), *logs]


MOMENTS = Reading(_moments)
LOG_TAILS = Reading(_log_tails)
# Limits bend sharply near a point mass, and cost much where a quadratic does not serve.
QUANTILES = Reading(_quantiles, 0.1)


def read_long(
    reading: Reading, shared: Any, units: Units, learned: FittedPrior, status: Array
) -> tuple[Array, ...]:
    """The results for all of one dataset's units."""
    return _read(Cells.of(units, reading.width), reading, learned, status, *shared)


def _read(
    cells: Cells, reading: Reading, learned: FittedPrior, status: Array, *shared: Any
) -> tuple[Array, ...]:
    state = jax.device_put((learned, status, shared))
    exact = lambda units: programs.run(_exact, (reading.exact,), units, *state, busy=True)
    return tuple(interpolated(cells, exact))


@promoting
def _learn(method: str, optimizer: Any, units: Units, prior: Prior, hyperprior: Any) -> Any:
    return learn_one(units, prior, None, hyperprior, method, optimizer)


@promoting
def _finish(units: Units, status: Array, filled: Prior, learned: FittedPrior) -> Any:
    seen = learned.prepared(units.padded_for_cpu().cleaned(jnp.array(True)).for_learning())
    learned, fields, converged = learned.finished(seen)
    return jnp.where(converged, status, Status.NOT_CONVERGED), filled._replace(**fields), learned


@promoting
def _exact(exact: Any, units: Units, learned: FittedPrior, status: Array, shared: Any) -> Any:
    return exact(Dataset(units, learned, status != Status.INVALID_INPUT), *shared)
