"""Cheap ways to tell how an attempt will end, which spare it further rounds and a profile."""

import numpy as np

from jaxmap.batch import frames
from jaxmap.batch.attempts import Attempts, Cause, End
from jaxmap.batch.descent import Job
from jaxmap.batch.outcomes import SAME_LOG_DENSITY
from jaxmap.solve.box import Box
from jaxmap.solve.search import Goal
from jaxmap.solve.view import Setting

_FALLEN = 7.0  # in the log of a bounded coordinate
_STEEP = 0.05  # log density gained each time the gap to an edge shrinks by e
_SAME_LEVEL = 1e-3
_RETURN_BUDGET = 60
_RETURNED = 0.3  # in sd


def _fall(box: Box, at: Attempts) -> np.ndarray:
    return np.where(box.bounded & ~at.held, np.log(at.start / at.x), 0.0)


def plunge(job: Job, at: Attempts) -> np.ndarray:
    """End the attempts that are falling down a funnel, by a look at its bottom. Returns which.

    The bottom has the coordinate that fell farthest on its edge, and the others either as they
    are or, if they cannot be told from zero, at zero.
    """
    box, plunged = job.box, np.zeros(len(at), bool)
    fall = np.where(at.linear, 0.0, frames.finite(_fall(box, at)))
    rows = np.flatnonzero(fall.max(1) > _FALLEN)
    if not len(rows):
        return plunged
    rows, culprit = rows.repeat(2), fall[rows].argmax(1).repeat(2)
    deep, index = at[rows], np.arange(len(rows))
    near_zero = ~box.bounded & ~deep.held & (np.abs(deep.u) * frames.column_norms(deep.root) < 30)
    deep.u[near_zero & (index % 2 == 1)[:, None]] = 0.0
    deep.u[index, culprit] = box.lowest_u[culprit]
    identity = np.eye(box.size) if job.engine.is_dense else 1.0
    setting = Setting(identity, deep.linear, deep.held)
    found, _ = job.engine.run(
        job.source, deep.member, Goal(deep.u, 0.0, 1, 0.0, False), setting, None
    )
    np.add.at(at.evals, rows, 1)
    is_funnel = (found.loss < deep.loss) & (found.gradient[index, culprit] > _STEEP)
    chosen = rows[is_funnel]
    at.end[chosen], at.loss[chosen] = End.UNBOUNDED, found.loss[is_funnel]
    at.culprit[chosen], at.cause[chosen] = culprit[is_funnel], Cause.LOWER_EDGE
    plunged[chosen] = True
    return plunged


def returns_to(job: Job, at: Attempts, modes: Attempts) -> np.ndarray:
    """Search in the frame of a known mode, with no verdict. Returns which attempts end at it."""
    at.linear[:], at.frame[:], at.root[:] = modes.linear, modes.frame, modes.root
    at.u[:] = job.box.from_box(at.start, at.linear)
    goal = Goal(at.u, 0.0, _RETURN_BUDGET + job.box.size, _RETURNED / 10, True)
    found, _ = job.engine.run(
        job.source, at.member, goal, Setting(at.frame, at.linear, at.held), None
    )
    at.u[:], at.framed[:] = found.u, False
    at.evals += found.evals
    gap = np.linalg.norm(frames.times(at.root, at.u - modes.u), axis=1)
    return (gap < _RETURNED) & (found.loss > modes.loss - 1e-6) & (found.loss < modes.loss + 0.1)


class Findings:
    """What the attempts so far have shown about each case."""

    def __init__(self, box: Box, count: int) -> None:
        self.box = box
        self.lowest = np.full(count, np.inf)  # of the minima
        self.ridge = np.full(count, np.inf)
        self.runaway = np.full(count, np.inf)
        self.culprit, self.cause = np.full(count, -1), np.zeros(count, np.int8)

    def add(self, at: Attempts, on_ridge: np.ndarray | bool) -> None:
        shown = at.end == End.CERTIFIED
        np.minimum.at(self.lowest, at.case[shown], at.loss[shown])
        np.minimum.at(self.ridge, at.case[shown & on_ridge], at.loss[shown & on_ridge])
        away = at.end == End.UNBOUNDED
        np.fmin.at(self.runaway, at.case[away], at.loss[away])
        away &= at.loss == self.runaway[at.case]
        self.culprit[at.case[away]], self.cause[at.case[away]] = at.culprit[away], at.cause[away]

    def explain(self, at: Attempts) -> np.ndarray:
        """Which open attempts have reached a known ridge, or are following a known runaway."""
        is_open, culprit, cause = at.end == End.OPEN, self.culprit[at.case], self.cause[at.case]
        on_ridge = np.abs(at.loss - self.ridge[at.case]) < SAME_LOG_DENSITY
        follows = np.abs(at.loss - self.runaway[at.case]) < _SAME_LEVEL
        if (cause == Cause.LOWER_EDGE).any():
            fall = _fall(self.box, at)[np.arange(len(at)), culprit]
            follows |= (
                (cause == Cause.LOWER_EDGE)
                & (fall > 3 * _FALLEN)
                & (at.loss < self.lowest[at.case])
            )
        # An attempt that has an edge in reach may yet end on it.
        follows &= is_open & ~(at.linear & self.box.bounded & (at.pinned == 0)).any(1)
        at.end[follows], at.culprit[follows] = End.UNBOUNDED, culprit[follows]
        at.cause[follows] = cause[follows]
        return follows | (is_open & on_ridge)
