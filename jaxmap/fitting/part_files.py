"""One part of a result as an Arrow table: the columns of ``to_frame``, then all its numbers."""

import json
import math
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.keys import (
    KeyArray,
    encode_levels,
    from_arrow,
    make_categorical,
    to_arrow,
    to_plain,
)
from jaxmap.fitting import tables
from jaxmap.fitting.parts import STATUSES, Part, Points, Rows
from jaxmap.fitting.pickling import FORMAT, check_format
from jaxmap.fitting.results import Fits
from jaxmap.model.layout import Entries

_OWN, _OTHER, _CATEGORIES = "jaxmap:", "jaxmap:other:", "jaxmap:categories:"

STATUS = _OWN + "status"
REPEATED = ["status", _OWN + "message"]
RANK = {str(name): code for code, name in enumerate(STATUSES)}


def count_statuses(table: Any) -> dict[str, int]:
    codes, counts = np.unique(table[STATUS].to_numpy(), return_counts=True)
    return dict(zip(STATUSES[codes].tolist(), counts.tolist(), strict=True))


def _lists(values: np.ndarray, offsets: np.ndarray) -> Any:
    """Rows ``offsets[i]`` to ``offsets[i + 1]`` of ``values``, flattened, as one list each."""
    return pa.LargeListArray.from_arrays(offsets * math.prod(values.shape[1:]), values.ravel())


def _convert_column(values: KeyArray) -> pa.Array:
    if isinstance(values, pd.Categorical):
        column = to_arrow(values.categories).take(pa.array(values.codes, mask=values.codes < 0))
    else:
        column = to_arrow(values)
    return column.cast(pa.string()) if column.type in (pa.null(), pa.large_string()) else column


def to_table(fits: Fits, run: str) -> Any:
    """``fits`` has one part, whose positions count from zero. ``run`` identifies the call."""
    (part,), index = fits.parts, fits.index
    columns = {}
    for name, values in tables.wide(fits, compute=False).items():
        # Other tools need one type in all parts, and a discrete parameter may be NaN in some.
        is_number = name not in fits.typed_keys and values.dtype.kind == "i"
        columns[name] = _convert_column(values.astype(float) if is_number else values)
    for name, values in fits.typed_keys.items():
        if isinstance(values, pd.Categorical):
            # The first fit lists them for the whole run: there may be as many as there are groups.
            offsets = np.append(0, np.cumsum(index == 0)) * len(values.categories)
            categories = to_arrow(values.categories[: offsets[-1] or 1]).cast(columns[name].type)
            columns[_CATEGORIES + name] = pa.LargeListArray.from_arrays(offsets, categories)
    own = part.rows.columns() | {"position": index}
    for name, values in own.items():
        is_flat = values.ndim == 1
        columns[_OWN + name] = (
            pa.array(values) if is_flat else _lists(values, np.arange(len(index) + 1))
        )
    offsets = np.searchsorted(part.others.position, np.arange(len(index) + 1))
    for name, values in (part.others.columns() | {"position": index[part.others.position]}).items():
        columns[_OTHER + name] = _lists(values, offsets)
    about = {
        "format": FORMAT,
        "run": run,
        "keys": {name: to_plain(values[:0]).dtype.str for name, values in fits.typed_keys.items()},
        "ordered": [
            n for n, values in fits.typed_keys.items() if getattr(values, "ordered", False)
        ],
        "shapes": part.entries.shapes,
        "discrete": part.discrete,
        "widths": {name: values.shape[1:] for name, values in own.items()},
    }
    return pa.table(columns, metadata={"jaxmap": json.dumps(about)})


def run_of(table: Any) -> str:
    about = json.loads(table.schema.metadata[b"jaxmap"])
    check_format(about["format"])
    return about["run"]


def from_table(table: Any) -> tuple[Part, dict[str, KeyArray]]:
    """The part, with its positions in the whole call, and its keys."""
    about = json.loads(table.schema.metadata[b"jaxmap"])

    def read(column: str) -> np.ndarray:
        values = table[column].combine_chunks()
        if pa.types.is_large_list(values.type):
            values = values.flatten()
        if pa.types.is_string(values.type):  # so that equal texts share one object
            coded = values.dictionary_encode()
            texts = np.array([*coded.dictionary.to_pylist(), None], object)
            return texts[coded.indices.fill_null(-1).to_numpy()]
        return values.to_numpy(zero_copy_only=False, writable=True)

    def table_of(kind: Any, prefix: str) -> Any:
        count = len(read(prefix + "position"))
        names = [field.name for field in fields(kind) if field.name in about["widths"]]
        return kind(**{n: read(prefix + n).reshape(count, *about["widths"][n]) for n in names})

    def read_keys(name: str, dtype: str) -> KeyArray:
        column = table[name].combine_chunks()
        values = read(name) if pa.types.is_string(column.type) else from_arrow(column)
        if _CATEGORIES + name in table.column_names and len(
            categories := table[_CATEGORIES + name].combine_chunks().flatten()
        ):
            codes = encode_levels(pa.concat_arrays([categories, column]), sort=False)[0]
            return make_categorical(codes[len(categories) :], categories, name in about["ordered"])
        return values.astype(dtype) if isinstance(values, np.ndarray) else values

    entries = Entries({name: tuple(shape) for name, shape in about["shapes"].items()})
    rows, others = table_of(Rows, _OWN), table_of(Points, _OTHER)
    part = Part(entries, tuple(about["discrete"]), rows, others, None)
    return part, {name: read_keys(name, dtype) for name, dtype in about["keys"].items()}
