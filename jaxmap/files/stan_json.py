"""JSON in Stan's data format: one object of numbers and rectangular lists."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmap.errors import ModelError
from jaxmap.files.columns import type_order
from jaxmap.files.options import ReadOptions
from jaxmap.files.text import read_text


def read_stan_json(path: Path, options: ReadOptions) -> dict[str, Any]:
    text = read_text(path, options.encoding).removeprefix("\ufeff")
    try:
        content = json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise ModelError(f"it is not valid JSON ({error}).") from error
    if not isinstance(content, dict):
        raise ModelError('Stan\'s JSON format is one object, such as {"N": 2, "y": [0.1, 0.2]}.')
    data = {
        name: _convert(name, value, is_key=name in options.keys)
        for name, value in zip(options.respell(list(content)), content.values(), strict=True)
    }
    if options.order is not None:
        if np.ndim(data[options.order]) != 1:
            raise ModelError(f"{options.order!r} must be a flat list to sort by.")
        order = pd.Series(data[options.order], name=options.order)
        if order.dtype.kind not in "iuf":
            data[options.order] = type_order(order, options).to_numpy()
    return data


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ModelError(f"duplicate name: {name!r} is given {count} times.")
    return dict(pairs)


def _convert(name: str, value: Any, is_key: bool) -> Any:
    if isinstance(value, int | float):
        return value
    try:
        array = np.array(value)
    except ValueError as error:
        raise ModelError(f"{name!r} is ragged: its lists differ in length.") from error
    if array.dtype.kind in "UO" and not is_key:
        # This reads "NaN", "Inf", "-Infinity" and null; other text stays text.
        try:
            array = np.array(value, dtype=np.float64)
        except TypeError as error:
            raise ModelError(f"{name!r} holds an object; give numbers or lists.") from error
        except ValueError:
            pass
    return array if isinstance(value, list) else array.item()
