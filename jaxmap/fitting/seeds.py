"""Where the model and the caller say to start, and the discrete values to enumerate."""

from functools import cached_property

import numpy as np

from jaxmap.errors import ModelError
from jaxmap.fitting.combinations import enumerate_box_values
from jaxmap.fitting.compiled import Bound
from jaxmap.model.objective import INSIDE


class StackSeeds:
    def __init__(self, bound: Bound, given: np.ndarray | None, strict: bool) -> None:
        """With ``strict``, a given value outside the support is an error, not moved inside."""
        self.bound, self.objective, self._given, self.strict = bound, bound.objective, given, strict
        self.discrete, self.has_inits = self.objective.discrete, self.objective.has_inits

    def _locate(self, members: np.ndarray, entries: np.ndarray | None, guess: bool) -> tuple:
        shape = len(members), self.objective.entries.size
        entries = np.broadcast_to(np.nan, shape) if entries is None else entries
        settings = np.full(len(members), guess), np.full(len(members), INSIDE)
        return self.bound.map(self.objective.locate, members, entries, *settings)

    def default(self, members: np.ndarray) -> np.ndarray:
        if not self.objective.has_inits:
            return np.broadcast_to(self.objective.default, (len(members), self.objective.size))
        return self._checked(*self._locate(members, None, False))

    def typical(self, members: np.ndarray) -> np.ndarray | None:
        return self._locate(members, None, True)[0] if self.objective.has_guesses else None

    def given(self, members: np.ndarray) -> np.ndarray | None:
        if self._given is None:
            return None
        entries = self._given[members]
        x = self._checked(*self._locate(members, entries, False))
        return np.where(np.isnan(entries).all(1, keepdims=True), np.nan, x)

    def _checked(self, x: np.ndarray, outside: np.ndarray) -> np.ndarray:
        if self.strict and outside.any():
            label = self.objective.entries.label(self.objective.owner[outside.any(0).argmax()])
            raise ModelError(f"The init of {label} lies outside its support.")
        return x

    @cached_property
    def combinations(self) -> np.ndarray:
        return enumerate_box_values(self.bound) if self.discrete.any() else np.zeros((1, 0))
