"""The convolution of series as a product with a matrix of lags.

XLA's convolution is made for images in float32. On a CPU, it is many times slower than this on
short series in float64.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmap.model.primitives import elementwise

_MOST_PRODUCTS = 1 << 17

# Its slope is one everywhere, so that an infinite weight keeps the derivatives with respect to it.
_keep_finite = elementwise(
    "finite", lambda x: jnp.where(jnp.isfinite(x), x, 0.0), lambda _, x: jnp.ones_like(x)
)


def lagged(eqn: Any) -> Callable[..., jax.Array] | None:
    """A substitute for a ``conv_general_dilated`` of the kind that ``jnp.convolve`` makes."""
    series, weights, result = (var.aval for var in (*eqn.invars, *eqn.outvars))
    steps = (eqn.params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    is_plain = (
        all(tuple(step) == (1,) for step in steps)
        and all(tuple(axes) == (0, 1, 2) for axes in eqn.params["dimension_numbers"])
        and eqn.params["batch_group_count"] == 1
        and series.dtype == weights.dtype == result.dtype
        and weights.shape[1] == 1
    )
    if not is_plain or not 0 < weights.shape[2] * result.size <= _MOST_PRODUCTS:
        return None
    return jax.jit(partial(_correlate, eqn.params["padding"][0]))


def _correlate(padding: tuple[int, int], series: jax.Array, weights: jax.Array) -> jax.Array:
    def one(series: jax.Array, weights: jax.Array) -> jax.Array:
        padded, lags = jax.lax.pad(series, 0.0, [(*padding, 0)]), weights.shape[-1]
        # In rows one longer than the series, each repeat of it starts one place earlier.
        shifted = jnp.resize(padded, (lags, padded.size + 1))
        shifted = shifted[:, : padded.size - lags + 1]
        # An infinite weight must not meet the padding's zeros. Derivatives skip this slower sum.
        positions = jnp.add(*jnp.indices(shifted.shape)) - padding[0]
        is_used = ~jnp.isfinite(weights)[..., None] & (positions >= 0) & (positions < series.size)
        infinite = jnp.where(is_used, jax.lax.stop_gradient(weights[..., None] * shifted), 0.0)
        return _keep_finite(weights) @ shifted + infinite.sum(1)

    count, channels, _ = series.shape
    by_channel = weights.reshape(channels, -1, weights.shape[-1])
    found = jax.vmap(jax.vmap(one), (0, None))(series, by_channel)
    return found.reshape(count, len(weights), -1)
