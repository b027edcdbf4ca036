"""Covariance matrices by their roots, which keep twice as many digits of a small eigenvalue."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxeb.numerics.linalg import diagonal, orthogonalise
from jaxeb.numerics.special import safe_sqrt


def product(a: Array, b: Array) -> Array:
    """`a @ b` for stacks of matrices, at full precision."""
    # Written as a broadcast and a sum, jaxlib 0.10 compiles this to wrong answers in a batch.
    return jnp.matmul(a, b, precision="highest")


def diagonals(matrices: Array) -> Array:
    """The diagonal of each of a stack of matrices."""
    return jnp.sum(jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), matrices, 0), axis=-1)


def gram(root: Array) -> Array:
    """root · rootᵀ, for a stack of matrices."""
    return product(root, root.mT)


def transform(matrices: Array, vectors: Array) -> Array:
    """Each matrix times its vector."""
    return product(matrices, vectors[..., None])[..., 0]


# jaxlib's batched LAPACK kernels can deadlock when two run at once. These take a matrix at a time,
# and have no derivatives.
eigh = sequential_vmap(lambda matrix: jnp.linalg.eigh(matrix))
svd = sequential_vmap(lambda matrix: jnp.linalg.svd(matrix))
narrow_root = sequential_vmap(lambda rows: jnp.linalg.qr(rows, "r").T)


def _pivoted_cholesky(matrix: Array) -> tuple[Array, Array]:
    size = len(matrix)
    sd = safe_sqrt(diagonal(matrix))
    unit = jnp.where(sd > 0, sd, 1)
    correlation = jnp.where(jnp.eye(size, dtype=bool), sd > 0, matrix / unit / unit[:, None])

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        chosen = jnp.arange(size) == jnp.argmax(diagonal(rest))
        column = jnp.sum(jnp.where(chosen, rest, 0), axis=1)
        pivot = jnp.sum(jnp.where(chosen, column, 0))
        clear = pivot > 2 * size * jnp.finfo(matrix.dtype).eps
        column = jnp.where(clear, column / jnp.sqrt(jnp.where(clear, pivot, 1)), 0)
        return rest - column * column[:, None], column

    rest, columns = lax.scan(eliminate, correlation, length=size)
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


class Covariance(NamedTuple):
    """A matrix, which carries its derivatives even where it is singular, and a root of it."""

    matrix: Array
    root: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """From the symmetric part of `matrix`. The root is a constant under differentiation."""
        matrix = matrix / 2 + matrix.mT / 2
        return cls(matrix, cholesky(lax.stop_gradient(matrix))[0])


@jax.custom_jvp
def whitener(matrix: Array, root: Array) -> tuple[Array, Array]:
    """F with FᵀF = matrix⁻¹, and the log determinant, where matrix = root · rootᵀ.

    The values come from `root`, which may be wide, and the derivatives from `matrix`. They are
    right for whatever depends on F only through FᵀF.
    """
    mixing, norms = orthogonalise(root, jnp.ones_like(root[0]))
    return mixing / jnp.sqrt(norms)[:, None], jnp.sum(jnp.log(norms))


@whitener.defjvp
def _whitener_jvp(primals: Any, tangents: Any) -> Any:
    factor, log_det = whitener(*primals)
    change = product(product(factor, tangents[0]), factor.T)
    return (factor, log_det), (-0.5 * product(change, factor), jnp.sum(diagonal(change)))
