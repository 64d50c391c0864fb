"""Which of a model's operations are replaced by quicker ones that agree with them to rounding.

A result that reaches ``floor``, a comparison or an index keeps JAX's exact value, since a rounding
error would change the answer there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.scipy.special import betaln

from jaxmap.model import arithmetic, convolution, incomplete_gamma, small_matrices, special
from jaxmap.model.primitives import LEAST_ARRAY, Operation, apart, has_short_rows, on_cpu
from jaxmap.tracing.dependence import flag_leading_inputs, trace_dependence
from jaxmap.tracing.discontinuities import find_sensitive_equations
from jaxmap.tracing.evaluation import bind_equation
from jaxmap.tracing.rewriting import (
    DIFFERENTIATED_BODIES,
    Replacement,
    Rule,
    is_call_of,
    rewrite_function,
)
from jaxmap.tracing.walker import (
    Atom,
    get_bodies,
    get_dtype,
    get_shape,
    get_size,
    iterate_equations,
)

# Each with the least array for which it pays: XLA simplifies a scalar's log(exp(x)) away.
_VECTORIZED = {
    "log": (special.log, LEAST_ARRAY),
    "log1p": (special.log1p, LEAST_ARRAY),
    "erf": (special.erf, LEAST_ARRAY),
    "lgamma": (special.lgamma, 1),
    "digamma": (special.digamma, 1),
}
_FACTORISATIONS = ("cholesky", "triangular_solve")
_MATRIX_FUNCTIONS = ("solve", "slogdet")
# These two tables keep JAX's values, so they apply wherever the result goes.
_INCOMPLETE_GAMMA = {"igamma": incomplete_gamma.lower, "igammac": incomplete_gamma.upper}
_FLATTENED = {
    name: jax.jit(apart(getattr(jax.lax, name))) for name in ("exp", "expm1", "logistic", "tanh")
}
_BODIES = DIFFERENTIATED_BODIES | {"custom_jvp_call"}
# The name of a call whose body is never replaced. It outlasts differentiation and vmap, after which
# the model's comparisons can no longer be told from the solver's.
_EXACT_CALL = "jaxmap_exact"


def with_fast_special(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with our operations where JAX's are slow or lack a derivative."""

    def make_rule(jaxpr: core.Jaxpr) -> Rule:
        sensitive = find_sensitive_equations(jaxpr, _has_rounded_substitute)

        def choose(eqn: core.JaxprEqn) -> Operation | None:
            if id(eqn) in sensitive:
                return special.exact_log_beta if is_call_of(betaln, eqn) else _make_exact_call(eqn)
            # A custom derivative traces its function again, so all of it needs the protection.
            if eqn.primitive.name == "custom_jvp_call" and sensitive & _get_nested_ids([eqn]):
                return _make_exact_call(eqn)
            return _choose_substitute(eqn)

        return _skip_exact_calls(jaxpr, choose)

    return rewrite_function(function, make_rule, _BODIES)


def with_fast_loops(program: Callable[..., Any]) -> Callable[..., Any]:
    """For a CPU, the last replacements in a program that is not differentiated again.

    Only then are its shapes known, and the logarithms in rules of differentiation met.
    """

    def choose(eqn: core.JaxprEqn) -> Operation | None:
        flat = _FLATTENED.get(eqn.primitive.name)
        is_flattened = flat and has_short_rows(get_shape(eqn.outvars[0]))
        return flat if is_flattened else _choose_substitute(eqn)

    if not on_cpu():
        return program
    return rewrite_function(program, partial(_skip_exact_calls, rule=choose), _BODIES)


def _make_exact_call(eqn: core.JaxprEqn) -> Operation:
    def call(*operands: jax.Array) -> list[jax.Array]:
        return bind_equation(eqn, operands)

    call.__name__ = _EXACT_CALL
    return jax.jit(call)


def _get_nested_ids(eqns: list[core.JaxprEqn]) -> set[int]:
    return {id(inner) for eqn in eqns for inner in iterate_equations(*get_bodies(eqn))}


def _skip_exact_calls(jaxpr: core.Jaxpr, rule: Rule) -> Rule:
    calls = [eqn for eqn in iterate_equations(jaxpr) if eqn.params.get("name") == _EXACT_CALL]
    protected = _get_nested_ids(calls)
    return lambda eqn: None if id(eqn) in protected else rule(eqn)


def _has_rounded_substitute(eqn: core.JaxprEqn) -> bool:
    """Whatever its size, which ``vmap`` may yet raise."""
    functions = betaln, *(getattr(jnp.linalg, name) for name in _MATRIX_FUNCTIONS)
    names = *_VECTORIZED, *_FACTORISATIONS, "conv_general_dilated"
    return eqn.primitive.name in names or any(is_call_of(one, eqn) for one in functions)


