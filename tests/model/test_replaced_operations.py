"""Every replaced operation equals JAX's to rounding, wherever JAX's result is finite."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

from jaxmap.model.substitutes import with_fast_loops, with_fast_special, with_quick_arithmetic

MAGNITUDES = [0.0, 1e-300, 1e-160, 1e-20, 0.5, 1.0, 2.0, 3.0, 49.0, 1e20, 1e160, 1e300, np.inf]
EDGE_VALUES = np.r_[MAGNITUDES, np.negative(MAGNITUDES)]


@pytest.fixture(autouse=True)
def _enable_float64():
    with jax.enable_x64():
        yield


def compile_both(derive, function):
    """With the replacements in the order in which a fit makes them, and without."""
    replaced = with_fast_loops(derive(with_quick_arithmetic(with_fast_special(function))))
    return jax.jit(replaced), jax.jit(derive(function))


def draw_operands(count):
    """Every combination of edge values, then random ones of ordinary and of any magnitude."""
    rng = np.random.default_rng(0)
    edges = np.transpose(list(itertools.product(EDGE_VALUES, repeat=count)))
    wide = rng.choice([-1, 1], (count, 500)) * 10 ** rng.uniform(-300, 300, (count, 500))
    return np.hstack([edges, rng.normal(0, 10, (count, 500)), wide])


def derive_elementwise(function):
    """The value, the gradient and the Hessian for each element of the operands."""

    def compute_all(operands, *data):
        gradient = jax.grad(lambda operands: function(operands, *data).sum())
        columns = [
            jax.jvp(
                lambda one, k=k: gradient([*operands[:k], one, *operands[k + 1 :]]),
                (x,),
                (jnp.ones_like(x),),
            )[1]
            for k, x in enumerate(operands)
        ]
        return function(operands, *data), jnp.array(gradient(operands)), jnp.array(columns)

    return compute_all


def assert_agreement(actual, expected, operands, rtol, atol):
    for order, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        is_wrong = np.isfinite(theirs) & ~np.isclose(ours, theirs, rtol, atol)
        rows = [
            f"{index[:-1]} at {operands[:, index[-1]]}: {ours[index]} is not {theirs[index]}"
            for index in map(tuple, np.argwhere(is_wrong).tolist())
        ]
        assert not rows, f"{len(rows)} derivatives of order {order} differ:\n" + "\n".join(rows[:9])


def apply_in_scan(function):
    """The same function, called through ``jit`` in the body of a scan."""

    def call(*operands):
        stacked = [jnp.stack([x, x]) for x in operands]
        return jax.lax.scan(lambda _, row: (None, jax.jit(function)(*row)), None, stacked)[1][0]

    return call


def restrict_gamma_domain(operands):
    """JAX's own trigamma function is wrong below -5. Another test compares ours with SciPy's."""
    return operands[:, ~np.any((operands < -4) & (operands > -1e15), 0)]


# The function, its operands, and an absolute tolerance for results that are differences.
ELEMENTWISE = {
    "log": (jnp.log, draw_operands(1), 0),
    "log1p": (jnp.log1p, draw_operands(1), 0),
    "erf": (special.erf, draw_operands(1), 0),
    "gammaln": (special.gammaln, restrict_gamma_domain(draw_operands(1)), 1e-13),
    "digamma": (special.digamma, restrict_gamma_domain(draw_operands(1)), 1e-13),
    "divide": (lambda x, y: (jnp.stack([x] * 8) / y).mean(0), draw_operands(2), 0),
    "power": (jnp.power, draw_operands(2), 0),
    "short_rows": (lambda x: jnp.tanh(jnp.exp(jnp.stack([x, x], 1)))[:, 0], draw_operands(1), 0),
}


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(apply_in_scan, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_values_gradients_and_hessians(name, wrap):
    function, operands, atol = ELEMENTWISE[name]
    programs = compile_both(derive_elementwise, lambda operands: wrap(function)(*operands))
    actual, expected = (program(list(operands)) for program in programs)
    assert_agreement(actual, expected, operands, 1e-11, atol + 1e-300)


@pytest.mark.parametrize("scale", [jnp.multiply, jnp.divide, lambda d, b: -(d * b) / 3])
def test_a_power_of_scaled_data(scale):
    operands = draw_operands(3)
    ours, theirs = compile_both(derive_elementwise, lambda x, data: scale(data, x[0]) ** x[1])
    actual, expected = (program(list(operands[:2]), operands[2]) for program in (ours, theirs))
    base, exponent, data = operands
    assert_agreement(actual[:2], expected[:2], operands, 1e-11, 1e-300)
    # The second derivative in the base is a difference of terms of this size, which can cancel.
    size = np.nan_to_num(jnp.abs(expected[1][0] / base), posinf=0) * np.diag([1, 0])[..., None]
    assert_agreement(actual[2:], expected[2:], operands, 1e-11, 1e-11 * size + 1e-300)

    is_zero = (data == 0) & (np.abs(np.log10(np.abs(base) + 1e-99)) < 30) & (exponent > 0)
    is_zero &= np.isfinite(exponent)
    assert is_zero.any() and not any(np.any(result[..., is_zero]) for result in actual)


def test_a_quotient_by_a_scalar():
    def derive(function):
        derivatives = function, jax.grad(function), jax.hessian(function)
        return jax.vmap(lambda x: [compute(x) for compute in derivatives], -1, -1)

    def divide_array(x):
        return jnp.sum(jnp.full(8, x[0]) / x[1])

    operands = np.c_[draw_operands(2), [1e307, 1.7e308]]
    ours, theirs = compile_both(derive, divide_array)
    assert "jaxmap_div" in str(jax.make_jaxpr(ours)(operands))
    assert_agreement(ours(operands), theirs(operands), operands, 1e-14, 1e-300)


def test_a_parameter_of_zero_keeps_an_infinite_slope():
    ours, _ = compile_both(jax.grad, lambda b, data: jnp.sum((b * data) ** 0.5))
    assert ours(0.0, np.arange(9.0)) == np.inf


@pytest.mark.slow
def test_the_log_beta_function():
    """JAX's Hessian takes minutes to compile, so the derivatives' reference is the definition."""
    operands = draw_operands(2)
    ours, theirs = compile_both(lambda f: f, lambda x: special.betaln(*x))
    assert_agreement([ours(operands)], [theirs(operands)], operands, 1e-11, 1e-13)

    def compute_by_definition(x):
        return special.gammaln(x[0]) + special.gammaln(x[1]) - special.gammaln(x[0] + x[1])

    operands = restrict_gamma_domain(operands[:, np.all(np.abs(operands) < 1e3, 0)])
    operands = operands[:, operands.sum(0) > -4]
    actual = compile_both(derive_elementwise, lambda x: special.betaln(*x))[0](list(operands))
    expected = jax.jit(derive_elementwise(compute_by_definition))(list(operands))
    is_regular = np.abs(np.log10(np.abs(operands) + 1e-99)).max(0) < 3
    actual, expected = ([r[..., is_regular] for r in results] for results in (actual, expected))
    assert_agreement(actual, expected, operands[:, is_regular], 1e-9, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("function", [special.gammainc, special.gammaincc])
def test_the_incomplete_gamma_functions(function):
    """JAX has every derivative but the second in the shape."""

    def derive(function):
        def compute_all(x):
            gradient = jax.grad(lambda x: function(x).sum())
            mixed = jax.grad(lambda a: jax.grad(lambda t: function([a, t]).sum())(x[1]).sum())
            second = jax.grad(lambda t: jax.grad(lambda t: function([x[0], t]).sum())(t).sum())
            return function(x), jnp.array(gradient(x)), jnp.array([mixed(x[0]), second(x[1])])

        return compute_all

    operands = draw_operands(2)
    operands = operands[:, ~(np.abs(operands[0]) > 1e3)]  # JAX's series would not end
    actual, expected = (f(list(operands)) for f in compile_both(derive, lambda x: function(*x)))
    assert_agreement(actual, expected, operands, 1e-10, 1e-300)


def derive_dense(function):
    """Derivatives in relative changes of the operand, so that they keep the result's magnitude."""

    def compute_all(x, unit):
        def compute(step):
            return function(x + unit * step)

        zeros = jnp.zeros_like(x)
        return function(x), jax.jacrev(compute)(zeros), jax.hessian(compute)(zeros)

    return jax.vmap(compute_all)


