"""fit_many on arrays, lists, frames and windows: each answer is that of a single fit."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxmap as jm
from jaxmap.data import arrays
from tests.support import POSITIVE, REAL, assert_same_fit, declare, quietly

NORMAL = declare(
    lambda p, d: jm.Terms(0.0, dist.Normal(p["mu"], p["sigma"]).log_prob(d["y"])),
    lambda p, d: {"total": p["mu"] * len(d["y"])},
    mu=REAL,
    sigma=POSITIVE,
)
RIDGE = declare(
    lambda p, d: jm.Terms(
        -(p["b"] ** 2) / d["tau"] ** 2 / 2, -((d["y"] - d["X"] @ p["b"]) ** 2) / 2
    ),
    b=(REAL, 2),
)


def long_table(lengths=(30, 7, 19, 30), seed=0):
    rng = np.random.default_rng(seed)
    name = np.repeat(["007", "NA", "b", "c"], lengths)
    day = np.concatenate([np.arange(n) for n in lengths])
    table = pd.DataFrame({"name": name, "date": pd.Timestamp("2020") + pd.to_timedelta(day, "D")})
    table[["y", "u", "v"]] = rng.normal(1, 2, (len(name), 3))
    return table.sample(frac=1, random_state=0, ignore_index=True)


def assert_moments(fits, sets):
    np.testing.assert_allclose(fits.mode["mu"], [np.mean(y) for y in sets], atol=1e-5)
    np.testing.assert_allclose(fits.mode["sigma"], [np.std(y) for y in sets], rtol=1e-5)
    np.testing.assert_allclose(fits.sd["mu"], [np.std(y) / len(y) ** 0.5 for y in sets], rtol=2e-3)


def test_a_large_batch_of_mixed_scales_with_bad_members(compiles):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(5000, 20)) * 10 ** rng.uniform(-2, 2, (5000, 1))
    y[3], y[4, 7], y[5, 0] = 0.0, np.nan, np.inf
    with pytest.warns(jm.FitWarning, match="1 unbounded, 2 invalid") as caught:
        fits = jm.fit_many(NORMAL, {"y": y})
    assert len(caught) == 1 and fits.status[3:6].tolist() == ["unbounded", "invalid", "invalid"]
    assert "'y'" in fits.message[4] and "row 7" in fits.message[4]
    assert np.isnan(fits.mode["mu"][3:6]).all()
    good = y[fits.ok]
    np.testing.assert_allclose(fits[fits.ok].mode["sigma"], good.std(1), rtol=1e-5)
    compiles.clear()
    again = jm.fit_many(NORMAL, {"y": good[:3000] + 1})
    assert not compiles
    np.testing.assert_allclose(again.mode["sigma"], good[:3000].std(1), rtol=1e-5)


def test_a_rare_second_mode_is_noticed():
    rng = np.random.default_rng(0)
    y = rng.normal(0, 0.3, (3000, 9))
    y[::500, 4:] += 12
    model = declare(lambda p, d: -jnp.log1p((d["y"] - p["m"]) ** 2).sum(), m=REAL)
    assert np.all(jm.fit_many(model, {"y": y}).mode["m"][::500] > 10)


def test_integer_starts_give_the_single_fit_whatever_the_batch():
    y = np.random.default_rng(0).standard_cauchy((100, 4)) * 5
    model = declare(lambda p, d: -jnp.log1p((d["y"] - p["m"]) ** 2).sum(), m=REAL)
    fits = jm.fit_many(model, {"y": y}, starts=2)
    for index in range(0, 100, 7):
        assert_same_fit(fits[index], jm.fit(model, {"y": y[index]}, starts=2))


def test_many_lengths_compile_a_handful_of_times(compiles):
    rng = np.random.default_rng(0)
    sets = [rng.normal(size=n) for n in range(5, 205)]
    assert_moments(jm.fit_many(NORMAL, [{"y": y} for y in sets]), sets)
    assert len(compiles) <= 12


@pytest.mark.parametrize(
    "log_joint",
    [
        lambda p, d: jm.Terms(0.0, -((d["y"] - d["y"].mean() - p["m"] + len(d["y"])) ** 2)),
        lambda p, d: -jnp.sum((d["y"] - d["y"].mean() - p["m"] + len(d["y"])) ** 2),
    ],
)
def test_a_model_that_looks_across_rows_never_sees_padding(log_joint):
    model, sets = declare(log_joint, m=REAL), [{"y": np.arange(float(n))} for n in (3, 9, 3)]
    np.testing.assert_allclose(jm.fit_many(model, sets).mode["m"], [3, 9, 3])
    with pytest.raises(jm.ModelError, match="max_compiles=30"):
        jm.fit_many(model, [{"y": np.arange(float(n))} for n in range(2, 32)])


def test_parameters_whose_shape_varies_come_as_a_list():
    model = declare(lambda p, d: -jnp.sum((p["x"] - d["y"]) ** 2), x=(REAL, lambda d: d["y"].shape))
    fits = jm.fit_many(model, [{"y": np.ones(2)}, {"y": np.arange(3.0)}])
    np.testing.assert_allclose(fits.mode["x"][1], [0, 1, 2], atol=1e-9)
    assert np.isnan(fits.to_frame()["x[2]"]).tolist() == [True, False]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_each_kind_of_frame(convert):
    table = long_table()
    frame = convert(table)
    fits = jm.fit_many(NORMAL, frame, by="name")
    assert_moments(fits, [group for _, group in table.groupby("name")["y"]])
    assert fits.keys["name"].tolist() == ["007", "NA", "b", "c"]
    assert type(fits.to_frame()) is type(frame)
    columns = pa.table(fits.to_frame()).column_names
    assert columns == ["name", "status", "mu", "mu_sd", "sigma", "sigma_sd"]
    assert fits.sel(name="b").mode["mu"] == fits[2].mode["mu"] == fits.mode["mu"][2]


def test_derived_quantities_see_true_lengths():
    table = long_table()
    totals = jm.fit_many(NORMAL, table, by="name").derived["total"]
    np.testing.assert_allclose(totals, table.groupby("name")["y"].sum(), atol=1e-4)


def test_unread_columns_may_hold_anything_and_keys_may_be_several():
    table = long_table().assign(junk=lambda t: [{1: 2}, None] * (len(t) // 2))
    table["half"] = table["date"].dt.day % 2
    fits = jm.fit_many(NORMAL, table, by=["name", "half"])
    assert_moments(fits, [group for _, group in table.groupby(["name", "half"])["y"]])
    assert len(fits.sel(half=1)) == 4


def test_columns_and_per_group():
    table = long_table()
    scales = pd.DataFrame({"name": ["c", "007", "b"], "tau": [0.1, 0.2, 0.3]})
    options = {"by": "name", "columns": {"X": ["u", "v"]}, "per_group": scales}
    fits = quietly(jm.fit_many, RIDGE, table, **options)
    assert fits.sel(name="NA").status == "invalid"
    for name, tau in scales.itertuples(index=False):
        group = table[table["name"] == name]
        X = group[["u", "v"]].to_numpy()
        exact = np.linalg.solve(X.T @ X + np.eye(2) / tau**2, X.T @ group["y"])
        np.testing.assert_allclose(fits.sel(name=name).mode["b"], exact, atol=1e-7)


def test_a_text_column_is_coded_once():
    table = long_table().assign(kind=lambda t: np.where(t["u"] > 1, "up", "down"))
    model = declare(lambda p, d: jm.Terms(0.0, -((d["y"] - p["m"][d["kind"]]) ** 2)), m=(REAL, 2))
    fits = jm.fit_many(model, table, by="name")
    assert fits.levels["kind"].tolist() == ["down", "up"]
    means = table.groupby(["name", "kind"])["y"].mean().unstack()
    np.testing.assert_allclose(fits.mode["m"], means, atol=1e-7)


def test_windows_end_at_their_key():
    table = long_table()
    fits = quietly(jm.fit_many, NORMAL, table, by="name", order="date", window=10, step=4)
    assert fits.sel(name="NA").status.tolist() == ["invalid"]
    good = fits[fits.ok]
    assert len(good) == 6 + 3 + 6
    ordered = table.sort_values("date")
    assert_moments(
        good,
        [
            ordered["y"][(ordered["name"] == name) & (ordered["date"] <= date)].iloc[-10:]
            for name, date in zip(*good.keys.values(), strict=True)
        ],
    )
    latest = quietly(
        jm.fit_many, NORMAL, table, by="name", order="date", window=10, latest=1, init=fits
    )
    assert_same_fit(latest.sel(name="c")[0], fits[-1])


def test_missing_values_are_invalid_or_dropped():
    table = long_table()
    row = int(np.flatnonzero(table["name"] == "b")[3])
    table.loc[row, "y"] = np.nan
    fits = quietly(jm.fit_many, NORMAL, table, by="name")
    assert fits.ok.tolist() == [True, True, False, True] and f"row {row}" in fits.message[2]
    fits = jm.fit_many(NORMAL, table, by="name", missing="drop")
    assert fits.dropped.tolist() == [0, 0, 1, 0]
    assert_moments(fits, [group for _, group in table.dropna().groupby("name")["y"]])


def test_a_nan_that_a_comparison_hides_is_still_invalid():
    model = declare(lambda p, d: -jnp.sum(((d["y"] > 0) - p["m"]) ** 2), m=REAL)
    with pytest.raises(jm.ModelError, match="row 1"):
        jm.fit(model, {"y": np.array([1.0, np.nan, -1.0])})


def test_a_pickle_holds_numbers_until_it_is_attached():
    table = long_table()
    fits = jm.fit_many(NORMAL, table, by="name")
    stored = pickle.loads(pickle.dumps(fits[1:]))
    pd.testing.assert_frame_equal(stored.to_frame(), fits[1:].to_frame())
    with pytest.raises(jm.ModelError, match="attach"):
        _ = stored.derived
    with pytest.raises(jm.ModelError, match="not the data"):
        stored.attach(NORMAL, table.assign(y=table["y"] + 1))
    assert stored.attach(NORMAL, table).derived["total"] == pytest.approx(fits.derived["total"][1:])


def test_changing_the_callers_arrays_never_gives_a_wrong_answer(monkeypatch):
    model = declare(NORMAL.log_joint, lambda p, d: {"first": d["y"][0]}, mu=REAL, sigma=POSITIVE)
    y = np.random.default_rng(0).normal(size=(3, 20))
    copied, first = jm.fit_many(model, {"y": y}), y[:, 0].copy()
    monkeypatch.setattr(arrays, "MOST_COPIED_BYTES", 0)
    borrowed = jm.fit_many(model, {"y": y})
    y *= -1
    np.testing.assert_array_equal(copied.derived["first"], first)
    with pytest.raises(jm.ModelError, match="changed"):
        _ = borrowed.derived
    np.testing.assert_array_equal(borrowed.attach(model, {"y": -y}).derived["first"], first)
