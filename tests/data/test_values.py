"""Text and categories reach the model as numbers, or as codes into the right levels."""

import pickle
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmap as jm
from jaxmap.data import segments
from tests.data.support import BACKENDS, MEAN, collect, get_column
from tests.support import REAL, declare

EFFECTS = declare(
    lambda p, d: jm.Terms(-(p["m"] ** 2) / 2, -((d["y"] - p["m"][d["g"]]) ** 2) / 2), m=(REAL, 3)
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["100", " 120", "90", None], [100, 120, 90, np.nan]),
        (["1.5", "NA", "", "-2e3"], [1.5, np.nan, np.nan, -2000]),
        (["true", "TRUE"], [1, 1]),
        (pd.Categorical([100, 120, 90]), [100, 120, 90]),
        (pd.Categorical([0.5, None, 2.0], ordered=True), [0.5, np.nan, 2]),
        (pd.Categorical(["10", "9"], ["<5", "9", "10"]), [10, 9]),
        (np.array([1, 2**63, 2**64 - 2048], np.uint64), [1, 2.0**63, 2.0**64 - 2048]),
        (pd.array([2**63, None], "UInt64"), [2.0**63, np.nan]),
    ],
)
def test_a_column_used_as_a_value_arrives_as_its_numbers(cells, expected, backend):
    collection = collect(BACKENDS[backend](pd.DataFrame({"y": cells})))
    np.testing.assert_array_equal(get_column(collection), expected)
    assert collection.levels == {}


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=6))
def test_floats_as_text_are_read_exactly(numbers):
    table = pd.DataFrame({"y": list(map(repr, numbers))})
    assert get_column(collect(table)).tolist() == numbers


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["100", "120", "100", "<5"], "row 3 .*'<5'"),
        (["7", "<5", "<5", "<10", "lost"], "row 1 .*'<5'"),
        (["<5", ">100"], "row 0 .*'<5'"),
        (["\uff11", "\uff12"], "row 0 .*'\uff11'"),
        (["1/2", "3/4"], "row 0 .*'1/2'"),
        (["12 kg", "15 kg"], "row 0 .*'12 kg'"),
        ([100, 120.5, "<5"], "row 2 .*'<5'"),
        (pd.Categorical(["100", "<5"]), "row 1 .*'<5'"),
        (["1,234", "12"], "row 0 .*'1,234'.*decimal=','"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"columns": {"y": ["x"]}}])
def test_a_bad_cell_is_quoted_with_its_row(cells, cause, options):
    with pytest.raises(jm.ModelError, match=cause):
        collect(pd.DataFrame({"x" if options else "y": cells}), **options)


@pytest.mark.parametrize(
    "labels", [["no", "yes"], ["1st", "2nd"], ["18-24", "65+"], ["inf", "sus"]]
)
def test_labels_used_as_a_value_are_coded(labels):
    collection = collect(pd.DataFrame({"y": labels[::-1]}))
    assert get_column(collection).tolist() == [1, 0] and collection.levels["y"].tolist() == labels


@pytest.mark.parametrize(
    "cells",
    [[np.eye(2), np.eye(2)], [[1], ["a"]], [{1}, len], [1j, None], [b"\xff", 1], ["\ud800", 1]],
)
def test_an_unread_column_of_objects_may_hold_anything(cells):
    table = pd.DataFrame({"y": [1, 2], "other": pd.Series(cells, dtype=object)})
    assert get_column(collect(table)).tolist() == [1, 2]


def test_stacked_and_per_group_columns_are_parsed_with_the_decimal_mark():
    model = declare(lambda p, d: -((d["X"] * d["scale"] - p["m"]) ** 2).sum(), m=REAL)
    table = pd.DataFrame({"id": [1, 2], "a": ["1,234", "2"], "b": pd.Categorical([30, 10])})
    scales = pd.DataFrame({"id": [2, 1], "scale": ["100", "20"]})
    collection = collect(table, model, scales, {"decimal": ","}, by="id", columns={"X": ["a", "b"]})
    assert get_column(collection, "X").tolist() == [[1.234, 30], [2, 10]]
    assert collection.batches[0].own["scale"].tolist() == [20, 100]


