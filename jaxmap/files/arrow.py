"""What the types of Arrow mean, in a file and in a frame alike."""

import pandas as pd
import pyarrow as pa

# pandas registers its Arrow types on first use. Until then, a stored period is read as an integer.
pa.array(pd.array([], "period[D]"))

# Polars writes this key on a Categorical, whose dictionary is in order of first appearance.
_POLARS_CATEGORICAL_KEY = b"_PL_CATEGORICAL"


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return pa.types.is_null(kind) or any(check(kind) for check in checks)


def is_ordered(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) and kind.ordered


def get_value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def holds_unordered_text(kind: pa.DataType) -> bool:
    return is_text(get_value_type(kind)) and not is_ordered(kind)


def has_own_levels(field: pa.Field) -> bool:
    """Whether the column's dictionary lists its levels, in the order that its author gave them."""
    is_from_polars = any(key.startswith(_POLARS_CATEGORICAL_KEY) for key in field.metadata or ())
    return pa.types.is_dictionary(field.type) and not is_from_polars


def convert_decimals(column: pa.Array) -> pa.Array:
    """As float64. Arrow's direct cast is not correctly rounded."""
    return column.cast(pa.string()).cast(pa.float64())
