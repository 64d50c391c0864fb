"""The entry point for reading a data file, whose extension selects the reader."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmap.errors import ModelError
from jaxmap.files.options import ReadOptions
from jaxmap.files.parquet import read_parquet
from jaxmap.files.stan_json import read_stan_json
from jaxmap.files.text import read_delimited
from jaxmap.files.xlsx import read_xlsx

READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".parquet": read_parquet,
    ".xlsx": read_xlsx,
    ".json": read_stan_json,
}


def read_data(
    path: str | Path,
    *,
    keys: Sequence[str] = (),
    order: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
) -> pd.DataFrame | dict[str, Any]:
    """Read a table as a frame, or Stan's JSON as a dict. Rows keep the file's order.

    ``keys`` stay as typed and ``order`` becomes numbers or datetimes; both come back under the
    caller's spelling. A column that looks numeric but cannot be read safely stays text, and
    ``frame.attrs["problems"][column]`` says why.
    """
    path = Path(path)
    key_names = (keys,) if isinstance(keys, str) else tuple(keys)
    options = ReadOptions(decimal, dayfirst, encoding, key_names, order)
    try:
        _check_readable(path)
        return READERS[path.suffix.lower()](path, options)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ModelError as error:
        raise ModelError(f"Cannot read {path}: {error}") from error.__cause__


def _check_readable(path: Path) -> None:
    if path.is_dir():
        raise ModelError("it is a directory, not a file.")
    if not path.exists():
        raise ModelError("the file does not exist.")
    if path.suffix.lower() not in READERS:
        raise ModelError(f"unknown extension {path.suffix!r}; use one of {', '.join(READERS)}.")
    if path.stat().st_size == 0:
        raise ModelError("the file is empty.")
