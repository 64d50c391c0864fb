"""Compiled loops over the first ``count`` rows of a chunk, ``width`` rows at a time.

``count`` is traced, so one executable serves a chunk however full it is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmap.batch.compiling import in_one_kernel

LANE_VALUES = 16_384  # what all lanes together work on should stay in the cache


def _rows(table: Any, index: jax.Array) -> Any:
    if index.ndim == 0:
        return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, 0, False), table)
    return jax.tree.map(lambda a: a.at[index].get(mode="promise_in_bounds"), table)


def _blank(function: Callable[[Any], Any], table: Any) -> Any:
    capacity = len(jax.tree.leaves(table)[0])
    row = jax.eval_shape(lambda t: function(_rows(t, jnp.array(0))), table)
    return jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), row)


def map_rows(
    function: Callable[[Any], Any], table: Any, count: jax.Array, width: int, is_fused: bool = False
) -> Any:
    """Apply ``function`` to each row. With one lane, the loop may be fused into one kernel."""
    function = jax.jit(function)  # so that finding its shape does not trace it twice

    def one(number: jax.Array) -> Any:
        return jax.tree.map(lambda a: a[None], function(_rows(table, number)))

    def block(number: jax.Array, results: Any) -> Any:
        if width == 1:
            found = in_one_kernel(one, number) if is_fused else one(number)
        else:
            index = jnp.minimum(number * width + jnp.arange(width), count - 1)
            found = jax.vmap(function)(_rows(table, index))
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, number * width, 0),
            results,
            found,
        )

    def whole(count: jax.Array) -> Any:
        return jax.lax.fori_loop(0, (count + width - 1) // width, block, _blank(function, table))

    # On several cores, XLA may decline to fuse the whole loop. It then still fuses each row.
    return in_one_kernel(whole, count) if is_fused else whole(count)


def map_points(function: Callable[[Any], Any], points: jax.Array, work: int) -> jax.Array:
    """``function`` at many points of one data set, where each takes ``work`` values."""
    return jax.lax.map(function, points, batch_size=max(LANE_VALUES // work, 1))


def iterate_rows(
    begin: Callable[[Any], Any],
    stepper: Callable[[Any], Callable[[Any], tuple[Any, jax.Array]]],
    finish: Callable[[Any], jax.Array],
    table: Any,
    count: jax.Array,
    width: int,
    is_fused: bool,
) -> jax.Array:
    """Advance each row's state until it is final. A lane that finishes takes the next row."""
    if width == 1:

        def alone(row: Any) -> jax.Array:
            start, advance = (begin(row), jnp.array(False)), stepper(row)
            end = jax.lax.while_loop(lambda c: ~c[1], lambda c: advance(c[0]), start)
            return finish(end[0])

        return map_rows(alone, table, count, 1, is_fused)

    def rows(index: jax.Array) -> Any:
        return _rows(table, jnp.minimum(index, count - 1))

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, following, states, results = carry
        states, done = jax.vmap(lambda row, state: stepper(row)(state))(rows(index), states)
        done &= index < count
        results = results.at[jnp.where(done, index, len(results))].set(
            jax.vmap(finish)(states), mode="drop"
        )
        index = jnp.where(done, following + jnp.cumsum(done) - 1, index)
        states = jax.vmap(_either)(done, jax.vmap(begin)(rows(index)), states)
        return index, following + done.sum(), states, results

    index = jnp.arange(width)
    results = _blank(lambda row: finish(begin(row)), table)
    start = index, jnp.array(width), jax.vmap(begin)(rows(index)), results
    return jax.lax.while_loop(lambda carry: jnp.any(carry[0] < count), step, start)[3]


def _either(first: jax.Array, one: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(first, a, b), one, other)
