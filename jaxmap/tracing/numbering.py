"""Value numbering (Cocke and Schwartz 1970) of each element that a program computes.

Elements with the same symbol are equal for all inputs, up to the order of a sum. That holds across
programs too, so it can prove that a program of padded data computes what the unpadded one does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmap.tracing import operations
from jaxmap.tracing.digest import compute_digest
from jaxmap.tracing.indexing import get_scatter_window
from jaxmap.tracing.layouts import locate_windows, move_elements, pad_array
from jaxmap.tracing.symbols import (
    Symbols,
    combine,
    create_symbols,
    decode_numbers,
    encode_numbers,
    is_known,
    number_positions,
    scramble,
    summarise,
)
from jaxmap.tracing.walker import (
    Atom,
    Interpreter,
    get_dtype,
    get_shape,
    split_scan_operands,
    split_while_operands,
)

_MAX_EXACT_PRODUCTS = 100_000_000  # NumPy multiplies integer matrices at about 1e9 a second
# What programs compute indices and masks with. Other operations on known numbers give hashes.
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "rem": np.fmod,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "convert_element_type": np.positive,
}
_FOLDED_ON_BOOLEANS = _FOLDED | {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}


class Numbering(Interpreter[Symbols]):
    """Without ``unroll``, a scan's step is taken to depend on all that it and earlier steps get."""

    def __init__(self, unroll: bool) -> None:
        self.unroll = unroll
        self.opaque_calls: set[tuple[Any, ...]] = set()  # a primitive and its operands' shapes

    def read_constant(self, atom: Atom, value: Any) -> Symbols:
        if (
            isinstance(value, jax.core.Tracer)
            or getattr(get_dtype(atom), "kind", "V") not in "biuf"
        ):
            return create_symbols(compute_digest(value), get_shape(atom))
        return encode_numbers(value)

    def apply(self, eqn: core.JaxprEqn, operands: list[Symbols]) -> list[Symbols]:
        name = eqn.primitive.name
        if name in operations.MOVEMENTS:
            return move_elements(eqn, operands)
        if name == "custom_linear_solve":
            counts = eqn.params["const_lengths"]
            constants = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return self.run(eqn.params["jaxprs"].solve, constants + operands[sum(counts) :])
        rule = _number_elementwise if operations.is_elementwise(eqn) else _RULES.get(name)
        result = rule and rule(eqn, operands)
        if result is None and operations.get_core_axes(eqn) is None:
            self.opaque_calls.add((name, *(x.shape for x in operands)))
        results = _number_opaque(eqn, operands) if result is None else [result]
        return [np.broadcast_to(x, get_shape(v)) for x, v in zip(results, eqn.outvars, strict=True)]

    def run_cond(self, eqn: core.JaxprEqn, operands: list[Symbols]) -> list[Symbols]:
        branches = [self.run(branch, operands[1:]) for branch in eqn.params["branches"]]
        return [_select(operands[0], cases) for cases in zip(*branches, strict=True)]

    def run_while(self, eqn: core.JaxprEqn, operands: list[Symbols]) -> list[Symbols]:
        """Only vmap gives a predicate axes, so the loop runs independently along those."""
        test_constants, constants, initial = split_while_operands(eqn, operands)
        lane_rank = len(get_shape(eqn.params["cond_jaxpr"].outvars[0]))
        if not lane_rank:
            return self.apply(eqn, operands)
        state = [combine(index, x) for index, x in enumerate(initial)]
        step = self.run(eqn.params["cond_jaxpr"], test_constants + state)
        step += self.run(eqn.params["body_jaxpr"], constants + state)
        hashes = (summarise(x, range(lane_rank, x.ndim)) for x in state + step)
        lanes = combine("while", *(x.reshape(step[0].shape) for x in hashes))
        return [
            create_symbols(index, x.shape, np.expand_dims(lanes, tuple(range(lane_rank, x.ndim))))
            for index, x in enumerate(initial)
        ]

    def run_scan(self, eqn: core.JaxprEqn, operands: list[Symbols]) -> list[Symbols]:
        constants, carry, inputs = split_scan_operands(eqn, operands)
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        order = slice(None, None, -1 if eqn.params["reverse"] else 1)
        shapes = [get_shape(var) for var in eqn.outvars]
        if self.unroll:
            outputs = [np.zeros(shape, np.uint64) for shape in shapes[len(carry) :]]
            for step in range(length)[order]:
                results = self.run(body, constants + carry + [x[step, ...] for x in inputs])
                carry = results[: len(carry)]
                for output, row in zip(outputs, results[len(carry) :], strict=True):
                    output[step] = row
            return carry + outputs
        start = combine(compute_digest(body), *(summarise(x).ravel() for x in constants + carry))
        rows = [summarise(x, range(1, x.ndim)).ravel()[order] for x in inputs]
        history = scramble(combine("step", *number_positions([length], [0]), *rows))
        states = combine("state", start, np.cumsum(np.append(np.uint64(0), history)))
        return [
            create_symbols(index, shape, states[-1])
            if index < len(carry)
            else combine(
                index,
                np.expand_dims(states[1:][order], tuple(range(1, len(shape)))),
                *number_positions(shape, range(1, len(shape))),
            )
            for index, shape in enumerate(shapes)
        ]


