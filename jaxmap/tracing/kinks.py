"""Where the log joint may have a kink in a single parameter entry, as under a Laplace prior.

A candidate is an argument of ``abs`` whose every element is affine in at most one entry. Smooth
densities use ``abs`` too, so the solver measures the jump in the slope before it pins anything.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmap.tracing.evaluation import Tap, evaluate_taps
from jaxmap.tracing.walker import (
    PLAIN_CALLS,
    Atom,
    Interpreter,
    get_bodies,
    get_dtype,
    iterate_equations,
)


class _Form(IntEnum):
    CONSTANT = 0
    AFFINE = 1  # each element is a * entry + b, for one entry of the parameters
    GENERAL = 2


_MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "neg", "pad", "reshape", "rev", "scatter", "select_n"),
    *("slice", "split", "squeeze", "stack", "transpose", "unstack"),
}
# Nothing can rest where a log-determinant, log|scale|, is infinite, and a comparison has no slope.
_NO_KINK = {"log", "eq", "ge", "gt", "is_finite", "le", "lt", "ne"}
_KEEPS_ZEROS = {"broadcast_in_dim", "convert_element_type", "neg", "reshape", "squeeze"}


# A variable's form, and the affine variables whose zeros are zeros of it.
type _Known = tuple[_Form, list[Tap]]


class _KinkFinder(Interpreter[_Known]):
    entered = PLAIN_CALLS

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        eqns = list(iterate_equations(jaxpr))
        uses = [eqn.invars for eqn in eqns if eqn.primitive.name not in _NO_KINK]
        uses += [jaxpr.outvars, *(body.outvars for eqn in eqns for body in get_bodies(eqn))]
        self.differentiated = {id(atom) for atoms in uses for atom in atoms}
        self.taps: dict[Tap, None] = {}  # an ordered set

    def read_constant(self, atom: Atom, value: Any) -> _Known:
        return _Form.CONSTANT, []

    def apply(self, eqn: core.JaxprEqn, operands: list[_Known]) -> list[_Known]:
        operands = [
            (form, [(self.path, atom)] if form is _Form.AFFINE else factors)
            for atom, (form, factors) in zip(eqn.invars, operands, strict=True)
        ]
        if eqn.primitive.name == "abs" and id(eqn.outvars[0]) in self.differentiated:
            self.taps |= dict.fromkeys(operands[0][1])
        return [_classify_result(eqn, operands)] * len(eqn.outvars)


def find_kinks(jaxpr: core.Jaxpr, can_kink: Sequence[bool]) -> list[Tap]:
    """The candidates in a function whose leading inputs, one per flag, are the parameters."""
    forms = [_Form.AFFINE if flag else _Form.GENERAL for flag in can_kink]
    forms += [_Form.CONSTANT] * (len(jaxpr.invars) - len(forms))
    finder = _KinkFinder(jaxpr)
    finder.run(jaxpr, [(form, []) for form in forms])
    return list(finder.taps)


def _classify_result(eqn: core.JaxprEqn, operands: list[_Known]) -> _Known:
    name = eqn.primitive.name
    forms = [form for form, _ in operands]
    worst = max(forms, default=_Form.CONSTANT)
    if worst is _Form.CONSTANT:
        return worst, []
    if worst is _Form.AFFINE and jnp.issubdtype(get_dtype(eqn.outvars[0]), jnp.floating):
        shifted = name in ("add", "sub", "mul") and _Form.CONSTANT in forms
        if name in _MOVES or shifted or (name == "div" and forms[1] is _Form.CONSTANT):
            return _Form.AFFINE, []
    if name == "mul":
        return _Form.GENERAL, operands[0][1] + operands[1][1]
    return _Form.GENERAL, operands[0][1] if name == "div" or name in _KEEPS_ZEROS else []


def locate_kinks(
    jaxpr: core.Jaxpr, taps: Sequence[Tap], unflatten: Any, size: int, data: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """For each element of each candidate, the entry that it belongs to and where it is zero.

    ``unflatten`` splits a vector of all ``size`` entries into the parameters. The location is NaN
    for an element that depends on none.
    """

    def arguments(entries: jax.Array) -> jax.Array:
        values = evaluate_taps(jaxpr, [*unflatten(entries), *data], taps)
        return jnp.concatenate([jnp.ravel(value) for value in values])

    offset, linear = jax.linearize(arguments, jnp.zeros(size))
    slope = linear(jnp.ones(size))
    entry = jnp.round(linear(jnp.arange(size, dtype=float)) / slope)
    found = jnp.isfinite(entry)
    return jnp.where(found, entry, 0).astype(int), jnp.where(found, 0.0 - offset / slope, jnp.nan)
