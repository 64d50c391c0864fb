"""The mean and the limits of each quantity over the draws, in bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.batch.chunks import RowMap, Shape, Source, power_of_two
from jaxmap.batch.compiling import Style
from jaxmap.model.layout import Entries
from jaxmap.model.model import Values
from jaxmap.model.program import TRACING, ModelProgram
from jaxmap.posterior.prediction.model import Outputs, find_dependence, get_laws
from jaxmap.tracing import faults
from jaxmap.tracing.cost import measure_largest_array
from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.walker import get_shape

CALL_VALUES = 1 << 21  # of one array in one call of a program, which holds a few of them

_CHUNK_VALUES, _MAX_CHUNK_FITS = 1 << 20, 256  # small predictions share a call up to these
_BUFFER_VALUES = 3 << 24  # 400 MB of order statistics; more outputs take several passes


class Summary(NamedTuple):
    """By data set and scalar."""

    at_mode: np.ndarray
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Tiles(NamedTuple):
    """Some members of a source of data, each with its fit's mode and draws, and a seed."""

    members: np.ndarray
    modes: np.ndarray
    draws: np.ndarray
    seeds: np.ndarray


class _Block(NamedTuple):
    """What the program gives for one block of draws."""

    values: np.ndarray  # by scalar and draw
    total: np.ndarray  # of the means
    at_mode: np.ndarray
    fault_codes: np.ndarray


def measure_outputs(program: ModelProgram) -> Entries:
    """The quantities' shapes, laid end to end."""
    traced = program.traced
    return Entries(
        {
            name: get_shape(atoms[0]) if (atoms := traced.get_atoms(value)) else np.shape(value)
            for name, (_, value) in traced.result.derived.items()
        }
    )


