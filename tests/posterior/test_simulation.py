"""Drawing the observed sites of NumPyro models as people write them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import jaxmap as jm

pytestmark = pytest.mark.slow


def fit_wald(function, data):
    return jm.fit(jm.Model.from_numpyro(function), data, prior=False)


def test_a_ragged_batch_of_counts_is_padded(compiles):
    def sample_counts(exposure, y=None):
        rate = numpyro.sample("rate", dist.LogNormal())
        with numpyro.plate("rows", len(exposure)):
            numpyro.sample("y", dist.Poisson(rate * exposure), obs=y)

    sets = [{"exposure": np.arange(1.0, n), "y": np.arange(1, n) * 50} for n in range(20, 28)]
    fits = jm.fit_many(jm.Model.from_numpyro(sample_counts), sets, prior=False)
    jm.predict(fits, lambda p, data: p["rate"])
    compiles.clear()
    prediction = jm.predict(fits)
    assert len(compiles) == 1
    for data, mean, upper in zip(sets, prediction.mean["y"], prediction.upper["y"], strict=True):
        np.testing.assert_allclose(mean, data["y"], rtol=1e-3)
        np.testing.assert_allclose(stats.poisson(data["y"]).cdf(upper), 0.945, atol=0.03)


def test_a_mask_does_not_hide_a_bad_index_or_ask_for_the_outcome():
    def sample_masked(group, y):
        means = numpyro.sample("means", dist.Normal().expand([2]))
        masked = dist.Normal(means[group]).mask(~jnp.isnan(y))
        numpyro.sample("y", masked, obs=jnp.nan_to_num(y))

    fit = fit_wald(sample_masked, {"group": np.array([0, 1, 9]), "y": np.array([3, 5, np.nan])})
    own = jm.predict(fit)
    np.testing.assert_allclose(own.at_mode["y"], [3, 5, np.nan], atol=1e-6)
    assert "index 9" in own.message
    actual = jm.predict(fit, data={"group": np.array([1, 0])}).at_mode["y"]
    np.testing.assert_allclose(actual, [5, 3], atol=1e-6)


def test_a_scan_forecasts_from_its_own_draws():
    def sample_walk(steps, y=None):
        drift = numpyro.sample("drift", dist.Normal())

        def advance(level, row):
            level = numpyro.sample("y", dist.Normal(level + drift * row[0]), obs=row[1])
            return level, None

        scan(advance, 0.0, (steps, y))

    fit = fit_wald(sample_walk, {"steps": np.ones(100), "y": 2.0 * np.arange(1, 101)})
    prediction = jm.predict(fit, data={"steps": np.ones(9)}, draws=4000)
    time = np.arange(1, 10)
    np.testing.assert_allclose(prediction.at_mode["y"], 2 * time, atol=0.2)
    expected = stats.norm(2 * time, np.sqrt(time + time**2 / 100)).ppf(0.95)
    np.testing.assert_allclose(prediction.upper["y"], expected, atol=0.35)


def test_a_site_with_no_mean_beside_a_multivariate_one():
    def sample_both(x, label=None, pair=None):
        slope = numpyro.sample("slope", dist.Normal())
        logits = jnp.stack([0 * x, slope * x], -1)
        numpyro.sample("label", dist.Categorical(logits=logits), obs=label)
        numpyro.sample("pair", dist.MultivariateNormal(logits, jnp.eye(2)), obs=pair)

    x = np.array([1.0, 2.0, -1.0])
    fit = fit_wald(sample_both, {"x": x, "label": np.array([1, 1, 0]), "pair": np.outer(x, [0, 1])})
    logits = fit.mode["slope"] * x[:2]
    prediction = jm.predict(fit, data={"x": x[:2]}, draws=4000)
    np.testing.assert_allclose(prediction.at_mode["label"], stats.logistic.cdf(logits), atol=0.025)
    np.testing.assert_allclose(prediction.at_mode["pair"], np.outer(logits, [0, 1]))
    with pytest.raises(jm.ModelError, match="'x' is missing"):
        jm.predict(fit, data={"x": np.array([1.0, np.nan])})
