"""Which results reach an operation that can turn a rounding error into a different answer."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmap.tracing.dependence import Dependence, unite
from jaxmap.tracing.walker import get_bodies, get_dtype, iterate_equations

_STEP_FUNCTIONS = frozenset({"floor", "ceil", "round", "sign", "rem", "reduce_precision", "sort"})


def find_sensitive_equations(
    jaxpr: core.Jaxpr, is_candidate: Callable[[core.JaxprEqn], bool]
) -> set[int]:
    """The ids of the candidates whose results reach a step function, a comparison or an integer.

    A candidate that is a call counts as one continuous operation, whatever its body compares.
    """
    candidates = [eqn for eqn in iterate_equations(jaxpr) if is_candidate(eqn)]
    if not candidates:
        return set()
    analysis = _Sensitivity(candidates)
    analysis.run(jaxpr, [0] * len(jaxpr.invars))
    return {key for key, bit in analysis.bits.items() if bit & analysis.sensitive}


class _Sensitivity(Dependence):
    """Values are bit sets of the candidates that they depend on."""

    def __init__(self, candidates: list[core.JaxprEqn]) -> None:
        super().__init__()
        self.bits = {id(eqn): 1 << index for index, eqn in enumerate(candidates)}
        self.sensitive = 0
        self.body_bits: dict[int, int] = {}  # calls of one function share a body
        for eqn in candidates:
            for body in get_bodies(eqn):
                self.body_bits[id(body)] = self.body_bits.get(id(body), 0) | self.bits[id(eqn)]

    def run(self, jaxpr: core.Jaxpr, inputs: Sequence[int]) -> list[int]:
        if id(jaxpr) in self.body_bits:
            return [unite(inputs) | self.body_bits[id(jaxpr)]] * len(jaxpr.outvars)
        return super().run(jaxpr, inputs)

    def transfer(self, eqn: core.JaxprEqn, operands: list[int]) -> list[int]:
        if _tests_finiteness(eqn):
            return [0]
        is_real = all(jnp.issubdtype(get_dtype(var), jnp.inexact) for var in eqn.outvars)
        if not is_real or eqn.primitive.name in _STEP_FUNCTIONS:
            self.sensitive |= unite(operands)
        return [unite(operands) | self.bits.get(id(eqn), 0)] * len(eqn.outvars)


def _tests_finiteness(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in ("eq", "ne"):
        return eqn.primitive.name == "is_finite"
    literals = [atom.val for atom in eqn.invars if isinstance(atom, core.Literal)]
    return eqn.invars[0] is eqn.invars[1] or not np.isfinite(literals).all()
