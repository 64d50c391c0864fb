"""Running NUTS briefly, and again with more care for the fits whose diagnostics ask for it."""

from dataclasses import dataclass

import numpy as np

from jaxmap.batch import frames
from jaxmap.batch.attempts import Table
from jaxmap.model.snapshot import cached
from jaxmap.posterior.diagnostics import Summary, summarise
from jaxmap.posterior.gaussian import Gaussians
from jaxmap.posterior.nuts import Chains, Sampler, Stage

WORST_R_HAT = 1.01
LEAST_ESS_PER_CHAIN = 100

# Warm-up, thinning and target acceptance. Each is whitened by the draws of the one before.
_TRIES = ((60, 1, 0.8), (200, 2, 0.9), (300, 4, 0.98))
_BLIND_WINDOWS = (25, 50, 100, 200)  # of draws that find a frame where no mode gives one
_DISPERSION = 1.5  # of the starts, in sd


@dataclass
class Sampled(Table):
    entries: np.ndarray
    points: np.ndarray  # the same draws, in unconstrained coordinates
    divergences: np.ndarray
    gave_up: np.ndarray
    mean: np.ndarray
    median: np.ndarray
    sd: np.ndarray
    mcse: np.ndarray
    r_hat: np.ndarray
    ess: np.ndarray

    def is_reliable(self) -> np.ndarray:
        least_ess = LEAST_ESS_PER_CHAIN * self.entries.shape[1]
        is_poor = (self.r_hat > WORST_R_HAT) | (self.ess < least_ess) | ~np.isfinite(self.sd)
        moved = ~np.isnan(self.ess).all(1)
        return ~is_poor.any(1) & moved & (self.divergences == 0) & ~self.gave_up


@dataclass
class _Walkers(Table):
    member: np.ndarray
    centre: np.ndarray
    root: np.ndarray
    start: np.ndarray  # whitened; this and the next two are by chain
    step_size: np.ndarray
    seeds: np.ndarray

    def run(self, sampler: Sampler, gaussians: Gaussians, stage: Stage) -> Chains:
        self.seeds += 1
        chains = sampler(gaussians.bound.stack, *self.columns().values(), stage)  # type: ignore[call-arg]
        self.step_size[:] = chains.step_size
        return chains

    def whitened(self, points: np.ndarray) -> np.ndarray:
        gaps = points - self.centre[:, None]
        if self.root.ndim == 2:
            return gaps / self.root[:, None]
        return np.linalg.solve(self.root, gaps.transpose(0, 2, 1)).transpose(0, 2, 1)

    def learn(self, points: np.ndarray) -> None:
        """Go on from the last of these draws, in the frame of their spread within chains."""
        reached = np.maximum(np.sum(~np.isnan(points[..., 0]), 2) - 1, 0)
        last = np.take_along_axis(points, reached[:, :, None, None], 2)[:, :, 0]
        count, chains, draws, size = points.shape
        z = frames.finite(self.whitened(points.reshape(count, -1, size))).reshape(points.shape)
        z = (z - z.mean(2, keepdims=True)).reshape(count, -1, size)
        sd = np.clip(z.std(1), 1e-4, 1e4)
        if self.root.ndim == 2:
            self.root *= sd
        else:
            z = np.clip(z / sd[:, None], -10, 10)
            shrinkage = size / (size + chains * draws / 4)
            correlation = (1 - shrinkage) * (z.transpose(0, 2, 1) @ z) / z.shape[1]
            factor = np.linalg.cholesky(correlation + shrinkage * np.eye(size))
            self.root[:] = self.root @ (sd[:, :, None] * factor)
        self.centre[:] = frames.finite(last).mean(1)
        self.start[:] = frames.finite(self.whitened(last))
        self.step_size[:] = size**-0.25 / 2


def _launch(
    gaussians: Gaussians, rows: np.ndarray, chains: int, rngs: list[np.random.Generator]
) -> _Walkers:
    size, part = gaussians.space.size, gaussians.part
    walkers = _Walkers(
        member=part.rows.member[rows],
        centre=gaussians.centre[rows],
        root=gaussians.root[rows],
        start=np.stack([_DISPERSION * rng.standard_normal((chains, size)) for rng in rngs]),
        step_size=np.full((len(rows), chains), 1.2 * size**-0.25),
        seeds=np.stack([rng.integers(2**62, size=chains) for rng in rngs]),
    )
    walkers.start[~gaussians.ok[rows]] /= 10
    return walkers


def _summarised(chains: Chains) -> Sampled:
    entries, gave_up = chains.entries, np.isnan(chains.points[:, :, -1, 0]).any(1)
    summary = summarise(entries)
    for row in np.flatnonzero(gave_up):
        reached = entries[row][~np.isnan(entries[row]).any(-1)]
        if len(reached) > 1:
            found = reached.mean(0), np.median(reached, 0), reached.std(0)
            summary.mean[row], summary.median[row], summary.sd[row] = found
    return Sampled(
        entries, chains.points, chains.divergences.sum(1), gave_up, **Summary._asdict(summary)
    )


def sample(
    gaussians: Gaussians,
    rows: np.ndarray,
    draws: int,
    chains: int,
    rngs: list[np.random.Generator],
    is_one: bool,
) -> Sampled:
    """Chains start around each row's own mode. ``rngs`` has a generator for each of ``rows``."""
    problem, engine = gaussians.space.problem, gaussians.bound.engine
    lanes = 1 if is_one else min(engine.shape.width, 16)
    sampler = cached(
        problem.objective.model,
        (Sampler, problem, draws, lanes),
        lambda: Sampler(problem, draws, lanes, engine.style),
    )
    walkers = _launch(gaussians, rows, chains, rngs)

    if len(blind := np.flatnonzero(~gaussians.ok[rows] | (walkers.root.ndim == 2))):
        some = walkers[blind]
        for window in _BLIND_WINDOWS:
            kept = min(window, draws)
            some.learn(
                some.run(sampler, gaussians, Stage(30, kept, window // kept, 0.8)).points[
                    :, :, :kept
                ]
            )
        walkers[blind] = some

    pending, results = np.arange(len(rows)), []
    for warm_up, thin, acceptance in _TRIES:
        found = walkers.run(sampler, gaussians, Stage(warm_up, draws, thin, acceptance))
        results.append(latest := _summarised(found))
        results[0][pending] = latest
        again = ~latest.is_reliable() & ~latest.gave_up
        if not again.any():
            break
        pending, walkers = pending[again], walkers[again]
        walkers.learn(found.points[again])
    return results[0]
