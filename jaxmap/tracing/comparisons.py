"""Whether a function compares plain Python values, which leaves no record in its jaxpr."""

import dis
import sys
from collections.abc import Callable, Container
from functools import cache
from types import CodeType, FrameType
from typing import Any


@cache
def _find_comparisons(code: CodeType) -> frozenset[int]:
    return frozenset(
        instruction.offset
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("COMPARE_OP", "CONTAINS_OP")
        or (instruction.opname == "BINARY_OP" and instruction.argrepr in ("%", "%=", "&"))
    )


def detect_comparison(function: Callable[[], Any], libraries: Container[str]) -> bool:
    """Call ``function``, and report whether code outside ``libraries`` ran a comparison.

    A remainder counts as one. An operator on a traced array does not: it calls into JAX.
    """
    is_pending = has_comparison = False

    def on_call(frame: FrameType, *_: Any) -> Any:
        nonlocal is_pending
        is_pending = False
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in libraries or package in sys.stdlib_module_names:
            return None
        frame.f_trace = on_instruction  # or the next line would not instrument this frame
        frame.f_trace_opcodes = True
        return on_instruction

    def on_instruction(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal is_pending, has_comparison
        has_comparison |= is_pending
        is_pending = event == "opcode" and frame.f_lasti in _find_comparisons(frame.f_code)
        return on_instruction

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        function()
    finally:
        sys.settrace(previous)
    return has_comparison
