"""Taking each attempt to a certified minimum, or finding out why there is none."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxmap.batch import frames
from jaxmap.batch.attempts import Attempts, End
from jaxmap.batch.descent import Job, descend, own_curvature, reframe, rounding_error
from jaxmap.batch.outcomes import SAME_LOG_DENSITY
from jaxmap.batch.profiles import trace_profiles
from jaxmap.batch.shapes import Readings, Shape, read_profiles
from jaxmap.batch.shortcuts import Findings, plunge
from jaxmap.solve.verdict import Verdict

# Rounds, and gradients a round. What is still open after each is profiled.
_CYCLES = ((8, 50), (10, 100), (15, 300), (15, 300), (20, 1000), (8, 300))
_NULL = 1e-5  # a singular value of the scaled root below this suggests a ridge
_HUGE = 1e8
_DROWNED = 1e-5
_MOST_PROFILES = 4  # for one attempt in one cycle
_PROFILE_VALUES = 1 << 22


def resolve(job: Job, attempts: Attempts, findings: Findings) -> None:
    """Run the attempts to their ends, in place, and add what they show to ``findings``.

    An attempt that is still above its case's best minimum after a cycle is given up.
    """
    fixed = attempts.held.copy()
    start = job.box.from_box(attempts.start, attempts.linear)
    profiled = np.zeros_like(fixed)
    swing = np.zeros_like(attempts.entries)
    active = np.arange(len(attempts))

    def give_up(at: Attempts) -> np.ndarray:
        return plunge(job, at) | findings.explain(at)

    for cycle, (rounds, budget) in enumerate(_CYCLES):
        at = attempts[active]
        descend(job, at, rounds, budget, give_up=give_up, lowest=findings.lowest)
        _surface(job, at)
        findings.add(at, (at.held & ~fixed[active]).any(1))
        is_open = (at.end == End.OPEN) & ~findings.explain(at)
        attempts[active] = at
        active = active[is_open & (at.loss < findings.lowest[at.case] + SAME_LOG_DENSITY)]
        if not len(active) or cycle == len(_CYCLES) - 1:
            break
        # A case's attempts are often all on their way to the same end, so ask the best one first.
        asked = active[_leaders(job, attempts[active])] if cycle < 2 else active
        at_once = max(_PROFILE_VALUES // (200 * job.entry_count + 8 * at.frame[0].size), 1)
        for rows in np.array_split(asked, -(-len(asked) // at_once)):
            at = attempts[rows]
            tried, moved = _investigate(job, at, start[rows], profiled[rows])
            findings.add(at, False)
            attempts[rows] = at
            profiled[rows] |= tried
            swing[rows] = np.maximum(swing[rows], moved)
        at = attempts[active]
        explained = findings.explain(at)
        attempts[active] = at
        active = active[(at.end == End.OPEN) & ~explained]
        if not len(active):
            break

    # With its ridge held still, the rest of a flat problem is certified like any other.
    ridge = attempts.held & ~fixed
    rows = np.flatnonzero((attempts.end == End.CERTIFIED) & ridge.any(1))
    if len(rows):
        at = attempts[rows]
        moved = np.maximum(swing[rows], _slide(job, at, ridge[rows] & ~profiled[rows]))
        scale = np.where(np.isnan(at.sd), 1e-2 * moved.max(1, keepdims=True), at.sd)
        at.moving[:] = moved > 1e-2 * scale + 1e-9 * np.abs(at.entries)
        at.end[:] = np.where(at.moving.any(1), End.FLAT, End.OPEN)
        at.culprit[:] = ridge[rows].argmax(1)
        attempts[rows] = at
    attempts.held[:] = fixed

    # Rounding can dig false pits, so an end that is not certified competes by an upper bound.
    if len(rows := np.flatnonzero(np.isin(attempts.end, (End.OPEN, End.FLAT, End.UNBOUNDED)))):
        attempts.loss[rows] += rounding_error(job, attempts[rows])


def _leaders(job: Job, at: Attempts) -> np.ndarray:
    """In each case, of the attempts that tie for the best, the one least far out along a ridge."""
    lowest = np.full(at.case.max() + 1, np.inf)
    np.fmin.at(lowest, at.case, at.loss)
    remoteness = np.sum(
        np.where(job.box.bounded, 0.0, np.abs(at.u) * frames.column_norms(at.root)), 1
    )
    order = np.lexsort((at.loss, remoteness, at.loss > lowest[at.case] + SAME_LOG_DENSITY, at.case))
    return order[np.unique(at.case[order], return_index=True)[1]]


def _surface(job: Job, at: Attempts) -> None:
    """Bring back the attempts that have followed a tail so far that their loss is rounding."""
    error = job.cancellation(at.member, at.x, _HUGE)
    rows = np.flatnonzero((error > _DROWNED) & np.isin(at.end, (End.OPEN, End.CERTIFIED)))
    row, coordinate = np.nonzero(job.box.bounded & (at.x[rows] > _HUGE))
    if not len(row):
        return
    back, index = at[rows[row]], np.arange(len(row))
    back.x[index, coordinate] = 1e3
    left = job.cancellation(back.member, back.x, 0.0)
    back.held[index, coordinate], back.linear[index, coordinate] = True, False
    back.u[:], back.end[:] = job.box.from_box(back.x, back.linear), End.OPEN
    fresh = job.attempts(back.member, back.x, back.held)
    back.frame[:], back.root[:], back.lead[:], back.framed[:] = fresh.frame, fresh.root, 0.0, False
    back.loss[:] = job.losses(back, back.u[:, None])[:, 0]
    # Shrinking a scale that merely has large units also lessens the rounding, but ruins the fit.
    order = np.lexsort((back.loss + 100 * left, row))
    best = order[np.unique(row[order], return_index=True)[1]]
    best = best[(left[best] < 1e-3 * error[rows[row[best]]]) & np.isfinite(back.loss[best])]
    back = back[best]
    descend(job, back, *_CYCLES[0])
    back.held[:], back.end[:] = at.held[rows[row[best]]], End.OPEN
    back.held[np.arange(len(back)), coordinate[best]] = False
    at[rows[row[best]]] = back


class _Suspects(NamedTuple):
    chosen: np.ndarray  # by attempt and coordinate
    fallen: np.ndarray  # far down a funnel, everything else looks like a ridge
    stiffness: np.ndarray  # one over the sd of each box coordinate, with the others fixed


def _investigate(
    job: Job, at: Attempts, start: np.ndarray, profiled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Profile each attempt's suspects and act on the findings.

    Returns the coordinates profiled, and how far each entry moves along the ridges found.
    """
    suspects = _suspects(job, at, job.search(at, 1), start, profiled)
    at.end[:] = End.OPEN
    tried = suspects.chosen & (np.cumsum(suspects.chosen, 1) <= _MOST_PROFILES)
    tried |= suspects.fallen
    swing = np.zeros_like(at.entries)
    row, coordinate = np.nonzero(tried)
    if not len(row):
        return tried, swing
    stiffness = suspects.stiffness[row, coordinate]
    unit = _unit(at.x[row, coordinate], stiffness)
    walkers = at[row]
    walkers.evals[:] = 0
    profiles = trace_profiles(job, walkers, coordinate, unit)
    np.add.at(at.evals, row, walkers.evals)
    readings = read_profiles(job.box, profiles, coordinate, unit, stiffness)
    np.maximum.at(swing, row, np.where((readings.shape == Shape.RIDGE)[:, None], readings.swing, 0))

    is_relevant = suspects.chosen[row, coordinate] | (readings.shape == Shape.RUNAWAY)
    order = np.lexsort((~suspects.fallen[row, coordinate], -readings.shape, ~is_relevant, row))
    first = order[np.unique(row[order], return_index=True)[1]]
    part = at[row[first]]
    _act(job, part, readings[first], coordinate[first], suspects.chosen[row[first]])
    at[row[first]] = part
    return tried, swing


