"""The column that sorts the rows, sorted by what its values mean."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.columns import Columns
from jaxmap.data.keys import KeyArray, encode_levels, from_arrow, make_categorical, to_plain
from jaxmap.data.values import get_first_cells
from jaxmap.errors import ModelError
from jaxmap.files.arrow import is_numeric, is_ordered, is_text
from jaxmap.files.columns import rank_text


def read_order(table: Columns, name: str) -> tuple[KeyArray, np.ndarray]:
    """Each row's value, which keys the window that it ends, and numbers that sort as these do."""
    column = table.arrow(name)
    if is_ordered(column.type):
        codes, levels = encode_levels(column)
        table.refuse_missing(name, codes < 0)
        return make_categorical(codes, levels, is_ordered=True), codes
    # The categories of an unordered categorical are often in alphabetical order, by default.
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    kind = column.type
    if _is_sortable_in_numpy(kind):
        table.refuse_missing(name, column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))
        values = from_arrow(column)
        return values, to_plain(values)
    is_typed = is_numeric(kind) or pa.types.is_time(kind) or isinstance(kind, pa.BaseExtensionType)
    if not is_typed and not is_text(kind):
        raise ModelError(f"order={name!r} holds {kind} values. Convert them to dates or numbers.")
    codes, levels = encode_levels(column)
    table.refuse_missing(name, codes < 0)
    values = from_arrow(levels)[codes]
    if is_typed:
        return values, codes
    text, position = get_first_cells(codes, levels, name, table.get_row_numbers())
    try:
        ranks = rank_text(text, table.text_format)
    except ModelError as error:
        raise ModelError(f"Cannot sort by order={name!r}: {error}") from error
    return values, pd.factorize(ranks, sort=True)[0][position]


def _is_sortable_in_numpy(kind: pa.DataType) -> bool:
    checks = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration)
    return any(check(kind) for check in checks) or (
        is_numeric(kind) and not pa.types.is_decimal(kind)
    )