def _label(eqn: core.JaxprEqn) -> tuple[str, str, str]:
    """For a primitive whose parameters are plain values, and do not name the lengths of axes."""
    params = {key: v for key, v in eqn.params.items() if key not in ("weak_type", "update_jaxpr")}
    return eqn.primitive.name, str(get_dtype(eqn.outvars[0])), str(params)


def _number_opaque(eqn: core.JaxprEqn, operands: list[Symbols]) -> list[Symbols]:
    if (core_axes := operations.get_core_axes(eqn)) is None:
        label = eqn.primitive.name, compute_digest(eqn.params)
        whole = combine(label, *(summarise(x).reshape(()) for x in operands))
    else:
        whole = combine(_label(eqn), *map(summarise, operands, core_axes, strict=True))
    return [
        create_symbols(
            index,
            get_shape(var),
            operations.restore_core_axes(eqn, whole, var) if core_axes else whole,
        )
        for index, var in enumerate(eqn.outvars)
    ]


def _select(predicate: Symbols, cases: Sequence[Symbols]) -> Symbols:
    result, chosen = combine("select", predicate, *cases), decode_numbers(predicate)
    for index, case in enumerate(cases):
        result = np.where(chosen == index, case, result)
    return result


def _number_elementwise(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols:
    name, dtype = eqn.primitive.name, get_dtype(eqn.outvars[0])
    if name == "select_n":
        return _select(operands[0], operands[1:])
    if name == "convert_element_type" and dtype == get_dtype(eqn.invars[0]):
        return operands[0]
    result = combine(_label(eqn), *operands)
    fold = (_FOLDED_ON_BOOLEANS if dtype == np.bool_ else _FOLDED).get(name)
    known = list(map(is_known, operands))
    if fold and dtype.kind in "bif" and all(flags.any() for flags in known):
        folded = encode_numbers(np.asarray(fold(*map(decode_numbers, operands))).astype(dtype))
        result = np.where(math.prod(known), folded, result)
    if name in ("mul", "and"):
        return np.where((operands[0] == 0) | (operands[1] == 0), np.uint64(0), result)
    if name == "add":
        first, second = operands
        return np.where(first == 0, second, np.where(second == 0, first, result))
    return result


def _number_reduction(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols:
    name, axes = eqn.primitive.name, tuple(eqn.params["axes"])
    # Zero scrambles to zero, so it drops out of a sum; of other reductions it must not.
    terms = scramble(operands[0] if name == "reduce_sum" else combine(name, operands[0]))
    terms = np.moveaxis(terms, axes, range(len(axes)))
    terms = terms.reshape(math.prod(terms.shape[: len(axes)]), *terms.shape[len(axes) :])
    if name in operations.IDEMPOTENT_REDUCTIONS:  # a repeated element changes no maximum
        terms = np.sort(terms, 0)
        terms[1:] *= terms[1:] != terms[:-1]
    return combine(name, terms.sum(0))


def _number_cumulative(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols:
    axis = eqn.params["axis"]
    flipped = (axis,) if eqn.params["reverse"] else ()
    terms = scramble(combine("term", np.flip(operands[0], flipped)))
    return combine(eqn.primitive.name, np.flip(np.cumsum(terms, axis), flipped))


def _number_product(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols:
    contracted, batch = eqn.params["dimension_numbers"]
    matrices = []
    for operand, summed, paired in zip(operands, contracted, batch, strict=True):
        groups = paired, [a for a in range(operand.ndim) if a not in (*summed, *paired)], summed
        sizes = [math.prod(operand.shape[axis] for axis in group) for group in groups]
        matrices.append(operand.transpose([a for group in groups for a in group]).reshape(sizes))
    left, right = matrices
    if left.size * right.shape[1] > _MAX_EXACT_PRODUCTS:
        total = combine("vectors", summarise(left, [2]), summarise(right, [2]).mT)
    else:
        total = scramble(left) @ scramble(right).mT
    return combine("product", total).reshape(get_shape(eqn.outvars[0]))


def _number_convolution(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols | None:
    params, (signal, kernel) = eqn.params, operands
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    groups = params["feature_group_count"], params["batch_group_count"]
    if signal.ndim != 3 or {*steps, *groups} != {1} or not math.prod(get_shape(eqn.outvars[0])):
        return None
    signal_axes, kernel_axes, result_axes = params["dimension_numbers"]
    padding = [(0, 0, 0), (0, 0, 0), (*params["padding"][0], 0)]
    signal = pad_array(scramble(signal).transpose(signal_axes), 0, padding)
    kernel = scramble(kernel).transpose(kernel_axes)
    windows = np.lib.stride_tricks.sliding_window_view(signal, kernel.shape[2], 2)
    total = np.einsum("bitk,oik->bot", windows, kernel)
    return combine("product", total).transpose(np.argsort(result_axes))


def _number_window(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols | None:
    params = eqn.params
    steps = *params["window_strides"], *params["base_dilation"], *params["window_dilation"]
    if set(steps) != {1} or not math.prod(get_shape(eqn.outvars[0])):
        return None
    padding = [(*ends, 0) for ends in params["padding"]]
    terms = pad_array(scramble(combine("term", operands[0])), 0, padding)
    windows = np.lib.stride_tricks.sliding_window_view(terms, params["window_dimensions"])
    return combine(eqn.primitive.name, windows.sum(tuple(range(terms.ndim, windows.ndim))))


def _number_iota(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols:
    return encode_numbers(*number_positions(eqn.params["shape"], [eqn.params["dimension"]]))


def _decode_starts(indices: Symbols, limits: Any) -> tuple[np.ndarray, np.ndarray]:
    """Indices clamped into range, with zero for one that is not known; and where that was done."""
    values = decode_numbers(indices)
    starts = np.clip(np.nan_to_num(values), 0, limits).astype(int)
    return starts, starts != values


def _number_dynamic_slice(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols:
    table, positions = operands[0], operations.get_index_positions(eqn)
    sizes = eqn.params.get("slice_sizes", get_shape(eqn.invars[min(1, len(operands) - 1)]))
    indices = np.array([operands[position] for position in positions], np.uint64)
    starts, _ = _decode_starts(indices, np.subtract(table.shape, sizes))
    window = (*map(slice, starts, starts + sizes, strict=True), ...)
    unknown_axes = np.flatnonzero(~is_known(indices)).tolist()
    if eqn.primitive.name == "dynamic_slice":
        if unknown_axes:
            table = _mix_axes(table, unknown_axes, *indices)
        return table[window]
    if unknown_axes:
        return create_symbols("update", table.shape, table, summarise(operands[1]), *indices)
    updated = table.copy()
    updated[window] = operands[1]
    return updated


def _mix_axes(table: Symbols, axes: Sequence[int], *operands: Any) -> Symbols:
    """A table as an unknown index along ``axes`` sees it: any element there could be read."""
    return combine(
        "lookup", summarise(table, axes), *number_positions(table.shape, axes), *operands
    )


def _number_gather(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols | None:
    (table, indices), numbers = operands, eqn.params["dimension_numbers"]
    axes, window = list(numbers.start_index_map), eqn.params["slice_sizes"]
    if not table.size:
        return None
    starts, is_inexact = _decode_starts(indices, np.subtract(table.shape, window)[axes])
    is_component_known = is_known(indices).all(tuple(range(indices.ndim - 1)))
    if unknown_axes := np.compress(~is_component_known, axes).tolist():
        table = _mix_axes(table, unknown_axes)
    result = table[
        locate_windows(
            starts,
            window,
            get_shape(eqn.outvars[0]),
            numbers.offset_dims,
            numbers.collapsed_slice_dims,
            axes,
            (numbers.operand_batching_dims, numbers.start_indices_batching_dims),
        )
    ]
    index_hash, is_marked = (
        np.expand_dims(array, tuple(numbers.offset_dims))
        for array in (summarise(indices, [indices.ndim - 1])[..., 0], is_inexact.any(-1))
    )
    label = str(eqn.params["mode"]), str(eqn.params["fill_value"])
    return np.where(is_marked, combine(label, result, index_hash), result)


def _number_scatter(eqn: core.JaxprEqn, operands: list[Symbols]) -> Symbols | None:
    (table, indices, updates), numbers = operands, eqn.params["dimension_numbers"]
    axes, window = list(numbers.scatter_dims_to_operand_dims), get_scatter_window(eqn)
    starts, is_inexact = _decode_starts(indices, np.subtract(table.shape, window)[axes])
    name = eqn.primitive.name
    if is_inexact.any() or (name == "scatter" and eqn.params["update_jaxpr"] is not None):
        return None
    positions = locate_windows(
        starts,
        window,
        updates.shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        axes,
        (numbers.operand_batching_dims, numbers.scatter_indices_batching_dims),
    )
    result, received = table.copy(), np.zeros_like(table)
    np.add.at(received, positions, scramble(combine("update", updates)))
    result[positions] = updates if name == "scatter" else combine(name, table, received)[positions]
    return result


# A rule that returns None leaves the equation to ``_number_opaque``.
_RULES: dict[str, Callable[[core.JaxprEqn, list[Symbols]], Symbols | None]] = {
    **dict.fromkeys(
        ("reduce_window_sum", "reduce_window_max", "reduce_window_min"), _number_window
    ),
    **dict.fromkeys(operations.REDUCTIONS, _number_reduction),
    **dict.fromkeys(operations.CUMULATIVE, _number_cumulative),
    **dict.fromkeys(operations.SCATTERS, _number_scatter),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _number_dynamic_slice),
    "conv_general_dilated": _number_convolution,
    "dot_general": _number_product,
    "gather": _number_gather,
    "iota": _number_iota,
}
