"""Which fits of a call an output directory already holds, each checked against the model."""

from pathlib import Path

import numpy as np

from jaxmap.fitting import part_files
from jaxmap.fitting.attaching import StackIndex
from jaxmap.fitting.model_check import find_format_1_mismatch, find_mismatch
from jaxmap.fitting.parts import Part
from jaxmap.fitting.store import Store

_POSITION = "jaxmap:position"


class Inventory:
    """Fits are identified by position, so the run may have been cut into any parts."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._ranges: dict[Path, range] = {}  # the positions that each file spans
        self._checked: set[tuple[Path, int]] = set()  # files, each with a collection's offset
        self._checked_until = 0

    def scan(self) -> None:
        """Index the files that have appeared since the last scan."""
        for file in self.store.list_files():
            if file not in self._ranges:
                positions = self._read_positions(file)
                self._ranges[file] = range(positions.min(), positions.max() + 1)

    def _read_positions(self, file: Path) -> np.ndarray:
        return self.store.read_table(file, [_POSITION])[_POSITION].to_numpy()

    def has_unchecked_files(self) -> bool:
        return any(span.stop > self._checked_until for span in self._ranges.values())

    def find_stored(self, stacks: StackIndex, offset: int) -> np.ndarray:
        """Which fits of a collection are stored. Its first fit has the position ``offset``.

        Raises ``ModelError`` if any of them was made with another model.
        """
        count = len(stacks.stack_of)
        is_stored = np.zeros(count, bool)
        for file, span in self._ranges.items():
            if span.stop <= offset or span.start >= offset + count:
                continue
            positions = self._read_positions(file) - offset
            rows = np.flatnonzero((positions >= 0) & (positions < count))
            is_stored[positions[rows]] = True
            if (file, offset) not in self._checked:
                part, _ = part_files.from_table(self.store.read_table(file))
                self._check_part(part.select(rows, positions[rows]), stacks, offset)
                self._checked.add((file, offset))
        self._checked_until = max(self._checked_until, offset + count)
        return is_stored

    def _check_part(self, part: Part, stacks: StackIndex, offset: int) -> None:
        for piece in stacks.bind_parts([part]):
            mismatch = find_mismatch(piece)
            if not mismatch and not offset:
                mismatch = find_format_1_mismatch(piece, part.rows.position, self.store.manifest)
            if mismatch:
                raise self.store.describe_conflict(
                    f"another model (for fit {offset + mismatch.position}, {mismatch.reason})"
                )
