"""Sampling a posterior that has several known modes, each in proportion to its mass.

NUTS seldom crosses between separate modes, so chains are run from each mode that has real mass, and
their draws are pooled by the Laplace approximation of those masses. If the chains do cross, every
run samples the whole posterior and the weights do not matter.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from jaxmap.batch.attempts import rows_with
from jaxmap.batch.outcomes import are_entries_close
from jaxmap.fitting.parts import Part, Points
from jaxmap.fitting.results import Fits, Origin
from jaxmap.posterior.diagnostics import summarise
from jaxmap.posterior.gaussian import Gaussians, unconstrained_fits
from jaxmap.posterior.sampling import WORST_R_HAT, Sampled

MAX_SAMPLED_MODES = 8  # of one fit, heaviest first; any more count as unvisited

_REAL_MASS = 0.005  # a smaller share moves no median and no 90% interval noticeably
# Where a mode has no curvature to give its volume, this log ratio for each dimension bounds it.
_MAX_LOG_WIDTH_RATIO = 5.0
_REGION_PROBABILITY = 0.99  # of the ellipsoid in which a draw visits a mode
_LEAST_VISIT_RATIO = 0.25  # of the draws that a mode's mass predicts; Laplace masses are rough

# Runs chains from some rows of the Gaussians, for the fits with these indices in the block.
type RunChains = Callable[[Gaussians, np.ndarray, np.ndarray], Sampled]


class Coverage(NamedTuple):
    """For each fit, how the chains covered its known modes."""

    is_complete: np.ndarray  # chains moved freely between all the modes with real mass
    own_share: np.ndarray  # of the mass, in the mode that the fit returned


def include_other_modes(
    sampled: Sampled, own: Part, others: Points, origin: Origin, run_chains: RunChains
) -> Coverage:
    """Update ``sampled``, which was drawn from the modes of ``own``, for the ``others`` too.

    ``own`` was fitted in unconstrained coordinates with ``origin``. ``others`` are certified modes
    of the same fits in any coordinates, sorted by position.
    """
    coverage = Coverage(np.ones(len(sampled), bool), np.ones(len(sampled)))
    _, other_counts = rows_with(others.position, own.rows.position)
    if not len(rows := np.flatnonzero(other_counts)):
        return coverage
    modes = _KnownModes(own, rows, others, origin)
    is_sampled = modes.is_real & (modes.rank < MAX_SAMPLED_MODES)
    is_complete = np.bincount(modes.fit, modes.is_real & ~is_sampled) == 0

    chosen = np.flatnonzero(is_sampled)
    fit, is_new = modes.fit[chosen], ~modes.is_own[chosen]
    runs = sampled[rows[fit]]
    if is_new.any():
        runs[is_new] = run_chains(modes.gaussians, chosen[is_new], rows[fit[is_new]])
    # Without a curvature, the spread of a mode's own draws stands for its volume.
    spread = np.nan_to_num(np.log(runs.points.std((1, 2))).sum(1))
    modes.log_mass[chosen] += np.where(modes.has_volume[chosen], 0.0, spread)
    share = _normalise(modes.log_mass[chosen], fit)
    heaviest = np.lexsort((-share, fit))[np.searchsorted(fit, np.arange(len(rows)))]

    if len(lighter := np.setdiff1d(np.arange(len(chosen)), heaviest)):
        reference = runs[heaviest[fit[lighter]]]
        paired = summarise(np.concatenate([reference.entries, runs.entries[lighter]], 1))
        visits = modes.measure_visits(chosen[lighter], reference.points)
        is_missed = (paired.r_hat > WORST_R_HAT).any(1) | runs.gave_up[lighter]
        is_missed |= visits < _LEAST_VISIT_RATIO * share[lighter]
        is_complete[fit[lighter[is_missed]]] = False
    sampled[rows] = _pool_runs(runs, fit, share, heaviest)
    coverage.is_complete[rows] = is_complete
    coverage.own_share[rows] = np.bincount(fit, share * ~is_new)
    return coverage


def _normalise(log_mass: np.ndarray, fit: np.ndarray) -> np.ndarray:
    """Each mode's share of its fit's mass. ``fit`` is sorted, and omits no index."""
    totals = np.logaddexp.reduceat(log_mass, np.flatnonzero(np.diff(fit, prepend=-1)))
    return np.exp(log_mass - totals[fit])


def _pool_runs(runs: Sampled, fit: np.ndarray, share: np.ndarray, heaviest: np.ndarray) -> Sampled:
    """Each run supplies a stretch of consecutive draws, so that R-hat shows any disagreement."""
    pooled = runs[heaviest]
    _, chain_count, draw_count, _ = pooled.entries.shape
    chain, draw = np.indices((chain_count, draw_count))
    quantile = (chain * draw_count + draw + 0.5) / (chain_count * draw_count)
    rows = np.flatnonzero(np.bincount(fit, runs.gave_up) == 0)
    if len(rows):
        source = np.searchsorted(np.cumsum(share), rows[:, None, None] + quantile)
        pooled.entries[rows] = runs.entries[source, chain, draw]
        pooled.points[rows] = runs.points[source, chain, draw]
        for name, values in summarise(pooled.entries[rows])._asdict().items():
            getattr(pooled, name)[rows] = values
    pooled.divergences[:] = np.bincount(fit, runs.divergences)
    return pooled


class _KnownModes:
    """All the modes of some fits, continued to unconstrained coordinates: a row for each."""

    def __init__(self, own: Part, rows: np.ndarray, others: Points, origin: Origin) -> None:
        found, counts = rows_with(others.position, own.rows.position[rows])
        self.fit = np.arange(len(rows)).repeat(counts + 1)
        self.is_own = np.diff(self.fit, prepend=-1) != 0
        index = np.arange(len(self.fit))
        starts = replace(own, others=own.others[:0]).select(rows[self.fit], index)
        for name in ("last", "known", "log_density"):
            getattr(starts.rows, name)[~self.is_own] = getattr(others, name)[found]
        starts.rows.cov_root = starts.rows.cov_root[..., :0]  # so that every row is searched
        (part,) = unconstrained_fits(Fits([starts], {}, origin, index), "cross_check").parts
        is_lost = ~part.rows.ok  # its chains start where the mode was in the fit's coordinates
        part.rows.last[is_lost] = starts.rows.last[is_lost]
        part.rows.known[is_lost] = starts.rows.known[is_lost]

        assert part.bound
        is_dense = part.bound.engine.is_dense
        self.gaussians = gaussians = Gaussians(part, "cross_check", is_dense)
        self.has_volume = (np.bincount(self.fit, ~gaussians.ok) == 0)[self.fit] & is_dense
        heights = gaussians.compute_log_densities(index, gaussians.centre[:, None])[:, 0]
        self.log_mass = np.where(np.isfinite(heights), heights, -np.finfo(float).max)
        if is_dense:
            self.log_mass += np.where(self.has_volume, gaussians.compute_log_volume(), 0.0)
        self.log_mass[self._find_repeats(part)] = -np.inf
        allowance = np.where(self.has_volume, 0.0, _MAX_LOG_WIDTH_RATIO * gaussians.space.size)
        totals = np.logaddexp.reduceat(self.log_mass, np.flatnonzero(self.is_own))
        self.is_real = self.log_mass - totals[self.fit] + allowance >= np.log(_REAL_MASS)
        self.rank = np.empty_like(index)
        self.rank[np.lexsort((-self.log_mass, self.fit))] = index - index[self.is_own][self.fit]

    def _find_repeats(self, part: Part) -> np.ndarray:
        """Two modes in the fit's coordinates may be one in unconstrained coordinates."""
        last, is_repeat = part.rows.last, np.zeros(len(self.fit), bool)
        sd = part.rows.sd if part.rows.sd.shape[1] else np.full(last.shape, np.nan)
        for lag in range(1, np.bincount(self.fit).max()):
            is_close = are_entries_close(last[lag:], last[:-lag], sd[:-lag])
            is_repeat[lag:] |= is_close & (self.fit[lag:] == self.fit[:-lag])
        return is_repeat & part.rows.ok

    def measure_visits(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The share of ``points[row, chain, draw]`` in each mode's region; NaN if it has none."""
        shares, gaussians = np.full(len(rows), np.nan), self.gaussians
        if (is_known := self.has_volume[rows]).any():
            rows, size = rows[is_known], gaussians.space.size
            gaps = points[is_known].reshape(len(rows), -1, size) - gaussians.centre[rows, None]
            squares = np.sum(np.linalg.solve(gaussians.root[rows], gaps.mT) ** 2, 1)
            shares[is_known] = np.mean(squares <= chi2.ppf(_REGION_PROBABILITY, size), 1)
        return shares
