"""The numbers of some fits whose parameters have the same shapes."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxmap.batch.attempts import End, Ends, Table, rows_with
from jaxmap.batch.outcomes import Outcomes, are_tied
from jaxmap.fitting import messages
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.status import Status
from jaxmap.model.layout import Entries
from jaxmap.model.objective import Objective

STATUSES = np.array([status.value for status in Status])
CODE = {status: code for code, status in enumerate(Status)}

_STATUS_OF = {
    End.OPEN: Status.FAILED,
    End.CERTIFIED: Status.CONVERGED,
    End.FLAT: Status.FLAT,
    End.UNBOUNDED: Status.UNBOUNDED,
    End.DEAD: Status.INVALID,
}


@dataclass
class Points(Table):
    position: np.ndarray  # of the fit among the results
    status: np.ndarray  # an index into STATUSES
    log_density: np.ndarray
    last: np.ndarray
    known: np.ndarray  # which entries of last are an answer

    @property
    def mode(self) -> np.ndarray:
        return np.where(self.known, self.last, np.nan)

    @property
    def ok(self) -> np.ndarray:
        return self.status <= CODE[Status.BOUNDARY]


@dataclass
class Rows(Points):
    message: np.ndarray
    distance: np.ndarray
    n_evals: np.ndarray
    dropped: np.ndarray
    pinned: np.ndarray
    sd: np.ndarray  # has no columns until it has been computed
    cov_root: np.ndarray  # has no columns where it is not kept
    member: np.ndarray  # of the bound stack
    # The loss at fixed points, which identifies the model. It has no columns until it is stored.
    signature: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    def __post_init__(self) -> None:
        if not self.signature.shape[1]:
            self.signature = np.zeros((len(self.position), 0))


@dataclass
class Part:
    entries: Entries
    discrete: tuple[str, ...]
    rows: Rows  # by position
    others: Points  # the end points other than the answers, by position and then best first
    bound: Bound | None

    def select(self, rows: np.ndarray, positions: np.ndarray) -> Part:
        """Some rows, which may repeat, under new positions."""
        chosen = self.rows[rows]
        found, counts = rows_with(self.others.position, chosen.position)
        others = self.others[found]
        chosen.position, others.position = positions, positions.repeat(counts)
        return replace(self, rows=chosen, others=others)

    def locate_others(self) -> np.ndarray:
        """The row of the fit that each of ``others`` belongs to."""
        return np.searchsorted(self.rows.position, self.others.position)


def find_tied_others(part: Part) -> np.ndarray:
    """Which of ``part.others`` are certified modes with the same density as their fit's."""
    rows, others, row = part.rows, part.others, part.locate_others()
    return rows.ok[row] & others.ok & are_tied(rows.log_density[row], others.log_density)


def has_tied_modes(part: Part) -> np.ndarray:
    flags = np.zeros(len(part.rows), bool)
    flags[part.locate_others()[find_tied_others(part)]] = True
    return flags


def _points(ends: Ends, positions: np.ndarray) -> dict[str, Any]:
    status = np.array([CODE[_STATUS_OF[end]] for end in End], np.int8)[ends.end]
    is_certified = ends.end == End.CERTIFIED
    if ends.pinned.any():
        status[is_certified & (np.abs(ends.pinned) == 1).any(1)] = CODE[Status.BOUNDARY]
    has_maximum = is_certified | (ends.end == End.FLAT)
    return {
        "position": positions[ends.member],
        "status": status,
        "log_density": np.where(has_maximum, -ends.loss, np.nan),
        "last": ends.entries,
        "known": has_maximum[:, None] & ~ends.moving,
    }


def from_outcomes(
    bound: Bound, outcomes: Outcomes, invalid: dict[int, str], positions: np.ndarray
) -> Part:
    """``positions`` and the keys of ``invalid`` are by member of the stack."""
    objective, answers, others = bound.objective, outcomes.answers, outcomes.others
    rejected = np.fromiter(invalid, int)
    answers.end[np.searchsorted(answers.member, rejected)] = End.DEAD
    others = others[~np.isin(others.member, rejected)]
    points = _points(answers, positions)
    pinned = np.zeros(answers.entries.shape, bool)
    pinned[:, objective.owner] = answers.pinned != 0
    pinned &= points["known"]
    rows = Rows(
        **points,
        message=_messages(objective, answers, others, points["status"], invalid),
        distance=np.where(np.isnan(points["log_density"]), np.nan, answers.distance),
        n_evals=answers.evals,
        dropped=bound.stack.batch.dropped[bound.stack.members[answers.member]],
        pinned=pinned,
        sd=answers.sd[:, :0],
        cov_root=answers.cov_root,
        member=answers.member,
    )
    part = Part(
        objective.entries,
        tuple(objective.discrete_names),
        rows,
        Points(**_points(others, positions)),
        bound,
    )
    if bound.engine.is_dense:
        rows.sd = np.where(has_sd(part), answers.sd, np.nan)
    return part


def has_sd(part: Part) -> np.ndarray:
    flags = part.rows.known & ~part.rows.pinned
    for name in part.discrete:
        flags[:, part.entries.spans()[name]] = False
    return flags


def _messages(
    objective: Objective, answers: Ends, others: Ends, status: np.ndarray, invalid: dict[int, str]
) -> np.ndarray:
    text = np.empty(len(answers), object)
    text[:] = messages.CONVERGED
    distinct: dict[str, str] = {}
    for row in np.flatnonzero(status != CODE[Status.CONVERGED]):
        message = invalid.get(answers.member[row]) or messages.explain(objective, answers, row)
        text[row] = distinct.setdefault(message, message)
    members, starts = np.unique(others.member, return_index=True)
    rivals = np.split(np.arange(len(others)), starts[1:])
    for row, rows in zip(np.searchsorted(answers.member, members), rivals, strict=False):
        if answers.end[row] == End.CERTIFIED:
            message = text[row] + messages.note_on_rivals(objective, others, rows)
            text[row] = distinct.setdefault(message, message)
    return text


def unfitted(
    entries: Entries, positions: np.ndarray, reasons: np.ndarray, dropped: np.ndarray
) -> Part:
    """Invalid fits that never reached the engine."""
    count, size = len(positions), entries.size
    nothing, flags = np.full(count, np.nan), np.zeros((count, size), bool)
    rows = Rows(
        position=positions,
        status=np.full(count, CODE[Status.INVALID], np.int8),
        log_density=nothing,
        last=np.full((count, size), np.nan),
        known=flags,
        message=reasons,
        distance=nothing,
        n_evals=np.zeros(count, int),
        dropped=dropped,
        pinned=flags,
        sd=np.full((count, size), np.nan),
        cov_root=np.zeros((count, size, 0)),
        member=np.full(count, -1),
    )
    return Part(entries, (), rows, Points.join([rows[:0]]), None)
