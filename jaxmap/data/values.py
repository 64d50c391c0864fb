"""One column as what the model is given: numbers, or integer codes with their levels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.arrays import widen
from jaxmap.data.keys import encode_levels, from_arrow, remap_codes
from jaxmap.errors import ModelError
from jaxmap.files.arrow import convert_decimals, is_numeric, is_ordered, is_text
from jaxmap.files.columns import holds_numbers, parse_values
from jaxmap.files.options import TextFormat

# The values; which of them are missing; and the levels, if the values are codes.
type ColumnValues = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def convert_column(
    column: pa.Array,
    name: str,
    row_numbers: Sequence[int] | np.ndarray,
    known: np.ndarray | None,
    is_label: bool | None,
    text_format: TextFormat,
) -> ColumnValues:
    """See ``Columns.numbers``."""
    kind = column.type
    if is_numeric(kind) and (known is None or pd.api.types.infer_dtype(known) == "string"):
        return _convert_numbers(column)
    is_coded = is_label or known is not None
    if pa.types.is_nested(kind) or not (is_coded or pa.types.is_dictionary(kind) or is_text(kind)):
        raise ModelError(f"it holds {kind} values.")
    codes, levels = encode_levels(column)
    if is_coded or (is_label is None and not _holds_numbers(levels, is_ordered(kind))):
        result = codes, codes < 0, np.asarray(from_arrow(levels))
        return result if known is None else recode_labels(result, known)
    if is_numeric(levels.type):
        return _convert_numbers(levels.take(pa.array(codes, mask=codes < 0)))
    # Only levels that a row has are parsed, so a bad cell that was filtered out does no harm.
    text, position = get_first_cells(codes, levels, name, row_numbers)
    parsed = parse_values(text, text_format)
    rows = remap_codes(position, parsed.index.get_indexer(text.index))
    return _convert_numbers(pa.array(parsed).take(pa.array(rows, mask=rows < 0)))


def recode_labels(column: ColumnValues, known: np.ndarray) -> ColumnValues:
    """With codes into ``known``. A label that is not among them counts as missing."""
    codes, _, levels = column
    codes = remap_codes(codes, pd.Index(known, object).get_indexer(pd.Index(levels, object)))
    return codes, codes < 0, known


def share_levels(
    entries: dict[str, ColumnValues], sets: list[frozenset[str]]
) -> dict[str, ColumnValues]:
    """With one list of levels for the coded entries of each set, and of sets that overlap."""
    merged: list[frozenset[str]] = []
    for names in sets:
        overlapping = [other for other in merged if other & names]
        merged = [*(other for other in merged if not other & names), names.union(*overlapping)]
    shared = dict(entries)
    for names in filter(None, merged):
        levels = _unite_levels([entries[name][2] for name in sorted(names)])
        shared |= {name: recode_labels(entries[name], levels) for name in names}
    return shared


def _unite_levels(level_lists: list[np.ndarray]) -> np.ndarray:
    """The longest list if it covers the others, so that a categorical keeps its order."""
    longest = max(level_lists, key=len)
    indexes = [pd.Index(levels, object) for levels in level_lists]
    union = indexes[0].append(indexes[1:]).unique()
    if len(union) == len(longest):
        return longest
    return np.asarray(union.factorize(sort=True)[1].infer_objects())


def get_first_cells(
    codes: np.ndarray, levels: pa.Array, name: str, row_numbers: Sequence[int] | np.ndarray
) -> tuple[pd.Series, np.ndarray]:
    """Each level that occurs, indexed by its first row's number; and each row's position in that.

    Text is parsed once for each level, and an error can still name the first bad row.
    """
    first = pd.Series(codes, row_numbers)[codes >= 0].drop_duplicates()
    position = np.full(len(levels), -1)
    position[first] = np.arange(len(first))
    cells = levels.take(first.to_numpy()).to_pandas().set_axis(first.index).rename(name)
    return cells, remap_codes(codes, position)


def _holds_numbers(levels: pa.Array, is_ordered: bool) -> bool:
    if is_text(levels.type):
        return holds_numbers(levels.to_pandas(), is_ordered)
    return is_numeric(levels.type)


def _convert_numbers(column: pa.Array) -> ColumnValues:
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        column = convert_decimals(column)
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False).astype(float)
        return values, np.isnan(values), None
    missing = column.is_null().to_numpy(zero_copy_only=False)
    values = widen(column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False))
    if values.dtype.kind == "f":
        values[missing] = np.nan
    return values, missing, None
