"""The covariance of marginalized entries, against that of the joint Gaussian posterior."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import constraints

import jaxmap as jm
from jaxmap.fitting import marginalizing
from tests.support import REAL, declare


def declare_regression(group_count):
    """Every parameter is Gaussian, so the covariance is the inverse of X'X + I."""

    def compute_log_joint(p, d):
        mean = p["m"] + p["u"][d["g"]] + p["v"][d["h"]] * d["x"]
        return jm.Terms({name: norm.logpdf(p[name]) for name in p}, norm.logpdf(d["y"], mean))

    return declare(compute_log_joint, u=(REAL, group_count), m=REAL, v=(REAL, group_count))


def simulate_regression(g, h, seed):
    x, y = np.random.default_rng(seed).normal(1, 1, (2, len(g)))
    identity = np.eye(g.max() + 1)
    design = np.c_[identity[g], np.ones(len(g)), identity[h] * x[:, None]]
    expected = np.linalg.inv(design.T @ design + np.eye(design.shape[1]))
    return {"g": g, "h": h, "x": x, "y": y}, expected


def test_blocks_of_different_sizes_in_a_batch(monkeypatch):
    g, model = np.arange(4).repeat(3), declare_regression(4)
    h = np.array([3, 3, 3, 0, 0, 0, 1, 1, 1, 1, 1, 1])
    data, expected = zip(*(simulate_regression(g, h, seed) for seed in range(2)), strict=True)
    fits = jm.fit_many(model, list(data), marginalize=["u", "v"])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fits)).cov, expected, atol=1e-9)

    monkeypatch.setattr(marginalizing, "KEPT_COVARIANCE_VALUES", 1)
    on_demand = jm.fit_many(model, list(data), marginalize=["u", "v"])
    np.testing.assert_allclose(on_demand.sd["u"] ** 2, np.diagonal(expected, 0, 1, 2)[:, :4])
    np.testing.assert_allclose(on_demand.cov, expected, atol=1e-9)


@pytest.mark.slow
def test_crossed_effects_in_one_wide_block():
    g = np.arange(10).repeat(4)
    data, expected = simulate_regression(g, np.arange(40) % 10, 0)
    fit = jm.fit(declare_regression(10), data, marginalize=["u", "v"])
    np.testing.assert_allclose(fit.cov, expected, atol=1e-9)


@pytest.mark.slow
def test_entries_that_mix_independent_coordinates():
    """The first entry and the log of the gap are independent standard normals."""

    def compute_log_joint(p, d):
        log_gap = jnp.log(p["u"][1] - p["u"][0])
        return norm.logpdf(jnp.array([p["m"], p["u"][0], log_gap])).sum() - log_gap

    model = declare(compute_log_joint, m=REAL, u=(constraints.ordered_vector, 2))
    fit = jm.fit(model, {}, marginalize=["u"])
    np.testing.assert_allclose(fit.cov, [[1, 0, 0], [0, 1, 1], [0, 1, 2]], atol=1e-6)
