"""out= and jm.load: results come back whole, runs resume, and nothing else is mixed in."""

import json
import pickle
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpyro.distributions import constraints

import jaxmap as jm
from tests.fitting.stored_runs import (
    NORMAL,
    ROWS,
    STORED,
    assert_alike,
    assert_identical,
    fit_many,
    log_joint,
    read_contents,
    table,
)
from tests.support import POSITIVE, REAL, ROOT, declare


@pytest.fixture
def output_directory(tmp_path):
    """A finished run of two parts."""
    fit_many(NORMAL, table(300), by="id", out=tmp_path / "run")
    return tmp_path / "run"


def test_a_stored_run_gives_the_plain_results_and_loads_whole(tmp_path):
    data = table(600)
    with pytest.warns(jm.FitWarning, match="599 converged, 1 invalid"):
        stored = jm.fit_many(NORMAL, data, by="name", out=tmp_path / "new" / "run")
    loaded = jm.load(tmp_path / "new" / "run")
    shutil.rmtree(tmp_path / "new")
    plain = fit_many(NORMAL, data, by="name")
    assert_alike(stored, plain)
    assert_identical(loaded, stored)
    assert_identical(pickle.loads(pickle.dumps(loaded)), stored)
    assert repr(loaded) == repr(stored) and loaded.sel(name="007").ok

    with pytest.raises(jm.ModelError, match="attach"):
        _ = loaded.derived
    with pytest.raises(jm.ModelError, match="not the data"):
        loaded.attach(NORMAL, data.assign(y=data["y"] + 1))
    for fits in (stored, loaded.attach(NORMAL, data)):
        np.testing.assert_allclose(fits.derived["first"], plain.derived["first"], atol=1e-3)
    warm = fit_many(NORMAL, data, by="name", init=loaded, starts=1)
    assert_alike(warm, plain)
    assert np.median(warm.n_evals) < np.median(plain.n_evals)


@pytest.mark.parametrize(
    "keys",
    [
        {"key": ["007", "NA", "", "=1+1", "null"]},
        {"key": pd.date_range("2020", periods=5, unit="s")},
        {"key": pd.date_range("2020", periods=5, tz="Asia/Tokyo", unit="ns")},
        {"key": pd.date_range("2020", periods=5).date},
        {"key": pd.Categorical(list("edcba"))},
        {"flag": [True, False] * 2 + [True], "level": [0.5, 0.5, 2.0, 2.0, 3.0]},
        {"status": list("abcde"), "mu": np.arange(5, dtype="int8"), "sigma_sd": [2**60 + 1] * 5},
    ],
)
def test_keys_survive_as_typed(tmp_path, keys):
    data = table(5).merge(pd.DataFrame(keys).assign(id=range(5)))
    fit_many(NORMAL, data, by=list(keys), out=tmp_path)
    assert_identical(jm.load(tmp_path), fit_many(NORMAL, data, by=list(keys)))


def test_ragged_groups_in_a_polars_frame(tmp_path):
    data, options = pl.from_pandas(table(9, ragged=True)), {"by": "name", "missing": "drop"}
    fit_many(NORMAL, data, **options, out=tmp_path)
    loaded, plain = jm.load(tmp_path), fit_many(NORMAL, data, **options)
    assert_identical(loaded, plain)
    assert loaded.dropped[3] == 1 and loaded.to_frame().equals(plain.to_frame())


