"""Importance sampling for many fits at once: its diagnostic, and resampling.

Pareto k is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance
sampling". It equals the k of ``psislw`` in arviz-stats, which loops over fits in Python.
"""

import math

import numpy as np
from scipy.special import softmax

POOR_K = 0.7  # above this, no practical number of draws gives a reliable estimate

# Log ratios that differ by less than this are equal but for rounding and the search's tolerance.
EQUAL_LOG_RATIOS = 1e-6

_PRIOR_K, _PRIOR_DRAW_COUNT = 0.5, 10  # the paper's weakly informative prior on k


def get_k_threshold(draw_count: int) -> float:
    """The largest Pareto k at which ``draw_count`` draws give a reliable estimate."""
    return min(1 - 1 / math.log10(draw_count), POOR_K)


def estimate_pareto_k(log_ratios: np.ndarray) -> np.ndarray:
    """The shape of the upper tail of the ratios in each row of ``log_ratios[fit, draw]``.

    A NaN ratio counts as zero. k is NaN where ties leave no tail to fit, and zero where all of the
    largest ratios are equal, since the ratios are then bounded.
    """
    draw_count = log_ratios.shape[1]
    tail_size = int(min(draw_count / 5, 3 * math.sqrt(draw_count)))
    largest = np.sort(np.where(np.isnan(log_ratios), -np.inf, log_ratios))[:, -tail_size - 1 :]
    with np.errstate(all="ignore"):
        ratios = np.exp(largest - largest[:, -1:])
        excess = ratios[:, 1:] - ratios[:, :1]
        return np.where(excess[:, -1] < EQUAL_LOG_RATIOS, 0.0, _fit_generalized_pareto(excess))


def _fit_generalized_pareto(excess: np.ndarray) -> np.ndarray:
    """The shape of each sorted row, by Zhang and Stephens (2009)."""
    size = excess.shape[1]
    grid = np.arange(30 + math.isqrt(size)) + 0.5
    quartile = excess[:, int(size / 4 + 0.5) - 1, None]
    thetas = 1 / excess[:, -1:] + (1 - np.sqrt(len(grid) / grid)) / (3 * quartile)
    shapes = np.log1p(-thetas[:, :, None] * excess[:, None]).mean(-1)
    posterior = softmax(size * (np.log(-thetas / shapes) - shapes - 1), axis=1)
    theta = np.sum(thetas * posterior, 1, keepdims=True)
    shape = np.log1p(-theta * excess).mean(1, keepdims=True)
    k = (size * shape + _PRIOR_DRAW_COUNT * _PRIOR_K) / (size + _PRIOR_DRAW_COUNT)
    k = np.where(np.isnan(k), np.inf, k)
    return np.where(quartile > excess[:, :1], k, np.nan)[:, 0]


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each row of ``weights``, ``count`` column indices by stratified resampling."""
    row_count, column_count = weights.shape
    offsets = np.arange(row_count)[:, None]  # so that one search serves every row
    cumulative = np.cumsum(weights, 1)
    cumulative = cumulative / cumulative[:, -1:] + offsets
    targets = (np.arange(count) + rng.random((row_count, count))) / count + offsets
    indices = np.searchsorted(cumulative.ravel(), targets) - column_count * offsets
    return np.clip(indices, 0, column_count - 1)
