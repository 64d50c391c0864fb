"""Giving a stored result its model and data again."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmap.data.batch import Collection
from jaxmap.data.collect import collect_many, collect_one
from jaxmap.data.fingerprint import fingerprint
from jaxmap.data.segments import Segments, is_large_parquet
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import Bound, Outliner
from jaxmap.fitting.model_check import add_signatures, find_mismatch
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part
from jaxmap.fitting.results import Fits
from jaxmap.fitting.stacking import bind_all
from jaxmap.model.snapshot import ModelSnapshot


def attach(
    fits: Fits,
    model: Any,
    data: Any,
    *,
    shared: Any = None,
    per_group: Any = None,
    coordinates: Any = None,
    **reading: Any,
) -> None:
    origin, outliner = fits.origin, Outliner(model)
    options = origin.options
    if options.coordinates is None:
        if coordinates is None:
            raise ModelError(
                "This result was fitted in coordinates given as functions, which are not stored. "
                "Pass them again, as attach(model, data, coordinates=...)."
            )
        options = replace(options, coordinates=coordinates)
    text_format = replace(origin.text_format, **reading)
    with jax.enable_x64():
        found = []
        if origin.grouping is None:
            collection = collect_one(data, outliner, origin.levels, text_format)
        else:
            inputs = data, shared, per_group, origin.grouping, outliner
            collection = collect_many(*inputs, origin.levels, text_format)
            if is_large_parquet(data, origin.grouping):
                found.append(Segments(*inputs, text_format).fingerprint())
    if origin.fingerprint() not in [*found, fingerprint(collection)]:
        raise ModelError("This is not the data that the result was fitted to.")
    # A result that is still bound has no signatures yet, and its own model supplies them.
    signed = list(map(add_signatures, fits.parts))
    parts = StackIndex.build(outliner.model, collection, options).bind_parts(signed, fits.index)
    if mismatch := next(filter(None, map(find_mismatch, parts)), None):
        raise ModelError(
            f"This is not the model that the result was fitted with: for fit {mismatch.position}, "
            f"{mismatch.reason}. Attach the original model, or fit again with this one."
        )
    fits.origin = replace(origin, options=options)
    _replace_parts(fits, parts)
    vars(fits).pop("derived", None)  # a model with the same density may define other quantities


def bind(fits: Fits, model: ModelSnapshot, collection: Collection) -> None:
    """Tie each part to its stack of the collection that it was fitted to."""
    stacks = StackIndex.build(model, collection, fits.origin.options)
    _replace_parts(fits, stacks.bind_parts(fits.parts, fits.index))


def _replace_parts(fits: Fits, parts: list[Part]) -> None:
    fits.parts = parts
    vars(fits).pop("whereabouts", None)


class StackIndex:
    """For each data set of a collection, its bound stack and its member there."""

    def __init__(self, count: int, stacks: list[tuple[np.ndarray, Bound]]) -> None:
        """``stacks`` pairs each bound stack with the positions of its members."""
        self.bounds = [bound for _, bound in stacks]
        self.stack_of, self.member_of = np.full((2, count), -1)
        for number, (positions, bound) in enumerate(stacks):
            self.stack_of[positions], self.member_of[positions] = number, bound.everyone

    @staticmethod
    def build(model: ModelSnapshot, collection: Collection, options: Options) -> StackIndex:
        bounds = bind_all(model, collection.batches, options)
        pairs = zip(collection.positions(), bounds, strict=True)
        stacks = [(at[bound.stack.members], bound) for at, some in pairs for bound in some]
        return StackIndex(len(collection), stacks)

    def bind_parts(self, parts: list[Part], index: np.ndarray | None = None) -> list[Part]:
        """The parts, split by stack and bound. ``index`` maps their positions to the data sets."""
        pieces = []
        for part in parts:
            data_sets = part.rows.position if index is None else index[part.rows.position]
            for number in np.unique(self.stack_of[data_sets]):
                rows = np.flatnonzero(self.stack_of[data_sets] == number)
                piece = part.select(rows, part.rows.position[rows])
                piece.rows.member = self.member_of[data_sets[rows]]
                piece.bound = self.bounds[number] if number >= 0 else None
                pieces.append(piece)
        return pieces
