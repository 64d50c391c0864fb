"""Columns of text, turned into numbers, booleans or labels."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.errors import ModelError
from jaxmap.files.dates import (
    MONTH_DOT_YEAR,
    holds_time_labels,
    parse_dates,
    rank_time_labels,
    with_separators,
)
from jaxmap.files.layout import TEXT, refuse_cells
from jaxmap.files.numbers import NumberCells
from jaxmap.files.options import ReadOptions, TextFormat

MISSING_TEXT = ["", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "#na", "#nv", "\\n"]
# Among labels, these are labels.
MISSING_NUMBER = [
    *MISSING_TEXT,
    "none",
    "nat",
    "-nan",
    ".",
    "..",
    "?",
    "-",
    "--",
    "\u2013",
    "\u2014",
]
# A number with a limit or a unit, such as "<5" or "12 kg"; a fraction; or a time.
QUANTITY = r"[<>=~\u2264\u2265$€£¥]*\s*[-+]?[.,]?\d[\d.,]*\s*[^\d\s+]*|\d+(?:[/:]\d+)+|\d{4}-\d\d.*"
ORDINAL = r"\d+(?:st|nd|rd|th)"


def type_columns(
    cells: pd.DataFrame, options: ReadOptions, usual_decimal: str | None
) -> pd.DataFrame:
    """Type a frame of text that is indexed by line.

    ``usual_decimal`` is the mark that the format implies where no value shows one.
    """
    values = {
        name: NumberCells(_without_missing(cells[name]))
        for name in cells
        if name not in options.keys or name == options.order
    }
    shown_marks = {numbers.shown_mark for numbers in values.values()} - {None}
    file_mark = shown_marks.pop() if len(shown_marks) == 1 else None
    hints = (options.decimal, file_mark, usual_decimal)

    columns, problems = {}, {}
    for name in cells:
        if name == options.order:
            column = _order_column(cells[name], values[name], hints, options.dayfirst)
        elif name in options.keys:
            column = _as_labels(cells[name][cells[name] != ""])
        else:
            try:
                column = _value_column(cells[name], values[name], hints)
            except ModelError as problem:
                column, problems[name] = _as_labels(values[name].text), str(problem)
        if len(column) < len(cells):
            column = column.astype(float) if column.dtype == bool else column
            column = column.reindex(cells.index)
        columns[name] = column.reset_index(drop=True)
    frame = pd.DataFrame(columns)
    frame.attrs["problems"] = problems
    return frame


def type_order(column: pd.Series, text_format: TextFormat) -> pd.Series:
    """Parse an order column of text from a typed format. Its index holds the row numbers."""
    text = _strip_text(column).rename_axis("row")
    numbers, hints = NumberCells(_without_missing(text)), (text_format.decimal, None, ".")
    return _order_column(text, numbers, hints, text_format.dayfirst).set_axis(column.index)


def rank_text(column: pd.Series, text_format: TextFormat) -> pd.Series:
    """Numbers or times that sort as the text's meaning does. The index holds the row numbers."""
    typed = type_order(column, text_format)
    return typed if typed.dtype.kind in "ifM" else rank_time_labels(typed.rename_axis("row"))


def holds_numbers(levels: pd.Series, is_ordered: bool) -> bool:
    """Whether these distinct texts are quantities, perhaps with bad cells, and not labels."""
    text = _without_missing(_strip_text(levels)).str.normalize("NFKC")  # digits of other widths
    if text.empty or _holds_booleans(text):
        return not levels.empty
    if (NumberCells(text).is_number & text.str.contains("[0-9]")).any():
        return True
    return not is_ordered and (text.str.fullmatch(QUANTITY) & ~text.str.fullmatch(ORDINAL)).all()


def parse_values(column: pd.Series, text_format: TextFormat) -> pd.Series:
    """The numbers or booleans of the cells that are not missing. The index holds row numbers."""
    text = _without_missing(_strip_text(column).rename_axis("row"))
    if _holds_booleans(text):
        return _parse_booleans(text)
    return NumberCells(text).parse(text_format.decimal, None, ".")


def _strip_text(column: pd.Series) -> pd.Series:
    return column.astype(TEXT).fillna("").str.strip()


def _holds_booleans(text: pd.Series) -> bool:
    return not text.empty and text.str.lower().isin(["true", "false"]).all()


def _parse_booleans(text: pd.Series) -> pd.Series:
    return (text.str.lower() == "true").astype(bool)


def _without_missing(text: pd.Series, markers: list[str] = MISSING_NUMBER) -> pd.Series:
    return text[~text.str.lower().isin(markers)]


def _as_labels(text: pd.Series) -> pd.Series:
    """Use pandas' default text type, whose missing value is NaN."""
    return pa.array(text).to_pandas().set_axis(text.index)


def _value_column(
    cells: pd.Series, numbers: NumberCells, hints: tuple[str | None, ...]
) -> pd.Series:
    if numbers.mostly_numeric:
        return numbers.parse(*hints)
    if _holds_booleans(numbers.text):
        return _parse_booleans(numbers.text)
    return _as_labels(_without_missing(cells, MISSING_TEXT))


def _order_column(
    cells: pd.Series, numbers: NumberCells, hints: tuple[str | None, ...], dayfirst: bool | None
) -> pd.Series:
    if len(numbers.text) < len(cells):
        index = np.setdiff1d(cells.index, numbers.text.index)[0]
        raise ModelError(
            f"{cells.index.name or 'line'} {index} has no {cells.name!r} to sort by; fill it in or "
            "delete it."
        )
    if holds_time_labels(cells):
        return _as_labels(cells)
    if (dates := with_separators(cells)) is not None:
        return parse_dates(dates, dayfirst)
    if numbers.mostly_numeric and not cells.str.fullmatch(MONTH_DOT_YEAR).all():
        _refuse_inexact_order(cells)
        return numbers.parse(*hints)
    return parse_dates(cells, dayfirst)


def _refuse_inexact_order(cells: pd.Series) -> None:
    """Raise an error for text whose order may differ from that of the floats that it spells."""
    refuse_cells(
        cells, cells.str.fullmatch(r"-?[1-9]\d{19,}"), "has too many digits to sort exactly"
    )
    if cells.str.fullmatch(r"\d{4}\.\d\d?").all() and cells.str.fullmatch(r"\d{4}\.\d").any():
        refuse_cells(
            cells,
            cells.str.endswith(".10"),
            "could be a fraction or the tenth month; write months as 2026-10",
        )
