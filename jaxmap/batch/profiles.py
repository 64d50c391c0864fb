"""The profile of the loss along one coordinate: hold it, stride each way, and refit the rest.

Local derivatives cannot tell a ridge from a tail, a funnel or a plateau. The profile can.
"""

from dataclasses import dataclass

import numpy as np

from jaxmap.batch.attempts import Attempts, End, Table
from jaxmap.batch.descent import Job, descend, reframe, rounding_error

LEVEL = 2e-9  # losses closer than this count as equal
NOISY = 0.1  # rounding this large marks the end of what float64 can show

_STRIDES = 12
_BISECTIONS = 6
_REFIT_ROUNDS = 5
_REFIT_BUDGET = 60


@dataclass
class Profiles(Table):
    """One row per profile and one column per point, the first of them the origin.

    ``position`` is the held coordinate, as a log or logit if it is bounded. It is NaN for a column
    that is not used.
    """

    position: np.ndarray
    loss: np.ndarray  # infinite where it could not be evaluated
    slope: np.ndarray
    error: np.ndarray  # a bound on the rounding in the loss
    settled: np.ndarray  # the refit came to rest, so the loss is more than an upper bound
    cornered: np.ndarray  # the refit drove some other coordinate to an edge
    x: np.ndarray
    entries: np.ndarray

    def best(self) -> np.ndarray:
        return np.argmin(np.where(np.isnan(self.position), np.inf, self.loss + self.error), 1)

    def at(self, column: np.ndarray, points: np.ndarray) -> np.ndarray:
        return column[np.arange(len(self)), points]

    def higher(self) -> np.ndarray:
        """The points whose loss is clearly above the best."""
        ceiling = self.at(self.loss + self.error, self.best())
        noise = np.maximum(self.error, self.at(self.error, self.best())[:, None])
        margin = self.error + np.minimum(30 * noise, 1e-3) + LEVEL
        return ~np.isnan(self.position) & (self.loss - margin > ceiling[:, None])


def trace_profiles(job: Job, at: Attempts, coordinate: np.ndarray, unit: np.ndarray) -> Profiles:
    """Profile ``coordinate[i]`` from attempt ``i``, with strides that start near ``unit[i]``.

    ``at`` is used up, but for its count of gradients.
    """
    count, size = at.u.shape
    rows = np.arange(count)
    at.held[rows, coordinate] = True
    linear = at.linear.copy()
    linear[rows, coordinate] = False
    reframe(job.box, at, linear, at.root)
    at.lead[:] = 0.0

    points = 1 + 2 * (_STRIDES + _BISECTIONS)
    found = Profiles(
        position=np.full((count, points), np.nan),
        loss=np.full((count, points), np.inf),
        slope=np.zeros((count, points)),
        error=np.zeros((count, points)),
        settled=np.zeros((count, points), bool),
        cornered=np.zeros((count, points), bool),
        x=np.zeros((count, points, size)),
        entries=np.zeros((count, points, job.entry_count)),
    )
    _measure(job, found, at, rows, np.zeros(count, int), coordinate)
    both = np.concatenate([rows, rows])
    walkers = at[both]
    walkers.evals[:] = 0
    _Walk(job, found, walkers, both, coordinate[both], unit[both]).run()
    at.evals += walkers.evals[:count] + walkers.evals[count:]
    return found


