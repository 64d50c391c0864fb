"""How a program uses its integer inputs: as indices, as values, or in arithmetic that can wrap."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmap.tracing.dependence import Dependence, make_input_bits, unite, unpack_bits
from jaxmap.tracing.operations import MOVEMENTS, get_index_positions
from jaxmap.tracing.walker import Atom, Dataflow, get_dtype

INDEX, VALUE = "index", "value"

_GROWING = {
    *("add", "cumprod", "cumsum", "dot_general", "integer_pow", "mul", "reduce_prod"),
    *("reduce_sum", "square"),
}
_EXPONENT_SHIFT = "shift_right_logical"  # how an integer power reads an exponent that is traced


class _Labels(NamedTuple):
    """Bit sets of inputs."""

    copied: int = 0  # whose elements this array holds unchanged
    computed: int = 0  # from whose values it was computed


class _UsageAnalysis(Dataflow[_Labels]):
    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.indices = 0
        # Two kinds of constant are followed as if they were inputs.
        self.range_bit, self.impossible_bit = 1 << input_count, 2 << input_count

    def read_constant(self, atom: Atom, value: Any) -> _Labels:
        if not isinstance(value, np.ndarray | np.generic | float | int):
            return _Labels()
        if np.size(value) > 1 and np.array_equal(np.ravel(value), np.arange(np.size(value))):
            return _Labels(self.range_bit)
        return _Labels(self.impossible_bit if np.all(value == -np.inf) else 0)

    def join(self, first: _Labels, second: _Labels) -> _Labels:
        return _Labels(first.copied | second.copied, first.computed | second.computed)

    def transfer(self, eqn: core.JaxprEqn, operands: list[_Labels]) -> list[_Labels]:
        return [self._label_result(eqn, operands)] * len(eqn.outvars)

    def _label_result(self, eqn: core.JaxprEqn, operands: list[_Labels]) -> _Labels:
        name, positions = eqn.primitive.name, get_index_positions(eqn)
        copied = unite([labels.copied for labels in operands])
        computed = unite([labels.computed for labels in operands])
        if name == "iota":
            return _Labels(self.range_bit)
        if name in MOVEMENTS or name == "convert_element_type":
            return _Labels(copied, computed)
        if positions:
            self.indices |= unite([operands[position].copied for position in positions])
            tables = [x.copied for position, x in enumerate(operands) if position not in positions]
            is_copy = not name.startswith("scatter-")
            return (
                _Labels(unite(tables), computed)
                if is_copy
                else _Labels(0, unite(tables) | computed)
            )
        if name in ("eq", "ne") and all(labels.copied for labels in operands):  # one-hot coding
            if eqn.invars[0] is not eqn.invars[1] and not copied & self.impossible_bit:
                self.indices |= copied
            return _Labels(0, computed)
        if name == "select_n" and len(operands) == 3:
            predicate, if_false, if_true = operands
            # JAX adds the length to a negative index, which leaves a code unchanged.
            if if_false.copied and predicate == if_true == _Labels(0, if_false.copied):
                return if_false
            # NumPyro gives -inf to an observation outside the support, which only validates it.
            if if_false.copied == self.impossible_bit:
                return if_true
        return _Labels(0, copied | computed)


def classify_inputs(jaxpr: core.Jaxpr) -> list[frozenset[str]]:
    """For each input, whether it is used as an ``INDEX``, and whether its ``VALUE`` matters."""
    count = len(jaxpr.invars)
    analysis = _UsageAnalysis(count)
    outputs = analysis.run(jaxpr, [_Labels(bit) for bit in make_input_bits(jaxpr)])
    values = unite([labels.copied | labels.computed for labels in outputs])
    flags = zip(unpack_bits(analysis.indices, count), unpack_bits(values, count), strict=True)
    return [frozenset([INDEX] * is_index + [VALUE] * is_value) for is_index, is_value in flags]


def has_signed_result(eqn: core.JaxprEqn) -> bool:
    """Unsigned arithmetic, as in a random number generator, wraps on purpose."""
    return any(jnp.issubdtype(get_dtype(var), jnp.signedinteger) for var in eqn.outvars)


def can_overflow(eqn: core.JaxprEqn) -> bool:
    """Whether integer results can be far larger than the operands. An offset does not count."""
    name = eqn.primitive.name
    is_offset = name == "add" and any(isinstance(atom, core.Literal) for atom in eqn.invars)
    return name in _GROWING and not is_offset and has_signed_result(eqn)


def find_overflowing_inputs(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input, whether it is an integer that reaches arithmetic which can overflow."""
    bits = [
        bit * jnp.issubdtype(get_dtype(var), jnp.signedinteger)
        for bit, var in zip(make_input_bits(jaxpr), jaxpr.invars, strict=True)
    ]
    analysis = Dependence(lambda eqn: not has_signed_result(eqn))
    analysis.run(jaxpr, bits)
    reached = [
        unite(operands)
        for eqn, operands in analysis.visits
        if can_overflow(eqn) or eqn.primitive.name == _EXPONENT_SHIFT
    ]
    return unpack_bits(unite(reached), len(bits))
