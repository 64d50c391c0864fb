"""Replacing operations of a traced function by others."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxmap.tracing.digest import compute_digest
from jaxmap.tracing.walker import (
    CONTROL_FLOW,
    PLAIN_CALLS,
    Atom,
    get_bodies,
    get_dtype,
    map_jaxprs,
    replace_equations,
)


class Replacement(NamedTuple):
    """A function that also takes ``extra``: earlier values of the equation's own jaxpr."""

    function: Callable[..., Any]
    extra: tuple[Atom, ...] = ()


# For an equation, a function of its operands that traces to one equation, or None.
type Rule = Callable[[Any], Callable[..., Any] | Replacement | None]

# Bodies that JAX differentiates itself, so a replacement inside one also gives the derivatives.
DIFFERENTIATED_BODIES = PLAIN_CALLS | CONTROL_FLOW


def rewrite_function(
    function: Callable[..., Any],
    make_rule: Callable[[core.Jaxpr], Rule],
    entered: Container[str] = DIFFERENTIATED_BODIES,
) -> Callable[..., Any]:
    """``function`` with some float64 operations replaced, by a rule made from its jaxpr."""

    def call_rewritten(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = _rewrite_jaxpr(jaxpr, make_rule(jaxpr), entered)
        results = core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call_rewritten


def trace_like(function: Callable[..., Any], eqn: Any) -> core.Jaxpr:
    """The jaxpr of ``function`` on operands like those of ``eqn``."""
    operands = (
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type)
        for v in eqn.invars
    )
    return jax.make_jaxpr(function)(*operands)


def is_call_of(function: Callable[..., Any], eqn: core.JaxprEqn) -> bool:
    """Whether ``eqn`` calls this jitted function of JAX's."""
    if eqn.primitive.name != "jit" or function.__name__ not in eqn.params["name"]:
        return False
    try:
        calls = trace_like(function, eqn).eqns
    except TypeError, ValueError:  # another function of that name, which takes other operands
        return False
    digests = [compute_digest(get_bodies(call)) for call in calls]
    return digests == [compute_digest(get_bodies(eqn))]


def _rewrite_jaxpr(jaxpr: core.Jaxpr, rule: Rule, entered: Container[str]) -> core.Jaxpr:
    replacements: dict[int, core.JaxprEqn] = {}  # by id; their bodies are left as they are

    def rewrite_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.outvars and get_dtype(eqn.outvars[0]) == np.float64 and (other := rule(eqn)):
            function, extra = other if isinstance(other, Replacement) else Replacement(other)
            eqn = eqn.replace(invars=[*eqn.invars, *extra])
            (call,) = trace_like(function, eqn).eqns
            eqn = call.replace(invars=eqn.invars, outvars=eqn.outvars)
            replacements[id(eqn)] = eqn
        return eqn

    return map_jaxprs(
        jaxpr,
        lambda body: replace_equations(body, list(map(rewrite_equation, body.eqns))),
        lambda eqn: eqn.primitive.name in entered and id(eqn) not in replacements,
    )
