"""Excel workbooks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from jaxmap.errors import ModelError
from jaxmap.files.columns import type_columns
from jaxmap.files.layout import ROW_TYPE, cut_table
from jaxmap.files.options import ReadOptions


def read_xlsx(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Read the one visible sheet that holds a table with the named columns."""
    tables, errors = {}, []
    for name, grid in _visible_sheets(path).items():
        try:
            rows = _as_text_rows(grid, options.decimal or ".")
            cells = cut_table(rows, np.arange(1, len(rows) + 1), options)
            tables[name] = type_columns(cells, options, usual_decimal=".")
        except ModelError as error:
            errors.append((len(grid), f"in sheet {name!r}, {error}"))
    # A sheet without numbers holds notes.
    names = [name for name, table in tables.items() if _has_numbers(table)]
    if len(names) > 1:
        raise ModelError(f"the sheets {names} all hold data; save the one to fit on its own.")
    longest_failure, message = max(errors, default=(0, "the workbook is empty."))
    name = names[0] if names else next(iter(tables), "")
    # A small summary sheet must not stand in for a data sheet that failed to read.
    if name not in tables or len(tables[name]) + 1 < longest_failure:
        raise ModelError(message)
    return tables[name]


def _visible_sheets(path: Path) -> dict[str, list]:
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        return {
            sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for sheet in book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        }
    except CalamineError as error:
        raise ModelError(f"it is not a readable xlsx workbook ({error}).") from error


def _as_text_rows(grid: list, decimal: str) -> pa.Array:
    """Spell cells as a CSV file would, so that numbers and dates stored as text are read too."""

    def spell(cell: object) -> str:
        if not isinstance(cell, float):
            return str(cell)
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal)

    return pa.array((list(map(spell, row)) if row != [""] else [] for row in grid), ROW_TYPE)


def _has_numbers(table: pd.DataFrame) -> bool:
    return bool(table.attrs["problems"]) or not table.select_dtypes("number").empty
