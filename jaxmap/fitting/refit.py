"""Continuing a result's fits from their own modes, with other options."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxmap.fitting import afterwards
from jaxmap.fitting.marginalizing import count_root_columns
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part, Points, Rows
from jaxmap.fitting.results import Fits
from jaxmap.fitting.run import Unit, fit_unit


def refit(fits: Fits, purpose: str, **changes: Any) -> Fits:
    """Search once from each fit's mode, with ``changes`` applied to the options.

    A multistart could end at another mode, such as the same one with its labels exchanged, so only
    a fit that has no mode gets one. The result has the same parts and rows as ``fits``, and
    keeps every covariance.
    """
    options = replace(fits.origin.options, **changes)
    is_same = _has_same_density(options, fits.origin.options)
    parts = [_refit_part(part, options, is_same, purpose) for part in fits.parts]
    return Fits(parts, fits.typed_keys, replace(fits.origin, options=options), fits.index)


def _has_same_density(first: Options, second: Options) -> bool:
    # Without a prior there is no Jacobian, so the coordinates do not matter.
    is_same_jacobian = not first.prior or first.coordinates == second.coordinates
    is_same_joint = first.prior == second.prior and first.marginalize == second.marginalize
    return is_same_joint and is_same_jacobian


def _refit_part(part: Part, options: Options, is_same_density: bool, purpose: str) -> Part:
    if not afterwards.is_fitted(part):
        return part
    bound, rows = afterwards.attached(part, purpose), part.rows
    if is_same_density and rows.cov_root.shape[-1] == count_root_columns(bound.objective):
        return part
    has_mode = ~np.isnan(rows.log_density)
    initial_values = np.where(has_mode[:, None], rows.last, np.nan)
    pieces = []
    for selected, starts in ((has_mode, 1), (~has_mode, options.starts)):
        if len(index := np.flatnonzero(selected)):
            stack = bound.stack[rows.member[index]]
            unit = Unit(stack, rows.position[index], initial_values[index], keep_cov=True)
            pieces.append(fit_unit(bound.objective.model, replace(options, starts=starts), unit))
            pieces[-1].rows.member = rows.member[index]
    joined = Rows.join([piece.rows for piece in pieces])
    others = Points.join([piece.others for piece in pieces])
    assert pieces[0].bound
    return replace(
        pieces[0],
        rows=joined[np.argsort(np.argsort(~has_mode, kind="stable"))],
        others=others[np.argsort(others.position, kind="stable")],
        bound=replace(pieces[0].bound, stack=bound.stack),
    )
