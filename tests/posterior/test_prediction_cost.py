"""Tiles, padding and streaming keep the cost of a prediction down, and change no number."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxmap as jm
from jaxmap.data import batch
from jaxmap.posterior.prediction import evaluation
from tests.support import REAL, declare

MEAN = declare(
    lambda p, d: jm.Terms({}, dist.Normal(p["mu"]).log_prob(d["y"])),
    lambda p, d: {"residuals": d["y"] - p["mu"], "steps": jnp.diff(d["y"]), "twice": 2 * p["mu"]},
    mu=REAL,
)
SETS = [np.random.default_rng(n).normal(size=n) for n in range(5, 13)]


@pytest.fixture(scope="module")
def ragged():
    return jm.fit_many(MEAN, [{"y": y} for y in SETS], prior=False)


def test_a_ragged_prediction_compiles_once(ragged, compiles):
    jm.predict(ragged, lambda p, d: p["mu"])
    compiles.clear()
    prediction = jm.predict(
        ragged, lambda p, d: {"a": jnp.cumsum(d["y"]), "b": d["y"][1:] - p["mu"]}
    )
    assert len(compiles) == 1
    for index, y in enumerate(SETS):
        np.testing.assert_allclose(prediction.upper["a"][index], np.cumsum(y))
        np.testing.assert_allclose(prediction.at_mode["b"][index], y[1:] - y.mean(), atol=1e-6)


def test_ragged_derived_quantities_compile_once(ragged, compiles):
    derived = ragged.derived
    assert len(compiles) == 1
    for index, y in enumerate(SETS):
        np.testing.assert_allclose(derived["residuals"][index], y - y.mean(), atol=1e-6)
        np.testing.assert_allclose(derived["steps"][index], np.diff(y))


@pytest.mark.parametrize(
    "transform",
    [lambda x: x, lambda x: x - x.mean(), jnp.cumsum, lambda x: x + jnp.arange(len(x))],
    ids=["by row", "mean", "cumsum", "row number"],
)
def test_long_data_gives_the_same_numbers_in_bounded_memory(ragged, transform, monkeypatch):
    monkeypatch.setattr(evaluation, "_BUFFER_VALUES", 1 << 21)  # so that 30,000 rows need 4 passes
    x, fit = np.linspace(1, 2, 30_000), ragged[0]
    scalar = jm.predict(fit, lambda p, d: p["mu"])
    tracemalloc.start()
    prediction = jm.predict(fit, lambda p, d: p["mu"] + transform(d["x"]), data={"x": x})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 1000 * len(x)
    offsets = np.cumsum(x) if transform is jnp.cumsum else np.asarray(transform(x))
    for field in ("at_mode", "mean", "lower", "upper"):
        expected = getattr(scalar, field) + offsets
        np.testing.assert_allclose(getattr(prediction, field), expected, 1e-6, 1e-6)


def test_the_tiles_of_an_observed_site_draw_independently():
    def sample_line(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)

    fit = jm.fit(jm.Model.from_numpyro(sample_line), {"x": np.ones(3), "y": np.full(3, 4.0)})
    x = np.linspace(-2, 2, 25_000)
    prediction = jm.predict(fit, data={"x": x})
    np.testing.assert_allclose(prediction.mean["y"], 3 * x, atol=0.01)
    masses = stats.norm(3 * x, np.sqrt(1 + x**2 / 4)).cdf(prediction.lower["y"])
    assert masses.mean() == pytest.approx(0.051, abs=0.002) and masses.std() < 0.008
    assert abs(np.corrcoef(masses[:-4096], masses[4096:])[0, 1]) < 0.2


@pytest.mark.parametrize("level", [0.01, 0.9, 0.999])
def test_streamed_limits_equal_numpys(level):
    values = np.random.default_rng(0).poisson(30, (2, 3, 500)) / 7
    values[0, 0, 3] = np.nan
    tails = evaluation._Tails(500, 7, level)
    tails.reset((2, 3))
    for start in range(0, 500, 7):
        tails.add(values[..., start : start + 7])
    expected = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], -1)
    np.testing.assert_allclose(tails.compute_limits(), expected)


def test_one_fits_derived_quantities_check_only_its_own_data(monkeypatch):
    y = np.random.default_rng(0).normal(size=(3000, 1000))
    fits = jm.fit_many(MEAN, {"y": y})
    assert fits[0].derived["twice"] == pytest.approx(2 * y[0].mean(), abs=1e-6)
    sizes, checksum = [], batch.checksum
    monkeypatch.setattr(
        batch, "checksum", lambda array: sizes.append(array.size) or checksum(array)
    )
    assert fits[1500].derived["twice"] == pytest.approx(2 * y[1500].mean(), abs=1e-6)
    assert 0 < sum(sizes) < y.size / 50
    y[2000, 7] = 0.0
    with pytest.raises(jm.ModelError, match="has been changed since the fit"):
        _ = fits[2000].derived


def test_sizes_that_cannot_fit_in_memory_are_refused(ragged):
    for call in (
        lambda: jm.laplace(ragged, draws=10**14),
        lambda: jm.laplace(ragged).sample(10**14),
        lambda: jm.predict(ragged, lambda p, d: p["mu"], draws=10**14),
    ):
        with pytest.raises(jm.ModelError, match=r"=100,000,000,000,000 needs .* GB of memory"):
            call()
