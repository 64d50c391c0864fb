"""A model traced for one shape of data. Everything that jaxmap computes replays this trace."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmap.errors import ModelError
from jaxmap.model.bounds import extend_intervals
from jaxmap.model.layout import Entries
from jaxmap.model.model import Model, Run, Site, Supply, Terms, Values, is_array
from jaxmap.model.tracing import ModelData, explained
from jaxmap.tracing import usage
from jaxmap.tracing.dependence import Dependence, make_input_bits, unite
from jaxmap.tracing.digest import compute_digest
from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.program import Output, TracedFunction, create_input, trace_function
from jaxmap.tracing.walker import Atom, get_dtype, get_shape

# NumPyro's handlers share one stack, so only one thread may trace a model at a time.
TRACING = threading.RLock()
# Steps of a scan whose supports depend on earlier steps; placing them takes its square in time.
MAX_RECURSIVE_STEPS = 2_000


class _Result(NamedTuple):
    """What one run of a model gives. The lists have an item for each parameter."""

    params: list[Any]
    supports: list[Any]
    inits: list[Any]
    guesses: list[Any]
    log_joint: Any
    derived: Values


@dataclass(frozen=True)
class _Opaque:
    """A user's own constraint that is not a pytree, so its attributes must be constants."""

    support: Any


class ModelProgram:
    """``arrays`` holds shapes and dtypes. Those in ``float_names`` reach the model as floats."""

    def __init__(
        self,
        model: Model,
        static: Values,
        arrays: Values,
        float_names: frozenset[str] = frozenset(),
    ) -> None:
        self.float_names = float_names
        with TRACING, explained():
            traced = trace_function(partial(self._run_model, model, static), arrays)
        self.static = {name: value for name, value in static.items() if name in self.read}
        self.arrays = {name: arrays[name] for name in sorted(arrays) if name in self.read}
        count, inputs = len(self.entries.shapes), traced.jaxpr.invars
        by_name = dict(zip(sorted(arrays), inputs[count:], strict=True))
        unread = {id(var) for name, var in by_name.items() if name not in self.read}
        if any(id(atom) in unread for eqn in traced.jaxpr.eqns for atom in eqn.invars):
            with TRACING, explained():  # a jitted model takes every array as an operand
                self.traced = trace_function(partial(self._run_model, model, static), self.arrays)
        else:
            jaxpr = traced.jaxpr.replace(invars=[*inputs[:count], *map(by_name.get, self.arrays)])
            self.traced = TracedFunction(jaxpr, traced.result)
        self.parameter_types = [
            jax.ShapeDtypeStruct(get_shape(v), get_dtype(v)) for v in inputs[:count]
        ]
        self.padding_proofs: dict[Any, Any] = {}  # of shorter data sets padded to this length

    @cached_property
    def digest(self) -> bytes:
        names = list(self.entries.shapes), list(self.arrays), self.observed
        return compute_digest([self.traced.digest, names])

    def classify_usage(self) -> dict[str, frozenset[str]]:
        """For each array, whether the model uses it as an index, and whether its values matter."""
        return self._name_data_flags(usage.classify_inputs(self.traced.jaxpr))

    @cached_property
    def side_outputs(self) -> core.Jaxpr:
        """The part of the program that gives the supports' bounds and the derived quantities."""
        atoms = self.traced.get_atoms([self.traced.result.supports, self.traced.result.derived])
        return select_outputs(self.traced.jaxpr, atoms)

    def find_overflowing_arrays(self) -> list[str]:
        """The integer arrays whose arithmetic can overflow, other than indices."""
        flags = self._name_data_flags(usage.find_overflowing_inputs(self.traced.jaxpr))
        names = [name for name, can_overflow in flags.items() if can_overflow]
        uses = self.classify_usage() if names else {}
        return [name for name in names if usage.INDEX not in uses[name]]

    def _name_data_flags[T](self, flags: list[T]) -> dict[str, T]:
        return dict(zip(self.arrays, flags[len(self.entries.shapes) :], strict=True))

    def run(self, supply: Supply, data: Values) -> Run:
        """As ``Model.run``, for data with the shapes that were traced."""
        arrays = [data[name] for name in self.arrays]

        def place_parameters(previous: list[Any]) -> list[Any]:
            values = list(previous)
            for position, site in enumerate(self._sites):
                evaluate = partial(self.traced.evaluate, inputs=values + arrays)
                support, guess = evaluate(site.support), self.traced.result.guesses[position]
                value = supply(
                    site._replace(
                        support=support.support if isinstance(support, _Opaque) else support,
                        init=evaluate(site.init),
                        guess=None if guess is None else partial(evaluate, guess),
                    )
                )
                values[position] = jnp.asarray(value, self.parameter_types[position].dtype)
            return values

        def repeat_placement(values: list[Any]) -> list[Any]:
            return jax.lax.fori_loop(0, self._step_count, lambda _, x: place_parameters(x), values)

        values: list[Any] = [np.zeros(kind.shape, kind.dtype) for kind in self.parameter_types]
        if self._step_count:
            # Each pass settles one more step. The unsettled ones may be NaN, which would spread
            # to the derivatives, so those come from a second series of passes.
            values = repeat_placement(jax.lax.stop_gradient(repeat_placement(values)))
        values = place_parameters(values)
        params = dict(zip(self.entries.shapes, values, strict=True))
        return _ReplayedRun(params, self.observed, self.traced, values + arrays)

    @cached_property
    def _support_dependence(self) -> list[int]:
        """For each support, a bit set of the inputs, and then of whether a constant is infinite."""
        supports, jaxpr = self.traced.result.supports, self.traced.jaxpr
        analysis = _InfinityDependence(1 << len(jaxpr.invars))
        atoms = self.traced.get_atoms(supports)
        bits = iter(analysis.run(select_outputs(jaxpr, atoms), make_input_bits(jaxpr)))
        return [
            unite(
                [
                    next(bits) if isinstance(leaf, Output) else analysis.mark_infinite(leaf)
                    for leaf in jax.tree.leaves(support)
                ]
            )
            for support in supports
        ]

    @cached_property
    def _sites(self) -> list[Site]:
        result, jaxpr = self.traced.result, self.traced.jaxpr
        sites = []
        for position, (name, shape) in enumerate(self.entries.shapes.items()):
            support, bits = result.supports[position], self._support_dependence[position]
            if bits == 1 << len(jaxpr.invars):  # a constant, so its infinite ends can be static
                support = self._evaluate_constant(support)
            if bits >> len(self.entries.shapes):  # data may be infinite too
                support = extend_intervals(support)
            sites.append(Site(name, support, shape, result.inits[position]))
        return sites

    def _evaluate_constant(self, subtree: Any) -> Any:
        def evaluate() -> Any:
            zeros = [jnp.zeros(get_shape(var), get_dtype(var)) for var in self.traced.jaxpr.invars]
            return self.traced.evaluate(subtree, zeros)

        if not self.traced.get_atoms(subtree):
            return subtree
        return jax.tree.map(np.asarray, jax.jit(evaluate).lower().compile()())

    @cached_property
    def _step_count(self) -> int:
        """The length of the longest scan in which a support depends on the steps before."""
        count, longest = len(self.entries.shapes), 0
        for position, (name, shape) in enumerate(self.entries.shapes.items()):
            if self._support_dependence[position] % (1 << count) >> position:
                longest = max(longest, *shape[:1], 1)
                if longest > MAX_RECURSIVE_STEPS:
                    raise ModelError(
                        f"The support of {name!r} depends on earlier steps of a scan of "
                        f"{longest:,}; the limit is {MAX_RECURSIVE_STEPS:,}. Sample the increments."
                    )
        return longest

    def _run_model(self, model: Model, static: Values, arrays: Values) -> _Result:
        sites: dict[str, Site] = {}
        inputs: Values = {}

        def supply(site: Site) -> jax.Array:
            sites[site.name] = site
            if site.name not in inputs:
                inputs[site.name] = create_input(
                    site.shape, int if site.support.is_discrete else float
                )
            return inputs[site.name]

        floats = {name: arrays[name].astype(float) for name in self.float_names}
        data: Any = ModelData(static | arrays | floats)
        run = model.run(supply, data)
        result = _Result(
            list(inputs.values()),
            [_make_traceable(site.support) for site in sites.values()],
            [site.init for site in sites.values()],
            [site.guess and site.guess() for site in sites.values()],
            _to_plain_containers(run.log_joint()),
            run.derived(),
        )
        self.entries = Entries({name: site.shape for name, site in sites.items()})
        self.read, self.observed = frozenset(data.read), run.observed
        return result


