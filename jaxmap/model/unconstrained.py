"""The posterior on the whole real line, through NumPyro's bijections and with their Jacobians."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from jaxmap.model.layout import Entries
from jaxmap.model.model import Run, Site, Values
from jaxmap.model.objective import INSIDE, Objective
from jaxmap.model.rounding import cancellation
from jaxmap.tracing.evaluation import prune_function


class Unconstrained:
    """A problem for the solver, and the potential that a sampler needs."""

    has_kinks = False

    def __init__(self, objective: Objective, example: Values) -> None:
        self.objective = objective
        self.work = objective.work
        shapes: dict[str, tuple[int, ...]] = {}

        def note(site: Site) -> jax.Array:
            bijection = biject_to(site.support)
            shapes[site.name] = tuple(bijection.inverse_shape(site.shape))
            return bijection(jnp.zeros(shapes[site.name]))

        jax.eval_shape(lambda data: objective.run(note, data).params.copy(), example)
        self.free = Entries(shapes)
        self.size = sum(map(math.prod, shapes.values()))
        self.lower, self.upper = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        self.loss = objective.prepared(self._loss)
        self.declare, self.locate = prune_function(self._declare), prune_function(self._locate)

    def _run(self, x: jax.Array, data: Values) -> tuple[Run, Any]:
        free, log_jacobians = self.free.split(x), {}

        def supply(site: Site) -> jax.Array:
            bijection = biject_to(site.support)
            value = bijection(free[site.name])
            log_jacobians[site.name] = jnp.sum(
                bijection.log_abs_det_jacobian(free[site.name], value)
            )
            return value

        return self.objective.run(supply, data), sum(log_jacobians.values())

    def _loss(self, x: jax.Array, data: Values) -> jax.Array:
        run, log_jacobian = self._run(x, data)
        return -self.objective.log_joint(run, data) - log_jacobian

    def cancellation(self, x: jax.Array, data: Values) -> jax.Array:
        return cancellation(self.loss, x, data)

    def _declare(self, x: jax.Array, data: Values) -> jax.Array:
        return jnp.concatenate([value.ravel() for value in self._run(x, data)[0].params.values()])

    def _locate(self, entries: jax.Array, data: Values) -> jax.Array:
        """The inverse of ``declare``. Entries that are NaN or on an edge take default values."""
        inside = self.objective.declare(
            self.objective.locate(entries, False, INSIDE, data)[0], data
        )
        wanted, points = self.objective.entries.split(inside), {}

        def supply(site: Site) -> jax.Array:
            points[site.name] = biject_to(site.support).inv(wanted[site.name]).ravel()
            return wanted[site.name]

        self.objective.run(supply, data)
        return jnp.nan_to_num(jnp.concatenate(list(points.values())), posinf=0.0, neginf=0.0)

    def kinks(self, x: jax.Array, data: Values) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(0, int), jnp.zeros(0)

    def resolution(self, x: jax.Array, data: Values) -> jax.Array:
        return jnp.zeros(self.size)
