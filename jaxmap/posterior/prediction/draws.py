"""Equally weighted draws for each fit, by the cheapest method that is right for it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import ndtr, softmax

from jaxmap.batch.attempts import Table
from jaxmap.fitting import afterwards
from jaxmap.fitting.parts import Part
from jaxmap.fitting.run import Advance
from jaxmap.marginal.objective import Marginal
from jaxmap.model.snapshot import cached
from jaxmap.posterior.gaussian import Gaussians, generate_normal_points
from jaxmap.posterior.importance import (
    EQUAL_LOG_RATIOS,
    estimate_pareto_k,
    get_k_threshold,
    resample,
)
from jaxmap.posterior.laplace import explain_gaussians
from jaxmap.posterior.prediction.conditional import ConditionalProposal
from jaxmap.posterior.report import blocks
from jaxmap.posterior.sampling import Sampled, sample

_MIN_PROPOSALS = 1000  # fewer give too noisy a Pareto k

_DEFENSIVE_DEGREES_OF_FREEDOM = 4  # tails heavier than those of a log or a logit
# Effective draws as a share of the normal's draws. Below this, the limits' error more than doubles.
_MIN_EFFICIENCY = 0.25
# k ignores the scale of the ratios, so it can be large though this share of draws is effective.
_HIGH_EFFICIENCY = 0.99

_CHAIN_COUNT = 4
_MIN_DRAWS_PER_CHAIN = 500  # R-hat needs about this many to tell 1.01 from 1
_DRAWS_PER_KEPT_DRAW = 2  # successive draws are correlated
_MAX_SEQUENTIAL_FITS = 3  # so few chains run faster one at a time than in lanes
_NUTS_BLOCK_FITS = 64  # between updates of the progress bar
# NUTS is rerun with more care until its diagnostics are good. After the last run, draws that pass
# these looser limits still give a 90% interval to within about twice its usual error.
_MAX_R_HAT, _MIN_EFFECTIVE_DRAWS, _MAX_DIVERGENT_SHARE = 1.05, 100, 0.005


class Method(StrEnum):
    NONE = "none"
    WALD = "wald"
    LAPLACE = "laplace"
    IMPORTANCE = "importance"
    NUTS = "nuts"


@dataclass
class Draws(Table):
    entries: np.ndarray  # by fit, draw and entry; NaN for a fit that has none
    method: np.ndarray
    message: np.ndarray  # why a fit has no reliable draws, or empty

    @staticmethod
    def create(entries: np.ndarray, method: Method, message: str | np.ndarray) -> Draws:
        """``message`` is for the fits whose ``entries`` are NaN."""
        is_missing = np.isnan(entries).any((1, 2))
        methods = np.where(is_missing, Method.NONE.value, method.value).astype(object)
        return Draws(entries, methods, np.where(is_missing, message, "").astype(object))


class NormalSampler:
    """Draws from the normal approximations of one part, as they are."""

    def __init__(self, gaussians: Gaussians, count: int, seed: int, method: Method) -> None:
        self.gaussians, self.method = gaussians, method
        self.messages = explain_gaussians(gaussians.part, gaussians.ok, method == Method.WALD)
        self.normal = generate_normal_points(count, gaussians.space.size, seed)

    def draw(self, rows: np.ndarray, advance: Advance) -> Draws:
        entries = self.gaussians.declare(rows, self.gaussians.points(rows, self.normal))
        entries[~self.gaussians.ok[rows]] = np.nan
        advance(len(rows))
        return Draws.create(entries, self.method, self.messages[rows])


class StoredSampler:
    """The draws that a cross-check kept for one part, by row, chain, draw and entry."""

    def __init__(self, chains: np.ndarray, messages: np.ndarray) -> None:
        self.chains, self.messages = chains, messages

    def draw(self, rows: np.ndarray, advance: Advance) -> Draws:
        advance(len(rows))
        entries = self.chains[rows].reshape(len(rows), -1, self.chains.shape[-1])
        return replace(Draws.create(entries, Method.NUTS, ""), message=self.messages[rows])


class PosteriorSampler:
    """Reweighted Laplace draws where Pareto k allows, and NUTS elsewhere.

    ``part`` was fitted in unconstrained coordinates, and ``indices`` seed its rows' chains.
    """

    def __init__(self, part: Part, count: int, seed: int, indices: np.ndarray) -> None:
        self.part = part
        self.count, self.seed, self.indices = count, seed, indices
        self.rng = np.random.default_rng([seed, 2])
        is_dense = part.entries.size <= afterwards.MAX_COVARIANCE
        self.gaussians = Gaussians(self.part, "predict", is_dense)
        self.has_proposal, self.proposal_count = (
            self.gaussians.ok & is_dense,
            max(count, _MIN_PROPOSALS),
        )
        self.is_marginal = len(self.gaussians.maximised) < self.gaussians.space.size

    def draw(self, rows: np.ndarray, advance: Advance) -> Draws:
        size = self.part.entries.size
        draws = Draws.create(np.full((len(rows), self.count, size), np.nan), Method.NONE, "")
        has_proposal, proposal_values = self.has_proposal[rows], 4 * self.proposal_count * size
        for block in blocks(np.flatnonzero(has_proposal), proposal_values):
            draws[block] = self._reweight(rows[block])
        pending = np.flatnonzero(draws.method == Method.NONE)
        advance(len(rows) - len(pending))
        for block in blocks(pending, 1, _NUTS_BLOCK_FITS):
            draws[block], is_reliable = self._run_nuts(rows[block])
            doubtful = block[~is_reliable & has_proposal[block] & self.is_marginal]
            for subset in blocks(doubtful, proposal_values):
                conditional = self._reweight_conditionally(rows[subset])
                has_draws = conditional.method != Method.NONE
                draws[subset[has_draws]] = conditional[has_draws]
            advance(len(block))
        return draws

    @cached_property
    def _proposals(self) -> tuple[np.ndarray, np.ndarray]:
        return _generate_defensive_points(self.proposal_count, self.gaussians.space.size, self.seed)

    def _reweight(self, rows: np.ndarray) -> Draws:
        """Draws for the rows where importance sampling is reliable, and NaN for the others."""
        gaussians, count, (whitened, log_mixture) = (
            self.gaussians,
            self.proposal_count,
            self._proposals,
        )
        points = gaussians.points(rows, whitened)
        log_densities = gaussians.compute_log_densities(rows, points)
        log_ratios = log_densities[:, :count] + np.sum(whitened[:count] ** 2, 1) / 2
        is_reliable = estimate_pareto_k(log_ratios) <= get_k_threshold(count)
        is_reliable |= _count_effective(_normalise(log_ratios)) > _HIGH_EFFICIENCY * count
        with np.errstate(invalid="ignore"):
            is_exact = np.ptp(log_ratios, 1) < EQUAL_LOG_RATIOS
        return self._resample(rows, points, log_densities - log_mixture, is_reliable, is_exact)

    def _reweight_conditionally(self, rows: np.ndarray) -> Draws:
        """As ``_reweight``, with marginalized effects drawn given the other parameters."""
        gaussians, count = self.gaussians, self.proposal_count
        marginal, outer = afterwards.attached(self.part, "predict").objective, gaussians.maximised
        assert isinstance(marginal, Marginal)
        proposal = cached(
            marginal.model,
            (ConditionalProposal, marginal, gaussians.space),
            lambda: ConditionalProposal(marginal, gaussians.space.problem),
        )
        whitened, log_mixture = _generate_defensive_points(count, len(outer), self.seed)
        points = self.rng.standard_normal((len(rows), len(whitened), gaussians.space.size))
        log_proposals = log_mixture - np.sum(points[..., proposal.inner] ** 2, -1) / 2
        offsets = whitened @ gaussians.compute_marginal_roots(rows).mT
        points[..., outer] = gaussians.centre[rows][:, None, outer] + offsets
        results = gaussians.map_draws(proposal, rows, points)
        log_ratios = results[..., -1] - log_proposals
        is_reliable = estimate_pareto_k(log_ratios) <= get_k_threshold(len(whitened))
        return self._resample(
            rows, results[..., :-1], log_ratios, is_reliable, np.zeros(len(rows), bool)
        )

    def _resample(
        self,
        rows: np.ndarray,
        points: np.ndarray,
        log_ratios: np.ndarray,
        is_reliable: np.ndarray,
        is_exact: np.ndarray,
    ) -> Draws:
        """Where ``is_exact``, the first points are from the posterior itself."""
        weights = _normalise(log_ratios)
        is_reliable = is_reliable & (
            _count_effective(weights) >= _MIN_EFFICIENCY * self.proposal_count
        )
        weights[~is_reliable] = 1.0
        chosen = resample(weights, self.count, self.rng)
        chosen[is_exact] = np.arange(self.count)
        entries = self.gaussians.declare(rows, np.take_along_axis(points, chosen[:, :, None], 1))
        entries[~is_reliable] = np.nan
        draws = Draws.create(entries, Method.IMPORTANCE, "")
        draws.method[is_exact & is_reliable] = Method.LAPLACE.value
        return draws

    @cached_property
    def _whitening(self) -> Gaussians:
        """A large problem's chains get a diagonal scale, as a matrix would slow each step."""
        is_dense = self.gaussians.bound.engine.is_dense
        return self.gaussians if is_dense else Gaussians(self.part, "predict", dense=False)

    def _run_nuts(self, rows: np.ndarray) -> tuple[Draws, np.ndarray]:
        """The draws, and which fits' diagnostics pass the cross-check's stricter limits."""
        per_chain = max(-(-_DRAWS_PER_KEPT_DRAW * self.count // _CHAIN_COUNT), _MIN_DRAWS_PER_CHAIN)
        rngs = [np.random.default_rng([self.seed, index]) for index in self.indices[rows]]
        is_sequential = len(self.indices) <= _MAX_SEQUENTIAL_FITS
        with np.errstate(all="ignore"):
            sampled = sample(self._whitening, rows, per_chain, _CHAIN_COUNT, rngs, is_sequential)
        total = _CHAIN_COUNT * per_chain
        kept = np.arange(self.count) * total // self.count
        entries = sampled.entries.reshape(len(rows), total, -1)[:, kept]
        messages = _explain_chains(sampled, total)
        entries[messages != ""] = np.nan
        return Draws.create(entries, Method.NUTS, messages), sampled.is_reliable()


def _generate_defensive_points(count: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """``count`` standard normal points, as many Student-t ones, and their mixture's log density.

    The second half finds a tail that the first half misses (Hesterberg 1995, "Weighted average
    importance sampling and defensive mixture distributions"). The density lacks a constant.
    """
    degrees, wide = _DEFENSIVE_DEGREES_OF_FREEDOM, generate_normal_points(count, size + 1, seed + 1)
    scales = np.sqrt(degrees / stats.chi2.ppf(ndtr(wide[:, :1]), degrees))
    points = np.concatenate([generate_normal_points(count, size, seed), scales * wide[:, 1:]])
    # Both densities depend on the radius alone, so the squared radius's densities give them.
    squares = np.sum(points**2, 1)
    log_radial = np.logaddexp(
        stats.chi2.logpdf(squares, size),
        stats.f.logpdf(squares / size, size, degrees) - np.log(size),
    )
    return points, log_radial - (size / 2 - 1) * np.log(squares)


def _normalise(log_ratios: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return softmax(np.where(np.isnan(log_ratios), -np.inf, log_ratios), 1)


def _count_effective(weights: np.ndarray) -> np.ndarray:
    return 1 / np.sum(weights**2, 1)


def _explain_chains(sampled: Sampled, total: int) -> np.ndarray:
    """For each fit, why its ``total`` draws cannot be used, or an empty string."""
    has_moved = ~np.isnan(sampled.ess).all(1)
    is_poor = (sampled.r_hat > _MAX_R_HAT) | (sampled.ess < _MIN_EFFECTIVE_DRAWS)
    return np.select(
        [
            sampled.gave_up | ~np.isfinite(sampled.sd).all(1),
            sampled.divergences > _MAX_DIVERGENT_SHARE * total,
            is_poor.any(1) | ~has_moved,
        ],
        [
            "NUTS ran out of steps, as it does on an improper posterior. Add proper priors, or "
            "fit with prior=False for Wald intervals.",
            "NUTS diverged, as it does in a funnel or on an improper posterior. Try a non-centred "
            "form or firmer priors.",
            "The chains of NUTS did not mix. Look for several modes or an improper posterior, or "
            "ask for more draws.",
        ],
        "",
    )


type Sampler = NormalSampler | StoredSampler | PosteriorSampler