def draw_matrices():
    """Pairs of 3 x 3 matrices, scaled as a whole, and then with one edge value in each."""
    rng = np.random.default_rng(0)
    matrices = rng.integers(-3, 4, (600, 2, 3, 3)) + 0.0
    matrices[:300] += rng.normal(size=(300, 2, 3, 3))
    matrices[::2, 0] = matrices[::2, 0] @ matrices[::2, 0].mT + np.eye(3)
    matrices = matrices[np.linalg.cond(matrices[:, 0]) < 100]
    units = 10.0 ** rng.choice([-300, -160, -20, 0, 0, 0, 20, 160, 300], (len(matrices), 2, 1, 1))
    extreme = matrices.copy()
    extreme[:, 0, 0, 0] = rng.choice([1e20, 1e160, 1e300, np.inf], len(matrices))
    return np.vstack([matrices * units, extreme]), np.vstack([units, np.ones_like(units)])


def solve_lower(x):
    return jax.scipy.linalg.solve_triangular(x[0], x[1, 0], lower=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.linalg.cholesky(x[0]),
        lambda x: jnp.linalg.solve(x[0], x[1, 0]),
        lambda x: jnp.linalg.slogdet(x[0])[1],
        solve_lower,
        lambda x: jnp.convolve(x[1].ravel(), x[0, 0]),
        lambda x: jnp.convolve(x[0].ravel(), x[1, 0], "same"),
    ],
    ids=["cholesky", "solve", "slogdet", "triangular", "weights", "series"],
)
def test_small_matrices_and_convolutions(function):
    """Errors are relative to the largest finite result, as a matrix algorithm's are."""
    matrices, units = draw_matrices()
    actual, expected = (f(matrices, units) for f in compile_both(derive_dense, function))
    sizes = np.zeros((len(matrices), 1))
    for order, results in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = (np.reshape(result, (len(matrices), -1)) for result in results)
        is_finite = np.isfinite(theirs).all(1, keepdims=True) if order else np.isfinite(theirs)
        sizes = np.maximum(sizes, np.abs(np.where(is_finite, theirs, 0)).max(1, keepdims=True))
        is_wrong = is_finite & ~np.isclose(ours, theirs, 0, 1e-10 * sizes + 1e-290)
        assert not is_wrong.any(), f"order {order} differs at {matrices[is_wrong.any(1)][0]}"


