"""The normal distribution that matches each density at its mode in unconstrained coordinates."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from jaxmap.batch import chunks
from jaxmap.batch.lanes import map_points
from jaxmap.fitting import afterwards
from jaxmap.fitting.compiled import Bound, abstract
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import CODE, Part
from jaxmap.fitting.refit import refit
from jaxmap.fitting.results import Fits
from jaxmap.fitting.status import Status
from jaxmap.marginal.objective import Marginal
from jaxmap.model.entry_bounds import EntryBounds
from jaxmap.model.model import Values
from jaxmap.model.program import TRACING
from jaxmap.model.snapshot import cached
from jaxmap.model.unconstrained import Unconstrained

# Draws go to a compiled program in tiles of one size, so that any number of them needs one compile.
_MAX_TILE_DRAWS = 256
_MAX_TILE_VALUES = 1 << 16


def unconstrained_fits(fits: Fits, purpose: str) -> Fits:
    """The modes of the joint posterior in unconstrained coordinates, whatever was fitted."""
    return refit(fits, purpose, coordinates="unconstrained", prior=True, marginalize=())


def get_entry_bounds(bound: Bound) -> EntryBounds:
    def create() -> EntryBounds:
        with jax.enable_x64():
            return EntryBounds(bound.objective, abstract(bound.stack.one(0)))

    return cached(bound.objective.model, (EntryBounds, bound.objective), create)


def generate_normal_points(count: int, size: int, seed: int) -> np.ndarray:
    """Standard normal points from a scrambled Sobol sequence.

    All fits share them, so their sampling error would not average out over a batch. It is far
    smaller for these than for independent draws.
    """
    bits = 32
    sobol = qmc.Sobol(size, bits=bits, rng=seed)
    # SciPy warns unless the first request is a power of two.
    uniform = np.concatenate([sobol.random(1), sobol.random(count - 1)])
    return ndtri(uniform + math.ldexp(0.5, -bits))


class Space:
    """Functions of one data set's posterior on the real line. Each is compiled at its first use."""

    def __init__(self, bound: Bound) -> None:
        with TRACING, jax.enable_x64():
            self.problem = Unconstrained(bound.objective, abstract(bound.stack.one(0)))
        self.size = self.problem.size

    @staticmethod
    def of(bound: Bound) -> Space:
        return cached(bound.objective.model, (Space, bound.objective), lambda: Space(bound))

    def carry(self, entries: jax.Array, root: jax.Array, data: Values) -> tuple[jax.Array, ...]:
        """A point and a root of a covariance, from the declared entries to this space."""
        centre, linear = jax.linearize(lambda e: self.problem.locate(e, data), entries)
        return centre, jax.vmap(linear, 1, 1)(root)

    def declare_all(self, points: jax.Array, data: Values) -> jax.Array:
        return jax.vmap(self.problem.declare, (0, None))(points, data)

    def losses(self, points: jax.Array, data: Values) -> jax.Array:
        return map_points(lambda u: self.problem.loss(u, data), points, self.problem.work)


class Gaussians:
    """For the rows of a part that was fitted in unconstrained coordinates, or without a prior.

    Each covers every parameter, marginalized ones too, so ``bound`` has the joint density.
    """

    ok: np.ndarray
    centre: np.ndarray
    root: np.ndarray

    def __init__(self, part: Part, purpose: str, dense: bool = True) -> None:
        self.part, rows = part, part.rows
        self.bound = afterwards.attached(part, purpose)
        objective = self.bound.objective
        if isinstance(objective, Marginal):
            joint = Options("unconstrained", objective.keeps_priors)
            self.bound = Bound.of(objective.model, self.bound.stack, joint)
        self.space = Space.of(self.bound)
        spans = self.space.problem.free.spans()
        self.maximised = np.r_[*(spans[name] for name in objective.spans)]  # not marginalized
        self.ok = (rows.status == CODE[Status.CONVERGED]) & ~rows.pinned.any(1)
        size = self.space.size
        carried = np.zeros((len(rows), part.entries.size, 0))
        if dense:
            carried = np.nan_to_num(afterwards.covariance_roots(part))
        self.centre, carried = self.bound.map(self.space.carry, rows.member, rows.mode, carried)
        if carried.shape[-1] < size:
            self.root = np.tile(
                np.eye(size) if dense else np.ones(size), (len(rows), 1, 1)[: 2 + dense]
            )
            return
        root = _triangularize(np.nan_to_num(carried))
        self.ok &= np.all(np.einsum("mii->mi", root) != 0, 1)
        self.root = np.where(self.ok[:, None, None], root, np.eye(size))

    def compute_marginal_roots(self, rows: np.ndarray | slice) -> np.ndarray:
        """Triangular roots of the covariances of the ``maximised`` coordinates."""
        return _triangularize(self.root[rows][:, self.maximised])

    def compute_log_volume(self) -> np.ndarray:
        """The log of each normal's normalising constant, over the parameters not marginalized."""
        diagonal = np.einsum("mii->mi", self.compute_marginal_roots(slice(None)))
        return np.log(np.abs(diagonal) * np.sqrt(2 * np.pi)).sum(1)

    def points(self, rows: np.ndarray, normal: np.ndarray) -> np.ndarray:
        return self.centre[rows, None] + normal @ self.root[rows].transpose(0, 2, 1)

    def map(self, function: Callable[..., Any], rows: np.ndarray, *inputs: np.ndarray) -> Any:
        return self.bound.map(function, self.part.rows.member[rows], *inputs)

    def declare(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The declared entries at ``points[row, draw]``."""
        return self.map_draws(self.space.declare_all, rows, points)

    def compute_log_densities(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The joint log density, with the Jacobian, at ``points[row, draw]``."""
        return -self.map_draws(self.space.losses, rows, points)

    def map_draws(
        self, function: Callable[..., jax.Array], rows: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        """``function(points, data)`` for ``points[row, draw]``, a tile of draws at a time."""
        stack, (row_count, draw_count, size) = self.bound.stack, points.shape
        tile_size = min(chunks.power_of_two(_MAX_TILE_VALUES // size), _MAX_TILE_DRAWS)

        def create_map() -> chunks.RowMap:
            data_size = chunks.size_of(stack.take(np.zeros(1, int)))
            values_per_tile = tile_size * (size + self.part.entries.size) + data_size
            shape = chunks.chunk_shape(values_per_tile, 1, _MAX_TILE_DRAWS)
            return chunks.RowMap(function, shape, self.bound.engine.style)

        tile_count = -(-draw_count // tile_size)
        tiles = np.zeros((row_count, tile_count * tile_size, size))
        tiles[:, :draw_count] = points
        members = self.part.rows.member[rows].repeat(tile_count)
        with TRACING, jax.enable_x64():
            row_map = cached(self.bound.objective.model, (chunks.RowMap, function), create_map)
            results = row_map(stack, members, tiles.reshape(-1, tile_size, size))
        return results.reshape(row_count, -1, *results.shape[2:])[:, :draw_count]


def _triangularize(roots: np.ndarray) -> np.ndarray:
    """QR, unlike Cholesky on the product, does not square the condition number."""
    return np.linalg.qr(roots.transpose(0, 2, 1), mode="r").transpose(0, 2, 1)
