"""Effects with several modes. The references are grids, exhaustive starts and quadrature."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import jaxmap as jm
from jaxmap.marginal.blocks import Blocks
from jaxmap.marginal.convexity import detect_multimodality
from jaxmap.marginal.integral import Integral
from jaxmap.marginal.mode_search import ModeSearch
from jaxmap.model.substitutes import with_fast_special

GROUP = np.arange(40).repeat(7)


@pytest.fixture(autouse=True)
def _enable_float64():
    with jax.enable_x64():
        yield


def find_highest_mode(loss, labels):
    def search():
        return ModeSearch(
            Integral(Blocks(labels), 100), with_fast_special(loss)
        ).find_highest_mode()

    result = jax.jit(search)()
    assert result.is_minimum.all()
    return np.asarray(result.effects)


def simulate_clusters(seed):
    """Each group's rows lie in three tight clusters, one of them at the prior's mode."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, 8, (40, 3)) * [0, 1, 1]
    return centres[GROUP, rng.integers(3, size=len(GROUP))] + rng.normal(0, 0.05, len(GROUP))


def compute_contaminated(law, y, other):
    return jnp.logaddexp(np.log(0.8) + law.log_prob(y), np.log(0.2) + other.log_prob(y))


Y = simulate_clusters(0)
COUNTS = np.round(np.exp(np.abs(Y).clip(0, 12) / 3)).astype(int)
NORMAL, HEAVY = dist.Normal(0, 8), dist.StudentT(2, 0, 0.02)
# Each has a prior, and the rows' log likelihood as a function of their effects.
SCALAR_MODELS = {
    "student_t": (NORMAL, lambda b: dist.StudentT(4, b, 0.05).log_prob(Y)),
    "cauchy_in_other_units": (NORMAL, lambda b: dist.Cauchy(1e4 * b + 3e3, 500).log_prob(1e4 * Y)),
    "contaminated": (NORMAL, lambda b: compute_contaminated(dist.Normal(b, 0.05), Y, NORMAL)),
    "heavy_prior": (HEAVY, lambda b: dist.Poisson(jnp.exp(b / 3)).log_prob(COUNTS)),
    "nonlinear_mean": (NORMAL, lambda b: dist.StudentT(4, jnp.sinh(b / 3), 0.1).log_prob(Y)),
    "count_mixture": (
        NORMAL,
        lambda b: compute_contaminated(dist.Poisson(jnp.exp(b / 3)), COUNTS, dist.Geometric(0.05)),
    ),
    "saddle_at_zero": (NORMAL, lambda b: dist.Normal(b**2, 1).log_prob(np.abs(Y) + 1)),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name == "contaminated" else pytest.param(name, marks=pytest.mark.slow)
        for name in SCALAR_MODELS
    ],
)
def test_no_point_of_a_fine_grid_is_higher(name):
    prior, compute_rows = SCALAR_MODELS[name]

    @jax.jit
    def compute_heights(b):
        return prior.log_prob(b) + compute_rows(b[GROUP]).reshape(40, 7).sum(1)

    def compute_loss(b):
        return -prior.log_prob(b).sum() - compute_rows(b[GROUP]).sum()

    assert detect_multimodality(compute_loss, 40)
    actual = compute_heights(find_highest_mode(compute_loss, np.arange(40)))
    grid = np.linspace(-30, 30, 12001)[:, None] * np.ones(40)
    np.testing.assert_array_less(jax.vmap(compute_heights)(grid).max(0), actual + 1e-6)


def compute_robust_loss(b, design, y, xp=np):
    return xp.sum(b**2) / 128 + 2.5 * xp.log1p((y - design @ b) ** 2 / 0.04).sum()


def minimize_from(starts, design, y):
    def compute_gradient(b, design, y):
        residuals = y - design @ b
        return b / 64 - 5 * design.T @ (residuals / (0.04 + residuals**2))

    return min(
        optimize.minimize(compute_robust_loss, start, (design, y), jac=compute_gradient).fun
        for start in starts
    )


