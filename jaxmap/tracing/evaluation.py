"""Evaluating chosen values of a jaxpr, without the equations that they do not need."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmap.tracing.walker import Atom, Path, get_bodies

type Tap = tuple[Path, Atom]  # a variable, and the plain calls that lead to it


def bind_equation(eqn: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    params = eqn.params | {key: value for key, value in changes.items() if key in eqn.params}
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def select_outputs(
    jaxpr: core.Jaxpr, outputs: Sequence[Atom], keep_effects: bool = False
) -> core.Jaxpr:
    """A jaxpr of the same inputs that computes only ``outputs``."""
    needed = {atom for atom in outputs if isinstance(atom, core.Var)}
    eqns = []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars) or (keep_effects and eqn.effects):
            eqns.append(eqn)
            needed.update(atom for atom in eqn.invars if isinstance(atom, core.Var))
    effects = {effect for eqn in eqns for effect in eqn.effects}
    return jaxpr.replace(outvars=list(outputs), eqns=eqns[::-1], effects=effects)


def evaluate(jaxpr: core.Jaxpr, inputs: Sequence[Any], outputs: Sequence[Atom]) -> list[Any]:
    return core.jaxpr_as_fun(select_outputs(jaxpr, outputs))(*inputs)


def evaluate_taps(jaxpr: core.Jaxpr, inputs: Sequence[Any], taps: Sequence[Tap]) -> list[Any]:
    """The values that the tapped variables take when ``jaxpr`` runs on ``inputs``."""
    indices_by_call: dict[int | None, list[int]] = defaultdict(list)
    for index, (path, _) in enumerate(taps):
        indices_by_call[path[0] if path else None].append(index)
    values: dict[int, Any] = {}
    for position, indices in indices_by_call.items():
        if position is None:
            results = evaluate(jaxpr, inputs, [taps[index][1] for index in indices])
        else:
            eqn = jaxpr.eqns[position]
            inner_taps = [(taps[index][0][1:], taps[index][1]) for index in indices]
            operands = evaluate(jaxpr, inputs, eqn.invars)
            results = evaluate_taps(get_bodies(eqn)[0], operands, inner_taps)
        values.update(zip(indices, results, strict=True))
    return [values[index] for index in range(len(taps))]


def prune_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one result without its dead code, which is then not differentiated."""

    def call_pruned(*args: Any) -> Any:
        jaxpr = jax.make_jaxpr(function)(*args)
        return evaluate(jaxpr, jax.tree.leaves(args), jaxpr.outvars)[0]

    return jax.jit(call_pruned)
