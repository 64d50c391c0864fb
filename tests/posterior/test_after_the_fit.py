"""Laplace, profiles, prediction, the audit, penalties and plots, against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import constraints
from scipy import optimize, stats
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare, quietly


def regression(X, tau, y=None):
    b = numpyro.sample("b", dist.Normal(0, tau).expand([X.shape[1]]))
    numpyro.sample("y", dist.Normal(X @ b, 1.0), obs=y)


REGRESSION = jm.Model.from_numpyro(regression)
NORMAL = declare(
    lambda p, d: jm.Terms(0.0, dist.Normal(p["mu"], p["sigma"]).log_prob(d["y"])),
    mu=REAL,
    sigma=POSITIVE,
)
Y = np.random.default_rng(0).normal(3, 2, 12)


def linear_data(seed=0, tau=0.3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, 3)) + rng.normal(size=(20, 1))
    data = {"X": X, "y": X @ [2.0, 0.0, -1.0] + rng.normal(size=20), "tau": tau}
    cov = np.linalg.inv(X.T @ X + np.eye(3) / tau**2)
    return data, cov @ X.T @ data["y"], cov


class TestLaplace:
    @given(st.integers(0, 10**6), st.floats(0.01, 100))
    def test_it_is_exact_for_a_linear_gaussian_model(self, seed, tau):
        data, mean, cov = linear_data(seed, tau)
        found = jm.laplace(jm.fit(REGRESSION, data))
        marginal = stats.multivariate_normal(cov=tau**2 * data["X"] @ data["X"].T + np.eye(20))
        assert found.log_evidence == pytest.approx(marginal.logpdf(data["y"]), abs=1e-7)
        exact = stats.norm(mean, np.sqrt(np.diag(cov))).interval(0.8)
        np.testing.assert_allclose(found.interval(0.8)["b"], exact, atol=1e-5)
        assert found.pareto_k < 0.5

    def test_draws_have_the_covariance(self):
        data, _, cov = linear_data()
        draws = jm.laplace(jm.fit(REGRESSION, data)).sample(20_000)["b"]
        np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.04 * cov.max())

    def test_a_simplex_stays_inside_its_support(self):
        counts = np.array([0.0, 30.0, 50.0])
        model = declare(lambda p, d: d["n"] @ jnp.log(p["w"]), w=(constraints.simplex, 3))
        found = jm.laplace(jm.fit(model, {"n": counts}))
        np.testing.assert_allclose(found.mode["w"], (counts + 1) / 83, atol=1e-7)
        lower, upper = found.interval(0.99)["w"]
        assert np.all((lower > 0) & (lower < found.mode["w"]) & (upper < 1))
        exact = np.log(stats.dirichlet(counts + 1).pdf([0.1, 0.4, 0.5])) - counts @ np.log(
            [0.1, 0.4, 0.5]
        )
        assert found.log_evidence == pytest.approx(-exact, abs=0.1)

    def test_intervals_cover_draws_from_the_prior(self):
        def log_joint(p, d):
            prior = dist.Normal().log_prob(p["mu"]) + dist.LogNormal(0, 0.5).log_prob(p["sigma"])
            return jm.Terms(prior, dist.Normal(p["mu"], p["sigma"]).log_prob(d["y"]))

        rng = np.random.default_rng(0)
        truth = {"mu": rng.normal(size=10_000), "sigma": rng.lognormal(0, 0.5, 10_000)}
        y = rng.normal(truth["mu"], truth["sigma"], (200, 10_000)).T
        fits = jm.fit_many(declare(log_joint, mu=REAL, sigma=POSITIVE), {"y": y})
        for name, (lower, upper) in jm.laplace(fits).interval(0.9).items():
            assert 0.89 <= np.mean((lower < truth[name]) & (truth[name] < upper)) <= 0.91

    def test_a_kink_gives_nan(self):
        model = declare(lambda p, d: -jnp.abs(p["x"]) - (p["x"] - 0.1) ** 2, x=REAL)
        found = jm.laplace(jm.fit(model, {}))
        assert not found.ok and "cross_check" in found.message and "cross_check" in repr(found)
        assert np.isnan([found.log_evidence, found.pareto_k, *found.sample(3)["x"]]).all()


class TestProfile:
    def test_intervals_of_a_normal_in_a_ragged_batch(self):
        sets = [Y, Y[:5], np.zeros(7)]
        fits = quietly(jm.fit_many, NORMAL, [{"y": y} for y in sets])
        lower, upper = jm.profile(fits, "mu").interval(0.95)
        half = [y.std() * np.sqrt(np.expm1(stats.chi2.ppf(0.95, 1) / len(y))) for y in sets[:2]]
        np.testing.assert_allclose((upper - lower)[:2] / 2, half, rtol=1e-3)
        assert np.isnan(lower[2])

    def test_the_curve(self):
        found = jm.profile(jm.fit(NORMAL, {"y": Y}), "sigma")
        sigma = found.values[~np.isnan(found.values)]
        exact = stats.norm(Y.mean(), sigma[:, None]).logpdf(Y).sum(1)
        np.testing.assert_allclose(found.log_density[~np.isnan(found.values)], exact, atol=1e-6)
        assert np.all(np.diff(sigma) > 0) and found.plot().axes

    def test_entries_of_a_simplex_with_an_empty_cell(self):
        counts = np.array([6.0, 0.0, 14.0])
        model = declare(lambda p, d: d["n"] @ jnp.log(p["w"]), w=(constraints.simplex, 3))
        found, fall = jm.profile(jm.fit(model, {"n": counts}), "w"), stats.chi2.ppf(0.9, 1) / 2

        def excess(w):
            return stats.binom.logpmf(6, 20, w) - stats.binom.logpmf(6, 20, 0.3) + fall

        assert found.upper[0] == pytest.approx(optimize.brentq(excess, 0.3, 0.9), abs=2e-4)
        assert found.lower[1] == 0 and found.upper[1] == pytest.approx(
            -np.expm1(-fall / 20), abs=2e-4
        )


class TestPredict:
    def test_observed_sites_on_new_data(self):
        data, mean, cov = linear_data()
        new = np.array([[1.0, 2.0, 3.0], [0.0, -4.0, 1.0]])
        found = jm.predict(jm.fit(REGRESSION, data), data={"X": new}, draws=20_000)
        law = stats.norm(new @ mean, np.sqrt(1 + np.diag(new @ cov @ new.T)))
        np.testing.assert_allclose(found.at_mode["y"], new @ mean, atol=1e-6)
        np.testing.assert_allclose(found.mean["y"], new @ mean, atol=0.03)
        np.testing.assert_allclose(
            [found.lower["y"], found.upper["y"]], law.interval(0.9), atol=0.08
        )

    def test_a_function_never_sees_padding(self):
        fits = jm.fit_many(NORMAL, [{"y": Y}, {"y": Y[:5]}])
        found = jm.predict(fits, lambda p, d: p["mu"] * len(d["y"]))
        np.testing.assert_allclose(found.at_mode, [Y.sum(), Y[:5].sum()], atol=1e-4)
        assert list(found.to_frame()) == [
            "status",
            *(f"value_{f}" for f in ("at_mode", "mean", "lower", "upper")),
        ]

    def test_new_rows_from_a_frame_are_matched_by_key(self):
        data = linear_data()[0]
        table = pd.DataFrame(data["X"], columns=list("uvw")).assign(y=data["y"], g=["a", "b"] * 10)
        fits = jm.fit_many(
            REGRESSION, table, by="g", columns={"X": list("uvw")}, shared={"tau": 1.0}
        )
        new = pd.DataFrame({"g": ["b", "a"], "u": [1.0, 0.0], "v": [0.0, 1.0], "w": 0.0})
        at_mode = jm.predict(fits, data=new).at_mode["y"]
        np.testing.assert_allclose(at_mode[:, 0], fits.mode["b"][[0, 1], [1, 0]])

    def test_the_chance_of_another_head(self):
        def coin(y):
            numpyro.sample("y", dist.Bernoulli(numpyro.sample("p", dist.Beta(2, 2))), obs=y)

        fit = jm.fit(jm.Model.from_numpyro(coin), {"y": np.arange(10) < 8})
        found = jm.predict(fit, posterior=jm.cross_check(fit))
        np.testing.assert_allclose(found.at_mode["y"], np.full(10, 0.75))
        np.testing.assert_allclose(found.mean["y"], 10 / 14, atol=0.012)


class TestAudit:
    def test_a_ridge_regression(self):
        data, mean, cov = linear_data()
        found, X = jm.audit(jm.fit(REGRESSION, data)), data["X"]
        np.testing.assert_allclose(found.prior_share["b"], 1 / (1 + 0.09 * np.sum(X**2, 0)))
        shift = (mean - np.linalg.lstsq(X, data["y"])[0]) / np.sqrt(np.diag(cov))
        np.testing.assert_allclose(found.ml_shift["b"], shift, atol=1e-4)
        np.testing.assert_allclose(found.coordinate_shift["b"], 0, atol=1e-4)
        assert "The prior moves b[0]" in found.message

    def test_the_coordinate_moves_a_scale(self):
        found = jm.audit(jm.fit_many(NORMAL, [{"y": Y}, {"y": Y[:3]}]))
        n = np.array([12, 3])
        np.testing.assert_allclose(
            found.coordinate_shift["sigma"], (np.sqrt(n / (n - 1)) - 1) * np.sqrt(2 * n), 1e-3
        )
        assert found.message[0] == "" and "sigma moves by +0.55" in found.message[1]
        assert np.all(found.prior_share["sigma"] == 0)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize(
    ("peer", "kind"),
    [
        (Ridge(7.0), None),
        (Lasso(0.3, tol=1e-13), None),
        (LogisticRegression(C=0.4, tol=1e-12), "ridge"),
        (LogisticRegression(C=0.4, l1_ratio=1, solver="saga", tol=1e-12, max_iter=10**5), "lasso"),
    ],
)
@pytest.mark.slow
def test_a_penalty_as_a_prior_reproduces_scikit_learn(peer, kind):
    data, name = linear_data()[0], type(peer).__name__
    penalty, y = (peer.C, data["y"] > 0) if kind else (peer.alpha, data["y"])
    options = {"convention": name, "sigma": 1.7, "n": 20}
    prior = jm.prior_from_penalty(penalty, kind, **options)
    assert jm.penalty_from_prior(prior, **options) == pytest.approx(penalty)

    def log_joint(p, d):
        eta = p["a"] + d["X"] @ p["b"]
        law = dist.Bernoulli(logits=eta) if kind else dist.Normal(eta, 1.7)
        return jm.Terms(prior.log_prob(p["b"]), law.log_prob(d["y"]))

    fit = jm.fit(declare(log_joint, a=REAL, b=(REAL, 3)), {"X": data["X"], "y": y})
    np.testing.assert_allclose(fit.mode["b"], peer.fit(data["X"], y).coef_.ravel(), atol=1e-5)


def test_plots_mark_the_estimates_and_keep_keys_as_text(tmp_path):
    table = pd.DataFrame({"g": ["$a^$", "<b>"] * 6, "y": Y, "t": np.arange(12)})
    fits = jm.fit_many(NORMAL, table, by="g", order="t", window=5)
    figure = jm.plot(fits, "mu")
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), fits.mode["mu"][:2])
    figure.savefig(tmp_path / "rolling.png")
    assert "&lt;b&gt;" in fits._repr_html_()
    check = jm.cross_check(jm.fit(NORMAL, {"y": Y}), draws=200)
    marks = {line.get_label(): line.get_xdata()[0] for line in check.plot().axes[1].lines}
    assert marks["median"] == check.median["sigma"]
    assert marks["mode, declared"] == pytest.approx(Y.std())
    assert marks["mode, unconstrained"] == pytest.approx(Y.std(ddof=1))
