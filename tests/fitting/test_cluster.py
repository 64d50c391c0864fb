"""cluster=: the same results from Ray as from this machine, even if a worker dies."""

import contextlib
import importlib.util
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

import jaxmap as jm
from jaxmap.data.batch import Stack
from jaxmap.data.collect import collect_many
from jaxmap.data.grouping import Grouping
from jaxmap.fitting import cluster
from jaxmap.fitting.run import Unit
from tests.fitting.stored_runs import NORMAL, assert_identical, fit_many, table
from tests.support import ROOT

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="ray is not installed")


def run_cluster(directory):
    # Even with reporting and the dashboard off, Ray's head asks the cloud metadata addresses
    # which provider it runs on, unless this file in the home directory tells it.
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory() as short:  # the path of a socket has a small limit
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {
            "HOME": str(directory),
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "1",
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` installs afresh for each worker
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps loopback for an outer address
        }
        command = [sys.executable, "-m", "tests.fitting.cluster_run", directory]
        with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
            try:
                assert process.wait(400) == 0
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return pickle.loads((directory / "found.pickle").read_bytes())


@needs_ray
@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_results(tmp_path):
    found = run_cluster(tmp_path)
    assert found["alive"] == [False, True, True] and found["hosts"] == {"127.0.0.1"}
    local = fit_many(NORMAL, table(1500), by="id", out=tmp_path / "local")
    assert_identical(jm.load(tmp_path / "run"), local)
    assert_identical(found["kept"], local)
    np.testing.assert_array_equal(found["twice"], 2 * local.mode["mu"])
    assert "one-to-one" in found["error"] and "Traceback" not in found["error"]
    assert found["disconnected"] and found["connected"], "only jaxmap's own connection is closed"


@needs_ray
@pytest.mark.parametrize("form", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "127.0.0.1"])
def test_an_address_where_nothing_answers(form, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and never listens
        address = form.format(reserved.getsockname()[1])
        with pytest.raises(jm.ModelError, match=f"No Ray cluster answers at '{address}'"):
            fit_many(NORMAL, table(5), by="id", cluster=address, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class FakeRay:
    """Runs no task: a probe returns ``is_worker_on_cpu``, and a fit returns its GPU request."""

    def __init__(self, gpu_count, is_worker_on_cpu):
        self.cluster_resources = lambda: {"CPU": 1.0, "GPU": gpu_count}
        self.is_worker_on_cpu = is_worker_on_cpu
        self.put, self.get = id, lambda reference: reference.value
        self.wait = lambda references: (references[-1:], references[:-1])  # newest finishes first

    def remote(self, num_gpus, **_):
        def submit(*arguments):
            value = (num_gpus, arguments[1].positions[0]) if arguments else self.is_worker_on_cpu
            return SimpleNamespace(value=value)

        return lambda f: SimpleNamespace(remote=submit, options=lambda **o: self.remote(**o)(f))


@pytest.mark.parametrize(
    ("gpu_count", "is_worker_on_cpu", "expected"), [(0, False, 0), (1, True, 0), (2, False, 1)]
)
def test_gpus_are_requested_only_if_workers_use_them(gpu_count, is_worker_on_cpu, expected):
    (batch,) = collect_many(table(8), None, None, Grouping("id"), lambda _: {"y"}).batches
    unit = Unit(Stack(batch, np.arange(8), 12, False), np.arange(8), None, False)
    run = cluster._runner(FakeRay(gpu_count, is_worker_on_cpu), b"")
    actual = list(run((index, unit[index : index + 1]) for index in range(8)))
    assert actual == [(index, (expected, index)) for index in range(8)]


@needs_ray
def test_a_version_mismatch_is_a_model_error(monkeypatch):
    def raise_mismatch(*_, **__):
        raise RuntimeError("Version mismatch: The cluster was started with: Ray: 2.0.0")

    monkeypatch.setattr("ray.init", raise_mismatch)
    with pytest.raises(jm.ModelError, match=r"same version of Ray.*Ray: 2\.0\.0"):
        fit_many(NORMAL, table(5), by="id", cluster="auto")


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(jm.ModelError, match=r"\[ray\]"):
        fit_many(NORMAL, table(5), by="id", cluster="127.0.0.1:1")
    with pytest.raises(jm.ModelError, match="must be a Ray address"):
        fit_many(NORMAL, table(5), by="id", cluster=True)


@pytest.mark.parametrize(("window", "members", "rows"), [(None, [1, 2, 5], 31), (8, [0, 1, 6], 17)])
def test_a_unit_travels_with_its_own_rows_only(window, members, rows):
    grouping = Grouping("id", order="date", window=window)
    (batch,) = collect_many(table(6, True), None, None, grouping, lambda _: {"y"}).batches
    stack = Stack(batch, np.array(members), window or 12, is_padded=not window)
    compact = stack.compact()
    assert len(compact.batch.columns["y"]) == rows
    for number, member in enumerate(members):
        np.testing.assert_equal(compact.one(number), stack.one(number))
        assert compact.batch.row_number(number, 3) == batch.row_number(member, 3)
