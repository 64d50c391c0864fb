"""What the shape of a profile says about the search that it came from."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from jaxmap.batch.attempts import Cause, Table, heading
from jaxmap.batch.profiles import LEVEL, NOISY, Profiles
from jaxmap.solve.box import Box

_SINGULAR_SLOPE = 1e-4  # log density gained each time the gap to an edge shrinks by e


class Shape(IntEnum):
    """In the order in which one profile's finding outranks another's."""

    RIDGE = 0
    VALLEY = 1  # it rises on both sides of its best point, so the search goes on from there
    EDGE = 2  # it falls to a finite limit at an edge
    RUNAWAY = 3  # it falls without limit, or all the way to infinity


@dataclass
class Readings(Table):
    shape: np.ndarray
    cause: np.ndarray
    loss: np.ndarray
    x: np.ndarray  # where to go on from
    swing: np.ndarray  # how far each entry moves over the level stretch


def read_profiles(
    box: Box, found: Profiles, coordinate: np.ndarray, unit: np.ndarray, stiffness: np.ndarray
) -> Readings:
    """``stiffness`` is one over the held coordinate's sd with all the others fixed, in the box."""
    rows = np.arange(len(found))
    bounded, best, higher = box.bounded[coordinate], found.best(), found.higher()
    clean = np.isfinite(found.loss) & (found.error < NOISY)
    level = clean & ~higher
    held = found.x[rows, :, coordinate]
    width = _spread(held, level)
    is_long = _spread(found.position, level) > np.where(bounded, 0.05, 0.02 * unit)
    is_wide = is_long & (width * stiffness > 0.03)

    offset = found.position - found.at(found.position, best)[:, None]
    # Past a stretch that rounding has drowned, even a smooth loss means nothing.
    drowned = np.isfinite(found.loss) & ~clean & ~higher & ~np.isnan(offset)
    ends = [
        np.min(np.abs(offset), 1, where=drowned & (s * offset > 0), initial=np.inf) for s in (-1, 1)
    ]
    is_drowned = np.isfinite(ends)
    higher &= ~found.at(clean, best)[:, None] | (
        (offset > -ends[0][:, None]) & (offset < ends[1][:, None])
    )
    walls = higher & np.isinf(found.loss)
    rises = higher & ~walls
    # Overflow at the end of a level stretch is no reason to think that the loss ever rises.
    closers = rises | (walls & ~is_long[:, None])
    closed_below, closed_above = (closers & (offset < 0)).any(1), (closers & (offset > 0)).any(1)
    sign = np.where(closed_below, 1.0, -1.0)
    to_edge = bounded & ((sign < 0) | box.unit[coordinate])

    # A ridge may end on one side, where another coordinate meets an edge. A tail rises unforced.
    nearest = np.argmin(np.where(rises, np.abs(offset), np.inf), 1)
    newly_cornered = (found.cornered & rises).any(1) & ~found.cornered[:, 0]
    ends_by_force = newly_cornered | ~found.at(found.settled & rises, nearest)

    outermost = np.argmax(np.where(level, sign[:, None] * found.position, -np.inf), 1)
    outermost = np.where(level.any(1), outermost, best)
    fall = -sign * found.at(found.slope, outermost) * np.where(bounded, 1.0, unit)
    is_falling = fall > _SINGULAR_SLOPE
    is_unseen = np.where(sign < 0, *is_drowned) & ~is_falling & ~is_long

    shape = np.select(
        [
            ~np.isfinite(found.loss[:, 0]) | is_unseen,
            ~closed_below & ~closed_above,
            closed_below & closed_above,
            is_wide & (to_edge | ends_by_force),
            to_edge & ~is_falling,
        ],
        [
            Shape.VALLEY,
            np.where(is_long & (is_wide | ~is_drowned.any(0)), Shape.RIDGE, Shape.VALLEY),
            np.where(is_wide, Shape.RIDGE, Shape.VALLEY),
            Shape.RIDGE,
            Shape.EDGE,
        ],
        Shape.RUNAWAY,
    )
    downhill = offset * found.at(found.slope, best)[:, None] <= 0
    first_higher = np.argmin(np.where(higher & downhill, np.abs(offset), np.inf), 1)
    at_wall = np.where(found.at(walls, first_higher), Cause.WALL, Cause.NONE)
    cause = np.where(shape < Shape.EDGE, at_wall, heading(box, coordinate, sign))

    # Far along a level stretch precision is lost, so stay at the origin if it is as good.
    point = np.where(level[:, 0] & (found.error[:, 0] < LEVEL), 0, best)
    x = found.at(found.x, point)
    edge = np.flatnonzero(shape == Shape.EDGE)
    x[edge, coordinate[edge]] = sign[edge] > 0
    change = np.abs(found.entries - found.at(found.entries, point)[:, None])
    swing = np.max(np.where((level & (found.error < 1e-6))[:, :, None], change, 0.0), 1)
    return Readings(shape, cause, found.at(found.loss, point), x, swing)


def _spread(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return np.max(values, 1, where=chosen, initial=-np.inf) - np.min(
        values, 1, where=chosen, initial=np.inf
    )
