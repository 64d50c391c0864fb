"""The reference figures, reproduced by real fits."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare, quietly

DAYS, DAILY_SD = 6158, 0.193 / np.sqrt(252)
SHRUNKEN_MEAN = declare(
    lambda p, d: jm.Terms(
        {"mu": dist.Normal(0, d["tau"]).log_prob(p["mu"])},
        dist.Normal(p["mu"], DAILY_SD / np.sqrt(DAYS)).log_prob(d["mean"]),
    ),
    mu=REAL,
)
RIDGE = [
    (0.0001, 1.7057, 1.145),
    (0.0002, 3.6248, 2.434),
    (0.0005, 5.2919, 3.553),
    (0.001, 5.6640, 3.803),
    (0.01, 5.7986, 3.893),
]


@pytest.mark.parametrize(("tau", "mode", "spread"), RIDGE)
def test_a_gaussian_prior_is_a_ridge_penalty(tau, mode, spread):
    data = {"tau": tau, "mean": 0.058 / 252}
    assert round(25200 * jm.fit(SHRUNKEN_MEAN, data).mode["mu"], 4) == mode
    assert 25200 * jm.fit(SHRUNKEN_MEAN, data, prior=False).mode["mu"] == pytest.approx(5.8)
    means = np.random.default_rng(0).normal(0.058 / 252, DAILY_SD / np.sqrt(DAYS), 200_000)
    fits = jm.fit_many(SHRUNKEN_MEAN, {"mean": means}, shared={"tau": tau})
    assert 25200 * fits.mode["mu"].std() == pytest.approx(spread, rel=0.008)


def sparse_effects(y, b):
    theta = numpyro.sample("theta", dist.Laplace(0, b).expand([50]))
    numpyro.sample("y", dist.Normal(theta, 0.2), obs=y)


SPARSE = jm.Model.from_numpyro(sparse_effects)
EFFECTS = np.where(np.arange(50) < 5, 0.1, 0.0)
OBSERVED = EFFECTS + 0.2 * np.random.default_rng(11067).standard_normal((4000, 50))


@pytest.mark.parametrize(
    ("b", "zeros", "kept", "error"),
    [(0.1, 47.57, 0.359, 0.00141), (0.2, 33.85, 1.864, 0.00671), (0.4, 19.00, 3.287, 0.01719)],
)
@pytest.mark.slow
def test_a_laplace_prior_is_the_lasso(b, zeros, kept, error):
    fits = jm.fit_many(SPARSE, {"y": OBSERVED}, shared={"b": b})
    mode = fits.mode["theta"]
    assert set(fits.status) == {"converged"}
    np.testing.assert_array_equal(mode == 0, np.abs(OBSERVED) <= 0.04 / b)
    np.testing.assert_array_equal(mode == 0, fits.pinned["theta"])
    assert np.sum(mode == 0, 1).mean() == pytest.approx(zeros, abs=0.0051)
    assert np.sum(mode[:, :5] != 0, 1).mean() == pytest.approx(kept, abs=0.00051)
    assert round(np.mean((mode - EFFECTS) ** 2), 5) == error


VOLATILITY = declare(
    lambda p, d: jm.Terms(0.0, dist.Normal(0, p["sigma"]).log_prob(d["r"])), sigma=POSITIVE
)
COORDINATES = {
    21: (19.271, 18.828, 19.747, 20.083, 20.529),
    63: (19.484, 19.331, 19.640, 19.746, 19.881),
    252: (19.518, 19.480, 19.557, 19.584, 19.616),
    1260: (19.480, 19.472, 19.487, 19.493, 19.499),
}
ANNUAL = 100 * np.sqrt(252)


@pytest.fixture(scope="module")
def returns():
    rng, drawn = np.random.default_rng(11063), {n: [] for n in COORDINATES}
    for n, sets in drawn.items():
        for _ in range(400):
            sets.append(rng.standard_normal(n) * 19.5 / ANNUAL)
            rng.chisquare(n - 1, 40001)
    return {n: np.stack(sets) for n, sets in drawn.items()}


@pytest.mark.parametrize("n", COORDINATES)
@pytest.mark.slow
def test_the_mode_moves_with_the_coordinate(returns, n):
    data = {"r": returns[n]}
    for coordinate, expected in zip(("declared", "square", "log"), COORDINATES[n], strict=False):
        fits = jm.fit_many(VOLATILITY, data, coordinates={"sigma": coordinate})
        assert round(ANNUAL * fits.mode["sigma"].mean(), 3) == expected
    likeliest = jm.fit_many(VOLATILITY, data, coordinates={"sigma": "log"}, prior=False)
    np.testing.assert_allclose(likeliest.mode["sigma"], np.mean(data["r"] ** 2, 1) ** 0.5, 1e-6)


@pytest.mark.parametrize("n", COORDINATES)
@pytest.mark.slow
def test_the_median_does_not_move(returns, n):
    count = 400 if n == 21 else 40
    r = returns[n][:count]
    check = jm.cross_check(jm.fit_many(VOLATILITY, {"r": r}, coordinates={"sigma": "square"}))
    exact = np.sqrt(np.sum(r**2, 1) / stats.chi2.median(n - 1))
    error = 4 * 1.3 * np.mean(check.mcse["sigma"]) / np.sqrt(count)
    assert check.median["sigma"].mean() == pytest.approx(exact.mean(), abs=error)
    if count == 400:
        summaries = [ANNUAL * values["sigma"].mean() for values in (check.median, check.mean)]
        assert summaries == pytest.approx(COORDINATES[n][3:], abs=ANNUAL * error)


def coin(heads, flips, shape):
    chance = numpyro.sample("chance", dist.Beta(shape, shape))
    numpyro.sample("heads", dist.Binomial(flips, chance), obs=heads)


COIN = jm.Model.from_numpyro(coin)


def flip(heads, flips, shape, **options):
    data = {"heads": np.int64(heads), "flips": np.int64(flips), "shape": float(shape)}
    return quietly(jm.fit, COIN, data, **options)


@pytest.mark.slow
def test_a_coin():
    fit = flip(8, 10, 2)
    assert fit.mode["chance"] == pytest.approx(0.75, abs=1e-8)
    assert flip(8, 10, 2, prior=False).mode["chance"] == pytest.approx(0.8, abs=1e-8)
    for logit in ("logit", "unconstrained", lambda x: jnp.log(x / (1 - x))):
        found = flip(8, 10, 2, coordinates={"chance": logit})
        assert found.mode["chance"] == pytest.approx(10 / 14, abs=1e-8)
    check = jm.cross_check(fit)
    assert check.mean["chance"] == pytest.approx(10 / 14, abs=4 * check.mcse["chance"])


def test_a_coin_with_no_interior_mode():
    all_heads = flip(10, 10, 1)
    assert (all_heads.status, all_heads.mode["chance"]) == ("boundary", 1.0)
    assert flip(0, 0, 1).status == "flat"
    assert flip(10, 10, 0.5).status == "unbounded"
