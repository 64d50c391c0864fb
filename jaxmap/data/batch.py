"""Many data sets, stored so that rows are never copied for each window or for padding."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxmap.data.arrays import Values, aligned_empty, checksum
from jaxmap.errors import ModelError

ROW_COUNT = "<rows>"  # the entry that tells a padded data set's true length
_CHECKED_BLOCK_BYTES = 1 << 18  # hashing this much takes less time than a call into XLA


@dataclass
class Batch:
    """Data sets that agree in their static values, and in every shape but the number of rows.

    Data set ``i`` has ``own[name][i]``, and rows ``first[i]`` to ``first[i] + length[i]`` of each
    of ``columns``.
    """

    group: np.ndarray  # of each data set, in the order of the results
    static: Values = field(default_factory=dict)
    shared: Values = field(default_factory=dict)
    own: Values = field(default_factory=dict)
    columns: Values = field(default_factory=dict)
    first: Any = None
    length: Any = None
    keys: Values = field(default_factory=dict)
    faults: Any = None  # why a data set cannot be fitted, or None
    dropped: Any = None
    order: Any = None  # the value that sorted each row
    row_numbers: Any = None  # each row's position in the caller's table; None if not moved
    skipped: Any = None  # how many rows were dropped before each row
    holes: Values = field(default_factory=dict)  # the rows where a coded column has no value
    borrowed: Values = field(default_factory=dict)  # checksums of arrays that are the caller's
    block_checksums: Values = field(default_factory=dict)  # of those arrays, by first data set
    has_nan: Any = None  # by data set, once it has been worked out
    is_table: bool = False  # rows are numbered through the whole input, not within a data set

    def __post_init__(self) -> None:
        count = len(self.group)
        self.first = np.zeros(count, int) if self.first is None else self.first
        self.length = np.zeros(count, int) if self.length is None else self.length
        self.faults = np.full(count, None) if self.faults is None else self.faults
        self.dropped = np.zeros(count, int) if self.dropped is None else self.dropped

    def __len__(self) -> int:
        return len(self.group)

    def select(self, members: np.ndarray) -> Batch:
        arrays = ("group", "first", "length", "faults", "dropped")
        return replace(
            self,
            own={name: array[members] for name, array in self.own.items()},
            borrowed={},
            block_checksums={},
            has_nan=None,
            keys={name: array[members] for name, array in self.keys.items()},
            **{name: getattr(self, name)[members] for name in arrays},
        )

    def check_unchanged(self, members: np.ndarray | None = None) -> None:
        """Check the borrowed arrays; after the first call, only the blocks with ``members``."""
        for name, digest in self.borrowed.items():
            array = self.own[name]
            size = max(_CHECKED_BLOCK_BYTES // array[0].nbytes, 1)
            known = self.block_checksums.get(name)
            starts = np.arange(0, len(array), size)
            if known and members is not None:
                starts = np.unique(members // size) * size
            current = {start: checksum(array[start : start + size]) for start in starts.tolist()}
            if not (current.items() <= known.items() if known else checksum(array) == digest):
                raise ModelError(
                    f"The array {name!r} was too large to copy, and has been changed since the "
                    "fit. Give the original again with attach(model, data)."
                )
            self.block_checksums.setdefault(name, current)

    def row_number(self, member: int, row: int) -> int:
        """Where a data set's row was in what the caller gave, counting from zero."""
        at = self.first[member] + row
        if self.row_numbers is not None:
            return int(self.row_numbers[at])
        return int(at if self.is_table else row)


