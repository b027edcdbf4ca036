"""From rows with integer ids to one observation per id, inside any transformation."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, passes, probability, require, whole_number
from jaxeb.core.frames import aligned_labels, to_numpy
from jaxeb.core.pytree import Pytree, static
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.fitting.fit import fit
from jaxeb.observations.binomial import Binomial
from jaxeb.observations.normal import Normal
from jaxeb.observations.poisson import Poisson
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import over_datasets
from jaxeb.runtime.promotion import promoting

MAX_IDS = 10**8


class Aggregate(Pytree):
    """What the rows of each id add up to. A pytree, to keep as running state.

    `a + b` holds the rows of both. Arrays have the shape `(..., size)`.

    Attributes:
        count: Each id's number of rows, less what has decayed.
        total: The sum of their values.
    """

    count: Array
    total: Array
    _origin: Array  # one value near them all, from which the means are measured to keep digits
    _mean: Array
    _squares: Array  # about each id's own mean
    _squared_weights: Array

    @property
    def mean(self) -> Array:
        """Each id's average value, or 0 if it has no rows."""
        return jnp.where(self.count > 0, self._origin + self._mean, 0)

    @property
    def variance(self) -> Array:
        """The variance of the values within ids, pooled over them.

        While no id has two rows, it is the variance of all the values.
        """
        return programs.run_anywhere(_pooled_variance, (), self)[..., 0]

    def normal(self) -> Normal:
        """Each id's mean, with a standard error from the pooled `variance`."""
        y, se = programs.run_anywhere(_estimates, (), self)
        return Normal(y, se=se, where=self.count != 0)

    def poisson(self) -> Poisson:
        """Each id's total as a count of events, with its rows as the exposure."""
        return Poisson(self.total, exposure=self.count)

    def binomial(self) -> Binomial:
        """Each id's total as successes, with its rows as the trials. Values must be 0 or 1."""
        return Binomial(self.total, trials=self.count)

    def decayed(self, factor: ArrayLike) -> Self:
        """A copy in which every row counts `factor` times as much, from 0 to 1."""
        factor = probability("factor", factor, ends=True).astype(self.count.dtype)
        return programs.run_anywhere(_decayed, (), self, factor)

    def __add__(self, other: Aggregate) -> Self:
        if not isinstance(other, Aggregate):
            return NotImplemented
        if other.count.shape != self.count.shape:
            raise ValueError(
                f"The aggregates have shapes {self.count.shape} and {other.count.shape}. Give "
                "both the same `size`."
            )
        return programs.run_anywhere(_merged, (), self, other)


def aggregate(
    values: ArrayLike, ids: ArrayLike, *, size: int, where: ArrayLike | None = None
) -> Aggregate:
    """Sum rows by their ids, which may be traced. An id with no rows is unobserved.

    Args:
        values: One for each row, along the last axis. Leading axes are independent datasets.
        ids: Each row's integer id, from 0 to `size` − 1.
        size: The number of ids.
        where: A boolean mask. Rows where it is false are left out, and may hold anything.

    Raises:
        ValueError: For a value that is not finite, or an id out of range. Under a transformation
            the result is NaN instead, and a fit of it has the status `INVALID_INPUT`.

    Example:
        >>> import jaxeb as eb
        >>> sums = eb.aggregate([1.0, 3.0, 10.0], [0, 0, 2], size=3)
        >>> print(sums.count, sums.mean, (sums + sums).count)
        [2. 0. 1.] [ 2.  0. 10.] [4. 0. 2.]
    """
    return _aggregated(_rows(values, ids, size, where))


def encode(values: ArrayLike, ids: ArrayLike, *, size: int) -> Array:
    """For each row, the shrunken mean of the other rows with its id, to use as a feature.

    The row's own value is left out, so a model that is trained on the feature can't read its
    target there. For new rows use `eb.fit(eb.aggregate(...).normal(), eb.NormalPrior()).mean[ids]`.

    Example:
        >>> import jaxeb as eb
        >>> eb.encode([1, 2, 3, 11, 12, 13, 21, 22, 23], [0, 0, 0, 1, 1, 1, 2, 2, 2], size=3)[:3]
        Array([2.54..., 2.04..., 1.55...], dtype=float32)
    """
    rows = _rows(values, ids, size, None)
    sums = _aggregated(rows)
    return over_datasets(_encoded, rows.values.shape[:-1], rows, sums)


class _Rows(Pytree):
    values: Array
    ids: Array
    mask: Array | None
    size: int = static()

    def checks(self) -> list[Check]:
        ignored = False if self.mask is None else self.mask < 0.5
        inside = (self.ids >= 0) & (self.ids < self.size)
        remedy = "Leave the row out with `where=`."
        return [
            Check(
                "values",
                ignored | jnp.isfinite(self.values),
                f"it must be finite. {remedy}",
                self.values,
            ),
            Check("ids", ignored | inside, f"it must be from 0 to {self.size - 1}.", self.ids),
        ]


