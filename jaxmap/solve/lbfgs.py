"""The L-BFGS step. jaxopt is unmaintained, so this is the only file that imports it."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import jaxopt


class History(NamedTuple):
    """Steps and the changes in gradient that they made, oldest first. ``rho`` is 0 where empty."""

    steps: jax.Array
    changes: jax.Array
    rho: jax.Array
    gamma: jax.Array


def empty_history(length: int, size: int) -> History:
    pairs = jnp.zeros((length, size))
    return History(pairs, pairs, jnp.zeros(length), jnp.ones(()))


def remember(history: History, step: jax.Array, change: jax.Array, keep: jax.Array) -> History:
    """Add a pair if ``keep``. Shifting, unlike a ring buffer, needs no index per lane."""
    curvature = jnp.sum(step * change)

    def push(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(keep, jnp.concatenate([old[1:], new[None]]), old)

    return History(
        push(history.steps, step),
        push(history.changes, change),
        push(history.rho, 1 / curvature),
        jnp.where(keep, curvature / jnp.sum(change**2), history.gamma),
    )


def direction(history: History, gradient: jax.Array) -> jax.Array:
    """The quasi-Newton step, as jaxopt takes it from the origin with a step size of one.

    The caller evaluates the loss itself, because it may first shorten or project the step.
    """
    solver = jaxopt.LBFGS(
        lambda z: (jnp.zeros(()), gradient),
        value_and_grad=True,
        stepsize=1.0,
        history_size=history.rho.size,
        jit=False,
    )
    origin = jnp.zeros_like(gradient)
    # Without jit, jaxopt's two scans unroll into the caller's trace and XLA can fuse them.
    with jax.disable_jit():
        state = solver.init_state(origin)._replace(
            s_history=history.steps,
            y_history=history.changes,
            rho_history=history.rho,
            gamma=history.gamma,
        )
        return solver.update(origin, state).params
