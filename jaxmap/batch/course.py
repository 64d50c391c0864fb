"""The fast path: one short search for each data set, from a start and a frame set by a sample."""

from functools import partial

import numpy as np

from jaxmap.batch import frames
from jaxmap.batch.attempts import Attempts, End, Ends
from jaxmap.batch.chunks import joined
from jaxmap.batch.descent import Job, descend, reframe
from jaxmap.batch.forecast import Forecast
from jaxmap.batch.programs import Found
from jaxmap.batch.shortcuts import plunge
from jaxmap.solve.search import Goal
from jaxmap.solve.verdict import Verdict
from jaxmap.solve.view import Setting

LESSON = 256  # fits that a forecast learns from

_FIRST_PASS_BUDGET = 50
_UNUSUALLY_WIDE = 20.0
_BENT = 1000.0  # in a measure of oddness that otherwise counts gradients


class Course:
    def __init__(self, job: Job, modes: Attempts) -> None:
        """The median mode and curvature of a sample."""
        self.job, box = job, job.box
        self.forecast: Forecast | None = None
        self.budget = _FIRST_PASS_BUDGET + min(box.size, 200)
        linear = (modes.linear & ~box.bounded).any(0) | ((modes.pinned != 0).mean(0) > 0.05)
        on_other_edges = ((modes.pinned != 0) & ~linear).any(1)
        modes = modes if on_other_edges.all() else modes[~on_other_edges]
        reframe(box, modes, np.broadcast_to(linear, modes.u.shape), modes.root)
        self.start = np.median(modes.u, 0)
        if not job.engine.is_dense:
            self.setting = Setting(1 / np.median(modes.root, 0), linear, False)
            return

        # Entry by entry, a median would lose a narrow valley, unless in a frame that follows it.
        sizes = np.log(frames.column_norms(modes.root))
        middle = np.argmin(np.abs(sizes - np.median(sizes, 0)).sum(1))
        frame, root = modes.frame[middle], modes.root[middle]
        start = np.where(linear, self.start, frame @ np.median(modes.u @ root.T, 0))
        self.start = box.clip(start, linear)
        relative = modes.root @ frame
        hessian = np.median(relative.transpose(0, 2, 1) @ relative, 0)
        roots, _ = frames.absolute_root(hessian[None], root[None], np.zeros((1, box.size), bool))
        roots = frames.damped(roots, 1e-3 * frames.column_norms(root[None]))
        self.setting = Setting(frames.framed(roots, linear[None])[0][0], linear, False)

    def _goal(self, start: np.ndarray, budget: int) -> Goal:
        return Goal(start, 0.0, budget, min(self.job.tol, 1e-3), budget > 1)

    def learn(self, members: np.ndarray) -> None:
        """Adopt a forecast from these data sets if it saves gradients on some held out of them."""
        job, setting = self.job, self.setting

        def run(members: np.ndarray, budget: int, tol: float | None) -> tuple:
            return job.engine.run(job.source, members, self._goal(self.start, budget), setting, tol)

        found, verdict = run(members, self.budget, job.tol)
        at_start = run(members, 1, None)[0]
        usable = np.flatnonzero(verdict.certified & np.isfinite(at_start.loss))
        held_out, rows = np.split(usable, [len(usable) // 8])
        if len(rows) < 2 * job.box.size + 64:
            return
        glimpse = Found(*(field[rows] for field in at_start))
        try:
            forecast = Forecast(
                job.box, self.start, setting, glimpse, found.u[rows], verdict.curvature[rows]
            )
        except np.linalg.LinAlgError:
            return
        start, frame = forecast(Found(*(field[held_out] for field in at_start)))
        goal = self._goal(start, self.budget)
        tried, _ = job.engine.run(
            job.source, members[held_out], goal, setting._replace(frame=frame), None
        )
        if tried.evals.mean() + 2 < found.evals[held_out].mean():
            self.forecast = forecast

    def follow(self, members: np.ndarray, given: np.ndarray | None) -> tuple[Ends, np.ndarray]:
        """Each member's end, after a second search if needed, and how odd its path was."""
        job, box, setting, forecast = self.job, self.job.box, self.setting, self.forecast
        ends, oddness = job.blank(members), np.empty(len(members))

        def start_at(rows: slice, otherwise: np.ndarray) -> np.ndarray:
            if given is None:
                return otherwise
            wanted = box.from_box(given[rows], setting.linear)
            return np.where(np.isnan(given[rows]), otherwise, wanted)

        def aim(rows: slice, at_start: Found) -> tuple[np.ndarray, np.ndarray]:
            assert forecast
            start, frame = forecast(at_start)
            return start_at(rows, start), frame

        def digest(rows: slice, used: Setting, found: Found, verdict: Verdict) -> tuple:
            evals = found.evals + bool(forecast)
            ends[rows].record(box.to_box(found.u, setting.linear), evals, verdict)
            oddness[rows] = _BENT * found.bent + 4 * np.abs(np.log(verdict.widest))
            # With far less curvature than the frame expects, the verdict may rest on rounding.
            unsure = ~verdict.certified | (verdict.widest > _UNUSUALLY_WIDE)
            at = np.flatnonzero(unsure & np.isfinite(verdict.loss))
            return rows.start + at, found.u[at], used.frame[at]

        goal = self._goal(
            self.start if forecast else start_at(slice(None), self.start), self.budget
        )
        rows, u, frame = joined(
            job.engine.stream(
                job.source, members, goal, setting, job.tol, digest, aim if forecast else None
            )
        )
        if len(rows):
            at = job.attempts(members[rows], ends.x[rows], np.zeros(box.size, bool))
            at.x[:], at.start[:] = ends.x[rows], box.to_box(self.start, setting.linear)
            at.u[:], at.linear[:], at.evals[:] = u, setting.linear, ends.evals[rows]
            at.frame[:] = frame
            at.root[:] = np.linalg.inv(frame) if job.engine.is_dense else 1 / frame
            descend(job, at, 6, self.budget, partial(plunge, job))
            ends[rows] = at
        ends.end[ends.end != End.CERTIFIED] = End.OPEN
        return ends, oddness + ends.evals
