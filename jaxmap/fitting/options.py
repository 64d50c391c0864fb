"""The options that ``fit`` and ``fit_many`` share."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmap.data.grouping import names_in, whole_number
from jaxmap.errors import ModelError

MAX_STARTS = 10_000


@dataclass
class Options:
    coordinates: Any = "declared"
    prior: bool = True
    starts: Any = "auto"
    seed: int = 0
    tol: float = 1e-3
    max_compiles: int = 16
    marginalize: Any = ()

    def __post_init__(self) -> None:
        if not isinstance(self.prior, bool | np.bool_):
            raise ModelError(f"prior must be True or False, not {self.prior!r}.")
        if not (isinstance(self.starts, str) and self.starts == "auto"):
            self.starts = whole_number("starts, unless 'auto',", self.starts)
            if self.starts > MAX_STARTS:
                raise ModelError(f"starts is {self.starts:,}; the limit is {MAX_STARTS:,}.")
        if not isinstance(self.tol, numbers.Real) or not 0 < self.tol < np.inf:
            raise ModelError(f"tol must be a positive number of sd, not {self.tol!r}.")
        self.prior, self.tol = bool(self.prior), float(self.tol)
        self.marginalize = names_in("marginalize", self.marginalize)
        self.seed = whole_number("seed", self.seed, 0)
        self.max_compiles = whole_number("max_compiles", self.max_compiles)
