"""The ``init`` argument, matched to the fits of a call."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmap.data.batch import Collection
from jaxmap.data.keys import key_index, to_plain
from jaxmap.errors import ModelError
from jaxmap.fitting.results import Fit, Fits
from jaxmap.model.layout import Entries, fits_shape


class Inits:
    def __init__(self, init: Any, collection: Collection, is_batch: bool) -> None:
        self.count = len(collection)
        self.is_batch = is_batch
        self.is_result = isinstance(init, Fit | Fits)
        self.match: np.ndarray | None = None  # each fit's row in the values, or -1
        if isinstance(init, Fits):
            self.match = _match(init, collection, self.count)
        elif not isinstance(init, Fit | Mapping | None):
            raise ModelError(
                f"init must be a dict of values or an earlier result, not a {type(init).__name__}."
            )
        self.values = init.mode if self.is_result else init
        self.is_strict = not is_batch and not self.is_result

    def arrays(self) -> list[Any]:
        values = [value for _, value in sorted((self.values or {}).items())]
        return [np.concatenate(v, None) if isinstance(v, list) else v for v in values]

    def given(self, entries: Entries, positions: np.ndarray) -> np.ndarray | None:
        if self.values is None:
            return None
        flat = np.full((len(positions), entries.size), np.nan)
        for name, value in self.values.items():
            if name in entries.shapes:
                rows = self._rows(name, value, entries.shapes[name], positions)
                flat[:, entries.spans()[name]] = rows.reshape(len(positions), -1)
            elif not self.is_result:
                raise ModelError(
                    f"init names {name!r}, which is not a parameter. "
                    f"The parameters are: {', '.join(entries.shapes)}."
                )
        return flat

    def _rows(self, name: str, value: Any, shape: tuple[int, ...], at: np.ndarray) -> np.ndarray:
        blank = np.full(shape, np.nan)
        if self.match is not None:
            match = self.match[at]
            if isinstance(value, list) or value.shape[1:] != shape:
                rows = [value[i] if i >= 0 and value[i].shape == shape else blank for i in match]
                return np.stack(rows)
            return np.concatenate([value, blank[None]])[match]
        try:
            value = np.asarray(value, float)
        except TypeError, ValueError:
            raise ModelError(f"The init of {name!r} is not an array of numbers.") from None
        if self.is_batch and value.shape == (self.count, *shape):
            return value[at]
        if not fits_shape(value.shape, shape):
            per_fit = f", or {(self.count, *shape)} for one per fit" * self.is_batch
            raise ModelError(f"The init of {name!r} has shape {value.shape}, not {shape}{per_fit}.")
        return np.broadcast_to(value, (len(at), *shape))


def _match(earlier: Fits, collection: Collection, count: int) -> np.ndarray:
    keys = collection.keys()
    if collection.by and all(name in earlier.typed_keys for name in collection.by):
        # Results of format 1 hold their keys in the plain form only.
        theirs = key_index({name: to_plain(earlier.typed_keys[name]) for name in collection.by})
        last = np.flatnonzero(~theirs.duplicated(keep="last"))
        ours = key_index({name: to_plain(keys[name]) for name in collection.by})
        return np.append(last, -1)[theirs[last].get_indexer(ours)]
    if (
        not collection.by and keys and earlier.typed_keys.keys() == keys.keys()
    ):  # windows of one series
        return np.full(count, len(earlier) - 1)
    if len(earlier) != count:
        raise ModelError(
            f"init holds {len(earlier)} fits and this call makes {count}, and they have no keys "
            "in common to match them by."
        )
    return np.arange(count)
