"""Summarising the tiles of some fits, and joining them again into each fit's quantities."""

from collections.abc import Iterator

import numpy as np

from jaxmap.data.batch import Stack
from jaxmap.data.rows import members_with_nan
from jaxmap.fitting.validity import describe_fault
from jaxmap.model.model import Values
from jaxmap.model.snapshot import ModelSnapshot, cached
from jaxmap.posterior.prediction.evaluation import CALL_VALUES, Evaluator, Summary, Tiles
from jaxmap.posterior.prediction.tiles import Tiling
from jaxmap.posterior.report import blocks

_BLOCK_VALUES = 2 * CALL_VALUES  # so that two cores each have a call to make


class Assembly:
    """The results for one tiling, whose data sets belong to the ``rows`` of a part."""

    def __init__(
        self,
        model: ModelSnapshot,
        tiling: Tiling,
        rows: np.ndarray,
        original_rows: np.ndarray | None,
        draw_count: int,
    ) -> None:
        self.tiling, self.rows, self.original_rows = tiling, rows, original_rows
        program, has_nan = tiling.program, bool(members_with_nan(tiling.batch).any())
        key = Evaluator, program.digest, tuple(sorted(tiling.shared)), draw_count, has_nan
        self.evaluator = cached(model, key, lambda: Evaluator(program, draw_count, has_nan))
        self.summaries = np.empty((len(Summary._fields), len(tiling), self.evaluator.outputs.size))
        self.fault_codes = np.zeros(len(tiling), int)

    def summarise(
        self,
        rows: np.ndarray,
        modes: np.ndarray,
        draws: np.ndarray,
        level: float,
        rng: np.random.Generator,
    ) -> None:
        """Evaluate the tiles that belong to the sorted ``rows``, which have these draws."""
        owner_rows = self.rows[self.tiling.owners]
        values_per_tile = max(self.evaluator.values_per_call, draws[0].size)
        for tiles in blocks(
            np.flatnonzero(np.isin(owner_rows, rows)), values_per_tile, _BLOCK_VALUES
        ):
            index, seeds = (
                np.searchsorted(rows, owner_rows[tiles]),
                rng.integers(2**62, size=len(tiles)),
            )
            # The evaluator never asks its source for a sample of values.
            self.summaries[:, tiles], self.fault_codes[tiles] = self.evaluator.summarise(
                self.tiling,  # type: ignore[arg-type]
                Tiles(tiles, modes[index], draws[index], seeds),
                level,
            )

    def explain_faults(self) -> tuple[np.ndarray, list[str]]:
        """The rows whose data spoils a quantity, and the first cause in each."""
        tiling, faulty = self.tiling, np.flatnonzero(self.fault_codes)
        owners, first = np.unique(tiling.owners[faulty], return_index=True)
        stack = Stack(tiling.batch, tiling.members, tiling.tile_rows, is_padded=False)
        names, tiles = list(tiling.program.arrays), faulty[first]
        causes = zip(
            self.fault_codes[tiles].tolist(), owners, tiling.get_starts(tiles), strict=True
        )
        return self.rows[owners], [
            describe_fault(code, names, stack, owner, start) for code, owner, start in causes
        ]

    def collect(self) -> Iterator[tuple[np.ndarray, Values]]:
        """Groups of rows with the same shapes, and their quantities by field and row."""
        tiling, by_name = self.tiling, self.evaluator.outputs.split(self.summaries)
        dropped = tiling.batch.dropped[tiling.members] * (self.original_rows is not None)
        sizes, group = np.unique([tiling.lengths, dropped], axis=1, return_inverse=True)
        for number, (length, dropped_count) in enumerate(sizes.T.tolist()):
            owners = np.flatnonzero(group == number)
            tiles = tiling.first_tiles[owners, None] + np.arange(tiling.tile_counts[owners[0]])
            quantities = {}
            for name, values in by_name.items():
                if (axis := tiling.row_axes.get(name)) is None:
                    quantities[name] = values[:, tiles[:, 0]]
                    continue
                # By field, fit, row and the quantity's other axes. A lag leaves fewer rows.
                joined = np.moveaxis(values[:, tiles], 3 + axis, 3)
                row_count = max(length + joined.shape[3] - tiling.tile_rows, 0)
                shape = *joined.shape[:2], joined.shape[2] * joined.shape[3], *joined.shape[4:]
                joined = joined.reshape(shape)[:, :, :row_count]
                if row_count == length:
                    joined = self._restore_order(joined, owners, length + dropped_count)
                quantities[name] = np.moveaxis(joined, 2, 2 + axis)
            yield self.rows[owners], quantities

    def _restore_order(self, values: np.ndarray, owners: np.ndarray, row_count: int) -> np.ndarray:
        """Put rows back where the caller's frame had them, with NaN for those that were dropped."""
        if self.original_rows is None:
            return values
        first = self.tiling.batch.first[self.tiling.members[owners]]
        destinations = self.original_rows[first[:, None] + np.arange(values.shape[2])]
        restored = np.full((*values.shape[:2], row_count, *values.shape[3:]), np.nan)
        restored[:, np.arange(len(owners))[:, None], destinations] = values
        return restored
