"""Pictures, as matplotlib figures. matplotlib is imported only when one is drawn."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmap.data.keys import to_axis_values
from jaxmap.errors import ModelError
from jaxmap.fitting import afterwards, tables
from jaxmap.fitting.refit import refit
from jaxmap.fitting.results import Fit, Fits, gather_named
from jaxmap.posterior.gaussian import get_entry_bounds
from jaxmap.posterior.report import Values, check_level

_MOST_PANELS = 12
_MOST_NAMED = 50
_GREY, _BLUE, _ORANGE, _GREEN = "#c4c9d0", "#0072b2", "#d55e00", "#009e73"
_SERIES_COLOURS = (_BLUE, _ORANGE, _GREEN, "#cc79a7", "#e69f00", "#333333")  # colour-blind safe


def _plain(text: Any) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def _panels(
    labels: list[str], across: int = 3, size: tuple[float, float] = (3.6, 2.7)
) -> tuple[Any, dict[str, Any]]:
    import matplotlib.pyplot as plt

    shown = labels[:_MOST_PANELS]
    across = min(across, len(shown))
    down = -(-len(shown) // across)
    figure, grid = plt.subplots(
        down,
        across,
        figsize=(max(size[0] * across, 6.4), size[1] * down + 0.7),
        squeeze=False,
        layout="constrained",
    )
    figure.get_layout_engine().set(wspace=0.06)  # type: ignore[union-attr, call-arg]
    plt.close(figure)  # so that a notebook shows it once, and a loop does not pile them up
    for spare in grid.flat[len(shown) :]:
        spare.remove()
    for label, axes in zip(shown, grid.flat, strict=False):
        axes.set_title(_plain(label), loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
        if size[0] < 5:  # long decimals would run into each other
            axes.ticklabel_format(axis="x", scilimits=(-2, 4), useMathText=True)
    if len(labels) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(labels):,}")
    return figure, dict(zip(shown, grid.flat, strict=False))


def _with_legend(figure: Any) -> Any:
    entries: Values = {}
    for axes in figure.axes:
        entries |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    if entries:
        figure.legend(
            entries.values(),
            entries,
            loc="outside lower center",
            ncols=min(len(entries), int(figure.get_figwidth() / 1.5)),
            frameon=False,
        )
    return figure


def marginals(one: Fits, draws: Values, modes: dict[str, Values]) -> Any:
    """``modes`` are the modes in coordinates other than the fit's own and the declared."""
    options = one.origin.options
    modes = {"declared": refit(one, "plot", coordinates="declared", prior=True)[0].mode} | modes
    modes = {f"mode, {name}": mode for name, mode in modes.items()}
    if not options.prior or options.coordinates not in ("declared", "unconstrained"):
        modes["mode, as fitted" if options.prior else "maximum likelihood"] = one[0].mode
    pooled = {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}
    columns = tables.by_label(pooled, len(next(iter(pooled.values()))))
    figure, panels = _panels(list(columns))
    for label, axes in panels.items():
        if (
            len(values := columns[label][np.isfinite(columns[label])])
            and np.ptp(values) > 1e-12 * np.abs(values).max()
        ):
            axes.hist(values, 50, range=tuple(np.quantile(values, [0.001, 0.99])), color=_GREY)
            # Each line has its own height, so that none hides another.
            axes.axvline(np.median(values), 0, 0.55, color="black", lw=1.2, label="median")
            axes.axvline(np.mean(values), color="black", ls=":", lw=1.5, label="mean")
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    for rank, (name, mode) in enumerate(modes.items()):
        at = tables.by_label({n: np.asarray(value)[None] for n, value in mode.items()}, 1)
        for label, axes in panels.items():
            colour = (_BLUE, _ORANGE, _GREEN)[rank]
            axes.axvline(at[label][0], 0, 1 - 0.15 * rank, color=colour, lw=2, label=name)
    return _with_legend(figure)


def gaps(gap: Values, verdict: np.ndarray, large: float) -> Any:
    columns = tables.by_label(gap, len(verdict))
    figure, panels = _panels(list(columns))
    colours = {"agrees": _BLUE, "differs": _ORANGE, "unreliable": "grey"}
    kinds = [kind for kind in colours if kind in verdict] or ["agrees"]
    for label, axes in panels.items():
        values = columns[label]
        reach = max(1.5 * large, np.max(np.abs(values), initial=0, where=np.isfinite(values)))
        stacks = [values[(verdict == kind) & np.isfinite(values)] for kind in kinds]
        band = f"within {large:g} sd"
        axes.axvspan(-large, large, color="black", alpha=0.07, lw=0, label=band)
        axes.hist(
            stacks,
            np.linspace(-reach, reach, 41),
            stacked=True,
            color=[colours[kind] for kind in kinds],
            label=[f"fit {kind}" if kind != "unreliable" else "NUTS unreliable" for kind in kinds],
        )
        axes.locator_params(axis="y", integer=True)
        axes.set(xlabel="mode minus median, in sd", ylabel="fits")
    return _with_legend(figure)


def profiles(name: str, values: Any, falls: Any, level: float, reach: float) -> Any:
    curves: dict[str, list] = {}
    for x, y in zip(values[:_MOST_NAMED], falls, strict=False):
        by_entry = (tables.by_label({name: np.moveaxis(a, -1, 0)}, a.shape[-1]) for a in (x, y))
        for (label, at), fall in zip(next(by_entry).items(), next(by_entry).values(), strict=True):
            curves.setdefault(label, []).append((at, -fall))
    figure, panels = _panels(list(curves))
    threshold = f"the {100 * level:g}% interval lies above this line"
    if len(values) > _MOST_NAMED:
        figure.suptitle(f"The first {_MOST_NAMED} of {len(values):,} fits")
    for label, axes in panels.items():
        for curve in curves[label]:
            axes.plot(*curve, color=_BLUE, alpha=max(len(values) ** -0.5, 0.3))
        axes.axhline(-(reach**2) / 2, color=_ORANGE, ls="--", label=threshold)
        axes.set_ylabel("log density from mode")
    return _with_legend(figure)


