"""The values that identify groups and windows, with the meaning that they had in the frame.

A key array is a NumPy array where NumPy has the type, and otherwise the pandas array for it:
categoricals, times with a zone, periods and intervals.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxmap.errors import ModelError

type KeyArray = np.ndarray | pd.api.extensions.ExtensionArray

_DECIMAL128_DIGITS = 38


def encode_levels(column: pa.Array, sort: bool = True) -> tuple[np.ndarray, pa.Array]:
    """Each row's code, or -1 if it is missing, and the levels that the codes index.

    The levels of a categorical are its own, whether or not a row has them. Those of any other
    column are its distinct values: sorted, or else in order of first appearance.
    """
    kind = column.type
    if pa.types.is_dictionary(kind):
        codes, levels = encode_levels(column.dictionary, sort=False)
        return remap_codes(_get_indices(column), codes), levels
    if isinstance(kind, pa.BaseExtensionType):
        codes, storage = encode_levels(column.storage, sort)
        return codes, pa.ExtensionArray.from_storage(kind, storage.cast(kind.storage_type))
    if pa.types.is_struct(kind):
        return _encode_struct(column, sort)
    encoded = _normalise_values(column).dictionary_encode()
    if not sort:
        return _get_indices(encoded), encoded.dictionary
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    return remap_codes(_get_indices(encoded), np.argsort(order)), encoded.dictionary.take(order)


def remap_codes(codes: np.ndarray, new_codes: np.ndarray) -> np.ndarray:
    """``new_codes[codes]``, in which -1 stays -1."""
    return np.append(new_codes, -1)[codes]


def _get_indices(column: pa.DictionaryArray) -> np.ndarray:
    return column.indices.cast(pa.int64()).fill_null(-1).to_numpy()


def _normalise_values(column: pa.Array) -> pa.Array:
    """In a type that Arrow can hash, and with one bit pattern for each value."""
    kind = column.type
    if pa.types.is_floating(kind):
        values = column.to_numpy(zero_copy_only=False) + np.float32(0)  # -0.0 + 0.0 is 0.0
        return pa.array(values, from_pandas=True)
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return column.cast(pa.decimal128(kind.precision, kind.scale))
    wider = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return column.cast(wider.get(kind, kind))


def _encode_struct(column: pa.StructArray, sort: bool) -> tuple[np.ndarray, pa.Array]:
    rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    combined = np.zeros(len(rows), int)
    for field in column.take(rows).flatten():
        field_codes, levels = encode_levels(field)
        combined, _ = pd.factorize(combined * (len(levels) + 1) + field_codes + 1, sort=sort)
    codes = np.full(len(column), -1)
    codes[rows] = combined
    return codes, column.take(rows[np.unique(combined, return_index=True)[1]])


def factorise(column: pa.Array) -> tuple[np.ndarray, KeyArray]:
    """Codes into the keys that occur, in the column's own order; -1 for a missing one."""
    codes, levels = encode_levels(column)
    if not pa.types.is_dictionary(column.type):
        return codes, from_arrow(levels)
    is_used = np.bincount(codes + 1, minlength=len(levels) + 1)[1:] > 0
    keys = make_categorical(np.flatnonzero(is_used), levels, column.type.ordered)
    return remap_codes(codes, np.cumsum(is_used) - 1), keys


def make_categorical(codes: np.ndarray, levels: pa.Array, is_ordered: bool) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, pd.Index(from_arrow(levels)), is_ordered)


def from_arrow(column: pa.Array) -> KeyArray:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return make_categorical(*encode_levels(column), kind.ordered)
    if isinstance(kind, pa.BaseExtensionType) or (pa.types.is_timestamp(kind) and kind.tz):
        # pandas cannot convert a null among intervals of integers, but it can fill one in.
        is_valid = column.is_valid().to_numpy(zero_copy_only=False)
        rows = np.where(is_valid, np.cumsum(is_valid) - 1, -1)
        values = column.drop_null().to_pandas().array.take(rows, allow_fill=True)
        return np.asarray(values) if isinstance(values, pd.arrays.NumpyExtensionArray) else values
    return column.to_numpy(zero_copy_only=False, writable=True)


def to_arrow(values: KeyArray) -> pa.Array:
    """With a type that does not depend on which of a column's keys are present."""
    column = pa.array(values, from_pandas=values.dtype == object)
    if pa.types.is_decimal128(column.type):
        return column.cast(pa.decimal128(_DECIMAL128_DIGITS, column.type.scale))
    return column


