"""A whole fit from one start as a single pure function: search, judge, re-whiten, and repeat.

It certifies a minimum or gives up. Telling why there is none takes the host, in ``batch``.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.solve import search
from jaxmap.solve.box import Box, Problem
from jaxmap.solve.verdict import Verdict, examine
from jaxmap.solve.view import Setting, View

_ROUNDS = 25
_BUDGET = 100
_FAINT = 0.05  # slope and curvature in a log or logit below this suggest an edge


class Attempt(NamedTuple):
    u: jax.Array
    setting: Setting
    lead: jax.Array
    budget: jax.Array
    streak: jax.Array  # of rounds certified; where rounding rules, one alone may pass by chance
    loss: jax.Array
    pinned: jax.Array
    number: jax.Array

    @property
    def is_certified(self) -> jax.Array:
        return self.streak >= 2


def view_of(problem: Problem, data: Any, setting: Setting, box: Box) -> View:
    return View(problem, data, setting, bool(problem.has_kinks or box.bounded.any()), box)


def attempt(problem: Problem, data: Any, box: Box, start: jax.Array, tol: float) -> Attempt:
    """``start`` has the bounded coordinates as logs or logits."""
    size = problem.size

    def one_round(at: Attempt) -> Attempt:
        view = view_of(problem, data, at.setting, box)
        goal = search.Goal(at.u, at.lead, at.budget, tol / 30, False)
        state = jax.lax.while_loop(
            lambda carry: ~carry[1],
            lambda carry: search.advance(view, goal, carry[0]),
            (search.begin(goal), jnp.array(False)),
        )[0]
        verdict = examine(view, state.u, tol, size)
        streak = jnp.where(verdict.certified & _is_resolved(view), at.streak + 1, 0)
        at = at._replace(
            u=state.u, streak=streak, loss=verdict.loss, pinned=verdict.pinned, number=at.number + 1
        )
        return _steer(view, at, verdict)

    flags, zero = jnp.zeros(size, bool), jnp.zeros((), int)
    setting = Setting(jnp.eye(size), flags, flags)
    first = Attempt(
        start, setting, jnp.zeros(size), zero + 1, zero, jnp.zeros(()), flags * zero, zero
    )
    return jax.lax.while_loop(
        lambda at: ~at.is_certified & (at.number < _ROUNDS) & jnp.isfinite(at.loss),
        one_round,
        first,
    )


def _is_resolved(view: View) -> jax.Array:
    """Whether the frame is no longer, in any direction, than rounding in the curvature allows."""
    rows = view.frame / jnp.linalg.norm(view.frame, axis=1, keepdims=True)
    return jnp.linalg.svd(rows, compute_uv=False)[-1] ** 2 > 4 * jnp.finfo(rows.dtype).eps


def _steer(view: View, at: Attempt, verdict: Verdict) -> Attempt:
    """Whiten by the curvature's absolute value, and search linearly near an edge or a kink."""
    box, frame, linear, eye = view.box, view.frame, at.setting.linear, np.eye(at.u.size)
    curvature, gradient = (
        jnp.nan_to_num(a, posinf=0.0, neginf=0.0) for a in (verdict.curvature, verdict.gradient)
    )
    block = jnp.where((~linear[:, None] & ~linear) | (eye == 1), curvature, 0.0)
    scale = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diagonal(block)), 1e-4 * jnp.abs(gradient)))
    scale = jnp.where(scale > 0, scale, 1.0)
    values, vectors = jnp.linalg.eigh(block / scale[:, None] / scale)
    turn = (vectors / jnp.sqrt(jnp.maximum(jnp.abs(values), 1e-6))) @ vectors.T
    turn = jnp.where((~linear[:, None] & ~linear) | (eye == 1), turn, 0.0) / scale[:, None]

    newton = jnp.where(verdict.newton @ gradient < 0, verdict.newton, 0.0)
    gap = (verdict.landing - at.u) / view.own_scale
    newton = jnp.where(jnp.isnan(gap) | (newton / gap > 1.001), newton, 1.001 * gap)
    is_saddle = (values[0] < -1e-3) & (gradient @ gradient < 1e-2)
    lead = jnp.linalg.solve(turn, newton) * linear.any() + is_saddle * vectors[:, 0] * ~linear

    root = jnp.linalg.inv(frame)
    own, slope = jnp.sum(root * (curvature @ root), 0), gradient @ root
    is_faint = (jnp.abs(own) < _FAINT) & (jnp.abs(slope) < _FAINT) & (box.unit | (slope * own >= 0))
    switched = ~linear & (verdict.kinked | (box.bounded & is_faint & (at.budget > 1)))
    x = box.to_box(at.u, linear)
    stretch = jnp.where(switched & box.bounded, x * (1 - box.unit * x), 1.0)
    fresh = jnp.diag(
        stretch * jnp.minimum(jnp.linalg.norm(frame @ turn, axis=1), 1 / jnp.sqrt(jnp.abs(own)))
    )
    changed = switched.any()
    return at._replace(
        u=jnp.where(switched, jnp.clip(x, box.floor, box.ceiling), at.u),
        setting=at.setting._replace(
            frame=jnp.where(changed, fresh, frame @ turn), linear=linear | switched
        ),
        lead=jnp.where(changed | ~jnp.isfinite(lead), 0.0, lead),
        budget=jnp.where(changed, 1, _BUDGET),
        streak=jnp.where(changed, 0, at.streak),
    )
