"""``Fit`` and ``Fits``: what ``fit`` and ``fit_many`` return."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxmap.data.grouping import Grouping
from jaxmap.data.keys import match_keys
from jaxmap.errors import ModelError
from jaxmap.files.options import TextFormat
from jaxmap.fitting import afterwards, tables
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import STATUSES, Part, Points, Rows, has_tied_modes
from jaxmap.fitting.status import Status

Values = dict[str, Any]


@dataclass(frozen=True)
class EndPoint:
    """Where one or more starts ended. ``point[name]`` is ``point.mode[name]``."""

    mode: Values
    status: Status
    log_density: float
    last: Values

    def __getitem__(self, name: str) -> Any:
        return self.mode[name]


@dataclass
class Origin:
    """How a result was made: enough, with the model and the data, to attach them again."""

    options: Options
    grouping: Grouping | None  # None for a single fit
    backend: str = "pandas"
    levels: Values = field(default_factory=dict)
    fingerprint: Callable[[], str] = str
    text_format: TextFormat = field(default_factory=TextFormat)


def gather(count: int, pieces: list[tuple[np.ndarray, np.ndarray]]) -> Any:
    """Arrays for some positions each, as one array, or as a list if their shapes differ."""
    if len(pieces) == 1 and len(pieces[0][0]) == count:
        return pieces[0][1].copy()
    if len({values.shape[1:] for _, values in pieces}) > 1:
        listed: list[Any] = [np.full((), np.nan)] * count
        for positions, values in pieces:
            for position, value in zip(positions, values, strict=True):
                listed[position] = value.copy()
        return listed
    shape, dtype = pieces[0][1].shape[1:], np.result_type(*(values for _, values in pieces))
    is_whole = sum(len(positions) for positions, _ in pieces) == count
    joined = np.empty((count, *shape), dtype) if is_whole else np.full((count, *shape), np.nan)
    for positions, values in pieces:
        joined[positions] = values
    return joined


def gather_named(count: int, pieces: list[tuple[np.ndarray, Values]]) -> Values:
    names = dict.fromkeys(name for _, values in pieces for name in values)
    return {n: gather(count, [(at, v[n]) for at, v in pieces if n in v]) for n in names}


def _named(part: Part, flat: np.ndarray, whole: bool = False) -> Values:
    """``flat`` by parameter; with ``whole``, discrete ones are integers unless some are NaN."""
    values = part.entries.split(flat)
    for name in part.discrete if whole else ():
        if not np.isnan(values[name]).any():
            values[name] = values[name].astype(int)
    return values


class Fits:
    """Many fits. Each field of ``Fit`` has a leading axis, or is a list if its shape varies."""

    def __init__(self, parts: list[Part], keys: Values, origin: Origin, index: np.ndarray) -> None:
        """``index`` is each fit's position in the call that made it."""
        self.parts, self.typed_keys, self.origin, self.index = parts, keys, origin, index

    def __len__(self) -> int:
        return len(self.index)

    def _column(self, read: Callable[[Rows], np.ndarray]) -> np.ndarray:
        return gather(len(self), [(part.rows.position, read(part.rows)) for part in self.parts])

    def _by_parameter(self, read: Callable[[Part], np.ndarray], whole: bool = False) -> Values:
        pieces = [(part.rows.position, _named(part, read(part), whole)) for part in self.parts]
        return gather_named(len(self), pieces)

    @cached_property
    def keys(self) -> Values:
        """As NumPy arrays. ``typed_keys`` has pandas arrays for the types that NumPy lacks."""
        return {name: np.asarray(values) for name, values in self.typed_keys.items()}

    @cached_property
    def mode(self) -> Values:
        return self._by_parameter(lambda part: part.rows.mode, whole=True)

    @cached_property
    def last(self) -> Values:
        return self._by_parameter(lambda part: part.rows.last, whole=True)

    @cached_property
    def pinned(self) -> Values:
        return self._by_parameter(lambda part: part.rows.pinned)

    @cached_property
    def sd(self) -> Values:
        return self._by_parameter(afterwards.standard_deviations)

    @cached_property
    def cov(self) -> Any:
        pieces = [(part.rows.position, afterwards.covariances(part)) for part in self.parts]
        return gather(len(self), pieces)

    @cached_property
    def derived(self) -> Values:
        return gather_named(len(self), [p for part in self.parts for p in afterwards.derived(part)])

    @cached_property
    def status(self) -> np.ndarray:
        return STATUSES[self._column(lambda rows: rows.status)]

    @cached_property
    def ok(self) -> np.ndarray:
        return self._column(lambda rows: rows.ok)

    @cached_property
    def has_tied_modes(self) -> np.ndarray:
        """Whether another mode was found with the same density, as when labels can be exchanged."""
        return gather(len(self), [(p.rows.position, has_tied_modes(p)) for p in self.parts])

    @cached_property
    def message(self) -> np.ndarray:
        return self._column(lambda rows: rows.message)

    @cached_property
    def log_density(self) -> np.ndarray:
        return self._column(lambda rows: rows.log_density)

    @cached_property
    def distance(self) -> np.ndarray:
        return self._column(lambda rows: rows.distance)

    @cached_property
    def n_evals(self) -> np.ndarray:
        return self._column(lambda rows: rows.n_evals)

    @cached_property
    def dropped(self) -> np.ndarray:
        """How many rows ``missing="drop"`` removed from each group, or from within each window."""
        return self._column(lambda rows: rows.dropped)

    @cached_property
    def modes(self) -> list[list[EndPoint]]:
        listed: list[list[EndPoint]] = [[] for _ in range(len(self))]
        for part in self.parts:
            points: Points
            for points in (part.rows, part.others):
                mode = points.mode
                for row, position in enumerate(points.position):
                    point = EndPoint(
                        _first(_named(part, mode[row : row + 1], whole=True)),
                        Status(STATUSES[points.status[row]]),
                        float(points.log_density[row]),
                        _first(_named(part, points.last[row : row + 1].copy(), whole=True)),
                    )
                    listed[position].append(point)
        return listed

    @property
    def levels(self) -> Values:
        """For each text column that the model reads, the text that each code stands for."""
        return self.origin.levels

    def counts(self) -> dict[str, int]:
        """How many fits have each status."""
        counts = np.bincount(self._column(lambda rows: rows.status), minlength=len(STATUSES))
        return {str(s): int(n) for s, n in zip(STATUSES, counts, strict=True) if n}

    @cached_property
    def whereabouts(self) -> np.ndarray:
        """Each fit's part and row."""
        found = np.empty((len(self), 2), int)
        for number, part in enumerate(self.parts):
            found[part.rows.position, 0] = number
            found[part.rows.position, 1] = np.arange(len(part.rows))
        return found

    def __getitem__(self, which: Any) -> Any:
        """One ``Fit`` by position, or ``Fits`` by slice, positions or boolean mask."""
        if isinstance(which, str):
            raise TypeError(
                f"Fits are indexed by position. Try fits.mode[{which!r}] or fits.sel()."
            )
        if isinstance(which, int | np.integer):
            return Fit(self[[range(len(self))[which]]])
        if not isinstance(which, slice):
            which = np.asarray(which, None if len(which) else int)
        part_of, row_of = self.whereabouts[which].T
        parts = [
            part.select(row_of[part_of == number], np.flatnonzero(part_of == number))
            for number, part in enumerate(self.parts)
            if (part_of == number).any() or not (number or len(part_of))
        ]
        keys = {name: values[which] for name, values in self.typed_keys.items()}
        return Fits(parts, keys, self.origin, self.index[which])

    def __iter__(self) -> Iterator[Fit]:
        return (self[position] for position in range(len(self)))

    def sel(self, **keys: Any) -> Any:
        """The fits with these keys: one ``Fit`` if every key is given a single value."""
        chosen = np.ones(len(self), bool)
        for name, wanted in keys.items():
            if name not in self.typed_keys:
                raise ModelError(f"{name!r} is not a key. The keys are: {list(self.typed_keys)}.")
            chosen &= match_keys(name, self.typed_keys[name], wanted)
        if not chosen.any():
            raise ModelError(f"No fit has the keys {keys}.")
        is_one = len(keys) == len(self.typed_keys) and not any(map(np.ndim, keys.values()))
        return self[int(chosen.argmax())] if is_one and chosen.sum() == 1 else self[chosen]

    def to_frame(self) -> Any:
        """One row per fit: the keys, the status, and each scalar's mode and sd."""
        return tables.as_frame(tables.wide(self), self.origin.backend)

    def attach(self, model: Any, data: Any, **inputs: Any) -> Fits:
        """Give a stored result its model and data again, and any ``shared`` or ``per_group``."""
        from jaxmap.fitting.attaching import attach  # it builds on this module

        attach(self, model, data, **inputs)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxmap.fitting.pickling import restore, snapshot

        return restore, (snapshot(self),)

    def __repr__(self) -> str:
        return tables.as_text(*tables.preview_many(self))

    def _repr_html_(self) -> str:
        return tables.as_html(*tables.preview_many(self))


