"""Profile limits that lie far from the mode, on an edge, or nowhere."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import jaxmap as jm
from tests.support import POSITIVE, REAL, UNIT, declare

LEVELS = (0.1, 0.9, 0.99, 0.99999)


def solve_fall(log_density, mode, end, level):
    target = log_density(mode) - stats.chi2.ppf(level, 1) / 2
    return optimize.brentq(lambda x: log_density(x) - target, mode, end)


def test_gamma_limits_many_orders_of_magnitude_from_the_mode():
    shapes = np.array([0.03, 0.1, 1.0, 1e6])
    model = declare(lambda p, d: (d["a"] - 1) * jnp.log(p["x"]) - p["x"], x=POSITIVE)
    profile = jm.profile(jm.fit_many(model, {"a": shapes}, coordinates="unconstrained"), "x")
    for level in LEVELS:
        expected = [
            [solve_fall(lambda u, a=a: a * u - np.exp(u), np.log(a), end, level) for a in shapes]
            for end in (-700, 20)
        ]
        np.testing.assert_allclose(profile.interval(level), np.exp(expected), rtol=2e-3)


def test_lognormal_limits_on_both_sides():
    scales = np.array([1e-4, 3.0, 15.0])
    model = declare(lambda p, d: dist.LogNormal(0, d["s"]).log_prob(p["x"]), x=POSITIVE)
    fits = jm.fit_many(model, {"s": scales}, coordinates="unconstrained")
    expected = stats.norm(0, scales).interval(0.99)
    np.testing.assert_allclose(np.log(jm.profile(fits, "x").interval(0.99)), expected, rtol=1e-4)


@pytest.mark.slow
def test_limits_near_both_ends_of_an_interval():
    model = declare(lambda p, d: dist.Beta(0.2, 0.3).log_prob(p["x"]), x=UNIT)
    profile = jm.profile(jm.fit(model, {}, coordinates="unconstrained"), "x", level=0.99)

    def log_density(u):
        return 0.2 * special.log_expit(u) + 0.3 * special.log_expit(-u)

    expected = [solve_fall(log_density, np.log(2 / 3), end, 0.99) for end in (-100, 100)]
    np.testing.assert_allclose(special.logit([profile.lower, profile.upper]), expected, atol=2e-3)


def test_a_plateau_ends_only_where_the_density_falls_again():
    """The first term falls by at most 1, less than the 1.35 of a 90% interval."""

    def log_joint(p, d):
        return jnp.exp(-(p["x"] ** 2)) - (d["precision"] * p["x"]) ** 2 / 2

    fits = jm.fit_many(declare(log_joint, x=REAL), {"precision": [1e-9, 0.0]}, init={"x": 0.1})
    profile = jm.profile(fits, "x")
    expected = np.array([1e9 * np.sqrt(stats.chi2.ppf(0.9, 1) - 2), np.inf])
    np.testing.assert_allclose([profile.lower, profile.upper], [-expected, expected], rtol=1e-3)


@pytest.mark.slow
def test_degrees_of_freedom_with_no_upper_limit():
    y = stats.t(12).ppf((np.arange(60) + 0.5) / 60)
    model = declare(lambda p, d: dist.StudentT(p["nu"]).log_prob(d["y"]).sum(), nu=POSITIVE)
    fit = jm.fit(model, {"y": y})
    profile = jm.profile(fit, "nu")
    expected = solve_fall(lambda nu: stats.t(nu).logpdf(y).sum(), fit.mode["nu"], 0.5, 0.9)
    assert (profile.lower, profile.upper) == pytest.approx((expected, np.inf), rel=1e-3)


@pytest.mark.slow
def test_a_bound_that_depends_on_another_parameter_does_not_stop_the_profile():
    model = declare(
        lambda p, d: -((p["top"] - 3) ** 2) / 2 - (p["x"] - 2.5) ** 2 / 2,
        top=POSITIVE,
        x=lambda p, d: constraints.interval(0.0, p["top"]),
    )
    profile = jm.profile(jm.fit(model, {}), "x")
    upper = solve_fall(lambda x: -(max(x - 3, 0) ** 2) / 2 - (x - 2.5) ** 2 / 2, 2.5, 9, 0.9)
    expected = 2.5 - stats.norm.ppf(0.95), upper
    assert (profile.lower, profile.upper) == pytest.approx(expected, rel=1e-3)


def test_plotted_bands_stop_at_the_edges_of_the_support():
    model = declare(lambda p, d: dist.Binomial(5, p["x"]).log_prob(d["k"]), x=UNIT)
    fits = jm.fit_many(model, {"k": np.array([1, 4])})
    bands = np.array(jm.plot(fits).axes[0].collections[0].get_segments())[:, :, 1]
    half_width = stats.norm.ppf(0.95) * np.sqrt(0.16 / 5)
    np.testing.assert_allclose(bands, [[0, 0.2 + half_width], [0.8 - half_width, 1]], atol=1e-4)
