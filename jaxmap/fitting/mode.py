"""The fit as a pure function, for the caller's ``jit``, ``vmap`` and ``grad``."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.data.arrays import Values, as_entries
from jaxmap.errors import ModelError
from jaxmap.fitting.compiled import Outliner
from jaxmap.fitting.options import Options
from jaxmap.model.coordinates import trace_coordinates
from jaxmap.model.layout import fits_shape
from jaxmap.model.model import Model
from jaxmap.model.objective import INSIDE, Objective
from jaxmap.model.snapshot import ModelSnapshot, cached
from jaxmap.solve import rounds
from jaxmap.solve.box import Box
from jaxmap.solve.precision import DOUBLE, SINGLE

MAX_SIZE = 2_000

_STARTS = 4


def mode(
    model: Model,
    data: Any = None,
    *,
    coordinates: Any = "declared",
    prior: bool = True,
    init: Mapping[str, Any] | None = None,
    starts: int | str = "auto",
    seed: int = 0,
    tol: float = 1e-3,
) -> tuple[Values, jax.Array]:
    """The mode as a dict of JAX arrays in the caller's precision, and whether it is certified.

    It is differentiated implicitly with respect to the arrays and floats in ``data``. Where ``ok``
    is false, the mode and its derivatives are NaN; ``jm.fit`` on the same data says why. The
    options are those of ``fit``.
    """
    options, snapshot = Options(coordinates, prior, starts, seed, tol), Outliner(model).model
    static, arrays = _split({} if data is None else data)
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
    program = snapshot.get_program(static, shapes)
    options.coordinates, maps = trace_coordinates(coordinates, program)
    static, shapes = program.static, program.arrays
    key = (
        _Mode,
        program.digest,
        maps,
        prior,
        starts,
        seed,
        tol,
        jnp.zeros(()).dtype,
    )
    solver = cached(snapshot, key, lambda: _Mode(snapshot, static, shapes, options))
    layout = solver.objective.entries
    if not isinstance(init, Mapping | None):
        raise ModelError(f"init must be a dict of values, not a {type(init).__name__}.")
    given = jnp.full(layout.size, jnp.nan)
    for name, value in (init or {}).items():
        if name not in layout.shapes or not fits_shape(jnp.shape(value), layout.shapes[name]):
            raise ModelError(
                f"init[{name!r}] fits none of the parameters, which are {layout.shapes}."
            )
        given = given.at[layout.spans()[name]].set(
            jnp.broadcast_to(value, layout.shapes[name]).ravel()
        )
    entries, ok = solver.solve({name: arrays[name] for name in shapes}, given)
    return layout.split(entries), ok


def _split(data: Any) -> tuple[Values, Values]:
    if not isinstance(data, Mapping):
        raise ModelError(f"data must be a dict of arrays, not a {type(data).__name__}.")
    arrays = {name: value for name, value in data.items() if isinstance(value, jax.Array)}
    static = as_entries({name: value for name, value in data.items() if name not in arrays})
    arrays |= {
        name: static.pop(name) for name in list(static) if isinstance(static[name], np.ndarray)
    }
    return static, {name: jnp.asarray(a, _choose_dtype(a)) for name, a in arrays.items()}


def _choose_dtype(array: np.ndarray | jax.Array) -> type:
    """Integers too large for JAX's present precision become floats, since it would wrap them."""
    if array.dtype.kind not in "iu":
        return bool if array.dtype.kind == "b" else float
    limits = np.iinfo(jnp.result_type(int))
    if (
        np.can_cast(array.dtype, limits.dtype)
        or not array.size
        or isinstance(array, jax.core.Tracer)
    ):
        return int
    values = np.asarray(array)
    return int if limits.min <= values.min() and values.max() <= limits.max else float


