"""The combinations of values that the discrete parameters can take.

A range may depend on the data and on the parameters declared before it. So the table of
combinations is built one column at a time, and each partial row is extended by the range that its
own values give. The table is the union over the data sets of a stack.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.batch.attempts import End, Ends
from jaxmap.errors import ModelError
from jaxmap.marginal.enumeration import split_columns
from jaxmap.marginal.objective import Marginal
from jaxmap.model.model import Values
from jaxmap.model.objective import Objective
from jaxmap.model.program import TRACING
from jaxmap.model.spot_checks import spot_points
from jaxmap.model.substitutes import with_fast_special
from jaxmap.tracing.dependence import find_used_inputs

if TYPE_CHECKING:
    from jaxmap.fitting.compiled import Bound

MAX_COMBINATIONS = 100_000  # each costs a search, or a run of the model in every evaluation

_MAX_WIDTH = 64  # a table with more columns may have fewer rows, so that it is refused early
_EXTREME = 8.0  # the log, logit or value of a continuous coordinate at which ranges are measured
_VALUES_PER_CALL = 1 << 22  # bounds the memory for pairs of a data set and a row of the table


class TooManyCombinations(ModelError):
    """The table would have more than ``MAX_COMBINATIONS`` rows."""


class _Dependence(NamedTuple):
    """What the requested ranges are functions of, according to their trace."""

    on_box: bool  # the parameters that are maximised over, discrete or continuous
    on_summed: bool
    on_data: bool


class _Table(NamedTuple):
    rows: np.ndarray  # (row, column)
    bounds: np.ndarray  # (row, 2, column): the range that was enumerated for each value


_dependences: WeakKeyDictionary[Objective, dict[int, _Dependence]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Ranges:
    """The range of each column, as a JAX function of a row.

    The columns are the discrete coordinates of the box, and then the offsets of one unit of the
    summed parameters. ``unit_count`` is zero to request the former, and positive for the latter.
    """

    objective: Objective
    unit_count: int

    @property
    def summed(self) -> dict[str, tuple[int, ...]]:
        return self.objective.summed if isinstance(self.objective, Marginal) else {}

    def get_column_sites(self) -> np.ndarray:
        """For each column, the position of its parameter in the order of declaration."""
        objective, names = self.objective, list(self.objective.entries.shapes)
        widths = {n: s.stop - s.start for n, s in objective.spans.items()}
        widths = {n: width for n, width in widths.items() if n in objective.discrete_names}
        widths |= {n: math.prod(s) // max(self.unit_count, 1) for n, s in self.summed.items()}
        return np.repeat([names.index(name) for name in widths], list(widths.values()))

    def get_box_mask(self) -> np.ndarray:
        return np.arange(len(self.get_column_sites())) < self.objective.discrete.sum()

    def get_requested_mask(self) -> np.ndarray:
        return self.get_box_mask() != bool(self.unit_count)

    def compute_parts(self, x: jax.Array, offsets: jax.Array, data: Values) -> list[jax.Array]:
        """The ranges of the box's columns and of the summed ones, each shaped (2, column)."""
        if not isinstance(self.objective, Marginal):
            return [self.objective.integer_ranges(x, data), jnp.zeros((2, 0))]
        units = jnp.broadcast_to(offsets, (max(self.unit_count, 1), offsets.size))
        ranges, sizes = self.objective.compute_ranges(x, split_columns(self.summed, units), data)
        counts = [jnp.nanmax(sizes[name].reshape(len(units), -1), 0) for name in self.summed]
        highest = jnp.concatenate([jnp.zeros(0), *counts]) - 1
        return [ranges, jnp.stack([jnp.zeros_like(highest), highest])]

    def __call__(self, row: jax.Array, points: jax.Array, data: Values) -> jax.Array:
        """The union over ``points``, which give the continuous coordinates."""
        discrete = np.flatnonzero(self.objective.discrete)
        values, offsets = row[: len(discrete)], row[len(discrete) :].astype(int)

        def compute_at(x: jax.Array) -> jax.Array:
            compute_parts = with_fast_special(self.compute_parts)  # keeps rounded bounds exact
            return jnp.concatenate(compute_parts(x.at[discrete].set(values), offsets, data), 1)

        ranges = jax.vmap(compute_at)(points)
        return jnp.stack([jnp.nanmin(ranges[:, 0], 0), jnp.nanmax(ranges[:, 1], 0)])


