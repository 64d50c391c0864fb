import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmap.batch.chunks import RowMap, Shape
from jaxmap.batch.compiling import Style
from jaxmap.data.batch import Batch, Stack

Y = np.random.default_rng(0).normal(size=(11, 5))
INDEX, LONG = np.array([0, 2, 2, 1, 0]), np.linspace(0, 1, 5000) ** 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, data: 2 * x, 2 * Y),
        (lambda x, data: data["y"], -Y),
        (lambda x, data: jnp.ones(2), np.ones((11, 2))),
        (lambda x, data: jax.jit(lambda a: a + LONG)(x[0]) * LONG, (Y[:, :1] + LONG) * LONG),
        (lambda x, data: x[:0], Y[:, :0]),
        (lambda x, data: x.sum() + data["empty"].sum() > 0, Y.sum(1) > 0),
        (lambda x, data: jnp.zeros(3).at[data["index"]].add(x), Y @ np.eye(3)[INDEX]),
        (lambda x, data: jnp.sort(x), np.sort(Y)),
        (lambda x, data: jnp.linalg.cholesky(jnp.diag(x**2)).diagonal(), np.abs(Y)),
    ],
)
def test_one_kernel_takes_any_function(function, expected):
    shared = {"index": INDEX, "empty": np.zeros(0)}
    stack = Stack(Batch(np.arange(11), shared=shared, own={"y": -Y}), np.arange(11), 0, False)
    found = RowMap(function, Shape(1, 4), Style.ONE_KERNEL)(stack, np.arange(11), Y)
    np.testing.assert_allclose(found, expected)
    assert found.dtype == expected.dtype
