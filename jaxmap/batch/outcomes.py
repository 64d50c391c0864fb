"""Choosing each data set's answer from the ends of its attempts."""

from dataclasses import dataclass

import numpy as np

from jaxmap.batch.attempts import End, Ends, rows_with

MOST_END_POINTS = 32  # listed for one data set
# Log densities closer than this count as one height: a smaller gain is not worth another search.
SAME_LOG_DENSITY = 1e-4
SUMMATION_ERROR = 1e-11  # relative; the order of a long sum depends on padding and hardware

_TIE = 1e-6  # in log density; a certified mode's is far more accurate than this
_CLEARLY_HIGHER = 1e-3
_SAME_POINT = 0.05  # in sd
_SAME_POINT_WITHOUT_SD = 0.1  # of the largest entry; a large problem has no sd at hand


@dataclass
class Outcomes:
    answers: Ends  # one per data set
    others: Ends  # the other distinct end points, sorted by data set and then best first

    @staticmethod
    def join(parts: list[Outcomes]) -> Outcomes:
        answers, others = (Ends.join([getattr(p, name) for p in parts]) for name in _PARTS)
        return Outcomes(Outcomes.by_member(answers), Outcomes.by_member(others))

    @staticmethod
    def by_member(ends: Ends) -> Ends:
        is_sorted = np.all(ends.member[1:] >= ends.member[:-1])
        return ends if is_sorted else ends[np.argsort(ends.member, kind="stable")]

    def copied(self, originals: np.ndarray, members: np.ndarray) -> Outcomes:
        """The outcome of each of ``originals``, as that of the member beside it."""
        parts = []
        for ends in (self.answers, self.others):
            rows, counts = rows_with(ends.member, originals)
            parts.append(ends[rows])
            parts[-1].member = members.repeat(counts)
        return Outcomes(*parts)

    def among(self, members: np.ndarray) -> Outcomes:
        return Outcomes(*(e[np.isin(e.member, members)] for e in (self.answers, self.others)))


_PARTS = ("answers", "others")


def ranked(ends: Ends, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts the ends by group and then best first, and which of it are the best.

    A proper mode beats a singularity, however high that is. It does not beat a higher point that
    is merely unexplained, since the true mode may be there.
    """
    loss = np.where(np.isnan(ends.loss) | (ends.end == End.DEAD), np.inf, ends.loss)

    def lowest(end: End) -> np.ndarray:
        least = np.full(group.max() + 1, np.inf)
        np.minimum.at(least, group[ends.end == end], loss[ends.end == end])
        return least[group]

    runaway = lowest(End.UNBOUNDED)
    # A level stretch no higher than a runaway is the far end of its tail.
    is_ridge = (ends.end == End.FLAT) & (loss < runaway - _TIE)
    is_unexplained = (ends.end == End.OPEN) & (loss < runaway - _CLEARLY_HIGHER)
    is_unexplained &= np.isfinite(lowest(End.CERTIFIED)) | np.isinf(runaway)
    contends = (ends.end == End.CERTIFIED) | is_ridge | is_unexplained
    tier = np.where(contends, 0, np.where(ends.end == End.UNBOUNDED, 1, 2))
    handicap = np.select([is_ridge, is_unexplained], [-_TIE, _CLEARLY_HIGHER], 0.0)
    order = np.lexsort((loss + handicap, tier, group))
    return order, np.diff(group[order], prepend=-1) != 0


def are_tied(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether two log densities, or two losses, are equal but for rounding."""
    return np.abs(one - other) <= _TIE + SUMMATION_ERROR * np.abs(one)


def are_entries_close(one: np.ndarray, other: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Whether each row of ``one`` is the same point as that of ``other``."""
    fallback = _SAME_POINT_WITHOUT_SD * (1 + np.abs(other).max(1, keepdims=True))
    tolerance = np.where(np.isnan(sd), fallback, _SAME_POINT * sd) + 1e-9 * np.abs(other)
    return ~np.any(np.abs(one - other) > tolerance, 1)


def _promote_first_tied(ends: Ends, order: np.ndarray, is_best: np.ndarray) -> np.ndarray:
    """``order``, with each data set's best end behind the earliest other mode that ties with it."""
    number = np.cumsum(is_best) - 1
    best = order[is_best][number]
    is_tied = (ends.end[order] == End.CERTIFIED) & (ends.end[best] == End.CERTIFIED)
    is_tied &= are_tied(ends.loss[order], ends.loss[best])
    first = order[is_best]
    np.minimum.at(first, number[is_tied], order[is_tied])
    first = np.where(_same(ends, first, order[is_best]), order[is_best], first)
    return order[np.lexsort((order != first[number], number))]


def choose(ends: Ends) -> Outcomes:
    """Of tied modes, the one that comes first in ``ends`` is the answer."""
    members, group = np.unique(ends.member, return_inverse=True)
    order, is_best = ranked(ends, group)
    order = _promote_first_tied(ends, order, is_best)
    evals = np.bincount(group, ends.evals, len(members))
    rank = np.arange(len(order)) - np.flatnonzero(is_best)[np.cumsum(is_best) - 1]
    near_top = rank < 4 * MOST_END_POINTS
    ends, is_best = Ends.join([ends[order[near_top]]]), is_best[near_top]

    listed = ~np.isin(ends.end, (End.OPEN, End.DEAD)) | is_best
    others = np.zeros(len(ends), bool)
    # Each pass takes every data set's best remaining end, and strikes out its repeats.
    for _ in range(MOST_END_POINTS):
        rows = np.flatnonzero(listed)
        if not len(rows):
            break
        leads = np.diff(ends.member[rows], prepend=-1) != 0
        others[rows[leads]] = True
        listed[rows] = ~leads & ~_same(ends, rows, rows[leads][np.cumsum(leads) - 1])
    answers = ends[is_best]
    answers.evals[:] = evals
    return Outcomes(answers, ends[others & ~is_best])


def _same(ends: Ends, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    tolerance = SAME_LOG_DENSITY + SUMMATION_ERROR * np.abs(ends.loss[one])
    level = np.abs(ends.loss[one] - ends.loss[other]) < tolerance
    close = are_entries_close(ends.entries[one], ends.entries[other], ends.sd[other])
    same_way = (ends.culprit[one] == ends.culprit[other]) & (ends.cause[one] == ends.cause[other])
    end = ends.end[one]
    alike = np.select([end == End.CERTIFIED, end == End.FLAT], [level & close, level], same_way)
    return (end == ends.end[other]) & alike
