"""NumPyro models as people write them: masks, control flow, scopes and unusual supports."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import biject_to, constraints
from scipy import stats

import jaxmap as jm
from jaxmap.model.bounds import ExtendedInterval
from tests.support import declare

Y = np.array([1.0, np.nan, 2.0, 6.0])


def fit_model(function, **data):
    return jm.fit(jm.Model.from_numpyro(function), data)


def test_obs_mask_gives_the_fit_of_the_observed_rows():
    def sample_rows(y):
        mu = numpyro.param("mu", lambda key: jax.random.normal(key))
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mu, sigma), obs=y, obs_mask=~jnp.isnan(y))
            count = jnp.nan_to_num(y).astype(int)
            numpyro.sample("count", dist.Poisson(3.0), obs=count, obs_mask=~jnp.isnan(y))

    fit = fit_model(sample_rows, y=Y)
    assert fit.mode == pytest.approx({"mu": 3.0, "sigma": np.nanstd(Y)}, 1e-3)
    assert fit.derived["y"] == pytest.approx([1, 3, 2, 6], 1e-3)


def test_obs_mask_imputes_a_value_that_other_sites_use():
    def sample_covariate(x, z):
        with numpyro.plate("rows", len(x)):
            x = numpyro.sample("x", dist.Normal(), obs=x, obs_mask=~jnp.isnan(x))
            numpyro.sample("z", dist.Normal(x), obs=z)

    fit = fit_model(sample_covariate, x=Y, z=np.full(4, 3.0))
    expected = np.array([1, 1.5, 2, 6])
    assert fit.status == "converged"
    assert fit.mode["x_unobserved"] == pytest.approx(expected, 1e-3)
    assert fit.log_density == pytest.approx(stats.norm.logpdf([expected, 3 - expected]).sum())


def test_a_support_may_depend_on_the_steps_before():
    def sample_brackets(y):
        def step(top, row):
            low = numpyro.sample("low", dist.Uniform(top, top + 10))
            high = numpyro.sample("high", dist.Uniform(low, low + 10))
            numpyro.sample("y", dist.Normal(jnp.stack([low, high])), obs=row)
            return high, None

        with numpyro.handlers.scope(prefix="a"):
            top, _ = scan(step, 0.0, y)
        numpyro.sample("last", dist.TruncatedNormal(0.0, 1e3, low=top, high=top + 1e-3))

    fit = fit_model(sample_brackets, y=np.array([[1.0, 4.0], [2.0, 5.0], [7.0, 9.0]]))
    assert fit.status == "boundary"
    assert fit.mode["a/low"] == pytest.approx([1, 3, 7], abs=2e-3)  # isotonic regression
    assert fit.mode["a/high"] == pytest.approx([3, 5, 9], abs=2e-3)
    assert fit.mode["last"] == fit.mode["a/high"][-1]


def test_improper_priors_and_params_work_inside_control_flow():
    def sample_steps(y):
        def step(carry, row):
            x = numpyro.sample("x", dist.ImproperUniform(constraints.real, (), ()))
            shift = numpyro.param("shift", 0.0)
            numpyro.sample("y", dist.Normal(jnp.stack([x, shift])), obs=row)
            return carry, None

        scan(step, 0.0, y)
        branches = (lambda _, m=m: numpyro.sample("z", dist.Normal(m)) for m in (5.0, -5.0))
        cond(y[0, 0] > 0, *branches, None)

    fit = fit_model(sample_steps, y=np.array([[1.0, 2.0], [3.0, 6.0]]))
    assert fit.mode["x"] == pytest.approx([1, 3], 1e-3)
    assert [fit.mode["shift"], fit.mode["z"]] == pytest.approx([4, 5], 1e-3)


def test_a_subsample_inside_a_scan_is_refused():
    def sample_batches(y):
        mu = numpyro.sample("mu", dist.Normal())

        def step(carry, _):
            with numpyro.plate("rows", 4, subsample_size=2) as index:
                numpyro.sample("y", dist.Normal(mu), obs=y[index])
            return carry, None

        scan(step, 0.0, None, length=2)

    with pytest.raises(jm.ModelError, match="subsamples"):
        fit_model(sample_batches, y=np.ones(4))


def test_an_infinite_bound_in_a_jax_array():
    def sample_truncated(y):
        b = numpyro.sample("b", dist.TruncatedNormal(0.0, 1.0, low=jnp.array([0.0, -jnp.inf])))
        numpyro.sample("y", dist.Normal(b), obs=y)

    fit = fit_model(sample_truncated, y=np.array([-2.0, -2.0]))
    assert fit.status == "boundary"
    assert fit.mode["b"] == pytest.approx([0, -1], abs=1e-3)


def test_bounds_may_be_infinite_in_some_data_sets():
    def log_joint(p, d):
        return -((p["a"] - d["y"]) ** 2) - (p["b"] - d["y"]) ** 2

    model = declare(
        log_joint,
        a=lambda p, d: constraints.interval(d["low"], d["high"]),
        b=lambda p, d: constraints.less_than(d["high"]),
    )
    grid = np.meshgrid([-np.inf, -1.0], [2.0, np.inf], [-300.0, 0.5, 40.0])
    low, high, y = (axis.ravel() for axis in grid)
    fits = jm.fit_many(model, {"low": low, "high": high, "y": y})
    assert fits.mode["a"] == pytest.approx(np.clip(y, low, high), abs=1e-3)
    assert fits.mode["b"] == pytest.approx(np.minimum(y, high), abs=1e-3)
    assert np.array_equal(fits.status == "boundary", (y < low) | (y > high))


@given(st.sampled_from([-np.inf, -2.0]), st.sampled_from([3.0, np.inf]), st.floats(-5, 5))
def test_the_bijection_of_an_extended_interval(low, high, x):
    with jax.enable_x64():
        bijection = biject_to(ExtendedInterval(low, high))
        y, slope = jax.value_and_grad(bijection)(x)
        assert low < y < high
        assert bijection.inv(y) == pytest.approx(x, abs=1e-9)
        assert bijection.log_abs_det_jacobian(x, y) == pytest.approx(np.log(abs(slope)), abs=1e-9)


def test_concatenated_supports_keep_their_edges():
    parts = [constraints.positive, constraints.real, constraints.interval(0, 2)]
    target = np.array([[-1.0, -2.0, -3.0, 1.0], [1.0, 2.0, 3.0, 4.0]])
    support = constraints.cat(parts, -1, [1, 2, 1])
    fit = jm.fit(declare(lambda p, d: -jnp.sum((p["b"] - target) ** 2), b=(support, (2, 4))))
    assert fit.mode["b"] == pytest.approx(np.array([[0, -2, -3, 1], [1, 2, 3, 2]]), abs=1e-3)
    assert np.flatnonzero(fit.pinned["b"]).tolist() == [0, 7]
