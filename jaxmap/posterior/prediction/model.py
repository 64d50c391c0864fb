"""The predicted quantities behind the interface of ``Model``.

What reads, checks and pads a model's training data can then do the same for new data.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import constraints

from jaxmap.errors import ModelError
from jaxmap.model.model import Model, Run, Site, Supply, Terms, Values
from jaxmap.model.numpyro_model import NumPyroModel
from jaxmap.model.numpyro_sites import compute_mean
from jaxmap.model.objective import Objective
from jaxmap.model.program import ModelProgram
from jaxmap.model.tracing import ModelData, explained
from jaxmap.posterior.prediction.simulation import compute_log_densities, simulate, trace_sites
from jaxmap.tracing.dependence import find_used_inputs
from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.program import TracedFunction, trace_once

type Quantity = Callable[[Values, Values], object]

UNNAMED = "<value>"  # the name of the result of an ``fn`` that returns one array

# Two scalar inputs follow the parameters. The seed gives the draws. The probe stands for any
# observation, so that a site's log density at it is a function that describes the site's
# distribution, with no randomness to hide which rows it depends on.
SEED, PROBE = "<seed>", "<probe>"


class Outputs(NamedTuple):
    mean: jax.Array  # given the parameters; NaN where a distribution reports none
    value: jax.Array


class PredictionModel(Model):
    """A run's ``derived()`` has each quantity's ``Outputs``, and ``read_laws`` its description."""

    def __init__(self, objective: Objective, fn: Quantity | None) -> None:
        self.fn, self.source = fn, objective.model.source
        self.shapes, self.observed = objective.entries.shapes, objective.observed
        self.compiled = self.source.compiled
        if fn is None:
            if not isinstance(self.source, NumPyroModel):
                raise ModelError("predict needs fn(p, data), since this is not a NumPyro model.")
            objective.model.check_unchanged()

    def run(self, supply: Supply, data: Values) -> Run:
        params = {n: supply(Site(n, constraints.real, shape)) for n, shape in self.shapes.items()}
        seed = supply(Site(SEED, constraints.nonnegative_integer, ()))
        probe = supply(Site(PROBE, constraints.real, ()))
        with explained("The prediction"):
            if self.fn is not None:
                result = self.fn(params, data)
                named = result if isinstance(result, Mapping) else {UNNAMED: result}
                laws = {name: jnp.asarray(value, float) for name, value in named.items()}
                return _PredictionRun(params, laws, {n: Outputs(v, v) for n, v in laws.items()})
            assert isinstance(self.source, NumPyroModel)
            laws, outputs = {}, {}
            sites = simulate(self.source, params, data, self.observed, jax.random.key(seed))
            for name, (distribution, value) in sites.items():
                observation = jnp.full_like(value, probe)
                laws[name] = compute_log_densities(distribution, observation)
                mean = jnp.broadcast_to(compute_mean(distribution), value.shape)
                outputs[name] = Outputs(mean.astype(float), value.astype(float))
            return _PredictionRun(params, laws, outputs)

    def get_argument_names(self) -> list[str]:
        return list(self.source.arguments) if isinstance(self.source, NumPyroModel) else []

    def find_outcomes(self, program: ModelProgram) -> dict[str, bool]:
        """The training arrays behind the observed values, and whether each may be left out."""
        source = self.source
        if not isinstance(source, NumPyroModel):
            return {}

        def collect_observations(params: Values, arrays: Values, absent: Values) -> Values:
            data = ModelData(program.static | arrays | absent)
            function = handlers.substitute(source.fn, params)
            trace = trace_sites(source, function, data, jax.random.key(0))  # type: ignore[arg-type]
            return {
                n: trace[n]["value"] if trace[n]["is_observed"] else None for n in self.observed
            }

        def trace_without(*names: str) -> TracedFunction:
            params = dict(zip(self.shapes, program.parameter_types, strict=True))
            absent = dict.fromkeys(names)
            with explained():
                return trace_once(
                    lambda p, a: collect_observations(p, a, absent), params, program.arrays
                )

        def is_optional(name: str) -> bool:
            if name not in source.arguments or source.arguments[name].default is not None:
                return False
            try:
                return None in trace_without(name).result.values()
            except ModelError:  # it needs the array, as jnp.log(y) does
                return False

        traced = trace_without()
        flags = find_dependence(traced, traced.result)[len(self.shapes) :]
        return {n: is_optional(n) for n, flag in zip(program.arrays, flags, strict=True) if flag}


@dataclass
class _PredictionRun:
    params: Values
    laws: Values
    outputs: Values
    observed: tuple[str, ...] = ()

    def log_joint(self) -> Terms:
        return Terms({}, self.laws)

    def derived(self) -> Values:
        return self.outputs


def read_laws(run: Run) -> Values:
    """For each quantity, an array that determines its distribution given the parameters."""
    return run.log_joint().likelihood


def get_laws(program: ModelProgram) -> Values:
    """The part of the program's traced result that ``read_laws`` evaluates."""
    return program.traced.result.log_joint.likelihood


def find_dependence(traced: TracedFunction, results: Values) -> list[bool]:
    """For each input of ``traced``, whether this part of its result depends on it."""
    return find_used_inputs(select_outputs(traced.jaxpr, traced.get_atoms(results)))


def find_used_arrays(program: ModelProgram) -> set[str]:
    """The arrays whose values, and not just whose shapes, affect the quantities."""
    flags = find_dependence(program.traced, get_laws(program))[len(program.parameter_types) :]
    return {name for name, flag in zip(program.arrays, flags, strict=True) if flag}