def test_a_model_that_needs_floats_gets_them_from_text():
    model = declare(lambda p, d: -((jax.lax.log(d["y"]) - p["m"]) ** 2).sum(), m=REAL)
    assert get_column(collect(pd.DataFrame({"y": ["0.5", "2"]}), model)).tolist() == [0.5, 2]


@pytest.mark.parametrize(
    "data",
    [
        {"y": np.array([[2**63, 1]], np.uint64)},
        [{"y": np.array([2**63, 1], np.uint64)}, {"y": np.array([2**63], np.uint64)}],
        [{"y": np.uint64(2**63)}, {"y": np.uint64(1)}],
    ],
)
def test_uint64_in_a_dict_does_not_wrap_around(data):
    batch = collect(data).batches[0]
    assert (batch.own | batch.columns)["y"].flat[0] == 2.0**63


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical(["high", "low"], ["low", "medium", "high"])),
        pl.Series(["high", "low"], dtype=pl.Enum(["low", "medium", "high"])),
        pa.chunked_array(
            [pa.DictionaryArray.from_arrays([code], ["low", "medium", "high"]) for code in (2, 0)]
        ),
    ],
)
@pytest.mark.parametrize(("name", "model"), [("g", EFFECTS), ("y", MEAN)])
def test_a_categorical_keeps_its_own_levels(column, name, model):
    make_frame = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(column), pa.table)
    collection = collect(make_frame({"y": [1.0, 2.0]} | {name: column}), model)
    assert get_column(collection, name).tolist() == [2, 0]
    assert collection.levels[name].tolist() == ["low", "medium", "high"]


INDEX_COLUMNS = {
    "text": (["30", "007", "<5"], ["007", "30", "<5"]),
    "numbers": (pd.Categorical([100, 120, 90], [120, 100, 90]), [120, 100, 90]),
    "cut": (pd.cut([2, 1, 3], [0, 1, 2, 3]), list(pd.interval_range(0, 3))),
    "uuid": ([uuid.UUID(int=n) for n in (2, 1, 3)], [uuid.UUID(int=n) for n in (1, 2, 3)]),
}


@pytest.mark.parametrize("kind", INDEX_COLUMNS)
def test_a_column_used_only_as_an_index_is_coded_and_its_levels_are_stored(kind, tmp_path):
    column, levels = INDEX_COLUMNS[kind]
    table = pd.DataFrame({"g": column, "y": [4.0, 2.0, 6.0]})
    for _ in range(2):
        fits = jm.fit_many(EFFECTS, table, out=tmp_path)
    for result in (
        fits,
        pickle.loads(pickle.dumps(fits)),
        jm.load(tmp_path).attach(EFFECTS, table),
    ):
        assert result.levels["g"].tolist() == levels
        np.testing.assert_allclose(result.mode["m"], [[1, 2, 3]], atol=1e-6)


def test_a_column_used_as_an_index_and_as_a_value_keeps_its_numbers():
    model = declare(lambda p, d: -((d["g"] - p["m"][d["g"]]) ** 2).sum(), m=(REAL, 12))
    assert get_column(collect(pd.DataFrame({"g": ["10", "2"]}), model), "g").tolist() == [10, 2]


def rate_in_a_loop(p, d):
    def update(skill, game):
        gap = skill[game[0]] - skill[game[1]]
        return skill.at[game[0]].add(0.1), gap

    return jax.lax.scan(update, p["skill"], (d["won"], d["lost"]))[1].sum()


