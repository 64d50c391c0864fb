"""Dividing a batch among as few compiled shapes as its lengths and its model allow."""

from collections.abc import Callable

import jax
import numpy as np

from jaxmap.data.batch import Batch, Stack
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import Bound, get_stack_program
from jaxmap.fitting.options import Options
from jaxmap.model.model import Values
from jaxmap.model.padding import CannotPad, Padding
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.model.spot_checks import spot_points

_MOST_PADDED_LENGTHS = 5
_TOLERABLE_PADDING = 0.35  # of the true rows
_NEGLIGIBLE_ROWS = 500_000  # fitting this many costs far less than one compile
_REPEATED_ROW = "its gradient is not finite where a row repeats, as with a time step of zero"


def bind_all(model: ModelSnapshot, batches: list[Batch], options: Options) -> list[list[Bound]]:
    """For each batch, the stacks that hold all of its members without a fault."""
    if len(batches) > options.max_compiles:
        _refuse(len(batches), options, _explain_batches(batches))
    stacks, reason = [], ""
    for batch in batches:
        some, cause = _split_by_length(model, batch, np.flatnonzero(np.equal(batch.faults, None)))
        if len(spoiled := _find_spoiled_members(model, some, options)):
            kept = [stack[~np.isin(stack.members, spoiled)] for stack in some]
            some, cause = [*filter(len, kept), *_exact(batch, spoiled)], _REPEATED_ROW
        stacks.append(some)
        if cause:
            reason = f"differ in length, and the model cannot be padded because {cause}"
    if (count := sum(map(len, stacks))) > options.max_compiles:
        _refuse(count, options, reason or "differ widely in length")
    return [[Bound.of(model, stack, options) for stack in some] for some in stacks]


def _explain_batches(batches: list[Batch]) -> str:
    """What differs between batches, apart from their rows."""

    def list_varying(describe: Callable[[Batch], Values]) -> list[str]:
        first, *rest = map(describe, batches)
        return [name for name in first if any(other.get(name) != first[name] for other in rest)]

    if names := list_varying(lambda batch: batch.static):
        return f"differ in the static values {names}, which a NumPy array would not be"
    names = list_varying(
        lambda batch: {name: array.shape[1:] for name, array in (batch.own | batch.columns).items()}
    )
    rows = list(batches[0].columns)
    return f"differ in the shapes of {names}" + (
        f", and only the rows of {rows} are padded, unless rows=[...] names others" if rows else ""
    )


def _refuse(count: int, options: Options, reason: str) -> None:
    raise ModelError(
        f"This batch needs {count} compiles of a few seconds each, and the limit is "
        f"{options.max_compiles}: its data sets {reason}. Change that, or pass "
        f"max_compiles={count}."
    )


def _exact(batch: Batch, members: np.ndarray) -> list[Stack]:
    length = batch.length[members]
    lengths = length[:1] if np.all(length == length[:1]) else np.unique(length)
    return [Stack(batch, members[length == n], int(n), False) for n in lengths]


def _split_by_length(
    model: ModelSnapshot, batch: Batch, members: np.ndarray
) -> tuple[list[Stack], str]:
    """Stacks that are padded where that is provably safe, and the reason where it is not."""
    length = batch.length[members]
    lengths = np.unique(length[length > 0]) if batch.columns else np.zeros(0, int)
    if len(lengths) < 2:
        return _exact(batch, members), ""
    sizes = padded_lengths(length[length > 0])
    size_of = sizes[np.searchsorted(sizes, length)] * (length > 0)

    def pad(chosen: np.ndarray) -> list[Stack]:
        groups = ((members[chosen & (size_of == size)], int(size)) for size in sizes)
        return [Stack(batch, some, size, True) for some, size in groups if len(some)]

    try:
        by_size = {stack.length: get_stack_program(model, stack) for stack in pad(length > 0)}
        programs = {int(n): by_size[sizes[np.searchsorted(sizes, n)]] for n in lengths}
        with jax.enable_x64():
            limit, cause = Padding(model, tuple(batch.columns)).find_unsafe_length(programs)
    except CannotPad as error:
        limit, cause = lengths[-1], str(error)
    except ModelError as error:  # the exact lengths raise it again if it is their fault too
        limit, cause = lengths[-1], f"it cannot take another number of rows ({error})"
    return _exact(batch, members[length <= limit]) + pad(length > limit), cause


def _find_spoiled_members(
    model: ModelSnapshot, stacks: list[Stack], options: Options
) -> np.ndarray:
    """The members whose gradient the added rows make NaN, though their terms are left out."""
    joint = Options() if options.marginalize else options  # a marginal pads as its joint does
    spoiled = [np.zeros(0, int)]
    for stack in stacks:
        lengths = stack.batch.length[stack.members]
        if not stack.is_padded or not (is_short := lengths < stack.length).any():
            continue
        with jax.enable_x64():
            padding, length = Padding(model, stack.row_names), int(lengths[is_short].max())
            if padding.adds_only_repeats(get_stack_program(model, stack), length):
                continue
        suspects = stack[is_short]
        suspects = suspects[_lacks_gradient(Bound.of(model, suspects, joint))]
        # A data set whose gradient is NaN without padding too is invalid, and needs no compile.
        exact = (
            Stack(stack.batch, suspects.members[[at]], int(stack.batch.length[member]), False)
            for at, member in enumerate(suspects.members[: options.max_compiles])
        )
        if not all(_lacks_gradient(Bound.of(model, one, joint))[0] for one in exact):
            spoiled.append(suspects.members)
    return np.concatenate(spoiled)


def _lacks_gradient(bound: Bound) -> np.ndarray:
    """For each member, whether its density is finite at a generic point and its gradient is not."""
    objective = bound.objective
    x = np.where(objective.discrete, 0.0, spot_points(objective.lower, objective.upper)[2])
    points = np.broadcast_to(x, (len(bound.stack), x.size))
    is_finite = np.isfinite(bound.map(objective.loss_and_gradient, bound.everyone, points))
    return is_finite[:, 0] & ~is_finite.all(1)


def padded_lengths(length: np.ndarray, negligible_rows: int = _NEGLIGIBLE_ROWS) -> np.ndarray:
    """A few lengths from a fixed ladder, so that tomorrow's batch can use today's compiles."""
    step = 2 ** np.maximum(np.floor(np.log2(length)).astype(int) - 2, 2)
    rungs, counts = np.unique(-(-length // step) * step, return_counts=True)

    def rows(chosen: list[int]) -> int:
        sizes = np.sort(chosen)
        return int(counts @ sizes[np.searchsorted(sizes, rungs)])

    chosen = [rungs[-1]]
    enough = length.sum() + max(_TOLERABLE_PADDING * length.sum(), negligible_rows)
    while rows(chosen) > enough and len(chosen) < min(_MOST_PADDED_LENGTHS, len(rungs)):
        chosen.append(min(rungs, key=lambda rung: rows([*chosen, rung])))
    return np.unique(chosen)
