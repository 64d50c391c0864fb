"""Several devices, the code path for accelerators, and the progress bar.

JAX fixes its devices as it starts, so this file also runs as a module, on two virtual ones.
"""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxmap as jm
from jaxmap.batch import chunks, hardware, pilot
from jaxmap.batch.engine import Engine
from jaxmap.fitting import progress
from tests.fitting.stored_runs import NORMAL, ROWS, assert_alike, fit_many, log_joint, table
from tests.support import POSITIVE, REAL, ROOT, declare

Y = np.random.default_rng(0).normal(size=(20_000, ROWS)) * np.linspace(1, 3, 20_000)[:, None]


def watched_fit(model, data, **options):
    """The fits, and the device and chunk shape of each search that ran."""
    seen, compiled = set(), Engine._compiled

    def watched(self, source, projected, shape, device):
        programs = compiled(self, source, projected, shape, device)

        def search(*arguments):
            ends = programs.search(*arguments)
            seen.add((ends.device.id, tuple(shape)))
            return ends

        return programs._replace(search=search)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "_compiled", watched)
        return jm.fit_many(model, data, **options), seen


def main(path):
    found = {"cpu": watched_fit(NORMAL, {"y": Y})}
    hardware.on_cpu = chunks.on_cpu = pilot.on_cpu = lambda: False
    chunks._ACCELERATOR_MOST_ROWS = 4096
    shifted = declare(
        lambda p, d: log_joint(p, {"y": d["y"] + d["shift"]}), mu=REAL, sigma=POSITIVE
    )
    found["accelerator"] = watched_fit(shifted, {"y": Y - 2}, shared={"shift": 2.0})
    path.write_bytes(pickle.dumps(found))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "found.pickle"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-m", "tests.batch.test_devices", path]
    subprocess.run(command, cwd=ROOT, env=env, check=True, timeout=400)
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("kind", ["cpu", "accelerator"])
def test_a_long_batch_uses_every_device_and_gives_the_answers_of_one(runs, kind):
    fits, seen = runs[kind]
    assert {device for device, _ in seen} == {0, 1}
    assert_alike(fits, jm.fit_many(NORMAL, {"y": Y}))
    np.testing.assert_allclose(fits.mode["sigma"], Y.std(1), rtol=2e-4)


def test_an_accelerator_has_wide_lanes_and_a_short_chunk_for_the_pilot(runs):
    assert {shape for _, shape in runs["accelerator"][1]} == {(1024, 4096), (1024, 1024)}


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_progress_bar_shows_only_on_a_terminal(monkeypatch, tmp_path, is_terminal, is_stored):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    fit_many(NORMAL, table(300), by="id", out=tmp_path if is_stored else None)
    shown = stream.getvalue()
    assert ("Fitting" in shown and "/300" in shown) if is_terminal else not shown


if __name__ == "__main__":
    main(Path(sys.argv[1]))
