"""Whether a model can be given padded data sets, and leaving the padded rows out of its terms."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.data.batch import ROW_COUNT
from jaxmap.errors import ModelError
from jaxmap.model.model import Run, Site, Values
from jaxmap.model.program import ModelProgram
from jaxmap.model.snapshot import ModelSnapshot, cached
from jaxmap.model.terms import LIKELIHOOD, log_terms
from jaxmap.model.tracing import LIBRARIES
from jaxmap.tracing.comparisons import detect_comparison
from jaxmap.tracing.padding import adds_only_repeats, find_padding_effect
from jaxmap.tracing.program import TracedFunction, trace_once
from jaxmap.tracing.walker import get_shape

# A model that never compares its row count in Python is one formula in that count. Agreement at
# this many counts, the extremes among them, identifies it, and each costs a trace of 20 to 50 ms.
_IDENTIFYING_LENGTH_COUNT = 12


class CannotPad(ModelError):
    """The model would see the padding. The message gives the reason as a clause."""


class _Proof(NamedTuple):
    digest: bytes  # of the unpadded program
    cause: str  # empty if padding is safe


def drop_row_count(data: Values) -> Values:
    return {name: value for name, value in data.items() if name != ROW_COUNT}


def resize_rows(arrays: Values, row_names: tuple[str, ...], row_count: int) -> Values:
    return arrays | {
        name: jax.ShapeDtypeStruct((row_count, *arrays[name].shape[1:]), arrays[name].dtype)
        for name in row_names
    }


def read_terms(run: Run) -> Values:
    return log_terms(run, prior=True)


@dataclass(frozen=True)
class Padding:
    """Padding the arrays ``row_names``, as ``read(run)`` sees it. That gives a dict of arrays."""

    model: ModelSnapshot
    row_names: tuple[str, ...]
    read: Callable[[Run], Values] = read_terms

    def find_row_axes(self, program: ModelProgram) -> dict[str, int]:
        """For each result with an entry per row, the axis that grows when the data gains a row."""

        def compute_axes() -> dict[str, int]:
            self.model.check_unchanged()
            longer = self._resize(program, self._count_rows(program) + 1)
            shapes, longer_shapes = (_measure_results(self._trace(p)) for p in (program, longer))
            if shapes.keys() != longer_shapes.keys():
                raise CannotPad("its terms change with the number of rows")
            axes = {}
            for name, shape in shapes.items():
                growth = [b - a for a, b in zip(shape, longer_shapes[name], strict=False)]
                if sorted(filter(None, growth)) not in ([], [1]):
                    raise CannotPad(f"{name} does not have one entry per row")
                if any(growth):
                    axes[name] = growth.index(1)
            if not axes and self.read is read_terms:
                raise CannotPad(self._explain_missing_rows(program, shapes))
            return axes

        return cached(self.model, ("axes", program.digest, self.row_names, self.read), compute_axes)

    def find_unsafe_length(self, programs: dict[int, ModelProgram]) -> tuple[int, str]:
        """The length up to which data sets must not be padded, and why; zero if all may be.

        ``programs`` gives, for each length that occurs, the program of its padded length.
        """
        self.model.check_unchanged()
        for program in set(programs.values()):
            self.find_row_axes(program)
        shorter = {n: p for n, p in sorted(programs.items())[::-1] if n < self._count_rows(p)}
        unproven, lowest_proven = max(programs), None
        for length in (lengths := self._choose_lengths(shorter)):
            if cause := self._get_proof(shorter[length], length).cause:
                break
            unproven, lowest_proven = length - 1, length
        else:
            unproven, cause = 0, ""
        # A stored proof is out of date if a threshold on the row count has moved since.
        if lowest_proven is not None:
            program = shorter[lowest_proven]
            digest = self._get_proof(program, lowest_proven).digest
            if digest != self._resize(program, lowest_proven).digest:
                for program in shorter.values():
                    program.padding_proofs.clear()
                if any(self._get_proof(shorter[n], n).cause for n in lengths if n > unproven):
                    return self.find_unsafe_length(programs)
        return unproven, cause

    def adds_only_repeats(self, program: ModelProgram, length: int) -> bool:
        """Whether padding a data set of this length only repeats terms that it already has."""

        def compare() -> bool:
            return adds_only_repeats(
                self._trace(self._resize(program, length)), self._trace(program)
            )

        return cached(self.model, ("repeats", program.digest, self.row_names, self.read), compare)

    def _choose_lengths(self, programs: dict[int, ModelProgram]) -> list[int]:
        lengths = list(programs)
        if len(lengths) <= _IDENTIFYING_LENGTH_COUNT:
            return lengths
        longest = programs[lengths[0]]
        retrace = partial(self._resize, longest, lengths[0])
        key = "comparison", longest.digest
        if cached(self.model, key, lambda: detect_comparison(retrace, LIBRARIES)):
            return lengths
        positions = np.linspace(1, len(lengths) - 1, _IDENTIFYING_LENGTH_COUNT - 1).astype(int)
        shortest_by_program = {program: length for length, program in programs.items()}
        chosen = {lengths[0], *(lengths[at] for at in positions), *shortest_by_program.values()}
        return sorted(chosen, reverse=True)

    def _get_proof(self, padded: ModelProgram, length: int) -> _Proof:
        key = self.row_names, self.read, length
        if key not in padded.padding_proofs:
            try:
                exact = self._resize(padded, length)
                padded.padding_proofs[key] = _Proof(exact.digest, self._find_effect(exact, padded))
            except CannotPad as error:
                padded.padding_proofs[key] = _Proof(b"", str(error))
        return padded.padding_proofs[key]

    def _find_effect(self, exact: ModelProgram, padded: ModelProgram) -> str:
        excess, axes = (
            self._count_rows(padded) - self._count_rows(exact),
            self.find_row_axes(padded),
        )
        traces = self._trace(exact), self._trace(padded)
        kept_shapes = {
            name: tuple(max(n - excess * (a == axes.get(name)), 0) for a, n in enumerate(shape))
            for name, shape in _measure_results(traces[1]).items()
        }
        if kept_shapes != _measure_results(traces[0]):
            return "its terms do not have one entry per row"
        return find_padding_effect(*traces) or ""

    def _count_rows(self, program: ModelProgram) -> int:
        return program.arrays[self.row_names[0]].shape[0]

    def _resize(self, program: ModelProgram, row_count: int) -> ModelProgram:
        arrays = resize_rows(program.arrays, self.row_names, row_count)
        resized = ModelProgram(self.model.source, program.static, arrays, program.float_names)
        if resized.entries != program.entries:
            raise CannotPad("its parameters change with the number of rows")
        if resized.arrays.keys() != program.arrays.keys():
            raise CannotPad("it reads other data as the number of rows changes")
        return resized

    def _trace(self, program: ModelProgram) -> TracedFunction:
        """The bounds of the supports and the results, as a function of the parameters and data."""

        def run(params: list[jax.Array], data: Values) -> Any:
            values, bounds = dict(zip(program.entries.shapes, params, strict=True)), {}

            def supply(site: Site) -> jax.Array:
                with suppress(NotImplementedError):  # a constraint that is not a pytree
                    bounds[site.name] = jax.tree.leaves(site.support)
                return values[site.name]

            return bounds, self.read(program.run(supply, data))

        return trace_once(run, program.parameter_types, program.arrays)

    def _explain_missing_rows(self, program: ModelProgram, shapes: dict[str, Any]) -> str:
        lengths = [shape[:1] for name, shape in shapes.items() if name.startswith(LIKELIHOOD)]
        others = [
            n for n, array in program.arrays.items() if array.ndim and array.shape[:1] in lengths
        ]
        if not (others := [name for name in others if name not in self.row_names]):
            return (
                "it returns a sum, not jm.Terms(prior, likelihood) with a likelihood entry per row"
            )
        return (
            f"{list(self.row_names)} were taken as the rows, but its likelihood has one entry per "
            f"item of {others}, which rows={others} would pad"
        )


def _measure_results(traced: TracedFunction) -> dict[str, tuple[int, ...]]:
    return {
        name: get_shape(atoms[0]) if (atoms := traced.get_atoms(value)) else np.shape(value)
        for name, value in traced.result[1].items()
    }


def without_padding(terms: Values, axes: dict[str, int], excess: jax.Array) -> Values:
    """Zero the last ``excess`` rows. Counting from the end suits terms that skip the first rows."""
    masked = dict(terms)
    for name, axis in axes.items():
        term = terms[name]
        row = jax.lax.broadcasted_iota(int, term.shape, axis)
        masked[name] = jnp.where(row < term.shape[axis] - excess, term, 0.0)
    return masked
