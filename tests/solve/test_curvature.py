import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmap.solve.curvature import MOST_ELIMINATED, inverse_cholesky

invert = jax.jit(inverse_cholesky)


@pytest.mark.parametrize("size", [1, 3, MOST_ELIMINATED, MOST_ELIMINATED + 1])
@given(seed=st.integers(0, 2**32), is_definite=st.booleans())
def test_the_inverse_factor_is_numpys_or_has_a_nan(size, seed, is_definite):
    rng = np.random.default_rng(seed)
    axes, values = np.linalg.qr(rng.normal(size=(size, size)))[0], 10 ** rng.uniform(-2, 2, size)
    values[0] *= 1 if is_definite else -1
    units = 10 ** rng.uniform(-6, 6, size)
    matrix = (axes * values) @ axes.T
    with jax.enable_x64():
        found = np.asarray(invert(matrix * units * units[:, None]))
    if is_definite:
        expected = np.linalg.inv(np.linalg.cholesky(matrix))
        np.testing.assert_allclose(found * units, expected, rtol=1e-8, atol=1e-9)
    else:
        assert np.isnan(np.diagonal(found)).any()
