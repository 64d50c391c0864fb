"""A large Parquet file, fitted a segment at a time, gives the answers of the whole file."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset as ds
import pytest

import jaxmap as jm
from jaxmap.data import segments
from tests.fitting.stored_runs import NORMAL, ROWS, assert_alike, assert_identical, fit_many, table
from tests.support import REAL, declare


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 100)
    monkeypatch.setattr(segments, "_BATCH_ROWS", 70)


@pytest.fixture
def stream(tmp_path):
    def run(model, data, **options):
        data.to_parquet(tmp_path / "data.parquet")
        streamed = fit_many(model, tmp_path / "data.parquet", **options, out=tmp_path / "run")
        assert len(list(tmp_path.glob("run/part-*"))) > 2
        assert_alike(streamed, fit_many(model, tmp_path / "data.parquet", **options))
        return streamed

    return run


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("by", ["id", "NAME", "kind", "start", ["half", "name"]])
def test_any_keys_and_any_order_of_rows(stream, by, is_sorted):
    data = table(30).assign(junk=lambda t: [[1, 2]] * len(t))
    data["half"], data["kind"] = data["id"] % 2, data["name"].astype("category")
    data["start"] = (pd.Timestamp("2020") - pd.to_timedelta(data["id"], "D")).dt.date
    data = data.sort_values("id") if is_sorted else data
    fits = stream(NORMAL, data, by=by)
    assert fits.counts() == {"converged": 29, "invalid": 1}
    assert f"row {data['y'].isna().argmax()}," in fits.message[~fits.ok][0]


def test_a_streamed_run_resumes_attaches_and_refuses_another_file(stream, tmp_path):
    data, path, out = table(30), tmp_path / "data.parquet", tmp_path / "run"
    whole = stream(NORMAL, data, by="id")
    max(out.glob("part-*")).unlink()
    assert_identical(fit_many(NORMAL, path, by="id", out=out), whole)
    first = data.groupby("id")["y"].first() - whole.mode["mu"]
    np.testing.assert_allclose(jm.load(out).attach(NORMAL, path).derived["first"], first)
    data.loc[len(data) - 1, "y"] += 1
    data.to_parquet(path)
    with pytest.raises(jm.ModelError, match="other data"):
        fit_many(NORMAL, path, by="id", out=out)


def test_text_is_coded_once_and_per_group_reaches_every_segment(stream, tmp_path):
    data = table(30).dropna().query("id != 3").sort_values("id")
    data["kind"] = np.where(data["id"] < 20, "up", "down")
    shifts = pd.DataFrame({"id": np.arange(12, 30), "shift": 0.5, "junk": [{1: 2}, 3] * 9})
    model = declare(
        lambda p, d: jm.Terms(0.0, -((d["kind"] + d["shift"] - p["m"]) ** 2)),
        m=REAL,
    )
    fits = stream(model, data, by="id", per_group=shifts)
    assert fits.levels["kind"].tolist() == ["down", "up"]
    np.testing.assert_allclose(fits.mode["m"], [np.nan] * 11 + [1.5] * 8 + [0.5] * 10, atol=1e-6)
    shifts.loc[17, "shift"] = 1.0
    with pytest.raises(jm.ModelError, match="other data"):
        fit_many(model, tmp_path / "data.parquet", by="id", per_group=shifts, out=tmp_path / "run")


@pytest.mark.parametrize("spelling", [None, "%d/%m/%Y"])
def test_windows_with_dropped_rows(stream, spelling):
    data = table(30)
    data["date"] += pd.to_timedelta(data["id"] % 2 * ROWS, "D")
    data["date"] = data["date"].dt.strftime(spelling) if spelling else data["date"]
    data["id"] //= 2
    fits = stream(NORMAL, data, by="id", order="date", window=ROWS, step=5, missing="drop")
    assert len(fits) == 45 and fits.ok.all() and fits.dropped.sum() == 2


@pytest.mark.parametrize("column", ["name", "date"])
def test_a_missing_key_is_reported_at_its_row_of_the_file(stream, column):
    data = table(30)
    data.loc[333, column] = None
    with pytest.raises(jm.ModelError, match=f"'{column}' has no value at row 333"):
        stream(NORMAL, data, by="name", order="date")


def test_lazy_tables_are_collected(tmp_path):
    table(5).to_parquet(path := tmp_path / "data.parquet")
    for lazy in (pl.scan_parquet(path), ds.dataset(path)):
        assert_identical(fit_many(NORMAL, lazy, by="id"), fit_many(NORMAL, table(5), by="id"))
