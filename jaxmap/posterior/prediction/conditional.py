"""Drawing marginalized effects from their Laplace approximation given the other parameters.

A centred hierarchy is a funnel, which no one normal fits and in which NUTS diverges. Given the
group scale its effects are nearly normal, so these draws follow the funnel at every width.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.marginal.integral import Integral
from jaxmap.marginal.objective import Marginal
from jaxmap.marginal.partition import Partition
from jaxmap.model.model import Values
from jaxmap.model.unconstrained import Unconstrained


class ConditionalProposal:
    """``inner`` indexes the marginalized coordinates of ``problem``."""

    def __init__(self, marginal: Marginal, problem: Unconstrained) -> None:
        self.problem, self.blocks = problem, marginal.blocks
        spans = problem.free.spans()
        self.inner = np.r_[*(spans[name] for name in marginal.effects.shapes)]

    def __call__(self, points: jax.Array, data: Values) -> jax.Array:
        """Turn the standard normal ``inner`` coordinates of each point into effects.

        A last column holds the log density of the point as it was given: the joint's, plus the
        log Jacobian of this map.
        """
        return jax.lax.map(lambda point: self._transform(point, data), points)

    def _transform(self, point: jax.Array, data: Values) -> jax.Array:
        def compute_loss(effects: jax.Array) -> jax.Array:
            return self.problem.loss(point.at[self.inner].set(effects), data)

        integral = Integral(self.blocks, self.problem.work)
        result = integral.run_newton(Partition(compute_loss), jnp.zeros(len(self.inner)))
        factor = jnp.linalg.cholesky(result.inverse)
        effects = result.effects + self.blocks.multiply(factor, point[self.inner])
        log_jacobian = jnp.sum(jnp.log(self.blocks.join(jnp.diagonal(factor, 0, 1, 2))))
        return jnp.append(point.at[self.inner].set(effects), log_jacobian - compute_loss(effects))
