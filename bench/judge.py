"""How far points lie from the mode, in posterior sd, by code apart from jaxmap's."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import Lasso

from bench.density import size, take

ACCURACY = 1e-3
_BLOCK = 16  # points are judged in blocks of one size, so the judge compiles once


class Judge:
    """Smooth models: the Newton decrement, where the Hessian is positive definite and one more
    Newton step shrinks it as it would near a true mode. The lasso: the gap to scikit-learn.

    Where some data sets may lack a mode, only those count at which some method has found one.
    """

    def __init__(self, density, data, may_lack_modes=False):
        self.density, self.data, self.count = density, data, size(data)
        self.has_mode = np.full(self.count, not may_lack_modes)
        self._distances = jax.jit(jax.vmap(self._distance))
        self.truth = self._lasso_truth() if density.workload.l1 else None

    def _newton(self, u, data):
        slope = jax.grad(lambda u: self.density.loss(u, data))
        if self.density.is_large:  # conjugate gradients: sound only for a concave density
            gradient, curve = jax.linearize(slope, u)
            step = jax.scipy.sparse.linalg.cg(curve, gradient, tol=1e-8, maxiter=2000)[0]
        else:
            gradient, factor = slope(u), jnp.linalg.cholesky(jax.jacfwd(slope)(u))
            step = jax.scipy.linalg.cho_solve((factor, True), gradient)
        return u - step, jnp.sqrt(gradient @ step)

    def _distance(self, u, data):
        nearer, distance = self._newton(u, data)
        left = self._newton(nearer, data)[1]
        return jnp.where(left <= 0.1 * distance + 1e-7, distance, jnp.inf)

    def _lasso_truth(self):
        X, y = self.data["X"], self.data["y"]
        penalty = self.density.workload.l1 / y.shape[1]
        solver = Lasso(penalty, fit_intercept=False, tol=1e-13, max_iter=100_000)
        return np.stack([solver.fit(*member).coef_.copy() for member in zip(X, y, strict=True)])

    def accurate(self, points, first=0):
        """Which points are at the mode. They belong to the data sets from ``first`` on."""
        points = np.asarray(points)[: self.count - first]
        at = first + np.arange(len(points))
        if self.truth is None:
            block = min(_BLOCK, self.count)
            blocks = np.resize(at, (-(-len(at) // block), block))
            found = [self._distances(points[b - first], take(self.data, b)) for b in blocks]
            distances = np.concatenate(found)[: len(at)]
        else:
            gap = np.einsum("mij,mj->mi", self.data["X"][at], points - self.truth[at])
            distances = np.linalg.norm(gap, axis=1)
        self.has_mode[at] |= distances <= ACCURACY
        return distances <= ACCURACY

    def misses(self, accurate):
        return int(np.sum(~accurate & self.has_mode[: len(accurate)]))

    def share(self, accurate):
        """The accurate share of the first data sets, among those known to have a mode."""
        return float(accurate.sum() / max(self.has_mode[: len(accurate)].sum(), 1))
