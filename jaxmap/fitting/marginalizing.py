"""Finding the structure that a marginal objective may assume, and finishing its results."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmap.batch.attempts import Cause, End, Ends
from jaxmap.errors import ModelError
from jaxmap.fitting.combinations import (
    MAX_COMBINATIONS,
    TooManyCombinations,
    enumerate_summed_offsets,
)
from jaxmap.marginal.blocks import Blocks, components
from jaxmap.marginal.enumeration import Credit, Enumeration
from jaxmap.marginal.objective import Completed, Flaws, Marginal, Structure
from jaxmap.model.objective import Objective
from jaxmap.model.program import TRACING
from jaxmap.model.spot_checks import spot_points

if TYPE_CHECKING:
    from jaxmap.fitting.compiled import Bound

MAX_BLOCK = 2_000  # effects that are all coupled, and so are factorised as one dense matrix
KEPT_COVARIANCE_VALUES = 10_000_000  # 80 MB; larger roots are computed when cov is read
# The engine allocates results for a whole chunk of fits, which is too much for wider blocks.
_MAX_MAPPED_WIDTH = 16

Bind = Callable[[Structure], "Bound"]


def _marginal(bound: Bound) -> Marginal:
    assert isinstance(bound.objective, Marginal)
    return bound.objective


def _everywhere(bound: Bound, function: Any, members: np.ndarray, *inputs: np.ndarray) -> Any:
    """Run a function at a point of no special symmetry."""
    objective = bound.objective
    x = np.where(objective.discrete, 0.0, spot_points(objective.lower, objective.upper)[4])
    rows = (np.broadcast_to(a, (len(members), *a.shape)) for a in (x, *inputs))
    return bound.map(function, members, *rows)


def _flaws(bound: Bound) -> Flaws:
    return _everywhere(bound, _marginal(bound).flaws, bound.everyone)


def structured(bind: Bind) -> Bound:
    """The cheapest structure that holds for every data set of the stack."""
    bound = bind(Structure())
    if _marginal(bound).summed:
        bound = _enumerated(bind, bound)
    objective, samples = _marginal(bound), np.zeros(0, int)

    def spread(sets: np.ndarray) -> np.ndarray:
        return _everywhere(bound, objective.spread, samples, sets).any(0)

    if not objective.effects.size:
        return bound
    candidate = bound
    while len(leaky := np.flatnonzero((flaws := _flaws(candidate)).has_coupled_blocks)):
        labels = np.zeros(objective.effects.size, int)
        if len(samples) < 8 and leaky[0] not in samples:
            samples = np.append(samples, leaky[: len(samples) + 1])
            labels = components(spread, objective.effects.size)
        if (width := np.unique(labels, return_counts=True)[1].max()) > MAX_BLOCK:
            raise ModelError(
                f"marginalize couples {width:,} values of {', '.join(objective.effects.shapes)}, "
                f"as crossed effects do; the limit for a dense block is {MAX_BLOCK:,}. "
                "Marginalize only effects that split into independent groups."
            )
        candidate = bind(objective.structure._replace(blocks=Blocks(labels)))
    if flaws.is_multimodal.any():
        return bind(_marginal(candidate).structure._replace(is_multimodal=True))
    return candidate


def has_single_inner_mode(objective: Objective) -> bool:
    """If so, the outer density seldom has rival modes, and a few starts are enough."""
    return isinstance(objective, Marginal) and not objective.structure.is_multimodal


def _enumerated(bind: Bind, plain: Bound) -> Bound:
    objective = _marginal(plain)
    shapes, leading = tuple(objective.summed.items()), {s[:1] for s in objective.summed.values()}
    has_units = len(leading) == 1 and () not in leading and not objective.has_ranges_from_summed
    credits: list[Credit] = ["rows", "traced", "joint"] if has_units else ["joint"]
    enumerate_offsets = cache(partial(enumerate_summed_offsets, plain))
    for credit in credits:
        try:
            offsets = enumerate_offsets(1 if credit == "joint" else next(iter(leading))[0])
        except TooManyCombinations:
            break
        bound = bind(Structure(enumeration=Enumeration(shapes, credit, offsets.tobytes())))
        if credit == "joint" or not _flaws(bound).has_coupled_units.any():
            return bound
    raise ModelError(
        f"Summing out {', '.join(objective.summed)} needs more than {MAX_COMBINATIONS:,} "
        "combinations, since the values are not independent along their first axis. Sum them out "
        "in the log joint, as the forward algorithm does for a chain."
    )


def complete(bound: Bound, ends: Ends, keep_cov: bool) -> None:
    """Put the effects' conditional modes in the entries, and their uncertainty in the sd.

    ``ends.cov_root`` gains a column for each effect. Without ``keep_cov`` it loses all columns, and
    ``extend_covariance_root`` computes them on demand.
    """
    objective, outer_roots = _marginal(bound), ends.cov_root
    entry_count, column_count = objective.entries.size, count_root_columns(objective)
    keep_cov &= len(ends) * entry_count * column_count <= KEPT_COVARIANCE_VALUES
    keep_cov = bool(outer_roots.shape[-1]) and (keep_cov or not objective.effects.size)
    ends.cov_root = np.full((len(ends), entry_count, column_count * keep_cov), np.nan)
    is_inner = _get_inner_mask(objective)
    for rows, result in _complete_in_chunks(bound, ends.member, ends.x, ends.end != End.DEAD):
        block = rows[:, None], np.flatnonzero(is_inner)
        ends.entries[block] = result.entries[:, is_inner]
        is_flat = ends.end[rows, None] == End.FLAT
        ends.moving[rows] |= is_inner & is_flat & (np.abs(result.slopes) > 0).any(-1)
        if outer_roots.shape[-1]:
            roots = _propagate_roots(objective, result, outer_roots[rows])
            variance = np.sum(roots**2, -1) + np.sum(result.conditional_root**2, 1)
            ends.sd[block] = np.sqrt(variance[:, is_inner])
            if keep_cov:
                ends.cov_root[rows] = _append_conditional_roots(objective, result, roots)
        unsound = rows[result.is_unsound & (ends.end[rows] != End.UNBOUNDED)]
        ends.end[unsound], ends.cause[unsound] = End.OPEN, Cause.INTEGRAL
    # ``declare`` has clipped these to the ranges that the lowest summed values give.
    ends.entries[:, objective.owner[objective.discrete]] = ends.x[:, objective.discrete]


def count_root_columns(objective: Objective) -> int:
    """The columns of a square root of the entries' covariance."""
    return objective.size + (objective.effects.size if isinstance(objective, Marginal) else 0)


