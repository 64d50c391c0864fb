"""JAX's operations that move elements, in NumPy, which needs no compile for each new shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxmap.tracing.walker import get_shape


def move_elements(eqn: core.JaxprEqn, operands: list[np.ndarray]) -> list[np.ndarray]:
    """The results of a primitive in ``operations.MOVEMENTS``."""
    params, array, shape = eqn.params, operands[0], get_shape(eqn.outvars[0])
    match eqn.primitive.name:
        case "broadcast_in_dim":
            new_axes = [a for a in range(len(shape)) if a not in params["broadcast_dimensions"]]
            return [np.broadcast_to(np.expand_dims(array, new_axes), shape)]
        case "concatenate":
            return [np.concatenate(operands, params["dimension"])]
        case "pad":
            return [pad_array(array, operands[1], params["padding_config"])]
        case "reshape" if params["dimensions"] is not None:
            return [array.transpose(params["dimensions"]).reshape(shape)]
        case "reshape" | "squeeze":
            return [array.reshape(shape)]
        case "rev":
            return [np.flip(array, params["dimensions"])]
        case "slice":
            strides = params["strides"] or [1] * array.ndim
            bounds = params["start_indices"], params["limit_indices"], strides
            return [array[(*map(slice, *bounds, strict=True), ...)]]
        case "split":
            return np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "stack":
            return [np.stack(operands, params["axis"])]
        case "tile":
            return [np.tile(array, params["reps"])]
        case "transpose":
            return [array.transpose(params["permutation"])]
        case "unstack":
            return list(map(np.asarray, np.unstack(array, axis=params["axis"])))
    return operands


def pad_array(array: np.ndarray, fill: Any, config: Sequence[Sequence[int]]) -> np.ndarray:
    """``lax.pad``: for each axis, the padding before, after and between; a negative one crops."""
    for axis, (before, after, between) in enumerate(config):
        positions = before + np.arange(array.shape[axis]) * (between + 1)
        length = (positions[-1] + 1 if len(positions) else before) + after
        padded = np.full((*array.shape[:axis], length, *array.shape[axis + 1 :]), fill, array.dtype)
        is_kept = (positions >= 0) & (positions < length)
        np.moveaxis(padded, axis, 0)[positions[is_kept]] = np.moveaxis(array, axis, 0)[is_kept]
        array = padded
    return array


def locate_windows(
    starts: np.ndarray,
    window: Sequence[int],
    shape: tuple[int, ...],
    window_axes: Sequence[int],
    unit_axes: Sequence[int],
    indexed_axes: Sequence[int],
    batching_axes: tuple[Sequence[int], Sequence[int]],
) -> tuple[np.ndarray, ...]:
    """The table position of each element of a gather's result or a scatter's updates.

    Those have this ``shape``. The arguments follow XLA's dimension numbers, and ``starts`` must
    already be in range.
    """
    grid = np.indices(shape, sparse=True)
    batch_grid = [grid[axis] for axis in range(len(shape)) if axis not in window_axes]
    positions: list[Any] = [0] * len(window)
    open_axes = [a for a in range(len(window)) if a not in (*unit_axes, *batching_axes[0])]
    for axis, result_axis in zip(open_axes, window_axes, strict=True):
        positions[axis] = grid[result_axis]
    for axis, index_axis in zip(*batching_axes, strict=True):
        positions[axis] = batch_grid[index_axis]
    for component, axis in enumerate(indexed_axes):
        positions[axis] = positions[axis] + starts[(*batch_grid, component)]
    return tuple(np.broadcast_to(position, shape) for position in positions)
