import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.linalg
from numpyro.distributions import constraints
from scipy import stats

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare, quietly


def change_point(y):
    day = numpyro.sample("day", dist.DiscreteUniform(1, len(y) - 1))
    rates = numpyro.sample("rates", dist.Exponential(0.1).expand([2]))
    rate = jnp.where(jnp.arange(len(y)) < day, rates[0], rates[1])
    numpyro.sample("y", dist.Poisson(rate), obs=y)


def best_day(y):
    def height(day):
        parts = [(part, part.sum() / (len(part) + 0.1)) for part in (y[:day], y[day:])]
        return sum(stats.poisson.logpmf(part, rate).sum() - 0.1 * rate for part, rate in parts)

    return max(range(1, len(y)), key=height)


def test_a_change_point_alone_and_in_a_batch():
    model = jm.Model.from_numpyro(change_point)
    y = np.random.default_rng(0).poisson(np.where(np.arange(30) < 11, 6.0, 9.0), (5, 30))
    fit = jm.fit(model, {"y": y[0]})
    assert fit.ok and fit.mode["day"] == best_day(y[0]) and np.isnan(fit.sd["day"])
    assert jm.fit_many(model, {"y": y}).mode["day"].tolist() == list(map(best_day, y))


def test_only_discrete_parameters():
    coupling = np.random.default_rng(1).normal(size=(5, 5))
    model = declare(lambda p, d: p["s"] @ d["J"] @ p["s"], s=(constraints.boolean, 5))
    best = max(itertools.product([0, 1], repeat=5), key=lambda s: s @ coupling @ s)
    assert tuple(jm.fit(model, {"J": coupling}).mode["s"]) == best


def test_too_many_combinations_are_refused():
    model = declare(lambda p, d: jnp.sum(p["s"]) * 1.0, s=(constraints.boolean, 40))
    with pytest.raises(jm.ModelError, match="combinations"):
        jm.fit(model, {})


def smoother(p, d):
    return -jnp.sum((d["y"] - p["x"]) ** 2) / 2 - 10 * jnp.sum(jnp.diff(p["x"]) ** 2) / 2


def test_a_hundred_thousand_parameters():
    y = np.random.default_rng(0).normal(size=100_000).cumsum()
    fit = jm.fit(declare(smoother, x=(REAL, len(y))), {"y": y})
    bands = np.stack([np.full(len(y), -10.0), np.r_[11, np.full(len(y) - 2, 21.0), 11]])
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.mode["x"], scipy.linalg.solveh_banded(bands, y), atol=1e-5)
    with pytest.raises(jm.ModelError, match="limit"):
        _ = fit.sd


def test_a_large_model_with_edges_units_and_sd():
    rng = np.random.default_rng(0)
    unit, z = 10 ** rng.uniform(-3, 3, 800), rng.normal(size=800)
    model = declare(
        lambda p, d: -jnp.sum((p["x"] / d["unit"] - d["z"]) ** 2) / 2, x=(POSITIVE, 800)
    )
    fit = jm.fit(model, {"unit": unit, "z": z})
    assert fit.status == "boundary"
    np.testing.assert_allclose(fit.mode["x"] / unit, np.maximum(z, 0), atol=1e-6)
    np.testing.assert_allclose(fit.sd["x"], np.where(z > 0, unit, np.nan))


def test_a_large_lasso():
    y = np.random.default_rng(0).normal(0, 2, 5000)
    model = declare(
        lambda p, d: -jnp.sum((d["y"] - p["x"]) ** 2 / 2 + jnp.abs(p["x"])), x=(REAL, len(y))
    )
    mode = jm.fit(model, {"y": y}).mode["x"]
    np.testing.assert_array_equal(mode == 0, np.abs(y) <= 1)
    np.testing.assert_allclose(mode, y - np.clip(y, -1, 1), atol=1e-6)


def test_a_large_ridge_is_flat():
    y = np.random.default_rng(0).normal(size=2000)
    model = declare(
        lambda p, d: -jnp.sum((d["y"] - p["level"] - p["x"]) ** 2), level=REAL, x=(REAL, len(y))
    )
    assert quietly(jm.fit, model, {"y": y}).status == "flat"


def test_a_cauchy_batch_reaches_the_global_mode():
    y = np.random.default_rng(0).standard_cauchy((4000, 10))
    model = declare(lambda p, d: -jnp.log1p((d["y"] - p["m"]) ** 2).sum(), m=REAL)
    fits = jm.fit_many(model, {"y": y})
    # Every mode lies within one of some observation.
    grid = (y[:, :, None] + np.linspace(-1, 1, 101)).reshape(len(y), -1, 1)
    highest = np.max(-np.log1p((y[:, None] - grid) ** 2).sum(-1), 1)
    assert np.mean(fits.ok & (fits.log_density >= highest - 1e-9)) >= 0.999
