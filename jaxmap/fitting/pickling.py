"""Results as plain dicts of arrays, so that a pickle names no class but ``Fit``.

Stored pickles refer to ``restore`` and ``results.Fit`` by name: neither may move.
"""

import base64
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.grouping import Grouping
from jaxmap.data.keys import from_arrow
from jaxmap.errors import ModelError
from jaxmap.files.options import TextFormat
from jaxmap.fitting.model_check import add_signatures
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part, Points, Rows
from jaxmap.fitting.results import Fits, Origin
from jaxmap.model.layout import Entries

FORMAT = 2  # 2 adds the column `signature`, which replaces the manifest's `behaviour`

_COMPUTED = ("derived", "cov")


def describe_origin(origin: Origin) -> dict[str, Any]:
    coordinates = origin.options.coordinates
    choices = coordinates.values() if isinstance(coordinates, Mapping) else [coordinates]
    is_plain = all(isinstance(choice, str) for choice in choices)
    return {
        "options": asdict(replace(origin.options, coordinates=coordinates if is_plain else None)),
        "grouping": origin.grouping and asdict(origin.grouping),
        "backend": origin.backend,
        "levels": {name: _describe_levels(levels) for name, levels in origin.levels.items()},
        "typed_levels": {
            name: _serialise_levels(levels)
            for name, levels in origin.levels.items()
            if pd.api.types.infer_dtype(levels) not in ("string", "empty")
        },
        "text_format": asdict(origin.text_format),
        "fingerprint": origin.fingerprint(),
    }


def rebuild_origin(state: dict[str, Any]) -> Origin:
    grouping = state["grouping"] and Grouping(**state["grouping"])
    options, fingerprint = Options(**state["options"]), state["fingerprint"]
    levels = state["levels"] | {
        name: _deserialise_levels(text) for name, text in state.get("typed_levels", {}).items()
    }
    text_format = TextFormat(**state.get("text_format", {}))
    return Origin(options, grouping, state["backend"], levels, lambda: fingerprint, text_format)


def _describe_levels(levels: np.ndarray) -> np.ndarray:
    """As values that JSON has, by which two calls are compared."""
    is_plain = pd.api.types.infer_dtype(levels) in ("string", "integer", "floating", "boolean")
    return levels if is_plain else np.array(list(map(str, levels)), object)


def _serialise_levels(levels: np.ndarray) -> str:
    """As text for JSON, in Arrow's format, which keeps intervals, times and decimals exact."""
    values = pd.Series(levels).infer_objects().array if levels.dtype == object else levels
    table, sink = pa.table({"levels": values}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def _deserialise_levels(text: str) -> np.ndarray:
    table = pa.ipc.open_stream(base64.b64decode(text)).read_all()
    return np.asarray(from_arrow(table["levels"].combine_chunks()))


def check_format(found: int) -> None:
    if found > FORMAT:
        raise ModelError(
            f"This result has format {found}, and this jaxmap reads up to {FORMAT}. Upgrade jaxmap."
        )


def snapshot(fits: Fits) -> dict[str, Any]:
    computed = {name: vars(fits)[name] for name in _COMPUTED if name in vars(fits)}
    if len(fits) == 1 and fits.parts[0].bound:
        computed["derived"] = fits.derived
    parts = [
        {
            "shapes": part.entries.shapes,
            "discrete": part.discrete,
            "rows": part.rows.columns(),
            "others": part.others.columns(),
        }
        for part in map(add_signatures, fits.parts)
    ]
    return {
        "format": FORMAT,
        "parts": parts,
        "keys": fits.typed_keys,
        "index": fits.index,
        "origin": describe_origin(fits.origin),
        "computed": computed,
    }


def restore(state: dict[str, Any]) -> Fits:
    check_format(state["format"])
    parts = [
        Part(Entries(p["shapes"]), p["discrete"], Rows(**p["rows"]), Points(**p["others"]), None)
        for p in state["parts"]
    ]
    fits = Fits(parts, state["keys"], rebuild_origin(state["origin"]), state["index"])
    vars(fits).update(state["computed"])
    return fits
