"""A digest that tells whether two calls were given the same data."""

import hashlib
from typing import Any

import numpy as np

from jaxmap.data.arrays import checksum
from jaxmap.data.batch import Collection
from jaxmap.data.keys import to_plain


def fingerprint(collection: Collection) -> str:
    digest = hashlib.sha256()

    def add(name: str, value: Any) -> None:
        digest.update(name.encode())
        if isinstance(value, bytes):
            digest.update(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            digest.update(checksum(value))
        elif isinstance(value, np.ndarray):
            is_time = value.dtype.kind == "M"
            digest.update(repr((value.astype("M8[us]") if is_time else value).tolist()).encode())
        elif " at 0x" not in repr(value):  # an address would differ in another process
            digest.update(repr(value).encode())

    for batch in collection.batches:
        own = batch.own | batch.borrowed
        keys = {name: to_plain(values) for name, values in batch.keys.items()}
        for values in (batch.static, batch.shared, own, batch.columns, keys):
            for name in sorted(values):
                add(name, values[name])
        for name in ("group", "first", "length"):
            add(name, getattr(batch, name))
    return digest.hexdigest()
