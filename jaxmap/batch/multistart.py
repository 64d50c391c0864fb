"""The thorough fit: several starts for each data set, each taken to its end."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxmap.batch import starts
from jaxmap.batch.attempts import Attempts, End
from jaxmap.batch.descent import Job
from jaxmap.batch.diagnosis import resolve
from jaxmap.batch.hardware import in_threads, thread_count
from jaxmap.batch.outcomes import SAME_LOG_DENSITY, Outcomes, are_tied, choose, ranked
from jaxmap.batch.shortcuts import Findings, returns_to
from jaxmap.data.arrays import checksum

_FIRST_WAVE = 4
_LATER_WAVE = 12
_MOST_WAVES = 4
_FEW_COMBINATIONS = 64
_LEAST_SHARE = 16  # data sets for a thread
_BLOCK_VALUES = 1 << 21


class Seeds(Protocol):
    """What the model and the caller say about where to start, as points of the box."""

    discrete: np.ndarray  # which coordinates are enumerated
    has_inits: bool  # the model declares some of the default point

    @property
    def combinations(self) -> np.ndarray:
        """Their values, a row each; one empty row if there are none."""

    def default(self, members: np.ndarray) -> np.ndarray: ...

    def typical(self, members: np.ndarray) -> np.ndarray | None:
        """A typical point under the prior."""

    def given(self, members: np.ndarray) -> np.ndarray | None:
        """The caller's start; NaN for a member that has none."""


@dataclass(frozen=True)
class Plan:
    seeds: Seeds
    starts: int | None  # None leaves the number to the evidence
    seed: int
    is_costly: bool = False  # each gradient hides a search of its own

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose])


