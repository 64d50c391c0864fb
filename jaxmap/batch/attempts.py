"""The record of searches in progress, one row each, and of how they ended."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, Self

import numpy as np

from jaxmap.batch import frames
from jaxmap.solve.box import Box
from jaxmap.solve.verdict import Verdict


class End(IntEnum):
    OPEN = 0  # nothing has been shown yet
    CERTIFIED = 1
    FLAT = 2
    UNBOUNDED = 3
    DEAD = 4  # the loss or its gradient is not finite at the start


class Cause(IntEnum):
    """Where the culprit of an unbounded or an open search is heading."""

    NONE = 0
    LOWER_EDGE = 1
    UPPER_EDGE = 2
    MINUS_INFINITY = 3
    PLUS_INFINITY = 4
    WALL = 5  # a region where the loss is not finite
    INTEGRAL = 6  # what a marginal loss assumes does not hold at the end


def heading(box: Box, coordinate: np.ndarray, sign: np.ndarray) -> np.ndarray:
    """The cause for coordinates that run as far as they can, down or up."""
    down = np.where(box.bounded[coordinate], Cause.LOWER_EDGE, Cause.MINUS_INFINITY)
    up = np.where(box.unit[coordinate], Cause.UPPER_EDGE, Cause.PLUS_INFINITY)
    return np.where(sign < 0, down, up)


def rows_with(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the sorted ``keys`` that equal each of ``wanted`` in turn, and how many do."""
    stop = np.searchsorted(keys, wanted, "right")
    counts = stop - np.searchsorted(keys, wanted)
    return np.arange(counts.sum()) + (stop - np.cumsum(counts)).repeat(counts), counts


@dataclass
class Table:
    """Arrays with the same first axis. Indexing selects rows of all of them."""

    def columns(self) -> dict[str, np.ndarray]:
        return vars(self).copy()

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*[column[rows] for column in vars(self).values()])

    def __setitem__(self, rows: Any, other: Table) -> None:
        for name, column in self.columns().items():
            column[rows] = getattr(other, name)

    @classmethod
    def join(cls, parts: list[Any]) -> Self:
        """The parts end to end, keeping only the columns of this class."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})


@dataclass
class Ends(Table):
    member: np.ndarray  # which data set
    end: np.ndarray
    loss: np.ndarray
    distance: np.ndarray
    evals: np.ndarray
    x: np.ndarray  # in the box
    pinned: np.ndarray  # as in Verdict
    entries: np.ndarray
    sd: np.ndarray
    cov_root: np.ndarray  # has no columns where it is not kept
    moving: np.ndarray  # the entries that change along a ridge
    culprit: np.ndarray  # a coordinate, or -1
    cause: np.ndarray

    @staticmethod
    def blank(members: np.ndarray, size: int, entries: int, root_columns: int) -> Ends:
        count = len(members)
        return Ends(
            member=members.copy(),
            end=np.zeros(count, np.int8),
            loss=np.full(count, np.nan),
            distance=np.full(count, np.nan),
            evals=np.zeros(count, int),
            x=np.full((count, size), np.nan),
            pinned=np.zeros((count, size), np.int8),
            entries=np.full((count, entries), np.nan),
            sd=np.full((count, entries), np.nan),
            cov_root=np.full((count, entries, root_columns), np.nan),
            moving=np.zeros((count, entries), bool),
            culprit=np.full(count, -1),
            cause=np.zeros(count, np.int8),
        )

    def record(self, x: np.ndarray, evals: np.ndarray, verdict: Verdict) -> None:
        self.x[:] = x
        self.evals += evals
        self.end[:] = np.where(verdict.certified, End.CERTIFIED, End.OPEN)
        self.loss[:], self.distance[:] = verdict.loss, verdict.distance
        self.entries[:], self.pinned[:] = verdict.entries, verdict.pinned
        self.sd[:] = verdict.sd
        if self.cov_root.shape[-1]:
            self.cov_root[:] = np.asarray(verdict.root)[: len(self)]


@dataclass
class Attempts(Ends):
    case: np.ndarray  # attempts compete within a case: a data set and its discrete values
    start: np.ndarray  # in the box
    u: np.ndarray
    linear: np.ndarray
    held: np.ndarray
    frame: np.ndarray
    root: np.ndarray  # the frame's inverse, and so a square root of the curvature
    slope: np.ndarray  # in u, as is lead
    lead: np.ndarray
    framed: np.ndarray  # the frame was made from the curvature in these coordinates

    def note_slope(self, verdict: Verdict) -> None:
        self.slope[:] = frames.times(self.root, frames.finite(verdict.gradient), transposed=True)
