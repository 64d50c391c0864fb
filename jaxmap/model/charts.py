"""Each support as the image of a box, so that every edge is a bound on a single coordinate.

A box coordinate is real, lies in [0, inf) or lies in [0, 1]. NumPyro's bijections push edges out
to infinity, where no search can reach them; these charts keep them in reach.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

_EDGE_ULPS = 4
_MAX_STRETCH = 1e15  # past this, a coordinate is within rounding of an edge that is not there


class Placed(NamedTuple):
    value: jax.Array
    # The least distance from an edge, in box units, that rounding lets the value keep.
    resolution: Any = 0.0
    # Added to the loss by charts with a spare coordinate, to fix it. It is zero at any mode.
    gauge: Any = 0.0


class Chart:
    """The map from a flat piece of the box to one parameter. This base is the real line."""

    is_elementwise = True  # each entry is an affine function of its own coordinate
    is_full_rank = True  # the entries are all free, as those of a simplex are not
    is_discrete = False

    def __init__(self, shape: tuple[int, ...], owner: np.ndarray | None = None) -> None:
        self.shape = shape
        # The entry of the parameter that each coordinate is named after.
        self.owner = np.arange(math.prod(shape)) if owner is None else owner
        self.lower = np.full(self.owner.size, -np.inf)
        self.upper = np.full(self.owner.size, np.inf)

    @property
    def default(self) -> np.ndarray:
        return np.where(np.isfinite(self.upper), 0.5, np.where(np.isfinite(self.lower), 1.0, 0.0))

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        """The parameter at ``x``, held just inside its edges unless ``exact``.

        NumPyro gives many densities as -inf or NaN on an edge where their limit is finite.
        """
        return Placed(x.reshape(self.shape))

    def locate(self, value: jax.Array) -> jax.Array:
        """The inverse of ``place``."""
        return value.ravel()


def _margin(edge: Any) -> jax.Array:
    edge = jax.lax.stop_gradient(jnp.asarray(edge, float))
    return _EDGE_ULPS * jnp.finfo(edge.dtype).eps * jnp.abs(edge)


def _nudged(value: jax.Array, target: jax.Array) -> jax.Array:
    """The value of ``target`` with the derivatives of ``value``."""
    return value + jax.lax.stop_gradient(target - value)


class BoundedChart(Chart):
    def __init__(self, shape: tuple[int, ...], low: Any, high: Any) -> None:
        super().__init__(shape)
        self.has_low, self.has_high = _is_finite(low, shape), _is_finite(high, shape)
        self.low, self.high = low, high
        self.two_sided = self.has_low & self.has_high
        self.lower[(self.has_low | self.has_high).ravel()] = 0.0
        self.upper[self.two_sided.ravel()] = 1.0
        self.is_plain_positive = (
            not self.has_high.any() and not isinstance(low, jax.core.Tracer) and not np.any(low)
        )

    def _affine(self) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        low = jnp.where(self.has_low, self.low, 0.0).astype(float)
        high = jnp.where(self.has_high, self.high, 0.0).astype(float)
        width = jnp.where(high > low, high - low, jnp.nan)
        slope = jnp.where(self.two_sided, width, np.where(self.has_high, -1.0, 1.0))
        return low, high, jnp.where(self.has_low, low, high), slope

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        x = x.reshape(self.shape)
        if self.is_plain_positive:
            return Placed(x)
        low, high, origin, slope = self._affine()
        value = origin + slope * x
        if exact:
            value = _nudged(value, jnp.where(jnp.abs(value) < _margin(origin), 0.0, value))
            return Placed(jnp.where(self.two_sided & (x == 1), high, value))
        floor = jnp.where(self.has_low, low + _margin(low), -jnp.inf)
        ceiling = jnp.where(self.has_high, high - _margin(high), jnp.inf)
        nearest = jnp.where(self.two_sided & (x > 0.5), high, origin)
        inside = _nudged(value, jnp.clip(value, floor, ceiling))
        return Placed(inside, (_margin(nearest) / jnp.abs(slope)).ravel())

    def locate(self, value: jax.Array) -> jax.Array:
        _, _, origin, slope = self._affine()
        return ((value - origin) / slope).ravel()


class PossiblyOpenChart(BoundedChart):
    """Bounds that are infinite in some data sets, for which all must still share one box.

    A missing edge is stretched out to infinity. With finite bounds this is ``BoundedChart``.
    """

    def __init__(self, shape: tuple[int, ...], low: Any, high: Any) -> None:
        super().__init__(shape, low, high)
        self.lacks_low, self.lacks_high = (
            self.has_low & jnp.isinf(low),
            self.has_high & jnp.isinf(high),
        )
        self.is_open = self.lacks_low | self.lacks_high
        self.origin = jnp.where(jnp.isinf(low), jnp.where(jnp.isinf(high), 0.0, high), low)
        self.low, self.high = jnp.where(self.is_open, 0.0, low), jnp.where(self.is_open, 1.0, high)

    def _get_weights(self) -> tuple[jax.Array, jax.Array]:
        """The weights of the odds and of their reciprocal, whose difference is the stretch."""
        return jnp.where(self.two_sided, self.lacks_high, True), jnp.where(
            self.two_sided, self.lacks_low, True
        )

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        closed = super().place(x, exact)
        x = jnp.where(self.is_open, x.reshape(self.shape), 0.5)
        rest = jnp.where(self.two_sided, 1 - x, 1.0)
        rises, falls = self._get_weights()
        stretch = rises * x / jnp.where(rises, rest, 1.0) - falls * rest / jnp.where(falls, x, 1.0)
        value = self.origin + stretch
        if not exact:  # a remaining edge is approached as in a closed interval
            inside = jnp.where(rises, 1.0, -1.0) * jnp.maximum(
                jnp.abs(stretch), _margin(self.origin)
            )
            value = _nudged(value, jnp.where(rises & falls, value, self.origin + inside))
        return Placed(
            jnp.where(self.is_open, value, closed.value),
            jnp.where(jnp.broadcast_to(self.is_open, self.shape), _margin(self.origin), 0.0).ravel()
            + closed.resolution,
            jnp.where(jnp.any(jnp.abs(stretch) > _MAX_STRETCH), jnp.inf, 0.0),
        )

    def locate(self, value: jax.Array) -> jax.Array:
        stretch, (rises, falls) = value - self.origin, self._get_weights()
        odds = jnp.select(
            [rises & falls, rises], [jnp.exp(jnp.arcsinh(stretch / 2)), stretch], -1 / stretch
        )
        x = jnp.where(self.two_sided & (odds > 0), 1 / (1 + 1 / odds), odds)
        return jnp.where(self.is_open, x, super().locate(value).reshape(self.shape)).ravel()


def _is_finite(bound: Any, shape: tuple[int, ...]) -> np.ndarray:
    finite = True if isinstance(bound, jax.core.Tracer) else np.isfinite(np.asarray(bound))
    np.broadcast_to(np.empty(np.shape(bound), bool), shape)  # raises if the bound does not fit
    return np.broadcast_to(finite, shape)


class CircularChart(Chart):
    """An angle has no edge: the search runs on the real line and the value wraps."""

    is_elementwise = False

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        return Placed((x - 2 * np.pi * jnp.round(x / (2 * np.pi))).reshape(self.shape))


class SimplexChart(Chart):
    """Weights divided by their sum. Unlike stick breaking, this treats every face alike."""

    is_elementwise = is_full_rank = False

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.lower[:] = 0.0

    @property
    def default(self) -> np.ndarray:
        return np.full(self.owner.size, 1 / self.shape[-1])

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        weights = x.reshape(self.shape)
        total = weights.sum(-1, keepdims=True)
        value = weights / total
        if not exact:  # at a vertex, a model may take the logarithm of one minus the entry
            value = _nudged(value, jnp.minimum(value, 1 - _margin(1.0)))
        return Placed(value, gauge=0.5 * jnp.sum(jnp.log(total) ** 2))


class OrderedChart(Chart):
    """The first entry, then the gaps."""

    is_elementwise = False

    def __init__(self, shape: tuple[int, ...], positive: bool) -> None:
        super().__init__(shape)
        self.lower.reshape(shape)[..., 0 if positive else 1 :] = 0.0

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        steps = x.reshape(self.shape)
        if exact:  # a parallel cumulative sum need not give tied entries the same rounding
            _, sums = jax.lax.scan(lambda a, b: (a + b, a + b), steps.T[0] * 0, steps.T)
            return Placed(sums.T)
        least = _margin(jnp.cumsum(jnp.abs(steps), -1)).ravel()
        apart = jnp.where(np.isfinite(self.lower), jnp.maximum(x, least), x)
        return Placed(jnp.cumsum(_nudged(x, apart).reshape(self.shape), -1), least)

    def locate(self, value: jax.Array) -> jax.Array:
        return jnp.diff(value, axis=-1, prepend=0.0).ravel()


class TriangularChart(Chart):
    """A Cholesky factor, with rows scaled to unit length for a correlation, or its square."""

    is_elementwise = is_full_rank = False

    def __init__(self, shape: tuple[int, ...], unit_rows: bool, squared: bool) -> None:
        if shape[-1] != shape[-2]:
            raise ValueError("the last two axes must be equal")
        super().__init__(shape, np.flatnonzero(np.tril(np.ones(shape))))
        self.unit_rows, self.squared = unit_rows, squared
        self.eye = np.broadcast_to(np.eye(shape[-1]), shape)
        self.lower[self.eye.ravel()[self.owner] == 1] = 0.0

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        factor = jnp.zeros(math.prod(self.shape)).at[self.owner].set(x).reshape(self.shape)
        resolution: Any = 0.0
        gauge: Any = 0.0
        if self.squared and not exact:  # below this, the square could not be factored again
            least = jnp.sqrt(16 * _margin(jnp.sum(factor**2, -1, keepdims=True))) * self.eye
            factor = _nudged(factor, jnp.where(self.eye, jnp.maximum(factor, least), factor))
            resolution = least.ravel()[self.owner]
        if self.unit_rows:
            length = jnp.sqrt(jnp.sum(factor**2, -1, keepdims=True))
            factor, gauge = factor / length, 0.5 * jnp.sum(jnp.log(length) ** 2)
        if not self.squared:
            return Placed(factor, resolution, gauge)
        square = factor @ jnp.swapaxes(factor, -1, -2)
        square = (square + jnp.swapaxes(square, -1, -2)) / 2
        value = jnp.where(self.eye, 1.0, square) if self.unit_rows else square
        return Placed(value, resolution, gauge)

    def locate(self, value: jax.Array) -> jax.Array:
        return (jnp.linalg.cholesky(value) if self.squared else value).ravel()[self.owner]


class BijectedChart(Chart):
    """Any other support that NumPyro has a bijection for, such as vectors that sum to zero."""

    is_elementwise = is_full_rank = False

    def __init__(self, shape: tuple[int, ...], support: constraints.Constraint) -> None:
        self.transform = biject_to(support)
        self.free_shape = tuple(self.transform.inverse_shape(shape))
        super().__init__(shape, np.arange(math.prod(self.free_shape)))

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        return Placed(self.transform(x.reshape(self.free_shape)))

    def locate(self, value: jax.Array) -> jax.Array:
        return self.transform.inv(value).ravel()


class IntegerRange(Chart):
    """Whole numbers from ``low`` to ``high``. The search holds them fixed and enumerates them."""

    is_elementwise = False
    is_discrete = True

    def __init__(self, shape: tuple[int, ...], low: Any, high: Any) -> None:
        super().__init__(shape)
        low, high = (jnp.broadcast_to(end, shape).astype(float) for end in (low, high))
        self.low, self.high = jnp.ceil(low), jnp.floor(high)

    def place(self, x: jax.Array, exact: bool = False) -> Placed:
        value = jax.lax.stop_gradient(x).reshape(self.shape)
        inside = jnp.clip(value, self.low, self.high)
        is_possible = jnp.all((self.low <= value) & (value <= self.high))  # a range may be empty
        return Placed(inside.astype(int), gauge=jnp.where(is_possible, 0.0, jnp.inf))