def extend_covariance_root(
    bound: Bound, member: int, x: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """From a root of the outer entries' covariance at ``x``, a root for all the entries."""
    if not isinstance(objective := bound.objective, Marginal):
        return root
    ((_, result),) = _complete_in_chunks(bound, np.array([member]), x[None], np.ones(1, bool))
    roots = _propagate_roots(objective, result, root[None])
    return _append_conditional_roots(objective, result, roots)[0]


def _complete_in_chunks(
    bound: Bound, members: np.ndarray, x: np.ndarray, is_requested: np.ndarray
) -> Iterator[tuple[np.ndarray, Completed]]:
    objective, rows = _marginal(bound), np.flatnonzero(is_requested)
    width = objective.blocks.width if objective.effects.size else 0
    if width > _MAX_MAPPED_WIDTH:
        for row in rows:
            with TRACING, jax.enable_x64():
                result = objective.complete_one(x[row], bound.stack.one(members[row]))
            yield np.array([row]), jax.tree.map(lambda array: np.asarray(array)[None], result)
        return
    size = max(KEPT_COVARIANCE_VALUES // (objective.entries.size * (width + objective.size)), 1)
    for start in range(0, len(rows), size):
        chunk = rows[start : start + size]
        yield chunk, bound.map(objective.complete, members[chunk], x[chunk])


def _get_inner_mask(objective: Marginal) -> np.ndarray:
    is_inner = np.ones(objective.entries.size, bool)
    for name in objective.spans:
        is_inner[objective.entries.spans()[name]] = False
    return is_inner


def _propagate_roots(objective: Marginal, result: Completed, roots: np.ndarray) -> np.ndarray:
    """Fill in the inner entries' rows, by the chain rule through the box."""
    is_inner, slopes = _get_inner_mask(objective), np.nan_to_num(result.slopes)
    box_roots = np.linalg.pinv(slopes[:, ~is_inner]) @ np.nan_to_num(roots[:, ~is_inner])
    return np.where(is_inner[:, None], slopes @ box_roots, roots)


def _append_conditional_roots(
    objective: Marginal, result: Completed, roots: np.ndarray
) -> np.ndarray:
    """The law of total covariance: E[cov(effects | outer)] + cov(E[effects | outer])."""
    if not objective.effects.size:
        return roots
    # The last column collects the blocks' empty positions.
    conditional = np.zeros((*roots.shape[:2], objective.effects.size + 1))
    columns = objective.blocks.index[result.entry_blocks]
    np.put_along_axis(conditional, columns, result.conditional_root.transpose(0, 2, 1), -1)
    return np.concatenate([roots, conditional[..., :-1]], -1)
