"""What the caller asks of a file, and the matching of its column names to the file's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jaxmap.errors import ModelError


@dataclass(frozen=True)
class TextFormat:
    """How numbers, dates and characters are written. ``None`` leaves it to the text to show."""

    decimal: str | None = None
    dayfirst: bool | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ModelError(f"decimal={self.decimal!r} is not a decimal mark; use '.' or ','.")
        if not isinstance(self.dayfirst, bool | None):
            raise ModelError(f"dayfirst must be True, False or None, not {self.dayfirst!r}.")
        if not isinstance(self.encoding, str | None):
            raise ModelError(f"encoding must be a name such as 'cp1250', not {self.encoding!r}.")


@dataclass(frozen=True)
class ReadOptions(TextFormat):
    keys: tuple[str, ...] = ()
    order: str | None = None

    @property
    def named_columns(self) -> tuple[str, ...]:
        return self.keys if self.order is None else (*self.keys, self.order)

    def all_named_in(self, headers: Sequence[str]) -> bool:
        return set(map(_fold, self.named_columns)) <= set(map(_fold, headers))

    def respell(self, headers: Sequence[str]) -> list[str]:
        """Return the headers with the key and order columns spelled as the caller spelled them."""
        for header, count in Counter(headers).items():
            if count > 1:
                raise ModelError(f"duplicate header: {count} columns are named {header!r}.")
        spellings: dict[str, str] = {}
        for name in self.named_columns:
            matches = [name] if name in headers else [h for h in headers if _fold(h) == _fold(name)]
            if not matches:
                raise ModelError(f"no column is named {name!r}; the columns are {list(headers)}.")
            if len(matches) > 1:
                raise ModelError(f"{name!r} could mean any of {matches}; give the exact spelling.")
            if spellings.setdefault(matches[0], name) != name:
                raise ModelError(f"{spellings[matches[0]]!r} and {name!r} name the same column.")
        return [spellings.get(header, header) for header in headers]


def _fold(name: str) -> str:
    return name.strip().casefold()
