"""Arrays that a model needs as plain values, as ``len(np.unique(group))`` does.

Such an array becomes static, so new values of it compile again. Only one that every fit of the call
has in common can be frozen.
"""

from dataclasses import dataclass, field

import numpy as np

from jaxmap.data.arrays import Needs, Values, checksum, owned, split
from jaxmap.errors import ModelError, NeedsValues


@dataclass(frozen=True)
class Frozen:
    identity: tuple
    array: np.ndarray = field(compare=False, repr=False)

    @staticmethod
    def of(array: np.ndarray) -> Frozen:
        array = owned(array)
        array.flags.writeable = False
        return Frozen((array.shape, array.dtype.str, checksum(array)), array)


class FreezingNeeds:
    """``needs`` for examples that lack ``common``, in which it freezes as few arrays as it can."""

    def __init__(self, needs: Needs, common: Values) -> None:
        self.needs, self.common = needs, common
        self.read: set[str] = set()  # by any example so far

    def __call__(self, example: Values) -> frozenset[str]:
        try:
            names = self.needs(example | self.common)
        except NeedsValues:
            if (frozen := self._find_frozen(example)) is None:
                raise
            self.common.update(frozen)
            names = self.needs(example | self.common)
        self.read.update(names)
        return names

    def classify_usage(self, example: Values) -> dict[str, frozenset[str]]:
        return self.needs.classify_usage(example | self.common)

    def find_shared_levels(self, example: Values) -> list[frozenset[str]]:
        return self.needs.find_shared_levels(example | self.common)

    def _find_frozen(self, example: Values) -> Values | None:
        def runs(frozen: Values) -> bool:
            try:
                self.needs(example | self.common | frozen)
            except ModelError:
                return False
            return True

        # A NaN has to stay where the check for missing values can see it.
        arrays = split(self.common)[1]
        frozen = {name: Frozen.of(a) for name, a in arrays.items() if not np.isnan(a).any()}
        if not runs(frozen):
            return None
        for name in list(frozen):
            if runs(fewer := {n: value for n, value in frozen.items() if n != name}):
                frozen = fewer
        return frozen