def _first(values: Values) -> Values:
    return {name: value[0] for name, value in values.items()}


class _FirstOf:
    """The field of the same name in a batch of one, less its batch axis."""

    def __init__(self, convert: Callable[[Any], Any] = lambda value: value) -> None:
        self.convert = convert

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, fit: Fit | None, owner: type) -> Any:
        if fit is None:
            return self
        value = getattr(fit.batch, self.name)
        return _first(value) if isinstance(value, dict) else self.convert(value[0])


class Fit:
    """One fit. ``mode`` is always expressed as the declared parameters."""

    mode, last, pinned, sd, cov = (_FirstOf() for _ in range(5))
    derived, modes, keys = (_FirstOf() for _ in range(3))
    status, ok, message = _FirstOf(Status), _FirstOf(bool), _FirstOf(str)
    log_density, distance = _FirstOf(float), _FirstOf(float)
    has_tied_modes = _FirstOf(bool)
    n_evals, dropped = _FirstOf(int), _FirstOf(int)

    def __init__(self, batch: Fits) -> None:
        self.batch = batch

    @property
    def labels(self) -> list[str]:
        """The names of the scalars, in the order of the rows of ``cov``."""
        return self.batch.parts[0].entries.labels()

    def to_frame(self) -> Any:
        """One row per scalar: its name, mode and sd, and whether it is pinned."""
        return tables.as_frame(tables.long(self.batch), self.batch.origin.backend)

    def attach(self, model: Any, data: Any, **inputs: Any) -> Fit:
        """Give a stored result its model and data again."""
        self.batch.attach(model, data, **inputs)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Fit, (self.batch,)

    def __repr__(self) -> str:
        return tables.as_text(*tables.preview_one(self.batch))

    def _repr_html_(self) -> str:
        return tables.as_html(*tables.preview_one(self.batch))
