"""Diagnostics of chains, as defined by Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri
from scipy.stats import rankdata

_LEAST_RELATIVE_SD = 1e-14  # draws that vary less than this differ by rounding alone


class Summary(NamedTuple):
    mean: np.ndarray
    median: np.ndarray
    sd: np.ndarray
    mcse: np.ndarray  # of the mean
    r_hat: np.ndarray
    ess: np.ndarray


def _compute_normal_scores(series: np.ndarray) -> np.ndarray:
    """Each series replaced by the normal quantiles of its ranks. Ties share their mean rank."""
    ranks = rankdata(series.reshape(*series.shape[:-2], -1), axis=-1)
    return ndtri((ranks - 3 / 8) / (ranks.shape[-1] + 1 / 4)).reshape(series.shape)


def _compute_variances(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean variance within chains, and the estimate of the posterior variance."""
    length = series.shape[-1]
    within = series.var(-1, ddof=1).mean(-1)
    return within, within * (length - 1) / length + series.mean(-1).var(-1, ddof=1)


def _compute_r_hat(series: np.ndarray) -> np.ndarray:
    within, total = _compute_variances(series)
    return np.sqrt(total / within)


def _compute_ess(series: np.ndarray) -> np.ndarray:
    """By Geyer's (1992) initial monotone sequence of the sums of pairs of autocorrelations."""
    chain_count, length = series.shape[-2:]
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(series - series.mean(-1, keepdims=True), size)
    autocovariance = fft.irfft((np.abs(spectrum) ** 2).mean(-2), size)[..., :length] / length
    within, total = _compute_variances(series)
    correlation = 1 - (within[..., None] - autocovariance) / total[..., None]
    correlation[..., 0] = 1.0
    even = correlation[..., : length - 2 : 2]
    pairs = even + correlation[..., 1 : length - 1 : 2]
    is_summed = np.logical_and.accumulate(pairs[..., :-1] > 0, axis=-1)
    summed = np.sum(np.minimum.accumulate(pairs[..., :-1], axis=-1), -1, where=is_summed)
    # The even term of the first pair left out reduces the bias for antithetic chains.
    stop = is_summed.sum(-1, keepdims=True)
    last = np.take_along_axis(np.where(pairs >= 0, even, np.maximum(even, 0)), stop, -1)[..., 0]
    count = chain_count * length
    autocorrelation_time = np.maximum(2 * summed - 1 + last, 1 / np.log10(count))
    return count / np.where(total == 0, 1.0, autocorrelation_time)


def summarise(draws: np.ndarray) -> Summary:
    """``draws`` is by fit, chain, draw and entry. An entry that is fixed has no R-hat or ESS.

    The numbers are those of arviz-stats, which loops over the series in Python. Here each series
    fills the last two axes of one array.
    """
    series = np.ascontiguousarray(np.moveaxis(draws, -1, 1))
    pooled = series.reshape(*series.shape[:2], -1)
    mean, median, sd = pooled.mean(-1), np.median(pooled, -1), pooled.std(-1, ddof=1)
    half = series.shape[-1] // 2
    halves = np.concatenate([series[..., :half], series[..., -half:]], -2)
    folded = np.abs(halves - np.median(halves, (-2, -1), keepdims=True))
    is_fixed = ~(sd > _LEAST_RELATIVE_SD * np.abs(mean))
    with np.errstate(divide="ignore", invalid="ignore"):
        bulk, tails = _compute_normal_scores(halves), _compute_normal_scores(folded)
        r_hat, ess = np.fmax(_compute_r_hat(bulk), _compute_r_hat(tails)), _compute_ess(bulk)
        mcse = np.where(is_fixed, sd, sd / np.sqrt(_compute_ess(halves)))
    return Summary(mean, median, sd, mcse, *np.where(is_fixed, np.nan, [r_hat, ess]))
