"""The objective of the parameters that remain when the others are integrated or summed out.

Its entries are those of the whole model, but its box has only the remaining, outer, parameters.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from jaxmap.data.arrays import checksum
from jaxmap.errors import ModelError
from jaxmap.marginal import collapse
from jaxmap.marginal.blocks import Blocks, uneven
from jaxmap.marginal.convexity import detect_multimodality
from jaxmap.marginal.enumeration import Enumeration
from jaxmap.marginal.integral import Integral
from jaxmap.marginal.mode_search import ModeSearch
from jaxmap.marginal.partition import Partition
from jaxmap.model.charts import IntegerRange
from jaxmap.model.layout import Entries
from jaxmap.model.model import Site, Values
from jaxmap.model.objective import Objective, Placement
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.model.substitutes import with_fast_special, with_quick_arithmetic
from jaxmap.model.supports import chart_for
from jaxmap.model.terms import LIKELIHOOD, PRIOR, log_terms, prior_of
from jaxmap.tracing.dependence import find_used_inputs


class Structure(NamedTuple):
    """What is assumed about the inner parameters. ``flaws`` tells whether it holds."""

    blocks: Blocks | None = None  # None takes every effect to be independent
    enumeration: Enumeration | None = None
    is_multimodal: bool = False  # if so, every evaluation searches for the effects' highest mode

    @property
    def key(self) -> Hashable:
        return self._replace(blocks=None), self.blocks and checksum(self.blocks.component)


class Flaws(NamedTuple):
    """Which assumptions of a ``Structure`` are false for a data set."""

    has_coupled_units: Any
    has_coupled_blocks: Any
    is_multimodal: Any = False


class Inner(NamedTuple):
    """The inner parameters' values for one run of the model, and what the run found out."""

    effects: Any  # continuous, unconstrained and flat
    offsets: Values  # discrete, above their lowest values
    log_jacobians: Values
    sizes: Values


class Completed(NamedTuple):
    entries: Any  # with the effects at their conditional modes
    slopes: Any  # of those, in the box
    # (block column, entry). Given the outer parameters, two entries of one block have the product
    # of their columns as covariance, and entries of different blocks are independent.
    conditional_root: Any
    entry_blocks: Any  # the block that each entry depends on
    is_unsound: Any  # the structure fails here, or a floor under a scale has changed the answer