def _rows(values: Any, ids: Any, size: int, where: Any) -> _Rows:
    if (size := whole_number("size", size, 1)) > MAX_IDS:
        raise ValueError(f"`size` is {size:,}; the limit is {MAX_IDS:,}.")
    aligned_labels({}, values=(values, 0), ids=(ids, 0), where=(where, 0))
    values = as_float("values", values, float_type(values))
    ids = jnp.asarray(ids) if is_traced(ids) or isinstance(ids, Array) else to_numpy("ids", ids)
    if not values.ndim or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise ValueError(
            "Give a value and an integer id for each row. For other labels, take the codes from "
            "`np.unique(labels, return_inverse=True)`."
        )
    if isinstance(ids, np.ndarray):  # narrowing must not wrap a wild id into the range
        wild = ids.size and (ids.min() < -(2**31) or ids.max() >= 2**31)
        ids = jax.device_put(
            (np.clip(ids.astype(float), -1, MAX_IDS) if wild else ids).astype(np.int32)
        )
    mask = (
        None
        if where is None
        else broadcast("where", as_float("where", where, values.dtype), values.shape)
    )
    return _Rows(values, broadcast("ids", ids.astype(jnp.int32), values.shape), mask, size)


def _aggregated(rows: _Rows) -> Aggregate:
    sums = over_datasets(_sums, rows.values.shape[:-1], rows)
    if not is_traced(sums) and np.isnan(np.asarray(sums._origin)).any():
        require(_Rows.checks, rows)
    return sums


def _sums(rows: _Rows) -> Aggregate:
    valid = passes(rows.checks())
    used = valid if rows.mask is None else valid & (rows.mask > 0.5)
    values, ids = jnp.where(used, rows.values, 0), jnp.where(used, rows.ids, 0)
    ones = jnp.where(used, jnp.ones_like(values), 0)
    origin = lax.stop_gradient(jnp.sum(values) / jnp.maximum(jnp.sum(ones), 1))
    by_id = lambda x: jax.ops.segment_sum(x, ids, rows.size, mode="promise_in_bounds")
    gaps = ones * (values - origin)
    count = by_id(ones)
    mean = by_id(gaps) / jnp.maximum(count, 1)
    squares = by_id(ones * (gaps - mean.at[ids].get(mode="promise_in_bounds")) ** 2)
    sums = Aggregate(count, by_id(values), origin[None], mean, squares, count)
    return jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), sums)


def _over(a: Array, b: Array) -> Array:
    """a/b, or 0 where b is too small to divide by."""
    tiny = b <= 1e-15
    return jnp.where(tiny, 0, a / jnp.where(tiny, 1, b))


@promoting
def _merged(a: Aggregate, b: Aggregate) -> Aggregate:
    """Chan, Golub and LeVeque's (1979) update."""
    total = lambda x: jnp.sum(x.count, axis=-1, keepdims=True)
    origin = jnp.where(total(a) >= total(b), a._origin, b._origin)
    first, second = (jnp.where(x.count > 0, x._mean + (x._origin - origin), 0) for x in (a, b))
    count = a.count + b.count
    share, gap = _over(b.count, count), second - first
    squares = a._squares + b._squares + a.count * share * gap**2
    weights = a._squared_weights + b._squared_weights
    return Aggregate(count, a.total + b.total, origin, first + share * gap, squares, weights)


@promoting
def _decayed(sums: Aggregate, factor: Array) -> Aggregate:
    # An id that has all but faded away is forgotten, before its count underflows.
    factor = jnp.where(sums.count * factor < 1e-10, 0, factor)
    faded = {name: factor * getattr(sums, name) for name in ("count", "total", "_squares")}
    return sums._replace(**faded, _squared_weights=factor**2 * sums._squared_weights)


@promoting
def _pooled_variance(sums: Aggregate) -> Array:
    total = lambda x: jnp.sum(x, axis=-1, keepdims=True)
    count = total(sums.count)
    df = total(sums.count - _over(sums._squared_weights, sums.count))
    centre = _over(total(sums.count * sums._mean), count)
    between = total(sums.count * (sums._mean - centre) ** 2)
    overall = _over(between, count - _over(total(sums._squared_weights), count))
    variance = jnp.where(df > 1e-4 * count, _over(total(sums._squares), df), overall)
    # Rows that agree exactly get a standard error that is tiny, but that float32 can hold.
    sizes = lax.stop_gradient(sums._origin**2 + _over(between, count))
    tiny = (
        1e-8
        * jnp.where(sizes > 0, sizes, 1)
        * jnp.max(sums.count, axis=-1, keepdims=True, initial=1)
    )
    return jnp.where(
        variance <= sizes * jnp.finfo(count.dtype).eps ** 2, lax.stop_gradient(tiny), variance
    )


@promoting
def _estimates(sums: Aggregate) -> tuple[Array, Array]:
    se = jnp.sqrt(_pooled_variance(sums) / jnp.where(sums.count > 0, sums.count, 1))
    return sums._origin + sums._mean, se


def _encoded(rows: _Rows, sums: Aggregate) -> Array:
    centred = sums._replace(_origin=0 * sums._origin)
    centre = variance = jnp.zeros_like(sums._origin[0])
    if rows.size > 1:
        prior = fit(centred.normal(), NormalPrior(), method="reml").prior
        centre, variance = prior.given["mean"], prior.given["variance"]
    ratio = jnp.where(variance < jnp.inf, variance, 0) / _pooled_variance(centred)[0]
    # Each id's part of the formula is worked out once, so that a row needs one look-up.
    weight = ratio / (1 + jnp.maximum(sums.count - 1, 0) * ratio) * (sums.count > 1)
    level = centre + weight * (sums.count * (sums._mean - centre) + centre)
    level, weight = (x.at[rows.ids].get(mode="clip") for x in (level, weight))
    values = jnp.where(jnp.isfinite(rows.values), rows.values, 0)
    return sums._origin + (level - weight * (values - sums._origin))
