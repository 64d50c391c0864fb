"""Intervals whose ends may be infinite in some elements, which NumPyro's bijections cannot map."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

BOUNDED = constraints.interval | constraints.greater_than | constraints.less_than


class ExtendedInterval(constraints.Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def __call__(self, x: Any) -> jax.Array:
        return (x >= self.lower_bound) & (x <= self.upper_bound)

    def __repr__(self) -> str:
        return f"Interval(lower_bound={self.lower_bound}, upper_bound={self.upper_bound})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.lower_bound, self.upper_bound), (("lower_bound", "upper_bound"), {})


def get_bounds(support: Any) -> tuple[Any, Any]:
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def extend_intervals(support: Any) -> Any:
    """``support``, with an ``ExtendedInterval`` for each interval in it."""
    if isinstance(support, constraints.independent):
        base = extend_intervals(support.base_constraint)
        return constraints.independent(base, support.reinterpreted_batch_ndims)
    if isinstance(support, constraints.cat):
        return constraints.cat(
            list(map(extend_intervals, support.cseq)), support.dim, support.lengths
        )
    return ExtendedInterval(*get_bounds(support)) if isinstance(support, BOUNDED) else support


class _ToExtendedInterval(Transform):
    """In each element, the map that ``biject_to`` gives for its finite ends."""

    def __init__(self, interval: ExtendedInterval) -> None:
        self.interval = interval

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real

    @property
    def codomain(self) -> ExtendedInterval:
        return self.interval

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.interval,), (("interval",), {})

    def _get_ends(self) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        """Which elements have both ends, a lower end and an upper end; and finite ends for all."""
        low, high = get_bounds(self.codomain)
        has_low, has_high = ~jnp.isinf(low), ~jnp.isinf(high)
        low, high = jnp.where(has_low, low, 0.0), jnp.where(has_high, high, 0.0)
        return [has_low & has_high, has_low, has_high], low, high

    def __call__(self, x: Any) -> jax.Array:
        cases, low, high = self._get_ends()
        gap = jnp.exp(jnp.where(cases[1] ^ cases[2], x, 0.0))
        return jnp.select(cases, [low + (high - low) * jax.nn.sigmoid(x), low + gap, high - gap], x)

    def _inverse(self, y: Any) -> jax.Array:
        (_, has_low, has_high), low, high = self._get_ends()
        above = jnp.log(jnp.where(has_low, y - low, 1.0))
        below = jnp.log(jnp.where(has_high, high - y, 1.0))
        return jnp.select([has_low, has_high], [above - below, below], y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        cases, low, high = self._get_ends()
        log_width = jnp.log(jnp.where(cases[0], high - low, 1.0))
        return jnp.select(cases, [log_width - jax.nn.softplus(x) - jax.nn.softplus(-x), x, x], 0.0)


biject_to.register(ExtendedInterval, _ToExtendedInterval)
