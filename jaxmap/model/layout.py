"""Where each parameter lies in the flat vectors of box coordinates and of declared entries."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Entries:
    """The names and shapes of the parameters, laid end to end in the order of declaration."""

    shapes: dict[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def spans(self) -> dict[str, slice]:
        return spans({name: math.prod(shape) for name, shape in self.shapes.items()})

    def split(self, flat: Any) -> dict[str, Any]:
        """Split the last axis of ``flat`` into the parameters."""
        return {
            name: flat[..., span].reshape(flat.shape[:-1] + self.shapes[name])
            for name, span in self.spans().items()
        }

    def label(self, entry: int) -> str:
        """The name of one entry, such as ``sigma`` or ``beta[0]``."""
        name, span = next(item for item in self.spans().items() if entry < item[1].stop)
        return _label(name, np.unravel_index(entry - span.start, self.shapes[name]))

    def labels(self) -> list[str]:
        return [_label(name, at) for name, shape in self.shapes.items() for at in np.ndindex(shape)]


def spans(sizes: Mapping[str, int]) -> dict[str, slice]:
    ends = np.cumsum(list(sizes.values()), dtype=int).tolist()
    return {name: slice(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


def _label(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name


def fits_shape(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether an array of shape ``given`` broadcasts to ``shape``."""
    pairs = zip(given[::-1], shape[::-1], strict=False)
    return len(given) <= len(shape) and all(a in (1, b) for a, b in pairs)
