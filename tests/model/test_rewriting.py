"""The model's operations are replaced and its derivatives rerouted, and no answer changes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
from jax.experimental.ode import odeint

import jaxmap as jm
from jaxmap.model.objective import Objective
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.model.substitutes import with_fast_special, with_quick_arithmetic
from tests.support import POSITIVE, REAL, assert_near, declare


def test_a_quotient_of_data_stays_exact_in_a_function_that_also_divides_by_a_parameter():
    divide = jax.jit(lambda a, b: a / b)

    def function(x, data):
        return jnp.floor(divide(data["t"], data["period"])), divide(data["t"], x)

    data = {"t": 49.0 * np.arange(1, 9), "period": np.full(8, 49.0)}
    with jax.enable_x64():
        whole, ratio = jax.jit(with_quick_arithmetic(function))(np.full(8, 7.0), data)
    np.testing.assert_array_equal(whole, np.arange(1, 9))
    np.testing.assert_allclose(ratio, data["t"] / 7, rtol=1e-15)


def test_quotients_and_powers_of_a_discrete_parameter_stay_exact():
    def function(x, data):
        period = x[0].astype(int)
        return jnp.floor(data["t"] / period), jnp.floor(data["base"] ** (period - 46.0))

    data = {"t": 49.0 * np.arange(1, 9), "base": np.arange(3.0, 11)}
    with jax.enable_x64():
        cycles, cubes = jax.jit(with_quick_arithmetic(function))(np.array([49.0]), data)
        expected = jax.jit(function)(np.array([49.0]), data)
    np.testing.assert_array_equal(cycles, expected[0])
    np.testing.assert_array_equal(cubes, data["base"] ** 3)


def test_a_function_that_is_only_named_like_betaln_is_left_alone():
    @jax.jit
    def betaln(a, b):
        return a.sum() - b.sum()

    with jax.enable_x64():
        assert with_fast_special(betaln)(np.ones(3), np.ones(3)) == 0
        assert with_fast_special(betaln)(np.ones(3), np.ones(2)) == 1


def test_numpyros_negative_binomial_is_smooth_and_small():
    def model(y):
        mean, size = (numpyro.sample(name, dist.ImproperUniform(POSITIVE, (), ())) for name in "ms")
        numpyro.sample("y", dist.NegativeBinomial2(mean, size), obs=y)

    data, x = {"y": np.arange(30)}, np.array([4.0, 2.5])
    with jax.enable_x64():
        objective = Objective(
            ModelSnapshot(jm.Model.from_numpyro(model)), {}, data, "declared", True
        )
        loss = objective.loss(x, data)
        lines = str(jax.make_jaxpr(objective.loss)(x, data)).count("\n")
    assert not objective.has_kinks and lines < 400
    assert -float(loss) == pytest.approx(scipy.stats.nbinom.logpmf(data["y"], 2.5, 2.5 / 6.5).sum())


@pytest.mark.parametrize(
    ("mode", "sizes"), [("full", (30, 4)), ("same", (5, 12)), ("valid", (7, 7)), ("same", (6, 1))]
)
def test_convolutions_keep_their_values_and_derivatives(mode, sizes):
    def function(x, w):
        return jnp.sin(jnp.convolve(x, w, mode)) + jnp.correlate(x, w, mode) ** 2

    x, w = (np.random.default_rng(size).normal(size=size) for size in sizes)
    with jax.enable_x64():
        quick = with_fast_special(function)
        assert "conv_general" not in str(jax.make_jaxpr(quick)(x, w))
        for derive in (lambda f: f, jax.jacrev, lambda f: jax.jacfwd(f, 1)):
            found, expected = (jax.jit(derive(f))(x, w) for f in (quick, function))
            np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_convolutions_of_several_series(axes):
    rng, function = np.random.default_rng(0), jax.vmap(jnp.convolve, axes)
    x, w = (rng.normal(size=(3, n) if a == 0 else n) for a, n in zip(axes, (20, 4), strict=True))
    with jax.enable_x64():
        quick = with_fast_special(function)
        assert "conv_general" not in str(jax.make_jaxpr(quick)(x, w))
        np.testing.assert_allclose(quick(x, w), function(x, w), atol=1e-13)


def decay_model(curve):
    def log_joint(p, data):
        residual = (data["y"] - curve(p["start"], p["rate"], data["t"])) / 0.1
        return jm.Terms({"rate": -(p["rate"] ** 2)}, -(residual**2) / 2)

    return declare(log_joint, start=REAL, rate=POSITIVE)


def solved(start, rate, t):
    return odeint(lambda y, _, rate: -rate * y, start, t, rate, rtol=1e-10, atol=1e-10, mxstep=200)


def test_a_model_with_only_reverse_derivatives_gives_the_closed_forms_fit():
    t = np.linspace(0, 3, 8)
    data = {"t": t, "y": 2 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.1, 8)}
    exact = jm.fit(decay_model(lambda start, rate, t: start * jnp.exp(-rate * t)), data)
    fit = jm.fit(decay_model(solved), data)
    assert fit.status == "converged"
    assert_near(fit.mode, exact.mode, exact.sd)
    np.testing.assert_allclose(fit.cov, exact.cov, rtol=1e-4)
    with pytest.raises(jm.ModelError, match="only reverse ones"):
        jm.fit(decay_model(solved), data, marginalize=["start"])


def test_a_censored_gamma_with_an_unknown_shape_gives_scipys_fit():
    life = np.random.default_rng(0).gamma(3, 1, 80)
    y, is_cut = np.minimum(life, 4), life > 4

    def log_joint(p, data):
        law = dist.Gamma(p["shape"], 1 / p["scale"])
        return jm.Terms(0.0, jnp.where(data["cut"], jnp.log1p(-law.cdf(4.0)), law.log_prob(y)))

    fit = jm.fit(declare(log_joint, shape=POSITIVE, scale=POSITIVE), {"cut": is_cut})
    shape, _, scale = scipy.stats.gamma.fit(
        scipy.stats.CensoredData.right_censored(y, is_cut), floc=0
    )
    assert fit.status == "converged"
    assert_near(fit.mode, {"shape": shape, "scale": scale}, fit.sd)


def test_a_model_with_no_derivative_gets_an_error_that_says_so():
    def log_joint(p, data):
        return jax.scipy.special.betainc(p["a"], 2.0, 0.3) - p["a"]

    with pytest.raises(jm.ModelError, match=r"derivatives failed.*Betainc gradient"):
        jm.fit(declare(log_joint, a=POSITIVE))


@pytest.mark.parametrize(("steepness", "rows"), [(0.7, 6), (1.5, 12)])
def test_a_hill_curve_with_a_dose_of_zero(steepness, rows):
    dose = np.resize([0.0, 0.1, 0.3, 1, 3, 10], rows)

    def curve(dose, half, steepness):
        return 1 - 1 / (1 + (dose / half) ** steepness)

    def log_joint(p, data):
        return -jnp.sum((data["y"] - curve(data["dose"], p["half"], p["steepness"])) ** 2) / 2e-4

    y = curve(dose, 0.8, steepness) + np.random.default_rng(0).normal(0, 0.01, rows)
    fit = jm.fit(declare(log_joint, half=POSITIVE, steepness=POSITIVE), {"dose": dose, "y": y})
    best = scipy.optimize.curve_fit(curve, dose, y, [1, 1], xtol=1e-12)[0]
    assert fit.status == "converged"
    assert_near(fit.mode, {"half": best[0], "steepness": best[1]}, fit.sd)


def test_a_cusp_that_points_down_is_no_mode_though_a_search_starts_on_it():
    def log_joint(p, data):
        return (p["x"] ** 2) ** 0.25 - p["x"] ** 2 / 4

    fit = jm.fit(declare(log_joint, x=REAL), init={"x": 0.0}, starts=1)
    assert abs(fit.mode["x"]) == pytest.approx(1, abs=1e-3)
