"""How much of a loss is lost to cancellation.

Where huge terms cancel, as log-gammas do at 1e15 degrees of freedom, the result can be wrong and
yet perfectly smooth. Nudging the two sides of every sum apart by their last place shows it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmap.tracing.rewriting import rewrite_function

_UP, _DOWN = 1 + 2.0**-52, 1 - 2.0**-52
_NUDGED = {
    "add": jax.jit(lambda a, b: a * _UP + b * _DOWN),
    "sub": jax.jit(lambda a, b: a * _UP - b * _DOWN),
}


def cancellation(loss: Callable[..., jax.Array], x: jax.Array, data: Any) -> jax.Array:
    """Zero where it cannot be told: a nudge may also push a value over the edge of a support."""
    nudged = rewrite_function(loss, lambda _: lambda eqn: _NUDGED.get(eqn.primitive.name))
    return jnp.nan_to_num(jnp.abs(nudged(x, data) - loss(x, data)), posinf=0.0)
