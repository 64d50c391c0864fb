"""Find the fastest peer on a workload: its loosest accurate tolerance, and its best layout."""

from typing import NamedTuple

import jax
import numpy as np

from bench.density import size, take
from bench.measure import backend, best_time, compiled, timed
from bench.peers import JAXOPT_DEFAULT_TOL, PEERS, batched, mapped

QUALIFYING = 0.99

_TOLERANCES = [10.0**power for power in range(1, -17, -1)]
_HALF_DECADE = 10**0.5
_HOPELESS = 5  # no layout is expected to make up this factor
_TRIAL_SECONDS, _FINAL_SECONDS = 0.5, 1.0
_CHUNK_BYTES, _DEVICE_BYTES = 1 << 28, 1 << 33  # of data; gradients need several times a chunk


class Trial(NamedTuple):
    peer: str
    width: int
    tol: float
    rate: float
    accuracy: float

    @property
    def qualifies(self):
        return self.accuracy >= QUALIFYING

    def merit(self):
        return self.qualifies, 0 if self.qualifies else round(self.accuracy, 2), self.rate


def member_bytes(data):
    return sum(array[0].nbytes for array in data.values())


class Field:
    """The peers on one batch. Their data is on the device before any clock starts."""

    def __init__(self, judge, data, seconds_per_peer=6.0):
        self.judge, self.density, self.data = judge, judge.density, data
        self.seconds_per_peer = seconds_per_peer
        on_cpu, self.each = backend() == "cpu", member_bytes(data)
        widest = max(min(size(data), _CHUNK_BYTES // self.each), 1)
        widths = (1, 16, 256) if on_cpu else (1 << 10, 1 << 14, 1 << 17)
        self.widths = sorted({min(width, widest) for width in widths})
        # A call cannot be interrupted, so a slow peer is given few fits at a time.
        few = 16 if self.each > 100_000 else 64
        self.block = min(few if on_cpu else self.widths[0], judge.count)
        self.plain = max(self.block // 4, 1) if on_cpu else self.widths[0]

    def _members(self, count, first=0):
        return jax.device_put(take(self.data, slice(first, first + count)))

    def _compile(self, peer, width, count):
        return compiled(batched(peer, self.density, width), self._members(count), 1.0)

    def _trial(self, peer, width, run, count, tol, is_judged=True):
        """Fit blocks of ``count`` until the time is up or too many fits have missed."""
        seconds, accurate = [], np.zeros(0, bool)
        for first in range(0, max(self.judge.count - count, 0) + 1, count):
            spent, points = timed(run, self._members(count, first), tol)
            seconds.append(spent)
            if is_judged:
                accurate = np.append(accurate, self.judge.accurate(points, first))
            is_lost = self.judge.misses(accurate) > (1 - QUALIFYING) * self.judge.count
            if is_lost or sum(seconds) > _TRIAL_SECONDS:
                break
        return Trial(peer, width, tol, count / np.mean(seconds), self.judge.share(accurate))

    def _loosest(self, peer, rate_to_beat):
        width = min(self.widths[0], self.block)
        run, trials, spent = self._compile(peer, width, self.block), [], 0.0
        timed(run, self._members(self.block), 1e30)  # a first call has costs of its own
        for tol in _TOLERANCES:
            seconds, trial = timed(self._trial, peer, width, run, self.block, tol)
            trials.append(trial)
            spent += seconds
            if trial.qualifies:
                looser = self._trial(peer, width, run, self.block, tol * _HALF_DECADE)
                return looser if looser.qualifies else trial
            if spent > self.seconds_per_peer or trial.rate * _HOPELESS < rate_to_beat:
                break
        return max(trials, key=Trial.merit)

    def _widened(self, trial):
        """The layout does not change the answers, so wider ones are only timed."""
        for width in self.widths[1:]:
            count = max(width, self.block // width * width)
            run = self._compile(trial.peer, width, count)
            timed(run, self._members(count), 1e30)
            rate = self._trial(trial.peer, width, run, count, trial.tol, is_judged=False).rate
            if rate > trial.rate:
                trial = trial._replace(width=width, rate=rate)
            elif rate < 0.7 * trial.rate:  # lanes wait for the slowest, the more so when wider
                break
        return trial

    def tune(self):
        """Each peer at its best, the best of them first."""
        trials, best = [], 0.0
        for peer in PEERS:
            trial = self._loosest(peer, best)
            if trial.qualifies and trial.rate * _HOPELESS > best:
                trial = self._widened(trial)
                best = max(best, trial.rate)
            trials.append(trial)
        trials.sort(key=Trial.merit, reverse=True)
        if not trials[0].qualifies:
            trials[0] = self._widened(trials[0])
        return trials

    def time(self, trial):
        """A tuned peer in one call, on as many fits as take about a second."""
        most = min(size(self.data), _DEVICE_BYTES // self.each)
        count = min(max(int(trial.rate * _FINAL_SECONDS), self.block, trial.width), most)
        count -= count % min(trial.width, count)
        run, members = self._compile(trial.peer, trial.width, count), self._members(count)
        # A tolerance chosen on a smaller sample may fall just short on this one.
        for tighter in range(4 if trial.qualifies else 1):
            tol = trial.tol / _HALF_DECADE**tighter
            seconds, points = timed(run, members, tol)
            accuracy = self.judge.share(self.judge.accurate(points))
            if accuracy >= QUALIFYING:
                break
        seconds = min(seconds, best_time(run, members, tol, calls=2, budget=1.5)[0])
        return trial._replace(tol=tol, rate=count / seconds, accuracy=accuracy)

    def copy_rate(self):
        """Data sets a second that one ``device_put`` moves, which the peers are not charged for."""
        count = min(size(self.data), max(_CHUNK_BYTES // self.each, 1))
        return count / best_time(self._members, count)[0]

    def compile_plain(self):
        """The seconds that ``vmap(jaxopt.LBFGS)`` takes to compile, and the executable."""
        return timed(self._compile, "jaxopt L-BFGS", self.plain, self.plain)

    def time_plain(self, run):
        return self._trial("jaxopt L-BFGS", self.plain, run, self.plain, JAXOPT_DEFAULT_TOL)

    def gradient_rate(self, repeats=20):
        def descend(member):
            def step(_, u):  # each gradient depends on the last, so none can be optimised away
                return u - 1e-30 * jax.grad(self.density.loss)(u, member)

            return jax.lax.fori_loop(0, repeats, step, self.density.start)

        def rate(width):
            members = self._members(max(width, self.judge.count // width * width))
            run = compiled(lambda members: mapped(descend, members, width), members)
            return repeats * size(members) / best_time(run, members, budget=0.3)[0]

        return max(map(rate, self.widths))
