"""One trace of a Python function, which can be identified and replayed.

A replay runs none of the function's Python code, so globals, closures and arrays that change later
cannot affect it.
"""

import copy
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend import core

from jaxmap.tracing.digest import compute_digest
from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.walker import Atom, get_bodies, iterate_equations, map_jaxprs

# JAX keeps its traces of jitted functions and of loop bodies, whatever they read. A new value of
# this context makes it trace them again.
_TRACE_CONTEXT = jax.make_user_context()
_UNCACHED_TRACE_NUMBERS = itertools.count(1)
# JAX never evicts those traces, which take about 100 kB for each value of the context.
_UNCACHED_TRACE_LIMIT = 2_000
_LIBRARY_DIRECTORIES = tuple(
    f"{Path(module.__file__ or '').parent}{os.sep}" for module in (jax, numpyro)
)

_INPUT = core.Primitive("jaxmap_input")
_INPUT.def_abstract_eval(lambda shape, dtype: jax.core.ShapedArray(shape, dtype))


def create_input(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Inside ``trace_function``, a new input. Such inputs come before the arguments, in order."""
    return _INPUT.bind(shape=shape, dtype=jax.dtypes.canonicalize_dtype(dtype))


@dataclass(frozen=True)
class Output:
    """Stands in a traced function's result for an output of its jaxpr."""

    index: int


@dataclass(frozen=True, eq=False)
class TracedFunction:
    jaxpr: core.Jaxpr
    result: Any  # a pytree whose leaves are each an ``Output`` or a constant

    @cached_property
    def digest(self) -> bytes:
        return compute_digest([self.jaxpr, *jax.tree.flatten(self.result)])

    def __call__(self, *args: Any) -> Any:
        return self.evaluate(self.result, jax.tree.leaves(args))

    def get_atoms(self, subtree: Any) -> list[Atom]:
        leaves = jax.tree.leaves(subtree)
        return [self.jaxpr.outvars[leaf.index] for leaf in leaves if isinstance(leaf, Output)]

    def evaluate(self, subtree: Any, inputs: Sequence[Any], keep_effects: bool = False) -> Any:
        """A part of ``result``, with only the equations that it needs."""
        if not (atoms := self.get_atoms(subtree)):
            return subtree
        values = iter(core.jaxpr_as_fun(select_outputs(self.jaxpr, atoms, keep_effects))(*inputs))
        return jax.tree.map(
            lambda leaf: next(values) if isinstance(leaf, Output) else leaf, subtree
        )


def trace_function(function: Callable[..., Any], *args: Any) -> TracedFunction:
    """Trace ``function`` as it is now, including the helpers that JAX has traced before."""
    traced = trace_once(function, *args)
    user_variables = _collect_user_variables(traced.jaxpr)
    if not user_variables or user_variables.isdisjoint(
        _collect_user_variables(trace_once(function, *args).jaxpr)
    ):
        return traced
    if not (number := next(_UNCACHED_TRACE_NUMBERS)) % _UNCACHED_TRACE_LIMIT:
        jax.clear_caches()
    with _TRACE_CONTEXT(number):
        return trace_once(function, *args)


def trace_once(function: Callable[..., Any], *args: Any) -> TracedFunction:
    """As ``trace_function``, for a function whose helpers JAX cannot have cached out of date."""
    results = []

    def collect_outputs(*args: Any) -> list[Any]:
        outputs = []

        def store_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, jax.core.Tracer):
                return _copy_array(leaf)
            outputs.append(leaf)
            return Output(len(outputs) - 1)

        results.append(jax.tree.map(store_leaf, function(*args)))
        return outputs

    jaxpr = jax.make_jaxpr(collect_outputs)(*args)
    created = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is _INPUT]
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive is not _INPUT]
    jaxpr = jaxpr.replace(invars=[*created, *jaxpr.invars], eqns=eqns)
    return TracedFunction(map_jaxprs(jaxpr, _copy_constants), results[0])


def _copy_array(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def _copy_constants(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return jaxpr.replace(consts=list(map(_copy_array, jaxpr.consts))) if jaxpr.consts else jaxpr


def _collect_user_variables(jaxpr: core.Jaxpr) -> set[Any]:
    """Nested user functions and their variables, which two traces share only through a cache."""
    return {
        item
        for eqn in iterate_equations(jaxpr)
        for body in get_bodies(eqn)
        if (filename := body.debug_info.func_filename)
        and not filename.startswith(_LIBRARY_DIRECTORIES)
        for item in (body, *(var for inner in body.eqns for var in inner.outvars))
    }
