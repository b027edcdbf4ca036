"""Linear algebra on small matrices, in forms that fuse when batched."""

import jax.numpy as jnp
from jax import Array, lax

# Up to this size, library calls cost more than the arithmetic.
_SMALL = 4
# A CPU adds the terms of a thin product one by one, and so loses digits in a long one.
_LONGEST_SUM = 256
_THIN = 1024  # entries in the product


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for stacks of matrices, or a matrix and a vector, at full precision on any device."""
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    length = a.shape[-1]
    if 0 < length <= _SMALL:
        # Written out, the terms fuse with their neighbours. A sum would be a kernel of its own.
        terms = [a[..., j, None] * b[..., None, j, :] for j in range(length)]
        return sum(terms[1:], terms[0])
    if length <= 4 * _LONGEST_SUM or a.shape[-2] * b.shape[-1] > _THIN:
        return jnp.matmul(a, b, precision="highest")
    count, end = length // _LONGEST_SUM, length - length % _LONGEST_SUM
    left = a[..., :end].reshape(*a.shape[:-1], count, _LONGEST_SUM)
    right = b[..., :end, :].reshape(*b.shape[:-2], count, _LONGEST_SUM, b.shape[-1])
    parts = jnp.matmul(left.swapaxes(-2, -3), right, precision="highest")
    return jnp.sum(parts, axis=-3) + matmul(a[..., end:], b[..., end:, :])


def inner_products(rows: Array, others: Array) -> Array:
    """The inner product of each row with each row of `others`."""
    if 0 < len(rows) <= _SMALL:
        return projections(others, rows[:, None], True)
    return matmul(rows, others.T)


def squared_norms(rows: Array) -> Array:
    """Each column's sum of squares."""
    return matmul((rows * rows).T, jnp.ones(len(rows), rows.dtype))


def projections(columns: Array, terms: Array, used: Array | bool) -> Array:
    """Each column's inner product with `terms`, over the `used` places. Columns broadcast."""
    # Without the `where`, XLA's CPU code for a sum over a broadcast is many times slower.
    return jnp.sum(jnp.where(used, columns * terms, 0), axis=-1)


def weighted_gram(columns: Array, weights: Array, used: Array | bool) -> Array:
    """The columns' weighted inner products with each other. Weights are 0 unless `used`."""
    if len(columns) > 2 * _SMALL:
        return inner_products(columns * weights, columns)
    return projections(columns, (columns * weights)[:, None], used)


def inverse_cholesky(matrix: Array) -> Array:
    """The lower triangular F with F·matrix·Fᵀ = I, so that matrix⁻¹ = FᵀF. It takes stacks."""
    size = matrix.shape[-1]
    if size <= 1:
        return jnp.sqrt(matrix) / matrix  # jaxlib 0.10 does not vectorise rsqrt

    index = jnp.arange(size)

    def eliminate(j: Array, rest: Array) -> Array:
        """The factor takes the places below the diagonal as they are cleared."""
        row = lax.dynamic_index_in_dim(rest, j, -2, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, j, -1, allow_negative_indices=False)
        multipliers = (row / pivot).mT
        cleared = jnp.where(index == j, -multipliers, rest - multipliers * row)
        return jnp.where(index[:, None] > j, cleared, rest)

    reduced = lax.fori_loop(0, size - 1, eliminate, matrix, unroll=size <= _SMALL)
    factor = jnp.where(index[:, None] > index, reduced, index[:, None] == index)
    return factor * lax.rsqrt(diagonal(reduced))[..., None]


def diagonal(matrix: Array) -> Array:
    """The diagonal of a square matrix, or of each of a stack, without a gather."""
    size = matrix.shape[-1]
    return lax.slice_in_dim(matrix.reshape(*matrix.shape[:-2], size * size), 0, None, size + 1, -1)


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


def ridged_root(columns: Array, weights: Array, used: Array) -> Array:
    """`inverse_cholesky` for a rough least-squares fit, whose columns may be collinear."""
    gram = weighted_gram(columns, weights, used)
    return inverse_cholesky(gram + jnp.diag(1e-5 * diagonal(gram) + 1e-20))
