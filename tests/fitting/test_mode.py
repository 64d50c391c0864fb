"""jm.mode under the caller's transformations, in both precisions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare

STUDENT = declare(
    lambda p, d: dist.StudentT(d["nu"], p["mu"], p["sigma"]).log_prob(d["y"]).sum(),
    mu=REAL,
    sigma=POSITIVE,
)
PINNED = declare(
    lambda p, d: (
        -jnp.sum((d["y"] - jnp.array([p["a"], p["b"], p["a"] + p["b"] + p["c"]])) ** 2) / 2
        - d["weight"] * jnp.abs(p["a"] - d["centre"])
    ),
    a=REAL,
    b=lambda p, d: constraints.greater_than(d["floor"]),
    c=REAL,
)
Y = 0.01 * np.random.default_rng(0).standard_t(4, (3, 60))


@pytest.fixture(params=[True, False], ids=["float64", "float32"])
def is_double(request):
    with jax.enable_x64(request.param):
        yield request.param


def test_values_and_gradients_match_fit_and_nan_marks_no_mode(is_double):
    def sigma(nu, y):
        mode, ok = jm.mode(STUDENT, {"y": y, "nu": nu})
        return mode["sigma"], ok

    batch = np.r_[Y, np.zeros((1, 60))]
    (found, ok), slope = jax.jit(jax.vmap(jax.value_and_grad(sigma, has_aux=True), (None, 0)))(
        4.0, batch
    )
    assert found.dtype == (np.float64 if is_double else np.float32)
    assert ok.tolist() == [True, True, True, False] and np.isnan([found[3], slope[3]]).all()
    low, middle, high = (
        np.array([jm.fit(STUDENT, {"y": y, "nu": nu}).mode["sigma"] for y in Y])
        for nu in (3.99, 4.0, 4.01)
    )
    np.testing.assert_allclose(found[:3], middle, rtol=1e-4)
    np.testing.assert_allclose(slope[:3], (high - low) / 0.02, rtol=2e-3)


def test_pinned_parameters_ride_on_their_stops(is_double):
    def solve(t):
        data = {"y": t[:3], "weight": t[3], "centre": t[4], "floor": t[5]}
        mode, _ = jm.mode(PINNED, data)
        return (entries := jnp.array([mode[name] for name in "abc"])), entries

    derive = jax.jit(jax.jacfwd(solve, has_aux=True))
    slopes, entries = derive(jnp.array([0.75, -2.0, 3.0, 1.0, 0.5, 0.25]))
    assert entries[:2].tolist() == [0.5, 0.25]
    exact = [[0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1], [0, 0, 1, 0, -1, -1]]
    np.testing.assert_allclose(slopes, exact, atol=1e-5)
    slopes, entries = derive(jnp.array([4.0, 2.0, 3.0, 1.0, 0.5, 0.25]))
    np.testing.assert_allclose(entries, [3, 2, -2], atol=1e-5)
    exact = [[1, 0, 0, -1, 0, 0], [0, 1, 0, 0, 0, 0], [-1, -1, 1, 1, 0, 0]]
    np.testing.assert_allclose(slopes, exact, atol=1e-5)


def test_ridges_and_separation_are_not_ok(is_double):
    model = declare(
        lambda p, d: dist.Bernoulli(logits=d["X"] @ p["b"]).log_prob(d["y"]).sum(), b=(REAL, 2)
    )
    solve, rng = jax.jit(lambda X, y: jm.mode(model, {"X": X, "y": y})[1]), np.random.default_rng(0)
    for _ in range(20):
        X, y = rng.normal(size=(40, 2)) * 10 ** rng.uniform(-2, 2, 2), rng.integers(2, size=40)
        assert solve(X, y)
        assert not solve(X, (X @ rng.normal(size=2) > 0).astype(int))
        assert not solve(X[:, :1] * [1, rng.normal()], y)
