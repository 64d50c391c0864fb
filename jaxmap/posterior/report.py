"""What the results of this folder share: they describe one fit, or each fit of a batch."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtri

from jaxmap.errors import ModelError
from jaxmap.fitting import afterwards, tables
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.parts import CODE, Part
from jaxmap.fitting.results import Fit, Fits, gather, gather_named
from jaxmap.fitting.status import Status

Values = dict[str, Any]
Flat = list[np.ndarray]  # for each part, an array whose first axis is its rows and last its entries

PREVIEW_COLUMNS = 14  # about as many as a terminal shows


def check_level(level: Any) -> float:
    """The half-width, in sd, of a central normal interval of this level."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ModelError(f"level must lie between 0 and 1, as 0.9 does, not {level!r}.")
    return float(ndtri((1 + float(level)) / 2))


def blocks(rows: np.ndarray, values_each: int, most_values: int = 1 << 22) -> Iterator[np.ndarray]:
    size = max(most_values // values_each, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def valid_rows(part: Part) -> np.ndarray:
    return np.flatnonzero(part.rows.status != CODE[Status.INVALID])


class Report:
    def __init__(self, fit: Any, purpose: str) -> None:
        if not isinstance(fit, Fit | Fits):
            raise ModelError(
                f"{purpose} takes the result of jm.fit or jm.fit_many, not a {type(fit).__name__}."
            )
        self.fit, self.purpose, self.is_one = fit, purpose, isinstance(fit, Fit)
        self.batch: Fits = fit.batch if isinstance(fit, Fit) else fit
        self.parts = self.batch.parts
        if not len(self.batch):
            raise ModelError(f"{purpose} was given no fits.")

    def bound(self, part: Part) -> Bound:
        return afterwards.attached(part, self.purpose)

    def refuse_discrete(self) -> None:
        for part in self.parts:
            if part.discrete:
                raise ModelError(
                    f"{self.purpose} needs continuous parameters, and {part.discrete[0]!r} is "
                    "discrete. Sum it out in the log joint."
                )

    def blank(self, *middle: int) -> Flat:
        return [np.full((len(p.rows), *middle, p.entries.size), np.nan) for p in self.parts]

    def by_fit(self, values: list[np.ndarray]) -> Any:
        pairs = zip(self.parts, values, strict=True)
        return gather(len(self.batch), [(part.rows.position, some) for part, some in pairs])

    def by_parameter(self, flat: Flat) -> Values:
        pairs = zip(self.parts, flat, strict=True)
        pieces = [(part.rows.position, part.entries.split(some)) for part, some in pairs]
        return gather_named(len(self.batch), pieces)

    def shown(self, value: Any) -> Any:
        """``value`` less its batch axis, if this describes one fit."""
        if not self.is_one:
            return value
        if isinstance(value, dict):
            return {name: some[0] for name, some in value.items()}
        return value[0].item() if isinstance(value[0], np.generic) else value[0]

    def table(
        self, per_fit: Values, per_scalar: dict[str, Values], noun: str = "parameter"
    ) -> Values:
        """A row per scalar of one fit; or a row per fit of a batch, with columns such as ``mu_sd``.

        Every value has its batch axis.
        """
        count = len(self.batch)
        columns = {field: tables.by_label(values, count) for field, values in per_scalar.items()}
        labels = list(next(iter(columns.values())))
        if self.is_one:
            long = {f: np.array([c[label][0] for label in labels]) for f, c in columns.items()}
            return {noun: np.array(labels)} | long
        wide = dict(self.batch.typed_keys)
        for name, values in per_fit.items():
            tables.add_column(wide, name, values)
        for label in labels:
            for field, some in columns.items():
                tables.add_column(
                    wide, label if field == "mode" else f"{label}_{field}", some[label]
                )
        return wide

    def heading(self) -> str:
        raise NotImplementedError

    def columns(self) -> Values:
        raise NotImplementedError

    def preview(self) -> Values:
        """The columns that a person should see."""
        return dict(list(self.columns().items())[:PREVIEW_COLUMNS])

    def to_frame(self) -> Any:
        return tables.as_frame(self.columns(), self.batch.origin.backend)

    def __repr__(self) -> str:
        return tables.as_text(self.heading(), self.preview())

    def _repr_html_(self) -> str:
        return tables.as_html(self.heading(), self.preview())
