"""A model, a coordinate and the shapes of some data, as a loss on a flat vector in a box."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.data.batch import ROW_COUNT
from jaxmap.errors import ModelError
from jaxmap.model.charts import Chart, IntegerRange, Placed
from jaxmap.model.coordinates import Coordinates
from jaxmap.model.forward_mode import with_forward_mode
from jaxmap.model.layout import Entries, fits_shape, spans
from jaxmap.model.model import Run, Site, Supply, Values
from jaxmap.model.padding import Padding, drop_row_count, without_padding
from jaxmap.model.rounding import cancellation
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.model.spot_checks import MapCheck, spot_points
from jaxmap.model.stray_columns import refuse_stray_columns
from jaxmap.model.substitutes import with_fast_special, with_quick_arithmetic
from jaxmap.model.supports import chart_for
from jaxmap.model.terms import LIKELIHOOD, log_terms
from jaxmap.model.tracing import explained
from jaxmap.tracing import faults
from jaxmap.tracing.cost import is_reverse_only, measure_largest_array
from jaxmap.tracing.evaluation import prune_function
from jaxmap.tracing.kinks import find_kinks, locate_kinks

INSIDE = 1e-3  # how far a starting value on an edge moves in, in box units


class Placement(NamedTuple):
    run: Run
    sites: dict[str, Site]
    charts: dict[str, Chart]
    placed: dict[str, Placed]


class Objective:
    """Every method that takes ``data`` is a pure JAX function of one data set's traced entries.

    ``x`` is a point of the box from ``lower`` to ``upper``. "Entries" are the declared values of
    all the parameters, laid end to end.
    """

    def __init__(
        self,
        model: ModelSnapshot,
        static: Values,
        example: Values,
        coordinates: Any,
        prior: bool,
        padded: tuple[str, ...] = (),
    ) -> None:
        """``padded`` names the entries that have more rows than ``data[ROW_COUNT]``."""
        self.program = model.get_program(static, drop_row_count(example))
        self.model = ModelSnapshot(model.source, self.program)
        self.static, self.prior, self.padded = static, prior, padded
        with explained():
            jax.eval_shape(self._discover, example)
            self._row_axes = Padding(model, padded).find_row_axes(self.program) if padded else {}
            self._traced = jax.make_jaxpr(self._log_joint_of)(self._blank_params(), example)
        refuse_stray_columns(self._traced, example)
        self._kink_taps = find_kinks(self._traced, self._can_kink)
        self.work = measure_largest_array(self._traced)
        names = list(self.spans)
        continuous = [name for name in names if name not in self.discrete_names]
        self.coordinates = Coordinates(coordinates, names, continuous)
        self._map_checks = []
        for one in self.coordinates.maps:
            with explained(one.label):
                points = spot_points(self.lower, self.upper)
                self._map_checks.append(MapCheck(one, self._params_and_sites, points, example))
        self.is_reverse_only = is_reverse_only(self._traced)
        self.loss, self.declare = self.prepared(self._loss), prune_function(self._declare)
        with explained():
            jax.eval_shape(self.loss, self.default, example)

    def prepared(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """A scalar ``function(x, data)`` of the model, traced once for all of its derivatives."""
        quick = with_quick_arithmetic(with_fast_special(function))
        return jax.jit(with_forward_mode(quick) if self.is_reverse_only else quick)

    def _discover(self, data: Values) -> None:
        found = self._place(data, lambda site, chart: jnp.asarray(chart.default))
        charts, sites = found.charts.values(), found.sites.values()
        self.entries = Entries({name: value.shape for name, value in found.run.params.items()})
        self.spans = spans({name: chart.owner.size for name, chart in found.charts.items()})
        self.lower = np.concatenate([chart.lower for chart in charts])
        self.upper = np.concatenate([chart.upper for chart in charts])
        self.default = np.concatenate([chart.default for chart in charts])
        self.size = self.default.size
        if not self.size:
            raise ModelError("Every parameter has an empty shape, so there is nothing to fit.")
        self.discrete = np.concatenate([np.full(c.owner.size, c.is_discrete) for c in charts])
        self.discrete_names = [name for name, chart in found.charts.items() if chart.is_discrete]
        starts = [self.entries.spans()[name].start for name in found.charts]
        self.owner = np.concatenate([c.owner + at for c, at in zip(charts, starts, strict=True)])
        self._can_kink = [
            n in self.spans and found.charts[n].is_elementwise for n in found.run.params
        ]
        self.observed = found.run.observed
        self.has_inits = any(site.init is not None for site in sites)
        self.has_guesses = any(site.guess is not None for site in sites)
        for site in sites:
            if site.init is not None and not fits_shape(np.shape(site.init), site.shape):
                raise ModelError(
                    f"The init of {site.name!r} has shape {np.shape(site.init)}, not {site.shape}."
                )

    def run(self, supply: Supply, data: Values) -> Run:
        return self.program.run(supply, data)

    def given_value(self, site: Site) -> jax.Array | None:
        """The value of a parameter that has no coordinates in the box."""
        return None

    def _place(
        self,
        data: Values,
        choose: Callable[[Site, Chart], jax.Array],
        exact: bool = False,
        given: Any = None,
    ) -> Placement:
        """Run the model with each parameter at the box coordinates that ``choose`` gives."""
        sites: dict[str, Site] = {}
        charts: dict[str, Chart] = {}
        placed: dict[str, Placed] = {}

        def supply(site: Site) -> jax.Array:
            if (value := (given or self.given_value)(site)) is not None:
                return value
            sites[site.name] = site
            chart = charts[site.name] = chart_for(site)
            placed[site.name] = chart.place(choose(site, chart), exact)
            return placed[site.name].value

        return Placement(self.run(supply, data), sites, charts, placed)

    def _at(self, x: jax.Array, data: Values, exact: bool = False) -> Placement:
        return self._place(data, lambda site, _: x[self.spans[site.name]], exact)

    def _params_and_sites(self, x: jax.Array, data: Values) -> tuple[Values, dict[str, Site]]:
        found = self._at(x, data)
        return found.run.params, found.sites

    def _run_with(self, params: Values, data: Values) -> Run:
        return self.run(lambda site: params[site.name], data)

    def params(self, entries: jax.Array) -> Values:
        return {
            name: value.astype(int) if name in self.discrete_names else value
            for name, value in self.entries.split(entries).items()
        }

    def _param_list(self, entries: jax.Array) -> list[jax.Array]:
        return list(self.params(entries).values())

    def _blank_params(self) -> Any:
        return jax.eval_shape(self._param_list, np.zeros(self.entries.size))

    def _log_joint_of(self, params: list[jax.Array], data: Values) -> jax.Array:
        named = dict(zip(self.entries.shapes, params, strict=True))
        return self.log_joint(self._run_with(named, data), data)

    def log_joint(self, run: Run, data: Values) -> jax.Array:
        return sum(map(jnp.sum, self._terms(run, data).values()), jnp.zeros(()))

    def _terms(self, run: Run, data: Values) -> Values:
        terms = log_terms(run, self.prior)
        if not self.padded:
            return terms
        return without_padding(terms, self._row_axes, len(data[self.padded[0]]) - data[ROW_COUNT])

    def _charges(self, found: Placement) -> Any:
        """What the loss has beside the log joint: the charts' gauges and the Jacobian."""
        charges = sum(placed.gauge for placed in found.placed.values())
        if self.prior:
            charges += self.coordinates.log_jacobian(found.run.params, found.sites)
        return charges

    def _loss(self, x: jax.Array, data: Values) -> jax.Array:
        found = self._at(x, data)
        return self._charges(found) - self.log_joint(found.run, data)

    def cancellation(self, x: jax.Array, data: Values) -> jax.Array:
        return cancellation(self.loss, x, data)

    def log_density(self, entries: jax.Array, data: Values) -> jax.Array:
        """What the fit maximises, at some declared values."""
        params, sites = self.params(entries), {}

        def supply(site: Site) -> jax.Array:
            sites[site.name] = site
            return params[site.name]

        total = self.log_joint(self.run(supply, data), data)
        return total - self.coordinates.log_jacobian(params, sites) if self.prior else total

    def log_prior_and_likelihood(self, x: jax.Array, data: Values) -> jax.Array:
        terms = self._terms(self._at(x, data).run, data)
        sums = [jnp.zeros(()), jnp.zeros(())]
        for name, term in terms.items():
            sums[name.startswith(LIKELIHOOD)] += jnp.sum(term)
        return jnp.stack(sums)

    def loss_and_gradient(self, x: jax.Array, data: Values) -> jax.Array:
        return _join(jax.value_and_grad(self.loss)(x, data))

    def _declare(self, x: jax.Array, data: Values) -> jax.Array:
        """The entries at ``x``, exactly on an edge where ``x`` is."""
        return _join(self._at(x, data, exact=True).run.params.values())

    def resolution(self, x: jax.Array, data: Values) -> jax.Array:
        found = self._at(x, data)
        return _join(
            jnp.broadcast_to(placed.resolution, found.charts[name].owner.shape)
            for name, placed in found.placed.items()
        )

    @property
    def has_kinks(self) -> bool:
        return bool(self._kink_taps)

    def kinks(self, x: jax.Array, data: Values) -> tuple[jax.Array, jax.Array]:
        """The coordinate and the location of each possible kink; NaN marks one that is absent."""
        leaves = jax.tree.leaves(data)
        size = self.entries.size
        entry, value = locate_kinks(self._traced, self._kink_taps, self._param_list, size, leaves)
        charts = self._at(x, data).charts
        origin, unit = (
            _join(
                chart.locate(jnp.full(chart.shape, at)) if chart.is_elementwise else chart.default
                for chart in charts.values()
            )
            for at in (0.0, 1.0)
        )
        coordinate_of = np.zeros(size, int)
        coordinate_of[self.owner] = np.arange(self.size)
        at = jnp.asarray(coordinate_of)[entry]
        location = origin[at] + (unit - origin)[at] * value
        inside = (location > jnp.asarray(self.lower)[at]) & (location < jnp.asarray(self.upper)[at])
        return at, jnp.where(inside, location, jnp.nan)

    def locate(
        self, entries: jax.Array, guess: Any, inside: Any, data: Values
    ) -> tuple[jax.Array, jax.Array]:
        """The point with these ``entries``, and which of its coordinates lay outside the support.

        NaN entries take the declared ``init``, then the prior's mean if ``guess``, then a default.
        Coordinates on or past an edge move ``inside`` it by that much.
        """
        wanted = self.entries.split(entries)
        points: Values = {}
        strays: Values = {}

        def choose(site: Site, chart: Chart) -> jax.Array:
            default = chart.default
            fallback: Any = chart.place(jnp.asarray(default)).value
            if site.guess is not None:
                mean = site.guess()
                fallback = jnp.where(guess & jnp.isfinite(mean), mean, fallback)
            if site.init is not None:
                fallback = jnp.asarray(site.init, float)
            x = chart.locate(jnp.where(jnp.isnan(wanted[site.name]), fallback, wanted[site.name]))
            strays[site.name] = (x < chart.lower) | (x > chart.upper)
            x = jnp.where(x <= chart.lower, inside, jnp.where(x >= chart.upper, 1 - inside, x))
            points[site.name] = jnp.where(jnp.isfinite(x), x, default)
            return points[site.name]

        self._place(data, choose)
        return _join(points.values()), jnp.concatenate(list(strays.values()))

    def integer_ranges(self, x: jax.Array, data: Values) -> jax.Array:
        """The lowest and the highest value of each discrete coordinate, in two rows."""
        ranges = [c for c in self._at(x, data).charts.values() if isinstance(c, IntegerRange)]
        return jnp.stack([_join(c.low for c in ranges), _join(c.high for c in ranges)])

    def derived(self, entries: jax.Array, data: Values) -> Values:
        def compute(entries: jax.Array, data: Values) -> Values:
            quantities = self._run_with(self.params(entries), data).derived()
            return {name: jnp.asarray(value) for name, value in quantities.items()}

        return with_fast_special(compute)(entries, data)  # keeps what is rounded or compared exact

    def broken_terms(self, x: jax.Array, data: Values) -> Values:
        """For each named term, whether it is not finite at ``x`` and the first such row, or -1."""
        found = {}
        for name, term in self._terms(self._at(x, data).run, data).items():
            broken = ~jnp.isfinite(term)
            rows = broken.any(tuple(range(1, term.ndim)))
            found[name] = broken.any(), jnp.argmax(rows) if rows.size > 1 else jnp.array(-1)
        return found

    @cached_property
    def can_fault_without_nan(self) -> bool:
        return any(map(faults.can_fault_without_nan, (self._traced, self.program.side_outputs)))

    def find_fault(self, x: jax.Array, data: Values) -> jax.Array:
        """The code of a NaN, an index or an overflow that spoils the fit, or zero."""
        params = list(self._at(x, data).run.params.values())
        codes = faults.find_fault(self._traced, params, jax.tree.leaves(data))
        arrays = [data[name] for name in self.program.arrays]
        codes += faults.find_data_fault(self.program.side_outputs, params, arrays)
        return jnp.max(jnp.concatenate([code.ravel() for code in codes]))

    def check_coordinates(self, data: Values) -> None:
        for check in self._map_checks:
            check(data)


def _join(parts: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])
