"""A scalar function as the arrays that it adds up, read from its trace."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmap.tracing.evaluation import Tap, evaluate_taps
from jaxmap.tracing.walker import (
    PLAIN_CALLS,
    Atom,
    Interpreter,
    Path,
    get_dtype,
    get_shape,
    get_size,
)

_KEEPS_SUM = {"reduce_sum", "reshape", "squeeze", "convert_element_type", "copy"}

# A sign, an array, and the scalars that it is multiplied by, each with its power.
type _Summand = tuple[float, Tap, tuple[tuple[Tap, int], ...]]
# Lazy, because only the variables that reach the result through sums need expanding.
type _Expansion = Callable[[], list[_Summand]]


def summands(
    function: Callable[[Any], jax.Array], example: Any
) -> Callable[[Any], list[jax.Array]]:
    jaxpr = jax.make_jaxpr(function)(example)
    inputs = [partial(_keep_whole, (), var) for var in jaxpr.invars]
    terms = _Expander().run(jaxpr, inputs)[0]()
    taps = [tap for _, array, factors in terms for tap in (array, *(f for f, _ in factors))]

    def evaluate_summands(argument: Any) -> list[jax.Array]:
        values, arrays = iter(evaluate_taps(jaxpr, jax.tree.leaves(argument), taps)), []
        for sign, _, factors in terms:
            arrays.append(sign * jnp.asarray(next(values), float))
            for _, power in factors:
                arrays[-1] *= next(values) ** float(power)
        return arrays

    return evaluate_summands


class _Expander(Interpreter[_Expansion]):
    entered = PLAIN_CALLS

    def read_constant(self, atom: Atom, value: Any) -> _Expansion:
        return partial(_keep_whole, self.path, atom)

    def apply(self, eqn: core.JaxprEqn, operands: list[_Expansion]) -> list[_Expansion]:
        return [cache(partial(_expand, self.path, eqn, operands, var)) for var in eqn.outvars]


def _keep_whole(path: Path, atom: Atom) -> list[_Summand]:
    return [(1.0, (path, atom), ())]


def _negate(terms: list[_Summand]) -> list[_Summand]:
    return [(-sign, array, factors) for sign, array, factors in terms]


def _expand(
    path: Path, eqn: core.JaxprEqn, operands: list[_Expansion], var: core.Var
) -> list[_Summand]:
    name, options = eqn.primitive.name, [_keep_whole(path, var)]
    if not jnp.issubdtype(get_dtype(var), jnp.floating):
        return options[0]
    if name in _KEEPS_SUM:
        return operands[0]()
    if name == "neg":
        return _negate(operands[0]())
    if name in ("add", "sub") and all(get_shape(atom) == get_shape(var) for atom in eqn.invars):
        return operands[0]() + (_negate(operands[1]()) if name == "sub" else operands[1]())
    for scalar in {"mul": (1, 0), "div": (1,)}.get(name, ()):
        if not get_shape(eqn.invars[scalar]):
            factor = (path, eqn.invars[scalar]), 1 if name == "mul" else -1
            options.append([(s, a, (*rest, factor)) for s, a, rest in operands[1 - scalar]()])
    return max(options, key=lambda terms: sum(get_size(array[1]) for _, array, _ in terms))
