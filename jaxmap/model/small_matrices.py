"""Factorisations of matrices of a few rows, written out.

A filter makes some at every step, and on a CPU a call to LAPACK costs many times their arithmetic.
Each function takes and returns what JAX's of the same name does, with any leading axes.
"""

from typing import Any

import jax
import jax.numpy as jnp

MOST_ROWS = 4


def cholesky(matrix: jax.Array) -> jax.Array:
    """The diagonal is kept apart, so that an infinite variance never multiplies a zero."""
    index, is_definite = jnp.arange(matrix.shape[-1]), jnp.array(True)
    below: list[jax.Array] = []
    columns = []
    for k in range(len(index)):
        column = matrix[..., k] - sum(earlier * earlier[..., k, None] for earlier in below)
        pivot = column[..., k, None]
        is_definite &= pivot > 0
        root = jnp.sqrt(pivot)
        below.append(jnp.where(index > k, column, 0.0) / root)
        columns.append(jnp.where(index == k, root, below[-1]))
    return jnp.where(is_definite[..., None], jnp.stack(columns, -1), jnp.nan)


def triangular_solve(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool = False,
    unit_diagonal: bool = False,
    conjugate_a: bool = False,
) -> jax.Array:
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b, size = b if left_side else b.mT, a.shape[-1]
    rows: dict[int, jax.Array] = {}
    for k in range(size) if lower else reversed(range(size)):
        row = b[..., k, :] - sum(a[..., k, j, None] * known for j, known in rows.items())
        rows[k] = row if unit_diagonal else row / a[..., k, k, None]
    return jnp.stack([rows[k] for k in range(size)], -2 if left_side else -1)


def _eliminated(table: jax.Array) -> tuple[jax.Array, Any]:
    """The upper triangle by partial pivoting, and the sign of the rows' permutation."""
    rows: list[Any] = list(jnp.unstack(table, axis=-2))
    sign: Any = 1.0
    for k in range(len(rows)):
        below = range(k + 1, len(rows))
        for i in below:
            swap = jnp.abs(rows[i][..., k, None]) > jnp.abs(rows[k][..., k, None])
            rows[k], rows[i] = jnp.where(swap, rows[i], rows[k]), jnp.where(swap, rows[k], rows[i])
            sign = jnp.where(swap[..., 0], -sign, sign)
        pivot = rows[k][..., k, None]
        # Without the pivot, whose multiples are never read and would be NaN if it is infinite.
        rest = jnp.where(jnp.arange(table.shape[-1]) > k, rows[k], 0.0)
        for i in below:
            rows[i] -= rows[i][..., k, None] / jnp.where(pivot == 0, 1.0, pivot) * rest
    return jnp.stack(rows, -2), sign


def solve(a: jax.Array, b: jax.Array) -> jax.Array:
    columns, size = b[:, None] if b.ndim == 1 else b, a.shape[-1]
    batch = jnp.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    sides = [jnp.broadcast_to(side, batch + side.shape[-2:]) for side in (a, columns)]
    table = _eliminated(jnp.concatenate(sides, -1))[0]
    found = triangular_solve(table[..., :size], table[..., size:], left_side=True, lower=False)
    return found[..., 0] if b.ndim == 1 else found


def slogdet(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    table, sign = _eliminated(a)
    pivots = jnp.stack([table[..., k, k] for k in range(a.shape[-1])], -1)
    return sign * jnp.sign(pivots).prod(-1), jnp.log(jnp.abs(pivots)).sum(-1)
