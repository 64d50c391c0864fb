"""Keys keep their type and their order, from the frame to the stored result."""

import datetime
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmap as jm
from jaxmap.data import segments
from jaxmap.data.keys import concatenate_keys, to_plain
from jaxmap.fitting.inits import Inits
from tests.data.support import BACKENDS, MEAN, collect, get_column
from tests.support import REAL, ROOT, declare, quietly

GRADES = ["low", "unused", "medium", "high", "top"]
TOKYO = pd.date_range("2026-01-01", periods=4, tz="Asia/Tokyo")
# Four keys of each type, in their own order.
KEYS = {
    "ordered": pd.Categorical(["low", "medium", "high", "top"], GRADES, ordered=True),
    "zoned": TOKYO,
    "period": pd.period_range("2026-09", periods=4, freq="M"),
    "interval": pd.interval_range(8, 12),
    "cut": pd.cut([1, 7, 30, 200], [0, 5, 10, 20, 100, 1000]),
    "decimal": [Decimal(text) for text in ("-1.50", "2.00", "9.10", "100.25")],
    "uuid": [uuid.UUID(int=number << 100) for number in (1, 9, 10, 300)],
    "uint64": np.array([1, 2**63, 2**63 + 1, 2**64 - 1], np.uint64),
    "duration": pd.to_timedelta([1, 2, 10, 20], "D"),
    "time": [datetime.time(hour) for hour in (1, 2, 10, 20)],
    "zoned categories": pd.Categorical(list(TOKYO), ordered=True),
}
SHUFFLE = np.random.default_rng(0).permutation(12)
SHIFTED = declare(lambda p, d: jm.Terms(0.0, -((d["y"] + d["shift"] - p["mu"]) ** 2)), mu=REAL)


def make_table(keys):
    """Three rows for each key, whose means are 1, 4, 7 and 10."""
    table = pd.DataFrame({"key": pd.Series(keys).repeat(3), "y": np.arange(12.0)})
    return table.iloc[SHUFFLE].reset_index(drop=True)


def assert_keyed(fits, keys):
    expected = pd.Series(keys, name="key")
    pd.testing.assert_series_equal(fits.to_frame()["key"], expected)
    np.testing.assert_allclose(fits.mode["mu"], [1, 4, 7, 10], atol=1e-6)
    assert fits.sel(key=expected[2]).mode["mu"] == fits.mode["mu"][2]
    assert isinstance(fits.keys["key"], np.ndarray) and fits[2].keys == {"key": expected[2]}
    assert len(fits.sel(key=expected[:2])) == 2
    assert str(fits).startswith("4 fits")


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("options", [{"by": "key"}, {"order": "key", "window": 3, "step": 3}])
def test_keys_survive_fitting_pickling_and_storing(kind, options, tmp_path):
    table = make_table(KEYS[kind])
    fits = jm.fit_many(MEAN, table, **options)
    jm.fit_many(MEAN, table, out=tmp_path, **options)
    for result in (fits, pickle.loads(pickle.dumps(fits)), jm.load(tmp_path)):
        assert_keyed(result, KEYS[kind])
    assert_keyed(jm.load(tmp_path).attach(MEAN, table), KEYS[kind])


@pytest.mark.parametrize("kind", sorted({*KEYS, "unordered"} - {"cut", "zoned categories"}))
@pytest.mark.parametrize("is_window", [False, True])
def test_a_streamed_file_has_the_keys_of_the_frame(kind, is_window, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 5)
    monkeypatch.setattr(segments, "_BATCH_ROWS", 4)
    keys = KEYS.get(kind, KEYS["ordered"] if is_window else KEYS["ordered"].as_unordered())
    make_table(keys).assign(id=0).to_parquet(path := tmp_path / "data.parquet", row_group_size=5)
    options = {"by": "id", "order": "key", "window": 3, "step": 3} if is_window else {"by": "key"}
    fits = jm.fit_many(MEAN, path, out=tmp_path / "run", **options)
    pd.testing.assert_series_equal(fits.to_frame()["key"], pd.Series(keys, name="key"))
    np.testing.assert_allclose(fits.mode["mu"], [1, 4, 7, 10], atol=1e-6)
    assert len(pd.read_parquet(tmp_path / "run")) == len(fits.attach(MEAN, path)) == 4


def test_stored_periods_are_read_by_a_new_process(tmp_path):
    jm.fit_many(MEAN, make_table(KEYS["period"]), by="key", out=tmp_path)
    code = f"import jaxmap as jm; print(jm.load({str(tmp_path)!r}).keys['key'][0])"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output == "2026-09\n"