WHOLE = np.arange(1.0, 41)


def compute_exponent(x):
    return jnp.log(x**WHOLE) / jnp.log(x)


def compute_lower_triangle(x):
    return jnp.linalg.cholesky(jnp.outer(x * WHOLE[:4], x * WHOLE[:4]) + np.diag([0.0, 1, 4, 9]))


# In exact arithmetic, each gives whole numbers at x = 7.
NEARLY_WHOLE = {
    "quotient": lambda x: 49 * WHOLE / (x * x),
    "power": lambda x: (x * WHOLE) ** (x - 4),
    "logarithm": compute_exponent,
    "custom_derivative": lambda x: special.xlogy(1.0, x**WHOLE) / jnp.log(x),
    "factorial": lambda x: jnp.exp(special.gammaln(x + WHOLE % 9)),
    "binomial": lambda x: jnp.exp(-special.betaln(x, WHOLE)),
    "determinant": lambda x: jnp.exp(jnp.linalg.slogdet(compute_lower_triangle(x))[1])[None],
    "solution": lambda x: jnp.linalg.solve(x * np.tri(4) + 3, (x * np.tri(4) + 3) @ WHOLE[:4]),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow) if n == "binomial" else n for n in NEARLY_WHOLE],
)
def test_results_that_are_rounded_compared_or_indices_are_exact(name):
    compute = NEARLY_WHOLE[name]
    whole = np.round(compute(7.0))

    def carry_through_scan(x):
        def step(previous, _):
            return jax.jit(compute)(x), jnp.floor(previous)

        return jax.lax.scan(step, jnp.zeros_like(whole), length=2)[1][1]

    def derive(function):
        return jax.vmap(lambda x: jax.jvp(function, (x,), (1.0,)))

    for use in (
        carry_through_scan,
        lambda x: jnp.where(compute(x) >= whole, x, 0) + jnp.where(compute(x) <= whole, 2 * x, 0),
        lambda x: jnp.asarray(WHOLE)[compute(x).astype(int) % 40] * x,
    ):
        actual, expected = (program(np.full(8, 7.0)) for program in compile_both(derive, use))
        np.testing.assert_array_equal(actual, expected)


def test_a_smooth_use_is_still_replaced_beside_a_rounded_one():
    def function(x):
        return jnp.floor(special.gammaln(x)) + jnp.logaddexp(special.digamma(x), 0)

    text = str(jax.make_jaxpr(compile_both(lambda f: f, function)[0])(WHOLE))
    assert "jaxmap_digamma" in text and "jaxmap_lgamma" not in text
