"""Starting points. They depend on the seed and on a data set's own values, never on its batch."""

import numpy as np

from jaxmap.batch import frames
from jaxmap.batch.attempts import Attempts, End
from jaxmap.batch.descent import Job, reframe

_RADII = (3.0, 8.0, 20.0, 60.0)  # in sd
_RESCUES = 96


def jostled(job: Job, x: np.ndarray, rng: np.random.Generator, radius: float) -> np.ndarray:
    """``x`` moved by up to ``radius`` in each coordinate, or in its log or logit if bounded."""
    squashed = np.zeros(job.box.size, bool)
    shift = rng.uniform(-radius, radius, job.box.size)
    return job.box.to_box(job.box.from_box(x, squashed) + shift, squashed)


def from_data(
    job: Job, members: np.ndarray, x: np.ndarray, rng: np.random.Generator, turn: int
) -> np.ndarray:
    """Locations at values of the data and scales at gaps between them: right in any units."""
    box = job.box
    fallback = jostled(job, x, rng, 2.0)
    values = job.source.sample(members, turn, rng.uniform(size=2 * box.size))
    first, second = values[:, : box.size], values[:, box.size :]
    drawn = np.where(box.bounded, np.abs(first - second), first)
    return np.where(np.isfinite(drawn) & (drawn != 0) & ~box.unit, drawn, fallback)


def around(job: Job, best: Attempts, rng: np.random.Generator, count: int) -> Attempts:
    """``count`` starts some sd away from each of ``best``, in opposite pairs."""
    box, size = job.box, job.box.size
    directions = rng.standard_normal((-(-count // 2), size))
    directions /= np.sqrt(np.mean(directions**2, 1, keepdims=True))
    directions *= np.resize(_RADII, len(directions))[:, None]
    steps = np.stack([directions, -directions], 1).reshape(-1, size)[:count]

    at = best[np.arange(len(best)).repeat(count)]
    steps = np.where(at.held, 0.0, np.tile(steps, (len(best), 1)))
    move = frames.finite(frames.times(at.frame, steps))
    squashed = box.squashed(at.linear)
    at.u += np.where(squashed, np.clip(move, -3.0, 3.0), move)
    reflected = np.where(box.unit, 1 - np.abs(1 - np.abs(at.u) % 2), np.abs(at.u))
    at.u[:] = np.where(at.linear & box.bounded, reflected, at.u)
    at.u[:] = box.clip(at.u, at.linear)
    reframe(box, at, at.linear, at.root)
    at.start[:] = box.to_box(at.u, at.linear)
    at.end[:], at.evals[:], at.lead[:], at.moving[:] = End.OPEN, 0, 0.0, False
    return at


def rescue(job: Job, dead: Attempts, rng: np.random.Generator) -> None:
    """Move each attempt to the best finite point among many of all magnitudes, if there is one."""
    box, size = job.box, job.box.size
    x = box.to_box(dead.u, dead.linear)
    best = np.full(len(dead), np.inf)
    squashed = np.zeros(size, bool)
    at_once = 8
    for group in range(_RESCUES // at_once):
        rows = np.flatnonzero(np.isinf(best))
        if not len(rows):
            break
        at = dead[rows]
        points = []
        for turn in range(group * at_once, (group + 1) * at_once):
            if turn % 4 == 0:
                points.append(from_data(job, at.member, x[rows], rng, turn // 4))
                continue
            spread = 1.0 + 2 * group
            logs = rng.uniform(-spread, spread) + rng.uniform(-1, 1, size) * rng.choice([1, spread])
            # An undeclared constraint is most often that values be positive.
            signs = rng.choice([-1.0, 1.0], size) if turn % 4 == 1 else 1.0
            u = np.where(box.bounded, logs, signs * np.exp(logs))
            points.append(np.broadcast_to(box.to_box(u, squashed), at.u.shape))
        candidates = box.from_box(np.stack(points, 1), at.linear[:, None])
        candidates = np.where(at.held[:, None], at.u[:, None], candidates)
        losses = job.losses(at, candidates)
        best[rows] = losses.min(1)
        found = np.isfinite(best[rows])
        at.u[found] = candidates[found, losses[found].argmin(1)]
        at.start[:] = box.to_box(at.u, at.linear)
        at.end[found], at.framed[found] = End.OPEN, False
        dead[rows] = at
