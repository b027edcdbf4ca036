"""One least-squares fit for each row of a matrix, as in the first step of limma."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.frames import aligned_labels
from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.linalg import matmul, orthogonalise, projections
from jaxeb.numerics.special import safe_sqrt
from jaxeb.observations.normal import float32_check
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.rules.moderated_t import ModeratedT, moderated_t
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import over_datasets
from jaxeb.runtime.promotion import promoting

MAX_COLUMNS = 100
_ROUNDING = 16  # in epsilons: what is left of a column that the others explain


class LinearModels(Pytree):
    """The fits of all the rows.

    Attributes:
        coef: Shape `(rows, p)`. One that a row's samples can't determine is NaN.
        variances: The residual variances, with their degrees of freedom.
    """

    coef: Array
    variances: SampleVariance
    _solution: Array
    _factor: _Factor
    _names: tuple[Hashable, ...] = static()

    def test(self, contrast: Any, *, covariates: ArrayLike | None = None) -> ModeratedT:
        """The moderated t test of one combination of each row's coefficients.

        A row that can't determine it is left out: its t is 0, and it is unobserved in `.data`.

        Args:
            contrast: A weight for each column of the design, or one column's position or name. A
                dict or Series gives weights by name, as in `{"B": 1, "A": -1}`.
            covariates: As in `moderated_t`.
        """
        weights = as_float("contrast", self._by_position(contrast), self.coef.dtype)
        if weights.shape != (len(self._names),):
            raise ValueError(
                "`contrast` must be a column of `design`, or a weight for each of its "
                f"{len(self._names)}."
            )
        require(_contrast_checks, weights, self.variances.df)
        estimate, se, known = programs.run_anywhere(
            _contrasted, (), self._solution, self._factor, weights
        )
        # A row's variance teaches the others even if its samples can't determine the contrast.
        test = moderated_t(estimate, self.variances, unscaled_se=se, covariates=covariates)
        return programs.run_anywhere(_only, (), test, known)._labelled_like(self.variances)

    def _by_position(self, contrast: Any) -> Any:
        names, places = self._names, range(len(self._names))
        if isinstance(contrast, int | np.integer) and -len(names) <= contrast < len(names):
            if contrast in names and names[contrast] != contrast:
                raise ValueError(
                    f"`contrast` is {contrast}, which is one column's name and another's position. "
                    f"For the name, give {{{contrast}: 1}}."
                )
            return np.eye(len(names))[contrast]
        if isinstance(contrast, str | int | np.integer):
            contrast = {contrast: 1}
        if not hasattr(contrast, "keys"):
            return contrast
        named = dict(contrast)
        if twins := [name for name in named if names.count(name) > 1]:
            raise ValueError(f"`design` has several columns named {twins[0]!r}. Rename them.")
        if not (unknown := [name for name in named if name not in names]):
            return [named.get(name, 0) for name in names]
        if list(named) == list(places):  # a Series with no labels of its own
            return list(named.values())
        raise ValueError(f"`contrast` names {unknown[0]!r}, but the columns are {list(names)}.")


def linear_models(
    y: ArrayLike, design: ArrayLike, *, weights: ArrayLike | None = None
) -> LinearModels:
    """Regress each row of `y` on the same design, as limma's `lmFit` does.

    Args:
        y: Shape `(rows, samples)`, such as log expression. NaN is a missing sample.
        design: Shape `(samples, p)`, with its own constant column if one is wanted.
        weights: Precisions, such as voom's, which broadcast to `y`. 0 is a missing sample.

    Example:
        >>> import jaxeb as eb
        >>> design = [[1, 0], [1, 0], [1, 1], [1, 1]]
        >>> models = eb.linear_models([[1, 3, 6, 8], [0, 2, 4, float("nan")]], design)
        >>> [f"{difference:.1f}" for difference in models.coef[:, 1]]
        ['5.0', '3.0']
    """
    labels = aligned_labels({}, y=(y, 0), design=(design, 1), weights=(weights, 0))
    dtype, names = float_type(y, design), tuple(getattr(design, "columns", ()))
    y, design = as_float("y", y, dtype), as_float("design", design, dtype)
    if (
        y.ndim != 2
        or design.ndim != 2
        or len(design) != y.shape[1]
        or 0 in (*y.shape, *design.shape)
    ):
        raise ValueError(
            f"`y` has shape {y.shape} and `design` {design.shape}. Give a column of `y`, and a row "
            "of `design`, for each sample."
        )
    if design.shape[1] > MAX_COLUMNS:
        raise ValueError(f"`design` has {design.shape[1]} columns; the limit is {MAX_COLUMNS}.")
    given = np.ones(len(design), dtype) if weights is None else as_float("weights", weights, dtype)
    # Rows with the same samples and weights share one factorisation.
    are_alike = given.ndim < 2 and not is_traced(y) and not np.isnan(np.asarray(y)).any()
    given = broadcast("weights", jax.device_put(given), y.shape[1:] if are_alike else y.shape)
    used, valid = programs.run_anywhere(_checked, (), y, design, given)
    if not is_traced(valid) and not valid:
        require(_checks, y, design, given)
    factor = over_datasets(_Factor.of, used.shape[:-1], used, shared=(design,))
    own, common = (None, (used, factor)) if are_alike else ((used, factor), None)
    solution, coef, s2, df = over_datasets(
        _fit_row, y.shape[:1], y, own, shared=(common, design, valid)
    )
    names = names or tuple(range(design.shape[1]))
    rows = {0: labels[-1]} if -1 in labels else {}
    variances = SampleVariance(s2, df=df)._replace(_labels=rows)
    return LinearModels(coef, variances, solution, factor, names)


class _Factor(Pytree):
    """Combinations of the design's columns that are orthonormal under one row's weights.

    Attributes:
        root: Each row is one. If the row's variance is 1, its solution's covariance is rootᵀ·root.
        is_real: Which are more than rounding. The others are what its samples leave free.
    """

    root: Array
    is_real: Array

    @staticmethod
    def of(weights: Array, design: Array) -> _Factor:
        """By Gram-Schmidt, since the normal equations would lose twice as many digits."""
        columns, eps = jnp.where(weights > 0, design.T, 0), jnp.finfo(design.dtype).eps
        sizes, largest = (_largest(x) for x in (columns, weights))
        # A column that is 0 in this row keeps the size that it has in the others.
        sizes = jnp.where(sizes > 0, sizes, jnp.maximum(_largest(design.T), 1e-30))
        largest = jnp.where(largest > 0, largest, 1)
        weights = weights / largest
        transform, norms = orthogonalise(columns / sizes[:, None], weights)
        noise = (_ROUNDING * eps * jnp.sum(jnp.abs(transform), axis=1)) ** 2
        noise = lax.stop_gradient(noise * jnp.maximum(jnp.sum(weights), 1))
        lengths = jnp.sqrt(jnp.maximum(norms, noise)) * jnp.sqrt(largest)
        return _Factor(transform / sizes / lengths[:, None], norms > noise)

    def errors(self, contrasts: Array) -> tuple[Array, Array]:
        """For each column of `contrasts`: its unscaled se, and whether the samples determine it."""
        loadings, is_real = matmul(self.root, contrasts), self.is_real[..., None]
        size = lax.stop_gradient(jnp.max(jnp.abs(loadings), axis=-2))
        squares = (loadings / size[..., None, :]) ** 2
        real, free = (jnp.sum(jnp.where(x, squares, 0), axis=-2) for x in (is_real, ~is_real))
        return size * safe_sqrt(real), free < real


def _largest(x: Array) -> Array:
    return lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1))


def _checks(y: Array, design: Array, weights: Array) -> list[Check]:
    has_rank = _Factor.of(jnp.ones_like(design[:, 0]), design).is_real.all()
    is_weight = (weights >= 0) & (weights < jnp.inf)
    is_weight |= jnp.isnan(y) if weights.ndim > 1 else False
    collinear = (
        "its columns are collinear, or nearly so. Drop a redundant one, and centre any that is far "
        "from 0, such as a year."
    )
    checks = [
        Check("y", ~jnp.isinf(y), "it must be finite, or NaN for a missing sample.", y),
        Check("design", jnp.isfinite(design), "it must be finite.", design),
        Check("design", has_rank, collinear),
        Check("weights", is_weight, "it must be finite and 0 or more.", weights),
    ]
    if y.dtype != jnp.float32:
        return checks
    seen = ~jnp.isnan(y) & (weights > 0)
    high, low = (jnp.max(jnp.where(seen, x, -jnp.inf), axis=1) for x in (y, -y))
    size, varies = jnp.maximum(high, low), high + low > 0
    # A constant row is common, and is no sign of rounding unless it is huge.
    held = float32_check(size, jnp.where(varies, high + low, 1), varies | (size > 1e5)).ok
    message = (
        "most rows vary by under 1e-5 of their size, which float32 cannot hold. Subtract a "
        'constant, or pass float64 after `jax.config.update("jax_enable_x64", True)`.'
    )
    return [*checks, Check("y", held, message)]


def _contrast_checks(weights: Array, df: Array) -> list[Check]:
    no_df = "it fits every row exactly, which leaves no variance to test with. Drop a column."
    return [
        Check("contrast", jnp.isfinite(weights), "it must be finite.", weights),
        Check("contrast", jnp.any(weights != 0), "it is all 0."),
        Check("design", jnp.any(df > 0), no_df),
    ]


@promoting
def _checked(y: Array, design: Array, weights: Array) -> tuple[Array, Array]:
    """The weights, with 0 for each missing sample, and whether the input is valid."""
    used = jnp.where(jnp.isnan(y), 0, weights) if weights.ndim > 1 else weights
    return used, passes(_checks(y, design, weights))


def _fit_row(y: Array, own: Any, common: Any, design: Array, valid: Array) -> tuple[Array, ...]:
    """A solution, its determined coefficients, and the residual variance with its df."""
    weights, factor = own or common
    root = jnp.where(factor.is_real[:, None], factor.root, 0)
    basis = jnp.where(weights > 0, matmul(root, design.T), 0)
    along, residuals = jnp.zeros(len(root), y.dtype), jnp.where(weights > 0, y, 0)
    for _ in range(3):  # each round clears the last one's rounding
        step = projections(basis, weights * residuals, True)
        along, residuals = along + step, residuals - matmul(basis.T, step)
    df = (jnp.sum(weights > 0) - jnp.sum(factor.is_real)).astype(y.dtype)
    s2 = jnp.where(_is_exact(y, weights, residuals), 0, jnp.sum(weights * residuals**2))
    s2 /= jnp.maximum(df, 1)
    solution, s2 = (jnp.where(valid, x, jnp.nan) for x in (matmul(root.T, along), s2))
    known = factor.errors(jnp.eye(len(root), dtype=y.dtype))[1]
    return solution, jnp.where(known, solution, jnp.nan), s2, df


def _is_exact(y: Array, weights: Array, residuals: Array) -> Array:
    """Whether the residuals are only rounding, which would pass for a tiny variance."""
    high, low, left = (
        jnp.max(jnp.where(weights > 0, x, -jnp.inf)) for x in (y, -y, abs(residuals))
    )
    eps = jnp.finfo(y.dtype).eps
    # Nearly collinear columns leave far more, but in a constant row it can be nothing else.
    return left <= jnp.where(high + low > 0, 4 * eps, eps**0.25) * jnp.maximum(high, low)


@promoting
def _contrasted(solution: Array, factor: _Factor, weights: Array) -> tuple[Array, Array, Array]:
    se, known = (x[..., 0] for x in factor.errors(weights[:, None]))
    return jnp.where(known, matmul(solution, weights), 0), jnp.where(known, se, 1), known


@promoting
def _only(test: ModeratedT, known: Array) -> ModeratedT:
    return test._replace(
        data=test.data._replace(_mask=(test.data._unmasked & known).astype(test.t.dtype))
    )
