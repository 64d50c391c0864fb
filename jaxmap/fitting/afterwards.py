"""What a result computes only when it is first read."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxmap.batch.covariance import CovarianceRoots
from jaxmap.data.batch import Stack
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.marginalizing import count_root_columns, extend_covariance_root
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part, has_sd
from jaxmap.model.model import Run, Values
from jaxmap.model.padding import CannotPad, Padding
from jaxmap.model.snapshot import cached

MAX_COVARIANCE = 10_000  # entries of one fit; the matrix then takes 800 MB


def attached(part: Part, wanted: str) -> Bound:
    if part.bound is None:
        raise ModelError(
            f"{wanted} needs the model and the data, and this result holds numbers only. "
            "Call attach(model, data) on it first."
        )
    stack = part.bound.stack
    stack.batch.check_unchanged(stack.members[part.rows.member])
    return part.bound


def is_fitted(part: Part) -> bool:
    return bool(np.any(part.rows.member >= 0))


def derived(part: Part) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """The derived quantities, in groups of the same shapes, each with its fits' positions."""
    if not is_fitted(part):
        return []
    bound, rows = attached(part, "derived"), part.rows
    stack, objective = bound.stack, bound.objective
    members = stack.members[rows.member]
    lengths, modes, has_answer = stack.batch.length[members], rows.mode, rows.known.any(1)

    def evaluate(source: Bound, indices: np.ndarray, chosen: np.ndarray | slice) -> Values:
        values, known = (
            source.map(source.objective.derived, indices, modes[chosen]),
            has_answer[chosen],
        )
        if known.all():
            return values
        # A comparison would turn NaN into a plausible value.
        return {name: np.where(known, value.T, np.nan).T for name, value in values.items()}

    row_axes = _find_derived_row_axes(bound, lengths) if stack.is_padded else {}
    if row_axes is not None:
        padded = evaluate(bound, rows.member, slice(None))
        if not row_axes:
            return [(rows.position, padded)]
    results = []
    for length in np.unique(lengths).tolist():
        chosen = np.flatnonzero(lengths == length)
        if row_axes is None:
            exact = Stack(stack.batch, members[chosen], length, False)
            unpadded = Bound.of(objective.model, exact, Options(prior=objective.prior))
            values = evaluate(unpadded, unpadded.everyone, chosen)
        else:
            values = {name: value[chosen] for name, value in padded.items()}
            for name, axis in row_axes.items():
                row_count = values[name].shape[1 + axis] - (stack.length - length)
                values[name] = values[name].take(np.arange(row_count), 1 + axis)
        results.append((rows.position[chosen], values))
    return results


def _read_derived(run: Run) -> Values:
    return run.derived()


def _find_derived_row_axes(bound: Bound, lengths: np.ndarray) -> dict[str, int] | None:
    """The row axis of each quantity that has one; None if padding could change any quantity."""
    program = bound.objective.program
    if not program.traced.result.derived:
        return {}
    padding = Padding(bound.objective.model, bound.stack.row_names, _read_derived)
    with jax.enable_x64(), suppress(CannotPad):
        if not padding.find_unsafe_length(dict.fromkeys(np.unique(lengths).tolist(), program))[0]:
            return padding.find_row_axes(program)
    return None


def covariance_roots(part: Part) -> np.ndarray:
    """For each fit, a matrix whose product with its transpose is the covariance."""
    rows, size = part.rows, part.entries.size
    if rows.cov_root.shape[-1] or not len(known := np.flatnonzero(has_sd(part).any(1))):
        return rows.cov_root
    _refuse_past_limit("cov", size)
    roots = np.full((len(rows), size, count_root_columns(attached(part, "cov").objective)), np.nan)
    for row in known:
        roots[row] = _root(part, row, "cov")
    return roots


def covariances(part: Part) -> np.ndarray:
    _refuse_past_limit("cov", part.entries.size)
    roots, defined = covariance_roots(part), has_sd(part)
    cov = roots @ roots.transpose(0, 2, 1)
    if part.rows.sd.shape[-1]:  # format 1 roots lack the effects' conditional variance
        np.einsum("mii->mi", cov)[:] = part.rows.sd**2
    cov[~(defined[:, :, None] & defined[:, None, :])] = np.nan
    return cov


def standard_deviations(part: Part) -> np.ndarray:
    rows = part.rows
    if not rows.sd.shape[-1]:
        defined = has_sd(part)
        sd = np.full(defined.shape, np.nan)
        for row in np.flatnonzero(defined.any(1)):
            _refuse_past_limit("sd", part.entries.size)
            root = _root(part, row, "sd")
            sd[row] = np.sqrt(np.einsum("ij,ij->i", root, root))
        rows.sd = np.where(defined, sd, np.nan)
    return rows.sd


def _root(part: Part, row: Any, wanted: str) -> np.ndarray:
    """A root of one fit's covariance, from the curvature at its mode."""
    bound, rows = attached(part, wanted), part.rows
    objective = bound.objective
    roots = cached(
        objective.model, (CovarianceRoots, objective), lambda: CovarianceRoots(objective)
    )
    x = bound.map(
        objective.locate, rows.member[[row]], rows.last[[row]], np.zeros(1, bool), np.zeros(1)
    )
    free = has_sd(part)[row, objective.owner]
    with jax.enable_x64():
        root = roots(x[0][0], free, bound.stack.one(rows.member[row]))
    return extend_covariance_root(bound, rows.member[row], x[0][0], root)


def _refuse_past_limit(wanted: str, size: int) -> None:
    if size > MAX_COVARIANCE:
        raise ModelError(
            f"{wanted} needs a dense matrix of the {size:,} parameter values; the limit is "
            f"{MAX_COVARIANCE:,}."
        )
