"""Stepping along many profiles at once, and finding where each crosses a level.

The depth of a point is sqrt(2 * (the fall in log density)), which counts sd where the density is
normal. Each profile has two rays, one for each side of the mode, and all are refitted as one batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxmap.batch.attempts import Attempts, End, Table
from jaxmap.batch.descent import Job, descend, rounding_error
from jaxmap.batch.engine import Engine
from jaxmap.fitting import afterwards
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.parts import Part
from jaxmap.model.objective import INSIDE
from jaxmap.model.snapshot import cached
from jaxmap.posterior.gaussian import get_entry_bounds
from jaxmap.posterior.quadratic_penalty import PenalizedObjective, PenalizedSource, Ray

POINTS_PER_SIDE = 24  # of a curve, at most

_DEPTH_STEP = 0.3  # between points, for a curve that looks smooth
_DEPTH_STEP_RANGE = 0.02, 0.75  # a smaller step is not recorded, and a larger one is shortened
_STEP_GROWTH_RANGE = 0.3, 64.0
_MAX_LOG_STEP = 16.0  # toward a finite bound; the other parameters cannot follow a longer jump
_PENALTY_WIDTH = 0.01  # as a share of the step, so that the fit ends very near its target
_MAX_STEPS = 150  # enough to reach _MAX_DISTANCE with a few dozen retries
_MAX_FAILURES, _MAX_PLATEAU_FAILURES = 24, 3

# The solver's box spans exp(-100) to exp(100), and a gap to a bound needs a few digits of its own.
_MAX_DISTANCE, _MIN_GAP, _MIN_RELATIVE_GAP = 1e40, 1e-40, 1e-11

_FAR_STEPS = 30  # past this many initial steps, a loss is checked for rounding error
_MAX_ROUNDING_ERROR = 0.01  # in log density

_ROOT_TOLERANCE = 1e-4  # of the last correction, relative to the distance or to the gap left
_MAX_ROOT_STEPS = 40


class Curves(NamedTuple):
    """By ray. The points run outward from the mode, with NaN past the last."""

    values: np.ndarray
    depths: np.ndarray
    limits: np.ndarray  # NaN where the refits failed

    @staticmethod
    def create(shape: tuple[int, ...]) -> Curves:
        values, depths = np.full((2, *shape, POINTS_PER_SIDE), np.nan)
        return Curves(values, depths, np.full(shape, np.nan))


@dataclass
class _Points(Table):
    value: np.ndarray
    distance: np.ndarray
    depth: np.ndarray

    @property
    def fall(self) -> np.ndarray:
        return self.depth**2 / 2


class _Rays:
    """The rays of some entries of some fits, by fit, entry and side."""

    def __init__(self, bound: Bound, part: Part, rows: np.ndarray, entries: np.ndarray) -> None:
        objective, fitted = bound.objective, part.rows
        grid = np.meshgrid(np.arange(len(rows)), entries, [0, 1], indexing="ij")
        index, self.entry, side = (axis.ravel() for axis in grid)
        row, members, modes = rows[index], fitted.member[rows], fitted.last[rows]
        sign, bounds = 2.0 * side - 1, get_entry_bounds(bound)
        edge = bound.map(bounds.compute, members, modes)[index, side, self.entry]
        edge = np.where(bounds.is_constant[side, self.entry], edge, sign * np.inf)
        self.rays = Ray(modes[index, self.entry], sign, edge)
        self.is_bounded = np.isfinite(edge)
        self.peak = fitted.log_density[row]

        gap, min_gap = sign * (edge - self.rays.mode), _MIN_RELATIVE_GAP * np.abs(edge) + _MIN_GAP
        self.max_distance = np.where(self.is_bounded, np.log(gap / min_gap), _MAX_DISTANCE)
        step = _DEPTH_STEP * afterwards.standard_deviations(part)[row, self.entry]
        step = np.where(step > 0, step, INSIDE * np.maximum(np.abs(self.rays.mode), 1.0))
        self.initial_step = np.where(self.is_bounded, np.log1p(step / gap), step)

        self.source = PenalizedSource(bound.stack[fitted.member[row]], self.entry, self.rays)
        engine = cached(
            objective.model,
            (PenalizedObjective, objective),
            lambda: Engine(PenalizedObjective(objective), self.source),
        )
        self.job = Job(engine, self.source, 1e-3, part.entries.size, keep_cov=False)
        settings = np.zeros(len(rows), bool), np.full(len(rows), INSIDE)
        self.initial_x = bound.map(objective.locate, members, modes, *settings)[0][index]

    def select(self, active: np.ndarray) -> Ray:
        return Ray(*(field[active] for field in self.rays))

    def refit(self, searches: Attempts, targets: np.ndarray, steps: np.ndarray) -> _Points:
        """Move ``searches`` to their targets, in place. A depth is NaN if it is not certified."""
        active, widths = searches.member, _PENALTY_WIDTH * steps
        self.source.set_targets(active, targets, widths)
        searches.end[:], searches.framed[:] = End.OPEN, False
        descend(self.job, searches, 12, 100)
        value = searches.entries[np.arange(len(active)), self.entry[active]]
        distance = self.select(active).to_distance(value)
        fall = searches.loss - ((distance - targets) / widths) ** 2 / 2 + self.peak[active]
        is_valid = searches.end == End.CERTIFIED
        if (is_far := is_valid & (distance > _FAR_STEPS * self.initial_step[active])).any():
            is_valid[is_far] = rounding_error(self.job, searches[is_far]) < _MAX_ROUNDING_ERROR
        depth = np.where(is_valid, np.sqrt(2 * np.maximum(fall, 0.0)), np.nan)
        return _Points(value, distance, depth)

    def to_log_distance(self, distance: np.ndarray) -> np.ndarray:
        return np.where(self.is_bounded, distance, np.log(distance))


def trace_curves(
    bound: Bound, part: Part, rows: np.ndarray, entries: np.ndarray, depth: float, max_depth: float
) -> Curves:
    """Follow each ray to ``max_depth``, and find the value at which it first reaches ``depth``."""
    rays = _Rays(bound, part, rows, entries)
    count = len(rays.entry)
    searches = rays.job.attempts(np.arange(count), rays.initial_x, np.zeros(1, bool))
    current = _Points(rays.rays.mode.copy(), np.zeros(count), np.zeros(count))
    previous, inner, outer = (_Points.join([current]) for _ in range(3))
    inner_searches = Attempts.join([searches])
    curves = Curves.create((count,))
    curves.values[:, 0], curves.depths[:, 0] = current.value, 0.0
    steps, failures = rays.initial_step.copy(), np.zeros(count, int)

    has_room = rays.max_distance > 0
    curves.limits[~has_room] = rays.rays.bound[~has_room]
    active = np.flatnonzero(has_room)
    for _ in range(_MAX_STEPS):
        if not len(active):
            break
        moved, start = searches[active], current[active]
        step = np.minimum(steps[active], rays.max_distance[active] - start.distance)
        is_last, target = step < steps[active], start.distance + step
        point = rays.refit(moved, target, step)
        gain = np.abs(point.depth - start.depth)
        is_accepted = gain < _DEPTH_STEP_RANGE[1]
        failures[active] += np.isnan(point.depth)

        accepted = active[is_accepted]
        crosses = is_accepted & (point.depth >= depth) & (outer.depth[active] < depth)
        inner[active[crosses]], outer[active[crosses]] = start[crosses], point[crosses]
        inner_searches[active[crosses]] = searches[active[crosses]]
        previous[accepted], current[accepted] = start[is_accepted], point[is_accepted]
        searches[accepted] = moved[is_accepted]
        _record(curves, accepted, point[is_accepted])

        # A bound that depends on other parameters shows itself by stopping the entry short.
        is_blocked = is_accepted & (target - point.distance > 10 * _PENALTY_WIDTH * step)
        is_blocked &= (np.abs(moved.pinned) == 1).any(1)
        extrapolated, is_plateau = _extrapolate(rays, previous, current, depth)
        has_failed = failures > np.where(is_plateau, _MAX_PLATEAU_FAILURES, _MAX_FAILURES)
        is_at_end = (is_accepted & is_last) | (has_failed & is_plateau)[active]
        curves.limits[active[is_at_end]] = extrapolated[active[is_at_end]]
        curves.limits[active[is_blocked]] = point.value[is_blocked]

        growth = np.where(is_accepted, np.clip(_DEPTH_STEP / gain, *_STEP_GROWTH_RANGE), 0.25)
        steps[active] = np.minimum(
            step * growth, np.where(rays.is_bounded[active], _MAX_LOG_STEP, np.inf)
        )
        is_deep = is_accepted & (point.depth >= max_depth)
        active = active[~(is_at_end | is_blocked | is_deep | has_failed[active])]

    if (crossed := outer.depth >= depth).any():
        bracket = inner[crossed], outer[crossed]
        curves.limits[crossed] = _find_roots(rays, inner_searches[crossed], *bracket, depth)
    return curves


def _record(curves: Curves, active: np.ndarray, points: _Points) -> None:
    last = np.sum(~np.isnan(curves.depths[active]), 1) - 1
    is_new = np.abs(points.depth - curves.depths[active, last]) >= _DEPTH_STEP_RANGE[0]
    index = active[is_new], np.minimum(last[is_new] + 1, POINTS_PER_SIDE - 1)
    curves.values[index], curves.depths[index] = points.value[is_new], points.depth[is_new]


def _extrapolate(
    rays: _Rays, previous: _Points, current: _Points, depth: float
) -> tuple[np.ndarray, np.ndarray]:
    """The limits if each density goes on as a power law, and which have levelled off.

    A density that has levelled off never reaches ``depth``, so its limit is the ray's bound.
    """
    start, end = (rays.to_log_distance(points.distance) for points in (previous, current))
    slope = np.maximum(current.fall - previous.fall, 0.0) / (end - start)
    log_distance = end + (depth**2 / 2 - current.fall) / slope
    limits = rays.rays.to_value(np.where(rays.is_bounded, log_distance, np.exp(log_distance)))
    # Near a mode the slope is also small, but there it is no less than the fall.
    has_slowed = np.isfinite(start) & (start < end) & (slope <= current.fall / 10)
    return limits, has_slowed & (limits == rays.rays.bound)


def _find_roots(
    rays: _Rays, searches: Attempts, inner: _Points, outer: _Points, depth: float
) -> np.ndarray:
    """The values at ``depth``, by the Illinois method of Dowell and Jarratt (1971).

    SciPy's root finders need the function at the point that they choose, and a penalized fit ends
    only near it.
    """
    distances = np.stack([inner.distance, outer.distance], 1)
    errors = np.stack([inner.depth, outer.depth], 1) - depth
    roots, last_side = np.full(len(searches), np.nan), np.full(len(searches), -1)
    active = np.arange(len(searches))
    is_bounded = rays.is_bounded[searches.member]
    # A penalty that narrowed with the bracket would become too stiff to certify.
    steps = np.abs(outer.distance - inner.distance) / 4
    for _ in range(_MAX_ROOT_STEPS):
        if not len(active):
            break
        (low, high), (low_error, high_error) = distances[active].T, errors[active].T
        slope = (high_error - low_error) / (high - low)
        moved = searches[active]
        point = rays.refit(moved, low - low_error / slope, steps[active])
        searches[active] = moved
        error = point.depth - depth
        scale = np.where(is_bounded[active], np.minimum(point.distance, 1.0), point.distance)
        is_done = np.abs(error / slope) <= _ROOT_TOLERANCE * scale
        roots[active[is_done]] = (point.distance - error / slope)[is_done]
        side = (error > 0).astype(int)
        errors[active, 1 - side] /= np.where(side == last_side[active], 2.0, 1.0)
        distances[active, side], errors[active, side] = point.distance, error
        last_side[active] = side
        active = active[~is_done & ~np.isnan(error)]
    return rays.select(searches.member).to_value(roots)
