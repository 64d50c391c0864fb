"""The exact curvature at a point, in the frame: as a matrix, or through products when large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.solve.precision import DOUBLE
from jaxmap.solve.view import times

Product = Callable[[jax.Array], jax.Array]

MAX_CG_STEPS = 5_000
_CG_RESIDUAL = 1e-8
# Up to this size, a call to LAPACK costs more than the arithmetic and splits the verdict's kernel.
MOST_ELIMINATED = 32


class Solution(NamedTuple):
    """What the curvature on the free coordinates says about a gradient."""

    step: jax.Array  # Newton's
    definite: jax.Array
    widest: jax.Array  # the largest sd along an axis
    probe: jax.Array  # a step of about one sd along every axis at once
    whiten: Product  # scales a gradient so that the probe's is about one in every entry
    root: jax.Array | None  # its product with its transpose is the inverse curvature
    weakest: jax.Array | None  # a direction of little or negative curvature


def uneven_signs(size: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.7, 1.0, size)


def inverse_cholesky(matrix: jax.Array) -> jax.Array:
    """The inverse of the lower Cholesky factor, with NaN if there is none."""
    size = len(matrix)
    if size > MOST_ELIMINATED:
        eye = jnp.eye(size, dtype=matrix.dtype)
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.scipy.linalg.solve_triangular(factor, eye, lower=True)

    # Columns up to the pivot's hold the inverse so far, and the others what is left of the matrix.
    def eliminate(k: jax.Array, table: jax.Array) -> jax.Array:
        index = jnp.arange(size)
        row = jax.lax.dynamic_index_in_dim(table, k, 0, False)
        scale = 1 / jnp.sqrt(jax.lax.dynamic_index_in_dim(row, k, 0, False))
        row = jnp.where(index == k, 1.0, row) * scale
        weights = jnp.where(index > k, -row, index == k)
        kept = (index != k)[:, None] & (index != k)
        return jnp.where(kept, table, 0.0) + weights[:, None] * row

    return jnp.tril(jax.lax.fori_loop(0, size, eliminate, matrix))


class DenseCurvature:
    def __init__(self, matrix: jax.Array, least_pivot: float) -> None:
        self.eye, self.least_pivot = np.eye(len(matrix)), least_pivot
        self.summary = (matrix + matrix.T) / 2
        self.diagonal = jnp.diagonal(self.summary)

    def times(self, vector: jax.Array) -> jax.Array:
        return times(jnp.where(vector != 0, self.summary, 0.0), vector)

    def stiffness(self, free: jax.Array) -> jax.Array:
        """One over each coordinate's rough sd, counting its coupling to the free ones."""
        size = jnp.abs(self.diagonal)
        coupling = jnp.where(free & (size > 0), self.summary**2 / size, 0.0)
        return jnp.sqrt(size + jnp.sum(coupling, -1))

    def _factor(self, free: jax.Array, margin: Any) -> tuple[jax.Array, jax.Array]:
        block = jnp.where(free[:, None] & free, self.summary, self.eye)
        inverse = inverse_cholesky(block)
        least = jnp.maximum(margin * jnp.diagonal(block), self.least_pivot)
        return inverse, jnp.all(jnp.diagonal(inverse) ** 2 * least < 1)

    def solve(self, free: jax.Array, gradient: jax.Array) -> Solution:
        inverse, definite = self._factor(free, self.least_pivot)
        inverse = jnp.where(free, inverse, 0.0)

        def whiten(vector: jax.Array) -> jax.Array:
            return times(inverse, jnp.where(free, vector, 0.0))

        step = -times(inverse, whiten(gradient), transposed=True)
        probe = times(inverse, jnp.asarray(uneven_signs(free.size)), transposed=True)
        widest = jnp.sqrt(jnp.max(jnp.sum(inverse**2, 0)))
        return Solution(step, definite, widest, probe, whiten, inverse.T, None)

    def is_definite(self, free: jax.Array, margin: Any, needed: jax.Array) -> jax.Array:
        return self._factor(free, jnp.maximum(margin, self.least_pivot))[1] | ~needed


class MatrixFreeCurvature:
    """Memory is linear in the size.

    Conjugate gradients can solve for a random right-hand side, meeting only positive curvature on
    the way, only if the matrix is positive definite: that is the test used here.
    """

    def __init__(self, product: Product, size: int) -> None:
        self.times = product
        self.size = size
        signs = jax.random.rademacher(jax.random.key(0), (6, size), float)
        products = jax.lax.map(product, signs)
        self.summary = jnp.sqrt(jnp.mean(products**2, 0))  # estimates each row's norm
        self.diagonal = self.summary

    def stiffness(self, free: jax.Array) -> jax.Array:
        return jnp.sqrt(self.summary)

    def _conjugate_gradients(self, free: jax.Array, rhs: jax.Array) -> tuple[jax.Array, ...]:
        rhs = jnp.where(free, rhs, 0.0)
        scale = jnp.where(free & (self.summary > 0), self.summary, 1.0)
        first = jnp.sum(rhs**2 / scale)

        def unfinished(carry: tuple[Any, ...]) -> jax.Array:
            *_, size, positive, count = carry
            return positive & (size > _CG_RESIDUAL**2 * first) & (count < MAX_CG_STEPS)

        def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            solution, residual, direction, size, _, count = carry
            product = jnp.where(free, self.times(direction), 0.0)
            curvature = jnp.sum(direction * product)
            positive = curvature > 1e-13 * jnp.sum(scale * direction**2)
            length = jnp.where(positive, size / curvature, 0.0)
            solution, residual = solution + length * direction, residual - length * product
            new_size = jnp.sum(residual**2 / scale)
            following = residual / scale + new_size / size * direction
            direction = jnp.where(positive, following, direction)
            return solution, residual, direction, new_size, positive, count + 1

        start = jnp.zeros_like(rhs), rhs, rhs / scale, first, jnp.array(True), 0
        solution, _, direction, size, positive, _ = jax.lax.while_loop(unfinished, iterate, start)
        solved = positive & (size <= _CG_RESIDUAL**2 * first)
        return solution, solved, jnp.where(positive, 0.0, direction)

    def _random_rhs(self) -> jax.Array:
        return uneven_signs(self.size) * jnp.sqrt(jnp.where(self.summary > 0, self.summary, 1.0))

    def solve(self, free: jax.Array, gradient: jax.Array) -> Solution:
        rhs = self._random_rhs()
        (step, probe), solved, (_, weakest) = jax.lax.map(
            lambda b: self._conjugate_gradients(free, b), jnp.stack([-gradient, rhs])
        )
        shrink = jnp.sqrt(jnp.maximum(jnp.sum(probe * rhs) / jnp.maximum(free.sum(), 1), 1.0))
        definite = solved.all() & jnp.all(~free | (self.summary > DOUBLE.least_pivot))

        def whiten(vector: jax.Array) -> jax.Array:
            return jnp.where(free, vector * shrink / jnp.sqrt(self.summary), 0.0)

        widest = jnp.max(jnp.where(free, jax.lax.rsqrt(self.summary), 0.0))
        return Solution(step, definite, widest, probe / shrink, whiten, None, weakest)

    def is_definite(self, free: jax.Array, margin: Any, needed: jax.Array) -> jax.Array:
        return self._conjugate_gradients(free & needed, self._random_rhs())[1]
