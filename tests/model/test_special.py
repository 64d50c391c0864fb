import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxmap.model import special
from jaxmap.model.arithmetic import vectorized_power
from jaxmap.model.substitutes import with_fast_loops, with_fast_special

POINTS = np.r_[10 ** np.linspace(-100, 100, 801), np.linspace(-30.013, 30, 2000), np.inf, np.nan]


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (special.lgamma, scipy.special.gammaln),
        (special.digamma, scipy.special.digamma),
        (special.trigamma, lambda x: scipy.special.polygamma(1, x)),
    ],
)
def test_the_log_gamma_family(ours, exact):
    with jax.enable_x64():
        np.testing.assert_allclose(ours(POINTS), exact(POINTS), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(("ours", "exact"), [(special.log, np.log), (special.log1p, np.log1p)])
def test_logarithms(ours, exact):
    x = np.r_[POINTS, -POINTS, 0.0, -1.0, 1 + 10 ** np.linspace(-15, 0, 99)]
    with jax.enable_x64(), np.errstate(all="ignore"):
        np.testing.assert_allclose(ours(x), exact(x), rtol=1e-15)


def test_the_error_function():
    x = np.r_[POINTS, -POINTS, np.linspace(-1, 1, 401)]
    with jax.enable_x64():
        np.testing.assert_allclose(special.erf(x), scipy.special.erf(x), rtol=4e-15)
        slope = jax.vmap(jax.grad(special.erf))(x)
    np.testing.assert_allclose(slope, 2 * np.exp(-(x**2)) / np.sqrt(np.pi), 1e-14, 1e-300)


def test_powers_of_every_sign_and_size():
    sizes = [0.0, 1e-200, 0.3, 0.5, 1.0, 2.0, 2.5, 3.0, 41.0, 1e200, np.inf]
    x, y = np.meshgrid(*[np.r_[sizes, np.negative(sizes), np.nan]] * 2)
    with jax.enable_x64(), np.errstate(all="ignore"):
        np.testing.assert_allclose(vectorized_power(x, y), np.power(x, y), rtol=2e-13)


@pytest.mark.parametrize("y", [2.0, 2.7, np.linspace(2, 4, 5)])
def test_the_derivatives_of_a_power(y):
    x = np.array([0.0, 0.01, 0.7, 1.0, 30.0])
    with jax.enable_x64():
        ours, exact = (
            jax.tree.leaves(jax.hessian(lambda x, y, f=f: f(x, y).sum(), (0, 1))(x, jnp.array(y)))
            for f in (vectorized_power, jax.lax.pow)
        )
    for found, expected in zip(ours, exact, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-13)


def test_the_log_beta_function_and_its_derivatives_keep_their_digits():
    """For a whole number b, B(a, b) is (b - 1)! over a rising product."""
    a, b = np.meshgrid(np.r_[10 ** np.linspace(-9, 15, 49), 7.99, 8, 9, 40], [1.0, 2, 8, 9, 40])
    a, b = a.ravel(), b.ravel()
    factors = np.where(np.arange(40) < b[:, None], a[:, None] + np.arange(40), np.nan)
    exact = (
        scipy.special.gammaln(b) - np.nansum(np.log(factors), 1),
        -np.nansum(1 / factors, 1),
        np.nansum(factors**-2, 1),
    )
    for function in special.log_beta, lambda a, b: special.log_beta(b, a):
        for order, expected in enumerate(exact):
            with jax.enable_x64():
                found = jax.jit(jax.vmap(function))(a, b)
            np.testing.assert_allclose(found, expected, rtol=1e-11, atol=0 if order else 1e-13)
            function = jax.grad(function)


def test_the_log_beta_function_off_its_usual_domain():
    a, b = np.meshgrid(*[[-20.3, -2.4, -0.25, 0.6, 3.0, 11.5, np.nan]] * 2)
    with jax.enable_x64():
        np.testing.assert_allclose(special.log_beta(a, b), scipy.special.betaln(a, b), rtol=1e-11)


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
@pytest.mark.parametrize("point", [(0.2, 0.05), (3.0, 4.0), (3.0, 25.0), (400.0, 380.0)])
def test_the_incomplete_gamma_functions_gain_second_derivatives(name, point):
    ours, exact = getattr(jax.scipy.special, name), getattr(scipy.special, name)
    with jax.enable_x64():
        found = jax.hessian(with_fast_special(lambda v: ours(*v)))(np.array(point))
    steps = 1e-3 * np.diag(np.minimum(point, 1))

    def difference(i, j):
        sides = [s * t * exact(*(point + s * i + t * j)) for s in (1, -1) for t in (1, -1)]
        return sum(sides) / (4 * i.sum() * j.sum())

    expected = [[difference(i, j) for j in steps] for i in steps]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("shape", [0.5, 3.0])
def test_a_gamma_delay_that_starts_at_zero_has_derivatives(shape):
    def hessian(days):
        total = with_fast_special(lambda v: jax.scipy.special.gammainc(v[0], v[1] * days).sum())
        return jax.hessian(total)(np.array([shape, 0.7]))

    with jax.enable_x64():
        found, expected = hessian(np.arange(4.0)), hessian(np.arange(1.0, 4.0))
    np.testing.assert_allclose(found, expected, equal_nan=False)


def test_substitution_keeps_values_and_derivatives_inside_scans():
    def function(x):
        def step(total, row):
            return total + jax.scipy.special.gammaln(row * total).sum() / 99, jnp.log1p(row)

        return sum(map(jnp.sum, jax.lax.scan(step, x.sum(), jnp.outer(x, x))))

    x, faster = np.linspace(0.3, 2, 9), with_fast_special(function)
    with jax.enable_x64():
        assert "chlo.lgamma" not in jax.jit(faster).lower(x).as_text()
        for derive in (lambda f: f, jax.hessian):
            np.testing.assert_allclose(derive(faster)(x), derive(function)(x), rtol=1e-9)


def test_arrays_with_short_rows_keep_their_values_in_flat_loops():
    def function(x):
        return jax.nn.log_softmax(x), jax.nn.sigmoid(x), jnp.tanh(x), jnp.log1p(jnp.expm1(x))

    x = np.random.default_rng(0).normal(size=(5, 40, 3))
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(with_fast_loops(function))(x), function(x), rtol=1e-13)
