"""The cores and accelerators at hand, and the threads that keep them busy."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmap.model.primitives import on_cpu as on_cpu

_FEEDERS = 8

_worker = threading.local()


def core_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def thread_count() -> int:
    """One per core; or several per accelerator, to copy chunks while it computes another."""
    if getattr(_worker, "is_busy", False):
        return 1
    if on_cpu():
        return core_count()
    return min(max(core_count(), 2), _FEEDERS) * jax.local_device_count()


def use_one_thread() -> None:
    """Keep this thread's work on it, because the other cores have work of their own."""
    _worker.is_busy = True


def in_threads[T](function: Callable[[Any], T], items: Iterable[Any], threads: int = 0) -> list[T]:
    """Map in parallel. XLA and NumPy release the interpreter while they work."""
    items, errors = list(items), np.geterr()
    threads = min(threads or thread_count(), len(items))
    if threads < 2:
        with jax.enable_x64():
            return list(map(function, items))

    def as_the_caller(item: Any) -> T:
        use_one_thread()
        with jax.enable_x64(), np.errstate(**errors):  # both settings are per thread
            return function(item)

    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(as_the_caller, items))
    finally:
        pool.shutdown(cancel_futures=True)
