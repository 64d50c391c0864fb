"""What the benchmarks share: fresh pinned processes, clocks, and a description of the machine."""

import argparse
import math
import multiprocessing
import os
import platform
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import jax

import jaxmap as jm

RESULTS = Path(__file__).parent / "results"  # ignored by git


def parser_of(description, names):
    """A command line that takes some of these names. ``names`` is empty when all are meant."""

    def known(name):
        if name not in names:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", type=known, help=f"{', '.join(names)} (default: all)")
    return parser


def _call(function, args):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jm.FitWarning)
    return function(*args)


def fresh(function, *args, cores=1):
    """Call a function in a new float64 process, on this many cores (``None``: all of them).

    The process inherits its cores, so they are fixed before JAX or BLAS sizes a thread pool.
    """
    allowed = os.sched_getaffinity(0)
    if cores and cores > len(allowed):
        raise SystemExit(f"This needs {cores} cores, and only {len(allowed)} can be used.")
    os.sched_setaffinity(0, sorted(allowed)[-cores:] if cores else allowed)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_call, function, args).result()
    finally:
        os.sched_setaffinity(0, allowed)


def timed(function, *args, **options):
    """The seconds that one call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    return time.perf_counter() - began, result


def best_time(function, *args, calls=3, budget=3.0, **options):
    """The quickest of several calls, or of as many as start within the budget, and a result."""
    times = []
    while len(times) < calls and sum(times) < budget:
        seconds, result = timed(function, *args, **options)
        times.append(seconds)
    return min(times), result


def compiled(function, *args):
    """Compiled ahead of time, so a call either runs this executable or raises."""
    return jax.jit(function).lower(*args).compile()


def geometric_mean(values):
    return math.exp(sum(map(math.log, values)) / len(values))


def beside_target(label, value, target, is_met):
    print(f"{label}: {value} (target: {target}; {'met' if is_met else 'MISSED'})", flush=True)


def backend():
    return jax.default_backend()


def machine(*libraries):
    if backend() == "cpu":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        cores = len(os.sched_getaffinity(0))
        device = f"{(names or [platform.machine()])[0]}, {cores} core{'s' * (cores > 1)}"
    else:
        device = jax.devices()[0].device_kind
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro", *libraries))
    return f"{device}; Python {platform.python_version()}, {versions}"
