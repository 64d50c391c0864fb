"""Which inputs of a jaxpr each of its values depends on."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from jax.extend import core

from jaxmap.tracing.walker import Atom, Dataflow

type EquationFilter = Callable[[core.JaxprEqn], bool]


class Dependence(Dataflow[int]):
    """Values are bit sets of inputs. Dependence ends at an equation for which ``stops`` holds."""

    def __init__(self, stops: EquationFilter = lambda _: False) -> None:
        super().__init__()
        self.stops = stops

    def read_constant(self, atom: Atom, value: Any) -> int:
        return 0

    def join(self, first: int, second: int) -> int:
        return first | second

    def transfer(self, eqn: core.JaxprEqn, operands: list[int]) -> list[int]:
        return [0 if self.stops(eqn) else unite(operands)] * len(eqn.outvars)


def unite(bit_sets: Sequence[int]) -> int:
    return reduce(operator.or_, bit_sets, 0)


def make_input_bits(jaxpr: core.Jaxpr) -> list[int]:
    return [1 << index for index in range(len(jaxpr.invars))]


def unpack_bits(bit_set: int, count: int) -> list[bool]:
    return [bool(bit_set >> index & 1) for index in range(count)]


def flag_leading_inputs(jaxpr: core.Jaxpr, count: int) -> list[bool]:
    return [index < count for index in range(len(jaxpr.invars))]


def trace_dependence(
    jaxpr: core.Jaxpr, flags: Sequence[bool], stops: EquationFilter = lambda _: False
) -> list[tuple[core.JaxprEqn, list[bool]]]:
    """Each equation at any depth, and which of its operands depend on the flagged inputs."""
    analysis = Dependence(stops)
    analysis.run(jaxpr, flags)
    return [(eqn, list(map(bool, operands))) for eqn, operands in analysis.visits]


def find_used_inputs(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input, whether it can affect the outputs."""
    return unpack_bits(unite(Dependence().run(jaxpr, make_input_bits(jaxpr))), len(jaxpr.invars))
