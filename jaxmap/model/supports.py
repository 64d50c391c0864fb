"""The chart for each of NumPyro's constraints."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jaxmap.errors import ModelError
from jaxmap.model.bounds import BOUNDED, ExtendedInterval, get_bounds
from jaxmap.model.charts import (
    BijectedChart,
    BoundedChart,
    Chart,
    CircularChart,
    IntegerRange,
    OrderedChart,
    Placed,
    PossiblyOpenChart,
    SimplexChart,
    TriangularChart,
)
from jaxmap.model.model import Site


class _Concatenated(Chart):
    """``constraints.cat``: the charts of its slices, end to end."""

    def __init__(self, shape: tuple[int, ...], support: Any) -> None:
        self.axis, self.cuts = support.dim, np.cumsum(support.lengths)[:-1]
        if not -len(shape) <= self.axis < len(shape) or shape[self.axis] != sum(support.lengths):
            raise ValueError(f"axis {self.axis} must have length {sum(support.lengths)}")
        entries = np.split(np.arange(math.prod(shape)).reshape(shape), self.cuts, self.axis)
        self.parts = [_chart(c, e.shape) for c, e in zip(support.cseq, entries, strict=True)]
        owners = [e.ravel()[part.owner] for e, part in zip(entries, self.parts, strict=True)]
        super().__init__(shape, np.concatenate(owners))
        self.lower = np.concatenate([part.lower for part in self.parts])
        self.upper = np.concatenate([part.upper for part in self.parts])
        self.is_elementwise = all(part.is_elementwise for part in self.parts)
        self.is_full_rank = all(part.is_full_rank for part in self.parts)

    @property
    def default(self) -> np.ndarray:
        return np.concatenate([part.default for part in self.parts])

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        sizes = [part.owner.size for part in self.parts]
        pieces = jnp.split(x, np.cumsum(sizes)[:-1])
        placed = [part.place(piece, exact) for part, piece in zip(self.parts, pieces, strict=True)]
        values, resolutions, gauges = zip(*placed, strict=True)
        resolution = jnp.concatenate(list(map(jnp.broadcast_to, resolutions, sizes, strict=True)))
        return Placed(jnp.concatenate(values, self.axis), resolution, sum(gauges))

    def locate(self, value: jax.Array) -> jax.Array:
        slices = zip(self.parts, jnp.split(value, self.cuts, self.axis), strict=True)
        return jnp.concatenate([part.locate(piece) for part, piece in slices])


def chart_for(site: Site) -> Chart:
    support = site.support
    if len(site.shape) < support.event_dim:
        example = "(3,)" if support.event_dim == 1 else "(3, 3)"
        raise ModelError(
            f"{site.name!r} has the support {support}, which needs a shape such as {example}; "
            f"it was given {site.shape}."
        )
    try:
        return _chart(support, site.shape)
    except NotImplementedError:
        problem = (
            "is discrete with no finite range, so it can be neither differentiated nor "
            "enumerated. Bound it, as with constraints.integer_interval or dist.DiscreteUniform"
            if support.is_discrete
            else "has no chart in jaxmap. Build it from parameters with other supports"
        )
        raise ModelError(f"The support of {site.name!r}, {support}, {problem}.") from None
    except ValueError as error:
        raise ModelError(
            f"The shape {site.shape} of {site.name!r} does not fit its support: {error}"
        ) from error


def anywhere(site: Site) -> jax.Array:
    """Some value inside the site's support."""
    chart = chart_for(site)
    return chart.place(jnp.asarray(chart.default)).value


def _chart(support: Any, shape: tuple[int, ...]) -> Chart:
    def is_a(*kinds: constraints.Constraint) -> bool:
        return type(support) in map(type, kinds)

    if isinstance(support, constraints.independent):
        return _chart(support.base_constraint, shape)
    if is_a(constraints.real):
        return Chart(shape)
    if is_a(constraints.circular):
        return CircularChart(shape)
    if isinstance(support, BOUNDED | ExtendedInterval):
        bounds = get_bounds(support)
        is_traced = any(isinstance(bound, jax.core.Tracer) for bound in bounds)
        may_be_open = is_traced and isinstance(support, ExtendedInterval)
        return (PossiblyOpenChart if may_be_open else BoundedChart)(shape, *bounds)
    if isinstance(support, constraints.cat) and not support.is_discrete:
        return _Concatenated(shape, support)
    if is_a(constraints.simplex):
        return SimplexChart(shape)
    if is_a(constraints.ordered_vector, constraints.positive_ordered_vector):
        return OrderedChart(shape, positive=is_a(constraints.positive_ordered_vector))
    squares = constraints.positive_definite, constraints.positive_semidefinite
    factors = constraints.lower_cholesky, constraints.softplus_lower_cholesky
    if is_a(*squares, *factors, constraints.scaled_unit_lower_cholesky):
        return TriangularChart(shape, unit_rows=False, squared=is_a(*squares))
    if is_a(constraints.corr_matrix, constraints.corr_cholesky):
        return TriangularChart(shape, unit_rows=True, squared=is_a(constraints.corr_matrix))
    if is_a(constraints.boolean):
        return IntegerRange(shape, 0, 1)
    if isinstance(support, constraints.integer_interval):
        return IntegerRange(shape, support.lower_bound, support.upper_bound)
    if is_a(constraints.complex):
        raise NotImplementedError
    return BijectedChart(shape, support)
