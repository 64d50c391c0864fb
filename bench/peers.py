"""The optimisers that jaxmap is compared with, and the ways to run them over a batch."""

import warnings

import jax
import numpy as np
import optax
import optimistix
from scipy.optimize import minimize

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import jaxopt

MAX_STEPS = 500
JAXOPT_DEFAULT_TOL = 1e-3


def jaxopt_lbfgs(density, data, tol):
    solver = jaxopt.LBFGS(density.loss, tol=tol, maxiter=MAX_STEPS, implicit_diff=False, verbose=0)
    return solver.run(density.start, data).params


def optax_lbfgs(density, data, tol):
    def loss(u):
        return density.loss(u, data)

    solver, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry):
        u, state = carry
        value, grad = evaluate(u, state=state)
        move, state = solver.update(grad, state, u, value=value, grad=grad, value_fn=loss)
        return u + move, state

    def unfinished(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < MAX_STEPS) & (optax.tree.norm(grad) > tol))

    return jax.lax.while_loop(unfinished, step, (density.start, solver.init(density.start)))[0]


def optimistix_bfgs(density, data, tol):
    # A dense inverse Hessian would lose on its size alone.
    method = optimistix.LBFGS if density.is_large else optimistix.BFGS
    solver = method(rtol=tol, atol=tol)
    return optimistix.minimise(
        density.loss, solver, density.start, data, max_steps=4 * MAX_STEPS, throw=False
    ).value


PEERS = {
    "optimistix BFGS": optimistix_bfgs,
    "optax L-BFGS": optax_lbfgs,
    "jaxopt L-BFGS": jaxopt_lbfgs,
}


def mapped(function, members, width):
    """``lax.map`` at a width of 1, ``vmap`` over all, and chunks of ``vmap`` in between."""
    if width > 1 and width >= len(jax.tree.leaves(members)[0]):
        return jax.vmap(function)(members)
    return jax.lax.map(function, members, batch_size=width if width > 1 else None)


def batched(peer, density, width):
    def fit_all(data, tol):
        return mapped(lambda member: PEERS[peer](density, member, tol), data, width)

    return fit_all


def scipy_lbfgs(density):
    """A function ``(data, starts) -> point``: the best of L-BFGS-B's runs, with its defaults."""
    gradient = jax.jit(jax.value_and_grad(density.loss))

    def evaluate(u, data):
        value, slope = gradient(u, data)
        return float(value), np.asarray(slope)

    def fit(data, starts):
        data = jax.device_put(data)
        runs = [minimize(evaluate, u, (data,), "L-BFGS-B", jac=True) for u in starts]
        return min(runs, key=lambda run: np.nan_to_num(run.fun, nan=np.inf)).x

    return fit
