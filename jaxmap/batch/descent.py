"""Rounds of search and verdict. Each verdict's curvature steers the next round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmap.batch import frames
from jaxmap.batch.attempts import Attempts, Cause, End, Ends, heading
from jaxmap.batch.chunks import Source
from jaxmap.batch.engine import Engine
from jaxmap.solve.box import Box
from jaxmap.solve.search import Goal
from jaxmap.solve.verdict import Verdict
from jaxmap.solve.view import Setting

_SETTLED = 1e-9  # a round that gains less log density than this has stalled
# Where rounding swamps the curvature, a verdict can pass by chance. One that only just passes must
# therefore pass several times running, with the rounding drawn afresh.
_NO_SURPRISE = 3e-4
_STREAK = 4
_VAST = 1e6
_PATIENCE = 8  # rounds
_FAINT = 0.05  # slope and curvature in a log or logit below this suggest an edge


@dataclass(frozen=True)
class Job:
    """An engine at work on some data."""

    engine: Engine
    source: Source
    tol: float
    entry_count: int
    keep_cov: bool

    @property
    def box(self) -> Box:
        return self.engine.box

    def blank(self, members: np.ndarray) -> Ends:
        columns = self.box.size if self.keep_cov and self.engine.is_dense else 0
        return Ends.blank(members, self.box.size, self.entry_count, columns)

    def attempts(self, members: np.ndarray, x: np.ndarray, held: np.ndarray) -> Attempts:
        count, size = x.shape
        linear = np.zeros((count, size), bool)
        identity = np.eye(size) if self.engine.is_dense else np.ones(size)
        frame = np.broadcast_to(identity, (count, *identity.shape))
        return Attempts(
            **self.blank(members).columns(),
            case=np.arange(count),
            start=x.copy(),
            u=self.box.from_box(x, linear),
            linear=linear,
            held=np.broadcast_to(held, x.shape).copy(),
            frame=frame.copy(),
            root=frame.copy(),
            slope=np.zeros((count, size)),
            lead=np.zeros((count, size)),
            framed=np.zeros(count, bool),
        )

    def search(self, at: Attempts, budget: Any) -> Verdict:
        """One round, recorded in ``at``."""
        lead = frames.finite(frames.times(at.root, at.lead))
        goal = Goal(at.u, lead, budget, min(1e-5, self.tol / 10), False)
        setting = Setting(at.frame, at.linear, at.held)
        found, verdict = self.engine.run(self.source, at.member, goal, setting, self.tol)
        at.u[:] = found.u
        at.record(self.box.to_box(at.u, at.linear), found.evals, verdict)
        at.end[np.isnan(found.loss)] = End.DEAD
        at.note_slope(verdict)
        return verdict

    def losses(self, at: Attempts, points: np.ndarray) -> np.ndarray:
        """The loss at ``points[attempt, k]``; infinite where it or its gradient is not finite."""
        count, each, size = points.shape
        rows = np.arange(count).repeat(each)
        goal = Goal(points.reshape(-1, size), 0.0, 1, 0.0, False)
        setting = Setting(at.frame[rows], at.linear[rows], at.held[rows])
        found, _ = self.engine.run(self.source, at.member[rows], goal, setting, None)
        at.evals += each
        return np.where(np.isnan(found.loss), np.inf, found.loss).reshape(count, each)

    def cancellation(self, members: np.ndarray, x: np.ndarray, huge: float) -> np.ndarray:
        """The loss's rounding at points with a ``huge`` bounded coordinate, and zero at others."""
        error = np.zeros(len(x))
        if len(rows := np.flatnonzero(np.any(self.box.bounded & (x > huge), 1))):
            problem = self.engine.problem
            error[rows] = self.engine.map(problem.cancellation, self.source, members[rows], x[rows])
        return error


