"""The highest mode of effects whose density may have several.

All independent components are searched at once, and each keeps its own best mode. A round runs
Newton's method from a few starts, and then screens many candidates by value for the next starts:

1. Points that make one residual zero. A heavy-tailed or mixture likelihood has its modes where
   some rows are fitted and the others are outliers.
2. For a small vector of effects, points that make several residuals zero: the elemental subsets
   of robust regression.
3. Points along each effect's axis at which the loss is decreasing again.

The rounds end when no component improves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.marginal.blocks import Loss
from jaxmap.marginal.convexity import extract_residuals
from jaxmap.marginal.integral import Integral, NewtonResult, invert_shifted
from jaxmap.marginal.partition import Components

_SLOT_COUNT = 6  # starts in a round: two from each of the three kinds of candidate
_SPARE_ROUNDS = 12  # beyond one for each effect of a block
_IMPROVEMENT = 1e-7  # in log density; Newton's method resolves a mode's height to about 1e-8
# A candidate at which the loss has this share of its quadratic model's increase is in the same
# basin as the current mode.
_SAME_BASIN_SHARE = 0.5

_MIN_SINGLES, _MAX_SINGLES, _SINGLES_PER_EFFECT = 64, 1024, 8  # residuals tried in a round
_OUTLIER_SQUARE = 9.0  # larger squared residuals are no likelier to be tried
_SUBSET_COUNT = 64  # with a third of the rows in the best fit, no pair is clean 1 time in 2,000
_MAX_SUBSET_SIZE, _MAX_SUBSET_WIDTH = 4, 8  # beyond these, a random subset is seldom clean
_REDUNDANT = 1e-10  # the share of a residual's variance that the earlier ones leave
# In sd: fine steps where a narrow mode is plausible, and then coarse ones.
_RAY_LENGTHS = np.r_[np.geomspace(0.25, 8, 32), np.geomspace(11, 1e4, 18)]
_MAX_RAY_AXES = 32

_REWEIGHTINGS = 12  # iterations for the start that minimises the absolute residuals
_SMALL_RESIDUAL = 0.1  # bounds their weights


class _Starts(NamedTuple):
    points: jax.Array  # (slot, effect)
    increases: jax.Array  # (slot, component), over the current mode; infinite for an empty slot


class _Round(NamedTuple):
    best: NewtonResult
    starts: _Starts
    is_improving: jax.Array
    number: jax.Array


class ModeSearch:
    def __init__(self, integral: Integral, loss: Loss) -> None:
        self.integral, self.blocks, self.loss = integral, integral.blocks, loss
        self.parts = Components(loss, self.blocks)
        self.compute_residuals = extract_residuals(loss, self.blocks.size)
        self.owners = self.parts.find_owners(self.compute_residuals)

    def find_highest_mode(self) -> NewtonResult:
        """Its distance is NaN if the rounds did not end."""
        zeros = jnp.zeros(self.blocks.size)
        points = jnp.zeros((_SLOT_COUNT, zeros.size)).at[1].set(self._minimize_absolute_residuals())
        increases = jnp.full((_SLOT_COUNT, self.parts.count), jnp.inf, float).at[:2].set(0.0)

        def run_round(state: _Round) -> _Round:
            best, gains = jax.lax.scan(self._try_start, state.best, state.starts)
            is_improving = gains.any() | (state.number == 0)
            starts = self._screen_candidates(best, state.number, is_improving)
            return _Round(best, starts, is_improving, state.number + 1)

        blank = self.integral.make_initial_result(self.parts, zeros, False)
        state = jax.lax.while_loop(
            lambda state: state.is_improving & (state.number < self.blocks.width + _SPARE_ROUNDS),
            run_round,
            _Round(blank, _Starts(points, increases), jnp.array(True), jnp.zeros((), int)),
        )
        distance = jnp.where(state.is_improving, jnp.nan, state.best.distance)
        return state.best._replace(distance=distance)

    def _try_start(self, best: NewtonResult, start: _Starts) -> tuple[NewtonResult, jax.Array]:
        """Each component takes the lower loss, even if that point is no minimum."""
        parts, is_needed = self.parts, start.increases < jnp.inf
        point = jnp.where(parts.expand_parts(is_needed), start.points, best.effects)
        result = self.integral.run_newton(parts, point, is_needed)
        increase = parts.measure_from(best.effects)(result.effects)
        is_lower = is_needed & (increase < -_IMPROVEMENT)
        is_taken = is_lower | (is_needed & ~best.is_minimum & (increase <= _IMPROVEMENT))
        is_moved = parts.expand_parts(is_taken)
        masks = is_moved, self.blocks.split(is_moved)[:, :, None], is_taken, is_taken
        return NewtonResult(*map(jnp.where, masks, result, best, strict=True)), is_lower.any()

    def _minimize_absolute_residuals(self) -> jax.Array:
        """A start that follows the majority of rows, by iteratively reweighted least squares."""

        def reweight(_: jax.Array, effects: jax.Array) -> jax.Array:
            residuals, linear = jax.linearize(self.compute_residuals, effects)
            weights = 1 / jnp.maximum(jnp.abs(residuals), _SMALL_RESIDUAL)
            _, gradient, hessian = self.integral.compute_derivatives(
                lambda step: weights @ (residuals + linear(step)) ** 2, jnp.zeros_like(effects)
            )
            moved = effects - self.blocks.multiply(invert_shifted(hessian)[0], gradient)
            return jnp.where(jnp.isfinite(moved), moved, effects)

        return jax.lax.fori_loop(0, _REWEIGHTINGS, reweight, jnp.zeros(self.blocks.size))

    def _screen_candidates(self, best: NewtonResult, number: Any, is_needed: Any) -> _Starts:
        points = jnp.zeros((_SLOT_COUNT, self.blocks.size))
        starts = _Starts(points, jnp.full((_SLOT_COUNT, self.parts.count), jnp.inf, float))
        compute_increase = self.parts.measure_from(best.effects)
        if self.owners.size:
            starts = self._screen_residual_moves(starts, best, compute_increase, number, is_needed)
        return self._screen_rays(starts, best, compute_increase, is_needed)

    def _offer(self, starts: _Starts, slot: Any, point: jax.Array, increase: Any) -> _Starts:
        is_better = increase < starts.increases[slot]
        point = jnp.where(self.parts.expand_parts(is_better), point, starts.points[slot])
        increase = jnp.where(is_better, increase, starts.increases[slot])
        return _Starts(starts.points.at[slot].set(point), starts.increases.at[slot].set(increase))

    def _screen_residual_moves(
        self,
        starts: _Starts,
        best: NewtonResult,
        compute_increase: Callable[[jax.Array], jax.Array],
        number: jax.Array,
        is_needed: jax.Array,
    ) -> _Starts:
        parts, owners, width = self.parts, self.owners, self.blocks.width
        residuals, pullback = jax.vjp(self.compute_residuals, best.effects)
        draws = 1 - np.random.default_rng(0).uniform(size=owners.size)
        row_counts = jax.ops.segment_sum(jnp.ones_like(owners), owners, parts.count)
        limit = np.clip(_SINGLES_PER_EFFECT * width, _MIN_SINGLES, _MAX_SINGLES)
        single_count = jnp.minimum(row_counts.max(), limit)
        subset_count = _SUBSET_COUNT if 1 < width <= _MAX_SUBSET_WIDTH else 0
        subset_size = min(width, _MAX_SUBSET_SIZE)

        def redraw(turn: Any) -> jax.Array:
            """Other uniform numbers for each turn: the fractional parts of large multiples."""
            return draws * (turn + 1) * 1e4 % 1

        def select_largest(keys: jax.Array) -> jax.Array:
            largest = jax.ops.segment_max(keys, owners, parts.count + 1)
            return (keys == largest[owners]) & (keys > -jnp.inf) & (owners < parts.count)

        def screen(index: jax.Array, carry: tuple[_Starts, jax.Array]) -> tuple[_Starts, jax.Array]:
            starts, keys = carry
            is_subset, first = index >= single_count, select_largest(keys)

            def select(member: jax.Array) -> jax.Array:
                turn = (number * _SUBSET_COUNT + index) * subset_size + member
                return jnp.where(is_subset, select_largest(redraw(turn)), first)

            size = jnp.where(is_subset, subset_size, 1)
            move, distance = self._solve_residuals(best, residuals, pullback, select, size)
            increase = compute_increase(best.effects + move)
            increase = jnp.where(increase < _SAME_BASIN_SHARE * distance / 2, increase, jnp.inf)
            starts = self._offer(starts, 2 * is_subset + index % 2, best.effects + move, increase)
            return starts, jnp.where(first, -jnp.inf, keys)

        # Sampling without replacement, in proportion to weights, by exponential keys.
        keys = jnp.log(redraw(number)) / jnp.minimum(residuals**2, _OUTLIER_SQUARE)
        keys = jnp.where(jnp.isnan(keys), -jnp.inf, keys)
        count = is_needed * (single_count + subset_count)
        return jax.lax.fori_loop(0, count, screen, (starts, keys))[0]

    def _solve_residuals(
        self,
        best: NewtonResult,
        residuals: jax.Array,
        pullback: Callable[[jax.Array], Any],
        select: Callable[[jax.Array], jax.Array],
        size: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """The shortest move that makes ``size`` selected residuals zero in each component.

        Lengths are in the Hessian's metric, and the squared length is returned too. The residuals
        are linearised, and their gradients are made orthogonal by Gram-Schmidt.
        """
        parts = self.parts

        def add_constraint(member: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            move, distance, basis = carry
            is_selected = select(member)
            (gradient,) = pullback(is_selected.astype(float))
            selected = jnp.where(is_selected, residuals, 0.0)
            residual = jax.ops.segment_sum(selected, self.owners, parts.count)
            residual += parts.sum_parts(gradient * move)
            whole = self.blocks.multiply(best.inverse, gradient)
            overlaps = jax.vmap(lambda unit: parts.expand_parts(parts.sum_parts(unit * gradient)))
            direction = whole - jnp.sum(overlaps(basis) * basis, 0)
            variance = parts.sum_parts(gradient * direction)
            is_new = variance > _REDUNDANT * parts.sum_parts(gradient * whole)
            scale = jnp.where(is_new, jax.lax.rsqrt(variance), 0.0)
            unit = direction * parts.expand_parts(scale)
            move -= unit * parts.expand_parts(residual * scale)
            return move, distance + (residual * scale) ** 2, basis.at[member].set(unit)

        basis = jnp.zeros((min(self.blocks.width, _MAX_SUBSET_SIZE), self.blocks.size))
        initial = basis[0], jnp.zeros(parts.count), basis
        return jax.lax.fori_loop(0, size, add_constraint, initial)[:2]

    def _screen_rays(
        self,
        starts: _Starts,
        best: NewtonResult,
        compute_increase: Callable[[jax.Array], jax.Array],
        is_needed: jax.Array,
    ) -> _Starts:
        """Move one effect of each block, with the others at their predicted conditional modes."""
        width = self.blocks.width
        axes = np.linspace(0, width - 1, min(width, _MAX_RAY_AXES)).astype(int)

        def screen(index: jax.Array, carry: tuple[_Starts, jax.Array]) -> tuple[_Starts, jax.Array]:
            starts, previous = carry
            ray, step = jnp.divmod(index, len(_RAY_LENGTHS))
            axis, side = jnp.asarray(axes)[ray // 2], ray % 2
            direction = best.inverse[:, :, axis] / jnp.sqrt(best.inverse[:, axis, axis, None])
            length = (1 - 2 * side) * jnp.asarray(_RAY_LENGTHS)[step]
            point = best.effects + length * self.blocks.join(direction)
            increase = compute_increase(point)
            is_decreasing = increase < jnp.where(step == 0, 0.0, previous)
            offered = jnp.where(is_decreasing, increase, jnp.inf)
            return self._offer(starts, _SLOT_COUNT - 2 + side, point, offered), increase

        count = is_needed * 2 * len(axes) * len(_RAY_LENGTHS)
        return jax.lax.fori_loop(0, count, screen, (starts, jnp.zeros(self.parts.count)))[0]
