"""Discrete parameters whose ranges depend on other parameters, against sums written by hand."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare, quietly

Y = np.array([3.0, 4.0, 5.5])
PAIRS = [(n, k) for n in range(1, 7) for k in range(n + 1)]


def maximize(log_density):
    result = optimize.minimize_scalar(
        lambda mu: -log_density(mu), bounds=(-8, 8), options={"xatol": 1e-8}
    )
    return result.x, -result.fun


def assert_mode(fit, log_density):
    mu, height = maximize(log_density)
    assert fit.status == "converged"
    assert fit.mode["mu"] == pytest.approx(mu, abs=1e-3)
    assert fit.log_density == pytest.approx(height, abs=1e-6)


def sample_thinned_count(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    n = numpyro.sample("n", dist.DiscreteUniform(1, 6))
    k = numpyro.sample("k", dist.Binomial(n, 0.7))
    numpyro.sample("y", dist.Normal(mu + k, 1), obs=y)


THINNED = jm.Model.from_numpyro(sample_thinned_count)


def compute_count_term(mu, n, k, y=Y):
    return stats.binom.logpmf(k, n, 0.7) + stats.norm.logpdf(y, mu + k).sum() - np.log(6)


@pytest.mark.parametrize(
    "summed", ["nk", *(pytest.param(names, marks=pytest.mark.slow) for names in ("k", "n", ""))]
)
def test_any_subset_of_two_dependent_parameters_is_summed(summed):
    groups = {}
    for pair in PAIRS:
        key = tuple(
            (name, value) for name, value in zip("nk", pair, strict=True) if name not in summed
        )
        groups.setdefault(key, []).append(pair)

    def make_density(pairs):
        return lambda mu: (
            stats.norm.logpdf(mu) + special.logsumexp([compute_count_term(mu, *p) for p in pairs])
        )

    best = max(groups, key=lambda key: maximize(make_density(groups[key]))[1])
    fit = jm.fit(THINNED, {"y": Y}, marginalize=list(summed))
    assert_mode(fit, make_density(groups[best]))
    expected = max(groups[best], key=lambda pair: compute_count_term(fit.mode["mu"], *pair))
    assert (fit.mode["n"], fit.mode["k"]) == expected


@pytest.mark.slow
def test_dependent_ranges_in_each_row():
    def sample_rows(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y)):
            n = numpyro.sample("n", dist.DiscreteUniform(1, 6))
            k = numpyro.sample("k", dist.Binomial(n, 0.7))
            numpyro.sample("y", dist.Normal(mu + k, 1), obs=y)

    def compute_density(mu):
        table = [[compute_count_term(mu, *pair, value) for pair in PAIRS] for value in y]
        return stats.norm.logpdf(mu) + special.logsumexp(table, 1).sum()

    y = np.linspace(1, 7, 12)
    fit = jm.fit(jm.Model.from_numpyro(sample_rows), {"y": y}, marginalize=["n", "k"])
    assert_mode(fit, compute_density)


def declare_after(name):
    return lambda p, d: constraints.integer_interval(p[name] + 1, d["last"])


# The range of b is empty at a = last, and the log joint is highest where the order is broken.
ORDERED = declare(
    lambda p, d: -((p["mu"] - 0.1 * p["c"]) ** 2) + 0.3 * p["a"] + 0.1 * p["b"] - 0.2 * p["c"],
    mu=REAL,
    a=lambda p, d: constraints.integer_interval(0, d["last"]),
    b=declare_after("a"),
    c=declare_after("b"),
)


@pytest.mark.slow
def test_ordered_integers_in_a_declared_model_and_a_batch():
    data = {"last": np.array([3.0, 6.0])}
    joint = jm.fit_many(ORDERED, data)
    assert np.transpose([joint.mode[name] for name in "abc"]).tolist() == [[1, 2, 3], [4, 5, 6]]
    for fit, last in zip(jm.fit_many(ORDERED, data, marginalize=list("abc")), (3, 6), strict=True):
        a, b, c = np.transpose(list(itertools.combinations(range(last + 1), 3)))
        terms = 0.3 * a + 0.1 * b - 0.2 * c
        assert_mode(fit, lambda mu, c=c, t=terms: special.logsumexp(t - (mu - 0.1 * c) ** 2))


@pytest.mark.slow
def test_a_range_that_depends_on_another_unit_is_enumerated_jointly():
    model = declare(
        lambda p, d: -((p["mu"] - 1) ** 2) + jnp.sum(0.1 * p["mu"] * p["k"] - 0.5 * p["n"]),
        mu=REAL,
        n=(constraints.integer_interval(0, 2), 2),
        k=(lambda p, d: constraints.integer_interval(0, jnp.abs(p["n"] - p["n"][::-1])), 2),
    )
    n_sum, k_sum = np.transpose(
        [
            (sum(n), sum(k))
            for n in itertools.product(range(3), repeat=2)
            for k in itertools.product(range(abs(n[0] - n[1]) + 1), repeat=2)
        ]
    )
    assert_mode(
        jm.fit(model, {}, marginalize=["n", "k"]),
        lambda mu: special.logsumexp(0.1 * mu * k_sum - 0.5 * n_sum) - (mu - 1) ** 2,
    )


@pytest.mark.slow
def test_a_range_that_outgrows_the_enumeration_is_never_certified():
    model = declare(
        lambda p, d: -((jnp.log(p["size"]) - d["centre"]) ** 2) * 50 + 0.01 * p["k"],
        size=POSITIVE,
        k=lambda p, d: constraints.integer_interval(0, p["size"] / 1000),
    )
    fits = quietly(jm.fit_many, model, {"centre": np.log([2500.0, 9500.0])})
    assert fits[0].ok and fits[0].mode["k"] == 2
    assert not fits[1].ok and "range of 'k'" in fits[1].message