def descend(
    job: Job,
    attempts: Attempts,
    rounds: int,
    budget: int,
    give_up: Callable[[Attempts], np.ndarray] | None = None,
    lowest: np.ndarray | None = None,
) -> np.ndarray:
    """Search until each open attempt ends or stalls. Returns which are open and still moving.

    ``give_up`` sees the open attempts after each search, may end some, and says which of them need
    no more. ``lowest`` is the best minimum known for each case: attempts far behind it stop early.
    """
    active = np.flatnonzero(attempts.end == End.OPEN)
    before = np.full(len(active), np.inf)
    streak = np.zeros(len(active), int)
    moving = np.zeros(len(attempts), bool)
    lowest = None if lowest is None else lowest.copy()
    for number in range(rounds + _STREAK):
        if not len(active):
            break
        at = attempts[active]
        searched, pins = at.framed.copy(), at.pinned.copy()
        verdict = job.search(at, np.where(searched, budget, 1))
        streak = np.where(verdict.certified, streak + 1, 0)
        unsure = verdict.certified & (verdict.surprise > _NO_SURPRISE) & (streak < _STREAK)
        _mark_singular(at, verdict)
        _mark_bottomless(job.box, at)
        steer(job.box, at, verdict)
        if unsure.any():
            at.end[unsure] = End.OPEN
            at.u[unsure] = jittered(job.box, at[unsure], 1, seed=number)[:, 0]
        dropped = np.zeros(len(at), bool)
        if give_up and len(rows := np.flatnonzero((at.end == End.OPEN) & searched & ~unsure)):
            part = at[rows]
            dropped[rows] = give_up(part)
            at[rows] = part
        attempts[active] = at
        gained = before - at.loss > _SETTLED + 1e-14 * np.abs(at.loss)
        changed = unsure | ~searched | ~at.framed | (at.pinned != pins).any(1)
        going = (at.end == End.OPEN) & (gained | changed) & (at.loss > job.box.precision.bottomless)
        if lowest is not None:
            shown = at.end == End.CERTIFIED
            np.minimum.at(lowest, at.case[shown], at.loss[shown])
            gain = np.where(changed, np.inf, before - at.loss)
            dropped |= searched & _is_outrun(at.loss, gain, lowest[at.case])
        going &= (unsure | (number + 1 < rounds)) & ~dropped
        moving[active] = (at.end == End.OPEN) & (gained | changed)
        active, before, streak = active[going], at.loss[going], streak[going]
    return moving


