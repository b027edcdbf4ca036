"""Linear algebra on the few columns of one regression, in forms that fuse when batched."""

import jax.numpy as jnp
from jax import Array, lax

# Up to this size, library calls cost more than the arithmetic.
_SMALL = 4


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for a matrix and a matrix or vector, at full precision on every device."""
    if b.ndim == 1:
        return matmul(a, b[:, None])[:, 0]
    if 0 < a.shape[1] <= _SMALL:
        terms = [a[:, j, None] * b[j] for j in range(a.shape[1])]
        return sum(terms[1:], terms[0])
    return jnp.matmul(a, b, precision="highest")


def inner_products(rows: Array, others: Array) -> Array:
    """The inner product of each row with each row of `others`."""
    if 0 < len(rows) <= _SMALL:
        # Row by row: jaxlib 0.10 miscompiles some batched sums over a product of two broadcasts.
        return jnp.stack([jnp.sum(row * others, axis=-1) for row in rows])
    return jnp.matmul(rows, others.T, precision="highest")


def squared_norms(rows: Array) -> Array:
    """Each column's sum of squares."""
    return matmul((rows * rows).T, jnp.ones(len(rows), rows.dtype))


def projections(columns: Array, terms: Array, used: Array | bool) -> Array:
    """Each column's inner product with `terms`, over the `used` places. Columns broadcast."""
    # Without the `where`, XLA's CPU code for a sum over a broadcast is many times slower.
    return jnp.sum(jnp.where(used, columns * terms, 0), axis=-1)


def gram(columns: Array, weights: Array, used: Array | bool) -> Array:
    """The columns' weighted inner products with each other. Weights are 0 unless `used`."""
    if len(columns) > 2 * _SMALL:
        return inner_products(columns * weights, columns)
    return projections(columns, (columns * weights)[:, None], used)


def inverse_cholesky(matrix: Array) -> Array:
    """The lower triangular F with F·matrix·Fᵀ = I, so that matrix⁻¹ = FᵀF."""
    size = len(matrix)
    if size <= 1:
        return jnp.sqrt(matrix) / matrix  # jaxlib 0.10 does not vectorise rsqrt

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, factor = state
        multipliers = jnp.where(jnp.arange(size) > j, rest[j] / rest[j, j], 0)[:, None]
        return rest - multipliers * rest[j], factor - multipliers * factor[j]

    start = (matrix, jnp.eye(size, dtype=matrix.dtype))
    reduced, factor = lax.fori_loop(0, size - 1, eliminate, start, unroll=size <= _SMALL)
    return factor * lax.rsqrt(diagonal(reduced))[:, None]


def diagonal(matrix: Array) -> Array:
    """The diagonal of a square matrix, without a gather."""
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=1)


def orthogonalise(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Pivoted modified Gram-Schmidt, which stays accurate when the weights differ by many orders.

    Returns:
        T such that the rows of T·rows are orthogonal under the weights, and their squared norms.
    """
    size = len(rows)

    def eliminate(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        transform, rest, waiting = state
        norms = projections(rest**2, weights, weights > 0)
        chosen = jnp.arange(size) == jnp.argmax(jnp.where(waiting, norms, -1))
        pick = lambda x: jnp.sum(jnp.where(chosen[:, None], x, 0), axis=0)
        pivot, norm, waiting = pick(rest), pick(norms[:, None]), waiting & ~chosen
        products = projections(rest, weights * pivot, weights > 0)
        multipliers = jnp.where(waiting & (norm > 0), products / norm, 0)[:, None]
        return transform - multipliers * pick(transform), rest - multipliers * pivot, waiting

    start = (jnp.eye(size, dtype=rows.dtype), rows, jnp.ones(size, bool))
    transform, rest, _ = lax.fori_loop(0, size - 1, eliminate, start)
    return transform, projections(rest**2, weights, weights > 0)


def solve(root: Array, vector: Array) -> Array:
    """matrix⁻¹ · vector, given the matrix's `inverse_cholesky`."""
    return matmul(root.T, matmul(root, vector))


def log_diagonal(root: Array) -> Array:
    """The log determinant of a triangular matrix."""
    return jnp.sum(jnp.log(diagonal(root)))