class Marginal(Objective):
    def __init__(
        self,
        model: ModelSnapshot,
        static: Values,
        example: Values,
        coordinates: Any,
        prior: bool,
        padded: tuple[str, ...],
        inner: tuple[str, ...],
        structure: Structure,
    ) -> None:
        self.inner, self.structure, self.keeps_priors = inner, structure, prior
        self.complete_one = jax.jit(self.complete)
        if isinstance(coordinates, dict):  # an integral is the same in every coordinate
            coordinates = {name: c for name, c in coordinates.items() if name not in inner}
        # The inner parameters' own densities stay in even without the other priors.
        super().__init__(model, static, example, coordinates if prior else "declared", True, padded)

    def prepared(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """``_sum`` has made the replacements already."""
        return jax.jit(function)

    def _discover(self, data: Values) -> None:
        sites: dict[str, Site] = {}

        def note(site: Site) -> jax.Array:
            sites[site.name], chart = site, chart_for(site)
            return chart.place(jnp.asarray(chart.default)).value

        self.run(note, data)
        if unknown := [name for name in self.inner if name not in sites]:
            raise ModelError(
                f"marginalize names {unknown[0]!r}, which is not a parameter. "
                f"The parameters are: {', '.join(sites)}."
            )
        if len(self.inner) == len(sites):
            raise ModelError("marginalize names every parameter, so nothing is left to maximise.")
        inner = [site for site in sites.values() if site.name in self.inner]
        self.summed = {s.name: s.shape for s in inner if chart_for(s).is_discrete}
        self.effects = Entries(
            {
                s.name: biject_to(s.support).inverse_shape(s.shape)
                for s in inner
                if s.name not in self.summed
            }
        )
        super()._discover(data)
        self.discrete_names += list(self.summed)
        self.is_unit = np.isfinite(self.upper)
        self.scales = np.flatnonzero(np.isfinite(self.lower))[: collapse.MOST_SCALES]
        if self.effects.size:
            self.blocks = self.structure.blocks or Blocks(np.arange(self.effects.size))
        self._check(data)

    def _check(self, data: Values) -> None:
        def place_outer(effects: jax.Array, offsets: Values) -> list[jax.Array]:
            placed = self._with(
                jnp.asarray(self.default), Inner(effects, offsets, {}, {}), data
            ).placed
            return [one.value for name, one in placed.items() if name not in self.discrete_names]

        def compute_ranges(part: slice, effects: jax.Array, offsets: Values) -> Any:
            return self._compute_ranges(jnp.asarray(self.default), effects, offsets, data)[part]

        def find_used(function: Callable[..., Any]) -> list[bool]:
            return find_used_inputs(jax.make_jaxpr(function)(*self._blank()[:2]))

        if any(find_used(place_outer)):
            raise ModelError(
                "The support of a parameter depends on one in marginalize. Marginalize both, or "
                "neither."
            )
        if self.discrete_names and find_used(partial(compute_ranges, slice(2)))[0]:
            raise ModelError(
                f"The range of one of {', '.join(self.discrete_names)} depends on a continuous "
                "parameter in marginalize. The density then jumps, and Laplace's approximation "
                "needs it to be smooth. Leave that parameter out of marginalize."
            )
        self.has_ranges_from_summed = self.discrete.any() and any(
            find_used(partial(compute_ranges, slice(1)))
        )
        names = log_terms(self._at(jnp.asarray(self.default), data).run, self.prior)
        self.has_prior_terms = any(name.startswith(PRIOR) for name in names)
        if not self.keeps_priors and (PRIOR in names or not self.has_prior_terms):
            raise ModelError(
                "prior=False with marginalize needs jm.Terms with a dict as its prior, so that the "
                "density of the marginalized parameters can be kept."
            )

    def _blank(self) -> Inner:
        offsets = {name: jnp.zeros(shape, int) for name, shape in self.summed.items()}
        return Inner(jnp.zeros(self.effects.size), offsets, {}, {})

    def _inner_value(self, inner: Inner, site: Site) -> jax.Array | None:
        if site.name not in self.inner:
            return None
        if isinstance(chart := chart_for(site), IntegerRange):
            inner.sizes[site.name] = chart.high - chart.low + 1
            return jnp.minimum(chart.low + inner.offsets[site.name], chart.high).astype(int)
        free, bijection = self.effects.split(inner.effects)[site.name], biject_to(site.support)
        value = bijection(free)
        inner.log_jacobians[site.name] = bijection.log_abs_det_jacobian(free, value)
        return value

    def given_value(self, site: Site) -> jax.Array | None:
        return self._inner_value(self._blank(), site)

    def _with(self, x: jax.Array, inner: Inner, data: Values) -> Placement:
        given = partial(self._inner_value, inner)
        return self._place(data, lambda site, _: x[self.spans[site.name]], given=given)

    def _is_outer(self, term: str) -> bool:
        return term in map(prior_of, self.spans)

    def _sum(
        self, wanted: Callable[[str], bool], x: Any, effects: Any, offsets: Values, data: Values
    ) -> jax.Array:
        def total(point: tuple[jax.Array, jax.Array]) -> jax.Array:
            x, effects = point
            inner = Inner(effects, offsets, {}, {})
            terms = self._terms(self._with(x, inner, data).run, data)
            kept = [
                t
                for n, t in terms.items()
                if wanted(n) and (self.keeps_priors or not self._is_outer(n))
            ]
            kept += inner.log_jacobians.values() if wanted(PRIOR) else ()
            return sum(map(jnp.sum, kept), jnp.zeros(()))

        # The loss holds derivatives of this, so substituting in the loss would be too late.
        return with_quick_arithmetic(with_fast_special(total))((x, effects))

    def _compute_ranges(
        self, x: jax.Array, effects: jax.Array, offsets: Values, data: Values
    ) -> tuple[jax.Array, Values]:
        inner = Inner(effects, offsets, {}, {})
        charts = self._with(x, inner, data).charts.values()
        ranges = [
            jnp.stack([c.low.ravel(), c.high.ravel()])
            for c in charts
            if isinstance(c, IntegerRange)
        ]
        return jnp.concatenate([jnp.zeros((2, 0)), *ranges], 1), inner.sizes

    def compute_ranges(
        self, x: jax.Array, offsets: Values, data: Values
    ) -> tuple[jax.Array, Values]:
        """The bounds of the box's discrete coordinates, and the sizes of the summed ranges."""
        return self._compute_ranges(x, self._blank().effects, offsets, data)

    def _count_values(self, x: jax.Array, data: Values, offsets: Values) -> Values:
        """Zero where ``offsets`` puts a discrete coordinate of the box outside its range."""
        (low, high), sizes = self.compute_ranges(x, offsets, data)
        is_inside = jnp.all((low <= x[self.discrete]) & (x[self.discrete] <= high))
        return {name: jnp.where(is_inside, size, 0) for name, size in sizes.items()}

    def _charges(self, found: Placement) -> Any:
        if self.summed:  # the ranges are then checked for each combination, by ``_count_values``
            continuous = {n: p for n, p in found.placed.items() if n not in self.discrete_names}
            found = found._replace(placed=continuous)
        return super()._charges(found)

    def _log_joint(
        self, x: Any, safe: Any, effects: Any, data: Values, offsets: Values
    ) -> jax.Array:
        """The outer priors are taken at ``x``, and the rest at ``safe``."""
        rest = self._sum(lambda name: not self._is_outer(name), safe, effects, offsets, data)
        return rest + self._sum(self._is_outer, x, effects, offsets, data)

    def _inner_loss(self, x: Any, safe: Any, data: Values, effects: Any) -> jax.Array:
        log_joint = partial(self._log_joint, x, safe, effects, data)
        if (enumeration := self.structure.enumeration) is None:
            return -log_joint(self._blank().offsets)
        return -enumeration.compute_log_sum(log_joint, partial(self._count_values, x, data))

    def _floors(self, x: jax.Array, data: Values) -> jax.Array:
        if not len(self.scales):
            return jnp.zeros_like(x)
        effects, offsets = self._blank()[:2]
        probe = uneven(effects.size) * np.random.default_rng(1).choice([-1, 1], effects.size)

        def stiffness(wanted: Callable[[str], bool], x: jax.Array) -> jax.Array:
            gradient = jax.grad(lambda b: self._sum(wanted, x, b, offsets, data))
            return jnp.abs(jax.jvp(gradient, (effects,), (probe,))[1])

        prior = partial(stiffness, lambda name: not name.startswith(LIKELIHOOD))
        return collapse.floors(x, self.scales, self.is_unit, prior, partial(stiffness, bool))

    def _integrate(self, x: jax.Array, data: Values, lift: Any = 1.0) -> tuple[jax.Array, ...]:
        """The marginal loss, the effects' conditional mode, and their inverse Hessian."""
        if not self.effects.size:
            return self._inner_loss(x, x, data, jnp.zeros(0)), jnp.zeros(0), jnp.zeros(0)
        integral, still = Integral(self.blocks, self.work), jax.lax.stop_gradient
        safe = collapse.lifted(x, lift * self._floors(still(x), still(data)), self.is_unit)
        inner_loss = jax.jit(self._inner_loss)
        frozen_loss = partial(inner_loss, still(x), still(safe), still(data))
        if self.structure.is_multimodal:
            result = ModeSearch(integral, frozen_loss).find_highest_mode()
        else:
            result = integral.run_newton(Partition(frozen_loss), jnp.zeros(self.effects.size))
        effects, inverse = (
            jnp.where(result.is_minimum.all(), result.effects, jnp.nan),
            result.inverse,
        )
        loss = partial(inner_loss, x, safe, data)
        effects = integral.follow(loss, effects, inverse)
        return loss(effects) - integral.log_volume(loss, effects), effects, inverse

    def _loss(self, x: jax.Array, data: Values) -> jax.Array:
        if self.is_reverse_only and self.effects.size:
            raise ModelError(
                "marginalize needs forward derivatives, and the model calls a function that has "
                "only reverse ones (a custom_vjp, as odeint is). Write that step with jax.lax.scan."
            )
        return self._charges(self._at(x, data)) + self._integrate(x, data)[0]

    def log_prior_and_likelihood(self, x: jax.Array, data: Values) -> jax.Array:
        prior = self._sum(self._is_outer, x, *self._blank()[:2], data)
        return jnp.stack([prior, -self._integrate(x, data)[0] - prior])

    def _product(self, x: jax.Array, effects: jax.Array, data: Values) -> Any:
        """Has the Hessian's sparsity, and also couples effects that one entry depends on."""

        def compute_coupled(effects: jax.Array) -> jax.Array:
            entries = self._compute_entries(x, effects, self._blank().offsets, data)
            return self._inner_loss(x, x, data, effects) + uneven(entries.size) @ entries**2

        return jax.linearize(jax.grad(compute_coupled), effects)[1]

    def _compute_entries(
        self, x: jax.Array, effects: jax.Array, offsets: Values, data: Values
    ) -> jax.Array:
        params = self._with(x, Inner(effects, offsets, {}, {}), data).run.params
        return jnp.concatenate([value.ravel().astype(float) for value in params.values()])

    def _somewhere(self) -> jax.Array:
        return jnp.asarray(uneven(self.effects.size) / 10)

    def spread(self, x: jax.Array, sets: jax.Array, data: Values) -> jax.Array:
        """For each set of effects, those that it is coupled to."""
        product, weights = self._product(x, self._somewhere(), data), uneven(self.effects.size)
        return jax.lax.map(lambda chosen: jnp.abs(product(chosen * weights)) > 0, sets)

    def _flaws(self, x: jax.Array, effects: jax.Array, data: Values) -> Flaws:
        enumeration = self.structure.enumeration
        is_wrong = enumeration and enumeration.detect_coupling(
            partial(self._log_joint, x, x, effects, data), partial(self._count_values, x, data)
        )
        leaks = self.effects.size and self.blocks.leaks(self._product(x, effects, data))
        return Flaws(jnp.array(False if is_wrong is None else is_wrong), jnp.array(leaks, bool))

    def flaws(self, x: jax.Array, data: Values) -> Flaws:
        loss = partial(self._inner_loss, x, x, data)
        is_multimodal = self.effects.size and detect_multimodality(loss, self.effects.size)
        flaws = self._flaws(x, self._somewhere(), data)
        return flaws._replace(is_multimodal=jnp.array(is_multimodal, bool))

    def complete(self, x: jax.Array, data: Values) -> Completed:
        inside = jnp.clip(x, jnp.where(np.isfinite(self.lower), 1e-40, -jnp.inf), self.upper)

        def entries_of(x: jax.Array, effects: jax.Array) -> jax.Array:
            offsets: Values = {}
            if enumeration := self.structure.enumeration:
                log_joint = partial(self._log_joint, x, x, effects, data)
                offsets = enumeration.find_likeliest(
                    log_joint, partial(self._count_values, x, data)
                )
            return self._compute_entries(x, effects, offsets, data)

        def at_lift(lift: jax.Array) -> tuple[jax.Array, ...]:
            def solved(x: jax.Array) -> tuple[jax.Array, Any]:
                loss, effects, inverse = self._integrate(x, data, lift)
                return entries_of(x, effects), (loss, effects, inverse)

            return jax.jacfwd(solved, has_aux=True)(inside)

        both = jax.lax.map(at_lift, jnp.array([1.0, 2.0]))
        slopes, (loss, effects, inverse) = jax.tree.map(lambda a: a[0], both)
        entries, carry = jax.linearize(partial(entries_of, inside), effects)
        root, entry_blocks = jnp.zeros((0, entries.size)), jnp.zeros(entries.size, int)
        if self.effects.size:
            columns = jnp.moveaxis(jnp.linalg.cholesky(inverse), -1, 0)
            root = jax.lax.map(lambda column: carry(self.blocks.join(column)), columns)
            entry_blocks = self.blocks.identify_outputs(carry)
        is_unsound = ~(jnp.abs(both[1][0][1] - loss) < 1e-4)
        # A scale on its edge would hide what it couples, so look a little inside.
        flaws = self._flaws(jnp.where(x == self.lower, 1e-3, inside), effects, data)
        is_unsound |= flaws.has_coupled_units | flaws.has_coupled_blocks
        return Completed(entries, slopes, root, entry_blocks, is_unsound)