class _Mode:
    def __init__(
        self, model: ModelSnapshot, static: Values, shapes: Values, options: Options
    ) -> None:
        self.options = options
        self.objective = objective = Objective(
            model, static, shapes, options.coordinates, options.prior
        )
        if objective.discrete_names:
            raise ModelError(
                f"{objective.discrete_names[0]!r} is discrete, so use jm.fit, not jm.mode."
            )
        if objective.size > MAX_SIZE:
            raise ModelError(
                f"jm.mode forms the Hessian of {objective.size:,} parameter values; the limit is "
                f"{MAX_SIZE:,}. jm.fit has none."
            )
        is_double = jnp.zeros(()).dtype == np.float64
        self.box = Box(objective.lower, objective.upper, DOUBLE if is_double else SINGLE)
        self.tol = min(options.tol, 1e-2) if is_double else 1e-2
        self.solve = jax.jit(self._solve)

    def _starts(self, data: Values, given: jax.Array) -> jax.Array:
        """The caller's start, the prior's means, and points around the default."""
        objective, box, options = self.objective, self.box, self.options
        count = _STARTS if options.starts == "auto" else options.starts
        wanted = jnp.full((count, given.size), jnp.nan).at[0].set(given)
        x = jax.vmap(objective.locate, (0, 0, None, None))(
            wanted, np.arange(count) == 1, INSIDE, data
        )[0]
        inner = jnp.where(box.bounded, x, 0.5)
        u = jnp.where(box.bounded, jnp.log(inner) - jnp.log1p(-inner * box.unit), x)
        radius = np.where(np.arange(count) < 1 + objective.has_guesses, 1e-3, 2.0)[:, None]
        jostle = radius * np.random.default_rng(options.seed).uniform(-1, 1, u.shape)
        return u + jostle * jnp.where((radius < 1) & (x != 0) & ~box.bounded, jnp.abs(x), 1.0)

    def _solve(self, data: Values, given: jax.Array) -> tuple[jax.Array, jax.Array]:
        objective, box = self.objective, self.box
        still, given = jax.lax.stop_gradient((data, given))
        attempts = jax.lax.map(
            lambda start: rounds.attempt(objective, still, box, start, self.tol),
            self._starts(still, given),
        )
        best = jax.tree.map(
            lambda a: a[jnp.argmin(jnp.where(attempts.is_certified, attempts.loss, jnp.inf))],
            attempts,
        )
        # A higher point that is not plainly down a funnel may be on the way to the true mode.
        x = jax.vmap(box.to_box)(attempts.u, attempts.setting.linear)
        in_funnel = jnp.any(box.bounded & (x < 1e-5 * box.to_box(best.u, best.setting.linear)), 1)
        margin = 1e-3 + 100 * box.precision.noise * jnp.abs(best.loss)
        ok = best.is_certified & ~jnp.any((attempts.loss < best.loss - margin) & ~in_funnel)
        ok &= objective.find_fault(jnp.asarray(objective.default), still) == 0
        return self._implicit(jax.lax.stop_gradient(best), still, data) * jnp.where(
            ok, 1.0, jnp.nan
        ), ok

    def _implicit(self, at: rounds.Attempt, still: Values, data: Values) -> jax.Array:
        """The entries as a function of the data: pinned ones ride on their stops, and two Newton
        steps with a frozen Hessian give the free ones exact first and second derivatives."""
        frozen, view = (
            rounds.view_of(self.objective, d, at.setting, self.box) for d in (still, data)
        )
        u, free, stops = at.u, at.pinned == 0, frozen.stops(at.u)
        if view.has_kinks:
            is_here = (frozen.kink_location == u[frozen.kink_at]) & ~free[frozen.kink_at]
            shift = jnp.where(is_here, view.kink_location - frozen.kink_location, 0.0)
            ties = jnp.zeros(u.size).at[frozen.kink_at].add(is_here * 1.0)
            u = u.at[frozen.kink_at].add(shift / jnp.maximum(ties[frozen.kink_at], 1))

        def gradient(view: Any, u: jax.Array) -> jax.Array:
            return jnp.where(free, view.slope(view.beside(u, stops, 1.0))[1], 0.0)

        hessian = jax.jacfwd(lambda z: gradient(frozen, at.u + frozen.move(z)))(jnp.zeros(u.size))
        inverse = jnp.linalg.inv(jnp.where(free[:, None] & free, hessian, np.eye(u.size)))
        for _ in range(2):
            u = u - jnp.where(free, view.move(inverse @ gradient(view, u)), 0.0)
        return view.declare(u, stops)
