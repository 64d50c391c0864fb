"""Deciding which fits of a batch need several starts, from thorough fits of samples.

Scouts, drawn at random, set the course of the fast path and show whether rival modes are common.
After the fast path, the fits whose paths were oddest are audited, for as long as that changes any
answer.
"""

from collections.abc import Callable

import numpy as np

from jaxmap.batch.attempts import Attempts, End, Ends
from jaxmap.batch.course import LESSON, Course
from jaxmap.batch.descent import Job
from jaxmap.batch.hardware import on_cpu
from jaxmap.batch.multistart import Plan, attempt_all, fit_thoroughly
from jaxmap.batch.outcomes import SAME_LOG_DENSITY, Outcomes, choose, ranked

_SCOUTS = 32
_MORE_SCOUTS = 8  # times as many, once one has met a rival mode
_COMMON_RIVALS = 0.08  # of the scouts; with more, every fit gets several starts
# In coordinates. Progress is reported, and audits are made, a block at a time.
_FAST_BLOCK, _THOROUGH_BLOCK = 1 << 18, 1 << 13
_WIDER = 32  # times as many on an accelerator, where a small audit takes as long as a large one


class Pilot:
    """What a sample says about a batch. It depends on the batch and the seed alone."""

    def __init__(self, job: Job, plan: Plan, members: np.ndarray) -> None:
        self.job, self.plan = job, plan
        self.size = int(np.clip(512 // job.box.size, 6, _SCOUTS // (1 + plan.is_costly)))
        self.course: Course | None = None
        self.scouted: Outcomes | None = None
        # Integer starts promise the answer of a single fit always, so they take no hint.
        if plan.starts or plan.seeds.discrete.any() or len(members) <= 2 * self.size:
            return
        sample = plan.rng(4).choice(members, min(len(members), 2 * LESSON), replace=False)
        modes = self._scout(sample[: self.size])
        if not len(modes) or 0 < self._rivalry() < 3 * _COMMON_RIVALS:
            more = self._scout(sample[self.size : _MORE_SCOUTS * self.size])
            modes = Attempts.join([modes, more])
        if not len(modes) or (rivalry := self._rivalry()) > _COMMON_RIVALS:
            return
        course = Course(job, modes)
        # An accelerator spends less on the extra gradients than the host would on a forecast.
        if on_cpu() and len(members) >= 8 * LESSON and job.box.size <= 64:
            course.learn(sample[-LESSON:])
        if not rivalry or not self._misleads(course):
            self.course = course

    def _scout(self, members: np.ndarray) -> Attempts:
        """Add these members to the scouts, and return their modes."""
        attempts = attempt_all(self.job, self.plan, np.sort(members))
        found = choose(attempts)
        self.scouted = Outcomes.join([self.scouted, found]) if self.scouted else found
        order, is_best = ranked(attempts, attempts.case)
        return attempts[order[is_best & (attempts.end[order] == End.CERTIFIED)]]

    def _rivalry(self) -> float:
        """The share of the scouts that have a second mode."""
        assert self.scouted
        others = self.scouted.others
        with_rivals = np.unique(others.member[others.end == End.CERTIFIED])
        return len(with_rivals) / len(self.scouted.answers)

    def _misleads(self, course: Course) -> bool:
        """Whether the fast path takes some scout to a lesser mode without seeming at all odd."""
        assert self.scouted
        truth = self.scouted.answers
        ends, oddness = course.follow(truth.member, self.plan.seeds.given(truth.member))
        return bool(np.any(_overturned(ends, truth) & (oddness < np.quantile(oddness, 0.9))))

    def fit(self, members: np.ndarray, advance: Callable[[int], object]) -> Outcomes:
        """Fit these members, which are sorted, telling ``advance`` of each number done."""
        job, parts = self.job, []
        values = (_FAST_BLOCK if self.course else _THOROUGH_BLOCK) * (1 if on_cpu() else _WIDER)
        at_once = max(values // job.box.size, 8)
        for block in np.array_split(members, -(-len(members) // at_once)):
            parts.append(self._fast(self.course, block) if self.course else self._thorough(block))
            advance(len(block))
        return parts[0] if len(parts) == 1 else Outcomes.join(parts)

    def _thorough(self, members: np.ndarray) -> Outcomes:
        if not self.scouted:
            return fit_thoroughly(self.job, self.plan, members)
        rest = np.setdiff1d(members, self.scouted.answers.member, assume_unique=True)
        parts = [fit_thoroughly(self.job, self.plan, rest)] if len(rest) else []
        return Outcomes.join([self.scouted.among(members), *parts])

    def _fast(self, course: Course, members: np.ndarray) -> Outcomes:
        assert self.scouted
        answers, oddness = course.follow(members, self.plan.seeds.given(members))
        is_certified = answers.end == End.CERTIFIED
        unaudited = is_certified & ~np.isin(members, self.scouted.answers.member, kind="table")
        due, others = ~unaudited, []
        count = max(self.size // 2, len(members) // 2000)
        while True:
            count = min(count, int(unaudited.sum()))
            oddest = np.argpartition(np.where(unaudited, -oddness, np.inf), count - 1)[:count]
            due[oddest], unaudited[oddest] = True, False
            rows = np.flatnonzero(due)
            redone = self._thorough(members[rows])
            fast = answers[rows]
            redone.answers.evals += fast.evals
            # The fast path's start may find a mode that every other start missed.
            stands = (fast.end == End.CERTIFIED) & _is_better(fast, redone.answers)
            answers[rows[~stands]] = redone.answers[~stands]
            others += [redone.others, redone.answers[stands & (redone.answers.end != End.OPEN)]]
            if not unaudited.any() or not _overturned(fast, redone.answers).any():
                return Outcomes(answers, Outcomes.by_member(Ends.join(others)))
            due[:], count = False, 4 * count


def _is_better(one: Ends, other: Ends) -> np.ndarray:
    both, pair = Ends.join([other, one]), np.tile(np.arange(len(one)), 2)
    both.loss[len(one) :] += SAME_LOG_DENSITY
    order, is_best = ranked(both, pair)
    return order[is_best] >= len(one)


def _overturned(fast: Ends, thorough: Ends) -> np.ndarray:
    has_maximum = np.isin(thorough.end, (End.CERTIFIED, End.FLAT))
    return (
        (fast.end == End.CERTIFIED) & has_maximum & (thorough.loss < fast.loss - SAME_LOG_DENSITY)
    )
