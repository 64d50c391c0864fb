"""A model as it was during one call, with what has been traced and compiled for it."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import jax

from jaxmap.data.arrays import signature
from jaxmap.errors import ModelError
from jaxmap.model.model import Model, Values
from jaxmap.model.program import TRACING, ModelProgram
from jaxmap.model.tracing import ModelData, explained

_CACHE_SIZE = 128  # per model; the least recently used goes first


class ModelSnapshot:
    """Each call makes a new one, so it sees the present values of globals, closures and arrays.

    A result keeps one with an ``anchor``, the program that it was fitted with.
    """

    def __init__(self, source: Model, anchor: ModelProgram | None = None) -> None:
        self.source, self.compiled, self._anchor = source, source.compiled, anchor
        self._programs: dict[Hashable, ModelProgram] = {}
        if anchor:
            self._programs[signature(anchor.static | anchor.arrays)] = anchor

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelSnapshot, (self.source,)

    def get_program(self, static: Values, arrays: Values) -> ModelProgram:
        """``arrays`` holds shapes and dtypes."""
        key = signature(static | arrays)
        with TRACING:
            if key not in self._programs:
                self.check_unchanged()
                traced = ModelProgram(self.source, static, arrays)
                cached(
                    self,
                    (traced.digest, *sorted(static | arrays)),
                    lambda: self._check(static, arrays),
                )
                program = cached(self, traced.digest, lambda: self._avoid_overflow(traced))
                self._programs[key] = self._programs[signature(traced.static | traced.arrays)] = (
                    program
                )
            return self._programs[key]

    def check_unchanged(self) -> None:
        """Call this before running the model's Python code on behalf of an earlier fit."""
        if (anchor := self._anchor) is None:
            return
        current = ModelProgram(self.source, anchor.static, anchor.arrays, anchor.float_names)
        if current.digest != anchor.digest:
            raise ModelError(
                "The model has changed since this fit: a global, closure or array that it reads "
                "has another value. Restore that value, or fit again."
            )

    def _check(self, static: Values, arrays: Values) -> None:
        def check(arrays: Values) -> None:
            data: Any = ModelData(static | arrays)
            self.source.check(data)

        with explained():
            jax.eval_shape(check, arrays)

    def _avoid_overflow(self, program: ModelProgram) -> ModelProgram:
        """Give the model floats for integers that it multiplies or sums, if it accepts them."""
        for name in program.find_overflowing_arrays():
            with suppress(ModelError):
                float_names = program.float_names | {name}
                program = ModelProgram(self.source, program.static, program.arrays, float_names)
        return program


def cached[T](model: ModelSnapshot, key: Hashable, make: Callable[[], T]) -> T:
    with TRACING:
        store = model.compiled
        store[key] = value = store.pop(key) if key in store else make()
        if len(store) > _CACHE_SIZE:
            del store[next(iter(store))]
        return value
