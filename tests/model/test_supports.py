import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import jaxmap as jm
from tests.support import declare

COVARIANCE = np.array([[2.0, 0.5, -0.3], [0.5, 1.0, 0.2], [-0.3, 0.2, 3.0]])
CORRELATION = COVARIANCE / np.sqrt(np.outer(*[np.diag(COVARIANCE)] * 2))
TARGETS = [
    (constraints.less_than(-3.0), np.array(-7.5)),
    (constraints.interval(np.array([0.0, 5.0]), np.array([1.0, 9.0])), np.array([0.2, 8.0])),
    (constraints.simplex, np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])),
    (constraints.ordered_vector, np.array([-4.0, 0.5, 3.0])),
    (constraints.positive_ordered_vector, np.array([0.1, 0.5, 3.0])),
    (constraints.zero_sum(1), np.array([1.0, -3.0, 2.0])),
    (constraints.corr_matrix, CORRELATION),
    (constraints.corr_cholesky, np.linalg.cholesky(CORRELATION)),
    (constraints.positive_definite, COVARIANCE),
    (constraints.lower_cholesky, np.linalg.cholesky(COVARIANCE)),
]


@pytest.mark.parametrize(("support", "target"), TARGETS, ids=lambda x: type(x).__name__)
def test_the_mode_is_reached_on_each_support(support, target):
    model = declare(lambda p, d: -50 * jnp.sum((p["x"] - d["at"]) ** 2), x=(support, target.shape))
    fit = jm.fit(model, {"at": target})
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.mode["x"], target, atol=1e-7)


def test_a_covariance_has_the_sample_covariance_and_its_textbook_sd():
    y = np.random.default_rng(0).multivariate_normal(np.zeros(3), COVARIANCE, 50)
    model = declare(
        lambda p, d: dist.MultivariateNormal(0.0, p["S"]).log_prob(d["y"]).sum(),
        S=(constraints.positive_definite, (3, 3)),
    )
    fit, S = jm.fit(model, {"y": y}), y.T @ y / 50
    np.testing.assert_allclose(fit.mode["S"], S, atol=1e-7)
    variance = (S**2 + np.outer(np.diag(S), np.diag(S))) / 50
    np.testing.assert_allclose(fit.sd["S"], np.sqrt(variance), rtol=1e-3)
    np.testing.assert_allclose(np.diag(fit.cov), variance.ravel(), rtol=2e-3)
