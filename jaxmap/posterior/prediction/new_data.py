"""The data that each fit predicts on, read by the code that reads training data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmap.data import dicts
from jaxmap.data.arrays import Values, as_entries, owned, split
from jaxmap.data.batch import Batch, Stack
from jaxmap.data.collect import load_table
from jaxmap.data.columns import Columns, is_frame
from jaxmap.data.frames import from_frame, groups
from jaxmap.data.freezing import FreezingNeeds
from jaxmap.data.grouping import Grouping
from jaxmap.data.keys import describe_keys, key_index
from jaxmap.data.rows import mark_holes
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import Outliner
from jaxmap.fitting.results import Fits
from jaxmap.model.program import ModelProgram
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.posterior.prediction.model import find_used_arrays
from jaxmap.posterior.prediction.replacement import Replacement, Training


@dataclass
class DataSets:
    """Data sets to predict on, each for the fit at the same index of ``fit_indices``."""

    batch: Batch
    members: np.ndarray
    fit_indices: np.ndarray  # among the fits that were asked for
    # Where sorting or dropping moved a frame's rows, the index that each had within its group.
    original_rows: np.ndarray | None = None


class _Needs(Outliner):
    """Tells the data layer which of the new entries the prediction reads."""

    program: ModelProgram

    def __init__(self, model: ModelSnapshot, replacement: Replacement) -> None:
        self.model, self.replacement = model, replacement

    def _get_program(self, example: Values) -> ModelProgram:
        return super()._get_program(self.replacement.complete_example(example))

    def __call__(self, example: Values) -> frozenset[str]:
        replacement, self.program = self.replacement, self._get_program(example)
        used = find_used_arrays(self.program)
        for name in sorted(replacement.placeholders & used):
            raise replacement.stale[name]
        self.read = self.program.read
        self.zeros = replacement.placeholders & self.read
        if replacement.is_table:
            # An outcome column gives only a shape, so its gaps must not drop or spoil a row.
            self.zeros |= (replacement.training.outcomes.keys() & self.program.arrays.keys()) - used
        return self.read - self.zeros


class NewData:
    """The ``data`` argument of ``predict``, for these fits."""

    def __init__(self, data: Any, fits: Fits, is_one: bool) -> None:
        self.fits, self.is_one = fits, is_one
        self.grouping = fits.origin.grouping or Grouping()
        self.is_file = isinstance(data, str | os.PathLike)
        self.data = load_table(data, Grouping(self.grouping.by), fits.origin.text_format)
        if is_frame(self.data):
            self.data = Columns(self.data, "the new data", fits.origin.text_format)
        elif isinstance(self.data, list | tuple) and not is_one:
            if len(self.data) != len(fits):
                raise ModelError(f"data lists {len(self.data)} data sets for {len(fits)} fits.")
            self.data = [self._convert(one, f"data[{i}]") for i, one in enumerate(self.data)]
        elif isinstance(self.data, Mapping):
            self.data = self._convert(self.data, "data") or None
        elif self.data is not None:
            raise ModelError(
                f"data must be a dict, a data frame or a path, not a {type(data).__name__}."
            )
        self._tables: dict[int, tuple[Batch, _Needs, np.ndarray | None]] = {}

    def _convert(self, data: Any, argument: str) -> Values:
        """A dict's entries, with the fit's own codes in place of labels."""
        entries = as_entries(data, argument)
        for name in entries.keys() & self.fits.levels.keys():
            if isinstance(entries[name], ModelError | str):
                labels = np.asarray(data[name], object)
                table = Columns(pd.DataFrame({name: labels.ravel()}), argument)
                codes = self._read_codes(table, name, name)
                table.refuse_missing(name, codes < 0)
                entries[name] = codes.reshape(labels.shape)
        return entries

    def _read_codes(self, table: Columns, name: str, column: str) -> np.ndarray:
        """Raises ``ModelError`` for a label that is not among the levels of the entry ``name``."""
        levels = self.fits.levels[name]
        codes, is_unmatched, _ = table.numbers(column, levels, is_label=True)
        if is_unmatched.any():
            own_codes, is_missing, labels = table.numbers(column, is_label=True)
            if (is_unseen := is_unmatched & ~is_missing).any():
                row = int(is_unseen.argmax())
                label = own_codes[row] if labels is None else labels[own_codes[row]]
                raise ModelError(
                    f"The column {column!r} has the label {str(label)!r} at row {row}, which the "
                    f"fit never saw. Its {len(levels):,} levels are in levels[{name!r}]."
                )
        return codes

    def collect(
        self, model: ModelSnapshot, training: Training, positions: np.ndarray
    ) -> Iterator[DataSets]:
        """The data of the fits at ``positions``, which were fitted to ``training``."""
        if isinstance(self.data, Columns):
            return self._collect_table(model, training, positions)
        if isinstance(self.data, list):
            return self._collect_list(model, training, [self.data[at] for at in positions])
        return self._collect_dict(model, training, positions)

    def _collect_dict(
        self, model: ModelSnapshot, training: Training, positions: np.ndarray
    ) -> Iterator[DataSets]:
        def is_per_fit(name: str, value: Any) -> bool:
            shape = getattr(value, "shape", ())
            has_extra_axis = name not in training.example or len(shape) > np.ndim(
                training.example[name]
            )
            return not self.is_one and shape[:1] == (len(self.fits),) and has_extra_axis

        own = {n: owned(v[positions]) for n, v in self.data.items() if is_per_fit(n, v)}
        common = {name: value for name, value in self.data.items() if name not in own}
        example = {name: np.asarray(array[0]) for name, array in own.items()}
        lengths = {name: _get_length(value) for name, value in (common | example).items()}
        needs = _Needs(model, Replacement(training, lengths, self.is_file))
        read = FreezingNeeds(needs, common)(example)
        entries = common | example
        needs.replacement.check_unread(
            {n: v for n, v in entries.items() if n not in needs.read}, needs.program
        )
        static, shared = split({name: value for name, value in common.items() if name in read})
        indices = np.arange(len(positions))
        batch = Batch(
            indices,
            static,
            {name: owned(array) for name, array in shared.items()},
            {name: array for name, array in own.items() if name in read},
        )
        return _merge(needs, training, DataSets(batch, indices, indices), entries)

    def _collect_list(
        self, model: ModelSnapshot, training: Training, data: Sequence[Values]
    ) -> Iterator[DataSets]:
        lengths = {
            name: None
            if _get_length(value) is None
            else np.array([_get_length(one.get(name)) for one in data])
            for name, value in data[0].items()
        }
        needs = _Needs(model, Replacement(training, lengths, is_table=False))
        for batch in dicts.from_list(data, {}, Grouping(), needs):
            example = data[batch.group[0]]
            needs(example)
            needs.replacement.check_unread(
                {n: v for n, v in example.items() if n not in needs.read}, needs.program
            )
            yield from _merge(
                needs, training, DataSets(batch, np.arange(len(batch)), batch.group), example
            )

    def _collect_table(
        self, model: ModelSnapshot, training: Training, positions: np.ndarray
    ) -> Iterator[DataSets]:
        if id(training.batch) not in self._tables:  # many parts may share one batch
            self._tables[id(training.batch)] = self._read_table(model, training)
        batch, needs, original_rows = self._tables[id(training.batch)]
        members = np.zeros(len(positions), int)
        if keys := {name: self.fits.typed_keys[name][positions] for name in batch.keys}:
            members = key_index(batch.keys).get_indexer(key_index(keys))
        if (members < 0).any():
            raise ModelError(
                f"The new data has no row for {describe_keys(keys, members.argmin())}."
            )
        new = DataSets(batch, members, np.arange(len(positions)), original_rows)
        return _merge(needs, training, new, {})

    def _read_table(
        self, model: ModelSnapshot, training: Training
    ) -> tuple[Batch, _Needs, np.ndarray | None]:
        table, own = self.data, self.grouping
        per_row = [name for name in training.example if training.get_lengths(name) is not None]
        columns = {name: found for name in per_row if (found := table.find(name))}
        columns |= {
            name: parts
            for name, parts in own.columns.items()
            if any(map(table.find, np.atleast_1d(parts).tolist()))
        }
        grouping = Grouping(
            by=[name for name in own.by if table.find(name)],
            columns=columns,
            order=own.order if own.order and table.find(own.order) else None,
            missing=own.missing,
        )
        lengths = dict.fromkeys([*table.names, *columns], len(table))
        needs = _Needs(model, Replacement(training, lengths, is_table=True))
        collection = from_frame(table, {}, None, grouping, needs, self.fits.levels)
        (batch,) = collection.batches
        for name in collection.sources.keys() & self.fits.levels.keys():
            self._read_codes(table, name, collection.sources[name])
        used = [*grouping.by, *filter(None, [grouping.order])]
        used += [
            part for name in needs.read for part in np.atleast_1d(columns.get(name, name)).tolist()
        ]
        unread = set(table.names) - set(map(table.find, used))
        needs.replacement.check_unread(dict.fromkeys(sorted(unread)), needs.program)
        mark_holes(batch)
        if batch.row_numbers is None or not (grouping.order or batch.dropped.any()):
            return batch, needs, None
        group = pd.Series(groups(table, grouping.by)[0])
        return batch, needs, group.groupby(group).cumcount().to_numpy()[batch.row_numbers]


def _get_length(value: Any) -> int | None:
    return len(value) if isinstance(value, np.ndarray) and value.ndim else None


def _merge(needs: _Needs, training: Training, new: DataSets, example: Values) -> Iterator[DataSets]:
    """``new``, with the training entries that the prediction still reads."""
    replacement, old = needs.replacement, training.batch
    kept, old_members = replacement.kept & needs.read, training.members[new.fit_indices]
    batch = replace(new.batch, keys={}).select(new.members)
    batch.static = batch.static | {n: v for n, v in old.static.items() if n in kept}
    batch.shared = batch.shared | {n: v for n, v in old.shared.items() if n in kept}
    batch.own |= {n: array[old_members] for n, array in old.own.items() if n in kept}
    has_rows = bool(batch.columns) or batch.is_table
    for name in needs.zeros:
        if has_rows:
            zeros = replacement.create_placeholder(name, int((batch.first + batch.length).max()))
            batch.columns = batch.columns | {name: zeros}
        else:
            batch.shared[name] = replacement.create_placeholder(
                name, replacement.count_rows(example)
            )

    indices, old_lengths = np.arange(len(batch)), old.length[old_members]
    columns = {name: column for name, column in old.columns.items() if name in kept}
    if columns and not has_rows:
        batch.columns, batch.first, batch.length = columns, old.first[old_members], old_lengths
        batch.row_numbers, batch.is_table = old.row_numbers, old.is_table
    elif columns and np.array_equal(batch.length, old_lengths):
        offsets = (old.first[old_members] - batch.first).repeat(old_lengths)
        rows = offsets + np.arange(len(offsets))
        batch.columns = batch.columns | {name: column[rows] for name, column in columns.items()}
    elif columns:  # a batch has one kind of row, so the old rows must have one shape in each
        for length in np.unique(old_lengths).tolist():
            chosen = np.flatnonzero(old_lengths == length)
            piece, stack = batch.select(chosen), Stack(old, old_members[chosen], length, False)
            piece.own |= {
                n: a for n, a in stack.take(np.arange(len(chosen))).items() if n in columns
            }
            yield DataSets(piece, np.arange(len(chosen)), new.fit_indices[chosen])
        return
    yield DataSets(batch, indices, new.fit_indices, new.original_rows)
