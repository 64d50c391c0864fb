"""Serving data sets of any length to a few compiled shapes, where that provably changes nothing.

A short data set is padded to a tile by repeating its last row. A long one is cut into several
tiles, so that memory does not grow with the product of its rows and the draws.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from jaxmap.batch.chunks import padded, power_of_two
from jaxmap.data.batch import Batch, Stack
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import get_stack_program
from jaxmap.fitting.stacking import padded_lengths
from jaxmap.model.model import Values
from jaxmap.model.padding import Padding, resize_rows
from jaxmap.model.program import ModelProgram
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.posterior.prediction.evaluation import CALL_VALUES, measure_outputs
from jaxmap.posterior.prediction.model import get_laws, read_laws
from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.numbering import Numbering
from jaxmap.tracing.symbols import Symbols, create_symbols, encode_numbers
from jaxmap.tracing.walker import get_shape

_NEGLIGIBLE_VALUES = 20_000_000  # drawing this many takes about as long as one compile
_MIN_TILE_ROWS = 256  # the proof costs as much for a small tile as for a large one


@dataclass
class Tiling:
    """Some data sets of a batch, as tiles of ``tile_rows`` rows of the arrays ``row_names``.

    It is a source of data for the engine, whose members are the tiles.
    """

    program: ModelProgram
    batch: Batch
    members: np.ndarray
    lengths: np.ndarray
    row_names: tuple[str, ...]
    tile_rows: int
    row_axes: dict[str, int]  # of the quantities that have one

    def __post_init__(self) -> None:
        self.tile_counts = np.maximum(-(-self.lengths // max(self.tile_rows, 1)), 1)
        self.first_tiles = np.cumsum(self.tile_counts) - self.tile_counts
        self.owners = np.arange(len(self.members)).repeat(self.tile_counts)
        self.shared = {
            name: array
            for name, array in self.batch.shared.items()
            if name in self.program.arrays and name not in self.row_names
        }

    def __len__(self) -> int:
        return len(self.owners)

    def get_starts(self, tiles: np.ndarray) -> np.ndarray:
        """Each tile's first row within its data set."""
        return (tiles - self.first_tiles[self.owners[tiles]]) * self.tile_rows

    def take(self, tiles: np.ndarray, capacity: int | None = None) -> dict[str, np.ndarray]:
        batch, owners = self.batch, self.owners[tiles]
        members = self.members[owners]
        rows = self.get_starts(tiles)[:, None] + np.arange(self.tile_rows * bool(self.row_names))
        rows = np.minimum(rows, self.lengths[owners, None] - 1)

        def take_array(name: str) -> np.ndarray:
            if name in batch.columns:
                return batch.columns[name][batch.first[members, None] + rows]
            if name in batch.shared:
                return batch.shared[name][rows]
            return batch.own[name][(members[:, None], rows) if name in self.row_names else members]

        names = self.program.arrays.keys() - self.shared.keys()
        return {name: padded(take_array(name), capacity or len(tiles)) for name in names}


def plan_tilings(
    model: ModelSnapshot, batch: Batch, members: np.ndarray, draw_count: int, needs_row_axes: bool
) -> Iterator[tuple[np.ndarray, Tiling]]:
    """Tilings that together hold each of ``members`` once, with their indices in ``members``."""
    if not len(members):
        return
    lengths = batch.length[members]
    stack = Stack(batch, members[[lengths.argmax()]], int(lengths.max()), is_padded=False)
    longest = get_stack_program(model, stack)
    shapes = {name: array.shape for name, array in longest.arrays.items() if array.ndim}
    row_names = tuple(name for name in shapes if name in batch.columns)
    if not row_names:
        lengths = np.full(len(members), max((shape[0] for shape in shapes.values()), default=0))
    if np.ptp(lengths) == 0 and lengths[0] > _MIN_TILE_ROWS:
        # A dict does not say which arrays are its rows. A wrong guess only fails the proof.
        row_names = tuple(name for name, shape in shapes.items() if shape[0] == lengths[0])
    planner = _Planner(model, longest, row_names)
    tile_rows = planner.choose_tile_rows(lengths, draw_count)
    for size in np.unique(tile_rows).tolist():
        indices = np.flatnonzero(tile_rows == size)
        is_resized = np.any(lengths[indices] != size)
        axes = planner.find_row_axes(size) if row_names and (needs_row_axes or is_resized) else {}
        program, chosen = planner.get_program(size), members[indices]
        yield indices, Tiling(program, batch, chosen, lengths[indices], row_names, size, axes)


