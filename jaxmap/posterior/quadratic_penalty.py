"""Fits with one declared entry held near a target by a stiff quadratic penalty.

Wherever such a fit converges, the other parameters are at their best for the value that the entry
has there. It is therefore an exact point of the entry's profile, on any support: holding a
coordinate of the box would not hold an entry of a simplex or one with a moving bound.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.batch.chunks import padded
from jaxmap.data.batch import Stack
from jaxmap.model.model import Values
from jaxmap.model.objective import Objective

_PENALTY = "<penalty>"

type Array = np.ndarray | jax.Array


class Ray(NamedTuple):
    """A direction from an entry's mode, and the bound of the support that lies that way.

    Distance along it is linear if the bound is infinite. Otherwise it is the log of the factor by
    which the gap to the bound has shrunk, so that a point at 1e-30 is as easy to reach as any.
    """

    mode: Array
    sign: Array
    bound: Array

    def to_distance(self, value: Array, xp: ModuleType = np) -> Array:
        is_bounded, offset = xp.isfinite(self.bound), self.sign * (value - self.mode)
        bound = xp.where(is_bounded, self.bound, self.mode + self.sign)
        initial_gap = self.sign * (bound - self.mode)
        # Each form of the logarithm keeps the digits that the other loses.
        is_far = is_bounded & (offset > initial_gap / 2)
        near = xp.log1p(-xp.where(is_bounded & ~is_far, offset, 0.0) / initial_gap)
        far = xp.log(xp.where(is_far, self.sign * (bound - value), initial_gap) / initial_gap)
        return xp.where(is_bounded, -xp.where(is_far, far, near), offset)

    def to_value(self, distance: np.ndarray) -> np.ndarray:
        gap = self.bound - self.mode
        bounded = np.where(
            distance > 1,
            self.bound - gap * np.exp(-distance),
            self.mode - gap * np.expm1(-distance),
        )
        return np.where(np.isfinite(self.bound), bounded, self.mode + self.sign * distance)


class PenalizedObjective:
    """A problem for the engine: an objective plus the penalty that its data describes."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.size, self.lower, self.upper = objective.size, objective.lower, objective.upper
        self.work = objective.work
        self.has_kinks = objective.has_kinks
        self.kinks = _hide_penalty(objective.kinks)
        self.resolution = _hide_penalty(objective.resolution)
        self.declare = _hide_penalty(objective.declare)
        self.cancellation = _hide_penalty(objective.cancellation)

    def loss(self, x: jax.Array, data: Values) -> jax.Array:
        entry, target, width, *ray = data[_PENALTY]
        distance = Ray(*ray).to_distance(self.declare(x, data)[entry.astype(int)], jnp)
        return _hide_penalty(self.objective.loss)(x, data) + ((distance - target) / width) ** 2 / 2


def _hide_penalty[T](function: Callable[[jax.Array, Values], T]) -> Callable[..., T]:
    return lambda x, data: function(x, {n: value for n, value in data.items() if n != _PENALTY})


class PenalizedSource:
    """Data sets, each with an entry, a ray, a target distance along it and the penalty's width."""

    def __init__(self, stack: Stack, entries: np.ndarray, rays: Ray) -> None:
        self.stack, self.shared, self.sample = stack, stack.shared, stack.sample
        self._penalties = np.column_stack([entries, np.ones((len(entries), 2)), *rays])

    def __len__(self) -> int:
        return len(self.stack)

    def set_targets(self, members: np.ndarray, targets: np.ndarray, widths: np.ndarray) -> None:
        self._penalties[members, 1:3] = np.column_stack([targets, widths])

    def take(self, members: np.ndarray, capacity: int | None = None) -> dict[str, np.ndarray]:
        penalties = padded(self._penalties[members], capacity or len(members))
        return self.stack.take(members, capacity) | {_PENALTY: penalties}
