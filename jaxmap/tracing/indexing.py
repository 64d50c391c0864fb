"""Indices that are out of range, which JAX would silently clamp, drop or fill."""

import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmap.tracing.operations import SCATTERS, get_index_positions
from jaxmap.tracing.walker import get_dtype, get_shape

_Mode = jax.lax.GatherScatterMode
_JAX_DIRECTORY = f"{Path(jax.__file__).parent}{os.sep}"
# The other functions of jax.numpy make their own indices, and some drop elements by that means.
_INTERNAL_INDEXERS = set(dir(jnp)) - {
    "bincount",
    "put",
    "put_along_axis",
    "take",
    "take_along_axis",
}


def _get_frames(eqn: core.JaxprEqn) -> Sequence[Any]:
    return eqn.source_info.traceback.frames if eqn.source_info.traceback else []


def _list_jax_callers(eqn: core.JaxprEqn) -> list[str]:
    """The functions of JAX's between the user's code and this equation."""
    inside = takewhile(lambda frame: frame.file_name.startswith(_JAX_DIRECTORY), _get_frames(eqn))
    return [frame.function_name for frame in inside]


def needs_index_check(eqn: core.JaxprEqn) -> bool:
    """Whether ``eqn`` takes indices, and nobody has chosen what one out of range should do."""
    if not get_index_positions(eqn):
        return False
    callers = _list_jax_callers(eqn)
    # A traceback ends at the nearest jit, so it has only JAX's frames inside JAX's own functions.
    is_internal = eqn.primitive.name in SCATTERS and len(callers) == len(_get_frames(eqn))
    if is_internal or not _INTERNAL_INDEXERS.isdisjoint(callers):
        return False
    if eqn.params.get("mode") == _Mode.CLIP:  # vmap turns a dynamic slice into a clipping gather
        return "dynamic_slice" in callers or "dynamic_update_slice" in callers
    if eqn.params.get("mode") != _Mode.FILL_OR_DROP or eqn.params.get("fill_value") is None:
        return True
    fill, dtype = eqn.params["fill_value"], get_dtype(eqn.outvars[0])
    return bool(fill == np.iinfo(dtype).min if dtype.kind == "i" else np.isnan(fill))


def find_invalid_indices(eqn: core.JaxprEqn, operands: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Which indices are out of range, their values as written, and the number of valid ones.

    The last axis of each array runs over the indexed axes of the table.
    """
    name, table_shape = eqn.primitive.name, np.array(get_shape(eqn.invars[0]), int)
    if name in ("dynamic_slice", "dynamic_update_slice"):
        indices = jnp.array([operands[position] for position in get_index_positions(eqn)], int)
        window = eqn.params.get("slice_sizes") or get_shape(eqn.invars[1])
        count = table_shape - window + 1
    elif name == "gather":
        indices, axes = operands[1], list(eqn.params["dimension_numbers"].start_index_map)
        count = (table_shape - eqn.params["slice_sizes"] + 1)[axes]
    else:
        indices, numbers = operands[1], eqn.params["dimension_numbers"]
        count = (table_shape - get_scatter_window(eqn) + 1)[
            list(numbers.scatter_dims_to_operand_dims)
        ]
    indices = jnp.asarray(indices, int)
    # Except in a segment reduction, JAX has already added the length to a negative index.
    shift = 0 if any(caller.startswith("segment_") for caller in _list_jax_callers(eqn)) else count
    return (
        (indices < 0) | (indices >= count),
        jnp.where(indices < 0, indices - shift, indices),
        count,
    )


def get_scatter_window(eqn: core.JaxprEqn) -> list[int]:
    """The extent of one update along each axis of the table."""
    numbers = eqn.params["dimension_numbers"]
    sizes = iter(get_shape(eqn.invars[2])[axis] for axis in numbers.update_window_dims)
    unit_axes = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    return [
        1 if axis in unit_axes else next(sizes) for axis in range(len(get_shape(eqn.invars[0])))
    ]
