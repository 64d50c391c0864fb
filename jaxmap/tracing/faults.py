"""Whether a missing value, an index out of range or an integer overflow reaches a result.

This is dynamic taint analysis (Schwartz, Avgerinos and Brumley 2010) as a JAX function, so it runs
on every data set of a batch. Each element carries a code that names the fault it depends on, or
zero. A fault is masked where the data alone selects another branch or multiplies it by zero.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxmap.tracing import operations
from jaxmap.tracing.dependence import Dependence, trace_dependence
from jaxmap.tracing.evaluation import bind_equation
from jaxmap.tracing.indexing import find_invalid_indices, needs_index_check
from jaxmap.tracing.usage import can_overflow, has_signed_result
from jaxmap.tracing.walker import (
    Atom,
    Interpreter,
    get_dtype,
    get_shape,
    split_scan_operands,
    split_while_operands,
)

_FIELD_BITS = 30  # of each of the two numbers in a code, which then fits an int64
_FIELD_MIDDLE = 1 << (_FIELD_BITS - 1)


class FaultKind(IntEnum):
    """The highest is reported, since a missing index is also out of range."""

    OVERFLOW = 1  # with the number of bits
    INDEX = 2  # with the index and the length of its axis
    MISSING = 3  # with the row and the position of the input


def _encode_fault(kind: FaultKind, flags: Any, first: Any, second: Any = 0) -> jax.Array:
    """Smaller numbers give larger codes, so that a maximum finds the first faulty row."""
    if jnp.result_type(int) != np.int64:
        return jnp.where(flags, int(kind), 0)
    code: Any = int(kind)
    for number in first, second:
        field = jnp.clip(_FIELD_MIDDLE - jnp.asarray(number, int), 0, 2 * _FIELD_MIDDLE - 1)
        code = code << _FIELD_BITS | field
    return jnp.where(flags, code, 0)


def decode_fault(code: int) -> tuple[FaultKind, int, int]:
    rest, second = divmod(code, 1 << _FIELD_BITS)
    kind, first = divmod(rest, 1 << _FIELD_BITS)
    return FaultKind(kind), _FIELD_MIDDLE - first, _FIELD_MIDDLE - second


def find_fault(
    jaxpr: core.Jaxpr, parameters: Sequence[Any], data: Sequence[Any]
) -> list[jax.Array]:
    """For each element of each output, the code of a fault that reaches it, or zero."""
    inputs = [_Tainted(value, None, True) for value in parameters]
    for position, array in enumerate(map(jnp.asarray, data)):
        row = lax.broadcasted_iota(int, array.shape, 0) if array.ndim else 0
        code = _encode_fault(FaultKind.MISSING, jnp.isnan(array), row, position)
        inputs.append(_Tainted(array, code if jnp.issubdtype(array.dtype, jnp.inexact) else None))
    return [output.get_codes() for output in _FaultTracker().run(jaxpr, inputs)]


def find_data_fault(
    jaxpr: core.Jaxpr, parameters: Sequence[Any], data: Sequence[Any]
) -> list[jax.Array]:
    """As ``find_fault``, for results that may be NaN and are read at other parameter values.

    It reports only the indices and the overflows that the data alone decides.
    """
    inputs = [*(_Tainted(value, None, True) for value in parameters), *map(_Tainted, data)]
    return [output.get_codes() for output in _FaultTracker(is_data_only=True).run(jaxpr, inputs)]


def can_fault_without_nan(jaxpr: core.Jaxpr) -> bool:
    flags = [jnp.issubdtype(get_dtype(var), jnp.signedinteger) for var in jaxpr.invars]
    return any(
        needs_index_check(eqn) or (_can_wrap(eqn) and (any(reached) or "pow" in eqn.primitive.name))
        for eqn, reached in trace_dependence(jaxpr, flags, lambda eqn: not has_signed_result(eqn))
    )


class _Tainted(NamedTuple):
    value: Any
    code: Any = None  # broadcasts to the value; None where no fault can reach it
    has_parameter: bool = False

    def get_codes(self) -> jax.Array:
        code = jnp.asarray(0 if self.code is None else self.code, int)
        return jnp.broadcast_to(code, jnp.shape(self.value))

    def is_fixed_at(self, constant: Any) -> Any:
        """Where the data alone, and no fault, makes the value equal to ``constant``."""
        return not self.has_parameter and (self.value == constant) & (self.get_codes() == 0)


def _merge_codes(*codes: Any) -> Any:
    present = [code for code in codes if code is not None]
    return reduce(jnp.maximum, present) if present else None


def _reduce_codes(code: Any, axes: Any = None, keepdims: bool = False) -> Any:
    return None if code is None else jnp.max(code, axes, initial=0, keepdims=keepdims)


def _can_wrap(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type" or not has_signed_result(eqn):
        return can_overflow(eqn)
    return get_dtype(eqn.invars[0]).itemsize > get_dtype(eqn.outvars[0]).itemsize


def _find_overflow(eqn: core.JaxprEqn, values: list[Any]) -> jax.Array:
    floats = [jnp.asarray(value, float) for value in values]
    if eqn.primitive.name != "convert_element_type":
        floats = bind_equation(eqn, floats, out_dtype=None, preferred_element_type=None)
    bit_count = 8 * get_dtype(eqn.outvars[0]).itemsize
    return _encode_fault(
        FaultKind.OVERFLOW, jnp.abs(floats[0]) >= 2.0 ** (bit_count - 1), bit_count
    )


def _propagate_elementwise(eqn: core.JaxprEqn, operands: list[_Tainted]) -> Any:
    name = eqn.primitive.name
    if name == "is_finite" or (name in ("eq", "ne") and eqn.invars[0] is eqn.invars[1]):
        return None  # the model tests for NaN
    if name == "select_n" and not operands[0].has_parameter:
        cases = [case.get_codes() for case in operands[1:]]
        return _merge_codes(operands[0].code, lax.select_n(operands[0].value, *cases))
    code = _merge_codes(*(operand.code for operand in operands))
    if name in ("mul", "and") or (name == "or" and get_dtype(eqn.outvars[0]) == np.bool_):
        for operand in operands:
            code = jnp.where(operand.is_fixed_at(name == "or"), 0, code)
    if name in ("eq", "ne") and jnp.issubdtype(get_dtype(eqn.invars[0]), jnp.floating):
        for operand in operands:  # a test for infinity, as nan_to_num makes beside that for NaN
            code = jnp.where(operand.is_fixed_at(np.inf) | operand.is_fixed_at(-np.inf), 0, code)
    return code


def _propagate_product(eqn: core.JaxprEqn, operands: list[_Tainted]) -> Any:
    contracted, batch = eqn.params["dimension_numbers"]
    shape, codes, start = get_shape(eqn.outvars[0]), [], len(batch[0])
    for operand, summed, paired in zip(operands, contracted, batch, strict=True):
        free = [a for a in range(jnp.ndim(operand.value)) if a not in (*summed, *paired)]
        code = operand.get_codes().transpose(*paired, *free, *summed)
        code = _reduce_codes(code, tuple(range(len(paired) + len(free), code.ndim)))
        axes = (*range(len(paired)), *range(start, start + len(free)))
        codes.append(lax.broadcast_in_dim(code, shape, axes))
        start += len(free)
    return _merge_codes(*codes)


def _propagate_indexed(eqn: core.JaxprEqn, operands: list[_Tainted], is_data_only: bool) -> Any:
    name, positions = eqn.primitive.name, operations.get_index_positions(eqn)
    index_code = _merge_codes(*(operands[position].code for position in positions))
    is_skipped = is_data_only and any(operands[position].has_parameter for position in positions)
    if needs_index_check(eqn) and not is_skipped:
        invalid = find_invalid_indices(eqn, [operand.value for operand in operands])
        index_code = _merge_codes(index_code, _encode_fault(FaultKind.INDEX, *invalid))
    if index_code is not None and name.startswith(("gather", "scatter")):
        numbers = eqn.params["dimension_numbers"]
        index_code = _reduce_codes(jnp.broadcast_to(index_code, get_shape(eqn.invars[1])), -1)
        window_axes = numbers.offset_dims if name == "gather" else numbers.update_window_dims
        index_code = jnp.expand_dims(index_code, tuple(map(int, window_axes)))
        if name in ("scatter-add", "scatter-sub"):  # dropping a zero loses nothing
            index_code = jnp.where(operands[2].is_fixed_at(0), 0, index_code)
    if name != "gather":
        index_code = _reduce_codes(index_code)
    if all(x.code is None for position, x in enumerate(operands) if position not in positions):
        return index_code
    arguments = [x.value if at in positions else x.get_codes() for at, x in enumerate(operands)]
    if name in operations.SCATTERS:
        scatter: Any = lax.scatter if name == "scatter" else lax.scatter_max
        moved = scatter(*arguments, eqn.params["dimension_numbers"], mode=eqn.params["mode"])
    else:
        (moved,) = bind_equation(eqn, arguments, fill_value=0)
    return _merge_codes(moved, index_code)


def _propagate_codes(eqn: core.JaxprEqn, operands: list[_Tainted]) -> list[Any]:
    name, count = eqn.primitive.name, len(eqn.outvars)
    if all(operand.code is None for operand in operands):
        return [None] * count
    if operations.is_elementwise(eqn):
        return [_propagate_elementwise(eqn, operands)]
    if name == "dot_general":
        return [_propagate_product(eqn, operands)]
    codes = [operand.get_codes() for operand in operands]
    if name in operations.MOVEMENTS:
        return bind_equation(eqn, codes)
    if name in operations.CUMULATIVE:
        return [lax.cummax(codes[0], eqn.params["axis"], eqn.params["reverse"])]
    if name == "sort":  # NaN sorts last, where a quantile that ignores it never looks
        keys = [operand.value for operand in operands[: eqn.params["num_keys"]]]
        return bind_equation(eqn, [*keys, *[_merge_codes(*codes)] * count])[len(keys) :]
    if (core_axes := operations.get_core_axes(eqn)) is None:
        return [_merge_codes(*map(_reduce_codes, codes))] * count
    code = _merge_codes(*map(partial(_reduce_codes, keepdims=True), codes, core_axes, strict=True))
    return [operations.restore_core_axes(eqn, code, var) for var in eqn.outvars]


def _to_pairs(values: Sequence[_Tainted]) -> list[tuple[Any, Any]]:
    """The form that crosses a loop or a branch, whose structure may not vary."""
    return [(x.value, x.get_codes()) for x in values]


def _from_pairs(pairs: Sequence[tuple[Any, Any]], flags: Sequence[Any]) -> list[_Tainted]:
    return [_Tainted(*pair, bool(flag)) for pair, flag in zip(pairs, flags, strict=False)]


def _flag_results(eqn: core.JaxprEqn, operands: list[_Tainted]) -> list[int]:
    run = getattr(Dependence(), f"run_{eqn.primitive.name}")
    return run(eqn, [operand.has_parameter for operand in operands])


class _FaultTracker(Interpreter[_Tainted]):
    def __init__(self, is_data_only: bool = False) -> None:
        self.is_data_only = is_data_only

    def read_constant(self, atom: Atom, value: Any) -> _Tainted:
        return _Tainted(value)

    def apply(self, eqn: core.JaxprEqn, operands: list[_Tainted]) -> list[_Tainted]:
        values = [operand.value for operand in operands]
        if operations.get_index_positions(eqn):
            codes = [_propagate_indexed(eqn, operands, self.is_data_only)]
        else:
            codes = _propagate_codes(eqn, operands)
        if _can_wrap(eqn):
            codes = [_merge_codes(codes[0], _find_overflow(eqn, values))]
        pairs = list(zip(bind_equation(eqn, values), codes, strict=True))
        return _from_pairs(pairs, [any(x.has_parameter for x in operands)] * len(pairs))

    def run_scan(self, eqn: core.JaxprEqn, operands: list[_Tainted]) -> list[_Tainted]:
        constants, initial, inputs = split_scan_operands(eqn, operands)
        flags = _flag_results(eqn, operands)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            current = _from_pairs(carry, flags) + _from_pairs(
                row, [x.has_parameter for x in inputs]
            )
            results = _to_pairs(self.run(eqn.params["jaxpr"], constants + current))
            return results[: len(carry)], results[len(carry) :]

        length, reverse = eqn.params["length"], eqn.params["reverse"]
        carry, outputs = lax.scan(step, _to_pairs(initial), _to_pairs(inputs), length, reverse)
        return _from_pairs(carry + outputs, flags)

    def run_while(self, eqn: core.JaxprEqn, operands: list[_Tainted]) -> list[_Tainted]:
        test_constants, constants, initial = split_while_operands(eqn, operands)
        flags = _flag_results(eqn, operands)

        def test(carry: list[Any]) -> _Tainted:
            return self.run(eqn.params["cond_jaxpr"], test_constants + _from_pairs(carry, flags))[0]

        def step(carry: list[Any]) -> list[Any]:
            results = self.run(eqn.params["body_jaxpr"], constants + _from_pairs(carry, flags))
            predicate = test(carry).value  # under vmap it has the batch's axes
            return jax.tree.map(partial(_select_lanes, predicate), _to_pairs(results), carry)

        final = lax.while_loop(lambda carry: jnp.any(test(carry).value), step, _to_pairs(initial))
        code = _reduce_codes(test(final).code)
        return _from_pairs([(value, _merge_codes(own, code)) for value, own in final], flags)

    def run_cond(self, eqn: core.JaxprEqn, operands: list[_Tainted]) -> list[_Tainted]:
        index = operands[0]
        branches = [_to_pairs(self.run(branch, operands[1:])) for branch in eqn.params["branches"]]
        pairs = []
        for cases in zip(*branches, strict=True):
            values, codes = zip(*cases, strict=True)
            code = (
                _merge_codes(*codes) if index.has_parameter else lax.select_n(index.value, *codes)
            )
            pairs.append((lax.select_n(index.value, *values), _merge_codes(code, index.code)))
        return _from_pairs(pairs, _flag_results(eqn, operands))


def _select_lanes(predicate: Any, new: Any, old: Any) -> Any:
    axes = tuple(range(jnp.ndim(predicate)))
    return lax.select(lax.broadcast_in_dim(predicate, jnp.shape(new), axes), new, old)
