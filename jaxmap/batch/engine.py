"""The search and the verdict, compiled once for a problem and run on any number of tasks.

The pilot, the batch and every retry share these executables. A second pair, with the projected
steps, is compiled only if some fit meets an edge.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmap.batch import chunks, hardware
from jaxmap.batch.chunks import RowMap, Shape, Source
from jaxmap.batch.programs import Executables, Found, Programs
from jaxmap.data.arrays import aligned_empty
from jaxmap.model.program import TRACING
from jaxmap.model.tracing import explained
from jaxmap.solve import search
from jaxmap.solve.box import Box, Problem
from jaxmap.solve.verdict import Verdict
from jaxmap.solve.view import Setting

MAX_DENSE = 500  # coordinates; past this, no matrix of their size is ever formed

_DERIVING = "Taking the model's first and second derivatives"
_LOOSEST_TOL = 1e-2  # farther off than this, the probe would reject most true modes


# From some rows and what was found at their starts, better starts and their frames.
Aim = Callable[[slice, Found], tuple[np.ndarray, np.ndarray]]


def _copied(_: slice, __: Setting, found: Found, verdict: Verdict | None) -> Any:
    """So that a few rows do not keep a whole chunk's memory."""
    return jax.tree.map(lambda a: np.asarray(a)[: len(found.u)].copy(), (found, verdict))


class Engine:
    def __init__(self, problem: Problem, source: Source) -> None:
        self.problem = problem
        self.box = Box(problem.lower, problem.upper)
        size = problem.size
        self.is_dense = size <= MAX_DENSE
        self.frame_shape = (size, size) if self.is_dense else (size,)
        with TRACING, jax.enable_x64():
            self.programs = Programs(problem, self.box, self.frame_shape, source)
        self.shape, self.style = self.programs.shape, self.programs.style
        self._executables: dict[Any, Executables] = {}
        self._maps: dict[Any, RowMap] = {}

    def map(self, function: Callable[..., Any], source: Source, members: Any, *inputs: Any) -> Any:
        """``function(*inputs, data)`` for some members, each with its row of ``inputs``."""
        with TRACING, jax.enable_x64():
            if function not in self._maps:
                self._maps[function] = RowMap(function, self.programs.short_shape, self.style)
            return self._maps[function](source, members, *inputs)

    def run(
        self,
        source: Source,
        members: np.ndarray,
        goal: search.Goal,
        setting: Setting,
        tol: float | None,
    ) -> tuple[Found, Any]:
        """Search once per member, and give a ``Verdict`` on each end point unless ``tol`` is None.

        The fields of ``goal`` and ``setting`` have a leading axis, or are the same for all.
        """
        return chunks.joined(self.stream(source, members, goal, setting, tol, _copied))

    def stream[T](
        self,
        source: Source,
        members: np.ndarray,
        goal: search.Goal,
        setting: Setting,
        tol: float | None,
        digest: Callable[[slice, Setting, Found, Any], T],
        aim: Aim | None = None,
    ) -> list[T]:
        """As ``run``, with each chunk's results given to ``digest`` while they are in the cache.

        A verdict's matrices are seldom read, so they stay on the device, with a chunk's spare rows.
        """
        count, tasking, found = len(members), self.programs.tasks, self.programs.found
        is_long = count > 4 * self.programs.short_shape.capacity
        shape = self.shape if is_long else self.programs.short_shape
        pieces = chunks.split(count, shape.capacity, min(64, shape.capacity))
        devices = jax.local_devices()[: len(pieces) if is_long else 1]
        projected = self.problem.has_kinks or bool(np.any(setting.linear))
        ready = [self._compiled(source, projected, shape, device) for device in devices]
        shared = [source.shared] * len(devices)
        if is_remote := not hardware.on_cpu():
            with jax.enable_x64():
                shared = [jax.device_put(source.shared, device) for device in devices]

        def run_chunk(number: int) -> T:
            rows, turn = pieces[number], number % len(devices)
            program, filled = ready[turn], np.int64(rows.stop - rows.start)
            data = source.take(members[rows], shape.capacity)
            if is_remote:
                data = jax.device_put(data, devices[turn])
            if is_remote and is_long and not aim:
                tasks, (_, settings) = tasking.send(
                    (goal, setting), rows, shape.capacity, devices[turn]
                )
            else:
                tasks = aligned_empty((shape.capacity, tasking.size), float)
                goals, settings = tasking.fill(tasks[:filled], (goal, setting), rows)
            arguments = tasks, data, shared[turn], filled
            if aim:
                budget = goals.budget.copy()
                goals.budget[:] = 1
                glimpse = np.asarray(program.search(*arguments))[:filled]
                goals.start[:], settings.frame[:] = aim(rows, found.unpack(glimpse))
                goals.budget[:] = budget
            ends, verdict = program.search(*arguments), None
            if tol is not None:
                limit = np.float64(min(tol, _LOOSEST_TOL))
                judged, matrices = program.examine(*arguments, ends, limit)
                verdict = program.verdicts.unpack(np.asarray(judged)[:filled])._replace(**matrices)
            return digest(rows, settings, found.unpack(np.asarray(ends)[:filled]), verdict)

        return hardware.in_threads(run_chunk, range(len(pieces)))

    def _compiled(self, source: Source, projected: bool, shape: Shape, device: Any) -> Executables:
        key = projected, shape, device
        with TRACING:
            if key not in self._executables:
                with jax.enable_x64(), jax.default_device(device), explained(_DERIVING):
                    self._executables[key] = self.programs.compile(source, projected, shape)
        return self._executables[key]
