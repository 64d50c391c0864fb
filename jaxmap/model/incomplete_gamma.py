"""The incomplete gamma functions, which JAX can differentiate in their shape only once."""

import jax
import jax.numpy as jnp

from jaxmap.model.primitives import elementwise


def _log(x: jax.Array) -> jax.Array:
    return jnp.log(jnp.where(x == 0, 1.0, x))


def _density(a: jax.Array, x: jax.Array) -> jax.Array:
    """Finite at zero, since a rate times a time of zero is zero whatever the rate."""
    return jnp.where(x == 0, 1.0 * (a == 1), jnp.exp((a - 1) * _log(x) - x - jax.lax.lgamma(a)))


def _shape_curvature(_: jax.Array, a: jax.Array, x: jax.Array) -> jax.Array:
    """A central difference of the exact slope."""
    step = 1e-5 * jnp.minimum(a, jnp.sqrt(a))
    return (_shape_slope(a + step, x) - _shape_slope(a - step, x)) / (2 * step)


_shape_slope = elementwise(
    "shape_slope",
    jax.lax.igamma_grad_a,
    _shape_curvature,
    lambda _, a, x: _density(a, x) * (_log(x) - jax.lax.digamma(a)),
)
lower = elementwise(
    "lower_gamma",
    jax.lax.igamma,
    lambda _, a, x: _shape_slope(a, x),
    lambda _, a, x: _density(a, x),
)
upper = elementwise(
    "upper_gamma",
    jax.lax.igammac,
    lambda _, a, x: -_shape_slope(a, x),
    lambda _, a, x: -_density(a, x),
)