class Evaluator:
    """A prediction's program, compiled for one number of draws."""

    def __init__(self, program: ModelProgram, draw_count: int, has_nan: bool) -> None:
        self.program, self.draw_count = program, draw_count
        self.outputs, traced = measure_outputs(program), program.traced
        *parameter_shapes, _, _ = program.entries.shapes.items()
        self._parameters = Entries(dict(parameter_shapes))
        self._laws = select_outputs(traced.jaxpr, traced.get_atoms(get_laws(program)))
        self._can_fault = has_nan or faults.can_fault_without_nan(self._laws)
        self._mean_is_random = find_dependence(traced, get_laws(program))[len(parameter_shapes)]
        work = max(measure_largest_array(traced.jaxpr), self.outputs.size, 1)
        block_count = -(-draw_count // max(CALL_VALUES // work, 1))
        self._block_size = -(-draw_count // block_count)
        self.values_per_call = self._block_size * work
        capacity = min(power_of_two(_CHUNK_VALUES // self.values_per_call), _MAX_CHUNK_FITS)
        self._map = RowMap(self._evaluate_block, Shape(1, capacity), Style.LARGE)

    def _arrange_inputs(self, entries: jax.Array, seed: jax.Array, data: Values) -> list[jax.Array]:
        params = self._parameters.split(entries).values()
        return [*params, seed, jnp.zeros(()), *(data[name] for name in self.program.arrays)]

    def _evaluate(self, entries: jax.Array, seed: jax.Array, data: Values) -> Outputs:
        traced = self.program.traced
        named = traced.evaluate(traced.result.derived, self._arrange_inputs(entries, seed, data))
        ordered = (named[name] for name in self.outputs.shapes)
        return Outputs(*(_flatten(arrays) for arrays in zip(*ordered, strict=True)))

    def _evaluate_block(
        self, mode: jax.Array, draws: jax.Array, count: jax.Array, seed: jax.Array, data: Values
    ) -> _Block:
        """Only the first ``count`` of ``draws`` are real."""
        numbers = jnp.arange(len(draws))
        means, values = jax.vmap(self._evaluate, (0, 0, None))(draws, seed + numbers, data)
        means = jnp.where(jnp.isnan(means), values, means)
        total = jnp.sum(jnp.where((numbers < count)[:, None], means, 0.0), 0)
        codes = self._find_faults(jnp.where(jnp.isnan(mode), draws[0], mode), seed, data)
        return _Block(values.T, total, self._evaluate(mode, seed, data).mean, codes)

    def _find_faults(self, entries: jax.Array, seed: jax.Array, data: Values) -> jax.Array:
        """For each scalar, the code of a NaN, an index or an overflow that spoils it, or zero."""
        if not self._can_fault:
            return jnp.zeros(self.outputs.size, int)
        inputs, count = self._arrange_inputs(entries, seed, data), len(self.program.parameter_types)
        found = iter(faults.find_fault(self._laws, inputs[:count], inputs[count:]))
        codes = {
            name: next(found) if self.program.traced.get_atoms(law) else jnp.zeros((), int)
            for name, law in get_laws(self.program).items()
        }
        # A log density lacks the axes of a multivariate site's event, which come last.
        return _flatten(
            [
                jnp.broadcast_to(codes[n].T, shape[::-1]).T
                for n, shape in self.outputs.shapes.items()
            ]
        )

    def _iterate_blocks(self, source: Source, tiles: Tiles) -> Iterator[_Block]:
        members, modes, draws, seeds = tiles
        for start in range(0, self.draw_count, self._block_size):
            count = min(self._block_size, self.draw_count - start)
            block = draws.take(start + np.arange(self._block_size), 1, mode="clip")
            with TRACING, jax.enable_x64():
                result = self._map(
                    source, members, modes, block, np.full(len(members), count), seeds + start
                )
            yield result._replace(values=result.values[:, :, :count])

    def summarise(self, source: Source, tiles: Tiles, level: float) -> tuple[Summary, np.ndarray]:
        """The summary of each tile, and the code of a fault in its data, or zero."""
        members, modes, draws, seeds = tiles
        size, tails = self.outputs.size, _Tails(self.draw_count, self._block_size, level)
        summary = Summary(*np.zeros((4, len(members), size)))
        slice_size = max(_BUFFER_VALUES // (len(members) * tails.width), 1)
        for start in range(0, max(size, 1), slice_size):
            scalars = slice(start, start + slice_size)
            tails.reset(summary.mean[:, scalars].shape)
            for block in self._iterate_blocks(source, tiles):
                tails.add(block.values[:, scalars])
                summary.mean[:, scalars] += block.total[:, scalars] / self.draw_count
            summary.lower[:, scalars], summary.upper[:, scalars] = tails.compute_limits()

        # A mean that no formula gives, or that depends on another site's draw, is averaged too.
        summary.at_mode[:] = block.at_mode
        has_mode, is_faulty = ~np.isnan(modes).all(1), block.fault_codes > 0
        is_averaged = (np.isnan(block.at_mode) & ~is_faulty).any(1) | self._mean_is_random
        if (chosen := is_averaged & ~np.isnan(modes).any(1)).any():
            repeated = np.broadcast_to(modes[chosen, None], (chosen.sum(), *draws.shape[1:]))
            plug_in = Tiles(members[chosen], modes[chosen], repeated, seeds[chosen])
            totals = (block.total for block in self._iterate_blocks(source, plug_in))
            summary.at_mode[chosen] = sum(totals) / self.draw_count
        # A comparison would turn NaN parameters into plausible values.
        summary.at_mode[~has_mode] = np.nan
        has_draws = ~np.isnan(draws).any((1, 2))
        for field in summary:
            field[is_faulty] = np.nan
        for field in summary[1:]:
            field[~has_draws] = np.nan
        return summary, block.fault_codes.max(1, initial=0)


def _flatten(arrays: list[jax.Array] | tuple[jax.Array, ...]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(array) for array in arrays])


class _Tails:
    """The smallest and largest values of many streams: all that their central intervals need."""

    def __init__(self, count: int, block_size: int, level: float) -> None:
        self.rank, self.fraction = divmod((1 - level) / 2 * (count - 1), 1)
        self.tail_size = int(self.rank) + 2
        # Room for a third tail spreads the cost of each sort over many values.
        self.width = min(count, 3 * self.tail_size + block_size)

    def reset(self, shape: tuple[int, ...]) -> None:
        self.buffer, self.filled = np.empty((*shape, self.width)), 0

    def add(self, values: np.ndarray) -> None:
        if self.filled + values.shape[-1] > self.width:
            size = self.tail_size
            self.buffer[..., size : 2 * size] = self._sort()[..., -size:]
            self.filled = 2 * size
        self.buffer[..., self.filled : self.filled + values.shape[-1]] = values
        self.filled += values.shape[-1]

    def _sort(self) -> np.ndarray:
        filled = self.buffer[..., : self.filled]
        filled.sort()
        return filled

    def compute_limits(self) -> list[np.ndarray]:
        """As ``np.quantile``, which is NaN if any value is."""
        ordered, rank = self._sort(), int(self.rank)
        limits = []
        for values in ordered, ordered[..., ::-1]:
            outer, inner = values[..., rank], values[..., rank + 1]
            with np.errstate(invalid="ignore"):
                limit = np.where(np.isinf(outer), outer, outer + self.fraction * (inner - outer))
            limits.append(np.where(np.isnan(ordered[..., -1]), np.nan, limit))
        return limits