def plot(fits: Any, name: str | None = None, *, level: float = 0.9) -> Any:
    """Each parameter's mode with a band of its sd: through time for windows, else fit by fit.

    A band stops at the edge of the support. ``name`` chooses one parameter. Returns a matplotlib
    figure.
    """
    fits = fits.batch if isinstance(fits, Fit) else fits
    if not isinstance(fits, Fits) or not len(fits):
        raise ModelError("plot takes the result of jm.fit or jm.fit_many.")
    if name is not None and name not in fits.mode:
        raise ModelError(
            f"{name!r} is not a parameter. The parameters are: {', '.join(fits.mode)}."
        )
    reach, names = check_level(level), list(fits.mode) if name is None else [name]
    curves = [{n: values[n] for n in names} for values in (fits.mode, *_compute_bands(fits, reach))]
    figure, notes = _one_fit(curves) if len(fits) == 1 else _many_fits(fits, curves)
    if any(part.bound is None and afterwards.is_fitted(part) for part in fits.parts):
        notes.append("supports unknown until attach()")
    if spoiled := np.count_nonzero(~fits.ok):
        notes.append(f"{spoiled:,} not ok")
    figure.suptitle("; ".join([f"Modes ± {reach:.2f} sd ({100 * level:g}%)", *notes]))
    return _with_legend(figure)


def _compute_bands(fits: Fits, reach: float) -> list[Values]:
    """The modes less and plus ``reach`` sd, cut off at the bounds of their supports."""
    pieces: tuple[list, list] = [], []
    for part in fits.parts:
        rows = part.rows
        offsets = reach * afterwards.standard_deviations(part)[:, None] * np.array([[-1], [1]])
        band = rows.mode[:, None] + offsets
        if part.bound and afterwards.is_fitted(part):
            bound = afterwards.attached(part, "plot")
            bounds = bound.map(get_entry_bounds(bound).compute, rows.member, rows.last)
            band = np.clip(band, bounds[:, :1], bounds[:, 1:])
        for side, listed in enumerate(pieces):
            listed.append((rows.position, part.entries.split(band[:, side])))
    return [gather_named(len(fits), listed) for listed in pieces]


def _one_fit(curves: list[Values]) -> tuple[Any, list[str]]:
    """A panel for each parameter, with its entries side by side.

    ``curves`` are the modes and the lower and upper ends of the bands.
    """
    modes = curves[0]
    figure, panels = _panels(list(modes))
    for name, axes in panels.items():
        indices = [label.removeprefix(name) for label in tables.by_label({name: modes[name]}, 1)]
        _points(axes, [np.ravel(values[name]) for values in curves], indices)
    return figure, _left_out(len(panels), len(modes), "parameters")


def _many_fits(fits: Fits, curves: list[Values]) -> tuple[Any, list[str]]:
    """A panel for each scalar."""
    modes, lower, upper = (tables.by_label(values, len(fits)) for values in curves)
    keys, grouping = dict(fits.typed_keys), fits.origin.grouping
    time_name, time = keys.popitem() if grouping and grouping.window else ("", None)
    words = [pd.Index(values).astype(str) for values in keys.values()]
    titles = np.array(list(map(" ".join, zip(*words, strict=True))) or [""] * len(fits))
    series = list(dict.fromkeys(titles))
    figure, panels = _panels(list(modes), 1, (9.0, 2.3))
    notes = _left_out(len(panels), len(modes), "scalars")
    if time is None or len(series) == len(fits):
        for label, axes in panels.items():
            _points(axes, [modes[label], lower[label], upper[label]], titles if keys else None)
        return figure, notes
    time = to_axis_values(time)
    for label, axes in panels.items():
        for title, colour in zip(series, _SERIES_COLOURS, strict=False):
            at = titles == title
            band = lower[label][at], upper[label][at]
            axes.plot(time[at], modes[label][at], lw=1.2, color=colour, label=_plain(title))
            axes.fill_between(time[at], *band, color=colour, alpha=0.2, lw=0)
        if time.dtype.kind == "M":
            _short_dates(axes.xaxis)
    figure.axes[-1].set_xlabel(_plain(f"{time_name}, at the end of the window"))
    return figure, notes + _left_out(len(_SERIES_COLOURS), len(series), "groups")


def _points(axes: Any, curves: list[np.ndarray], labels: Any) -> None:
    modes, lower, upper = curves
    at = np.arange(len(modes))
    is_crowded = len(at) > _MOST_NAMED
    axes.vlines(at, lower, upper, _BLUE, lw=1, alpha=0.25 if is_crowded else 1)
    axes.plot(at, modes, "o", ms=1.5 if is_crowded else 4, color=_BLUE)
    axes.set_xlim(-0.5 - len(at) / 100, len(at) - 0.5 + len(at) / 100)
    axes.locator_params(axis="x", integer=True)
    width = axes.get_position().width * axes.figure.get_figwidth()  # in inches
    if labels is not None and len(at) <= min(_MOST_NAMED, 7 * width):
        is_cramped = len(at) * (max(map(len, labels)) + 1) > 10 * width
        axes.set_xticks(at, list(map(_plain, labels)), rotation=90 * is_cramped)


def _short_dates(axis: Any) -> None:
    from matplotlib.dates import ConciseDateFormatter

    axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def _left_out(shown: int, count: int, noun: str) -> list[str]:
    return [f"first {shown} of {count:,} {noun}"] * (shown < count)
