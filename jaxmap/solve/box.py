"""The solver's own coordinates on a box. They never change the answer.

A bounded coordinate ``x`` is searched as its log or logit ``u``, which suits any units, until it
nears an edge. It then turns *linear*: ``u`` is ``x`` itself and steps are projected onto the edge.
Coordinates with kinks are always linear. The methods take NumPy or JAX arrays.
"""

from typing import Any, Protocol

import jax
import numpy as np

from jaxmap.solve.precision import DOUBLE, Precision

EDGE_GAP = DOUBLE.edge_gap


class Problem(Protocol):
    """A loss on the box from ``lower`` (0 or -inf) to ``upper`` (1 or inf), for any data."""

    size: int
    lower: np.ndarray
    upper: np.ndarray
    work: int  # the size of the largest array that the loss computes

    @property
    def has_kinks(self) -> bool: ...

    @property
    def loss(self) -> Any: ...

    def kinks(self, x: jax.Array, data: Any) -> tuple[jax.Array, jax.Array]: ...

    def resolution(self, x: jax.Array, data: Any) -> jax.Array: ...

    def cancellation(self, x: jax.Array, data: Any) -> jax.Array: ...

    def declare(self, x: jax.Array, data: Any) -> jax.Array: ...


class Box:
    def __init__(self, lower: np.ndarray, upper: np.ndarray, precision: Precision = DOUBLE) -> None:
        self.size, self.precision = lower.size, precision
        self.bounded = np.isfinite(lower)
        self.unit = np.isfinite(upper)
        self.floor = np.where(self.bounded, precision.edge_gap, -np.inf)
        self.ceiling = np.where(self.unit, 1 - np.exp(-precision.logit_limit), np.inf)
        self.lowest_u = np.where(self.bounded, -precision.log_limit, -np.inf)
        self.highest_u = np.where(self.unit, precision.logit_limit, -self.lowest_u)

    def squashed(self, linear: Any) -> Any:
        return self.bounded & ~linear

    def to_box(self, u: Any, linear: Any) -> Any:
        if not self.bounded.any():
            return u
        xp = u.__array_namespace__()
        squashed = self.squashed(linear)
        x = xp.exp(xp.where(squashed, u, 0.0))
        if self.unit.any():
            odds = xp.exp(-xp.where(squashed & self.unit, u, 0.0))
            x = xp.where(self.unit, 1 / (1 + odds), x)
        return xp.where(squashed, x, u)

    def from_box(self, x: np.ndarray, linear: np.ndarray) -> np.ndarray:
        squashed = self.squashed(linear)
        x = np.clip(x, self.floor, self.ceiling)
        inner = np.where(squashed, x, 0.5)
        u = np.log(inner) - np.log1p(-np.where(self.unit, inner, 0.0))
        return np.where(squashed, np.clip(u, self.lowest_u, self.highest_u), x)

    def clip(self, u: np.ndarray, linear: np.ndarray) -> np.ndarray:
        lowest = np.where(linear, self.floor, self.lowest_u)
        return np.clip(u, lowest, np.where(linear, self.ceiling, self.highest_u))

    def stretch(self, x: np.ndarray, linear: np.ndarray) -> np.ndarray:
        """dx/du."""
        return np.where(self.squashed(linear), x * (1 - np.where(self.unit, x, 0.0)), 1.0)
