"""What only a process of its own can show: imports, the cache, a closed pipe and Ctrl-C."""

import os
import subprocess
import sys

import pandas as pd

from tests.support import ROOT

COMMAND = [sys.executable, "-m", "jaxmap", "fit", "models/rates.py", "models/data/conversions.csv"]
COMPILE = "from jaxmap.cli import cache; cache.enable(); import jax; print(jax.jit(abs)(-2))"
ACCENTED_MODEL = """
import jaxmap as jm

model = jm.Model(lambda p, d: -((d["Größe"] - p["µ"]) ** 2).sum(), {"µ": jm.Param()})
"""
LOST_INTERRUPT = """
import gc, signal, time
from jaxmap.cli.interrupts import interruptible

signal.signal(signal.SIGINT, signal.default_int_handler)
with interruptible():
    gc.callbacks.append(lambda *_: gc.callbacks.clear() or signal.raise_signal(signal.SIGINT))
    gc.collect()
    time.sleep(120)
"""


def run(command, stdout=subprocess.PIPE, **variables):
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name} | variables
    return subprocess.run(
        command, cwd=ROOT, env=env, stdout=stdout, stderr=subprocess.PIPE, encoding="utf-8"
    )


def test_help_imports_neither_jax_nor_numpyro():
    done = run([sys.executable, "-X", "importtime", "-m", "jaxmap", "fit", "--help"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "--cross-check" in done.stdout
    assert "jaxmap.cli.main" in imported and not imported & {"jax", "numpyro", "pandas"}


def test_a_closed_pipe_is_quiet_and_compiles_are_cached(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(COMMAND, writer, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")
    assert any(tmp_path.iterdir())


def test_the_cache_is_in_the_users_folder(tmp_path):
    run([sys.executable, "-c", COMPILE], HOME=str(tmp_path))
    assert any(path.is_file() for path in tmp_path.glob("**/jaxmap/*"))


def test_an_unwritable_cache_is_done_without(tmp_path):
    (file := tmp_path / "file").touch()
    done = run([sys.executable, "-c", COMPILE], JAX_COMPILATION_CACHE_DIR=str(file / "cache"))
    assert (done.returncode, done.stdout) == (0, "2\n") and "cache" not in done.stderr


def test_ctrl_c_ends_the_command_even_if_python_discards_the_exception():
    done = run([sys.executable, "-c", LOST_INTERRUPT])
    assert (done.returncode, done.stderr) == (130, "")


def test_the_c_locale_reads_and_prints_any_text(tmp_path):
    (directory := tmp_path / "données").mkdir()
    (model := directory / "modèle.py").write_text(ACCENTED_MODEL, "utf-8")
    frame = pd.DataFrame({"Währung": ["€", "円"], "Größe": [1.0, 2.0]})
    frame.to_parquet(data := directory / "données.parquet")
    command = [*COMMAND[:4], model, data, "--by", "Währung", "--out", directory / "résultats"]
    done = run(command, LC_ALL="C", PYTHONUTF8="0", JAX_COMPILATION_CACHE_DIR=str(directory / "é"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "円 converged" in done.stdout and "µ_sd" in done.stdout and "résultats" in done.stdout
    assert pd.read_parquet(directory / "résultats")["µ"].round(4).tolist() == [1, 2]
