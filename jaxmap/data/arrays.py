"""The entries of a data dict, sorted into those that JAX traces and those that stay static."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import numpy as np
import xxhash

from jaxmap.errors import ModelError

Values = dict[str, Any]

MOST_COPIED_BYTES = 16 << 20
_ALIGNMENT = 64  # XLA reads a host array in place only if it is aligned to this many bytes


class Needs(Protocol):
    """What the data layer may ask about a model, given an example of a data set."""

    def __call__(self, example: Values) -> frozenset[str]:
        """The names of the entries that the model reads."""

    def classify_usage(self, example: Values) -> dict[str, frozenset[str]]:
        """For each array that the model reads, whether as an "index", as a "value", or both."""

    def find_shared_levels(self, example: Values) -> list[frozenset[str]]:
        """Sets of arrays in which equal codes must stand for equal labels."""


def make_example(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array to trace with, which takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def as_entry(name: str, value: Any) -> Any:
    """An array, a static value, or the error to raise should the model ever read the entry.

    The array may share memory with ``value``; ``owned`` makes the copy that a result keeps.
    """
    if not isinstance(name, str):
        raise ModelError(f"The keys of the data must be strings, but one is {name!r}.")
    if isinstance(value, np.ma.MaskedArray):
        value = value.astype(float).filled(np.nan) if np.ma.is_masked(value) else value.data
    if isinstance(value, tuple) and all(isinstance(item, int | str) for item in value):
        return value
    if not isinstance(value, float | list | tuple) and not hasattr(value, "__array__"):
        if isinstance(value, Hashable):
            return value
        return ModelError(
            f"The data entry {name!r} is a {type(value).__name__}. Give each array its own entry."
        )
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            array = array.astype(float)
    except TypeError, ValueError, OverflowError:
        return ModelError(
            f"The data entry {name!r} is not a rectangular array of numbers. For data sets of "
            "different lengths, give fit_many a list of dicts or a data frame."
        )
    if array.dtype.kind in "SU" and not array.ndim:
        return array.item()
    if array.dtype.kind not in "biufc" and "float" not in array.dtype.name:
        return ModelError(f"The data entry {name!r} holds {array.dtype} values, not numbers.")
    return array.astype(float) if _exceeds_int64(array) else array


def _exceeds_int64(array: np.ndarray) -> bool:
    is_uint64 = array.dtype.kind == "u" and array.dtype.itemsize == 8
    return is_uint64 and array.max(initial=0) > np.iinfo(np.int64).max


def as_entries(data: Any, argument: str = "data") -> Values:
    if not isinstance(data, Mapping):
        raise ModelError(f"{argument} must be a dict of arrays, not a {type(data).__name__}.")
    return {name: as_entry(name, value) for name, value in data.items()}


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """Narrow integers would overflow inside a model, and narrow floats lose the mode."""
    return np.dtype({"b": bool, "i": np.int64, "u": np.int64, "c": complex}.get(dtype.kind, float))


def widen(array: np.ndarray) -> np.ndarray:
    """A copy in the wide type, or in float64 where int64 would wrap its values around."""
    return array.astype(float if _exceeds_int64(array) else wide_dtype(array.dtype))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def owned(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, wide_dtype(array.dtype))
    copy[...] = array
    return copy


def can_borrow(array: np.ndarray) -> bool:
    """Whether to keep the caller's array, because a copy would cost as much as the fit."""
    is_ready = array.dtype == wide_dtype(array.dtype) and array.flags.c_contiguous
    return is_ready and array.nbytes > MOST_COPIED_BYTES


def checksum(array: np.ndarray) -> bytes:
    return xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def split(entries: Values) -> tuple[Values, dict[str, np.ndarray]]:
    """The static entries, and the arrays."""
    arrays = {name: value for name, value in entries.items() if isinstance(value, np.ndarray)}
    return {name: value for name, value in entries.items() if name not in arrays}, arrays


def signature(entries: Values) -> tuple[Any, ...]:
    """All that a compiled function depends on. The type is there because ``True == 1``."""
    return tuple(
        (name, value.shape, wide_dtype(value.dtype))
        if hasattr(value, "shape") and hasattr(value, "dtype")
        else (name, type(value), str(value) if isinstance(value, ModelError) else value)
        for name, value in sorted(entries.items())
    )