@pytest.mark.parametrize(
    "keys",
    [
        pl.Series(["low", "medium", "high", "top"], dtype=pl.Enum(GRADES)),
        pl.Series(["a", "b", "c", "d"], dtype=pl.Categorical),
        pl.Series(TOKYO),
        pl.Series([datetime.date(2026, 1, day) for day in (1, 2, 3, 4)]),
        pl.Series(KEYS["decimal"]),
        pl.Series(KEYS["uuid"], dtype=pl.Object),
    ],
    ids=lambda keys: type(keys.dtype).__name__,
)
def test_polars_keys(keys):
    frame = pl.DataFrame({"key": keys[SHUFFLE // 3], "y": SHUFFLE.astype(float)})
    result = jm.fit_many(MEAN, frame, by="key").to_frame()
    assert result["key"].dtype == keys.dtype and result["key"].to_list() == keys.to_list()
    np.testing.assert_allclose(result["mu"], [1, 4, 7, 10], atol=1e-6)


@pytest.mark.parametrize("kind", KEYS)
def test_arrow_keys(kind):
    table = BACKENDS["pyarrow"](make_table(KEYS[kind]))
    result = jm.fit_many(MEAN, table, by="key").to_frame()
    assert result["key"].to_pylist() == pa.array(pd.Series(KEYS[kind])).to_pylist()
    np.testing.assert_allclose(result["mu"], [1, 4, 7, 10], atol=1e-6)


def test_a_polars_categorical_sorts_as_text_in_arrow_and_parquet(tmp_path):
    frame = pl.DataFrame({"key": pl.Series(["z", "k", "m"], dtype=pl.Categorical), "y": [3, 1, 2]})
    frame.write_parquet(path := tmp_path / "data.parquet")
    for data in (frame, frame.to_arrow(), path):
        assert get_column(collect(data, by="key")).tolist() == [1, 2, 3]


@pytest.mark.parametrize("kind", KEYS)
def test_per_group_and_init_match_by_value(kind):
    table = make_table(KEYS[kind])
    shifts = pd.DataFrame({"key": pd.Series(list(KEYS[kind]), dtype=object), "shift": range(4)})
    collection = collect(table, SHIFTED, BACKENDS["pandas"](shifts[::-1]), by="key")
    assert collection.batches[0].own["shift"].tolist() == [0, 1, 2, 3]
    earlier = jm.fit_many(MEAN, table, by="key")[[3, 0]]
    assert Inits(earlier, collection, is_batch=True).match.tolist() == [1, -1, -1, 0]


def test_per_group_matches_instants_and_not_wall_clocks():
    table, shifts = make_table(TOKYO), pd.DataFrame({"key": TOKYO.tz_convert("UTC"), "shift": 1.0})
    assert not collect(table, SHIFTED, shifts, by="key").batches[0].faults.any()
    with pytest.raises(jm.ModelError, match="same type"):
        collect(table, SHIFTED, shifts.assign(key=TOKYO.tz_convert(None)), by="key")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("zoned", "2026-01-02"),
        ("zoned", "2026-01-01T15:00Z"),
        ("period", "2026-10"),
        ("decimal", 2),
        ("uuid", str(KEYS["uuid"][1])),
        ("duration", "2D"),
    ],
)
def test_sel_takes_keys_as_people_write_them(kind, text):
    fits = jm.fit_many(MEAN, make_table(KEYS[kind]), by="key")
    assert fits.sel(key=text).mode["mu"] == pytest.approx(4)
    with pytest.raises(jm.ModelError, match="cannot be compared"):
        fits.sel(key="nonsense")


@pytest.mark.parametrize("kind", ["ordered", "zoned", "period", "cut", "decimal"])
def test_windows_are_plotted(kind):
    fits = jm.fit_many(MEAN, make_table(KEYS[kind]), order="key", window=3, step=3)
    np.testing.assert_allclose(jm.plot(fits).axes[0].lines[0].get_ydata(), [1, 4, 7, 10], atol=1e-6)


@pytest.mark.parametrize("kind", KEYS)
def test_a_group_without_rows_has_a_window_key_that_can_be_stored(kind, tmp_path):
    table = pd.concat([make_table(KEYS[kind]).assign(id=1), make_table(KEYS[kind]).assign(id=0)])
    table["y"] = table["y"].where(table["id"] == 1)
    options = {"by": "id", "order": "key", "window": 3, "step": 3, "missing": "drop"}
    fits = quietly(jm.fit_many, MEAN, table, out=tmp_path, **options)
    assert fits.ok.tolist() == [False, True, True, True, True]
    assert list(fits.keys["key"][1:]) == list(KEYS[kind])


@pytest.mark.parametrize("kind", ["ordered", "zoned", "period"])
def test_parts_of_format_1_take_the_type_of_newer_parts(kind):
    keys = pd.array(KEYS[kind])
    joined = concatenate_keys([to_plain(keys[::2]), keys[1::2]], [[0, 2], [1, 3]])
    pd.testing.assert_extension_array_equal(joined, keys)


@given(
    st.lists(st.sampled_from([-0.0, 0.0, -1.5, 2.0, np.inf]), min_size=1, max_size=12),
    st.sampled_from(list(BACKENDS)),
    st.sampled_from(["float32", "float64", "category"]),
)
def test_float_keys_group_as_in_pandas(keys, backend, dtype):
    table = pd.DataFrame({"key": pd.Series(keys).astype(dtype), "y": 1.0})
    collection = collect(BACKENDS[backend](table), by="key")
    expected = pd.Series(keys).value_counts().sort_index()
    assert list(collection.keys()["key"]) == list(expected.index)
    assert collection.batches[0].length.tolist() == expected.tolist()


def test_integers_beyond_64_bits_are_distinct_keys():
    keys = [2**70 + 1, 2**70, 5]
    for frame in (
        pd.DataFrame({"key": keys}),
        pl.DataFrame({"key": pl.Series(keys, dtype=pl.Int128)}),
    ):
        assert list(
            collect(frame, declare(lambda p, d: -(p["m"] ** 2), m=REAL), by="key").keys()["key"]
        ) == sorted(keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([(1, 2), (1, 3)], "its own column"),
        ([1, "1"], "mixes kinds"),
        ([datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 1, 9)], "mixes kinds"),
        ([TOKYO[0], TOKYO[0].tz_convert(None)], "mixes kinds"),
    ],
)
def test_keys_that_cannot_be_compared_are_refused(keys, cause):
    with pytest.raises(jm.ModelError, match=cause):
        collect(pd.DataFrame({"key": keys, "y": 1.0}), by="key")
