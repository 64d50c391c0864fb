"""Parquet files, whose columns already have types."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxmap.errors import ModelError
from jaxmap.files.arrow import convert_decimals, has_own_levels, holds_unordered_text
from jaxmap.files.columns import type_order
from jaxmap.files.options import ReadOptions


@contextmanager
def open_parquet(path: Path, **options: bool | int) -> Iterator[pq.ParquetFile]:
    # Arrow cannot open a path that the locale's encoding does not cover, but it takes the bytes.
    with pa.OSFile(bytes(path)) as source, pq.ParquetFile(source, **options) as file:
        yield file


def normalise_column(column: pa.Array, field: pa.Field) -> pa.Array:
    """With one type for each kind of value, whether the file is read whole or in batches."""
    if pa.types.is_dictionary(field.type) and not has_own_levels(field):
        return column.cast(field.type.value_type)
    if field.type == pa.string_view():
        return column.cast(pa.large_string())
    return column.cast(pa.timestamp("ms")) if pa.types.is_date(field.type) else column


def read_parquet(path: Path, options: ReadOptions) -> pd.DataFrame:
    try:
        with open_parquet(path) as file:
            table = file.read()
    except pa.ArrowException as error:
        raise ModelError(f"it is not a readable Parquet file ({error}).") from error
    if table.num_rows == 0:
        raise ModelError("there are no data rows.")
    columns = list(map(normalise_column, table.columns, table.schema, strict=True))
    table = pa.table(columns, table.column_names, metadata=table.schema.metadata)
    frame = table.to_pandas()
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    stored_names = list(map(str, frame.columns))
    frame.columns = options.respell(stored_names)
    types = dict(zip(table.column_names, table.schema.types, strict=True))
    for stored_name, name in zip(stored_names, frame.columns, strict=True):
        kind = types.get(stored_name, pa.null())
        if name == options.order and holds_unordered_text(kind):
            frame[name] = type_order(frame[name], options)
        elif pa.types.is_decimal(kind) and name not in options.named_columns:
            frame[name] = convert_decimals(table[stored_name]).to_numpy()
    frame.attrs = {"problems": {}}
    return frame
