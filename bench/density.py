"""A workload's loss on a flat unconstrained vector, for the peers and the judge.

It has no Jacobian, so its minimum is the declared mode. Nothing here uses jaxmap's own code.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to


def size(data):
    return len(next(iter(data.values())))


def take(data, members):
    return {name: array[members] for name, array in data.items()}


class Density:
    def __init__(self, workload):
        self.workload = workload
        self.maps = {name: biject_to(support) for name, (support, *_) in workload.params.items()}
        start = {n: jnp.broadcast_to(jnp.asarray(v), s) for n, (_, s, v) in workload.params.items()}
        self.start, self.unravel = self._ravel(start)
        self.is_large = self.start.size > 1000  # too large for dense matrices

    def _ravel(self, params):
        return ravel_pytree({name: self.maps[name].inv(value) for name, value in params.items()})

    def loss(self, u, data):
        params = {name: self.maps[name](value) for name, value in self.unravel(u).items()}
        return -sum(map(jnp.sum, self.workload.log_joint(params, data)))

    def flat(self, modes):
        return np.asarray(jax.vmap(lambda params: self._ravel(params)[0])(modes))