def enumerate_box_values(bound: Bound) -> np.ndarray:
    """The values of the box's discrete coordinates, a combination in each row."""
    return _project_table(bound, _Ranges(bound.objective, 0))


def enumerate_summed_offsets(bound: Bound, unit_count: int) -> np.ndarray:
    """The offsets of one unit of the summed parameters, a combination in each row."""
    return _project_table(bound, _Ranges(bound.objective, unit_count)).astype(int)


def find_truncated_members(bound: Bound, ends: Ends) -> dict[int, str]:
    """The members for which a range at the end point has values that were not enumerated."""
    objective, reasons = bound.objective, {}
    unit_counts = [0] if objective.discrete.any() else []
    if isinstance(objective, Marginal) and (enumeration := objective.structure.enumeration):
        unit_counts.append(enumeration.unit_count)
    for ranges in (_Ranges(objective, count) for count in unit_counts):
        dependence = _trace_dependence(bound, ranges)
        if not (dependence.on_box or dependence.on_summed):
            continue
        table, requested = _build_table(bound, ranges), ranges.get_requested_mask()
        fitted = ends[np.isin(ends.end, (End.CERTIFIED, End.FLAT))]
        sites = ranges.get_column_sites()[requested]
        for block in _split_members(len(fitted), table.rows):
            points = fitted.x[block, None].repeat(len(_get_extreme_points(objective)), 1)
            actual = _evaluate_ranges(bound, ranges, table.rows, fitted.member[block], points)
            low, high = actual[:, :, 0], actual[:, :, 1]
            is_outside = (low <= high) & ((low < table.bounds[:, 0]) | (high > table.bounds[:, 1]))
            for row, column in np.argwhere(is_outside.any(1)[:, requested]):
                name = list(objective.entries.shapes)[sites[column]]
                reasons[int(fitted.member[block][row])] = (
                    f"The range of {name!r} depends on other parameters, and at the mode it has "
                    "values that were not enumerated. Give it a range with constant bounds, and a "
                    "log density of -inf where a value is impossible."
                )
    return reasons


def _project_table(bound: Bound, ranges: _Ranges) -> np.ndarray:
    rows = _build_table(bound, ranges).rows[:, ranges.get_requested_mask()]
    return np.unique(rows, axis=0)


def _build_table(bound: Bound, ranges: _Ranges) -> _Table:
    dependence, sites = _trace_dependence(bound, ranges), ranges.get_column_sites()
    is_dependent = dependence.on_box or dependence.on_summed
    is_input = np.where(ranges.get_box_mask(), dependence.on_box, dependence.on_summed)
    columns = np.flatnonzero(ranges.get_requested_mask() | is_input)
    members = bound.everyone if dependence.on_data or is_input.any() else bound.everyone[:1]

    # A row's unassigned columns are zero, and no range that is read depends on them yet.
    rows = np.zeros((1, len(sites)))
    bounds = _unite_ranges(bound, ranges, rows, members)
    for step, column in enumerate(columns[np.argsort(sites[columns], stable=True)]):
        if is_dependent and step:
            bounds[:, :, column] = _unite_ranges(bound, ranges, rows, members)[:, :, column]
        low, high = np.nan_to_num(bounds[:, :, column], posinf=1e18, neginf=-1e18).T
        counts = np.maximum(high - low + 1, 0)
        if counts.sum() * max(len(sites) / _MAX_WIDTH, 1) > MAX_COMBINATIONS:
            names = list(bound.objective.entries.shapes)
            listed = ", ".join(repr(names[site]) for site in np.unique(sites[columns]))
            raise TooManyCombinations(
                f"The discrete values of {listed} have more than {MAX_COMBINATIONS:,} "
                "combinations, which is the limit for enumeration. Narrow their ranges, or sum "
                "them out in the log joint."
            )
        # If every range is empty, one impossible row remains, and the fits are reported invalid.
        repeats = counts.astype(int) if counts.any() else np.eye(1, len(rows), dtype=int)[0]
        rows, bounds = rows.repeat(repeats, 0), bounds.repeat(repeats, 0)
        first_rows = np.cumsum(repeats) - repeats
        rows[:, column] = np.arange(len(rows)) + (low - first_rows).repeat(repeats)
    return _Table(rows, bounds)


