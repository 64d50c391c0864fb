"""Summing out discrete parameters, one independent unit at a time where the model allows.

A unit is one position along the parameters' first axis, such as one row's component in a mixture.
The model runs once for each combination of a single unit's values, with every unit set to it. Each
summand of the log joint is then credited to the unit that it depends on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from jaxmap.model.layout import spans
from jaxmap.model.model import Values
from jaxmap.tracing.summands import summands

# Both are functions of the offsets: how far each discrete value is above its lowest.
LogJoint = Callable[[Values], jax.Array]
Sizes = Callable[[Values], Values]  # how many values each entry has, given the earlier entries

# "rows": a summand's first axis is the units'. "traced": flipping units shows whose it is.
Credit = Literal["rows", "traced", "joint"]

_FLIPS = 6
_AT_ONCE = 32
# Random combinations that test independence. Two coupled binary units pass one test with
# probability 3/4, and all of them with probability 1e-8.
_MIXED_COUNT = 64


def split_columns(shapes: dict[str, tuple[int, ...]], table: jax.Array) -> Values:
    """A table by unit and entry, as an array for each parameter."""
    columns = spans({name: math.prod(shape) // len(table) for name, shape in shapes.items()})
    return {name: table[:, columns[name]].reshape(shape) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Enumeration:
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    credit: Credit
    packed_combinations: bytes = field(repr=False)  # int64; as bytes it can be part of a cache key

    @property
    def unit_count(self) -> int:
        return 1 if self.credit == "joint" else self.shapes[0][1][0]

    @property
    def combinations(self) -> np.ndarray:
        """The offsets of one unit's entries, a combination in each row."""
        width = sum(math.prod(shape) for _, shape in self.shapes) // self.unit_count
        return np.frombuffer(self.packed_combinations, np.int64).reshape(-1, width)

    def _join_columns(self, values: Values) -> jax.Array:
        columns = [values[name].reshape(self.unit_count, -1) for name, _ in self.shapes]
        return jnp.concatenate(columns, 1)

    def _get_offsets(self, choice: jax.Array) -> Values:
        """``choice`` numbers each unit's combination."""
        return split_columns(dict(self.shapes), jnp.asarray(self.combinations)[choice])

    def _map_combinations(self, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """``function(choice)`` with all units at each combination in turn."""

        def apply(number: jax.Array) -> jax.Array:
            return function(jnp.full(self.unit_count, number))

        numbers = jnp.arange(len(self.combinations))
        if len(numbers) <= _AT_ONCE:
            return jax.vmap(apply)(numbers)
        return jax.lax.map(jax.checkpoint(apply), numbers, batch_size=_AT_ONCE)

    def _compute_table(self, log_joint: LogJoint) -> jax.Array:
        """By combination and unit. Summands that belong to no unit are credited to the first."""
        count = self.unit_count
        parts = summands(lambda choice: log_joint(self._get_offsets(choice)), jnp.zeros(count, int))
        owners = self._find_owners(parts) if self.credit == "traced" else None

        def credit_summands(choice: jax.Array) -> jax.Array:
            total = jnp.zeros(count)
            for index, array in enumerate(parts(choice)):
                if owners:
                    total = total.at[owners[index].ravel()].add(array.ravel())
                elif array.shape[:1] == (count,):
                    total += array.reshape(count, -1).sum(1)
                else:
                    total = total.at[0].add(array.sum())
            return total

        return self._map_combinations(credit_summands)

    def _find_owners(self, parts: Callable[[jax.Array], list[jax.Array]]) -> list[jax.Array]:
        """Each summand's unit, bit by bit: it changes only when a set that holds its unit does."""
        count = self.unit_count
        bits = np.arange(max((count - 1).bit_length(), 1))
        others = np.unique(np.linspace(1, len(self.combinations) - 1, _FLIPS).astype(int))
        flips = (np.arange(count) >> bits[:, None] & 1)[:, None] * others[:, None]
        choices = np.concatenate([np.zeros((1, count), int), flips.reshape(-1, count)])
        owners = []
        for array in jax.lax.stop_gradient(jax.lax.map(parts, choices)):
            changed = (array[1:] != array[0]).reshape(*flips.shape[:2], *array.shape[1:]).any(1)
            owners.append(jnp.tensordot(1 << bits, changed.astype(int), 1))
        return owners

    def _check_ranges(self, sizes: Sizes, choice: jax.Array) -> jax.Array:
        """For each unit, whether all its values lie in the ranges that this choice gives them."""
        offsets = self._get_offsets(choice)
        return jnp.all(self._join_columns(offsets) < self._join_columns(sizes(offsets)), 1)

    def _compute_masked_table(self, log_joint: LogJoint, sizes: Sizes) -> jax.Array:
        is_possible = self._map_combinations(lambda choice: self._check_ranges(sizes, choice))
        return jnp.where(is_possible, self._compute_table(log_joint), -jnp.inf)

    def compute_log_sum(self, log_joint: LogJoint, sizes: Sizes) -> jax.Array:
        return jnp.sum(logsumexp(self._compute_masked_table(log_joint, sizes), 0))

    def find_likeliest(self, log_joint: LogJoint, sizes: Sizes) -> Values:
        return self._get_offsets(jnp.argmax(self._compute_masked_table(log_joint, sizes), 0))

    def detect_coupling(self, log_joint: LogJoint, sizes: Sizes) -> jax.Array:
        """Whether one unit's values change another's ranges or its share of the log joint."""
        if self.unit_count == 1:
            return jnp.array(False)
        table, units = self._compute_masked_table(log_joint, sizes), jnp.arange(self.unit_count)

        def get_sizes(choice: jax.Array) -> jax.Array:
            return self._join_columns(sizes(self._get_offsets(choice)))

        size_table = self._map_combinations(get_sizes)
        draws = np.random.default_rng(0).integers(len(table), size=len(units) + _MIXED_COUNT)

        def test_mixed_choice(number: jax.Array) -> jax.Array:
            choice = jnp.asarray(draws)[units + number]
            has_other_range = jnp.abs(get_sizes(choice) - size_table[choice, units]) > 0
            # One unit at an impossible value would make the total -inf, and hide any error.
            choice = jnp.where(jnp.isfinite(table[choice, units]), choice, table.argmax(0))
            credited = table[choice, units]
            error = jnp.abs(credited.sum() - log_joint(self._get_offsets(choice)))
            return has_other_range.any() | (error > 1e-11 * (jnp.abs(credited).sum() + 1))

        return jax.lax.map(test_mixed_choice, jnp.arange(_MIXED_COUNT)).any()
