"""Results as text for a terminal."""

import shutil
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxmap.cli.advice import with_flags
from jaxmap.cli.columns import AUDITED, Values, by_scalar
from jaxmap.fitting import tables
from jaxmap.fitting.results import Fit, Fits
from jaxmap.posterior.audit import Audit
from jaxmap.posterior.cross_check import LARGE_GAP, CrossCheck

MOST_ROWS = 60
_MOST_SCALARS = 12
_MOST_MESSAGES = 8
_WIDTH = 100
_LEGEND = (
    "Each mode stands beside the median and mean from NUTS; gap is the mode minus the median, in\n"
    f"posterior sd. A fit differs if any of its gaps reaches {LARGE_GAP}."
)


def describe(result: Fit | Fits, check: CrossCheck | None, audit: Audit | None) -> str:
    if isinstance(result, Fit):
        return "\n\n".join(filter(None, _one(result, check, audit)))
    return "\n\n".join(filter(None, _many(result, check, audit)))


def _one(fit: Fit, check: CrossCheck | None, audit: Audit | None) -> Iterator[str]:
    columns = tables.long(fit.batch)
    if not columns["pinned"].any():
        del columns["pinned"]
    yield tables.as_text(with_flags(tables.summarise_fit(fit.batch)), columns, MOST_ROWS)
    if fit.dropped:
        yield f"Rows dropped for a missing value: {fit.dropped:,}"
    if fit.ok and (derived := tables.by_label(fit.batch.derived, 1)):
        values = {"derived": np.array(list(derived)), "value": np.ravel(list(derived.values()))}
        yield tables.as_text("", values, MOST_ROWS)
    yield _levels(fit.batch)
    if check:
        yield tables.as_text(
            with_flags(f"Cross-check {check.heading()}"), check.preview(), MOST_ROWS
        )
    if audit:
        yield tables.as_text(f"Audit: {audit.heading()}", audit.preview(), MOST_ROWS)


def _many(fits: Fits, check: CrossCheck | None, audit: Audit | None) -> Iterator[str]:
    status = {"status": fits.status}
    yield tables.summarise_fits(fits)
    if check:
        fields = {"mode": fits.mode, "median": check.median, "mean": check.mean}
        groups = by_scalar(fits, fields | {"gap": _rounded(check.gap)})
        yield from _blocks(fits.keys, status | {"verdict": check.verdict}, groups)
        yield f"Cross-check of {check.heading()}\n{_LEGEND}"
        yield _messages(fits, check.verdict == "unreliable", check.verdict, check.message)
    else:
        sd = {"sd": fits.sd} if all(part.rows.sd.shape[-1] for part in fits.parts) else {}
        status |= {"dropped": fits.dropped} if fits.dropped.any() else {}
        yield from _blocks(fits.keys, status, by_scalar(fits, {"mode": fits.mode} | sd))
    if audit:
        yield f"Audit: {audit.heading()}"
        fields = {name: _rounded(getattr(audit, name)) for name in AUDITED}
        yield from _blocks(fits.keys, {}, by_scalar(fits, fields))
        yield _messages(fits, fits.ok & (audit.message != ""), fits.status, audit.message)
    yield _levels(fits)
    yield _messages(fits, ~fits.ok, fits.status, fits.message)


def _rounded(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _rounded(value) for name, value in values.items()}
    return list(map(_rounded, values)) if isinstance(values, list) else np.round(values, 2) + 0.0


def _number_format(column: np.ndarray) -> Callable[[float], str]:
    """One count of decimals for the column, so that the eye can compare its rows."""
    sizes = np.abs(column[np.isfinite(column) & (column != 0)])
    if not len(sizes) or np.array_equal(sizes, np.round(sizes, 2)):
        return "{:.2f}".format if sizes.max(initial=0) < 1e9 else "{:.5g}".format
    typical, least, most = np.floor(np.log10([np.median(sizes), sizes.min(), sizes.max()]))
    decimals = int(max(4 - typical, 2 - least, 0))
    return f"{{:.{decimals}f}}".format if decimals + max(most, 0) <= 8 else "{:.4e}".format


def _blocks(keys: Values, verdicts: Values, groups: list[Values]) -> Iterator[str]:
    """Tables that fit the terminal. Each repeats the keys, and no scalar's columns are split."""
    width = max(shutil.get_terminal_size((_WIDTH, 0)).columns, 80)

    def render(parts: list[Values]) -> str:
        columns: Values = {}
        for name, values in (item for part in (keys, *parts) for item in part.items()):
            tables.add_column(columns, name, values)
        floats = {n: v for n, v in columns.items() if v.dtype.kind == "f" and n not in keys}
        formats = {name: _number_format(values) for name, values in floats.items()}
        return pd.DataFrame(columns).to_string(index=False, max_rows=MOST_ROWS, formatters=formats)

    block = [verdicts, *groups[:1]]
    for group in groups[1:_MOST_SCALARS]:
        if len(render([*block, group]).partition("\n")[0]) > width:
            yield render(block)
            block = []
        block.append(group)
    yield render(block)
    if len(groups) > _MOST_SCALARS or len(next(iter(keys.values()), ())) > MOST_ROWS:
        yield "The table is shortened. --out FILE writes every row and column."


def _messages(fits: Fits, chosen: np.ndarray, labels: np.ndarray, messages: np.ndarray) -> str:
    """Each distinct message of the chosen fits, the commonest first, with a fit that has it."""
    at = np.flatnonzero(chosen)
    codes, distinct = pd.factorize(messages[at])
    counts, lines = np.bincount(codes), []
    for code in np.argsort(-counts, kind="stable")[:_MOST_MESSAGES]:
        first = at[np.argmax(codes == code)]
        name = " ".join(
            pd.Index(key[first : first + 1]).astype(str)[0] for key in fits.keys.values()
        )
        more = f" and {counts[code] - 1:,} more" * bool(counts[code] > 1)
        text = f"{name}{more} ({labels[first]}): {with_flags(distinct[code])}"
        lines.append(textwrap.fill(text, _WIDTH, subsequent_indent="  "))
    if len(distinct) > _MOST_MESSAGES:
        lines.append(f"... and {len(distinct) - _MOST_MESSAGES:,} more messages.")
    return "\n".join(lines)


def _levels(fits: Fits) -> str:
    """Without these, a reader could not tell which label ``effect[3]`` belongs to."""
    lines = []
    for name, levels in fits.levels.items():
        codes = ", ".join(f"{code}={text}" for code, text in enumerate(levels[:MOST_ROWS]))
        more = ", ..." * (len(levels) > MOST_ROWS)
        lines.append(textwrap.fill(f"Codes of {name}: {codes}{more}", _WIDTH))
    return "\n".join(lines)
