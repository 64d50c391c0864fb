"""Each model of the gallery, run by the command in its docstring, against an independent answer."""

import runpy

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

from jaxmap.cli import cache
from jaxmap.cli.main import main
from tests.support import ROOT

pytestmark = pytest.mark.slow

FEATURES = ["x1", "x2", "x3", "x4", "x5"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The data and the result of a model's own command."""
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is restored afterwards
    monkeypatch.setattr(cache, "enable", lambda: None)

    def run(name):
        lines = (ROOT / "models" / f"{name}.py").read_text().splitlines()
        words = next(line for line in lines if "jaxmap fit" in line).split()[1:]
        assert words[1] == f"models/{name}.py"
        assert main([*words, "--out", str(tmp_path / "o.csv")]) == 0
        return pd.read_csv(words[2]), pd.read_csv(tmp_path / "o.csv", index_col=0)

    return run


def maximise(log_density, start):
    options = {"xatol": 1e-9, "fatol": 1e-11, "maxiter": 20_000, "maxfev": 20_000}
    found = optimize.minimize(lambda x: -log_density(*x), start, (), "Nelder-Mead", options=options)
    assert found.success
    return found.x


def assert_modes(found, expected, names=None):
    """``found`` is the table of one fit, or with ``names`` a row of a batch's."""
    mode = found["mode"] if names is None else found[names]
    sd = found["sd"] if names is None else found[[f"{name}_sd" for name in names]]
    assert np.all(np.abs(mode.to_numpy(float) - expected) < 2e-3 * sd.to_numpy(float))


def test_volatility(run):
    data, found = run("volatility")
    assert len(found) == data["currency"].nunique() and set(found["status"]) == {"converged"}
    r = data.query("currency == 'USD'")["r"].to_numpy()

    def log_density(sigma, mu, nu):
        prior = stats.halfnorm.logpdf(sigma, 0, 0.05) + stats.norm.logpdf(mu, 0, 0.01)
        return prior + stats.gamma.logpdf(nu, 2, 0, 10) + stats.t.logpdf(r, nu, mu, sigma).sum()

    expected = maximise(log_density, [r.std(), r.mean(), 5])
    assert_modes(found.loc["USD"], expected, ["sigma", "mu", "nu"])
    assert "unreliable" not in set(found["verdict"])
    assert np.all(found["sigma"] < found["sigma_median"])


def test_mean_return(run):
    data, found = run("mean_return")
    for currency, r in data.groupby("currency")["r"]:
        mu = 0.0
        for _ in range(50):  # each parameter's mode given the other has a closed form
            variance = np.mean((r.to_numpy() - mu) ** 2)
            mu = r.sum() / (len(r) + variance / 0.0002**2)
        assert_modes(found.loc[currency], [mu, variance**0.5], ["mu", "sigma"])


def test_garch(run):
    data, found = run("garch")
    r = data["r"].to_numpy()

    def log_density(omega, alpha, beta):
        variances = [1.0]
        for square in (r[:-1] ** 2).tolist():
            variances.append(omega + alpha * square + beta * variances[-1])
        return stats.norm.logpdf(r, 0, np.sqrt(variances)).sum()

    assert_modes(found, maximise(log_density, [0.05, 0.1, 0.85]))


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize(
    ("name", "outcome", "peer"),
    [
        ("ridge", "y", Ridge(alpha=1 / 0.5**2)),
        ("lasso", "y", Lasso(alpha=1 / (120 * 0.05), tol=1e-12)),
        ("logistic", "bought", LogisticRegression(C=2.5**2, tol=1e-10)),
    ],
)
def test_regressions(run, name, outcome, peer):
    data, found = run(name)
    peer.fit(data[FEATURES], data[outcome])
    expected = np.append(peer.intercept_, peer.coef_)
    np.testing.assert_allclose(found["mode"], expected, atol=5e-4)
    np.testing.assert_array_equal(found["mode"] == 0, expected == 0)
    assert (expected == 0).any() == (name == "lasso")


def test_rates(run):
    data, found = run("rates")
    np.testing.assert_allclose(found["rate"], (data["sales"] + 1) / (data["visits"] + 20), 1e-3)


def test_demand(run):
    data, found = run("demand")
    rows = data.query("product == 'C'")
    price, units = rows["price"].to_numpy(), rows["units"].to_numpy()

    def log_density(level, elasticity, k):
        mean = np.exp(level) * price**elasticity
        prior = stats.norm.logpdf([level, elasticity], [0, -1], [10, 1]).sum()
        prior += stats.gamma.logpdf(k, 2, 0, 10)
        return prior + stats.nbinom.logpmf(units, k, k / (k + mean)).sum()

    assert_modes(found.loc["C"], maximise(log_density, [4, -1, 5]), ["level", "elasticity", "k"])


def test_mixture(run):
    data, found = run("mixture")
    y = data[["y"]].to_numpy()

    def log_density(weight, *rest):
        means, scales = rest[:2], rest[2:]
        prior = stats.beta.logpdf(weight, 2, 2) + stats.norm.logpdf(means, 0, 10).sum()
        prior += stats.invgamma.logpdf(scales, 2).sum()
        each = stats.norm.logpdf(y, means, scales)
        return prior + special.logsumexp(each, 1, [weight, 1 - weight]).sum()

    weight, *rest = maximise(log_density, [0.35, -2, 2, 0.6, 1.2])
    assert_modes(found, [weight, 1 - weight, *rest])


def test_change_point(run):
    data, found = run("change_point")
    count = data["count"].to_numpy()

    def best(change):
        sides = count[:change], count[change:]
        rates = [side.sum() / (len(side) + 0.1) for side in sides]
        height = sum(stats.poisson.logpmf(*pair).sum() for pair in zip(sides, rates, strict=True))
        return height - 0.1 * sum(rates), change, *rates

    np.testing.assert_allclose(found["mode"], max(map(best, range(1, len(count))))[1:], 1e-3)


def test_hierarchical(run):
    data, found = run("hierarchical")
    y, se = data["estimate"].to_numpy(), data["se"].to_numpy()

    def log_density(mu, tau):
        prior = stats.norm.logpdf([mu, tau], 0, 10).sum()
        return prior + stats.norm.logpdf(y, mu, np.hypot(se, tau)).sum()

    mu, tau = maximise(log_density, [4, 3])
    effects = mu + (y - mu) * tau**2 / (tau**2 + se**2)
    np.testing.assert_allclose(found["mode"], [mu, tau, *effects], atol=2e-3)


def test_the_simulated_data_is_what_its_script_makes():
    script = runpy.run_path(str(ROOT / "models/data/simulate.py"))
    for make in script["DATA_SETS"]:
        stored = pd.read_csv(ROOT / "models/data" / f"{make.__name__}.csv")
        pd.testing.assert_frame_equal(stored, script["simulate"](make), check_dtype=False)