def _is_outrun(loss: np.ndarray, gain: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Whether a search is still vastly above a known minimum, or too slow ever to pass it."""
    gap = loss - lowest
    return (gap > _VAST * (1 + np.abs(lowest))) | (gap > 1 + _PATIENCE * gain)


def jittered(box: Box, at: Attempts, count: int, seed: int = 0) -> np.ndarray:
    """``count`` points a few units in the last place from each attempt: new draws of rounding."""
    last_place = 1e-15 * np.where(box.squashed(at.linear), 8 + 8 * np.abs(at.u), np.abs(at.u))
    last_place[(at.pinned != 0) | (at.held & ~box.bounded)] = 0.0
    jitter = np.random.default_rng(seed).uniform(-1, 1, (count, box.size))
    return box.clip(at.u[:, None] + jitter * last_place[:, None], at.linear[:, None])


def rounding_error(job: Job, at: Attempts) -> np.ndarray:
    """A generous bound on the rounding in each attempt's loss."""
    losses = job.losses(at, jittered(job.box, at, 4))
    losses = np.where(np.isinf(losses), at.loss[:, None], losses)  # a wall is not rounding
    error = 10 * np.ptp(losses, axis=1) + 1e-14 * np.abs(at.loss)
    error += 8 * job.cancellation(at.member, at.x, 1e4)
    return np.nan_to_num(error, nan=1e3, posinf=1e3)


def _mark_singular(at: Attempts, verdict: Verdict) -> None:
    rows = np.flatnonzero(verdict.singular.any(1) & (at.end == End.OPEN))
    at.end[rows], at.culprit[rows] = End.UNBOUNDED, verdict.singular[rows].argmax(1)
    is_low = at.pinned[rows, at.culprit[rows]] < 0
    at.cause[rows] = np.where(is_low, Cause.LOWER_EDGE, Cause.UPPER_EDGE)


def _mark_bottomless(box: Box, at: Attempts) -> None:
    if not len(
        rows := np.flatnonzero((at.loss <= box.precision.bottomless) & (at.end == End.OPEN))
    ):
        return
    u, slope = at.u[rows], at.slope[rows]
    outward = -slope * np.where(box.squashed(at.linear[rows]), np.sign(u), u)
    culprit = np.where(at.held[rows], -np.inf, outward).argmax(1)
    at.end[rows], at.culprit[rows] = End.UNBOUNDED, culprit
    at.cause[rows] = heading(box, culprit, -slope[np.arange(len(rows)), culprit])


def steer(box: Box, at: Attempts, verdict: Verdict) -> None:
    """Choose the next round's frame, first step and coordinates."""
    still = at.held | verdict.firm
    gradient = np.where(still, 0.0, frames.finite(verdict.gradient))
    root, way_out = frames.absolute_root(verdict.curvature, at.root, still)
    slope = frames.times(at.root, gradient, transposed=True)

    # Where there is next to no curvature, keep the step within reach.
    reach = np.where(box.squashed(at.linear), 3.0, 1e8 * np.maximum(np.abs(at.u), 1.0))
    least = np.sqrt(np.abs(slope) / reach)
    unknown = np.maximum(frames.column_norms(root), least) < 1e-100
    undamped = root
    root = frames.damped(root, np.where(unknown, frames.column_norms(at.root), least))
    if root.ndim == 3:  # along a ridge, the sign of the curvature is only rounding
        out = frames.times(at.frame, way_out)
        real, total = (np.sum(frames.times(r, out) ** 2, 1) for r in (undamped, root))
        way_out *= np.where(real > 0.99 * total, 1.0, 0.0)[:, None]

    at.lead[:] = _lead(at, verdict, root, slope, gradient, way_out)
    at.lead[still] = 0.0
    linear = at.linear | (verdict.kinked & ~at.held)
    if box.bounded.any():
        linear |= _nears_edge(box, at, verdict, slope) & (at.end == End.OPEN)[:, None]
    at.framed[:] = True
    reframe(box, at, linear, root)


def reframe(box: Box, at: Attempts, linear: np.ndarray, root: np.ndarray) -> None:
    """Move to the coordinates ``linear``, and fit the frame to them and to what is held."""
    switched = linear != at.linear
    if switched.any():
        x = box.to_box(at.u, at.linear)
        root = frames.scale_columns(root, box.stretch(x, linear) / box.stretch(x, at.linear))
        at.u[:] = np.where(switched, box.from_box(x, linear), at.u)
        at.framed &= ~(switched & box.bounded & ~at.held).any(1)
        at.lead[switched.any(1)] = 0.0
        at.linear[:] = linear
    at.frame[:], at.root[:] = frames.framed(root, at.linear | at.held)


def own_curvature(at: Attempts, verdict: Verdict) -> np.ndarray:
    """The second derivative in each coordinate of ``u``; only its rough size when large."""
    hessian = frames.finite(verdict.curvature)
    if at.root.ndim == 2:
        return hessian * at.root**2
    return np.einsum("mik,mik->mk", at.root, hessian @ at.root)


def _nears_edge(box: Box, at: Attempts, verdict: Verdict, slope: np.ndarray) -> np.ndarray:
    curvature = own_curvature(at, verdict)
    faint = (np.abs(slope) < _FAINT) & (np.abs(curvature) < _FAINT) & (curvature != 0)
    # A loss like x**k has curvature k times its slope in log x; k < 0 belongs to a tail.
    in_tail = (slope * curvature <= 0) & (np.abs(curvature) < 4 * np.abs(slope)) & ~box.unit
    if at.root.ndim == 2:
        in_tail &= at.u > 0  # the sign of the curvature is not known
    return box.squashed(at.linear) & ~at.held & faint & ~in_tail


def _lead(
    at: Attempts,
    verdict: Verdict,
    root: np.ndarray,
    slope: np.ndarray,
    gradient: np.ndarray,
    way_out: np.ndarray,
) -> np.ndarray:
    """The first step to try where the new frame alone would not take it."""
    lead = np.zeros_like(slope)
    if root.ndim == 2:
        lead = at.frame * frames.finite(verdict.newton)
        largest = np.abs(verdict.weakest).max(1, keepdims=True)
        way_out = frames.finite(verdict.weakest / largest)
    elif len(rows := np.flatnonzero(at.linear.any(1))):
        lead[rows] = frames.newton_step(root[rows], slope[rows])
    # Overshooting a stop slightly lets the projection land on it exactly.
    lead = np.where(np.isnan(verdict.landing), lead, _toward(verdict.landing - at.u, lead))

    is_stationary = np.sum(gradient**2, 1) < 1e-2
    inward = -np.sum(np.where(np.abs(verdict.pinned) == 1, verdict.pinned * way_out, 0.0), 1)
    downhill = np.where(np.abs(inward) > 1e-8, inward, -np.sum(gradient * way_out, 1))
    way_out = way_out * np.where(downhill < 0, -1.0, 1.0)[:, None] * is_stationary[:, None]
    return frames.finite(lead + frames.times(at.frame, way_out))


def _toward(gap: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.where(step / gap > 1.001, step, 1.001 * gap)
