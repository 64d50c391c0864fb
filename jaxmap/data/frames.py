"""A long data frame, split into groups."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.arrays import Needs, Values, make_example
from jaxmap.data.batch import Batch, Collection
from jaxmap.data.columns import Columns
from jaxmap.data.grouping import Grouping
from jaxmap.data.keys import KeyArray, describe_keys, factorise, key_index, remap_codes
from jaxmap.data.ordering import read_order
from jaxmap.data.rows import drop_rows, sort_rows
from jaxmap.data.values import ColumnValues, share_levels
from jaxmap.errors import MissingData, ModelError


def from_frame(
    table: Columns,
    shared: Values,
    extra: Columns | None,
    grouping: Grouping,
    needs: Needs,
    known: Values | None,
) -> Collection:
    """``extra`` is ``per_group``, and ``known`` the levels of every coded column, if chosen."""
    if not len(table):
        raise ModelError("The data frame has no rows, so there is nothing to fit.")
    group, keys = groups(table, grouping.by)
    length = np.bincount(group)
    batch = Batch(np.arange(len(length)), first=np.cumsum(length) - length, length=length)
    batch.keys, batch.is_table = keys, True
    longest = int(length.max())
    # A group in another segment may fill the window.
    row_count = grouping.get_row_count((table.is_segment and grouping.window) or longest)
    sources, scalars, example = _find_sources(table, extra, shared, grouping, needs, row_count)

    origins = {name: (table, c) for name, c in sources.items() if isinstance(c, str)}
    origins |= {name: (extra, column) for name, column in scalars.items() if extra is not None}
    entries = _read_entries(origins, example, needs, known)
    levels = {name: coded for name, (*_, coded) in entries.items() if coded is not None}
    gaps: dict[str, np.ndarray] = {}
    for name, source in sources.items():
        batch.columns[name], gaps[name], _ = entries.get(name) or _stack_columns(table, source)
    ranks = None
    if grouping.order:
        batch.order, ranks = read_order(table, table.require(grouping.order, "order"))
    if extra is not None:
        _join(batch, extra, {name: entries[name] for name in scalars}, table.is_segment)

    gaps = {name: gap for name, gap in gaps.items() if gap.any()}
    sort_rows(batch, group, ranks)
    if batch.row_numbers is not None:
        gaps = {name: gap[batch.row_numbers] for name, gap in gaps.items()}
    if table.is_segment:
        numbers = table.get_row_numbers()
        batch.row_numbers = numbers if batch.row_numbers is None else numbers[batch.row_numbers]
    if gaps and grouping.missing == "drop":
        drop_rows(batch, np.logical_or.reduce(list(gaps.values())))
    else:
        # A code has no NaN for a model to mask, so a gap in one always spoils the fit.
        batch.holes = {name: gap for name, gap in gaps.items() if name in levels}
        for name in gaps.keys() - levels.keys():
            if batch.columns[name].dtype.kind != "f":
                batch.columns[name] = np.where(gaps[name], np.nan, batch.columns[name])
    return Collection([batch], grouping.by, levels, table.backend, sources)


def groups(table: Columns, by: tuple[str, ...]) -> tuple[np.ndarray, Values]:
    """Each row's group, numbered in the order of the sorted keys, and each group's keys."""
    group = np.zeros(len(table), int)
    keys: Values = {}
    for name in by:
        codes, levels = _read_keys(table, name)
        table.refuse_missing(name, codes < 0)
        if not keys:
            group, keys = codes, {name: levels}
            continue
        group, pairs = pd.factorize(group * len(levels) + codes, sort=True)
        keys = {earlier: values[pairs // len(levels)] for earlier, values in keys.items()}
        keys[name] = levels[pairs % len(levels)]
    return group, keys


def _read_keys(table: Columns, name: str) -> tuple[np.ndarray, KeyArray]:
    column = table.arrow(table.require(name, "by"))
    if pa.types.is_nested(column.type):
        raise ModelError(
            f"by={name!r} holds {column.type} values. Give each part of the key its own column."
        )
    return factorise(column)


def _find_sources(
    table: Columns,
    extra: Columns | None,
    shared: Values,
    grouping: Grouping,
    needs: Needs,
    row_count: int,
) -> tuple[Values, dict[str, str], Values]:
    """The columns behind each entry that the model reads, in both frames; and an example."""
    sources: Values = {name: name for name in table.names}
    for name, parts in grouping.columns.items():
        if isinstance(parts, str):
            sources[name] = table.require(parts, f"columns[{name!r}]")
        else:
            sources[name] = [table.require(part, f"columns[{name!r}]") for part in parts]
    keys = {extra.find(key) for key in grouping.by} if extra else set()
    scalars = {name: name for name in extra.names if name not in keys} if extra else {}
    parse_labels, first_error = False, None
    while True:
        example = {
            name: make_example((row_count,), table.get_example_dtype(source, parse_labels))
            if isinstance(source, str)
            else make_example((row_count, len(source)), float)
            for name, source in sources.items()
        }
        if extra:
            for name, column in scalars.items():
                example[name] = make_example((), extra.get_example_dtype(column, parse_labels))
        try:
            read = needs(example | shared)
            break
        except MissingData as error:
            if error.name in example:
                raise
            if found := table.find(error.name):
                sources[error.name] = found
            elif extra and (found := extra.find(error.name)):
                scalars[error.name] = found
            else:
                raise
        except ModelError as error:
            if first_error:
                raise first_error from first_error.__cause__
            # The model may need floats in a column that holds its numbers as text.
            parse_labels, first_error = True, error
    for name in read:
        if (name in sources) + (name in scalars) + (name in shared) > 1:
            raise ModelError(
                f"{name!r} is in more than one of the data, per_group and shared. Keep one."
            )
    return (
        {name: source for name, source in sources.items() if name in read},
        {name: source for name, source in scalars.items() if name in read},
        example,
    )


def _read_entries(
    origins: dict[str, tuple[Columns, str]], example: Values, needs: Needs, known: Values | None
) -> dict[str, ColumnValues]:
    """The entries that each come from one column of a frame."""
    if known is not None:
        return {
            name: table.numbers(column, known.get(name), is_label=name in known)
            for name, (table, column) in origins.items()
        }
    has_labels = any(table.holds_labels(column) for table, column in origins.values())
    usage = needs.classify_usage(example) if has_labels else {}
    indices = {name for name in origins if "value" not in usage.get(name, ())}
    entries = {
        name: table.numbers(column, is_label=name in indices or None)
        for name, (table, column) in origins.items()
    }
    coded = {name for name in indices if entries[name][2] is not None}
    if len(coded) < 2:
        return entries
    return share_levels(entries, [names & coded for names in needs.find_shared_levels(example)])


def _stack_columns(table: Columns, names: list[str]) -> ColumnValues:
    parts = [table.numbers(name, is_label=False) for name in names]
    matrix = np.stack([np.where(missing, np.nan, values) for values, missing, _ in parts], 1)
    return matrix, np.isnan(matrix).any(1), None


def _join(batch: Batch, extra: Columns, entries: dict[str, ColumnValues], is_segment: bool) -> None:
    if not batch.keys:
        raise ModelError("per_group is joined on the columns in by, so it needs by.")
    factors = {name: _read_keys(extra, name) for name in batch.keys}
    # A row without a key matches no group.
    rows = np.flatnonzero(np.all([codes >= 0 for codes, _ in factors.values()], 0))
    theirs = {name: keys[codes[rows]] for name, (codes, keys) in factors.items()}
    index = key_index(theirs)
    if (repeats := index.duplicated()).any():
        raise ModelError(
            f"per_group has more than one row for {describe_keys(theirs, repeats.argmax())}."
        )
    row = remap_codes(index.get_indexer(key_index(batch.keys)), rows)
    if not len(rows) or ((row < 0).all() and not is_segment):
        raise ModelError(
            f"per_group has no row for any group, such as {describe_keys(batch.keys, 0)}. Check "
            "that the key columns have the same type in both frames."
        )
    batch.faults[row < 0] = "per_group has no row for this group. Add one."
    for name, (values, missing, _) in entries.items():
        batch.own[name] = values[row]
        if values.dtype.kind != "f":
            batch.faults[missing[row] & (row >= 0)] = f"per_group has no value of {name!r}."
