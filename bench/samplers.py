"""The peers of jm.cross_check: NUTS with its defaults, on the same density."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to
from numpyro.infer import NUTS

WARM_UP, DRAWS, CHAINS = 1000, 1000, 4


class Posterior:
    """A model's density on a flat unconstrained vector, with NumPyro's maps and Jacobians."""

    def __init__(self, model, data):
        self.model, zeros = model, {}

        def at_zero(site):
            transform = biject_to(site.support)
            zeros[site.name] = jnp.zeros(transform.inverse_shape(site.shape))
            return transform(zeros[site.name])

        model.run(at_zero, data)
        flat, self.unravel = ravel_pytree(zeros)
        self.size = flat.size

    def _run(self, u, data):
        free, jacobians = self.unravel(u), []

        def supply(site):
            transform, x = biject_to(site.support), free[site.name]
            value = transform(x)
            jacobians.append(jnp.sum(transform.log_abs_det_jacobian(x, value)))
            return value

        return self.model.run(supply, data), sum(jacobians)

    def log_density(self, u, data):
        run, jacobian = self._run(u, data)
        return jacobian + sum(map(jnp.sum, jax.tree.leaves(run.log_joint())))

    def declared(self, u, data):
        return ravel_pytree(dict(self._run(u, data)[0].params))[0]


def numpyro_nuts(log_density, key, start):
    kernel = NUTS(potential_fn=lambda u: -log_density(u))

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, state.z

    state = kernel.init(key, WARM_UP, start, (), {})
    return jax.lax.scan(step, state, length=WARM_UP + DRAWS)[1][WARM_UP:]


def blackjax_nuts(log_density, key, start):
    import blackjax

    warming, sampling = jax.random.split(key)
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, settings), _ = adaptation.run(warming, start, WARM_UP)
    kernel = blackjax.nuts(log_density, **settings)

    def step(state, key):
        state = kernel.step(key, state)[0]
        return state, state.position

    return jax.lax.scan(step, state, jax.random.split(sampling, DRAWS))[1]


def chain(sampler, posterior, key, data):
    """One chain's draws of the declared parameters, from a start drawn as NumPyro draws it."""
    starting, key = jax.random.split(key)
    start = jax.random.uniform(starting, (posterior.size,), minval=-2, maxval=2)
    draws = sampler(lambda u: posterior.log_density(u, data), key, start)
    return jax.vmap(lambda u: posterior.declared(u, data))(draws)
