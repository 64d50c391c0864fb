"""Running a compiled function over any number of rows, in chunks of one fixed shape."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxmap.batch.compiling import Program, Style, executables
from jaxmap.batch.hardware import in_threads, on_cpu, thread_count
from jaxmap.batch.lanes import map_rows
from jaxmap.data.arrays import aligned_empty

_CPU_CHUNK_BYTES = 4 << 20
_CPU_MOST_ROWS = 2048
_ACCELERATOR_SHARE = 256  # of its memory for one chunk's inputs; derivatives need far more
_ACCELERATOR_MOST_ROWS = 1 << 16


class Source(Protocol):
    """Data sets of one shape."""

    shared: dict[str, Any]  # what every data set has in common

    def __len__(self) -> int: ...

    def take(self, members: np.ndarray, capacity: int | None = None) -> dict[str, np.ndarray]:
        """The other entries of some data sets, stacked, with room for ``capacity`` of them."""
        ...

    def sample(self, members: np.ndarray, turn: int, fractions: np.ndarray) -> np.ndarray:
        """Values of one of the real arrays, by turns, that lie these fractions along it."""
        ...


class Shape(NamedTuple):
    """How many rows advance together, and how many a chunk holds."""

    width: int
    capacity: int


def padded(rows: np.ndarray, capacity: int) -> np.ndarray:
    """A copy with room for ``capacity`` rows. The rows past the last are never read."""
    table = aligned_empty((capacity, *rows.shape[1:]), rows.dtype)
    table[: len(rows)] = rows
    return table


def size_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def power_of_two(number: int) -> int:
    """The largest that is no more than ``number``, or one."""
    return 1 << max(int(number).bit_length() - 1, 0)


def chunk_shape(values_per_row: int, cpu_width: int, most: int | None = None) -> Shape:
    """On a CPU a chunk fits the cache. On an accelerator it has as many lanes as memory allows."""
    row_bytes = 8 * max(values_per_row, 1)
    if on_cpu():
        rows = min(_CPU_CHUNK_BYTES // row_bytes, most or _CPU_MOST_ROWS)
        return Shape(cpu_width, max(rows // cpu_width, 1) * cpu_width)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 8 << 30)
    rows = power_of_two(
        min(memory // _ACCELERATOR_SHARE // row_bytes, most or _ACCELERATOR_MOST_ROWS)
    )
    # Rows must outnumber lanes for a finished lane to have another to take.
    return Shape(rows if most else max(rows // 4, 1), rows)


def split(count: int, capacity: int, least: int) -> list[slice]:
    """Even chunks that fit, one or more for each thread if each can have ``least`` rows."""
    pieces = max(-(-count // capacity), 1)
    if count >= 2 * least:
        threads = min(thread_count(), count // least)
        pieces = -(-pieces // threads) * threads
    size = max(-(-count // pieces), 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


class RowMap:
    """``function(*inputs, data)`` for each of some data sets, compiled once for any number."""

    def __init__(self, function: Callable[..., Any], shape: Shape, style: Style) -> None:
        self.function, self.shape, self.style = function, shape, style
        self._programs: dict[Any, Callable[..., Any]] = {}

    def _on_chunk(
        self, is_fused: bool, table: Any, shared: dict[str, Any], count: jax.Array
    ) -> Any:
        def on_row(row: Any) -> Any:
            return self.function(*row[0], {**shared, **row[1]})

        return map_rows(on_row, table, count, self.shape.width, is_fused)

    def __call__(self, source: Source, members: np.ndarray, *inputs: np.ndarray) -> Any:
        capacity = self.shape.capacity

        def arguments(chunk: slice) -> tuple[Any, ...]:
            rows = [padded(a[chunk], capacity) for a in inputs]
            table = rows, source.take(members[chunk], capacity)
            return table, source.shared, np.int64(chunk.stop - chunk.start)

        def run(chunk: slice) -> Any:
            results = self._programs[key](*arguments(chunk))
            return jax.tree.map(lambda a: np.array(a)[: chunk.stop - chunk.start], results)

        chunks = split(len(members), capacity, capacity)
        key = tuple((a.shape[1:], a.dtype) for a in inputs)
        if key not in self._programs:
            with jax.enable_x64():
                program = Program(self._on_chunk, arguments(chunks[0]), self.style)
                (self._programs[key],) = executables(program)
        return joined(in_threads(run, chunks))