@pytest.mark.slow
def test_a_random_intercept_and_slope_in_a_scan_that_carries_its_total():
    rng = np.random.default_rng(0)
    designs = np.stack([np.ones((12, 9)), rng.normal(size=(12, 9))], -1)
    lines = rng.normal(0, 6, (12, 3, 2)) * [[0], [1], [1]]
    chosen = lines[np.arange(12)[:, None], rng.integers(3, size=(12, 9))]
    y = np.sum(designs * chosen, -1) + rng.normal(0, 0.1, (12, 9))

    def compute_loss(b):
        def add_group(total, group):
            return total + compute_robust_loss(*group, jnp), None

        return jax.lax.scan(add_group, 0.0, (b.reshape(12, 2), designs, y))[0]

    actual = find_highest_mode(compute_loss, np.arange(12).repeat(2)).reshape(12, 2)
    for b, design, rows in zip(actual, designs, y, strict=True):
        pairs = map(list, itertools.combinations(range(9), 2))
        starts = [np.linalg.solve(design[pair], rows[pair]) for pair in pairs]
        assert compute_robust_loss(b, design, rows) < minimize_from(starts, design, rows) + 1e-6


@pytest.mark.slow
def test_nested_effects_with_a_dense_design_matrix():
    """Six schools of three classes. A class has two clusters of rows, which gives 8 modes."""
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(3), np.eye(3)].repeat(5, 0)
    centres = rng.normal(0, 8, (6, 3, 2)) * (rng.uniform(size=(6, 3, 2)) < 0.7)
    y = centres[:, :, [0, 0, 1, 1, 1]].reshape(6, 15) + rng.normal(0, 0.1, (6, 15))
    whole = np.kron(np.eye(6), design)
    actual = find_highest_mode(
        lambda b: compute_robust_loss(b, whole, y.ravel(), jnp), np.arange(6).repeat(4)
    )
    for b, rows, levels in zip(actual.reshape(6, 4), y, centres, strict=True):
        starts = [np.r_[0, choice] for choice in itertools.product(*levels)]
        assert compute_robust_loss(b, design, rows) < minimize_from(starts, design, rows) + 1e-6


BINARY = COUNTS % 2


@pytest.mark.parametrize(
    ("compute_rows", "expected"),
    [
        (lambda eta: dist.Normal(eta, 2).log_prob(Y), False),
        (lambda eta: dist.MultivariateNormal(eta.reshape(-1, 2), np.eye(2)).log_prob(Y[:2]), False),
        (lambda eta: dist.Poisson(jnp.exp(eta)).log_prob(COUNTS), False),
        (lambda eta: dist.NegativeBinomial2(jnp.exp(eta), 3.0).log_prob(COUNTS), False),
        (lambda eta: dist.Bernoulli(logits=eta).log_prob(BINARY), False),
        (lambda eta: dist.Binomial(3, jax.nn.sigmoid(eta)).log_prob(BINARY), False),
        (lambda eta: BINARY * eta - jnp.logaddexp(0, eta), False),
        (lambda eta: dist.Bernoulli(0.1 + 0.8 * jax.nn.sigmoid(eta)).log_prob(BINARY), True),
        (lambda eta: dist.ZeroInflatedPoisson(0.2, jnp.exp(eta)).log_prob(COUNTS), True),
        (lambda eta: jnp.cos(eta), True),
    ],
)
def test_only_convex_generalised_linear_models_skip_the_search(compute_rows, expected):
    loss = with_fast_special(lambda b: jnp.sum(b**2) - compute_rows(0.5 + b[GROUP]).sum())
    assert jax.jit(lambda: detect_multimodality(loss, 40))() == expected


def sample_groups(group, y):
    tau = numpyro.sample("tau", dist.HalfNormal(50))
    b = numpyro.sample("b", dist.Normal(0, tau).expand([6]))
    numpyro.sample("y", dist.StudentT(4, b[group], 0.3), obs=y)


def compute_exact_mode(y):
    grid, step = np.linspace(-100, 100, 20001, retstep=True)
    likelihoods = np.exp(stats.t.logpdf(y.reshape(6, 5, 1), 4, grid, 0.3).sum(1))

    def compute_loss(tau):
        integrals = step * likelihoods @ stats.norm.pdf(grid, 0, tau)
        return -stats.halfnorm.logpdf(tau, scale=50) - np.log(integrals).sum()

    return optimize.minimize_scalar(compute_loss, bounds=(1, 99)).x


@pytest.mark.slow
def test_a_batch_with_an_outlier_at_zero_in_each_group_matches_quadrature():
    group = np.arange(6).repeat(5)
    y = np.outer([0.5, 1, 8], np.array([8.0, -7, 9, -8, 7, -9])[group])
    y = (y + np.random.default_rng(0).normal(0, 0.2, y.shape)) * (np.arange(30) % 5 > 0)
    model = jm.Model.from_numpyro(sample_groups)
    fits = jm.fit_many(model, {"y": y}, shared={"group": group}, marginalize=["b"])
    assert fits.ok.all()
    np.testing.assert_allclose(fits.mode["tau"], list(map(compute_exact_mode, y)), rtol=0.01)
