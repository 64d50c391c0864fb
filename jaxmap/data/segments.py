"""A Parquet file too large to hold, served as segments of whole groups in the order of their keys.

One pass samples the keys, to choose where the segments meet. A second deals the rows, in whatever
order they lie, into a temporary file for each segment. Only one segment is ever in memory.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xxhash

from jaxmap.data.arrays import Needs, Values
from jaxmap.data.batch import Collection
from jaxmap.data.collect import collect_many, load_table
from jaxmap.data.columns import ROW_NUMBER, Columns
from jaxmap.data.fingerprint import fingerprint
from jaxmap.data.frames import groups
from jaxmap.data.grouping import Grouping
from jaxmap.data.keys import encode_levels
from jaxmap.data.values import get_first_cells
from jaxmap.errors import ModelError
from jaxmap.files.arrow import get_value_type, holds_unordered_text, is_ordered
from jaxmap.files.columns import type_order
from jaxmap.files.options import TextFormat
from jaxmap.files.parquet import normalise_column, open_parquet

SEGMENT_ROWS = 1_000_000
_MOST_SEGMENTS = 200  # each is an open file while the rows are dealt, and macOS allows 256
_BATCH_ROWS = 1 << 17
_SAMPLED_ROWS = 1 << 16
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in step with no period


def is_large_parquet(data: Any, grouping: Grouping) -> bool:
    if not (
        grouping.by and isinstance(data, str | Path) and str(data).lower().endswith(".parquet")
    ):
        return False
    try:
        return _count_rows(Path(data)) > SEGMENT_ROWS
    except OSError, pa.ArrowException:
        return False  # reading it in the usual way will say why


def _count_rows(path: Path) -> int:
    with open_parquet(path) as file:
        return file.metadata.num_rows


@dataclass
class _Survey:
    """What only a pass over the whole file can show."""

    sample: pa.Table  # of the keys
    dictionaries: dict[str, pa.Array]  # the levels of the categorical keys and the coded columns
    order_text: pd.Series | None  # the distinct values of an order column of text, by first row


class Segments:
    def __init__(
        self,
        path: Any,
        shared: Any,
        per_group: Any,
        grouping: Grouping,
        needs: Needs,
        text_format: TextFormat | None = None,
    ) -> None:
        self.path, self.needs, self.text_format = Path(path), needs, text_format or TextFormat()
        self.shared, self.grouping = shared, grouping
        self.per_group = load_table(per_group, Grouping(grouping.by), text_format)
        self.first_rows = next(self._read_batches(None))
        self.row_count = _count_rows(self.path)
        grouping.get_row_count(self.row_count)  # refuses a window that no group could fill
        table, self.schema = Columns(self.first_rows), self.first_rows.schema
        self.by = tuple(table.require(name, "by") for name in grouping.by)
        self.order = grouping.order and table.require(grouping.order, "order")
        # Each segment needs all the categories of these, since they give the order of the keys.
        self.categorical = [n for n in self.by if pa.types.is_dictionary(self._get_type(n))]
        if self.order and is_ordered(self._get_type(self.order)):
            self.categorical.append(self.order)
        # The first rows show which columns the model reads.
        self.head = self._collect_head(self.first_rows)

    def _get_type(self, name: str) -> pa.DataType:
        return self.schema.field(name).type

    def _collect_head(self, table: pa.Table) -> Collection:
        return self._collect(table, replace(self.grouping, order=None, missing="invalid"), None)

    def _collect(self, table: pa.Table, grouping: Grouping, levels: Values | None) -> Collection:
        return collect_many(
            table, self.shared, self.per_group, grouping, self.needs, levels, self.text_format
        )

    def _read_batches(self, columns: list[str] | None) -> Iterator[pa.Table]:
        start = 0
        try:
            with open_parquet(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                names = columns and list(dict.fromkeys(columns))
                for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                    arrays = map(normalise_column, batch.columns, batch.schema, strict=True)
                    numbers = start + np.arange(len(batch))
                    yield pa.table([*arrays, numbers], [*batch.schema.names, ROW_NUMBER])
                    start += len(batch)
        except (OSError, pa.ArrowException) as error:
            raise ModelError(f"Cannot read {self.path}: {error}") from error

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(fingerprint(self.head).encode())
        if self.per_group is not None:
            extra = Columns(self.per_group)
            for name in (*self.by, *sorted(self.head.batches[0].own)):
                values = extra.arrow(extra.require(name, "per_group"), mixed_as_text=True)
                digest.update(repr(values.to_pylist()).encode())
        if self.text_format != TextFormat():
            digest.update(repr((self.text_format.decimal, self.text_format.dayfirst)).encode())
        with self.path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Collection]:
        coded = [source for name, source in self.head.sources.items() if name in self.head.levels]
        survey = self._survey([*self.categorical, *coded])
        # With every level in its dictionaries, the head is coded as the whole file would be.
        head = self._attach_levels(_encode(self.first_rows, survey, coded), survey, coded)
        levels = self._collect_head(head).levels
        with ExitStack() as stack:
            try:
                bounds = self._choose_bounds(survey)
                # These have no names, so that a killed run leaves nothing behind.
                files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(len(bounds))]
                self._deal(files, bounds, survey)
            except OSError as error:
                raise ModelError(
                    f"Cannot spread {self.path} over temporary files: {error}. Set TMPDIR to a "
                    "folder with room."
                ) from error
            for file in files:
                yield self._collect(self._read_segment(file, survey), self.grouping, levels)

    def _survey(self, coded: list[str]) -> _Survey:
        chosen = np.unique((np.arange(_SAMPLED_ROWS) * _GOLDEN % 1 * self.row_count).astype(int))
        order = (
            [self.order] if self.order and holds_unordered_text(self._get_type(self.order)) else []
        )
        samples, dictionaries, order_text = [], dict[str, pa.Array](), None
        for table in self._read_batches([*self.by, *coded, *order]):
            columns, start = Columns(table), table[ROW_NUMBER][0].as_py()
            for name in (*self.by, *order):
                missing = table[name].is_null(nan_is_null=True)
                columns.refuse_missing(name, missing.to_numpy())
            low, high = np.searchsorted(chosen, [start, start + len(table)])
            sample = table.select(self.by).take(chosen[low:high] - start)
            samples.append(_decode_dictionaries(sample))
            for name in coded:
                levels = encode_levels(columns.arrow(name), sort=False)[1]
                both = pa.concat_arrays([dictionaries.get(name, levels[:0]), levels])
                is_categorical = pa.types.is_dictionary(self._get_type(name))
                dictionaries[name] = encode_levels(both, sort=not is_categorical)[1]
            for name in order:
                encoded = encode_levels(columns.arrow(name), sort=False)
                text = get_first_cells(*encoded, name, columns.get_row_numbers())[0]
                order_text = pd.concat([order_text, text]).drop_duplicates()
        return _Survey(pa.concat_tables(samples), dictionaries, order_text)

    def _choose_bounds(self, survey: _Survey) -> pa.Table:
        """The first key of each segment."""
        sample = _encode(survey.sample, survey, [n for n in self.by if n in self.categorical])
        group = groups(Columns(sample), self.by)[0]
        count = min(-(-self.row_count // SEGMENT_ROWS), _MOST_SEGMENTS)
        firsts = np.argsort(group)[np.arange(count) * len(group) // count]
        return sample.take(firsts[np.unique(group[firsts], return_index=True)[1]])

    def _parse_order(self, text: pd.Series) -> pd.Series:
        """What each text in the order column means. It may take all to tell day from month."""
        try:
            return type_order(text, self.text_format).set_axis(text).rename(text.name)
        except ModelError as error:
            raise ModelError(f"Cannot read {self.path}: {error}") from error

    def _deal(self, files: Sequence[IO[bytes]], bounds: pa.Table, survey: _Survey) -> None:
        sources = [c for source in self.head.sources.values() for c in np.atleast_1d(source)]
        names = [*self.by, *map(str, sources), *filter(None, [self.order])]
        times = None if survey.order_text is None else self._parse_order(survey.order_text)
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with ExitStack() as stack:
            writers: list[Any] = []
            for table in self._read_batches(names):
                # A dictionary would be written whole with each slice of the rows.
                table = _decode_dictionaries(_encode(table, survey, self.categorical))
                if times is not None:
                    table = _replace_order(table, times)
                writers = writers or [
                    stack.enter_context(pa.ipc.new_stream(file, table.schema, options=options))
                    for file in files
                ]
                keys = pa.concat_tables([bounds, table.select(self.by)])
                starts, group = np.split(groups(Columns(keys), self.by)[0], [len(bounds)])
                segment = np.searchsorted(starts[1:], group, "right").astype(np.int16)
                table = table.take(np.argsort(segment, kind="stable"))
                counts = np.bincount(segment)
                for number, end in enumerate(np.cumsum(counts)):
                    if counts[number]:
                        writers[number].write_table(table[end - counts[number] : end])

    def _read_segment(self, file: IO[bytes], survey: _Survey) -> pa.Table:
        pa.default_memory_pool().release_unused()  # or Arrow keeps what earlier segments used
        with file:
            file.seek(0)
            table = pa.ipc.open_stream(file).read_all()
        return self._attach_levels(table, survey, self.categorical)

    def _attach_levels(self, table: pa.Table, survey: _Survey, names: list[str]) -> pa.Table:
        """Make categoricals of the columns that ``_encode`` left as codes."""
        for name in dict.fromkeys(names):
            column = pa.DictionaryArray.from_arrays(
                table[name].combine_chunks(),
                survey.dictionaries[name],
                ordered=is_ordered(self._get_type(name)),
            )
            table = _replace_column(table, name, column)
        return table


def _replace_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, column)


def _encode(table: pa.Table, survey: _Survey, names: list[str]) -> pa.Table:
    """With these columns as codes into the dictionaries of the whole file."""
    for name in dict.fromkeys(names):
        codes, levels = encode_levels(table[name].combine_chunks(), sort=False)
        dictionary = survey.dictionaries[name]
        in_file = encode_levels(pa.concat_arrays([dictionary, levels]), sort=False)[0]
        column = pa.array(in_file[len(dictionary) :]).take(pa.array(codes, mask=codes < 0))
        table = _replace_column(table, name, column)
    return table


def _decode_dictionaries(table: pa.Table) -> pa.Table:
    return table.cast(pa.schema({field.name: get_value_type(field.type) for field in table.schema}))


def _replace_order(table: pa.Table, times: pd.Series) -> pa.Table:
    codes, text = encode_levels(table[str(times.name)].combine_chunks(), sort=False)
    return _replace_column(
        table, str(times.name), pa.array(times.loc[text.to_pandas()]).take(codes)
    )
