"""The Laplace approximation to an integral over effects, which can be differentiated twice."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.marginal.blocks import Blocks, Loss
from jaxmap.marginal.partition import Partition

_MAX_STEPS = 100
_NEAR = 1e-8  # the squared distance to the inner mode, in sd, before two last steps
_FULL_STEP_DISTANCE = 1e-3  # squared; nearer than this, rounding could mislead a line search
_SUFFICIENT_DECREASE = 0.1  # of what the slope predicts (Armijo's condition)
_LOSS_NOISE = 1e-12  # relative
_MIN_STEP_LENGTH = 1e-12
# Multiples of each row's absolute sum that are added to the diagonal until the matrix is positive
# definite (Levenberg's method). Diagonal dominance guarantees that the last one is enough.
_SHIFTS = np.array([0.0, 1 / 128, 1 / 32, 1 / 8, 1 / 2, 2.0])


class NewtonResult(NamedTuple):
    effects: jax.Array
    inverse: jax.Array  # of the Hessian, by block; it is shifted where it is not positive definite
    distance: jax.Array  # squared, by part; NaN where no step lowers the loss
    is_convex: jax.Array  # by part

    @property
    def is_minimum(self) -> jax.Array:
        return (self.distance <= _NEAR) & self.is_convex


def _factor(matrices: jax.Array) -> jax.Array:
    if matrices.shape[-1] == 1:
        return jnp.sqrt(matrices)
    return jax.lax.linalg.cholesky(matrices)


def invert_shifted(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A positive definite inverse for each matrix, and whether it needed no shift."""
    if matrices.shape[-1] == 1:
        return 1 / jnp.abs(matrices), matrices[:, 0, 0] > 0
    eye = np.eye(matrices.shape[-1])
    row_sums = eye * jnp.sum(jnp.abs(matrices), -1, keepdims=True)

    def try_shifts(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        indices = carry[0] + carry[2]
        factor = _factor(matrices + jnp.asarray(_SHIFTS)[indices, None, None] * row_sums)
        return indices, factor, ~jnp.isfinite(factor).all((1, 2)) & (indices + 1 < len(_SHIFTS))

    initial = jnp.full(len(matrices), -1), matrices, jnp.ones(len(matrices), bool)
    indices, factor, _ = jax.lax.while_loop(lambda carry: carry[2].any(), try_shifts, initial)
    identity = jnp.broadcast_to(eye, factor.shape)
    root = jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    return root.mT @ root, indices == 0


class Integral:
    def __init__(self, blocks: Blocks, work: int) -> None:
        self.blocks, self.work = blocks, work

    def compute_derivatives(self, loss: Loss, effects: jax.Array) -> tuple[jax.Array, ...]:
        (value, gradient), product = jax.linearize(jax.value_and_grad(loss), effects)
        return value, gradient, self.blocks.hessian(lambda v: product(v)[1], self.work)

    def run_newton(self, parts: Partition, start: jax.Array, is_needed: Any = True) -> NewtonResult:
        """Newton's method, with a backtracking line search for each part."""
        blocks = self.blocks

        def iterate(carry: tuple[NewtonResult, jax.Array]) -> tuple[NewtonResult, jax.Array]:
            (effects, _, last_distance, _), step_count = carry
            value, gradient, hessian = self.compute_derivatives(parts.loss, effects)
            inverse, is_convex = invert_shifted(hessian)
            step = -blocks.multiply(inverse, gradient)
            distance = -parts.sum_parts(gradient * step)
            is_alive = jnp.isfinite(distance) & ~jnp.isnan(last_distance)
            step = jnp.where(parts.expand_parts(is_alive), step, 0.0)
            compute_increase = parts.measure_from(effects, value)

            def halve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                length, is_open = carry
                limit = _LOSS_NOISE * jnp.abs(value) - _SUFFICIENT_DECREASE * length * distance
                increase = compute_increase(effects + parts.expand_parts(length) * step)
                is_open &= ~(increase <= limit)
                length = jnp.where(is_open, length / 2, length)
                return length, is_open & (length > _MIN_STEP_LENGTH)

            initial = jnp.ones(parts.count), is_alive & (distance > _FULL_STEP_DISTANCE)
            length, _ = jax.lax.while_loop(lambda carry: carry[1].any(), halve, initial)
            is_alive &= length > _MIN_STEP_LENGTH
            effects += parts.expand_parts(jnp.where(is_alive, length, 0.0)) * step
            is_shifted = ~is_convex[blocks.place // blocks.width]
            is_convex = parts.sum_parts(is_shifted.astype(float)) == 0
            distance = jnp.where(is_alive, distance, jnp.nan)
            return NewtonResult(effects, inverse, distance, is_convex), step_count + 1

        initial = self.make_initial_result(parts, start, is_needed), jnp.zeros((), int)
        return jax.lax.while_loop(
            lambda carry: jnp.any(carry[0].distance > _NEAR) & (carry[1] < _MAX_STEPS),
            iterate,
            initial,
        )[0]

    def make_initial_result(
        self, parts: Partition, start: jax.Array, is_needed: Any
    ) -> NewtonResult:
        """``is_needed`` says which parts may move."""
        shape = *self.blocks.index.shape, self.blocks.width
        distance = jnp.where(is_needed, jnp.full(parts.count, jnp.inf, float), jnp.nan)
        inverse = jnp.broadcast_to(np.eye(shape[-1]), shape)
        return NewtonResult(start, inverse, distance, jnp.zeros(parts.count, bool))

    def follow(self, loss: Loss, effects: jax.Array, inverse: jax.Array) -> jax.Array:
        """The minimum as a function of whatever ``loss`` closes over.

        Each Newton step with a frozen Hessian makes one more order of derivative exact, so nothing
        is differentiated through the solver's loop.
        """
        for _ in range(2):
            effects = effects - self.blocks.multiply(inverse, jax.grad(loss)(effects))
        return effects

    def log_volume(self, loss: Loss, effects: jax.Array) -> jax.Array:
        """What the integral of exp(-loss) adds to its height at the minimum, as a logarithm."""
        factor = _factor(self.compute_derivatives(loss, effects)[2])
        log_roots = jnp.log(jnp.diagonal(factor, 0, 1, 2))
        return self.blocks.size / 2 * np.log(2 * np.pi) - jnp.sum(log_roots)
