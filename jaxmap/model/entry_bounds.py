"""The range of each declared entry, as its parameter's support gives it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jaxmap.model.bounds import get_bounds
from jaxmap.model.model import Site, Values
from jaxmap.model.objective import Objective
from jaxmap.model.supports import chart_for
from jaxmap.tracing.dependence import Dependence, flag_leading_inputs


class _Range(NamedTuple):
    lower: tuple[float, float]  # on the diagonal of a matrix, and elsewhere
    upper: float


_RANGES = {
    type(support): limits
    for supports, limits in (
        ((constraints.circular,), _Range((-np.pi, -np.pi), np.pi)),
        ((constraints.simplex,), _Range((0.0, 0.0), 1.0)),
        ((constraints.positive_ordered_vector,), _Range((0.0, 0.0), np.inf)),
        ((constraints.corr_matrix, constraints.corr_cholesky), _Range((0.0, -1.0), 1.0)),
        (
            (
                constraints.positive_definite,
                constraints.positive_semidefinite,
                constraints.lower_cholesky,
                constraints.softplus_lower_cholesky,
                constraints.scaled_unit_lower_cholesky,
            ),
            _Range((0.0, -np.inf), np.inf),
        ),
    )
    for support in supports
}


def get_base_support(site: Site) -> constraints.Constraint:
    support = site.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


class EntryBounds:
    """Bounds for the entries of one objective. ``example`` has the shapes of its data.

    Attributes:
        is_constant: by side and entry, whether the bound is the same for all parameter values.
        is_elementwise: by entry, whether its support is an interval with constant bounds.
    """

    def __init__(self, objective: Objective, example: Values) -> None:
        self.objective = objective
        layout = objective.entries
        self.is_constant = np.ones((2, layout.size), bool)
        self.is_elementwise = np.zeros(layout.size, bool)
        traced = jax.make_jaxpr(self._compute_by_site)(np.zeros(layout.size), example)
        flags = iter(Dependence().run(traced, flag_leading_inputs(traced, 1)))
        for span in layout.spans().values():
            self.is_constant[:, span] = [[not next(flags)], [not next(flags)]]
        self.is_elementwise &= self.is_constant.all(0)

    def _compute_by_site(self, entries: jax.Array, data: Values) -> list[tuple[jax.Array, ...]]:
        params, sites = self.objective.params(entries), {}

        def supply(site: Site) -> jax.Array:
            sites[site.name] = site
            return params[site.name]

        self.objective.run(supply, data)
        spans = self.objective.entries.spans()
        for name, site in sites.items():
            self.is_elementwise[spans[name]] = get_base_support(site).event_dim == 0
        return [_compute_site_bounds(sites[name]) for name in spans]

    def compute(self, entries: jax.Array, data: Values) -> jax.Array:
        """The bounds by side and entry, with the other parameters at ``entries``."""
        by_site = self._compute_by_site(entries, data)
        return jnp.concatenate([jnp.stack(pair) for pair in by_site], 1)


def _compute_site_bounds(site: Site) -> tuple[jax.Array, ...]:
    support = get_base_support(site)
    if limits := _RANGES.get(type(support)):
        is_diagonal = np.eye(site.shape[-1], dtype=bool) if support.event_dim == 2 else True
        bounds = np.where(is_diagonal, *limits.lower), limits.upper
    elif hasattr(support, "lower_bound") or hasattr(support, "upper_bound"):
        bounds = get_bounds(support)
    elif (chart := chart_for(site)).is_elementwise:  # the affine image of its box
        origin, unit = (
            chart.place(jnp.full(chart.lower.shape, at), True).value for at in (0.0, 1.0)
        )
        slope = (unit - origin).ravel()
        ends = origin.ravel() + slope * np.stack([chart.lower, chart.upper])
        return ends.min(0), ends.max(0)
    else:
        bounds = -np.inf, np.inf
    return tuple(jnp.broadcast_to(jnp.asarray(b, float), site.shape).ravel() for b in bounds)
