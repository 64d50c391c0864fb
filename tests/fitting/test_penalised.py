"""Penalised regressions against scikit-learn."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge

import jaxmap as jm
from tests.support import REAL, declare

SHAPES = [(60, 12), (20, 40)]
PARAMS = {"a": REAL, "b": (REAL, lambda d: d["X"].shape[1])}


def linear(p, d):
    prior = -d["l1"] * jnp.abs(p["b"]) - d["l2"] * p["b"] ** 2 / 2
    return jm.Terms({"b": prior}, -((d["y"] - p["a"] - d["X"] @ p["b"]) ** 2) / 2)


def logistic(p, d):
    prior = dist.Laplace(0, 1 / d["l1"]).log_prob(p["b"]) - d["l2"] * p["b"] ** 2 / 2
    return jm.Terms({"b": prior}, dist.Bernoulli(logits=p["a"] + d["X"] @ p["b"]).log_prob(d["y"]))


LINEAR, LOGISTIC = declare(linear, **PARAMS), declare(logistic, **PARAMS)


def design(shape, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape) + 0.5 * rng.normal(size=(shape[0], 1))
    return X, X[:, :3] @ [2.0, -1.5, 1.0] + 0.3 + rng.normal(size=shape[0])


def assert_matches(fit, peer):
    assert fit.status == "converged", fit.message
    np.testing.assert_array_equal(fit.mode["b"] == 0, peer.coef_.ravel() == 0)
    np.testing.assert_allclose(fit.mode["b"], peer.coef_.ravel(), atol=2e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("l1", "l2"), [(0.3, 0.0), (4.0, 0.0), (3.0, 2.0), (0.0, 2.0), (1e3, 0.0)])
def test_linear(shape, l1, l2):
    for seed in range(5):
        X, y = design(shape, seed)
        peer = ElasticNet((l1 + l2) / len(y), l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6)
        fit = jm.fit(LINEAR, {"X": X, "y": y, "l1": l1, "l2": l2})
        assert_matches(fit, (peer if l1 else Ridge(l2)).fit(X, y))


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("l1", "l2"), [(1.0, 0.0), (1.5, 1.0), (1e-12, 1.0)])
def test_logistic(shape, l1, l2):
    for seed in range(3):
        X, y = design(shape, seed)
        peer = LogisticRegression(
            C=1 / (l1 + l2), l1_ratio=l1 / (l1 + l2), solver="saga", tol=1e-11, max_iter=10**6
        )
        fit = jm.fit(LOGISTIC, {"X": X, "y": y > 0, "l1": l1, "l2": l2})
        assert_matches(fit, peer.fit(X, y > 0))
