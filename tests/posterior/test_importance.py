"""Pareto k against arviz-stats."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from jaxmap.posterior.importance import estimate_pareto_k, get_k_threshold, resample


@pytest.mark.parametrize("draw_count", [50, 225, 226, 1000, 4000])
@pytest.mark.parametrize("decimals", [15, 1])
def test_k_equals_that_of_arviz(draw_count, decimals):
    rng = np.random.default_rng(0)
    log_ratios = (rng.normal(size=(30, draw_count)) * rng.uniform(1, 3, (30, 1))).round(decimals)
    expected = array_stats.psislw(-log_ratios)[1]
    np.testing.assert_allclose(estimate_pareto_k(log_ratios), expected, atol=1e-9)


def test_ties_that_leave_no_tail_give_nan_as_in_arviz():
    log_ratios = np.concatenate([np.zeros(970), np.linspace(1, 2, 30)])[None]
    assert np.isnan(array_stats.psislw(-log_ratios)[1]) and np.isnan(estimate_pareto_k(log_ratios))


def test_equal_ratios_have_no_heavy_tail():
    assert estimate_pareto_k(np.full((1, 100), 3.0)) == 0


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_k_recovers_a_known_tail(k):
    ratios = stats.genpareto(k).rvs((200, 4000), random_state=0)
    assert estimate_pareto_k(np.log(ratios)).mean() == pytest.approx(k, abs=0.04)


def test_the_threshold_depends_on_the_number_of_draws():
    assert [get_k_threshold(n) for n in (100, 1000, 10_000)] == pytest.approx([0.5, 2 / 3, 0.7])


def test_resampling_follows_the_weights():
    weights = np.array([[0.5, 0.0, 0.25, 0.25], [0.0, 0.0, 0.0, 1.0], [1.0, 0.0, 0.0, 0.0]])
    indices = resample(weights, 8, np.random.default_rng(0))
    assert indices.tolist() == [[0, 0, 0, 0, 2, 2, 3, 3], [3] * 8, [0] * 8]
