"""What is traced and compiled for a model, kept so that new values never compile again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxmap.batch.engine import Engine
from jaxmap.data.arrays import Values, signature, split, wide_dtype
from jaxmap.data.batch import Stack
from jaxmap.errors import ModelError
from jaxmap.fitting.marginalizing import structured
from jaxmap.fitting.options import Options
from jaxmap.marginal.objective import Marginal, Structure
from jaxmap.model.coordinates import trace_coordinates
from jaxmap.model.model import Model
from jaxmap.model.objective import Objective
from jaxmap.model.padding import drop_row_count
from jaxmap.model.program import ModelProgram
from jaxmap.model.snapshot import ModelSnapshot, cached
from jaxmap.tracing.shared_levels import find_shared_levels


def abstract(arrays: Values) -> Values:
    return {name: jax.ShapeDtypeStruct(a.shape, wide_dtype(a.dtype)) for name, a in arrays.items()}


class Outliner:
    """Tells the data layer what a model reads, and remembers the shapes of its parameters."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, Model):
            raise ModelError(
                f"model must be a jm.Model, not a {type(model).__name__}. Wrap a log joint with "
                "jm.Model(log_joint, params), or a NumPyro model with jm.Model.from_numpyro(fn)."
            )
        self.model = ModelSnapshot(model)

    def __call__(self, example: Values) -> frozenset[str]:
        program = self._get_program(example)
        self.entries = program.entries
        return program.read

    def classify_usage(self, example: Values) -> dict[str, frozenset[str]]:
        """For each array that the model reads, a subset of ``{"index", "value"}``."""
        return self._get_program(example).classify_usage()

    def find_shared_levels(self, example: Values) -> list[frozenset[str]]:
        """Sets of arrays that index the same axis of a parameter, or are compared."""
        program = self._get_program(example)
        count = len(program.entries.shapes)
        sets = find_shared_levels(program.traced.jaxpr, count)
        return [frozenset(compress(program.arrays, flags[count:])) for flags in sets]

    def _get_program(self, example: Values) -> ModelProgram:
        static, arrays = split(example)
        return self.model.get_program(static, abstract(arrays))


def get_stack_program(model: ModelSnapshot, stack: Stack) -> ModelProgram:
    with jax.enable_x64():
        return model.get_program(stack.batch.static, abstract(drop_row_count(stack.one(0))))


@dataclass
class Bound:
    """A model's objective and engine, bound to a stack of data sets."""

    objective: Objective
    engine: Engine
    stack: Stack

    @staticmethod
    def of(model: ModelSnapshot, stack: Stack, options: Options) -> Bound:
        program, prior = get_stack_program(model, stack), options.prior
        with jax.enable_x64():
            coordinates, maps = trace_coordinates(options.coordinates, program)
        static, example = stack.batch.static, abstract(stack.one(0))

        layout = signature(static | example), tuple(sorted(stack.shared)), stack.row_names
        key = program.digest, layout, maps, prior
        arguments = model, static, example, coordinates, prior, stack.row_names

        def bind(key: Hashable, make: Callable[[], Objective]) -> Bound:
            def with_engine() -> tuple[Objective, Engine]:
                with jax.enable_x64():
                    objective = make()
                return objective, Engine(objective, stack)

            return Bound(*cached(model, key, with_engine), stack)

        def bind_marginal(structure: Structure) -> Bound:
            own_key = key, options.marginalize, structure.key
            return bind(own_key, lambda: Marginal(*arguments, options.marginalize, structure))

        if options.marginalize:
            return structured(bind_marginal)
        return bind(key, lambda: Objective(*arguments))

    def map(self, function: Callable[..., Any], members: np.ndarray, *inputs: Any) -> Any:
        """Run a method of the objective on some members, each with its row of ``inputs``."""
        return self.engine.map(function, self.stack, members, *inputs)

    def at_default(self, function: Callable[..., Any], members: np.ndarray) -> Any:
        default = self.objective.default
        return self.map(function, members, np.broadcast_to(default, (len(members), default.size)))

    @cached_property
    def everyone(self) -> np.ndarray:
        return np.arange(len(self.stack))
