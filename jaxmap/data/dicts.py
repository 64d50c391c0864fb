"""A dict of stacked arrays, or a list of dicts, as batches."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmap.data.arrays import (
    Needs,
    Values,
    as_entries,
    as_entry,
    can_borrow,
    checksum,
    make_example,
    owned,
    signature,
    split,
    widen,
)
from jaxmap.data.batch import Batch
from jaxmap.data.grouping import Grouping
from jaxmap.errors import ModelError


def from_stacked(data: Any, shared: Values, grouping: Grouping, needs: Needs) -> list[Batch]:
    entries = _convert_entries(data, "data", grouping)
    stacked = {name: array for name, array in split(entries)[1].items() if array.ndim}
    if not stacked:
        for value in entries.values():
            if isinstance(value, ModelError):
                raise value
        raise ModelError("No entry of the data has a batch axis. For one data set, use jm.fit.")
    count = len(next(iter(stacked.values())))
    if any(len(array) != count for array in stacked.values()):
        sizes = ", ".join(f"{name!r} has {len(array)}" for name, array in stacked.items())
        raise ModelError(
            f"The first axis of every array counts the data sets, but {sizes}. Pass what all "
            "fits have in common as shared={...}."
        )
    if not count:
        raise ModelError("The data's batch axis is empty, so there is nothing to fit.")
    example = entries | {name: np.asarray(array[0]) for name, array in stacked.items()}
    rows = _row_names([example], grouping) if grouping.needs_rows else []
    read = needs(shared | _windowed(example, rows, grouping))
    static, common = split({n: v for n, v in entries.items() if n in read and n not in stacked})
    batch = Batch(np.arange(count), static, {name: owned(a) for name, a in common.items()})
    for name in sorted(read & stacked.keys() - set(rows)):
        array = stacked[name]
        batch.own[name] = array if can_borrow(array) else owned(array)
        if batch.own[name] is array:
            batch.borrowed[name] = checksum(array)
    if rows:
        length = stacked[rows[0]].shape[1]
        flat = {name: stacked[name].reshape(-1, *stacked[name].shape[2:]) for name in rows}
        _set_rows(batch, flat, np.full(count, length), read, grouping)
    return [batch]


def from_list(data: Sequence[Any], shared: Values, grouping: Grouping, needs: Needs) -> list[Batch]:
    if not data:
        raise ModelError("The list of data sets is empty, so there is nothing to fit.")
    members = [_convert_entries(one, f"data[{index}]", grouping) for index, one in enumerate(data)]
    for index, member in enumerate(members):
        if member.keys() != members[0].keys():
            raise ModelError(
                f"data[{index}] and data[0] differ in their keys: "
                f"{', '.join(sorted(member.keys() ^ members[0].keys()))}."
            )
    rows = _row_names(members, grouping)
    longest = max(members, key=lambda member: len(member[rows[0]])) if rows else members[0]
    example = shared | _windowed(longest, rows, grouping)
    read = needs(example)
    # An integer that varies would cost a compile for each value, so trace it if the model allows.
    for name in sorted(read & members[0].keys()):
        values = [member[name] for member in members]
        if all(isinstance(v, int | np.ndarray) and not np.ndim(v) for v in values) and (
            len({(type(v), np.asarray(v).item()) for v in values}) > 1
        ):
            try:
                needs(example | {name: (traced := as_entry(name, np.asarray(values[0])))})
            except ModelError:
                continue
            example[name] = traced
            for member in members:
                member[name] = as_entry(name, np.asarray(member[name]))

    alike: dict[Any, list[int]] = defaultdict(list)
    for index, member in enumerate(members):
        kept = {n: v[:0] if n in rows else v for n, v in member.items() if n in read}
        for value in kept.values():
            if isinstance(value, ModelError):
                raise ModelError(f"In data[{index}]: {value}")
        static, arrays = split(kept)
        alike[signature(static), tuple(sorted((n, a.shape) for n, a in arrays.items()))].append(
            index
        )
    return [
        _stack([members[i] for i in group], np.array(group), rows, read, grouping)
        for group in alike.values()
    ]


def _convert_entries(data: Any, argument: str, grouping: Grouping) -> Values:
    entries = as_entries(data, argument)
    if getattr(order := data.get(grouping.order), "dtype", None) == np.uint64 and (
        not np.ma.is_masked(order)
    ):
        entries[str(grouping.order)] = np.asarray(order)  # as floats, its large values could tie
    return entries


def _stack(
    members: list[Values], group: np.ndarray, rows: list[str], read: Any, grouping: Grouping
) -> Batch:
    static, arrays = split({name: value for name, value in members[0].items() if name in read})
    batch = Batch(group, static)
    batch.own = {n: owned(np.stack([m[n] for m in members])) for n in arrays if n not in rows}
    if rows:
        wanted = [name for name in rows if name in read or name == grouping.order]
        flat = {name: np.concatenate([member[name] for member in members]) for name in wanted}
        _set_rows(batch, flat, np.array([len(m[rows[0]]) for m in members]), read, grouping)
    return batch


def _set_rows(batch: Batch, flat: Values, length: Any, read: Any, grouping: Grouping) -> None:
    batch.columns = {n: widen(a) for n, a in flat.items() if n in read}
    batch.first, batch.length = np.cumsum(length) - length, length
    if grouping.order:
        batch.order = flat[grouping.order].copy()
    if grouping.window:
        batch.keys = {"group": batch.group}


def _windowed(example: Values, rows: list[str], grouping: Grouping) -> Values:
    if not grouping.window:
        return example
    row_count = grouping.get_row_count(len(example[rows[0]]))
    return example | {
        name: make_example((row_count, *example[name].shape[1:]), example[name].dtype)
        for name in rows
    }


def _row_names(members: list[Values], grouping: Grouping) -> list[str]:
    """The entries with one item per row: those named, or else those whose length varies."""
    lengths = {
        name: tuple(len(member[name]) for member in members)
        for name in members[0]
        if all(isinstance(member[name], np.ndarray) and member[name].ndim for member in members)
    }
    named = [*grouping.rows, *filter(None, [grouping.order])]
    for name in named:
        if name not in lengths:
            raise ModelError(f"{name!r} must be a numeric array with one item per row.")
        if lengths[name] != lengths[named[0]]:
            raise ModelError(f"{name!r} and {named[0]!r} differ in their numbers of rows.")
    if grouping.rows:
        return list(dict.fromkeys(named))
    patterns = Counter(lengths[name] for name in named or lengths)
    varying = [pattern for pattern in patterns if len(set(pattern)) > 1]
    if not varying and not grouping.needs_rows:
        return []
    if not varying and len(patterns) != 1:
        raise ModelError("Say which entries have one item per row, as rows=['x', 'y'].")
    chosen = max(varying or patterns, key=sum)
    return [name for name, pattern in lengths.items() if pattern == chosen]
