"""Which entries of the training data stay valid beside the entries that replace others."""

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import jax
import numpy as np

from jaxmap.data.arrays import Values, make_example
from jaxmap.data.batch import Batch, Stack
from jaxmap.errors import ModelError
from jaxmap.model.padding import resize_rows
from jaxmap.model.program import ModelProgram
from jaxmap.posterior.prediction.model import PredictionModel

_SIMILAR_NAMES = 0.8  # difflib's ratio; one wrong letter in five


@dataclass
class Training:
    """The data sets that some fits were made from."""

    model: PredictionModel
    program: ModelProgram  # that they were fitted with
    batch: Batch
    members: np.ndarray

    def __post_init__(self) -> None:
        longest = self.members[self.batch.length[self.members].argmax()]
        stack = Stack(self.batch, longest[None], int(self.batch.length[longest]), False)
        self.example = self.batch.static | stack.one(0)
        self.outcomes = self.model.find_outcomes(self.program)

    def get_lengths(self, name: str) -> np.ndarray | int | None:
        """The length of an entry's first axis, by member if it can vary."""
        if name in self.batch.columns:
            return self.batch.length[self.members]
        value = self.example.get(name)
        return len(value) if isinstance(value, np.ndarray) and value.ndim else None

    def find_row_names(self, anchor: str) -> set[str]:
        """The entries that have an item for each item of the entry ``anchor``."""
        if anchor in self.batch.columns:
            return set(self.batch.columns)
        if (length := self.get_lengths(anchor)) is None:
            return set()
        others = self.example.keys() - self.batch.columns.keys()
        names = {name for name in others if self.get_lengths(name) == length}
        if len(names) == 1 or self._can_resize(names, int(length) + 2):
            return names
        # The model ties an entry to another length, so it matched the rows only by chance.
        return {
            n for n in names if n == anchor or not self._can_resize(names - {n}, int(length) + 2)
        }

    def _can_resize(self, names: set[str], length: int) -> bool:
        program = self.program
        arrays = resize_rows(program.arrays, tuple(names & program.arrays.keys()), length)
        try:
            with jax.enable_x64():
                resized = ModelProgram(
                    self.model.source, program.static, arrays, program.float_names
                )
        except ModelError:
            return False
        return resized.entries == program.entries


class Replacement:
    """What becomes of each training entry that the new data lacks.

    Args:
        lengths: for each new entry, the length of its first axis, as ``Training.get_lengths``.
        is_table: the new data is a frame or a file, whose rows are never those of training.

    Attributes:
        kept: the entries that stay as they are.
        stale: those that belong to the old rows, each as the error that reading it raises.
        placeholders: the stale outcomes, which the model may be given as zeros for their shape.
    """

    def __init__(self, training: Training, lengths: Values, is_table: bool) -> None:
        self.training, self.supplied, self.is_table = training, set(lengths), is_table
        old = {name: training.get_lengths(name) for name in lengths}
        self.replaced = [n for n in lengths if old[n] is not None and lengths[n] is not None]
        self.changed = [n for n in self.replaced if is_table or np.any(lengths[n] != old[n])]
        anchors = self.changed
        if is_table:
            anchors = list(training.batch.columns) or [*anchors, *training.outcomes]
        row_names: set[str] = set()
        for anchor in anchors:
            row_names |= set() if anchor in row_names else training.find_row_names(anchor)

        remaining = training.example.keys() - self.supplied
        outcomes = training.outcomes if training.model.fn is None else {}
        remaining -= {
            n
            for n, is_optional in outcomes.items()
            if is_optional and training.get_lengths(n) is not None
        }
        self.kept = remaining - row_names
        self.stale = {name: self.explain_stale(name) for name in remaining & row_names}
        self.placeholders = self.stale.keys() & outcomes.keys()

    def explain_stale(self, name: str) -> ModelError:
        if self.is_table:
            return ModelError(
                f"The prediction reads {name!r}, which has an item for each row, but the new data "
                "has no such column. A frame or file must supply every per-row input."
            )
        return ModelError(
            f"The prediction reads {name!r}, which has an item for each row of the fit's own data, "
            f"but data gives {self.changed[0]!r} another length. Supply {name!r} too."
        )

    def create_placeholder(self, name: str, row_count: int) -> np.ndarray:
        example = self.training.example[name]
        return make_example((row_count, *example.shape[1:]), example.dtype)

    def count_rows(self, example: Values) -> int:
        """The number of rows in an example of the new data."""
        names = [name for name in self.changed or self.replaced if name in example] or example
        return next((len(example[name]) for name in names if np.ndim(example[name])), 0)

    def complete_example(self, example: Values) -> Values:
        """An example of the new data, with the entries that come from training."""
        training, row_count = self.training, self.count_rows(example)
        kept = {name: training.example[name] for name in self.kept}
        if any(name in training.batch.columns for name in self.replaced):
            columns = self.kept & training.batch.columns.keys()
            kept |= {name: self.create_placeholder(name, row_count) for name in columns}
        zeros = {name: self.create_placeholder(name, row_count) for name in self.placeholders}
        return kept | self.stale | zeros | example

    def check_unread(self, unread: Values, program: ModelProgram) -> None:
        """Refuse a key or column that is never read, if it was probably meant as an input.

        Data may hold more than a prediction needs, as it may in training, so long as the extra
        entries resemble no input and none could stand for a training entry that was kept.
        """
        training, read = self.training, program.read
        inputs = {*training.example, *training.model.get_argument_names(), *read}
        inputs -= training.outcomes.keys() - (self.kept & read)
        kept_ranks = {np.ndim(training.example[name]) for name in self.kept & read}
        is_ignored = self.supplied.isdisjoint(read)
        for name, value in unread.items():
            is_known = name in inputs or name in training.outcomes
            if self.is_table:
                similar = _find_similar(name, inputs - self.supplied)
                is_suspect = is_ignored and any(kept_ranks)
            else:
                similar = _find_similar(name, inputs, re.split(r"[\W_]+", name.casefold()))
                is_suspect = is_ignored or (not is_known and np.ndim(value) in kept_ranks)
            if is_suspect or (similar and not is_known):
                advice = f"Did you mean {similar!r}? " if similar and not is_known else ""
                raise ModelError(
                    f"The new data has {name!r}, which the prediction never reads. {advice}"
                    f"It reads: {', '.join(sorted(read)) or 'no data'}. Rename or remove {name!r}."
                )


def _find_similar(name: str, inputs: Iterable[str], words: Collection[str] = ()) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in sorted(inputs)}
    matches = difflib.get_close_matches(name.strip().casefold(), by_folded, 1, _SIMILAR_NAMES)
    return next((by_folded[word] for word in (*matches, *words) if word in by_folded), None)
