"""A proof that repeating the last row of some inputs leaves a function's results unchanged."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.numbering import Numbering
from jaxmap.tracing.program import Output, TracedFunction
from jaxmap.tracing.symbols import Symbols, create_symbols, encode_numbers
from jaxmap.tracing.walker import get_shape, iterate_equations


def find_padding_effect(exact: TracedFunction, padded: TracedFunction) -> str | None:
    """Why padding changes the results, as a clause; None if it provably does not.

    Both are traces of one function, and inputs that are longer in ``padded`` repeat their last
    row. Each result of ``exact`` must equal the leading part of its counterpart.
    """
    if len({jax.tree.structure(traced.result) for traced in (exact, padded)}) > 1:
        return "its terms change with the number of rows"
    inputs, repeated, distinct = _number_inputs(exact, padded)
    has_scan = any(eqn.primitive.name == "scan" for eqn in iterate_equations(exact.jaxpr))
    for unroll in (False, True)[: 1 + has_scan]:
        expected, exact_calls = _number_results(exact, inputs, unroll)
        actual, padded_calls = _number_results(padded, repeated, unroll)
        if _match_leading_parts(expected, actual, expected):
            return None
    if _match_leading_parts(actual, _number_results(padded, distinct, unroll)[0], expected):
        return "it uses the number of rows, as len(y) does"
    if names := sorted({name for name, *_ in padded_calls - exact_calls}):
        return f"a row's term may depend on later rows, through the operations {names}"
    return "a row's term depends on later rows, as with y.mean(), y.sum() or y[::-1]"


def adds_only_repeats(exact: TracedFunction, padded: TracedFunction) -> bool:
    """Whether each result for an added row is computed exactly as one for a real row is.

    A lag is not: it meets two equal rows, which the data itself may never hold.
    """
    inputs, repeated, _ = _number_inputs(exact, padded)
    expected, actual = (
        _number_results(exact, inputs, False),
        _number_results(padded, repeated, False),
    )
    return all(np.isin(a, b).all() for a, b in zip(actual[0], expected[0], strict=True))


def _number_inputs(exact: TracedFunction, padded: TracedFunction) -> tuple[list[Symbols], ...]:
    """The inputs of ``exact``; and those of ``padded``, with repeated rows and with new ones."""
    inputs, distinct = (
        [create_symbols(position, get_shape(var)) for position, var in enumerate(f.jaxpr.invars)]
        for f in (exact, padded)
    )
    repeated = [
        x if x.shape == long.shape else x[np.minimum(np.arange(len(long)), len(x) - 1)]
        for x, long in zip(inputs, distinct, strict=True)
    ]
    return inputs, repeated, distinct


def _number_results(
    traced: TracedFunction, inputs: Sequence[Symbols], unroll: bool
) -> tuple[list[Symbols], set[tuple[Any, ...]]]:
    """The results' symbols, and the calls whose elements could not be followed."""
    numbering = Numbering(unroll)
    with np.errstate(all="ignore"):
        outputs = numbering.run(select_outputs(traced.jaxpr, traced.jaxpr.outvars), inputs)
    results = [
        outputs[leaf.index] if isinstance(leaf, Output) else encode_numbers(leaf)
        for leaf in jax.tree.leaves(traced.result)
    ]
    return results, numbering.opaque_calls


def _match_leading_parts(
    first: Sequence[Symbols], second: Sequence[Symbols], extents: Sequence[Symbols]
) -> bool:
    return all(
        a.ndim == b.ndim == extent.ndim
        and np.array_equal(a[(corner := (*map(slice, extent.shape), ...))], b[corner])
        for a, b, extent in zip(first, second, extents, strict=True)
    )
