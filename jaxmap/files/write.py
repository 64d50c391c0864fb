"""Result tables, written so that a failure leaves the previous file intact."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxmap.errors import ModelError

EXTENSIONS = (".csv", ".tsv", ".parquet")
DRAFT_PREFIX = ".jaxmap-"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
NEGATIVE_NUMBER = r"-(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def check_writable(path: str | Path) -> None:
    """Raise ``ModelError`` now, before a long fit, if ``write_table`` could not use the path."""
    path = Path(path)
    target = Path(os.path.realpath(path))
    if path.suffix.lower() not in EXTENSIONS:
        cause = f"unknown extension {path.suffix!r}; use one of {', '.join(EXTENSIONS)}"
    elif os.path.isdir(target):
        cause = "it is a directory"
    elif not os.path.isdir(target.parent):
        cause = f"the folder {target.parent} does not exist"
    elif not all(os.access(p, os.W_OK) for p in (target.parent, target) if os.path.exists(p)):
        cause = "permission denied"
    else:
        return
    raise ModelError(f"Cannot write {path}: {cause}.")


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write the columns, and the index if it is named, as CSV, TSV or Parquet."""
    check_writable(path)
    extension = Path(path).suffix.lower()
    frame = frame.reset_index(drop=not any(frame.index.names))
    with atomically(path) as draft:
        if extension == ".parquet":
            with draft.open("wb") as file:  # Arrow cannot open every path that Python can
                pq.write_table(pa.Table.from_pandas(frame, preserve_index=False), file)
        else:
            _write_delimited(frame, draft, "\t" if extension == ".tsv" else ",")


@contextmanager
def atomically(path: str | Path) -> Iterator[Path]:
    """A place to write a draft, which takes the place of ``path`` only once it is whole."""
    target = Path(os.path.realpath(path))
    try:
        # A rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=DRAFT_PREFIX) as folder:
            yield (draft := Path(folder, "draft"))
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise ModelError(f"Cannot write {path}: {error}") from error


def _write_delimited(frame: pd.DataFrame, path: Path, separator: str) -> None:
    headers = _as_inert_text(pd.Series(frame.columns, dtype=object)).tolist()
    frame = frame.set_axis(range(len(headers)), axis="columns")
    for position, dtype in frame.dtypes.items():
        if dtype.kind not in "biufMm":
            frame[position] = _as_inert_text(frame[position])
    frame.to_csv(path, sep=separator, header=headers, index=False, lineterminator="\n")


def _as_inert_text(column: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = column.astype("string[pyarrow]")
    is_formula = text.str.startswith(FORMULA_STARTS) & ~text.str.fullmatch(NEGATIVE_NUMBER)
    return text.mask(is_formula.fillna(False), "'" + text)