@pytest.mark.parametrize("as_text", [False, True])
def test_windows_and_groups_too_short_for_one(tmp_path, as_text):
    data = table(6).assign(id=lambda t: t["id"] // 2)
    data["y"] = data["y"].mask(data["id"] == 0)
    data["date"] += pd.to_timedelta(data["name"].astype(int) * ROWS, "D")
    data["date"] = data["date"].astype(str) if as_text else data["date"]
    options = {"by": "id", "order": "date", "window": ROWS, "step": 3, "missing": "drop"}
    fit_many(NORMAL, data, **options, out=tmp_path)
    loaded, plain = jm.load(tmp_path), fit_many(NORMAL, data, **options)
    assert loaded.counts() == {"converged": 9, "invalid": 1}
    assert_identical(loaded, plain)
    assert len(pd.read_parquet(tmp_path)) == 10
    np.testing.assert_equal(loaded.attach(NORMAL, data).derived, plain.derived)


def test_varying_shapes_and_second_modes(tmp_path):
    model = declare(
        lambda p, d: -jnp.sum((p["x"] ** 2 - 1) ** 2 - 0.1 * d["y"] * p["x"]),
        x=(REAL, lambda d: d["y"].shape),
    )
    sets = [{"y": np.ones(n) * sign} for n, sign in ((1, 1), (2, 1), (1, -1))]
    fit_many(model, sets, starts=8, out=tmp_path)
    loaded = jm.load(tmp_path)
    assert_identical(loaded, fit_many(model, sets, starts=8))
    assert loaded.mode["x"][1].shape == (2,) and len(loaded.modes[2]) == 2


def test_levels_and_discrete_parameters(tmp_path):
    data = table(5).assign(kind=lambda t: np.where(t.index % 2, "NA", "007"))
    data.loc[data["id"] == 4, "kind"] = None
    model = declare(
        lambda p, d: -jnp.sum((d["y"] - p["k"] - p["m"] * jnp.arange(2.0)[d["kind"]]) ** 2),
        m=REAL,
        k=constraints.integer_interval(3, 6),
    )
    data["y"] = data["y"].fillna(1.0)
    fit_many(model, data, by="id", out=tmp_path)
    loaded = jm.load(tmp_path)
    assert_identical(loaded, fit_many(model, data, by="id"))
    assert loaded.levels["kind"].tolist() == ["007", "NA"]
    np.testing.assert_array_equal(pd.read_parquet(tmp_path)["k"], loaded.mode["k"])
    with pytest.raises(jm.ModelError, match="other data"):
        fit_many(model, data.replace({"kind": {"NA": "ZA"}}), by="id", out=tmp_path)


def test_pandas_reads_the_directory(output_directory):
    expected = jm.load(output_directory).to_frame()
    found = pd.read_parquet(output_directory).sort_values("jaxmap:position", ignore_index=True)
    pd.testing.assert_frame_equal(found[expected.columns], expected)


def test_a_killed_run_keeps_its_parts_and_resumes_to_the_same_results(tmp_path):
    out = tmp_path / "killed"
    command = [sys.executable, "-m", "tests.fitting.stored_runs", out]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "writing\n"
        finally:
            process.kill()
    before = read_contents(out)
    with pytest.warns(jm.FitWarning, match="only 512 fits"):
        assert jm.load(out).keys["id"].tolist() == list(range(512))
    resumed = fit_many(NORMAL, table(1000), by="id", out=out)
    assert before.items() < read_contents(out).items() and not list(out.glob(".*"))
    assert_identical(resumed, fit_many(NORMAL, table(1000), by="id", out=tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": table(300).replace({"y": {np.nan: 0.0}})}, "other data"),
        ({"tol": 1e-4}, "other options"),
        ({"seed": 1}, "other options"),
        ({"missing": "drop"}, "other options"),
        ({"init": {"mu": 1.0}}, "another init"),
        ({"model": declare(log_joint, mu=POSITIVE, sigma=POSITIVE)}, "another model"),
    ],
)
def test_a_directory_of_another_run_is_refused_untouched(output_directory, change, cause):
    before = read_contents(output_directory)
    call = {"model": NORMAL, "data": table(300), "by": "id"}
    with pytest.raises(jm.ModelError, match=cause):
        fit_many(**call | change, out=output_directory)
    assert len(fit_many(**call, out=output_directory)) == 300
    assert read_contents(output_directory) == before


@pytest.mark.parametrize("name", ["notes.txt", ".env", "_manifest.json", "part-0.parquet"])
def test_a_directory_of_other_files_is_refused_untouched(tmp_path, name):
    (tmp_path / name).write_text("[]")
    before = read_contents(tmp_path)
    with pytest.raises(jm.ModelError, match="not a folder of jaxmap results"):
        fit_many(NORMAL, table(5), by="id", out=tmp_path)
    with pytest.raises(jm.ModelError, match="Cannot use"):
        fit_many(NORMAL, table(5), by="id", out=tmp_path / name)
    with pytest.raises(jm.ModelError, match="not a folder of jaxmap results"):
        jm.load(tmp_path)
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize("damage", ["cut", "one byte", "replaced"])
def test_a_damaged_part_is_named_and_can_be_fitted_again(output_directory, damage):
    whole, part = jm.load(output_directory), min(output_directory.glob("part-*"))
    content = bytearray(part.read_bytes())
    content[pq.read_metadata(part).row_group(0).column(2).data_page_offset + 500] ^= 1
    part.write_bytes(content[:-50] if damage == "cut" else content)
    if damage == "replaced":
        whole.to_frame().to_parquet(part)
    with pytest.raises(jm.ModelError, match=f"{part.name} is damaged"):
        jm.load(output_directory)
    part.unlink()
    with pytest.warns(jm.FitWarning, match="unfinished"):
        jm.load(output_directory)
    assert_identical(fit_many(NORMAL, table(300), by="id", out=output_directory), whole)


def test_a_copied_part_is_never_mixed_in(output_directory, tmp_path):
    fit_many(NORMAL, table(5), by="id", out=tmp_path / "other")
    for source, cause in (tmp_path / "other", "another run"), (output_directory, "twice"):
        shutil.copy(min(source.glob("part-*")), output_directory / "part-copy.parquet")
        with pytest.raises(jm.ModelError, match=cause):
            jm.load(output_directory)


def test_a_newer_format_asks_for_an_upgrade(output_directory):
    restore, (state,) = jm.load(output_directory).__reduce__()
    with pytest.raises(jm.ModelError, match="Upgrade"):
        restore(state | {"format": 99})
    manifest = output_directory / "_manifest.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(jm.ModelError, match="Upgrade"):
        jm.load(output_directory)
    with pytest.raises(jm.ModelError, match="Upgrade"):
        fit_many(NORMAL, table(300), by="id", out=output_directory)


@pytest.mark.parametrize("name", ["format_1", "format_1.pickle", "format_2", "format_2.pickle"])
def test_results_stored_in_each_format_still_open(name):
    """Users keep such files, so never write these again: add a pair for each new format."""
    path, data = STORED / name, table(5)
    fits = jm.load(path) if path.is_dir() else pickle.loads(path.read_bytes())
    assert fits.keys["name"].tolist() == ["000", "001", "002", "003", "004"]
    assert fits.counts() == {"converged": 4, "invalid": 1} and "'y'" in fits.message[3]
    groups = data.groupby("name")["y"]
    sigma = groups.std(ddof=0).where(groups.count() == ROWS)
    np.testing.assert_allclose(fits.to_frame()["sigma"], sigma, rtol=1e-4)
    np.testing.assert_allclose(fits.cov[:, 0, 0], sigma**2 / ROWS, rtol=1e-3)
    first = fits.attach(NORMAL, data).derived["first"]
    np.testing.assert_allclose(first, groups.first() - fits.mode["mu"])
