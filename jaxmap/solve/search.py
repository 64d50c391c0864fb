"""The search: projected L-BFGS as a step that costs exactly one gradient.

There is no inner line search, so lanes never wait for each other. A trial point is accepted or
rejected, and a rejection shortens the next try.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmap.solve import lbfgs
from jaxmap.solve.view import Stops, View, steepest

_ARMIJO = 1e-4
_MAX_LOG_STEP = 3.0  # a longer step in a log or logit can land where the gradient has vanished
_ROUNDING = 1e-3  # the loss may be this noisy, so smaller changes are judged by the slopes


class Goal(NamedTuple):
    start: Any
    lead: Any  # a first step to try, in the frame, or zeros
    budget: Any  # gradients
    stop: Any  # the estimated distance to the minimum, in sd, that is near enough
    leap: Any  # end one step past the last point evaluated; the verdict evaluates it anyway


class State(NamedTuple):
    u: jax.Array
    loss: jax.Array
    gradient: jax.Array
    trial: jax.Array
    step: jax.Array  # from u to trial, in the frame
    length: jax.Array  # the multiple of the direction that the step is
    leading: jax.Array
    history: lbfgs.History
    evals: jax.Array
    bent: jax.Array  # the loss curved downward somewhere on the path


def begin(goal: Goal) -> State:
    size = goal.start.size
    zero = jnp.zeros(size)
    return State(
        u=goal.start,
        loss=jnp.asarray(jnp.nan, float),
        gradient=zero,
        trial=goal.start,
        step=zero,
        length=jnp.ones(()),
        leading=jnp.any(goal.lead != 0),
        history=lbfgs.empty_history(min(max(size, 3), 8), size),
        evals=jnp.zeros((), int),
        bent=jnp.zeros((), bool),
    )


def advance(view: View, goal: Goal, state: State) -> tuple[State, jax.Array]:
    """Evaluate the trial point and choose the next. Returns the state and whether it is final."""
    stops, precision = view.stops(state.trial), view.box.precision
    loss, right, left = view.slopes(state.trial, stops)
    gradient = steepest(right, left, stops, precision.slack / 10) if view.projected else right
    gradient = jnp.where(view.held, 0.0, gradient)
    arriving = jnp.where(state.step > 0, left, right)
    resting = view.held | (view.linear & (state.step == 0))
    change = jnp.where(resting, 0.0, arriving - state.gradient)

    slope = jnp.sum(state.gradient * state.step)
    curvature = jnp.sum(change * state.step)
    fresh = state.evals == 0
    finite = jnp.isfinite(loss + jnp.sum(gradient))
    rise = loss - state.loss
    noise = precision.noise * jnp.abs(loss) + jnp.where(-slope < _ROUNDING, _ROUNDING, 0.0)
    descends = (rise < _ARMIJO * jnp.minimum(slope, 0.0)) | (
        (curvature <= -1.8 * slope) & (rise <= noise)
    )
    accept = finite & (fresh | descends)
    learned = accept & (curvature > 1e-10 * jnp.abs(slope))
    history = lbfgs.remember(state.history, state.step, change, learned)

    # Far from the mode, an exponential loss holds secant steps to a constant length.
    crawling = (slope < -30.0) & (curvature < -0.65 * slope)
    longer = jnp.where(learned, jnp.where(crawling, 2 * state.length, 1.0), 3 * state.length)
    parabola = jnp.clip(-slope / (2 * (rise - slope)), 0.02, 0.5)
    shorter = state.length * jnp.where(finite & (slope < 0), parabola, 0.2)
    length = jnp.where(fresh, 1.0, jnp.where(accept, longer, shorter))
    leading = state.leading & (fresh | (~accept & (shorter > 1e-3 * (state.evals > 6))))
    length = jnp.where(state.leading & ~leading, 1.0, length)

    u = jnp.where(accept, state.trial, state.u)
    gradient = jnp.where(accept, gradient, state.gradient)
    direction = _allowed(view, view.stops(u), gradient, lbfgs.direction(history, gradient))
    near = (-jnp.sum(gradient * direction) < goal.stop**2) & ~leading
    direction = jnp.where(leading, goal.lead, direction)
    length = jnp.minimum(length, _room(view, u, direction))
    trial, step = view.project(u, length * direction)

    loss = jnp.where(accept, loss, state.loss)
    evals = state.evals + 1
    stuck = jnp.all(trial == u) & ~leading
    done = near | stuck | (evals >= goal.budget) | ~(loss > precision.bottomless)
    bent = state.bent | (accept & (curvature < -_ROUNDING))
    u = jnp.where(near & goal.leap, trial, u)
    return State(u, loss, gradient, trial, step, length, leading, history, evals, bent), done


def _allowed(view: View, stops: Stops, gradient: jax.Array, direction: jax.Array) -> jax.Array:
    """The direction less its held entries, and those that would leave a stop uphill."""
    blocked = view.held
    if view.projected:
        blocked |= (stops.low | stops.high | stops.kink) & (gradient * direction >= 0)
    return jnp.where(blocked, 0.0, direction)


def _room(view: View, u: jax.Array, direction: jax.Array) -> Any:
    """The longest multiple of the direction that the squashed coordinates allow."""
    box = view.box
    if not box.bounded.any():
        return jnp.inf
    move = view.move(direction)
    room = jnp.clip(jnp.where(move > 0, box.highest_u - u, u - box.lowest_u), 0, _MAX_LOG_STEP)
    return jnp.min(jnp.where(box.squashed(view.linear) & (move != 0), room / abs(move), jnp.inf))
