"""Results as frames and as text."""

import html
import textwrap
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmap.data.keys import to_arrow
from jaxmap.files.arrow import is_ordered
from jaxmap.fitting import afterwards
from jaxmap.model.layout import Entries

if TYPE_CHECKING:
    from jaxmap.fitting.results import Fits

Columns = dict[str, np.ndarray]

_SHOWN_ROWS = 20
_SHOWN_SCALARS = 6
_NUMBER = "{:.5g}".format


def as_frame(columns: Columns, backend: str) -> Any:
    if backend == "pandas":
        return pd.DataFrame(columns)
    table = pa.table({name: to_arrow(values) for name, values in columns.items()})
    frame = nw.from_arrow(table, backend=backend)  # type: ignore[arg-type]
    for field in table.schema if backend == "polars" else ():
        # Polars would read an Enum back as a Categorical, and its UUID objects as bytes.
        if is_ordered(field.type):
            categories = table[field.name].combine_chunks().dictionary.to_pylist()
            frame = frame.with_columns(nw.col(field.name).cast(nw.Enum(categories)))
        elif field.type == pa.uuid():
            objects = nw.new_series(field.name, list(columns[field.name]), backend="polars")
            frame = frame.with_columns(objects)
    return frame.to_native()


def add_column(columns: Columns, name: str, values: np.ndarray) -> None:
    """A name that is taken gains underscores, so that no column overwrites another."""
    while name in columns:
        name += "_"
    columns[name] = values


def by_label(values: dict[str, Any], count: int) -> Columns:
    """Values by parameter as one column per scalar, NaN where a fit lacks that scalar."""
    columns: Columns = {}
    for name, value in values.items():
        if isinstance(value, list):
            shape = np.max([v.shape for v in value if v.ndim], 0)
            full = np.full((count, *shape), np.nan)
            for position, one in enumerate(value):
                full[(position, *map(slice, one.shape))] = one
            value = full
        labels = Entries({name: value.shape[1:]}).labels()
        columns |= dict(zip(labels, value.reshape(count, len(labels)).T, strict=True))
    return columns


def _sd_columns(fits: Fits, compute: bool) -> Columns:
    at_hand = all(part.rows.sd.shape[-1] for part in fits.parts)
    small = all(part.entries.size <= afterwards.MAX_COVARIANCE for part in fits.parts)
    attached = all(part.bound or not afterwards.is_fitted(part) for part in fits.parts)
    return by_label(fits.sd, len(fits)) if at_hand or (compute and small and attached) else {}


def wide(fits: Fits, compute: bool = True) -> Columns:
    columns = dict(fits.typed_keys)
    add_column(columns, "status", fits.status)
    sd = _sd_columns(fits, compute)
    for label, values in by_label(fits.mode, len(fits)).items():
        add_column(columns, label, values)
        if sd:
            add_column(columns, f"{label}_sd", sd[label])
    if fits.origin.grouping and fits.origin.grouping.missing == "drop":
        add_column(columns, "dropped", fits.dropped)
    return columns


def long(one: Fits, compute: bool = True) -> Columns:
    part = one.parts[0]
    columns = {"parameter": np.array(part.entries.labels()), "mode": part.rows.mode[0]}
    if part.rows.sd.shape[-1] or (
        compute and part.bound and part.entries.size <= afterwards.MAX_COVARIANCE
    ):
        columns["sd"] = afterwards.standard_deviations(part)[0]
    return columns | {"pinned": part.rows.pinned[0]}


def as_text(heading: str, columns: Columns, most_rows: int | None = _SHOWN_ROWS) -> str:
    lines = [textwrap.fill(line, 100) for line in heading.splitlines()]
    if columns:
        frame = pd.DataFrame(columns)
        lines.append(frame.to_string(index=False, max_rows=most_rows, float_format=_NUMBER))
    return "\n".join(lines)


def as_html(heading: str, columns: Columns) -> str:
    table = pd.DataFrame(columns).to_html(index=False, max_rows=_SHOWN_ROWS, float_format=_NUMBER)
    return "".join(f"<p>{html.escape(line)}</p>" for line in heading.splitlines()) + table


def summary(counts: dict[str, int], noun: str = "fit") -> str:
    total = sum(counts.values())
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    return f"{total:,} {noun}{'s' * (total != 1)}" + (f": {listed}" if listed else "")


def summarise_fits(fits: Fits) -> str:
    tied_count = int(fits.has_tied_modes.sum())
    return summary(fits.counts()) + f"; {tied_count:,} with tied modes" * bool(tied_count)


def summarise_fit(one: Fits) -> str:
    note = " It has tied modes: another has the same density." * bool(one.has_tied_modes[0])
    return f"{one.status[0]}: {one.message[0]}{note}"


def preview_one(one: Fits) -> tuple[str, Columns]:
    columns = long(one, compute=False)
    if not columns["pinned"].any():
        del columns["pinned"]
    return summarise_fit(one), columns


def preview_many(fits: Fits) -> tuple[str, Columns]:
    if not len(fits):
        return summary({}), {}
    edge = _SHOWN_ROWS // 2 + 1
    shown = fits if len(fits) <= 2 * edge else fits[np.r_[:edge, -edge:0]]
    columns = list(wide(shown, compute=False).items())
    width = len(fits.typed_keys) + 1 + 2 * _SHOWN_SCALARS
    more = f" ({len(columns) - width:,} more columns in to_frame())" * (len(columns) > width)
    return summarise_fits(fits) + more, dict(columns[:width])
