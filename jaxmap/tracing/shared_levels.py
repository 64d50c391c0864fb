"""Which index inputs name the same things, as the two teams in ``skill[won] - skill[lost]`` do."""

from collections import defaultdict
from typing import Any, NamedTuple

from jax.extend import core

from jaxmap.tracing.dependence import make_input_bits, unite, unpack_bits
from jaxmap.tracing.operations import get_index_positions
from jaxmap.tracing.walker import Atom, Dataflow


class _Array(NamedTuple):
    expression: int  # a hash, equal for arrays that are computed in the same way
    inputs: int  # a bit set of those that it is computed from, other than as an index


class _LookupAnalysis(Dataflow[_Array]):
    def read_constant(self, atom: Atom, value: Any) -> _Array:
        return _Array(hash(repr(value) if isinstance(atom, core.Literal) else atom), 0)

    def join(self, first: _Array, second: _Array) -> _Array:
        """The carry of a loop is identified by its initial value."""
        return _Array(first.expression, first.inputs | second.inputs)

    def transfer(self, eqn: core.JaxprEqn, operands: list[_Array]) -> list[_Array]:
        positions = get_index_positions(eqn)
        inputs = unite(
            [x.inputs for position, x in enumerate(operands) if position not in positions]
        )
        expression = eqn.primitive, repr(eqn.params), *(x.expression for x in operands)
        return [_Array(hash((expression, index)), inputs) for index in range(len(eqn.outvars))]


def _list_indexed_axes(eqn: core.JaxprEqn, operands: list[_Array]) -> list[tuple[int, _Array]]:
    if eqn.primitive.name == "dynamic_slice":
        return list(enumerate(operands[1:]))
    if eqn.primitive.name == "gather":
        axes = eqn.params["dimension_numbers"].start_index_map
        return [(axes[0], operands[1])] if len(axes) == 1 else []
    return []


def find_shared_levels(jaxpr: core.Jaxpr, parameter_count: int) -> list[list[bool]]:
    """Sets of inputs that index the same axis of an array, or that are compared with each other.

    Each set is a flag for each input. The first ``parameter_count`` inputs are the parameters, and
    only arrays computed from them count: unrelated inputs may share a constant such as ``eye(3)``.
    """
    analysis = _LookupAnalysis()
    analysis.run(jaxpr, [_Array(index, bit) for index, bit in enumerate(make_input_bits(jaxpr))])
    by_axis: dict[tuple[int, int], int] = defaultdict(int)
    compared = set()
    for eqn, operands in analysis.visits:
        if eqn.primitive.name in ("eq", "ne") and all(x.inputs.bit_count() == 1 for x in operands):
            compared.add(operands[0].inputs | operands[1].inputs)
        for axis, indices in _list_indexed_axes(eqn, operands):
            if operands[0].inputs % (1 << parameter_count):
                by_axis[operands[0].expression, axis] |= indices.inputs
    return [unpack_bits(bits, len(jaxpr.invars)) for bits in {*by_axis.values(), *compared}]
