"""What to tell the user about a fit: the parameter, the cause and a remedy."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from jaxmap.batch.attempts import Cause, End, Ends
from jaxmap.model.objective import Objective

CONVERGED = "A certified local maximum, the highest found."

_NAMED = 5
_MODES_NOTE = " Other starts found"
_SINGULARITY_NOTE = " Another start ran into a singularity"


def listing(labels: Iterable[str], count: int) -> str:
    shown = ", ".join(label for label, _ in zip(labels, range(_NAMED), strict=False))
    return shown + (f" and {count - _NAMED:,} more" if count > _NAMED else "")


def _names(objective: Objective, entries: np.ndarray) -> str:
    return listing(map(objective.entries.label, entries), len(entries))


def _heading(objective: Objective, ends: Ends, row: int) -> str:
    entry = objective.owner[ends.culprit[row]]
    label, cause = objective.entries.label(entry), ends.cause[row]
    if cause in (Cause.LOWER_EDGE, Cause.UPPER_EDGE):
        return f"{label} approaches the edge of its support"
    # A coordinate that is bounded above alone runs the other way from its parameter.
    is_bounded = np.isfinite(objective.lower[ends.culprit[row]])
    falls = ends.entries[row, entry] < 0 if is_bounded else cause == Cause.MINUS_INFINITY
    return f"{label} goes to {'minus ' * bool(falls)}infinity"


def _on_hierarchy(objective: Objective, ends: Ends, row: int) -> str:
    """Effects that have collapsed with their scale are those whose entries have become equal."""
    values = objective.entries.split(ends.entries[row])
    scale = abs(ends.entries[row, objective.owner[ends.culprit[row]]])
    collapsed = [
        name
        for name in objective.spans
        if values[name].size > 1
        and name not in objective.discrete_names
        and np.ptp(values[name], 0).min() <= 100 * scale + 1e-12 * np.abs(values[name]).max()
    ]
    return f" This looks like a collapsed hierarchy: pass marginalize={collapsed}." * bool(
        collapsed
    )


def explain(objective: Objective, ends: Ends, row: Any) -> str:
    end, cause = ends.end[row], ends.cause[row]
    if end == End.CERTIFIED:
        edges = objective.owner[np.abs(ends.pinned[row]) == 1]
        if not len(edges):
            return CONVERGED
        return (
            f"The mode has {_names(objective, edges)} exactly on the edge of the support, where "
            "no sd applies. For an interior mode, use a prior that vanishes at the edge, or "
            "coordinates='unconstrained'."
        )
    if end == End.FLAT:
        moving = _names(objective, np.flatnonzero(ends.moving[row]))
        return (
            f"The density is level along a ridge in {moving}"
            ", so the data and the prior do not single out a value. Add a proper prior, or remove "
            "an unused parameter or a collinear column."
        )
    if end == End.UNBOUNDED and cause in (Cause.LOWER_EDGE, Cause.UPPER_EDGE):
        return (
            f"The density grows without limit as {_heading(objective, ends, row)}, so there is no "
            "mode. Check for constant data or an exact fit; otherwise use a prior that vanishes "
            "at that edge." + _on_hierarchy(objective, ends, row)
        )
    if end == End.UNBOUNDED:
        return (
            f"The density keeps rising as {_heading(objective, ends, row)}, so there is no mode: "
            "the data do not limit it, as with separated classes. Give it a proper prior, or in a "
            "hierarchy marginalize the group effects."
        )
    if cause == Cause.INTEGRAL:
        return (
            f"The integral over {', '.join(objective.entries.shapes.keys() - objective.spans)} "
            "cannot be trusted where the search ended: a scale has collapsed. Check for constant "
            "data or an exact fit, and return jm.Terms with the priors in a dict."
        )
    if ends.culprit[row] < 0:
        return "No mode could be certified within the budget. Give init, or loosen tol."
    label = objective.entries.label(objective.owner[ends.culprit[row]])
    if cause == Cause.WALL:
        return (
            f"The search stopped where the density ceases to be finite in {label}. Declare that "
            "limit as the parameter's support."
        )
    return (
        f"No mode could be certified within the budget; the search stalled on {label}. The density "
        "may have a kink, a jump or no curvature there. Smooth it, add a prior, or give init."
    )


def _note_on_modes(count: int) -> str:
    return f"{_MODES_NOTE} {count} other mode{'s' * (count > 1)}; see `modes`." if count else ""


def recount_rivals(messages: np.ndarray, earlier: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """``messages`` with these ``counts`` of other modes, and any singularity noted ``earlier``."""

    @cache
    def rewrite(message: str, earlier_message: str, count: int) -> str:
        explanation = message.partition(_MODES_NOTE)[0].partition(_SINGULARITY_NOTE)[0]
        singularity = "".join(earlier_message.partition(_SINGULARITY_NOTE)[1:])
        return explanation + _note_on_modes(count) + singularity

    return np.frompyfunc(rewrite, 3, 1)(messages, earlier, counts)


def note_on_rivals(objective: Objective, others: Ends, rows: np.ndarray) -> str:
    """What to add when other starts ended elsewhere."""
    note = _note_on_modes(int(np.sum(others.end[rows] == End.CERTIFIED)))
    if len(runaways := rows[others.end[rows] == End.UNBOUNDED]):
        note += (
            f"{_SINGULARITY_NOTE}: the density is unbounded or still rising as "
            f"{_heading(objective, others, runaways[0])}. This is the best proper mode."
        )
    return note
