"""Covariance matrices by their roots, which keep twice as many digits of a small eigenvalue."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.numerics.linalg import diagonal, inverse_cholesky, matmul
from jaxeb.numerics.special import safe_sqrt
from jaxeb.runtime.blocks import one_at_a_time
from jaxeb.runtime.promotion import promoting

_MOST_CANCELLATION = 8  # the factor by which a whitener's last pass may magnify rounding
_MOST_PASSES = 8


# `matmul` for large stacks. It is traced once for each shape, and its derivative is one operation,
# which compiles faster than the derivatives of every term.
product = jax.custom_jvp(jax.jit(matmul))
product.defjvps(
    lambda change, _, a, b: jnp.matmul(change, b, precision="highest"),
    lambda change, _, a, b: jnp.matmul(a, change, precision="highest"),
)


def gram(root: Array) -> Array:
    """root · rootᵀ, for a stack of matrices."""
    return product(root, root.mT)


def transform(matrices: Array, vectors: Array) -> Array:
    """Each matrix times its vector."""
    return product(matrices, vectors[..., None])[..., 0]


# jaxlib's batched LAPACK kernels can deadlock when two run at once, so on a CPU these take a matrix
# at a time. They have no derivatives.
eigh = partial(one_at_a_time, lambda matrix: jnp.linalg.eigh(matrix))
svd = partial(one_at_a_time, lambda matrix: jnp.linalg.svd(matrix))
narrow_root = partial(one_at_a_time, lambda rows: jnp.linalg.qr(rows, "r").T)


def _pivoted_cholesky(matrix: Array) -> tuple[Array, Array]:
    size = len(matrix)
    sd = safe_sqrt(diagonal(matrix))
    unit = jnp.where(sd > 0, sd, 1)
    correlation = jnp.where(jnp.eye(size, dtype=bool), sd > 0, matrix / unit / unit[:, None])

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, left = state
        chosen = jnp.argmax(left)
        column = correlation[chosen] - product(columns[None, :, chosen], columns)[0]
        clear = jnp.max(left) > 2 * size * jnp.finfo(matrix.dtype).eps
        column = jnp.where(clear, column / jnp.sqrt(jnp.where(clear, jnp.max(left), 1)), 0)
        column = jnp.where(left > -jnp.inf, column, 0)
        left = jnp.where(jnp.arange(size) == chosen, -jnp.inf, left - column**2)
        return lax.dynamic_update_index_in_dim(columns, column, j, 0), left

    columns, _ = lax.fori_loop(0, size, eliminate, (jnp.zeros_like(matrix), diagonal(correlation)))
    rest = correlation - gram(columns.T)
    # Beside a variance of 0, any covariance is too much.
    stray = ((sd == 0) & (matrix != 0)) | ~jnp.isfinite(matrix)
    return sd[:, None] * columns.T, jnp.max(jnp.where(stray, 1, jnp.abs(rest)))


def cholesky(matrices: Array) -> tuple[Array, Array]:
    """Roots of a stack of symmetric matrices, singular ones included.

    Returns:
        Roots whose columns beyond the rank are 0, and the largest correlation that each leaves
        unexplained, which is within rounding of 0 if the matrix is positive semidefinite.
    """
    return jnp.vectorize(_pivoted_cholesky, signature="(d,d)->(d,d),()")(matrices)


class Covariance(Pytree, stored_as="covariance"):
    """A matrix, which carries its derivatives even where it is singular, and a root of it."""

    matrix: Array
    root: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """From the symmetric part of `matrix`. The root is a constant under differentiation."""
        matrix = matrix / 2 + matrix.mT / 2
        return cls(matrix, cholesky(lax.stop_gradient(matrix))[0])


@jax.custom_jvp
@jax.jit
def whitener(matrix: Array, root: Array) -> tuple[Array, Array]:
    """F with FᵀF = matrix⁻¹, and the log determinant, where matrix = root · rootᵀ.

    The values come from `root`, which may be wide, and the derivatives from `matrix`. They are
    right for whatever depends on F only through FᵀF.
    """
    size = matrix.shape[-1]
    identity = jnp.eye(size, dtype=root.dtype)

    # Cholesky's method squares the condition number, so it is repeated on the rows that it has
    # whitened until little cancels. Once is usually enough. A breakdown is retried with a ridge.
    def whiten(state: tuple[Array, Array, Array, Array, int]) -> Any:
        factor, rows, ridge, _, count = state
        square = gram(rows)
        step = inverse_cholesky(square * (1 + ridge * identity))
        cancelled = jnp.mean(transform(step**2, diagonal(square)), axis=-1)[..., None, None]
        done = jnp.max(jnp.where((cancelled < _MOST_CANCELLATION) & (ridge == 0), 0, 1.0)) == 0
        step = jnp.where(cancelled < jnp.inf, step, identity)
        ridge = jnp.where(cancelled < jnp.inf, 0, 8 * (ridge + size * jnp.finfo(root.dtype).eps))
        return product(step, factor), product(step, rows), ridge, done, count + 1

    no_ridge = jnp.zeros_like(matrix[..., :1, :1])
    start = (jnp.broadcast_to(identity, matrix.shape), root, no_ridge, jnp.array(False), 0)
    factor = lax.while_loop(lambda s: ~s[3] & (s[4] < _MOST_PASSES), whiten, start)[0]
    return factor, -2 * jnp.sum(jnp.log(diagonal(factor)), axis=-1)


@whitener.defjvp
@promoting
def _whitener_jvp(primals: Any, tangents: Any) -> Any:
    factor, log_det = whitener(*primals)
    change = product(product(factor, tangents[0]), factor.mT)
    return (factor, log_det), (-0.5 * product(change, factor), jnp.sum(diagonal(change), axis=-1))
