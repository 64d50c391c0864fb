"""Whatever ``fit`` or ``fit_many`` was given, as a collection of batches."""

import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxmap.data import dicts, rows
from jaxmap.data.arrays import Needs, Values, as_entries, owned, split
from jaxmap.data.batch import Batch, Collection
from jaxmap.data.columns import Columns, is_frame
from jaxmap.data.frames import from_frame
from jaxmap.data.freezing import FreezingNeeds
from jaxmap.data.grouping import Grouping
from jaxmap.errors import ModelError
from jaxmap.files.options import TextFormat
from jaxmap.files.read import read_data


def collect_one(
    data: Any, needs: Needs, levels: Values | None = None, text_format: TextFormat | None = None
) -> Collection:
    data = load_table(data, Grouping(), text_format)
    if is_frame(data):
        return collect_many(data, None, None, Grouping(), needs, levels, text_format)
    entries = as_entries({} if data is None else data)
    read = FreezingNeeds(needs, entries)({})
    return Collection([_with_shared(Batch(np.zeros(1, int)), entries, read)])


def collect_many(
    data: Any,
    shared: Any,
    per_group: Any,
    grouping: Grouping,
    needs: Needs,
    levels: Values | None = None,
    text_format: TextFormat | None = None,
) -> Collection:
    """``levels``, if given, are those of every coded column; any other column holds numbers."""
    data = load_table(data, grouping, text_format)
    per_group = load_table(per_group, Grouping(grouping.by), text_format)
    common = as_entries({} if shared is None else shared, "shared")
    needs = FreezingNeeds(needs, common)
    if is_frame(data):
        table = Columns(data, text_format=text_format)
        extra = None if per_group is None else Columns(per_group, "per_group", text_format)
        collection = from_frame(table, common, extra, grouping, needs, levels)
    else:
        collection = _from_dicts(data, common, per_group, grouping, needs)
    if grouping.window:
        collection.batches = [rows.windows(batch, grouping) for batch in collection.batches]
    for batch in collection.batches:
        rows.mark_holes(batch)
        _with_shared(batch, common, needs.read)
    return collection


def load_table(data: Any, grouping: Grouping, text_format: TextFormat | None) -> Any:
    """The content of a path or of an Arrow data set. Anything else is returned as it is."""
    if isinstance(data, str | os.PathLike):
        options = asdict(text_format or TextFormat())
        return read_data(os.fspath(data), keys=grouping.by, order=grouping.order, **options)
    return data.to_table() if _is_arrow_dataset(data) else data


def _is_arrow_dataset(data: Any) -> bool:
    module = sys.modules.get("pyarrow.dataset")  # whoever has one has imported it
    return module is not None and isinstance(data, module.Dataset)


def _from_dicts(
    data: Any, shared: Values, per_group: Any, grouping: Grouping, needs: Needs
) -> Collection:
    if not isinstance(data, Mapping | list | tuple):
        raise ModelError(
            "data must be a dict of arrays with a leading batch axis, a list of dicts, or a data "
            f"frame, not a {type(data).__name__}."
        )
    if grouping.by or grouping.columns or per_group is not None:
        raise ModelError("by, columns and per_group apply to a data frame, and data is not one.")
    first = data if isinstance(data, Mapping) else data[0] if data else {}
    if isinstance(first, Mapping) and (both := sorted(shared.keys() & first.keys())):
        raise ModelError(f"{both[0]!r} is in both the data and shared. Keep one.")
    if isinstance(data, Mapping):
        batches = dicts.from_stacked(data, shared, grouping, needs)
    else:
        batches = dicts.from_list(data, shared, grouping, needs)
    for batch in batches:
        if batch.order is not None:
            if np.isnan(batch.order).any():
                raise ModelError(f"{grouping.order!r} sorts the rows, but has a missing value.")
            rows.sort_rows(batch, np.arange(len(batch)).repeat(batch.length), batch.order)
        if grouping.missing == "drop":
            rows.drop_rows(batch, rows.missing_rows(batch))
    return Collection(batches, ("group",) if grouping.window else ())


def _with_shared(batch: Batch, entries: Values, read: Any) -> Batch:
    static, arrays = split({name: value for name, value in entries.items() if name in read})
    batch.static |= static
    batch.shared |= {name: owned(array) for name, array in arrays.items()}
    return batch
