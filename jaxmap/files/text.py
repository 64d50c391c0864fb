"""Delimited text, split into rows of cells."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from bs4 import UnicodeDammit

from jaxmap.errors import ModelError
from jaxmap.files.columns import type_columns
from jaxmap.files.layout import HEAD_ROWS, ROW_TYPE, cut_table, find_header, holds_data
from jaxmap.files.options import ReadOptions

# Ties go to the earliest: commas and spaces also occur inside numbers and dates.
SEPARATORS = "\t;|, "
NO_SEPARATOR = "\x1f"
# Small batches of Python rows are freed before they set off the garbage collector.
BATCH_ROWS = 250
DEFAULT_ENCODINGS = ["utf-8", "windows-1252"]

# It would report that it replaced characters, although the file is then refused.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def read_delimited(path: Path, options: ReadOptions) -> pd.DataFrame:
    # Python's csv module doubles the carriage return on Windows, which adds no empty line.
    content = read_text(path, options.encoding).replace("\r\r\n", "\r\n").encode()
    stream = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")
    separator = _find_separator(list(islice(stream, HEAD_ROWS)), options)
    stream.seek(0)
    rows, lines = _split_rows(stream, separator)
    cells = cut_table(rows, lines, options)
    return type_columns(cells, options, usual_decimal="." if separator == "," else None)


def read_text(path: Path, encoding: str | None) -> str:
    if encoding is not None:
        try:
            return path.read_bytes().decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ModelError(f"encoding={encoding!r} cannot decode it: {error}.") from error
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=DEFAULT_ENCODINGS)
    text, marked = decoded.unicode_markup or "", decoded.detector.sniffed_encoding
    # Any other encoding that it reports is a statistical guess.
    is_known = decoded.original_encoding in ([marked] if marked else DEFAULT_ENCODINGS)
    # UTF-16 without a byte-order mark decodes as UTF-8, with a NUL beside each character.
    if not is_known or decoded.contains_replacement_characters or "\0" in text[:2]:
        raise ModelError(
            "it is not UTF-8, Windows-1252, or UTF-16 with a byte-order mark. Name its encoding, "
            "as in encoding='shift_jis'."
        )
    return text


def _find_separator(head: list[str], options: ReadOptions) -> str:
    """Among separators that split the header and most rows, pick the one that finds most data."""
    if head and (excel_hint := re.fullmatch(r"sep=([\t;|,])\s*", head[0])):
        return excel_hint[1]
    merits = {}
    for separator in SEPARATORS:
        try:
            rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            continue
        # A missing header is reported once the separator is known.
        with suppress(ModelError):
            rows = rows[find_header(rows, options) :]
        header, *body = rows or [[]]
        splits = [len(row) > 1 for row in body if any(row)]
        if len(header) > 1 and 2 * sum(splits) >= len(splits):
            data_rows = sum(map(holds_data, body))
            merits[separator] = (options.all_named_in(header), separator != " ", data_rows)
    # If none does, the file has one column, and its commas are decimal marks.
    return max(merits, key=merits.__getitem__, default=NO_SEPARATOR)


def _split_rows(stream: io.TextIOWrapper, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return every row, whatever its length, and the line on which it starts."""
    # Without strict, an unclosed quote would swallow the rows after it.
    reader = csv.reader(
        stream, delimiter=separator, skipinitialspace=separator != NO_SEPARATOR, strict=True
    )
    last_lines = [0]

    def numbered_rows() -> Iterator[list[str]]:
        for row in reader:
            last_lines.append(reader.line_num)
            yield row

    rows = numbered_rows()
    batches = [pa.array([], ROW_TYPE)]
    try:
        while batch := list(islice(rows, BATCH_ROWS)):
            batches.append(pa.array(batch, ROW_TYPE))
    except csv.Error as error:
        raise ModelError(
            f"line {last_lines[-1] + 1} has a quote that does not close at the end of its cell "
            f"({error})."
        ) from error
    return pa.concat_arrays(batches), np.array(last_lines[:-1], dtype=np.int64) + 1