GAMES = {"won": list("AAB"), "lost": list("BCC")}


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(
    "log_joint",
    [
        lambda p, d: (p["skill"][d["won"]] - p["skill"][d["lost"]]).sum(),
        lambda p, d: (
            jnp.exp(p["skill"])[d["won"]] - jnp.take(jnp.exp(p["skill"]), d["lost"])
        ).sum(),
        lambda p, d: (p["skill"] * (d["won"] == d["lost"])).sum(),
        rate_in_a_loop,
    ],
)
def test_columns_that_index_the_same_parameter_share_their_levels(log_joint, dtype):
    collection = collect(pd.DataFrame(GAMES, dtype=dtype), declare(log_joint, skill=(REAL, 3)))
    assert [get_column(collection, name).tolist() for name in GAMES] == [[0, 0, 1], [1, 2, 2]]
    assert [collection.levels[name].tolist() for name in GAMES] == [list("ABC")] * 2


@pytest.mark.parametrize(
    "log_joint",
    [
        lambda p, d: (p["skill"][:2][d["won"]] - p["skill"][2:][d["lost"]]).sum(),
        lambda p, d: p["skill"].reshape(2, 2)[d["won"], d["lost"]].sum(),
        lambda p, d: (p["skill"][0] * jnp.eye(2)[d["won"]] + jnp.eye(2)[d["lost"]]).sum(),
    ],
)
def test_columns_that_index_different_things_keep_their_own_levels(log_joint):
    collection = collect(pd.DataFrame(GAMES), declare(log_joint, skill=(REAL, 4)))
    assert [collection.levels[name].tolist() for name in GAMES] == [list("AB"), list("BC")]


@pytest.fixture
def stream(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 3)
    monkeypatch.setattr(segments, "_BATCH_ROWS", 3)

    def fit_file(model, **columns):
        pd.DataFrame({"id": np.arange(6) // 3} | columns).to_parquet(tmp_path / "data.parquet")
        return jm.fit_many(model, tmp_path / "data.parquet", by="id", out=tmp_path / "run")

    return fit_file


def test_a_streamed_file_has_its_text_parsed(stream):
    fits = stream(MEAN, y=["10", "20", "30", "1.5", "2.5", "3.5"])
    np.testing.assert_allclose(fits.mode["mu"], [20, 2.5], atol=1e-6)


@pytest.mark.parametrize(("cells", "row"), [(list("123abc"), 3), (list("abc123"), 0)])
def test_a_streamed_file_is_never_part_numbers_and_part_codes(stream, cells, row):
    with pytest.raises(jm.ModelError, match=f"row {row} .*'a'"):
        stream(MEAN, y=cells)


def test_a_streamed_categorical_keeps_its_own_levels(stream):
    fits = stream(EFFECTS, g=pd.Categorical(list("aaabbb"), list("bca")), y=4.0)
    assert fits.levels["g"].tolist() == ["b", "c", "a"]
    np.testing.assert_allclose(fits.mode["m"], [[0, 0, 3], [3, 0, 0]], atol=1e-6)


def test_reading_options_reach_the_file_and_are_kept_for_attach(tmp_path):
    text = "都市;t;y\n東京;01/02/2026;1,500\n東京;02/01/2026;2,500\n"
    (path := tmp_path / "data.csv").write_bytes(text.encode("shift_jis"))
    options = {"encoding": "shift_jis", "decimal": ",", "dayfirst": True}
    jm.fit_many(MEAN, path, by="都市", order="t", window=1, out=tmp_path / "run", **options)
    fits = jm.load(tmp_path / "run").attach(MEAN, path)
    assert fits.keys["都市"].tolist() == ["東京", "東京"]
    np.testing.assert_allclose(fits.mode["mu"], [2.5, 1.5], atol=1e-6)
    assert jm.fit(MEAN, path, **options).mode["mu"] == pytest.approx(2)
    path.write_bytes(text.encode())
    assert fits.attach(MEAN, path, encoding="utf-8") is fits


def test_a_streamed_file_shares_levels_between_columns(stream):
    def log_joint(p, d):
        return -(p["m"] ** 2).sum() / 2 + (p["m"][d["won"]] - p["m"][d["lost"]]).sum()

    fits = stream(declare(log_joint, m=(REAL, 3)), won=list("BBBAAA"), lost=list("CCCBBB"))
    np.testing.assert_allclose(fits.mode["m"], [[0, 3, -3], [3, -3, 0]], atol=1e-6)
