"""What the scripts in examples/ compute, at a small size, against closed forms."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.support import ROOT, load

pytestmark = pytest.mark.slow


def example(name):
    return load(ROOT / "examples" / f"{name}.py")


def test_ridge_prior():
    table = example("ridge_prior").figures(simulations=5000)
    penalty = 0.193**2 / 252 / table.index.to_numpy() ** 2
    weight = penalty / (penalty + 6158)
    np.testing.assert_allclose(table["lambda"], penalty)
    np.testing.assert_allclose(table["prior weight"], weight)
    np.testing.assert_allclose(table["mode, % a year"], 5.8 * (1 - weight), atol=5e-5)
    spread = 19.3 * np.sqrt(252 / 6158) * (1 - weight)
    np.testing.assert_allclose(table["sd of the mode"], spread, rtol=0.04)


def test_lasso_prior():
    script = example("lasso_prior")
    row = script.figures(sampled=4, scales=[0.2]).loc[0.2]
    assert row["exact zeros"] == pytest.approx(33.85, abs=0.0051)
    assert row["real effects kept"] == pytest.approx(1.864, abs=0.00051)
    assert (round(row["mode's MSE"], 5), row["mean's zeros"]) == (0.00671, 0)
    grid = np.linspace(-2, 2, 4001)
    heights = -np.abs(grid) / 0.2 - (script.OBSERVED[:4, :, None] - grid) ** 2 / 0.08
    mean = softmax(heights, -1) @ grid
    assert row["mean's MSE"] == pytest.approx(np.mean((mean - script.EFFECTS) ** 2), rel=0.02)


def test_moving_mode():
    row = example("moving_mode").figures(lengths=[21]).loc[21]
    assert list(row.round(3))[:3] == [19.271, 18.828, 19.747]
    assert [row["median"], row["mean"]] == pytest.approx([20.083, 20.529], abs=0.025)


def test_coin():
    script = example("coin")
    found = script.figures()
    exact = {"mode": 0.75, "maximum likelihood": 0.8, "mode in the logit": 10 / 14}
    for label, value in (exact | {"next head, plug-in": 0.75}).items():
        assert found[label] == pytest.approx(value, abs=1e-6)
    for label in ("posterior mean", "next head, predictive"):
        assert found[label] == pytest.approx(10 / 14, abs=0.012)
    statuses = [fit.status for fit in script.edge_cases().values()]
    assert statuses == ["boundary", "flat", "unbounded"]
