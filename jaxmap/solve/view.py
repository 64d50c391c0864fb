"""One data set's loss as one search sees it: in its coordinates, frame and mask."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.solve.box import Box, Problem

_SMALL = 16  # up to this size, a product written out beats a batched matrix routine
_KINK_ULPS = 16


class Setting(NamedTuple):
    """What differs from one search to another.

    A step ``z`` moves the point by ``frame @ z``; a good frame makes the curvature in ``z`` the
    identity. A linear or held coordinate must move with its own entry of ``z`` alone. For a large
    problem the frame is a vector: the diagonal.
    """

    frame: Any
    linear: Any
    held: Any


class Stops(NamedTuple):
    """Which coordinates sit on an edge or a kink."""

    low: jax.Array
    high: jax.Array
    kink: jax.Array


def times(matrix: jax.Array, vector: jax.Array, transposed: bool = False) -> jax.Array:
    if matrix.ndim == 1:
        return matrix * vector
    if vector.size <= _SMALL:
        return jnp.sum((matrix.T if transposed else matrix) * vector, -1)
    return vector @ matrix if transposed else matrix @ vector


def steepest(right: jax.Array, left: jax.Array, stops: Stops, slack: float = 0.0) -> jax.Array:
    """The gradient; on a stop, the slope of the side that descends, or zero if neither does."""
    up = jnp.where(stops.high, 0.0, jnp.minimum(right, 0.0))
    down = jnp.where(stops.low, 0.0, jnp.maximum(left, 0.0))
    slope = jnp.where(-up > down, up, down)
    slope = jnp.where(jnp.abs(slope) > slack, slope, 0.0)
    return jnp.where(stops.low | stops.high | stops.kink, slope, right)


class View:
    """``projected`` is static: without it, none of the work for edges and kinks is compiled."""

    def __init__(
        self, problem: Problem, data: Any, setting: Setting, projected: bool, box: Box
    ) -> None:
        self.problem, self.data, self.projected = problem, data, projected
        self.box = box
        self.frame, self.held = setting.frame, setting.held
        self.linear: Any = setting.linear if projected else np.zeros(problem.size, bool)
        self.own_scale = self.frame if self.frame.ndim == 1 else jnp.diagonal(self.frame)
        self.has_kinks = problem.has_kinks
        if self.has_kinks:
            self.kink_at, self.kink_location = problem.kinks(jnp.full(problem.size, 0.5), data)

    def loss(self, u: jax.Array) -> jax.Array:
        return self.problem.loss(self.box.to_box(u, self.linear), self.data)

    def declare(self, u: jax.Array, stops: Stops) -> jax.Array:
        x = self.box.to_box(u, self.linear)
        x = jnp.where(stops.low, 0.0, jnp.where(stops.high, 1.0, x))
        return self.problem.declare(x, self.data)

    def move(self, z: jax.Array) -> jax.Array:
        return times(self.frame, z)

    def slope(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss, and its gradient in the frame."""
        loss, gradient = jax.value_and_grad(self.loss)(u)
        return loss, times(self.frame, gradient, transposed=True)

    def beside(self, u: jax.Array, stops: Stops, side: Any) -> jax.Array:
        """``u`` moved just off its kinks, where automatic derivatives are arbitrary or wrong."""
        if not self.has_kinks:
            return u
        # Unequal offsets, so that no simple combination of pinned entries is zero either.
        uneven = np.random.default_rng(0).uniform(1, 2, u.size)
        offset = uneven * (
            self.box.precision.edge_gap + _KINK_ULPS * jnp.finfo(u.dtype).eps * jnp.abs(u)
        )
        return jnp.where(stops.kink, u + side * offset, u)

    def slopes(self, u: jax.Array, stops: Stops) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The loss, and its slopes to the right and to the left."""
        if not self.has_kinks:
            loss, gradient = self.slope(u)
            return loss, gradient, gradient
        sides = jnp.stack([self.beside(u, stops, 1.0), self.beside(u, stops, -1.0)])
        losses, (right, left) = jax.lax.map(self.slope, sides)
        return losses[0], right, jnp.where(stops.kink, left, right)

    def stops(self, u: jax.Array) -> Stops:
        kink = jnp.zeros(u.size, bool)
        if self.has_kinks:
            kink = kink.at[self.kink_at].max(self.kink_location == u[self.kink_at]) & self.linear
        return Stops(
            self.linear & (u <= self.box.floor), self.linear & (u >= self.box.ceiling), kink
        )

    def kinked(self) -> jax.Array:
        none = jnp.zeros(self.problem.size, bool)
        return none.at[self.kink_at].max(~jnp.isnan(self.kink_location)) if self.has_kinks else none

    def neighbours(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The nearest stop below and above each linear coordinate."""
        below, above = jnp.asarray(self.box.floor), jnp.asarray(self.box.ceiling)
        if self.has_kinks:
            at, location = self.kink_at, self.kink_location
            below = below.at[at].max(jnp.where(location < u[at], location, -jnp.inf))
            above = above.at[at].min(jnp.where(location > u[at], location, jnp.inf))
        return jnp.where(self.linear, below, -jnp.inf), jnp.where(self.linear, above, jnp.inf)

    def project(self, u: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The end of the step ``z``, cut at edges and at the last kink crossed; and that step."""
        if not self.projected:
            return u + self.move(z), z
        target = u + self.own_scale * z
        end = jnp.clip(target, self.box.floor, self.box.ceiling)
        if self.has_kinks:
            at, location = self.kink_at, self.kink_location
            sign = jnp.sign(end - u)
            crossed = ((location - u[at]) * sign[at] > 0) & ((end[at] - location) * sign[at] >= 0)
            reach = jnp.where(crossed, location * sign[at], -jnp.inf)
            last = jnp.full(u.size, -jnp.inf).at[at].max(reach)
            end = jnp.where(last > -jnp.inf, last * sign + 0.0, end)
        return self.land(u, z, target, end)

    def land(self, u: jax.Array, z: jax.Array, target: Any, end: Any) -> tuple[Any, Any]:
        """Take the step ``z``, with linear coordinates ending exactly at ``end``."""
        z = jnp.where(self.linear & (end != target), (end - u) / self.own_scale, z)
        return jnp.where(self.linear, end, u + self.move(z)), z