def to_plain(values: KeyArray) -> np.ndarray:
    """In NumPy's types: times in UTC, periods as ordinals and categories as their values."""
    if isinstance(values, pd.Categorical):
        return to_plain(decode_categories(values))
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        values = values.tz_convert(None)
    return (
        values.astype(np.int64) if isinstance(values.dtype, pd.PeriodDtype) else np.asarray(values)
    )


def to_axis_values(values: KeyArray) -> np.ndarray:
    """As numbers, local times or text, which are what matplotlib can place on an axis."""
    values = decode_categories(values)
    if isinstance(values.dtype, pd.PeriodDtype):
        return np.asarray(values.to_timestamp())
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return np.asarray(values.tz_localize(None))
    if pd.api.types.infer_dtype(values) == "decimal":
        return values.astype(float)
    return np.asarray(values).astype(str) if values.dtype.kind == "O" else values


def decode_categories(values: KeyArray) -> KeyArray:
    if not isinstance(values, pd.Categorical):
        return values
    decoded = values.categories.array.take(values.codes, allow_fill=True)
    is_plain = isinstance(values.categories.dtype, np.dtype | pd.StringDtype)
    return np.asarray(decoded) if is_plain else decoded


def concatenate_keys(pieces: Sequence[KeyArray], positions: Sequence[np.ndarray]) -> KeyArray:
    """The keys of several parts, each at its positions.

    Some parts may hold the plain form of the others' type: only the first part of a stored run
    lists the categories, and format 1 held every key in its plain form.
    """
    dtype = next((p.dtype for p in pieces if not isinstance(p, np.ndarray)), None)
    dtype = next((p.dtype for p in pieces if isinstance(p, pd.Categorical)), dtype)
    plain = np.concatenate(list(map(to_plain, pieces)))[np.argsort(np.concatenate(positions))]
    return plain if dtype is None else _restore_type(plain, dtype)


def _restore_type(plain: np.ndarray, dtype: pd.api.extensions.ExtensionDtype) -> KeyArray:
    if isinstance(dtype, pd.CategoricalDtype):
        codes = _make_index(to_plain(dtype.categories.array)).get_indexer(_make_index(plain))
        return pd.Categorical.from_codes(codes, dtype=dtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pd.array(plain).tz_localize("UTC").tz_convert(dtype.tz)
    if isinstance(dtype, pd.PeriodDtype):
        return pd.PeriodIndex.from_ordinals(plain, freq=pd.array([], dtype).freq).array
    return pd.array(plain, dtype)


def key_index(keys: Mapping[str, KeyArray]) -> pd.MultiIndex:
    """An index in which equal keys match, whichever kind of frame or categorical they are from."""
    return pd.MultiIndex.from_arrays([_make_index(values) for values in keys.values()])


def _make_index(values: KeyArray) -> pd.Index:
    index = pd.Index(decode_categories(values))
    # An IntervalIndex would also match a number to the interval that contains it.
    return index.astype(object) if isinstance(index, pd.IntervalIndex) else index


def describe_keys(keys: Mapping[str, KeyArray], position: int) -> str:
    return ", ".join(f"{name}={values[position]}" for name, values in keys.items())


def match_keys(name: str, values: KeyArray, requested: Any) -> np.ndarray:
    """Which of ``values`` equal the requested key, or one in a list of them."""
    index = _make_index(values)
    options = list(requested) if pd.api.types.is_list_like(requested) else [requested]
    try:
        return index.isin(list(map(_get_key_parser(index), options)))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(
            f"{name}={requested!r} cannot be compared with keys such as {values[0]!r}: {error}"
        ) from error


def _get_key_parser(index: pd.Index) -> Callable[[Any], Any]:
    """A function from a key as a user writes it, such as "2026-01", to the type of ``index``."""
    dtype, example = index.dtype, next(iter(index.dropna()[:1]), None)
    if dtype.kind == "M":
        return lambda key: _parse_time(key, index.tz)
    if isinstance(dtype, pd.PeriodDtype):
        return lambda key: key if isinstance(key, pd.Period) else pd.Period(key, index.freq)
    if dtype.kind == "m":
        return pd.Timedelta
    if isinstance(example, Decimal | uuid.UUID):
        return lambda key: type(example)(str(key))
    if dtype == np.float32:
        return np.float32
    return lambda key: key


def _parse_time(key: Any, zone: Any) -> pd.Timestamp:
    """A time without a zone is in that of the keys. Keys without a zone are in UTC."""
    time = pd.Timestamp(key)
    return time.tz_localize(zone) if time.tz is None else time.tz_convert(zone)
