"""The options of ``fit_many`` that say how its input divides into data sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmap.errors import ModelError

# A model is traced with a window's length even if no data set has so many rows, and may allocate
# arrays of that length. Up to this many rows they are small.
_MAX_UNFILLED_WINDOW = 100_000


@dataclass
class Grouping:
    by: Any = None
    columns: Any = None
    rows: Any = None
    order: str | None = None
    window: int | None = None
    step: int = 1
    latest: int | None = None
    missing: str = "invalid"

    def __post_init__(self) -> None:
        self.by, self.rows = names_in("by", self.by), names_in("rows", self.rows)
        if not isinstance(self.columns, Mapping | None):
            raise ModelError("columns must be a dict such as {'X': ['mkt', 'smb']}.")
        self.columns = dict(self.columns or {})
        for name, parts in self.columns.items():
            if not names_in(f"columns[{name!r}]", parts):
                raise ModelError(f"columns[{name!r}] names no column.")
        if not isinstance(self.order, str | None):
            raise ModelError(f"order must be the name of one column, not {self.order!r}.")
        if self.missing not in ("invalid", "drop"):
            raise ModelError(f"missing must be 'invalid' or 'drop', not {self.missing!r}.")
        for name in ("window", "step", "latest"):
            if getattr(self, name) is not None or name == "step":
                setattr(self, name, whole_number(name, getattr(self, name)))
        if self.window is None and (self.step != 1 or self.latest is not None):
            raise ModelError("step and latest choose among windows, so they need window as well.")
        if self.order in self.by:
            raise ModelError(f"{self.order!r} cannot be both a key in by and the order.")

    @property
    def needs_rows(self) -> bool:
        return bool(self.window or self.order or self.missing == "drop")

    def get_row_count(self, longest: int) -> int:
        """The most rows that one fit has, where no group has more than ``longest``."""
        if self.window and self.window > max(longest, _MAX_UNFILLED_WINDOW):
            raise ModelError(
                f"window={self.window:,} is longer than every group: none has more than "
                f"{longest:,} rows. A window is a number of rows."
            )
        return self.window or longest


def whole_number(argument: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ModelError(f"{argument} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def names_in(argument: str, value: Any) -> tuple[str, ...]:
    names = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ModelError(f"{argument} must be a name or a list of names, not {value!r}.")
    return tuple(dict.fromkeys(names))