class _Walk:
    """Two walkers per profile, the first half going down and the second up.

    A walker's strides grow until the loss rises. If it rose at once from a level stretch, a valley
    may lie between, so the walker then halves the gap.
    """

    def __init__(
        self,
        job: Job,
        found: Profiles,
        walkers: Attempts,
        profile: np.ndarray,
        coordinate: np.ndarray,
        unit: np.ndarray,
    ) -> None:
        self.job, self.found, self.walkers = job, found, walkers
        self.profile, self.coordinate, self.unit = profile, coordinate, unit
        self.sign = np.repeat([-1.0, 1.0], len(found))
        self.drift = np.zeros_like(walkers.u)  # of every coordinate, per unit of the held one
        self.barrier = np.full(len(walkers), np.nan)  # the nearest position known to be higher
        self.error = found.error[profile, 0]
        self.halvings = np.zeros(len(walkers), int)

    def run(self) -> None:
        active = np.flatnonzero(np.isfinite(self.found.loss[self.profile, 0]))
        for step in range(_STRIDES + _BISECTIONS):
            here = self.walkers.u[active, self.coordinate[active]]
            target = self._target(active, here, step)
            active, here, target = (a[target != here] for a in (active, here, target))
            if not len(active):
                break
            active = active[self._stride(active, here, target, step)]

    def _target(self, active: np.ndarray, here: np.ndarray, step: int) -> np.ndarray:
        box, coordinate = self.job.box, self.coordinate[active]
        stride = np.where(
            box.bounded[coordinate], min(0.5 * 2**step, 32), 0.3 * 3**step * self.unit[active]
        )
        onward = here + self.sign[active] * stride * (step < _STRIDES)
        onward = np.clip(onward, box.lowest_u[coordinate], box.highest_u[coordinate])
        barrier = self.barrier[active]
        return np.where(np.isnan(barrier), onward, (here + barrier) / 2)

    def _stride(
        self, active: np.ndarray, here: np.ndarray, target: np.ndarray, step: int
    ) -> np.ndarray:
        """Move the active walkers to ``target`` if it is no higher. Returns which go on."""
        job, found, profile = self.job, self.found, self.profile[active]
        at, coordinate = self.walkers[active], self.coordinate[active]
        before, was_linear, rows = at.u.copy(), at.linear.copy(), np.arange(len(active))
        previous = at.loss.copy()

        # Along a ridge or a tail the others keep their drift; down a funnel they stay put.
        guesses = np.stack([before, before + self.drift[active] * (target - here)[:, None]], 1)
        guesses[rows, :, coordinate] = target[:, None]
        guesses = job.box.clip(guesses, at.linear[:, None])
        at.u[:] = guesses[rows, np.argmin(job.losses(at, guesses), 1)]
        point = 1 + 2 * step + (self.sign[active] > 0)
        _measure(job, found, at, profile, point, coordinate)

        # Rounding grows with the coordinate, and a single estimate of it can be far too low.
        floor = np.where(np.abs(target) > np.abs(here), self.error[active], 0.0)
        error = found.error[profile, point] = np.maximum(found.error[profile, point], 2 * floor)
        self.error[active[error < NOISY]] = np.maximum(floor, error / 2)[error < NOISY]
        rise = found.loss[profile, point] - previous
        rose = found[profile].higher()[rows, point] & ~(rise <= error + LEVEL)
        moved = active[~rose]
        drift = np.where(at.linear == was_linear, at.u - before, 0.0) / (target - here)[:, None]
        self.drift[moved] = drift[~rose]
        self.walkers.evals[active] = at.evals
        self.walkers[moved] = at[~rose]

        self.barrier[active[rose]] = target[rose]
        self.halvings[active] += ~np.isnan(self.barrier[active])
        drowned = (error > NOISY) & (np.abs(target) > np.abs(here))
        drowned &= error > 10 * found.error[profile, 0]
        # A gentle rise, or one after a fall, hides nothing that the search could not find.
        origin = found.loss[profile, 0]
        was_level = np.abs(previous - origin) < 1e-3
        worth_halving = (was_level & (rise > 1e-3)) | np.isinf(rise)
        ended = drowned | (at.end == End.UNBOUNDED) | (at.loss < job.box.precision.bottomless)
        return np.where(rose, worth_halving, ~ended) & (self.halvings[active] <= _BISECTIONS)


def _measure(
    job: Job,
    found: Profiles,
    at: Attempts,
    profile: np.ndarray,
    point: np.ndarray,
    coordinate: np.ndarray,
) -> None:
    """Refit ``at`` and write the result to a point of each profile."""
    at.end[:] = End.OPEN
    at.lead[:] = 0.0
    moving = descend(job, at, _REFIT_ROUNDS, _REFIT_BUDGET)
    alive = (at.end != End.DEAD) & np.isfinite(at.loss)

    where = profile, point
    found.position[where] = at.u[np.arange(len(at)), coordinate]
    found.slope[where] = at.slope[np.arange(len(at)), coordinate]
    found.loss[where] = np.where(alive, at.loss, np.inf)
    found.error[where] = np.where(alive, rounding_error(job, at), 0.0)
    found.settled[where] = alive & ~moving
    found.x[where], found.entries[where] = at.x, at.entries
    gaps = [np.where(job.box.unit, np.minimum(x, 1 - x), x) for x in (at.x, found.x[profile, 0])]
    squeezed = job.box.bounded & (gaps[0] < 1e-3 * gaps[1])
    found.cornered[where] = np.any((squeezed | (at.pinned != 0)) & ~at.held, 1)