def fit_thoroughly(job: Job, plan: Plan, members: np.ndarray) -> Outcomes:
    cost = len(plan.seeds.combinations) * (plan.starts or _LATER_WAVE)
    at_once = max(_BLOCK_VALUES // (cost * (np.prod(job.engine.frame_shape) + 10)), 1)
    originals = _first_alike(job, plan, members)
    distinct = np.unique(originals)
    count = max(-(-len(distinct) // at_once), min(thread_count(), len(distinct) // _LEAST_SHARE))
    blocks = np.array_split(distinct, count)
    found = Outcomes.join(in_threads(lambda block: choose(attempt_all(job, plan, block)), blocks))
    return found if len(distinct) == len(members) else found.copied(originals, members)


def _first_alike(job: Job, plan: Plan, members: np.ndarray) -> np.ndarray:
    """For each member, the first with the same data and start. Hopeless ones often repeat."""
    if len(members) == 1:
        return members
    first: dict[bytes, int] = {}
    originals = []
    for block in np.array_split(members, -(-len(members) // job.engine.shape.capacity)):
        given = plan.seeds.given(block)
        arrays = [*job.source.take(block).values(), *([] if given is None else [given])]
        for row, member in enumerate(block):
            originals.append(first.setdefault(b"".join(checksum(a[row]) for a in arrays), member))
    return np.array(originals)


def _waves(job: Job, plan: Plan) -> tuple[int, int]:
    """How many starts the first wave has, and each later one: fewer, the more that each costs."""
    size, work = job.box.size, job.engine.problem.work
    if plan.starts:
        return min(plan.starts, _FIRST_WAVE), max(plan.starts - _FIRST_WAVE, 0)
    if size > 2_000 or work > 500_000:
        return 1, 2
    return (2, 3) if size > 100 or work > 50_000 or plan.is_costly else (_FIRST_WAVE, _LATER_WAVE)


def attempt_all(job: Job, plan: Plan, members: np.ndarray) -> Attempts:
    """Every attempt on every case: a data set with one combination of its discrete values."""
    seeds = plan.seeds
    combinations = len(seeds.combinations)
    cases = _Cases(job, plan, members)
    everyone = np.arange(len(members) * combinations)
    first, size = _waves(job, plan)
    if seeds.discrete.all():
        return cases.sort_by_preference(cases.run(cases.dispersed(everyone, range(1))), everyone)

    attempts = cases.run(cases.dispersed(everyone, range(first)))
    best = cases.best(attempts)
    if len(lost := np.flatnonzero(best.end == End.DEAD)):
        dead = best[lost]
        dead.evals[:] = 0
        starts.rescue(job, dead, plan.rng(0))
        attempts = Attempts.join([attempts, cases.run(dead)])
        best = cases.best(attempts)

    unsure = best.end != End.DEAD
    if combinations > _FEW_COMBINATIONS and not plan.starts:
        rank = np.argsort(np.argsort(best.loss.reshape(-1, combinations), 1), 1)
        unsure &= rank.ravel() < _FEW_COMBINATIONS
    for wave in range(1, 2 if plan.starts else _MOST_WAVES):
        if not size or not unsure.any():
            break
        # Near a mode, look for its rivals. With none in hand, there is nothing to be near.
        has_mode = best.end == End.CERTIFIED
        nearby = size * 2 // 3
        turns = range(first + (wave - 1) * size, first + wave * size)
        new = [
            cases.dispersed(everyone[unsure & ~has_mode], turns if plan.starts else turns[:nearby])
        ]
        if (unsure & has_mode).any():
            rivals = [cases.dispersed(everyone[unsure & has_mode], turns[nearby:])]
            if nearby:
                rivals.append(
                    starts.around(job, best[unsure & has_mode], plan.rng(1, wave), nearby)
                )
            sent = Attempts.join(rivals)
            returned = returns_to(job, sent, best[sent.case])
            np.add.at(attempts.evals, first * sent.case[returned], sent.evals[returned])
            new.append(sent[~returned])
        if not len(fresh := Attempts.join(new)):
            break
        attempts = Attempts.join([attempts, cases.run(fresh)])
        before, best = best, cases.best(attempts)
        unsure &= (best.end == End.CERTIFIED) & ~(
            has_mode & (best.loss > before.loss - SAME_LOG_DENSITY)
        )
    _finish_first_starts(cases, attempts, everyone * first, best)
    return cases.sort_by_preference(attempts, everyone * first)


def _finish_first_starts(
    cases: _Cases, attempts: Attempts, rows: np.ndarray, best: Attempts
) -> None:
    """Repeat each search from ``init`` that a faster one cut short: it may end at a tied mode."""
    losses = best.loss.reshape(-1, len(cases.plan.seeds.combinations))
    is_top = are_tied(losses, np.fmin.reduce(losses, 1, keepdims=True)).ravel()
    is_due = cases.has_init & is_top & (best.end == End.CERTIFIED)
    if len(due := np.flatnonzero(is_due & (attempts.end[rows] == End.OPEN))):
        repeated = cases.dispersed(due, range(1))
        resolve(cases.job, repeated, Findings(cases.job.box, len(best)))
        repeated.evals += attempts.evals[rows[due]]
        attempts[rows[due]] = repeated


class _Cases:
    def __init__(self, job: Job, plan: Plan, members: np.ndarray) -> None:
        self.job, self.plan, seeds = job, plan, plan.seeds
        combinations = len(seeds.combinations)
        self.member = members.repeat(combinations)
        self.values = np.tile(seeds.combinations, (len(members), 1))
        self.findings = Findings(job.box, len(self.member))
        self.default = seeds.default(members).repeat(combinations, 0)
        given, typical = seeds.given(members), seeds.typical(members)
        # Symmetric points, and zero above all, are where saddles and broken gradients lie.
        self.known = [starts.jostled(job, self.default, plan.rng(2), 1e-3)]
        self.has_init = np.full(len(self.member), seeds.has_inits)
        if given is not None:
            given = given.repeat(combinations, 0)
            self.has_init |= ~np.isnan(given).all(1)
            self.known.insert(0, np.where(np.isnan(given), self.known[0], given))
        if typical is not None:
            typical = typical.repeat(combinations, 0)
            self.known.append(np.where(typical == self.default, self.known[-1], typical))

    def dispersed(self, cases: np.ndarray, turns: range) -> Attempts:
        """One start per case and turn: the known points, then by turns from data and by chance."""
        job, discrete = self.job, self.plan.seeds.discrete
        points = np.empty((len(cases), len(turns), job.box.size))
        for column, turn in enumerate(turns if len(cases) else ()):
            rng, default = self.plan.rng(3, turn), self.default[cases]
            if turn < len(self.known):
                points[:, column] = self.known[turn][cases]
            elif turn % 4 == 2:
                points[:, column] = starts.jostled(job, default, rng, 2.0)
            else:
                points[:, column] = starts.from_data(job, self.member[cases], default, rng, turn)
        points[:, :, discrete] = self.values[cases, None]
        cases = cases.repeat(len(turns))
        attempts = job.attempts(self.member[cases], points.reshape(-1, job.box.size), discrete)
        attempts.case[:] = cases
        return attempts

    def run(self, attempts: Attempts) -> Attempts:
        resolve(self.job, attempts, self.findings)
        return attempts

    def sort_by_preference(self, attempts: Attempts, first_rows: np.ndarray) -> Attempts:
        """The order that breaks ties: the searches from ``init``, then the nearest ends to it."""
        if not self.has_init.any():
            return attempts
        distance = np.sum((attempts.x - self.known[0][attempts.case]) ** 2, 1)
        is_later = np.ones(len(attempts), bool)
        is_later[first_rows] = False
        return attempts[np.lexsort((distance, is_later))]

    def best(self, attempts: Attempts) -> Attempts:
        order, is_best = ranked(attempts, attempts.case)
        return attempts[order[is_best]]