class Stack:
    """Some data sets of a batch, served with one number of rows.

    A shorter one is padded by repeating its last row, which keeps every value plausible.
    """

    def __init__(self, batch: Batch, members: np.ndarray, length: int, is_padded: bool) -> None:
        self.batch, self.members, self.length, self.is_padded = batch, members, length, is_padded
        self.shared = batch.shared
        self.row_names = tuple(batch.columns) if is_padded else ()

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, members: Any) -> Stack:
        return Stack(self.batch, self.members[members], self.length, self.is_padded)

    def compact(self) -> Stack:
        """The same data sets, in a batch that holds nothing else."""
        batch = replace(
            self.batch.select(self.members), keys={}, order=None, skipped=None, holes={}
        )
        if batch.columns:
            low, ends = batch.first.min(), batch.first + batch.length
            depth = np.bincount(batch.first - low, minlength=ends.max() - low + 1)
            rows = low + np.flatnonzero(np.cumsum(depth - np.bincount(ends - low)))
            batch.columns = {name: column[rows] for name, column in batch.columns.items()}
            batch.first = np.searchsorted(rows, batch.first)
            if batch.row_numbers is not None or batch.is_table:
                batch.row_numbers = rows if batch.row_numbers is None else batch.row_numbers[rows]
        return Stack(batch, np.arange(len(self)), self.length, self.is_padded)

    def take(self, members: np.ndarray, capacity: int | None = None) -> dict[str, np.ndarray]:
        batch, members = self.batch, self.members[members]
        count, data = len(members), {}

        def room(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            data[name] = aligned_empty((capacity or count, *shape), dtype)
            return data[name][:count]

        # Only with a mode other than "raise" does take write straight to its output.
        for name, array in batch.own.items():
            array.take(members, 0, room(name, array.shape[1:], array.dtype), "clip")
        first = batch.first[members]
        if self.is_padded:
            length = room(ROW_COUNT, (), int)[:] = batch.length[members]
            rows = first[:, None] + np.minimum(np.arange(self.length), length[:, None] - 1)
        for name, column in batch.columns.items():
            out = room(name, (self.length, *column.shape[1:]), column.dtype)
            if self.is_padded:
                column.take(rows, 0, out, "clip")
            else:
                runs = np.lib.stride_tricks.sliding_window_view(column, self.length, 0)
                out[:] = np.moveaxis(runs, -1, 1)[first]
        return data

    def one(self, member: int) -> Values:
        """The traced entries of one data set."""
        own = self.take(np.array([member]))
        return self.shared | {name: np.asarray(array[0]) for name, array in own.items()}

    def sample(self, members: np.ndarray, turn: int, fractions: np.ndarray) -> np.ndarray:
        batch, members = self.batch, self.members[members]
        arrays = batch.shared | batch.own | batch.columns
        names = sorted(
            name
            for name, array in arrays.items()
            if array.dtype.kind == "f" and array.size and array.ndim > (name in batch.own)
        )
        if not names or (batch.columns and not self.length):
            return np.full((len(members), fractions.size), np.nan)
        name = names[turn % len(names)]
        flat = np.asarray(arrays[name]).reshape(-1)
        if name in batch.columns:
            width = flat.size // len(arrays[name])
            start, size = batch.first[members] * width, batch.length[members] * width
        else:
            size = np.full(len(members), flat.size // (len(batch) if name in batch.own else 1))
            start = members * size * (name in batch.own)
        return flat[start[:, None] + (fractions * size[:, None]).astype(int)]


@dataclass
class Collection:
    """Everything that one call fits."""

    batches: list[Batch]
    by: tuple[str, ...] = ()  # the keys that name a group; any other is a window's end
    levels: dict[str, np.ndarray] = field(default_factory=dict)
    backend: str = "pandas"
    sources: Values = field(default_factory=dict)  # the columns of a frame that were read

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    def positions(self) -> list[np.ndarray]:
        """Where each batch's data sets come among the results."""
        group = np.concatenate([batch.group for batch in self.batches])
        position = np.empty(len(group), int)
        position[np.argsort(group, kind="stable")] = np.arange(len(group))
        return np.split(position, np.cumsum([len(batch) for batch in self.batches])[:-1])

    def gather(self, parts: list[np.ndarray]) -> np.ndarray:
        """One array per batch, as one in the order of the results."""
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts)[np.argsort(np.concatenate(self.positions()))]

    def keys(self) -> Values:
        names = self.batches[0].keys
        return {name: self.gather([batch.keys[name] for batch in self.batches]) for name in names}
