"""R-hat, ESS and MCSE of a batch equal those of arviz-stats."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from jaxmap.posterior.diagnostics import summarise

array_stats = pytest.importorskip("arviz_stats.base").array_stats

TRANSFORMS = {
    "continuous": lambda x: x,
    "censored": lambda x: np.maximum(x, 0),
    "rounded": np.round,
    "binary": lambda x: (x > 0).astype(float),
    "heavy tails": np.sinh,
}


@settings(max_examples=150)
@given(
    seed=st.integers(0, 1000),
    chain_count=st.integers(2, 4),
    draw_count=st.sampled_from([10, 11, 13, 50, 201, 1000]),
    correlation=st.sampled_from([-0.9, -0.3, 0.0, 0.5, 0.99]),
    chain_shift=st.sampled_from([0.0, 0.5]),
    transform=st.sampled_from(sorted(TRANSFORMS)),
)
def test_diagnostics_equal_arviz(
    seed, chain_count, draw_count, correlation, chain_shift, transform
):
    noise = np.random.default_rng(seed).normal(size=(2, chain_count, draw_count, 3))
    draws = lfilter([1.0], [1.0, -correlation], noise, axis=2)
    draws = TRANSFORMS[transform](draws + chain_shift * np.arange(chain_count)[:, None, None])
    actual, axes = summarise(draws), {"chain_axis": 1, "draw_axis": 2}
    varies = np.ptp(draws, axis=(1, 2)) > 0
    with np.errstate(all="ignore"):
        expected = {
            "r_hat": array_stats.rhat(draws, **axes),
            "ess": array_stats.ess(draws, method="bulk", **axes),
            "mcse": array_stats.mcse(draws, method="mean", **axes),
        }
    for name, values in expected.items():
        np.testing.assert_allclose(
            getattr(actual, name)[varies], values[varies], 1e-8, 0, True, name
        )


def test_a_fixed_entry_has_no_diagnostics():
    summary = summarise(np.ones((1, 4, 100, 1)))
    assert np.isnan(summary.r_hat) and np.isnan(summary.ess) and summary.mcse == 0
