"""How XLA is asked to compile the loops over rows.

On a CPU, XLA normally runs each fused operation as a kernel of its own. A step of a small model has
a hundred of them, and calling them costs more than their arithmetic. So where it can, all the work
on one row is compiled as one kernel, which runs and compiles sooner.
"""

import re
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmap.batch import hardware
from jaxmap.model.substitutes import with_fast_loops

_OPTIONS: dict[str, Any] = {
    # The default scheduler spreads one loop over threads, which slows narrow loops threefold.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_backend_optimization_level": 2,  # compiles sooner than 3, and runs as fast
}
# On small arrays, XLA's own loops beat calls into its library of kernels.
_LANE_OPTIONS = _OPTIONS | {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
}
_KERNEL_OPTIONS = _LANE_OPTIONS | {
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
_NEEDS_RUNTIME = re.compile(r"stablehlo\.(custom_call|sort|fft|convolution)|chlo\.top_k")


class Style(Enum):
    LARGE = _OPTIONS
    LANES = _LANE_OPTIONS
    ONE_KERNEL = _KERNEL_OPTIONS


@cache
def _is_known(option: str, value: Any) -> bool:
    """Options come and go between releases of XLA, and none of these changes a result."""
    try:
        jax.jit(lambda: None, compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jitted(function: Callable[..., Any], style: Style = Style.LARGE) -> Any:
    if not hardware.on_cpu():
        return jax.jit(function)
    options = {option: value for option, value in style.value.items() if _is_known(option, value)}
    return jax.jit(function, compiler_options=options)


def in_one_kernel(function: Callable[[jax.Array], Any], index: jax.Array) -> Any:
    """``function(index)``, as a call that XLA compiles whole."""
    results = jax.jit(function)(index)
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


class Program(NamedTuple):
    function: Callable[..., Any]  # of whether each row is one kernel, and then of the arguments
    arguments: tuple
    style: Style

    def lower(self) -> Any:
        function = partial(self.function, self.style is Style.ONE_KERNEL)
        return jitted(with_fast_loops(function), self.style).lower(*self.arguments)


def executables(*programs: Program) -> list[Any]:
    """Trace on this thread, and compile side by side."""

    def attempt(job: tuple[Program, Any]) -> Any:
        program, lowered = job
        if program.style is not Style.ONE_KERNEL:
            return lowered.compile()
        try:
            return None if _NEEDS_RUNTIME.search(lowered.as_text()) else lowered.compile()
        except jax.errors.JaxRuntimeError:  # it has an operation that one kernel cannot hold
            return None

    jobs = [(program, program.lower()) for program in programs]
    found = hardware.in_threads(attempt, jobs, hardware.core_count())
    failed = [program for program, done in zip(programs, found, strict=True) if not done]
    again = iter(executables(*(p._replace(style=Style.LARGE) for p in failed)) if failed else ())
    return [executable or next(again) for executable in found]
