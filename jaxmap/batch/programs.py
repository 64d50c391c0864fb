"""The search and the verdict as programs on chunks of tasks, in the form that suits a problem."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap.batch import chunks, hardware
from jaxmap.batch.chunks import Shape, Source
from jaxmap.batch.compiling import Program, Style, executables
from jaxmap.batch.lanes import LANE_VALUES, iterate_rows, map_rows
from jaxmap.batch.packing import Packing
from jaxmap.solve import search
from jaxmap.solve.box import Box, Problem
from jaxmap.solve.curvature import MOST_ELIMINATED
from jaxmap.solve.verdict import Verdict, examine
from jaxmap.solve.view import Setting, View
from jaxmap.tracing.cost import profile_cost

_HESSIAN_VALUES = 1 << 22
_ONE_KERNEL_VALUES = 1 << 17  # past this, XLA's threads and its library of kernels pay
_FEW_ROWS = 1024  # an accelerator takes a pilot or a retry in chunks of this size


class Found(NamedTuple):
    """Where a search ended. The loss is NaN if it could not start."""

    u: Any
    loss: Any
    evals: Any
    bent: Any
    gradient: Any  # in the frame, at the last point evaluated


class Executables(NamedTuple):
    search: Callable[..., Any]
    examine: Callable[..., Any]
    verdicts: Packing


def _lanes(values_per_row: int) -> int:
    """A few lanes cost more in bookkeeping than they save, so use many or one."""
    lanes = chunks.power_of_two(min(LANE_VALUES // values_per_row, 64))
    return lanes if lanes >= 8 else 1


class Programs:
    """Both making and compiling these trace the model."""

    def __init__(self, problem: Problem, box: Box, frame_shape: tuple, source: Source) -> None:
        self.problem, self.box, self.is_dense = problem, box, len(frame_shape) == 2
        vector, flags, number = np.zeros(box.size), np.zeros(box.size, bool), np.zeros(())
        whole, flag = np.zeros((), int), np.zeros((), bool)
        goal = search.Goal(vector, vector, whole, number, flag)
        self.tasks = Packing((goal, Setting(np.zeros(frame_shape), flags, flags)))
        self.found = Packing(Found(vector, number, whole, flag, vector))

        own = chunks.size_of(first := source.take(np.zeros(1, int)))
        self.work = max(own + chunks.size_of(source.shared), self.tasks.size, problem.work)
        example = source.shared | {name: array[0] for name, array in first.items()}
        kind = profile_cost(jax.make_jaxpr(problem.loss)(vector, example))
        width = _lanes(self.work) if own else 1
        self.style = Style.LANES if width > 1 else Style.LARGE
        is_plain = not (kind.needs_library or (kind.has_recursion and width > 1))
        if hardware.on_cpu() and is_plain and self.work <= _ONE_KERNEL_VALUES:
            self.style, width = Style.ONE_KERNEL, 1

        row = max(own, 3 * self.tasks.size, 0 if hardware.on_cpu() else self.work)
        self.shape = self.short_shape = chunks.chunk_shape(row, width, None if own else 32)
        if own and not hardware.on_cpu():
            self.short_shape = chunks.chunk_shape(row, width, _FEW_ROWS)

    def compile(self, source: Source, projected: bool, shape: Shape) -> Executables:
        size = self.box.size
        # A Hessian's columns multiply what a lane works on.
        judges = chunks.power_of_two(shape.width // min(size, 8))
        if hardware.on_cpu():
            judges = min(shape.width, max(_lanes(self.work * size), 4))
        room = _HESSIAN_VALUES // (judges if hardware.on_cpu() else 1)
        judging, columns = self.style, max(room // self.problem.work, 1)
        if judging is Style.ONE_KERNEL:
            if self.is_dense and size > MOST_ELIMINATED:
                judging = Style.LARGE
            else:
                columns = 1

        def unpack(row: Any, shared: dict[str, Any]) -> tuple[View, search.Goal]:
            goal, setting = self.tasks.unpack(row[0])
            return View(self.problem, {**shared, **row[1]}, setting, projected, self.box), goal

        def search_chunk(
            is_fused: bool, tasks: Any, data: Any, shared: Any, count: jax.Array
        ) -> jax.Array:
            return iterate_rows(
                lambda row: search.begin(self.tasks.unpack(row[0])[0]),
                lambda row: partial(search.advance, *unpack(row, shared)),
                lambda end: Packing.pack(Found(end.u, end.loss, end.evals, end.bent, end.gradient)),
                (tasks, data),
                count,
                shape.width,
                is_fused,
            )

        packings: list[Packing] = []

        def examine_chunk(
            is_fused: bool,
            tasks: Any,
            data: Any,
            shared: Any,
            count: jax.Array,
            ends: Any,
            tol: jax.Array,
        ) -> Any:
            def on_row(row: Any) -> Any:
                u = self.found.unpack(row[2]).u
                verdict: Verdict = examine(unpack(row, shared)[0], u, tol, columns)
                vectors = verdict._replace(root=None, curvature=None)
                packings.append(Packing(vectors))
                return Packing.pack(vectors), {"root": verdict.root, "curvature": verdict.curvature}

            return map_rows(on_row, (tasks, data, ends), count, judges, is_fused)

        tasks = np.empty((shape.capacity, self.tasks.size))
        arguments = tasks, source.take(np.zeros(1, int), shape.capacity), source.shared, np.int64(1)
        ends = np.empty((shape.capacity, self.found.size))
        searcher, examiner = executables(
            Program(search_chunk, arguments, self.style),
            Program(examine_chunk, (*arguments, ends, np.float64(1)), judging),
        )
        return Executables(searcher, examiner, packings[0])
