"""The table inside a file's rows: its header, and the rows that hold data."""

import re
from statistics import multimode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxmap.errors import ModelError
from jaxmap.files.options import ReadOptions

HEAD_ROWS = 500
TEXT = pd.StringDtype("pyarrow")
ROW_TYPE = pa.large_list(pa.large_string())
NUMBER_OR_DATE = re.compile(r"[-+\u2212]?[.,]?\d[-+\d.,/: eETZ%]*")


def find_header(rows: list[list[str]], options: ReadOptions) -> int:
    """Return the header's index. It never lies below a row that looks like data."""
    filled = {i: cells for i, row in enumerate(rows) if (cells := _trimmed(row))}
    if not filled:
        raise ModelError("the file is empty.")
    numeric = [i for i, row in filled.items() if holds_data(row)]
    width = max(multimode(len(filled[i]) for i in numeric or filled))
    first_data = next((i for i in numeric if len(filled[i]) >= width), len(rows))
    candidates = [i for i in filled if i < first_data and i not in numeric]
    # Headers such as "country,2020,2021" hold whole numbers.
    labels = filled.get(first_data, [])
    numbers = list(filter(NUMBER_OR_DATE.fullmatch, labels))
    if len(numbers) < len(labels) and all(map(str.isdigit, numbers)):
        candidates.append(first_data)
    if not candidates:
        raise ModelError(f"no header names the columns above the row {filled[numeric[0]]}.")

    def merit(i: int) -> tuple[bool, ...]:
        row = filled[i]
        return (
            options.all_named_in(row),
            len(row) >= min(width, 2),
            i != first_data,
            not _is_remark(row),
            len(row) >= width,
            # A title is often set apart by an empty row.
            i + 1 in filled or i == candidates[-1] or i + 2 == first_data,
        )

    return max(candidates, key=merit)


def cut_table(rows: pa.Array, lines: np.ndarray, options: ReadOptions) -> pd.DataFrame:
    """Return the data rows as trimmed text under their headers, indexed by line."""
    head = rows[:HEAD_ROWS].to_pylist()
    header_index = find_header(head, options)
    header = _trimmed(head[header_index])
    rows, lines = rows[header_index + 1 :], lines[header_index + 1 :]

    cells = pc.utf8_trim_whitespace(rows.flatten())
    lengths = rows.value_lengths().to_numpy()
    starts = np.cumsum(lengths) - lengths
    filled = np.flatnonzero(pc.not_equal(cells, "").to_numpy(zero_copy_only=False))
    filled_before_end = np.searchsorted(filled, starts + lengths)
    filled_count = np.diff(filled_before_end, prepend=0)
    is_data = filled_count > 0
    if len(header) > 1:
        lone = np.flatnonzero(filled_count == 1)
        is_comment = pc.match_substring_regex(cells.take(starts[lone]), r"^#(\s|$)")
        is_data[lone] = ~is_comment.to_numpy(zero_copy_only=False)

    overflows = filled_before_end > np.searchsorted(filled, starts + len(header))
    misfits = np.flatnonzero(is_data & ((lengths < len(header)) | overflows))
    if misfits.size:
        row = rows[misfits[0]].as_py()
        fix = (
            "quote cells that hold the separator, such as decimal commas, or add the header"
            if overflows[misfits[0]]
            else "add the missing cells, or delete the line if it is not data"
        )
        raise ModelError(
            f"line {lines[misfits[0]]} has {len(row)} cell(s), {row}, but the header has "
            f"{len(header)}; {fix}."
        )

    columns = [cells.take(starts[is_data] + i) for i in range(len(header))]
    table = pd.DataFrame(
        {i: pd.array(column, dtype=TEXT) for i, column in enumerate(columns)}, index=lines[is_data]
    )
    # Files that were joined end to end repeat their header.
    table = table[~(table == header).all(axis="columns").to_numpy(bool)]
    if table.empty:
        raise ModelError(f"there are no data rows below the header {header}.")
    used = [i for i, name in enumerate(header) if name or (table[i] != "").any()]
    if len(used) == 1:
        # With one column, an empty line is how a missing value is written.
        table = table.reindex(np.union1d(table.index, lines[filled_count == 0]), fill_value="")
    names = options.respell([header[i] or f"Unnamed: {i}" for i in used])
    return table[used].set_axis(names, axis="columns")


def refuse_cells(text: pd.Series, is_bad: pd.Series, reason: str) -> None:
    """Raise an error that quotes the first bad cell of a column indexed by line or by row."""
    if is_bad.any():
        index = is_bad.idxmax()
        cell = f"{text.index.name or 'line'} {index} of column {text.name!r} holds {text[index]!r}"
        raise ModelError(f"{cell}, which {reason}.")


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_remark(row: list[str]) -> bool:
    return row[0].startswith("# ") or row[0].endswith(":") or row[0] == "sep="


def holds_data(row: list[str]) -> bool:
    return any(map(NUMBER_OR_DATE.fullmatch, row)) and not _is_remark(row)