def _trace_dependence(bound: Bound, ranges: _Ranges) -> _Dependence:
    def compute_requested(x: jax.Array, offsets: jax.Array, data: Values) -> jax.Array:
        return ranges.compute_parts(x, offsets, data)[bool(ranges.unit_count)]

    with TRACING, jax.enable_x64():
        known = _dependences.setdefault(ranges.objective, {})
        if ranges.unit_count not in known:
            offsets = np.zeros(np.sum(~ranges.get_box_mask()), int)
            arguments = ranges.objective.default, offsets, bound.stack.one(0)
            on_box, on_summed, *on_data = find_used_inputs(
                jax.make_jaxpr(compute_requested)(*arguments)
            )
            known[ranges.unit_count] = _Dependence(on_box, on_summed, any(on_data))
        return known[ranges.unit_count]


def _get_extreme_points(objective: Objective) -> np.ndarray:
    """Points whose ranges usually cover all others. ``find_truncated_members`` checks each fit."""
    corners = np.array([[-_EXTREME], [_EXTREME]])
    bounded = np.where(np.isfinite(objective.upper), 1 / (1 + np.exp(-corners)), np.exp(corners))
    corners = np.where(np.isfinite(objective.lower), bounded, corners)
    scattered = spot_points(objective.lower, objective.upper)[[12, 13, 26, 27]]
    return np.vstack([objective.default, corners, scattered])


def _split_members(member_count: int, rows: np.ndarray) -> list[slice]:
    size = max(_VALUES_PER_CALL // (8 * rows.size), 1)
    return [slice(start, start + size) for start in range(0, member_count, size)]


def _evaluate_ranges(
    bound: Bound, ranges: _Ranges, rows: np.ndarray, members: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Shaped (member, row, 2, column). ``points`` is shaped (member, point, coordinate)."""
    results = []
    pair_count, size = len(members) * len(rows), max(_VALUES_PER_CALL // points[0].size, 1)
    for start in range(0, pair_count, size):
        member, row = np.divmod(np.arange(start, min(start + size, pair_count)), len(rows))
        results.append(bound.map(ranges, members[member], rows[row], points[member]))
    return np.concatenate(results).reshape(len(members), len(rows), 2, -1)


def _unite_ranges(
    bound: Bound, ranges: _Ranges, rows: np.ndarray, members: np.ndarray
) -> np.ndarray:
    """For each row, the union of the members' ranges. Invalid data gives NaN, which is ignored."""
    union, extremes = (
        np.full((len(rows), 2, rows.shape[1]), np.nan),
        _get_extreme_points(ranges.objective),
    )
    for block in _split_members(len(members), rows):
        points = np.broadcast_to(extremes, (len(members[block]), *extremes.shape))
        actual = _evaluate_ranges(bound, ranges, rows, members[block], points)
        union[:, 0] = np.fmin(union[:, 0], np.fmin.reduce(actual[:, :, 0]))
        union[:, 1] = np.fmax(union[:, 1], np.fmax.reduce(actual[:, :, 1]))
    return union
