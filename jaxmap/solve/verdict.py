"""Whether a point is a strict local minimum, judged apart from the search that found it.

1. The exact curvature on the free coordinates is positive definite.
2. The Newton decrement, which is the distance to the minimum in sd, is within the tolerance.
3. The loss really is that quadratic: at a probe many times farther off than the minimum, along
   every axis at once, the gradient is what the curvature predicts. A tail that flattens out, or a
   curved ridge, passes the first two tests and fails this one.
4. Every coordinate on an edge or a kink has uphill slopes on the sides open to it. Where such a
   slope is zero, the curvature must be positive definite with that coordinate set free.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmap.solve.curvature import DenseCurvature, MatrixFreeCurvature, Solution, uneven_signs
from jaxmap.solve.view import Stops, View, steepest

_PROBE_RATIO = 16.0  # the probe's distance, as a multiple of the distance left
_PROBE_MISFIT = 0.25
_SINGULAR_SLOPE = 1e-4  # log density gained each time the gap to an edge shrinks by e

Curvature = DenseCurvature | MatrixFreeCurvature


class Verdict(NamedTuple):
    certified: Any
    loss: Any
    distance: Any
    surprise: Any  # the relative error of the gradient predicted at the probe
    widest: Any  # the largest sd along an axis of the frame
    entries: Any  # as declared; after a last Newton step where certified
    sd: Any  # of the entries; NaN for a large problem
    root: Any  # of their covariance; empty for a large problem
    gradient: Any  # this and the next three are in the frame
    curvature: Any  # the Hessian; for a large problem, the norms of its rows
    newton: Any
    weakest: Any  # for a large problem, a direction of negative or no curvature, or zeros
    pinned: Any  # on a stop: -1 a lower edge, 1 an upper edge, 2 a kink
    firm: Any  # pinned by a slope that is clearly not zero
    singular: Any  # on an edge toward which the loss falls without limit
    landing: Any  # the stop that a coordinate is converging on, or NaN
    kinked: Any


def examine(view: View, u: jax.Array, tol: Any, columns_at_once: int) -> Verdict:
    stops, precision = view.stops(u), view.box.precision
    (loss, right), product = jax.linearize(view.slope, view.beside(u, stops, 1.0))

    curvature: Curvature = (
        DenseCurvature(
            _each(lambda axis: product(axis)[1], view.frame.T, columns_at_once),
            precision.least_pivot,
        )
        if view.frame.ndim == 2
        else MatrixFreeCurvature(lambda z: product(view.move(z))[1], u.size)
    )
    left = right
    on_edge = stops.low | stops.high
    stiffness = curvature.stiffness(~(view.held | on_edge | stops.kink))
    sides = jnp.sign(uneven_signs(u.size, seed=1))
    at_kinks = stops
    if view.has_kinks:
        left = jnp.where(stops.kink, view.slope(view.beside(u, stops, -1.0))[1], right)
        stops = stops._replace(
            kink=stops.kink & (jnp.abs(right - left) > precision.slack * stiffness)
        )
    pinned = (on_edge | stops.kink) & ~view.held
    free = ~(pinned | view.held)

    solution = curvature.solve(free, right)
    step = solution.step
    distance = jnp.sqrt(jnp.abs(jnp.sum(jnp.where(free, right * step, 0.0))))
    certified = solution.definite & (distance <= tol) & jnp.isfinite(loss)

    radius = jnp.maximum(_PROBE_RATIO * distance, precision.least_probe)
    offset = step + radius * solution.probe
    probe = u + view.move(offset)
    if view.projected:
        below, above = view.neighbours(u)
        target = u + view.own_scale * offset
        end = jnp.clip(target, u + 0.9 * (below - u), u + 0.9 * (above - u))
        probe, offset = view.land(u, offset, target, jnp.where(free, end, u))
    probe_loss, found = view.slope(view.beside(probe, at_kinks, sides))
    misfit = found - jnp.where(sides > 0, right, left) - curvature.times(offset)
    surprise = jnp.max(jnp.abs(solution.whiten(misfit))) / radius
    certified &= (surprise <= _PROBE_MISFIT) & jnp.isfinite(probe_loss)

    firm = singular = jnp.zeros(u.size, bool)
    landing = jnp.full(u.size, jnp.nan)
    if view.projected:
        shift = jnp.where(solution.definite, curvature.times(step), 0.0)
        uphill = jnp.minimum(
            jnp.where(stops.high, jnp.inf, right + shift),
            jnp.where(stops.low, jnp.inf, -left - shift),
        )
        firm = pinned & (
            uphill > jnp.maximum(precision.slack, jnp.minimum(distance, tol)) * stiffness
        )
        firm |= pinned & (uphill > 0) & ~jnp.isfinite(stiffness + distance)
        singular = pinned & on_edge & _is_singular(view, u, uphill, curvature.diagonal)
        landing = jnp.where(free, _landing(view, u, step, stiffness), jnp.nan)
        weak = pinned & ~firm
        certified &= jnp.all(~weak | (uphill >= -precision.slack * stiffness))
        certified &= curvature.is_definite(free | weak, 30 * distance, weak.any())
        certified &= ~singular.any() & jnp.isnan(landing).all()
        # One-sided slopes prove nothing if a kink's slope depends on the sides that others take.
        separate = jnp.abs(misfit) <= radius * stiffness + 1e-3 * jnp.abs(right - left)
        certified &= jnp.all(separate | ~stops.kink | view.held)

    end = u + view.move(jnp.where(certified, step, 0.0))
    entries, root = _report(view, end, stops, solution, columns_at_once)
    return Verdict(
        certified=certified,
        loss=loss - jnp.where(certified, distance**2 / 2, 0.0),
        distance=distance,
        surprise=surprise,
        widest=solution.widest,
        entries=entries,
        sd=jnp.sqrt(jnp.sum(root**2, 1)) if root.size else jnp.full(entries.size, jnp.nan),
        root=root,
        gradient=steepest(right, left, stops),
        curvature=curvature.summary,
        newton=step,
        weakest=jnp.zeros(0) if solution.weakest is None else solution.weakest,
        pinned=jnp.where(pinned, jnp.where(stops.kink, 2, jnp.where(stops.low, -1, 1)), 0),
        firm=firm,
        singular=singular,
        landing=landing,
        kinked=view.kinked(),
    )


def _each(function: Any, vectors: jax.Array, at_once: int) -> jax.Array:
    if at_once >= len(vectors):
        return jax.vmap(function)(vectors)
    return jax.lax.map(function, vectors, batch_size=at_once if at_once > 1 else None)


def _is_singular(view: View, u: jax.Array, uphill: jax.Array, diagonal: jax.Array) -> jax.Array:
    """Whether the slope at an edge is that of a logarithm or worse, rather than finite."""
    resolution = view.problem.resolution(view.box.to_box(u, view.linear), view.data)
    gap = jnp.maximum(jnp.minimum(u, jnp.abs(1 - u)), resolution) / view.own_scale
    return (gap * uphill > _SINGULAR_SLOPE) & ~(gap * jnp.abs(diagonal) < 0.1 * uphill)


def _landing(view: View, u: jax.Array, step: jax.Array, stiffness: jax.Array) -> jax.Array:
    """The stop that each coordinate is about to reach, or cannot be told apart from."""
    below, above = view.neighbours(u)
    move = view.own_scale * step
    close = 0.1 * view.box.precision.slack * view.own_scale / stiffness
    close = jnp.where(jnp.isfinite(close), close, 0.0)
    falls = u - below <= jnp.maximum(-5 * move, close - move)
    rises = above - u <= jnp.maximum(5 * move, close + move)
    stop = jnp.where(falls, below, jnp.where(rises, above, jnp.nan))
    return jnp.where(jnp.isfinite(stop), stop, jnp.nan)


def _report(
    view: View, u: jax.Array, stops: Stops, solution: Solution, at_once: int
) -> tuple[Any, Any]:
    declare = partial(view.declare, stops=stops)
    if solution.root is None:
        entries = declare(u)
        return entries, jnp.zeros((entries.size, 0))
    entries, carry = jax.linearize(declare, u)
    return entries, _each(lambda z: carry(view.move(z)), solution.root.T, at_once).T
