"""A column of shape (n, 1) that meets a flat array, and so pairs every row with every other."""

import math
from collections.abc import Container
from typing import Any

from jax.extend import core

from jaxmap.errors import ModelError
from jaxmap.tracing.dependence import trace_dependence
from jaxmap.tracing.walker import get_shape


def refuse_stray_columns(jaxpr: core.Jaxpr, data: dict[str, Any]) -> None:
    """``jaxpr`` is a log joint whose last inputs are the arrays of ``data``, sorted by name."""
    names = [None] * (len(jaxpr.invars) - len(data)) + sorted(data)

    def reached(chosen: Container) -> list[tuple[str, tuple, tuple]]:
        """The operation, operand shape and result shape wherever these entries are used."""
        return [
            (eqn.primitive.name, get_shape(var), get_shape(eqn.outvars[0]))
            for eqn, flags in trace_dependence(jaxpr, [name in chosen for name in names])
            for var, flag in zip(eqn.invars, flags, strict=True)
            if flag and eqn.outvars
        ]

    for name, array in data.items():
        if array.shape[1:] != (1,) or (rows := array.shape[0]) < 2:
            continue
        square, uses = (rows, rows), reached([name])
        if ("reduce_sum", square, ()) not in uses or square in (a.shape for a in data.values()):
            continue
        # A model that reshapes the column, as a kernel does, means to pair the rows.
        reshaped = {shape for *_, shape in uses if math.prod(shape) >= rows} - {array.shape, square}
        if not reshaped and any(shape == (rows,) for _, shape, _ in reached(data)):
            raise ModelError(
                f"The model sums an array of shape {square}, which pairs every row with every "
                f"other: {name!r} has shape {array.shape} and meets a flat array. Pass it as a "
                "flat array too, with .ravel()."
            )
