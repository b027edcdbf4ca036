"""One least-squares fit for each row of a matrix, as in the first step of limma."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.frames import aligned_labels, column_names
from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.linalg import inverse_cholesky, matmul, orthogonalise
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.rules.moderated_t import ModeratedT, moderated_t
from jaxeb.runtime import programs
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.blocks import map_blocks
from jaxeb.runtime.promotion import promoting

MAX_COLUMNS = 100


class LinearModels(Pytree):
    """The fits of all the rows.

    Attributes:
        coef: Shape `(rows, p)`. One that a row's samples can't determine is NaN.
        variances: The residual variances, with their degrees of freedom.
    """

    coef: Array
    variances: SampleVariance
    _solution: Array
    _root: Array  # F, where FᵀF is the covariance of a row's solution if its variance is 1
    _loose: Array  # what its samples leave free of any combination, and then the whole
    _names: tuple[str, ...] | None = static()

    def test(self, contrast: Any, *, covariates: ArrayLike | None = None) -> ModeratedT:
        """The moderated t test of one combination of each row's coefficients.

        A row that can't determine it is left out: its t is 0, and it is unobserved in `.data`.

        Args:
            contrast: A weight for each column of the design, or one column's position or name. A
                dict or Series gives weights by name, as in `{"B": 1, "A": -1}`.
            covariates: As in `moderated_t`.
        """
        size, dtype = self.coef.shape[-1], self.coef.dtype
        if isinstance(contrast, str):
            contrast = {contrast: 1}
        if hasattr(contrast, "keys") and any(isinstance(name, str) for name in dict(contrast)):
            named, names = dict(contrast), self._names or ()
            if unknown := [name for name in named if name not in names]:
                raise ValueError(
                    f"`contrast` names {unknown[0]!r}, but the columns are {list(names)}."
                )
            contrast = [named.get(name, 0) for name in names]
        if isinstance(contrast, int | np.integer) and -size <= contrast < size:
            contrast = np.eye(size)[contrast]
        weights = as_float("contrast", contrast, dtype)
        if weights.shape != (size,):
            raise ValueError(
                f"`contrast` must be a column of `design`, or a weight for each of its {size}."
            )
        require(_contrast_checks, weights)
        estimate, se, variances = programs.run_anywhere(_contrasted, (), self, weights)
        return moderated_t(estimate, variances, unscaled_se=se, covariates=covariates)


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
    aligned_labels({}, y=(y, 0), design=(design, 1), weights=(weights, 0))
    dtype, names = float_type(y, design), column_names(design)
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
    if weights is not None:
        weights = broadcast("weights", as_float("weights", weights, dtype), y.shape)
    models, valid = programs.run_anywhere(_fitted, (), y, design, weights)
    if not is_traced(valid) and not valid:
        require(_checks, y, design, weights)
    return models._replace(_names=names)


def _basis(design: Array) -> tuple[Array, Array]:
    """T such that T·designᵀ has orthonormal rows, and whether there is one."""
    design = lax.stop_gradient(design)
    size = jnp.maximum(jnp.max(jnp.abs(design), axis=0), 1e-30)
    transform, norms = orthogonalise((design / size).T, jnp.ones(len(design), design.dtype))
    clear = norms > len(design) * (64 * jnp.finfo(design.dtype).eps) ** 2
    return transform / size * lax.rsqrt(jnp.where(clear, norms, 1))[:, None], clear.all()


def _checks(y: Array, design: Array, weights: Array | None) -> list[Check]:
    checks = [
        Check("y", ~jnp.isinf(y), "it must be finite, or NaN for a missing sample.", y),
        Check("design", jnp.isfinite(design), "it must be finite.", design),
        Check("design", _basis(design)[1], "its columns are collinear. Drop a redundant one."),
    ]
    if weights is not None:
        ok = jnp.isnan(y) | (weights >= 0) & (weights < jnp.inf)
        checks.append(Check("weights", ok, "it must be finite and 0 or more.", weights))
    return checks


def _contrast_checks(weights: Array) -> list[Check]:
    return [
        Check("contrast", jnp.isfinite(weights), "it must be finite.", weights),
        Check("contrast", jnp.any(weights != 0), "it is all 0."),
    ]


@promoting
def _fitted(y: Array, design: Array, weights: Array | None) -> tuple[LinearModels, Array]:
    basis, size = _basis(design)[0], design.shape[1]
    columns, identity = matmul(basis, design.T), jnp.eye(size, dtype=y.dtype)
    pairs = (columns[:, None] * columns).reshape(size * size, -1).T
    ridge = 32 * jnp.finfo(y.dtype).eps

    def fit_rows(block: tuple[Array, Array | None]) -> tuple[Array, ...]:
        y, weights = block
        weights = jnp.where(jnp.isnan(y), 0, jnp.ones_like(y) if weights is None else weights)
        y, largest = (
            jnp.where(weights > 0, y, 0),
            lax.stop_gradient(jnp.max(weights, axis=1, keepdims=True)),
        )
        largest = jnp.where(largest > 0, largest, 1)
        inverse = lambda weights, extra: inverse_cholesky(
            matmul(weights, pairs).reshape(-1, size, size) + extra
        )
        # A ridge holds just the directions that no sample determines, and so picks them out.
        plain = inverse((weights > 0).astype(y.dtype), ridge * identity)
        loose = lax.stop_gradient(ridge * matmul(plain.mT, plain))
        root = inverse(weights / largest, matmul(loose, loose) + ridge / 32 * identity)
        solution, residuals = jnp.zeros((len(y), size), y.dtype), y
        for _ in range(3):  # each round clears the last one's rounding
            pull = matmul(weights / largest * residuals, columns.T)[..., None]
            step = matmul(root.mT, matmul(root, pull))[..., 0]
            solution, residuals = solution + step, residuals - matmul(step, columns)
        df = jnp.sum(weights > 0, axis=1) - size + jnp.round(jnp.trace(loose, axis1=1, axis2=2))
        s2 = jnp.sum(weights * residuals**2, axis=1) / jnp.maximum(df, 1)
        return (
            matmul(solution, basis),
            matmul(root, basis) * lax.rsqrt(largest)[..., None],
            matmul(loose, basis),
            s2,
            df,
        )

    solution, root, loose, s2, df = map_blocks(
        fit_rows, (y, weights), max(len(design), size * size)
    )
    valid = passes(_checks(y, design, weights))
    solution, s2 = (jnp.where(valid, x, jnp.nan) for x in (solution, s2))
    loose = jnp.stack([loose, jnp.broadcast_to(basis, loose.shape)], axis=1)
    coef = jnp.where(_is_determined(loose), solution, jnp.nan)
    return LinearModels(coef, SampleVariance(s2, df=df), solution, root, loose, None), valid


def _is_determined(loose: Array) -> Array:
    squares = jnp.sum(loose**2, axis=2)
    return squares[:, 0] < 1e-4 * squares[:, 1]


@promoting
def _contrasted(models: LinearModels, weights: Array) -> tuple[Array, Array, SampleVariance]:
    known = _is_determined(matmul(models._loose, weights))
    se = jnp.linalg.norm(matmul(models._root, weights), axis=1)
    variances = models.variances._replace(_mask=known.astype(se.dtype))
    return matmul(models._solution, weights), se, variances
