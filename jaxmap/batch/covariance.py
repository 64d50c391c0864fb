"""The covariance at a mode, for fits too large or too many to have kept it."""

from typing import Any

import jax
import numpy as np
import scipy.linalg

from jaxmap.solve.box import EDGE_GAP, Box, Problem

_COLUMNS_AT_ONCE = 32


class CovarianceRoots:
    def __init__(self, problem: Problem) -> None:
        self.box = Box(problem.lower, problem.upper)

        def products(function: Any) -> Any:
            def times(x: jax.Array, vectors: jax.Array, data: Any) -> jax.Array:
                linear = jax.linearize(lambda x: function(x, data), x)[1]
                return jax.lax.map(linear, vectors, batch_size=_COLUMNS_AT_ONCE)

            return jax.jit(times)

        self.curve, self.carry = products(jax.grad(problem.loss)), products(problem.declare)

    def __call__(self, x: np.ndarray, free: np.ndarray, data: Any) -> np.ndarray:
        """A matrix whose product with its transpose is the covariance of the declared entries."""
        x = np.clip(np.where(x == 0, EDGE_GAP, x), self.box.floor, self.box.ceiling)
        basis = np.diag(free.astype(float))
        # The second pass measures the curvature in the first one's frame, which mends its rounding.
        for _ in range(2 if x.size <= 500 else 1):
            curved = np.where(free, np.asarray(self.curve(x, basis, data)), 0.0)
            hessian = (curved @ basis.T)[np.ix_(free, free)]
            hessian[np.diag_indices_from(hessian)] *= 1 + 1e-14
            factor = scipy.linalg.cholesky(hessian, lower=True, overwrite_a=True)
            basis[free] = scipy.linalg.solve_triangular(factor, basis[free], lower=True)
        return np.asarray(self.carry(x, basis, data)).T