class _Planner:
    def __init__(
        self, model: ModelSnapshot, longest: ModelProgram, row_names: tuple[str, ...]
    ) -> None:
        self.model, self.longest, self.row_names = model, longest, row_names
        self.padding = Padding(model, row_names, read_laws)

    def get_program(self, row_count: int) -> ModelProgram:
        arrays = resize_rows(self.longest.arrays, self.row_names, row_count)
        return self.model.get_program(self.longest.static, arrays)

    def find_row_axes(self, row_count: int) -> dict[str, int]:
        with suppress(ModelError):
            return self.padding.find_row_axes(self.get_program(row_count))
        return {}

    def choose_tile_rows(self, lengths: np.ndarray, draw_count: int) -> np.ndarray:
        """For each data set, the rows of its tiles: its own length where no other is safe."""
        tile_rows = lengths.copy()
        if not self.row_names or not lengths.any():
            return tile_rows
        values_per_row = draw_count * max(measure_outputs(self.longest).size / lengths.max(), 1)
        max_rows = max(power_of_two(int(CALL_VALUES / values_per_row)), _MIN_TILE_ROWS)
        is_long = (lengths * values_per_row > _NEGLIGIBLE_VALUES) & (lengths > max_rows)
        for length in np.unique(lengths[is_long]).tolist():
            with suppress(ModelError):  # the model may fail with any other number of rows
                if self._can_split(length, max_rows):
                    tile_rows[lengths == length] = max_rows

        is_paddable = (tile_rows == lengths) & (lengths > 0)
        if len(distinct := np.unique(lengths[is_paddable])) > 1:
            sizes = padded_lengths(lengths[is_paddable], int(_NEGLIGIBLE_VALUES / values_per_row))
            with suppress(ModelError):
                programs = {
                    int(n): self.get_program(int(sizes[np.searchsorted(sizes, n)]))
                    for n in distinct
                }
                is_paddable &= lengths > self.padding.find_unsafe_length(programs)[0]
                tile_rows[is_paddable] = sizes[np.searchsorted(sizes, lengths[is_paddable])]
        return tile_rows

    def _can_split(self, length: int, tile_rows: int) -> bool:
        """Whether every tile computes, symbolically, just what the whole does for its rows."""
        whole, tile = self.get_program(length), self.get_program(tile_rows)
        axes = self.padding.find_row_axes(tile)
        if (
            get_laws(whole).keys() != get_laws(tile).keys()
            or whole.arrays.keys() != tile.arrays.keys()
        ):
            return False
        names = [*whole.entries.shapes, *whole.arrays]
        inputs = [create_symbols(i, get_shape(v)) for i, v in enumerate(whole.traced.jaxpr.invars)]
        is_row = [
            i >= len(whole.entries.shapes) and n in self.row_names for i, n in enumerate(names)
        ]
        expected = _number_laws(whole, inputs)
        if any(expected[name].shape[axis] != length for name, axis in axes.items()):
            return False
        for start in range(0, length, tile_rows):
            rows = np.minimum(start + np.arange(tile_rows), length - 1)
            tile_inputs = [x[rows] if flag else x for x, flag in zip(inputs, is_row, strict=True)]
            for name, actual in _number_laws(tile, tile_inputs).items():
                part = expected[name].take(rows, axes[name]) if name in axes else expected[name]
                if not np.array_equal(actual, part):
                    return False
        return True


def _number_laws(program: ModelProgram, inputs: list[Symbols]) -> Values:
    traced, laws = program.traced, get_laws(program)
    with np.errstate(all="ignore"):
        jaxpr = select_outputs(traced.jaxpr, traced.get_atoms(laws))
        symbols = iter(Numbering(unroll=False).run(jaxpr, inputs))
    return {
        name: next(symbols) if traced.get_atoms(law) else encode_numbers(law)
        for name, law in laws.items()
    }
