"""The data as a model sees it, and errors inside a model turned into advice."""

import difflib
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxmap.data.freezing import Frozen
from jaxmap.errors import MissingData, ModelError, NeedsValues

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
LIBRARIES = {"jax", "jaxlib", "jaxmap", "numpy", "numpyro", "opt_einsum", "contextlib"}


class _Notes:
    """Equal only to itself, so that a jitted model is traced again and its reads are noted."""

    def __init__(self) -> None:
        self.read: set[str] = set()


@jax.tree_util.register_pytree_node_class
class ModelData(Mapping[str, Any]):
    """Notes which entries are read, and explains those that are absent or unusable."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries
        self._notes = _Notes()

    @property
    def read(self) -> set[str]:
        return self._notes.read

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            close = difflib.get_close_matches(str(name), list(self), n=1)
            raise MissingData(
                f"The model reads {name!r}, which is not in the data. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + f"The data has: {', '.join(self) or 'nothing'}.",
                str(name),
            )
        self.read.add(name)
        if isinstance(value := self._entries[name], ModelError):
            raise value
        return value.array if isinstance(value, Frozen) else value

    def __contains__(self, name: object) -> bool:
        self.read.update({str(name)} & self._entries.keys())
        return name in self._entries

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._entries else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        """So that a model may be jitted, or hand its data to a helper that is."""
        arrays = {name: v for name, v in self._entries.items() if hasattr(v, "shape")}
        static = tuple((name, v) for name, v in self._entries.items() if name not in arrays)
        return [arrays], (static, self._notes)

    @classmethod
    def tree_unflatten(cls, rest: Any, children: Any) -> ModelData:
        data = cls(dict(rest[0]) | children[0])
        data._notes = rest[1]
        return data


@contextmanager
def explained(what: str = "The model") -> Iterator[None]:
    """Turn any error in the user's code into a ``ModelError`` that says where and what to do."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        kind = NeedsValues if isinstance(error, _UNTRACEABLE) else ModelError
        raise kind(f"{what} failed{_place(error)}: {_advice(error)}") from error


def _place(error: Exception) -> str:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            return f" at {Path(frame.f_code.co_filename).name}, line {line}"
    return ""


def _advice(error: Exception) -> str:
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            "it passes a parameter or data to NumPy, or indexes a NumPy array with one. Use "
            "jax.numpy (jnp) in place of numpy, and pass sizes as Python integers."
        )
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return "it uses a Python `if` on a parameter or data. Use jnp.where instead."
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return "it selects rows with a mask, which changes a shape. Use jnp.where instead."
    if isinstance(
        error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError
    ):
        return (
            "it needs a plain Python number where it has a parameter or an array. Use jax.numpy "
            "in place of math, float() or int(), and pass sizes as Python integers."
        )
    first_line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line}"
