"""Refusing a request that cannot fit in memory, before anything is allocated."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from jaxmap.errors import ModelError

_CONTAINER_LIMIT_FILES = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_FALLBACK_BYTES = 1 << 38  # where the system reports no limit; more than a workstation has


def get_memory_limit() -> int:
    """The smallest of the machine's memory and the container's and process's limits, in bytes."""
    if sys.platform == "win32":
        return _FALLBACK_BYTES
    import resource  # Windows lacks it

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CONTAINER_LIMIT_FILES:
        with suppress(OSError, ValueError):  # the file is absent, or holds "max"
            limits.append(int(path.read_text()))
    return min((limit for limit in limits if limit > 0), default=_FALLBACK_BYTES)


def check_memory(argument: str, value: int, float_count: int) -> None:
    """Raise ``ModelError`` if the ``float_count`` numbers that ``argument`` needs cannot fit."""
    if (required_bytes := 8 * float_count) > (limit := get_memory_limit()):
        raise ModelError(
            f"{argument}={value:,} needs {required_bytes / 1e9:,.1f} GB of memory, and this "
            f"process can have at most {limit / 1e9:,.1f} GB. Pass a smaller {argument}."
        )
