"""Which draws follow a fit: its own mode, its own prior, and a method that suits its posterior."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxmap as jm
from tests.support import POSITIVE, REAL, UNIT, declare, quietly

RATE = declare(
    lambda p, d: jm.Terms(
        dist.Gamma(0.4).log_prob(p["rate"]), dist.Poisson(p["rate"]).log_prob(d["y"])
    ),
    rate=POSITIVE,
)


def test_each_fit_gets_the_method_that_its_pareto_k_allows():
    counts = np.array([0.0, 20.0, 3000.0, np.nan])
    fits = quietly(jm.fit_many, RATE, {"y": counts}, coordinates="unconstrained")
    prediction = jm.predict(fits, lambda p, d: p["rate"], draws=4000)
    assert prediction.method.tolist() == ["nuts", "importance", "importance", "none"]
    assert prediction.ok.tolist() == [True, True, True, False] and "1 nuts" in repr(prediction)
    exact = stats.gamma(0.4 + counts, scale=0.5)
    masses = exact.cdf([prediction.lower, prediction.upper])[:, :3]
    np.testing.assert_allclose(masses, [[0.05] * 3, [0.95] * 3], atol=0.015)
    np.testing.assert_allclose(prediction.mean / exact.std(), exact.mean() / exact.std(), atol=0.08)


def test_a_function_sees_the_present_value_of_a_closure():
    fit, factors = jm.fit(RATE, {"y": 20.0}), [1.0]

    def scale_rate(p, data):
        return factors[0] * p["rate"]

    first = jm.predict(fit, scale_rate)
    factors[0] = 3.0
    assert jm.predict(fit, scale_rate).upper == pytest.approx(3 * first.upper)


def test_wald_intervals_equal_those_of_statsmodels():
    def sample_logistic(X, y=None):
        slopes = numpyro.sample("slopes", dist.Normal(5, 0.01).expand([2]))
        numpyro.sample("y", dist.Bernoulli(logits=X @ slopes), obs=y)

    rng = np.random.default_rng(0)
    X, y = sm.add_constant(rng.normal(size=15)), rng.integers(2, size=15)
    expected = sm.GLM(y, X, sm.families.Binomial()).fit(tol=1e-13)
    fit = jm.fit(jm.Model.from_numpyro(sample_logistic), {"X": X, "y": y}, prior=False)
    approximation = jm.laplace(fit)
    np.testing.assert_allclose(
        approximation.interval(0.9)["slopes"], expected.conf_int(0.1).T, 1e-5
    )
    assert np.isnan(approximation.pareto_k) and "Wald" in repr(approximation)
    prediction = jm.predict(
        fit, lambda p, data: 1 / (1 + jnp.exp(-data["X"] @ p["slopes"])), draws=8000
    )
    limits = expected.get_prediction(X).conf_int(alpha=0.1).T
    np.testing.assert_allclose([prediction.lower, prediction.upper], limits, atol=0.01)
    assert prediction.method == "wald"


@pytest.mark.slow
def test_an_estimate_on_an_edge_has_no_wald_interval():
    model = declare(lambda p, d: jm.Terms(0.0, dist.Binomial(5, p["x"]).log_prob(d["k"])), x=UNIT)
    prediction = jm.predict(jm.fit(model, {"k": 0.0}, prior=False), lambda p, d: p["x"])
    assert prediction.at_mode == 0 and np.isnan([prediction.mean, prediction.upper]).all()
    assert not prediction.ok and "edge of its support" in prediction.message


@pytest.mark.slow
def test_an_improper_posterior_gives_nan_and_the_cause():
    model = declare(lambda p, d: -((p["a"] + p["b"]) ** 2), a=REAL, b=REAL)
    prediction = jm.predict(quietly(jm.fit, model, {}), lambda p, d: p["a"])
    assert np.isnan(prediction.mean) and prediction.method == "none"
    assert "improper" in prediction.message


@pytest.mark.slow
def test_what_follows_a_fit_stays_at_its_mode_though_another_is_higher():
    def log_joint(p, d):
        peaks = dist.Normal(jnp.array([2.0, 40.0]), 0.1).log_prob(p["x"]) + jnp.array([0.0, 5.0])
        return jm.Terms(-p["x"] / 100, jnp.logaddexp(*peaks) + 0 * d["offset"])

    model = jm.Model(log_joint, {"x": jm.Param(POSITIVE, init=39.0)})
    fit = jm.fit(model, {"offset": 0.0}, init={"x": 2.1}, starts=1)
    assert jm.laplace(fit).mode["x"] == pytest.approx(2.0, abs=0.01)
    assert jm.predict(fit, lambda p, d: p["x"]).mean == pytest.approx(2.0, abs=0.02)
    audit = jm.audit(fit)
    assert abs(audit.ml_shift["x"]) < 0.01 and abs(audit.coordinate_shift["x"]) < 0.1


@pytest.mark.slow
def test_predictive_intervals_cover_where_a_lasso_has_zeros():
    def sample_sparse(X, y=None):
        slopes = numpyro.sample("slopes", dist.Laplace(0, 0.3).expand([5]))
        numpyro.sample("y", dist.Normal(X @ slopes, 1), obs=y)

    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(60, 112, 5)), rng.laplace(0, 0.3, (60, 5, 1))
    y = rng.normal((X @ slopes)[..., 0])
    fits = jm.fit_many(jm.Model.from_numpyro(sample_sparse), {"X": X[:, :12], "y": y[:, :12]})
    prediction = jm.predict(fits, data={"X": X[:, 12:]})
    has_zero = fits.pinned["slopes"].any(1)
    assert has_zero.sum() > 50 and set(prediction.method[has_zero]) == {"nuts"}
    is_covered = (prediction.lower["y"] < y[:, 12:]) & (y[:, 12:] < prediction.upper["y"])
    assert 0.87 <= is_covered.mean() <= 0.93


@pytest.mark.slow
def test_a_centred_hierarchy_against_quadrature():
    def sample_schools(sd, y=None):
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([8]))
        numpyro.sample("y", dist.Normal(effects, sd), obs=y)

    y, sd = np.array([20.0, 0, -11, -1, -9, -7, 10, 4]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    fit = jm.fit(jm.Model.from_numpyro(sample_schools), {"y": y, "sd": sd}, marginalize="effects")
    prediction = jm.predict(
        fit, lambda p, d: {"tau": p["tau"], "first": p["effects"][0]}, draws=2000
    )
    tau = np.linspace(0, 100, 20_001)
    variances = sd**2 + tau[:, None] ** 2
    weights = stats.norm(0, np.sqrt(variances)).pdf(y).prod(1) * stats.halfcauchy(0, 5).pdf(tau)
    weights /= weights.sum()
    masses = np.interp([prediction.lower["tau"], prediction.upper["tau"]], tau, np.cumsum(weights))
    np.testing.assert_allclose(masses, [0.05, 0.95], atol=0.015)
    expected = weights @ (y[0] * tau**2 / variances[:, 0])
    assert prediction.mean["first"] == pytest.approx(expected, abs=0.3)
