"""Where ``--out`` and ``--plot`` write, checked before any time is spent on fitting."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmap.errors import ModelError
from jaxmap.files.read import READERS
from jaxmap.files.write import atomically, check_writable, write_table

CHECKS = "_checks.parquet"  # Parquet readers skip it when they read the folder as one table

# Whoever gives one of these means a file, and would be surprised by a folder of that name.
_FILE_TYPES = {*READERS, ".xls", ".feather", ".arrow", ".pkl", ".nc", ".gz", ".zip", ".png", ".pdf"}
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


class Outputs:
    def __init__(self, args: Namespace) -> None:
        self.picture: Path | None = args.plot
        self.table: Path | None = None
        self.folder: Path | None = None
        if args.out == "":
            raise ModelError("--out is empty. Give a file or a folder.")
        if args.out is not None:
            out = Path(args.out)
            is_folder = out.is_dir() or args.out.endswith(("/", os.sep))
            if is_folder or out.suffix.lower() not in _FILE_TYPES:
                self.folder = out
            else:
                self.table = out
        inputs = [path for path in (args.model, args.data, args.per_group) if path]
        for path in filter(None, (self.table, self.picture)):
            if path.exists() and any(one.exists() and path.samefile(one) for one in inputs):
                raise ModelError(f"{path} is an input, and would be overwritten. Use another name.")
        if self.table:
            check_writable(self.table)
        if self.picture:
            self._check_picture(self.picture)

    @staticmethod
    def _check_picture(path: Path) -> None:
        if path.suffix.lower() not in _PICTURES:
            cause = f"unknown extension {path.suffix!r}; use one of {', '.join(_PICTURES)}"
        elif path.is_dir():
            cause = "it is a directory"
        elif not path.parent.is_dir():
            cause = f"the folder {path.parent} does not exist"
        elif not os.access(path.parent, os.W_OK):
            cause = "permission denied"
        else:
            return
        raise ModelError(f"Cannot write {path}: {cause}.")

    def write(self, columns: dict[str, Any]) -> None:
        path = self.folder / CHECKS if self.folder else self.table
        assert path
        write_table(pd.DataFrame(columns), path)

    def draw(self, figure: Any) -> None:
        assert self.picture
        with atomically(self.picture) as draft:
            figure.savefig(draft, format=self.picture.suffix[1:].lower(), dpi=150)
