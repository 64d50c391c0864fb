"""NumPyro's NUTS for many posteriors at once, each in coordinates that make it nearly round."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging

from jaxmap.batch import chunks, hardware
from jaxmap.batch.chunks import RowMap, Source
from jaxmap.batch.compiling import Style
from jaxmap.model.program import TRACING
from jaxmap.model.unconstrained import Unconstrained
from jaxmap.solve.view import times

_STEPS_PER_DRAW = 200  # on average; a chain that needs more, as on an improper posterior, gives up


class Stage(NamedTuple):
    """One run of each chain. These are traced, so every stage shares one executable."""

    warm_up: Any
    kept: Any
    thin: Any
    acceptance: Any


class Chains(NamedTuple):
    """By fit and chain. Draws that were not reached are NaN."""

    points: Any
    entries: Any
    divergences: Any
    step_size: Any


class Sampler:
    def __init__(self, problem: Unconstrained, draws: int, lanes: int, style: Style) -> None:
        self.problem, self.draws = problem, draws
        values = draws * (problem.size + problem.objective.entries.size) + problem.work
        shape = chunks.chunk_shape(values, lanes)
        if hardware.on_cpu():  # chains run long, so small chunks share the cores best
            shape = chunks.Shape(lanes, lanes)
        self._map = RowMap(self._chain, shape, style)

    def _chain(
        self, centre: Any, root: Any, start: Any, step_size: Any, seed: Any, plan: Any, data: Any
    ) -> Chains:
        stage = Stage._make([*plan[:3].astype(int), plan[3]])
        init, sample = hmc(lambda z: self.problem.loss(centre + times(root, z), data), algo="NUTS")
        key = jax.random.key(seed)
        state = init(start, 0, adapt_step_size=False, adapt_mass_matrix=False, rng_key=key)
        begin_tuning, tune = dual_averaging()
        total = stage.warm_up + stage.kept * stage.thin

        def unfinished(carry: tuple[Any, ...]) -> jax.Array:
            state, _, _, _, steps = carry
            return (state.i < total) & (steps < _STEPS_PER_DRAW * total)

        def transition(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, tuning, draws, divergences, steps = carry
            number, is_warm = state.i, state.i >= stage.warm_up
            log_size = jnp.where(
                number == 0, jnp.log(step_size), jnp.where(is_warm, tuning[1], tuning[0])
            )
            state = sample(
                state._replace(adapt_state=state.adapt_state._replace(step_size=jnp.exp(log_size)))
            )
            tuned = tune(stage.acceptance - state.accept_prob, tuning)
            tuning = jax.tree.map(lambda old, new: jnp.where(is_warm, old, new), tuning, tuned)
            slot = jnp.maximum(number - stage.warm_up, 0) // stage.thin
            draws = jax.lax.dynamic_update_index_in_dim(draws, state.z, slot, 0)
            return (
                state,
                tuning,
                draws,
                divergences + (is_warm & state.diverging),
                steps + state.num_steps,
            )

        draws = jnp.full((self.draws, start.size), jnp.nan)
        state, _, draws, divergences, _ = jax.lax.while_loop(
            unfinished, transition, (state, begin_tuning(jnp.log(step_size)), draws, 0, 0)
        )
        points = centre + (draws * root if root.ndim == 1 else draws @ root.T)
        entries = jax.vmap(self.problem.declare, (0, None))(points, data)
        entries = jnp.where(jnp.isnan(points[:, :1]), jnp.nan, entries)
        return Chains(points, entries, divergences, state.adapt_state.step_size)

    def __call__(
        self,
        source: Source,
        members: np.ndarray,
        centre: np.ndarray,
        root: np.ndarray,
        start: np.ndarray,
        step_size: np.ndarray,
        seeds: np.ndarray,
        stage: Stage,
    ) -> Chains:
        """``start``, ``step_size`` and ``seeds`` are by fit and chain; ``start`` is whitened."""
        count, chains = seeds.shape
        shared = (array.repeat(chains, 0) for array in (members, centre, root))
        own = start.reshape(count * chains, -1), step_size.ravel(), seeds.ravel()
        plan = np.tile(np.array(stage, float), (count * chains, 1))
        with TRACING, jax.enable_x64():
            found = self._map(source, *shared, *own, plan)
        return Chains(*(field.reshape(count, chains, *field.shape[1:]) for field in found))