def _unit(x: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
    """The size of a real coordinate: its magnitude, or its sd where it is near zero."""
    return np.maximum(np.abs(x), np.minimum(1 / stiffness, np.where(x != 0, 1.0, 1e6)))


def _act(
    job: Job, at: Attempts, readings: Readings, coordinate: np.ndarray, suspects: np.ndarray
) -> None:
    rows = np.arange(len(at))
    at.culprit[:], at.cause[:] = coordinate, readings.cause
    at.held |= suspects & (readings.shape == Shape.RIDGE)[:, None]
    usable = np.isfinite(readings.loss)
    x = np.where(usable[:, None], readings.x, at.x)
    at.u[:] = job.box.from_box(x, at.linear)
    linear = at.linear | (x <= job.box.floor) | (x >= job.box.ceiling)
    is_bounded = job.box.bounded[coordinate]
    linear[rows[is_bounded], coordinate[is_bounded]] = (readings.shape == Shape.EDGE)[is_bounded]
    reframe(job.box, at, linear, at.root)
    at.u[:] = job.box.from_box(x, linear)
    at.lead[:], at.framed[:] = 0.0, False
    if len(runaway := np.flatnonzero(readings.shape == Shape.RUNAWAY)):
        part = at[runaway]
        job.search(part, 1)
        part.end[:] = End.UNBOUNDED
        at[runaway] = part


def _suspects(
    job: Job, at: Attempts, verdict: Verdict, start: np.ndarray, profiled: np.ndarray
) -> _Suspects:
    """The coordinates that span any null space, or else the one that is drifting fastest."""
    still = at.held | verdict.firm
    curvature = np.abs(own_curvature(at, verdict))
    root, _ = frames.absolute_root(verdict.curvature, at.root, still)
    norms = frames.column_norms(root)
    chosen = ~still & (norms == 0)
    if root.ndim == 3:
        usable = ~still & ~chosen
        scaled = frames.scale_columns(root, np.where(usable, 1 / norms, 0.0))
        padding = ~usable[:, :, None] * np.eye(root.shape[-1])
        _, values, vectors = np.linalg.svd(np.concatenate([scaled, padding], 1), False)
        for row in np.flatnonzero(values[:, -1] < _NULL):
            null = vectors[row, values[row] < _NULL]
            chosen[row, scipy.linalg.qr(null, mode="r", pivoting=True)[1][: len(null)]] = True
        gradient = np.where(still, 0.0, frames.finite(verdict.gradient))
        slope = frames.times(at.root, gradient, transposed=True)
        root = frames.damped(root, np.where(norms > 0, 0.0, 1.0))
        step = frames.newton_step(root, slope)
    else:
        weakest = np.where(still, 0.0, np.abs(frames.finite(verdict.weakest)))
        rows = np.flatnonzero(weakest.any(1) & ~chosen.any(1))
        chosen[rows, weakest[rows].argmax(1)] = True
        step = at.frame * frames.finite(verdict.newton)

    # A pivot that turned out to be no ridge makes way for the others.
    chosen &= (chosen & ~profiled).any(1, keepdims=True)
    size = np.where(job.box.squashed(at.linear), 1.0, np.abs(at.u) + np.abs(at.u - start))
    drift = np.nan_to_num((np.abs(step) + 1e-3 / norms) / size, posinf=0.0)
    drift = np.where(still, -1.0, np.minimum(drift, 1e3) * np.where(profiled, 0.1, 1.0))
    rows = np.flatnonzero(~chosen.any(1) & ~still.all(1))
    chosen[rows, drift[rows].argmax(1)] = True
    depth = np.where(job.box.squashed(at.linear) & ~still & (at.slope > 0.05), start - at.u, 0.0)
    fallen = (depth > 7) & (np.arange(job.box.size) == depth.argmax(1)[:, None])
    return _Suspects(chosen, fallen, np.sqrt(curvature) / job.box.stretch(at.x, at.linear))


def _slide(job: Job, at: Attempts, ridge: np.ndarray) -> np.ndarray:
    """How far each entry moves when the ``ridge`` coordinates all move a little."""
    swing = np.zeros_like(at.entries)
    rows = np.flatnonzero(ridge.any(1))
    if len(rows):
        slid = at[rows]
        weights = np.random.default_rng(0).uniform(0.5, 1.0, job.box.size)
        size = np.maximum(0.1 * np.abs(slid.x), 1 / frames.column_norms(slid.root))
        moved = np.where(job.box.unit, 0.9 * slid.x + 0.05, slid.x + weights * size)
        slid.u[:] = np.where(ridge[rows], job.box.from_box(moved, slid.linear), slid.u)
        slid.end[:] = End.OPEN
        descend(job, slid, *_CYCLES[0])
        swing[rows] = np.nan_to_num(np.abs(slid.entries - at.entries[rows]))
    return swing
