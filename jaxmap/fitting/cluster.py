"""Fitting units on a Ray cluster. Each is a task, which Ray runs again if its worker is lost."""

import pickle
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jaxmap.batch import hardware
from jaxmap.errors import ModelError, optional
from jaxmap.fitting.parts import Part
from jaxmap.fitting.run import Unit

type FitUnit = Callable[[Unit], Part]
# Fits some labelled units, and yields their results in the same order.
type Runner = Callable[[Iterable[tuple[Any, Unit]]], Iterator[tuple[Any, Part]]]

_LIBRARIES = ("jaxmap", "jax", "jaxlib", "numpyro", "numpy", "ray")  # even if run from source
_CONNECT_TIMEOUT_SECONDS = 10
_RETRIES = 8
_QUEUED = 2  # tasks in flight for each worker; the rest of the data stays with the caller


@contextmanager
def on_cluster(address: Any, fit_unit: FitUnit) -> Iterator[Runner]:
    if not isinstance(address, str):
        raise ModelError(f"cluster must be a Ray address, such as 'auto', not {address!r}.")
    ray = optional("ray", "cluster")
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            _connect(ray, address)
        yield _runner(ray, _pickled(ray.cloudpickle, fit_unit))
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise ModelError(f"A fit on the cluster failed: {cause}") from error
    finally:
        if is_ours:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        if address not in ("auto", "local"):
            # Ray itself would keep trying a dead address for many minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not parts.hostname or not parts.port:
                raise ValueError("an address is 'auto', 'HOST:PORT' or 'ray://HOST:PORT'")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ValueError, OSError) as error:
        raise ModelError(
            f"No Ray cluster answers at {address!r}. Start one with `ray start --head`. ({error})"
        ) from error
    except RuntimeError as error:  # Ray has no exception class for a version mismatch
        raise ModelError(
            f"Cannot join the Ray cluster at {address!r}. Every machine needs the same version of "
            f"Ray, and of Python down to the patch number. Ray reports: {error}"
        ) from error


def _is_users(name: str, module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or name != module.__name__ or name.split(".")[0] in _LIBRARIES:
        return False
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    is_standard = name.split(".")[0] in sys.stdlib_module_names
    return file.endswith(".py") and not is_installed and not is_standard


def _pickled(cloudpickle: Any, fit_unit: FitUnit) -> bytes:
    """What the model uses of the user's own files goes by value, since workers may lack them."""
    modules = [module for name, module in list(sys.modules.items()) if _is_users(name, module)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(fit_unit)
    except (TypeError, pickle.PicklingError) as error:
        raise ModelError(f"The model cannot be sent to the cluster: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _runner(ray: Any, pickled: bytes) -> Runner:
    # Without max_calls=0, Ray starts a new process, which compiles again, for each task on a GPU.
    task = ray.remote(num_gpus=0, max_calls=0, max_retries=_RETRIES)(_work)
    recipe = ray.put(pickled)
    uses_gpus = cache(partial(_can_workers_use_gpus, ray))  # asked only if there is work

    def run(units: Iterable[tuple[Any, Unit]]) -> Iterator[tuple[Any, Part]]:
        submitted: deque[tuple[Any, Any]] = deque()
        running: list[Any] = []
        for label, unit in units:
            configured = task.options(num_gpus=1) if uses_gpus() else task
            running.append(configured.remote(recipe, replace(unit, stack=unit.stack.compact())))
            submitted.append((label, running[-1]))
            worker_count = ray.cluster_resources().get("GPU" if uses_gpus() else "CPU", 1)
            while len(running) > _QUEUED * worker_count:
                _, running = ray.wait(running)
            # A slow task delays the results after it, but not their fitting.
            while submitted and submitted[0][1] not in running:
                label, reference = submitted.popleft()
                yield label, ray.get(reference)
        for label, reference in submitted:
            yield label, ray.get(reference)

    return run


def _can_workers_use_gpus(ray: Any) -> bool:
    """Ray counts GPUs whatever JAX is installed, and the driver may lack them: ask a worker."""
    if ray.cluster_resources().get("GPU", 0) < 1:
        return False
    probe = ray.remote(num_gpus=1, max_calls=1, max_retries=_RETRIES)(hardware.on_cpu)
    return not ray.get(probe.remote())


@lru_cache(maxsize=2)
def _unpickled(pickled: bytes) -> FitUnit:
    """Kept, because a model holds its compiled code."""
    return pickle.loads(pickled)


def _work(pickled: bytes, unit: Unit) -> Part:
    if hardware.on_cpu():
        hardware.use_one_thread()  # Ray runs a worker on each core
    return replace(_unpickled(pickled)(unit), bound=None)