class _InfinityDependence(Dependence):
    def __init__(self, infinity_bit: int) -> None:
        super().__init__()
        self.infinity_bit = infinity_bit

    def mark_infinite(self, value: Any) -> int:
        is_concrete = is_array(value) and not isinstance(value, jax.core.Tracer)
        is_real = is_concrete and jnp.issubdtype(jnp.result_type(value), jnp.floating)
        return self.infinity_bit if is_real and np.isinf(np.asarray(value)).any() else 0

    def read_constant(self, atom: Atom, value: Any) -> int:
        return self.mark_infinite(value)


@dataclass
class _ReplayedRun:
    params: Values
    observed: tuple[str, ...]
    traced: TracedFunction
    inputs: list[Any]

    def log_joint(self) -> Any:
        return self.traced.evaluate(self.traced.result.log_joint, self.inputs, keep_effects=True)

    def derived(self) -> Values:
        return self.traced.evaluate(self.traced.result.derived, self.inputs)


def _make_traceable(support: Any) -> Any:
    try:
        jax.tree.leaves(support)
    except NotImplementedError:
        return _Opaque(support)
    return support


def _to_plain_containers(log_joint: Any) -> Any:
    """JAX sorts the keys of a dict, and does not look inside other mappings."""
    if not isinstance(log_joint, Terms):
        return log_joint
    return Terms(*(OrderedDict(part) if isinstance(part, Mapping) else part for part in log_joint))
