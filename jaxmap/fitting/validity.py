"""Finding the data sets that cannot be fitted, and saying why."""

import numpy as np

from jaxmap.batch.attempts import End, Ends
from jaxmap.data.batch import Stack
from jaxmap.data.rows import members_with_nan, missing_message
from jaxmap.fitting.compiled import Bound
from jaxmap.tracing.faults import FaultKind, decode_fault


def find_faulty_members(bound: Bound, first_values: np.ndarray) -> dict[int, str]:
    """The members in which a NaN, an index out of range or an overflow reaches the density.

    Discrete parameters take ``first_values``.
    """
    objective, stack = bound.objective, bound.stack
    members = bound.everyone
    if not objective.can_fault_without_nan:
        members = members[members_with_nan(stack.batch)[stack.members]]
    if not len(members):
        return {}
    x = objective.default.copy()
    x[objective.discrete] = first_values
    codes = bound.map(objective.find_fault, members, np.broadcast_to(x, (len(members), x.size)))
    names = sorted(stack.one(0))
    faulty = zip(members[codes > 0].tolist(), codes[codes > 0].tolist(), strict=True)
    return {member: describe_fault(code, names, stack, member) for member, code in faulty}


def describe_fault(
    code: int, names: list[str], stack: Stack, member: int, first_row: int = 0
) -> str:
    """The message for a code of ``find_fault``, whose data inputs had these ``names``."""
    match decode_fault(code):
        case FaultKind.MISSING, row, position:
            name, batch, row = names[position], stack.batch, first_row + row
            if name in batch.columns:
                return missing_message(name, _row_number(stack, member, row))
            rank = batch.own[name].ndim - 1 if name in batch.own else batch.shared[name].ndim
            return missing_message(name, row if rank else None)
        case FaultKind.INDEX, index, length:
            return (
                f"The model uses the index {index} on an axis of length {length}, which JAX would "
                "silently clamp or drop. Indices count from zero; check them against the shapes of "
                "the parameters and the data. To ignore such rows, mask them with jnp.where."
            )
        case _, bit_count, _:
            return (
                f"The model's integer arithmetic overflows {bit_count} bits, which JAX would "
                "silently wrap. Convert the operands with .astype(float)."
            )


def explain_nonfinite_members(bound: Bound, answers: Ends) -> dict[int, str]:
    """The members that have no finite density, each with the cause."""
    members = answers.member[answers.end == End.DEAD]
    return _why_dead(
        bound, members, members_with_nan(bound.stack.batch)[bound.stack.members[members]]
    )


def _missing(stack: Stack, member: int, row: int = -1) -> str:
    """Name a NaN of this member, in ``row`` if it has one there."""
    found = []
    for name, array in stack.one(member).items():
        if (flags := np.isnan(array)).any():
            rows = np.atleast_1d(flags.any(tuple(range(1, flags.ndim))))
            at = row if 0 <= row < len(rows) and rows[row] else int(rows.argmax())
            number = _row_number(stack, member, at) if name in stack.batch.columns else at
            found.append((at != row, missing_message(name, number if flags.ndim else None)))
    return min(found)[1]


def _row_number(stack: Stack, member: int, row: int) -> int:
    return stack.batch.row_number(stack.members[member], row) if stack.batch.columns else row


def _why_dead(bound: Bound, members: np.ndarray, has_nan: np.ndarray) -> dict[int, str]:
    if not len(members):
        return {}
    terms = bound.at_default(bound.objective.broken_terms, members)
    reasons = {}
    for index, member in enumerate(members.tolist()):
        broken = [(name, int(row[index])) for name, (is_bad, row) in terms.items() if is_bad[index]]
        name, row = broken[0] if broken else ("", -1)
        if has_nan[index]:
            reasons[member] = _missing(bound.stack, member, row) + (
                ""
                if broken
                else " The density is finite but its gradient is not: replace the NaN with "
                "jnp.where before it meets a parameter."
            )
        elif broken:
            is_row = row >= 0 and "likelihood" in name
            place = f" at row {_row_number(bound.stack, member, row)}" if is_row else ""
            reasons[member] = (
                f"No parameter value tried gives a finite density: {name} is not finite{place}. "
                "Check for an observation that the model cannot produce, such as a negative "
                "count; if there is none, declare the parameters' supports or give init."
            )
        else:
            reasons[member] = (
                "The gradient is not finite at any parameter value tried. Look for sqrt or log at "
                "zero, or a jnp.where whose unused branch is NaN or infinite."
            )
    return reasons
