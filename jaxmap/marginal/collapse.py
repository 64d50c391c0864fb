"""Keeping the scale of some effects just off zero.

As a group scale vanishes the marginal density has a finite limit, but it is then the difference of
two terms that grow without one, and its derivatives drown in their rounding. So the integral is
taken at ``hypot(x, floor)``, where the floor is the scale at which the prior's curvature is 1e10
times the data's. That changes the log density by about 1e-10 a group, in any units.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

# From a point of the box to the rough size of each effect's curvature.
Stiffness = Callable[[jax.Array], jax.Array]

MOST_SCALES = 32

_DOMINANCE = 1e10
_TINY, _TINIER, _HUGE = 1e-30, 1e-32, 1e30


def floors(
    x: jax.Array, scales: np.ndarray, is_unit: np.ndarray, prior: Stiffness, total: Stiffness
) -> jax.Array:
    """A floor for each of the coordinates ``scales``; zero for one that collapses no effect."""

    def floor(index: jax.Array, top: jax.Array) -> jax.Array:
        near, nearer = jax.lax.map(
            lambda t: jnp.log(prior(x.at[index].set(t))), jnp.array([_TINY, _TINIER])
        )
        power = jnp.nan_to_num((nearer - near) / np.log(_TINY / _TINIER), posinf=0.0, neginf=0.0)
        rest = jnp.log(_DOMINANCE * total(x.at[index].set(top)))
        each = np.log(_TINY) + (near - rest) / power
        counts = (power > jnp.maximum(0.9 * power.max(), 0.5)) & (rest > np.log(_TINY))
        return jnp.nan_to_num(jnp.exp(jnp.mean(each, where=counts)), posinf=0.0)

    tops = np.where(is_unit[scales], 1 - 1e-9, _HUGE)
    found = jax.lax.map(lambda pair: floor(*pair), (jnp.asarray(scales), jnp.asarray(tops)))
    return jnp.zeros_like(x).at[scales].set(found)


def lifted(x: jax.Array, floor: jax.Array, is_unit: np.ndarray) -> jax.Array:
    square = x**2 + floor**2 * (1 - jnp.where(is_unit, x, 0.0) ** 2)
    return jnp.where(floor > 0, jnp.sqrt(jnp.where(floor > 0, square, 1.0)), x)
