"""Checking that a model is the one that stored fits were made with.

Every fit is checked, by values that do not depend on how the model's source is written:

1. At each stored mode, the log density is the stored one.
2. No point beside a stored mode is higher, so the slope there is still that of a maximum.
3. At two fixed points, the loss is the stored ``signature``. This covers the fits that have no
   mode, and changes of support or curvature. Format 1 has no signatures.

A vectorised screen selects suspects for 1 and 2. A suspect counts only if the difference exceeds
the rounding error measured at its mode, so an ill-conditioned fit is not refused.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from jaxmap.batch.outcomes import SAME_LOG_DENSITY, SUMMATION_ERROR
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.parts import CODE, Part, Points
from jaxmap.fitting.status import Status
from jaxmap.model.spot_checks import spot_points

# Relative, in a signature. The first allows for other hardware and adaptive solvers. A fit with no
# mode has no other check, so it gets the second.
_SIGNATURE_TOLERANCE, _STRICT_SIGNATURE_TOLERANCE = 1e-6, 1e-9
_NEGLIGIBLE_SLOPE = 3e-3  # in log density per sd; the gain along it is half of its square
_ROUNDING_MARGIN = 30.0  # times the measured rounding error
_JITTER, _JITTER_COUNT = 1e-14, 8  # relative moves that draw the rounding error afresh
_KINK_OFFSET = 1e-14  # relative; on a kink itself, the automatic derivative is arbitrary
_ROUND_TRIP_ERROR = 1e-6  # relative, from declared values to box coordinates and back
_STEP_SIZES = 4.0 ** np.arange(-16, 3)  # in sd, or in the unknown units of an entry without one
_BLOCK_VALUES = 1 << 20  # coordinates evaluated at once
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Mismatch(NamedTuple):
    position: int  # of the fit among the results
    reason: str


def add_signatures(part: Part) -> Part:
    """``part`` with its signatures, if it lacks them and is bound to its model."""
    if part.bound is None or part.rows.signature.shape[1] or not len(part.rows):
        return part
    try:
        part.bound.stack.batch.check_unchanged()
    except ModelError:
        return part  # the caller has overwritten the data, and the numbers can still be stored
    return replace(part, rows=replace(part.rows, signature=_compute_signatures(part, part.bound)))


def _compute_signatures(part: Part, bound: Bound) -> np.ndarray:
    """Each fit's loss at two points, or NaN where it or its gradient is not finite.

    The points are part of the stored format, and so are the charts that map them to parameters.
    """
    objective, rows = bound.objective, part.rows
    offset = 0.2 + 0.5 * (np.arange(1, objective.size + 1) * _GOLDEN_RATIO % 1)
    signatures = np.empty((len(rows), 2))
    for column, u in enumerate((offset, -offset)):
        point = np.where(np.isfinite(objective.lower), np.exp(u), u)
        point = np.where(np.isfinite(objective.upper), expit(u), point)
        for block in _split_rows(np.arange(len(rows)), objective.size):
            integers = np.nan_to_num(rows.last[block][:, objective.owner])
            x = np.where(objective.discrete, integers, point)
            values = bound.map(objective.loss_and_gradient, rows.member[block], x)
            signatures[block, column] = np.where(np.isfinite(values).all(1), values[:, 0], np.nan)
    return signatures


def _split_rows(rows: np.ndarray, values_per_row: int) -> list[np.ndarray]:
    size = max(_BLOCK_VALUES // values_per_row, 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def find_mismatch(part: Part) -> Mismatch | None:
    """The first stored fit that the model bound to ``part`` does not reproduce, if any."""
    bound, rows, others = part.bound, part.rows, part.others
    if bound is None or not len(rows):
        return None
    stored, actual = part.entries.shapes, bound.objective.entries.shapes
    if list(stored.items()) != list(actual.items()):
        return Mismatch(rows.position[0], f"the parameters are {actual}, but {stored} are stored")
    with np.errstate(all="ignore"):
        for points, row in (rows, np.arange(len(rows))), (others, part.locate_others()):
            has_density = np.flatnonzero(np.isfinite(points.log_density))
            for block in _split_rows(has_density, bound.objective.size):
                if mismatch := _StoredModes(part, bound, points[block], row[block]).check():
                    return mismatch
        return _check_signatures(part, bound)


def _check_signatures(part: Part, bound: Bound) -> Mismatch | None:
    stored = part.rows.signature
    if not stored.shape[1]:
        return None
    actual = _compute_signatures(part, bound)
    has_mode = np.isfinite(part.rows.log_density)[:, None]
    tolerance = np.where(has_mode, _SIGNATURE_TOLERANCE, _STRICT_SIGNATURE_TOLERANCE)
    differs = np.abs(actual - stored) > tolerance * (1 + np.abs(stored))
    # Equivalent formulas may overflow at different points, which matters only without a mode.
    differs |= ~has_mode & (np.isnan(actual) != np.isnan(stored))
    if not differs.any():
        return None
    row, column = np.argwhere(differs)[0]
    return Mismatch(
        part.rows.position[row],
        f"the log density at a fixed test point is {-actual[row, column]:.10g}, but "
        f"{-stored[row, column]:.10g} is stored",
    )


class _StoredModes:
    """Stored end points that have a log density, evaluated under the bound model."""

    def __init__(self, part: Part, bound: Bound, points: Points, row: np.ndarray) -> None:
        """``row`` is the row of each point's fit in ``part.rows``."""
        self.bound, self.points, self.member = bound, points, part.rows.member[row]
        self.objective, self.box = bound.objective, bound.engine.box
        # The stored density was extrapolated over the distance left to the mode.
        self.extrapolation_error = np.nan_to_num(part.rows.distance[row]) ** 2
        no_guess, no_shift = np.zeros(len(row), bool), np.zeros(len(row))
        x, is_outside = bound.map(
            self.objective.locate, self.member, points.last, no_guess, no_shift
        )
        self.x, self.is_outside = self._clip(x), is_outside.any(1)
        # Any positive scale gives a descent direction; the sd gives a well-conditioned one.
        sd = part.rows.sd[row][:, self.objective.owner] if part.rows.sd.shape[1] else np.nan
        self.scale = np.where(sd > 0, sd, np.maximum(np.abs(self.x), 1.0))
        self.scale = np.where(self.box.unit, 1.0, self.scale)
        self.loss, self.slope = self._evaluate_slopes()

    def _clip(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.box.floor, self.box.ceiling)

    def _evaluate_slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """The loss, and its slope per ``scale`` on each side that is open and descends."""
        objective, box = self.objective, self.box
        offset = (box.precision.edge_gap + _KINK_OFFSET * np.abs(self.x)) * ~objective.discrete
        sides = (offset, -offset) if objective.has_kinks else (0.0,)
        values = [
            self.bound.map(objective.loss_and_gradient, self.member, self._clip(self.x + side))
            for side in sides
        ]
        right = np.where(self.x >= box.ceiling, 0.0, np.fmin(values[0][:, 1:], 0.0))
        left = np.where(self.x <= box.floor, 0.0, np.fmax(values[-1][:, 1:], 0.0))
        slope = np.nan_to_num(self.scale * np.where(-right > left, right, left))
        is_ridge = self.points.status == CODE[Status.FLAT]
        return values[0][:, 0], np.where(is_ridge[:, None], 0.0, slope)

    def _evaluate_losses(self, rows: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """The loss at ``x[rows] + moves``, where ``moves`` is by row, move and coordinate."""
        x = self._clip(self.x[rows, None] + moves * ~self.objective.discrete)
        members = self.member[rows].repeat(x.shape[1])
        values = self.bound.map(self.objective.loss_and_gradient, members, np.concatenate(x))
        return values[:, 0].reshape(x.shape[:2])

    def check(self) -> Mismatch | None:
        stored = self.points.log_density
        slack = self.extrapolation_error + SUMMATION_ERROR * np.abs(stored)
        excess = np.nan_to_num(np.abs(self.loss + stored), nan=np.inf) - SAME_LOG_DENSITY - slack
        is_suspect = (excess > 0) | (np.abs(self.slope).max(1) > _NEGLIGIBLE_SLOPE)
        for rows in _split_rows(np.flatnonzero(is_suspect), self.box.size * len(_STEP_SIZES)):
            rounding = self._measure_rounding(rows)
            gain = self._measure_gain(rows, slack[rows] + rounding)
            is_moved = excess[rows] > rounding
            if is_moved.any():
                is_moved &= ~self._is_unlocatable(rows)
            if is_moved.any():
                row = rows[is_moved.argmax()]
                return Mismatch(
                    self.points.position[row],
                    f"the log density at the stored mode is {-self.loss[row]:.10g}, but "
                    f"{stored[row]:.10g} is stored",
                )
            is_sloped = (gain > _NEGLIGIBLE_SLOPE**2) & (excess[rows] <= rounding)
            if is_sloped.any():
                row = rows[is_sloped.argmax()]
                entry = self.objective.owner[np.abs(self.slope[row]).argmax()]
                return Mismatch(
                    self.points.position[row],
                    "the stored mode is not a maximum: the density rises along "
                    + self.objective.entries.label(entry),
                )
        return None

    def _measure_rounding(self, rows: np.ndarray) -> np.ndarray:
        jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, (_JITTER_COUNT, self.box.size))
        error = np.ptp(self._evaluate_losses(rows, self.x[rows, None] * jitter), axis=1)
        # Where huge terms cancel, the loss is smooth and yet depends on the order of operations.
        huge = (self.box.bounded & (self.x[rows] > 1 / SAME_LOG_DENSITY)).any(1)
        if huge.any():
            error[huge] += self.bound.map(
                self.objective.cancellation, self.member[rows[huge]], self.x[rows[huge]]
            )
        return _ROUNDING_MARGIN * np.nan_to_num(error, posinf=0.0)

    def _measure_gain(self, rows: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The log density gained along the slope, beyond ``noise``, before it first falls."""
        slope = self.slope[rows]
        direction = -self.scale[rows] * np.nan_to_num(slope / np.abs(slope).max(1, keepdims=True))
        moves = _STEP_SIZES[:, None] * direction[:, None]
        gain = self.loss[rows, None] - self._evaluate_losses(rows, moves)
        is_rising = np.logical_and.accumulate(gain >= -noise[:, None], axis=1)
        return np.where(is_rising, gain, 0.0).max(1) - noise

    def _is_unlocatable(self, rows: np.ndarray) -> np.ndarray:
        """Which modes lie on an edge where the chart has no inverse, as a singular matrix does."""
        owner = self.objective.owner
        actual = self.bound.map(self.objective.declare, self.member[rows], self.x[rows])[:, owner]
        stored = self.points.last[rows][:, owner]
        is_lost = ~np.isclose(actual, stored, _ROUND_TRIP_ERROR, _ROUND_TRIP_ERROR).all(1)
        is_boundary = self.points.status[rows] != CODE[Status.CONVERGED]
        return is_lost & is_boundary & ~self.is_outside[rows]


def find_format_1_mismatch(
    part: Part, file_positions: np.ndarray, manifest: dict[str, Any]
) -> Mismatch | None:
    """In place of signatures, a format 1 manifest has losses at test points on four data sets.

    They are those of the first unit. ``part`` is a bound piece of the file with ``file_positions``.
    """
    is_first_unit = manifest.get("units", [])[:1] == [[file_positions[0], len(file_positions)]]
    # Far from the mode, a marginal loss depends on the release's inner search.
    if not is_first_unit or part.bound is None or manifest["options"].get("marginalize"):
        return None
    objective = part.bound.objective
    points = spot_points(objective.lower, objective.upper)[::2]
    points[:, objective.discrete] = np.round(points[:, objective.discrete])
    sampled = file_positions[np.linspace(0, len(file_positions) - 1, 4).astype(int)]
    losses = np.reshape(manifest["behaviour"][: len(sampled) * len(points)], (len(sampled), -1))
    for position, stored in zip(sampled, losses, strict=True):
        members = part.rows.member[part.rows.position == position].repeat(len(points))
        if len(members):
            actual = part.bound.map(objective.loss_and_gradient, members, points)[:, 0]
            # A median, since the outermost points overflow differently in each release.
            errors = np.abs(np.arcsinh(actual) - np.arcsinh(stored))[np.isfinite(stored)]
            if len(errors) and not np.median(errors) <= _SIGNATURE_TOLERANCE:
                return Mismatch(position, "the log density differs at the stored test points")
    return None