def _choose_substitute(eqn: core.JaxprEqn) -> Operation | None:
    if is_call_of(betaln, eqn):  # its second derivatives take a minute or more to compile
        return special.log_beta
    if eqn.primitive.name in _INCOMPLETE_GAMMA:
        return _INCOMPLETE_GAMMA[eqn.primitive.name]
    if not on_cpu():
        return None
    if eqn.primitive.name == "conv_general_dilated":
        return convolution.lagged(eqn)
    if written_out := _choose_matrix_substitute(eqn):
        return written_out
    faster, least = _VECTORIZED.get(eqn.primitive.name, (None, 0))
    return faster if get_size(eqn.outvars[0]) >= least else None


def _choose_matrix_substitute(eqn: core.JaxprEqn) -> Operation | None:
    rows = get_shape(eqn.invars[0])[-1:] if eqn.invars else ()
    if not rows or not 0 < rows[0] <= small_matrices.MOST_ROWS:
        return None
    if eqn.primitive.name in _FACTORISATIONS:
        return jax.jit(partial(getattr(small_matrices, eqn.primitive.name), **eqn.params))
    for name in _MATRIX_FUNCTIONS:
        if is_call_of(getattr(jnp.linalg, name), eqn) and _has_real_operands(eqn):
            return jax.jit(getattr(small_matrices, name))
    return None


def _has_real_operands(eqn: core.JaxprEqn) -> bool:
    return all(get_dtype(atom) == jnp.float64 for atom in eqn.invars)


def with_quick_arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function(x, *data)``, with quicker quotients and powers where they depend on ``x``."""

    def make_rule(leaf_count: int, jaxpr: core.Jaxpr) -> Rule:
        # Calls may share an equation. An operand is constant only if it is so in all of them.
        varying: dict[int, list[bool]] = {}
        visits = trace_dependence(jaxpr, flag_leading_inputs(jaxpr, leaf_count))
        for eqn, flags in visits:
            varying[id(eqn)] = list(map(max, flags, varying.get(id(eqn), flags), strict=True))
        factors = _find_constant_factors([eqn for eqn, _ in visits], varying)
        sensitive = find_sensitive_equations(jaxpr, _is_real_power)

        def choose(eqn: core.JaxprEqn) -> Operation | Replacement | None:
            flags, is_array = varying.get(id(eqn)), get_size(eqn.outvars[0]) >= LEAST_ARRAY
            if flags and eqn.primitive.name == "div":
                return arithmetic.divide if flags[1] and is_array else None
            if not (flags and any(flags) and _is_real_power(eqn)):
                return None
            is_vectorized = is_array and on_cpu() and id(eqn) not in sensitive
            power = jax.jit(
                arithmetic.vectorized_power if is_vectorized else arithmetic.exact_power
            )
            if id(eqn.invars[0]) in factors:
                return Replacement(power, factors[id(eqn.invars[0])])
            return power if is_vectorized else None

        return choose

    def call_rewritten(x: Any, *data: Any) -> Any:
        return rewrite_function(function, partial(make_rule, len(jax.tree.leaves(x))))(x, *data)

    return call_rewritten


def _find_constant_factors(
    eqns: list[core.JaxprEqn], varying: dict[int, list[bool]]
) -> dict[int, tuple[Atom, ...]]:
    """By the id of each product or quotient that varies, the data of which it is a multiple."""
    factors: dict[int, tuple[Atom, ...]] = {}
    for eqn in eqns:
        factor_count = {"mul": 2, "div": 1, "neg": 1}.get(eqn.primitive.name, 0)
        atoms: list[Atom] = []
        for atom, varies in list(zip(eqn.invars, varying[id(eqn)], strict=True))[:factor_count]:
            if varies:
                atoms += factors.get(id(atom), ())
            elif not isinstance(atom, core.Literal) or atom.val == 0:
                atoms.append(atom)
        if atoms and any(varying[id(eqn)]):
            factors[id(eqn.outvars[0])] = tuple({id(atom): atom for atom in atoms}.values())
    return factors


def _is_real_power(eqn: core.JaxprEqn) -> bool:
    """XLA multiplies out a square, and JAX a power that is an integer."""
    if eqn.primitive.name != "pow":
        return False
    exponent = eqn.invars[1]
    is_square = isinstance(exponent, core.Literal) and exponent.val == 2
    return _has_real_operands(eqn) and not is_square
