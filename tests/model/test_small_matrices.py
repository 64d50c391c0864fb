import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxmap.model import small_matrices
from jaxmap.model.substitutes import with_fast_special

SIZES = st.integers(1, small_matrices.MOST_ROWS)
# Whole numbers, so that zeros on the diagonal, ties and singular matrices all occur.
MATRICES = SIZES.flatmap(lambda n: arrays(float, (2, n, n), elements=st.integers(-3, 3)))


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64():
        yield


@given(MATRICES)
def test_solutions_and_determinants_are_numpys(a):
    sign, log_size = small_matrices.slogdet(a)
    np.testing.assert_allclose(sign * np.exp(log_size), np.linalg.det(a), atol=1e-10)
    a = a[np.abs(np.linalg.det(a)) > 0.5]
    for b in np.arange(a.shape[-1]) + 1.0, np.eye(a.shape[-1], 3):
        np.testing.assert_allclose(small_matrices.solve(a, b), np.linalg.solve(a, b), atol=1e-10)


@given(MATRICES)
def test_only_a_positive_definite_matrix_has_a_cholesky_factor(a):
    definite = a @ a.mT + np.eye(a.shape[-1])
    found = small_matrices.cholesky(np.stack([definite, definite - 99 * np.eye(a.shape[-1])]))
    np.testing.assert_allclose(found[0], np.linalg.cholesky(definite), atol=1e-12)
    assert np.isnan(found[1]).all()


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
def test_every_kind_of_triangular_system(flags):
    options = dict(zip(["left_side", "lower", "transpose_a", "unit_diagonal"], flags, strict=True))
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3, 3)), rng.normal(size=(2, 3, 5) if flags[0] else (2, 5, 3))
    found = small_matrices.triangular_solve(a, b, **options)
    np.testing.assert_allclose(found, jax.lax.linalg.triangular_solve(a, b, **options), rtol=1e-10)


def test_a_function_of_small_matrices_needs_no_library_and_keeps_its_derivatives():
    def function(x):
        a = x.reshape(2, 2)
        factor = jnp.linalg.cholesky(a @ a.T)
        solved = jax.scipy.linalg.cho_solve((factor, True), x[:2]) @ jnp.linalg.solve(a, x[2:])
        return solved + jnp.linalg.slogdet(a)[1] + jnp.linalg.inv(a)[0, 1]

    x, quick = np.array([0.0, 2.0, -1.0, 0.5]), with_fast_special(function)
    assert "custom_call" not in jax.jit(quick).lower(x).as_text()
    for derive in (lambda f: f, jax.grad, jax.hessian):
        found, expected = (jax.jit(derive(f))(x) for f in (quick, function))
        np.testing.assert_allclose(found, expected, atol=1e-12)
