"""The columns of any kind of data frame, as Arrow arrays."""

import datetime
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.keys import encode_levels
from jaxmap.data.values import ColumnValues, convert_column
from jaxmap.errors import ModelError
from jaxmap.files.arrow import has_own_levels
from jaxmap.files.options import TextFormat

ROW_NUMBER = "<row>"  # a column that says where each row was in a larger table

_CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_OBJECT_DTYPES = {"boolean": bool} | dict.fromkeys(
    ("floating", "mixed-integer-float", "decimal"), float
)
_EXAMPLE_ROWS = 100  # enough to choose the type to trace with; every row is checked when it is read


def is_frame(data: Any) -> bool:
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


class Columns:
    """Nothing is converted until it is asked for, so other columns may hold anything."""

    def __init__(
        self, frame: Any, argument: str = "the data", text_format: TextFormat | None = None
    ) -> None:
        self.argument, self.text_format = argument, text_format or TextFormat()
        self.problems = getattr(frame, "attrs", {}).get("problems", {})
        if hasattr(frame, "reset_index"):
            named = [n for n in frame.index.names if n is not None and n not in frame.columns]
            frame = frame.reset_index(named) if named else frame
        try:
            wrapped = nw.from_native(frame)
        except (TypeError, ValueError) as error:
            raise ModelError(f"Cannot use {argument} as a data frame: {error}") from error
        self.frame = wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped
        self.names = [n for n in self.frame.columns if isinstance(n, str) and n != ROW_NUMBER]
        self.is_segment = ROW_NUMBER in self.frame.columns
        kind = self.frame.implementation
        self.backend = (
            "polars" if kind.is_polars() else "pyarrow" if kind.is_pyarrow() else "pandas"
        )

    def __len__(self) -> int:
        return len(self.frame)

    def get_row_numbers(self) -> Sequence[int] | np.ndarray:
        """Each row's position in the caller's table, of which this may be a segment."""
        return self.arrow(ROW_NUMBER).to_numpy() if self.is_segment else pd.RangeIndex(len(self))

    def find(self, name: str) -> str | None:
        """The column of this name, or else the only one that differs just in case or spaces."""
        if name in self.names:
            return name
        alike = [n for n in self.names if n.strip().casefold() == name.strip().casefold()]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, purpose: str) -> str:
        if (found := self.find(name)) is None:
            raise ModelError(
                f"{purpose} names the column {name!r}, which is not in {self.argument}. "
                f"The columns are: {', '.join(self.names)}."
            )
        return found

    def holds_labels(self, name: str) -> bool:
        """Whether the column's type leaves open that it arrives as codes."""
        dtype = self.frame.get_column(name).dtype
        return not dtype.is_numeric() and dtype != nw.Boolean

    def get_example_dtype(self, name: str, parse_labels: bool = False) -> np.dtype:
        """The type to trace with. Labels count as codes, unless they are to be parsed."""
        series = self.frame.get_column(name)
        if parse_labels and self.holds_labels(name):
            head = self.frame.select(name).head(_EXAMPLE_ROWS)
            try:
                return Columns(head, text_format=self.text_format).numbers(name)[0].dtype
            except ModelError:
                return np.dtype(float)
        if series.dtype == nw.Object:
            kind = pd.api.types.infer_dtype(series.head(_EXAMPLE_ROWS).to_list())
            return np.dtype(_OBJECT_DTYPES.get(kind, np.int64))
        is_real = series.dtype.is_float() or series.dtype.is_decimal()
        return np.dtype(bool if series.dtype == nw.Boolean else float if is_real else np.int64)

    def arrow(self, name: str, mixed_as_text: bool = False) -> pa.Array:
        series = self.frame.get_column(name)
        try:
            column = _convert_series(series)
        except _CONVERSION_ERRORS as error:
            if mixed_as_text:
                with suppress(*_CONVERSION_ERRORS):
                    return pa.array(pd.array(series.to_list(), "string[pyarrow]"))
            raise ModelError(f"The column {name!r} mixes kinds of value: {error}") from error
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if pa.types.is_dictionary(column.type) and not self._has_own_levels(series):
            codes, levels = encode_levels(column.dictionary_decode())
            return pa.DictionaryArray.from_arrays(codes, levels, mask=codes < 0)
        return column

    def _has_own_levels(self, series: nw.Series) -> bool:
        """A Polars Categorical has none: it sorts as text, and shares its codes with any other."""
        if self.backend == "pyarrow":
            return has_own_levels(self.frame.to_native().schema.field(series.name))
        return self.backend != "polars" or series.dtype == nw.Enum

    def numbers(
        self, name: str, known: np.ndarray | None = None, is_label: bool | None = None
    ) -> ColumnValues:
        """The values, which of them are missing, and the levels if the values are codes.

        ``known`` are levels already chosen; any other label then counts as missing. ``is_label``
        says whether text and categories are labels or numbers; by default their values decide.
        """
        if name in self.problems and known is None and not is_label:
            raise ModelError(f"The model reads the column {name!r}, but: {self.problems[name]}")
        column = self.arrow(name, mixed_as_text=True)
        try:
            return convert_column(
                column, name, self.get_row_numbers(), known, is_label, self.text_format
            )
        except ModelError as error:
            raise ModelError(
                f"The model needs numbers in the column {name!r} of {self.argument}, but {error}"
            ) from error

    def refuse_missing(self, name: str, missing: np.ndarray) -> None:
        if missing.any():
            raise ModelError(
                f"The column {name!r} has no value at row "
                f"{self.get_row_numbers()[missing.argmax()]}, so that row has no place in the "
                "fits. Fill it in or remove the row."
            )


def _convert_series(series: nw.Series) -> pa.Array | pa.ChunkedArray:
    # Polars would export the addresses of its objects, and Arrow has no 128-bit integers.
    if series.dtype not in (nw.Object, nw.Int128, nw.UInt128):
        return series.to_arrow()
    values = pd.Series(series.to_list(), dtype=object)
    kind = pd.api.types.infer_dtype(values)
    if kind in ("date", "datetime"):
        # Arrow would drop the time of day, or take a time without a zone to be in UTC.
        forms = {
            (isinstance(value, datetime.datetime), getattr(value, "tzinfo", None) is None)
            for value in values.dropna().unique()
        }
        if len(forms) > 1:
            raise TypeError("use one of dates, times with a zone and times without one.")
    try:
        return pa.array(values.infer_objects())
    except OverflowError:
        return pa.array(values.map(Decimal, na_action="ignore"))
