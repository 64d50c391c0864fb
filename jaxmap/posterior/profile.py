"""Profile curves: the highest log density that each value of a parameter allows."""

from typing import Any

import numpy as np

from jaxmap.batch.engine import MAX_DENSE
from jaxmap.errors import ModelError
from jaxmap.fitting.parts import Part
from jaxmap.fitting.results import Fit, Fits, gather
from jaxmap.posterior import plots
from jaxmap.posterior.profile_search import Curves, trace_curves
from jaxmap.posterior.report import Report, Values, blocks, check_level

_CURVE_DEPTH = 3.4  # in sd; the curve then shows a 99.9% interval

_REFITS_FAILED = (
    "The other parameters have no certified maximum somewhere between the mode and a limit, so "
    "that limit is NaN. They may be unbounded or not identified there; try firmer priors."
)


class Profile(Report):
    """``values`` and ``log_density`` have the parameter's shape and then an axis of points in
    increasing order, after any batch axis. Points that were not needed are NaN. ``message`` says
    why ``lower`` or ``upper`` is NaN."""

    def __init__(self, fit: Fit | Fits, name: str, level: float) -> None:
        super().__init__(fit, "profile")
        self.refuse_discrete()
        self.name, self.level = name, level
        check_level(level)
        if str(name).partition("[")[0] in self.batch.origin.options.marginalize:
            raise ModelError(f"{name!r} was integrated out, so it has no profile.")
        self._entries, self._shapes = zip(
            *(_find_entries(part, name) for part in self.parts), strict=True
        )
        curves = self._trace(level, _CURVE_DEPTH)
        self._limits = {level: [curve.limits for curve in curves]}
        self._mode = self._gather([curve.values[:, :, 0, 0] for curve in curves])
        self._values = self._gather([_join_sides(curve.values) for curve in curves])
        falls = [_join_sides(curve.depths) ** 2 / 2 for curve in curves]
        self._falls = self._gather(falls)
        heights = [
            part.rows.log_density[:, None, None] - fall
            for part, fall in zip(self.parts, falls, strict=True)
        ]
        self.values, self.log_density = self.shown(self._values), self.shown(self._gather(heights))
        self.lower, self.upper = self.interval(level)
        messages = [
            np.where(
                part.rows.known.all(1),
                np.where(np.isnan(curve.limits).any((1, 2)), _REFITS_FAILED, ""),
                part.rows.message,
            )
            for part, curve in zip(self.parts, curves, strict=True)
        ]
        self.message = self.shown(self.by_fit(messages))

    def _trace(self, level: float, min_depth: float) -> list[Curves]:
        """For each part, the curves by fit, entry and side."""
        depth, results = check_level(level), []
        for part, entries in zip(self.parts, self._entries, strict=True):
            curves = Curves.create((len(part.rows), len(entries), 2))
            results.append(curves)
            values_per_row = 20 * len(entries) * min(part.entries.size, MAX_DENSE) ** 2
            for rows in blocks(np.flatnonzero(part.rows.known.all(1)), values_per_row):
                with np.errstate(all="ignore"):
                    traced = trace_curves(
                        self.bound(part), part, rows, entries, depth, max(depth, min_depth)
                    )
                for whole, block in zip(curves, traced, strict=True):
                    whole[rows] = block.reshape(len(rows), *whole.shape[1:])
        return results

    def _gather(self, flat: list[np.ndarray]) -> Any:
        pieces = [
            (part.rows.position, some.reshape(len(some), *shape, *some.shape[2:]))
            for part, shape, some in zip(self.parts, self._shapes, flat, strict=True)
        ]
        return gather(len(self.batch), pieces)

    def _get_limits(self, level: float) -> list[Any]:
        check_level(level)
        if level not in self._limits:
            self._limits[level] = [curves.limits for curves in self._trace(level, 0.0)]
        return [self._gather([both[:, :, side] for both in self._limits[level]]) for side in (0, 1)]

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """Where twice the fall in log density reaches the chi-squared quantile of ``level``.

        An end is the edge of the support, or infinite, if the density never falls that far.
        """
        lower, upper = self._get_limits(level)
        return self.shown(lower), self.shown(upper)

    def heading(self) -> str:
        heading = f"Profile of {self.name}, with {100 * self.level:g}% intervals"
        return f"{heading}. {self.message}" if self.is_one and self.message else heading

    def columns(self) -> Values:
        lower, upper = self._get_limits(self.level)
        fields = {"mode": self._mode, "lower": lower, "upper": upper}
        by_name = {field: {self.name: values} for field, values in fields.items()}
        return self.table({"status": self.batch.status}, by_name)

    def plot(self) -> Any:
        """The curves, as a matplotlib figure."""
        depth = check_level(self.level)
        return plots.profiles(self.name, self._values, self._falls, self.level, depth)


def _join_sides(sides: np.ndarray) -> np.ndarray:
    return np.concatenate([sides[:, :, 0, :0:-1], sides[:, :, 1]], -1)


def _find_entries(part: Part, name: str) -> tuple[np.ndarray, tuple[int, ...]]:
    layout = part.entries
    if name in layout.shapes:
        return np.arange(layout.size)[layout.spans()[name]], layout.shapes[name]
    if (label := str(name).replace(" ", "")) in (labels := layout.labels()):
        return np.array([labels.index(label)]), ()
    raise ModelError(
        f"{name!r} is not a parameter or an entry of one. The parameters are: "
        f"{', '.join(layout.shapes)}."
    )


def profile(fit: Fit | Fits, name: str, *, level: float = 0.9) -> Profile:
    """Profile a parameter, or one entry such as ``"beta[0]"``, in the fit's own coordinates."""
    return Profile(fit, name, level)
