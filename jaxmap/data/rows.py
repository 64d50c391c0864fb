"""Sorting and dropping the rows of a batch, and cutting them into windows."""

from typing import Any

import numpy as np

from jaxmap.data.batch import Batch
from jaxmap.data.grouping import Grouping
from jaxmap.data.keys import KeyArray


def _keep(batch: Batch, rows: np.ndarray) -> None:
    if batch.row_numbers is None:
        start = 0 if batch.is_table else batch.first.repeat(batch.length)
        batch.row_numbers = np.arange(batch.length.sum()) - start
    batch.row_numbers = batch.row_numbers[rows]
    batch.columns = {name: column[rows] for name, column in batch.columns.items()}
    batch.order = None if batch.order is None else batch.order[rows]


def sort_rows(batch: Batch, group: np.ndarray, order: np.ndarray | None) -> None:
    """Bring each group's rows together, sorted by ``order`` if it is given. Ties stay in order."""
    in_place = group[1:] >= group[:-1]
    if order is not None:
        in_place &= (group[1:] > group[:-1]) | (order[1:] >= order[:-1])
    if not in_place.all():
        _keep(
            batch, np.argsort(group, kind="stable") if order is None else np.lexsort((order, group))
        )


def drop_rows(batch: Batch, gone: np.ndarray) -> None:
    batch.dropped = _count(gone, batch.first, batch.length)
    batch.skipped = np.cumsum(gone)[~gone]
    _keep(batch, ~gone)
    batch.length = batch.length - batch.dropped
    batch.first = np.cumsum(batch.length) - batch.length
    batch.faults[(batch.length == 0) & (batch.dropped > 0)] = "Every row has a missing value."


def missing_rows(batch: Batch) -> np.ndarray:
    gone = np.zeros(batch.length.sum(), bool)
    for column in batch.columns.values():
        gone |= np.isnan(column).any(tuple(range(1, column.ndim)))
    return gone


def _count(flags: np.ndarray, first: np.ndarray, length: np.ndarray) -> np.ndarray:
    before = np.concatenate([[0], np.cumsum(flags)])
    return before[first + length] - before[first]


def members_with_nan(batch: Batch) -> np.ndarray:
    if batch.has_nan is not None:
        return batch.has_nan
    found = batch.has_nan = np.full(
        len(batch), any(np.isnan(array).any() for array in batch.shared.values())
    )
    for array in batch.own.values():
        # A sum is NaN if any term is, and needs no array of flags.
        if array.dtype.kind == "f" and np.isnan(np.einsum("i->", array.reshape(-1))):
            found |= np.isnan(array).any(tuple(range(1, array.ndim)))
    for column in batch.columns.values():
        if (flags := np.isnan(column)).any():
            found |= _count(flags.any(tuple(range(1, flags.ndim))), batch.first, batch.length) > 0
    return found


def mark_holes(batch: Batch) -> None:
    for name, hole in batch.holes.items():
        for member in np.flatnonzero(_count(hole, batch.first, batch.length)).tolist():
            row = batch.row_number(member, int(hole[batch.first[member] :].argmax()))
            batch.faults[member] = missing_message(name, row)


def missing_message(name: str, row: int | None) -> str:
    if row is None:
        return f"{name!r} is missing (NaN), and the model does not mask it. Give it a value."
    return (
        f"{name!r} is missing (NaN) at row {row}, and the model does not mask it. Fill it in, "
        "mask it, or have fit_many drop such rows with missing='drop'."
    )


def windows(groups: Batch, grouping: Grouping) -> Batch:
    """Each group's windows, counted back from its last row. They share the group's rows."""
    size: Any = grouping.window
    # A step or a count beyond the number of rows changes nothing, and might overflow.
    limit = int(groups.length.max()) + 1
    step, latest = min(grouping.step, limit), min(grouping.latest or limit, limit)
    count = np.clip((groups.length - size) // step + 1, 1, latest)
    member = np.arange(len(groups)).repeat(count)
    steps_back = np.cumsum(count)[member] - 1 - np.arange(len(member))
    batch = groups.select(member)
    end = batch.first + batch.length - steps_back * step
    last_row = end - 1 - batch.first
    for short in np.flatnonzero(batch.length < size):
        batch.faults[short] = (
            f"The group has {batch.length[short]} rows, too few for a window of {size}."
        )
    batch.length = np.minimum(batch.length, size)
    batch.first = end - batch.length

    has_rows = batch.length > 0
    if batch.order is None:
        batch.keys["end"] = last_row
    else:
        batch.keys[str(grouping.order)] = _take_keys(batch.order, np.where(has_rows, end - 1, -1))
    if batch.skipped is not None:
        first, last = batch.first[has_rows], end[has_rows] - 1
        batch.dropped[has_rows] = batch.skipped[last] - batch.skipped[first]
    return batch


def _take_keys(order: KeyArray, rows: np.ndarray) -> KeyArray:
    """Row -1 gives a missing key, or zero in a type that has no missing value."""
    if not isinstance(order, np.ndarray):
        return order.take(rows, allow_fill=True)
    keys = np.zeros(len(rows), order.dtype)
    if keys.dtype.kind in "fMO":
        keys[:] = None
    keys[rows >= 0] = order[rows[rows >= 0]]
    return keys
