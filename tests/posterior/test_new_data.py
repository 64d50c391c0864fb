"""What ``predict`` makes of new data: keys, lengths, columns, levels, indices and NaN."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import jaxmap as jm

predict = partial(jm.predict, draws=10)


def sample_line(x, site, offset=None, y=None):
    slopes = numpyro.sample("slopes", dist.Normal(0, 10).expand([3]))
    mean = slopes[site] * x + (0 if offset is None else offset)
    numpyro.sample("y", dist.Normal(mean, 1), obs=y)


LINE = jm.Model.from_numpyro(sample_line)
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "shop": ["a"] * 6 + ["b"] * 7,
        "day": RNG.permutation(13),
        "site": np.resize(["east", "north", "west"], 13),
        "X": RNG.normal(size=13),
        "offset": RNG.normal(size=13),
        "y": RNG.normal(size=13),
    }
)
NEW = pd.DataFrame(
    {
        "shop": ["b", "a", "b", "a"],
        "day": [30, 20, 20, 30],
        "site": ["west", "west", "north", "west"],
        "X": [1.0, 2.0, 3.0, 4.0],
        "offset": [10.0, 20.0, 30.0, 40.0],
    }
)
ARRAYS = {
    "x": TABLE["X"].to_numpy(),
    "site": np.arange(13) % 3,
    "offset": TABLE["offset"].to_numpy(),
    "y": TABLE["y"].to_numpy(),
}


@pytest.fixture(scope="module")
def fits():
    return jm.fit_many(LINE, TABLE, by="shop", order="day", missing="drop", prior=False)


@pytest.fixture(scope="module")
def fit():
    return jm.fit(LINE, ARRAYS, prior=False)


def compute_expected(fits):
    (_, _, west_a), (_, north_b, west_b) = fits.mode["slopes"]
    return np.array([[2 * west_a + 20, 4 * west_a + 40], [west_b + 10, 3 * north_b + 30]])


class TestFrames:
    @pytest.mark.parametrize(
        "convert",
        [
            lambda frame: frame,
            lambda frame: frame.rename(columns={"X": "x", "offset": " Offset", "site": "SITE"}),
            lambda frame: frame.assign(site=pd.Categorical(frame["site"], ["west", "north"])),
            lambda frame: frame.assign(y=np.nan, comment="unused"),
            lambda frame: pl.DataFrame(frame.to_dict("list")),
        ],
    )
    def test_columns_and_levels_mean_what_they_did_in_training(self, fits, convert):
        prediction = predict(fits, data=convert(NEW))
        np.testing.assert_allclose(prediction.at_mode["y"], compute_expected(fits))
        assert prediction.ok.all()

    def test_a_file(self, fits, tmp_path):
        NEW.to_csv(path := tmp_path / "new.csv", index=False)
        np.testing.assert_allclose(predict(fits, data=path).at_mode["y"], compute_expected(fits))

    def test_rows_are_sorted_for_the_model_and_returned_in_the_frames_order(self, fits):
        totals = predict(fits, lambda p, data: jnp.cumsum(data["x"]), data=NEW).at_mode
        assert totals.tolist() == [[2, 6], [4, 3]]

    def test_a_dropped_row_is_nan(self, fits):
        expected = compute_expected(fits)
        expected[1, 0] = np.nan
        prediction = predict(fits, data=NEW.assign(site=[None, *NEW["site"][1:]]))
        np.testing.assert_allclose(prediction.at_mode["y"], expected)

    @pytest.mark.parametrize(
        ("frame", "message"),
        [
            (TABLE.drop(columns="offset"), "'offset'.*must supply every per-row input"),
            (NEW.assign(site="south"), "'south' at row 0, which the fit never saw"),
            (NEW.assign(X=["1", "2", "<5", "4"]), "<5"),
            (NEW[NEW["shop"] == "a"], "no row for shop=b"),
        ],
    )
    def test_mistakes(self, fits, frame, message):
        with pytest.raises(jm.ModelError, match=message):
            predict(fits, data=frame)

    def test_a_frame_needs_every_per_row_input_of_a_fit_to_arrays(self, fit):
        with pytest.raises(jm.ModelError, match="'offset'"):
            predict(fit, data=pd.DataFrame(ARRAYS).drop(columns="offset"))


class TestDicts:
    def test_other_rows_are_kept_at_the_same_length(self, fit):
        expected = fit.mode["slopes"][ARRAYS["site"]] * 2 + ARRAYS["offset"]
        np.testing.assert_allclose(
            predict(fit, data={"x": np.full(13, 2.0)}).at_mode["y"], expected
        )

    @pytest.mark.parametrize("length", [1, 4])
    def test_other_rows_are_refused_at_another_length(self, fit, length):
        new = {"x": np.ones(length), "site": np.zeros(length, int)}
        with pytest.raises(jm.ModelError, match="Supply 'offset' too"):
            predict(fit, data=new)
        actual = predict(fit, data=new | {"offset": None}).at_mode["y"]
        np.testing.assert_allclose(actual, np.full(length, fit.mode["slopes"][0]))

    @pytest.mark.parametrize("key", ["X", "x_new", "ofset", "predictor"])
    def test_an_unread_key(self, fit, key):
        with pytest.raises(jm.ModelError, match=f"{key!r}, which the prediction never reads"):
            predict(fit, data={"site": ARRAYS["site"], key: ARRAYS["x"]})

    def test_an_extra_key_beside_every_input_is_harmless(self, fit):
        assert predict(fit, data=ARRAYS | {"identifier": np.arange(13)}).ok

    @pytest.mark.parametrize("fn", [None, lambda p, data: p["slopes"][data["site"]] * data["x"]])
    def test_an_index_out_of_range_or_a_nan_is_an_error_for_one_fit(self, fit, fn):
        with pytest.raises(jm.ModelError, match="index 3 on an axis of length 3"):
            predict(fit, fn, data={"site": ARRAYS["site"] + 1})
        with pytest.raises(jm.ModelError, match=r"'x' is missing \(NaN\) at row 5"):
            predict(fit, fn, data={"x": np.where(np.arange(13) == 5, np.nan, 1.0)})

    def test_in_a_batch_they_spoil_only_their_own_rows(self, fits):
        prediction = predict(fits, data={"x": np.ones(2), "offset": 0.0, "site": [[0, 1], [2, 7]]})
        expected = [fits.mode["slopes"][0, :2], [fits.mode["slopes"][1, 2], np.nan]]
        np.testing.assert_allclose(prediction.at_mode["y"], expected)
        assert np.isnan(prediction.upper["y"]).tolist() == [[False, False], [False, True]]
        assert prediction.ok.tolist() == [True, False] and "index 7" in prediction.message[1]

    def test_labels(self, fits):
        actual = predict(fits, data={"x": [1.0], "offset": [0.0], "site": ["west"]}).at_mode["y"]
        np.testing.assert_allclose(actual, fits.mode["slopes"][:, 2:])

    def test_a_list_for_a_ragged_batch(self, fits):
        own = [rows.sort_values("day") for _, rows in TABLE.groupby("shop")]
        actual = predict(fits, data=[{"x": np.zeros(len(rows))} for rows in own]).at_mode["y"]
        for values, rows in zip(actual, own, strict=True):
            np.testing.assert_allclose(values, rows["offset"])
        grids = [{"grid": np.ones(2)}, {"grid": np.ones(3)}]
        actual = predict(fits, lambda p, data: data["grid"] * data["x"].sum(), data=grids).at_mode
        for values, rows, count in zip(actual, own, (2, 3), strict=True):
            np.testing.assert_allclose(values, np.full(count, rows["X"].sum()))


def test_a_required_outcome_gives_only_its_shape_and_a_table_of_equal_length_is_kept():
    def sample_logs(x, scales, y):
        slopes = numpyro.sample("slopes", dist.Normal(0, scales).to_event(1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("log_y", dist.Normal(x @ slopes, 1), obs=jnp.log(y))

    data = {"x": np.eye(3), "scales": np.ones(3), "y": np.exp([2.0, 4.0, 6.0])}
    fit = jm.fit(jm.Model.from_numpyro(sample_logs), data)
    actual = predict(fit, data={"x": np.ones((5, 3))}).at_mode["log_y"]
    np.testing.assert_allclose(actual, np.full(5, 6.0), atol=1e-6)
