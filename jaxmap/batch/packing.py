"""Named arrays as one row of floats, since every separate transfer to XLA costs microseconds."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.batch.chunks import padded


@partial(jax.jit, static_argnums=1)
def _side_by_side(leaves: list[jax.Array], count: int) -> jax.Array:
    return jnp.hstack([jnp.broadcast_to(leaf, (count, leaf.shape[1])) for leaf in leaves])


class Packing:
    def __init__(self, example: Any) -> None:
        self.tree: Any
        leaves, self.tree = jax.tree.flatten(example)
        self.fields = [(leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves]
        ends = np.cumsum([math.prod(shape) for shape, _ in self.fields]).tolist()
        self.spans = list(map(slice, [0, *ends[:-1]], ends, strict=True))
        self.size = ends[-1]

    @staticmethod
    def pack(tree: Any) -> jax.Array:
        return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])

    def fill(self, table: np.ndarray, tree: Any, rows: slice) -> Any:
        """Write ``rows`` of each leaf to ``table``, or the whole leaf if it has no leading axis.

        Returns the same tree, as views of the table.
        """
        views = []
        for leaf, (shape, _), span in zip(
            self.tree.flatten_up_to(tree), self.fields, self.spans, strict=True
        ):
            views.append(table[:, span].reshape(len(table), *shape))
            views[-1][:] = leaf[rows] if np.ndim(leaf) > len(shape) else leaf
        return self.tree.unflatten(views)

    def send(self, tree: Any, rows: slice, capacity: int, device: Any) -> tuple[jax.Array, Any]:
        """As ``fill``, but the table is made on ``device``, so a common leaf travels only once."""
        leaves, views = [], []
        for leaf, (shape, _) in zip(self.tree.flatten_up_to(tree), self.fields, strict=True):
            is_own = np.ndim(leaf) > len(shape)
            leaf = leaf[rows] if is_own else np.broadcast_to(leaf, (1, *shape))
            flat = leaf.reshape(len(leaf), -1).astype(float)
            leaves.append(padded(flat, capacity) if is_own else flat)
            views.append(np.broadcast_to(leaf, (rows.stop - rows.start, *shape)))
        return _side_by_side(jax.device_put(leaves, device), capacity), self.tree.unflatten(views)

    def unpack(self, rows: Any) -> Any:
        """The inverse of ``pack``, for one row or for many."""
        leaves = []
        for (shape, dtype), span in zip(self.fields, self.spans, strict=True):
            leaf = rows[..., span].reshape(rows.shape[:-1] + shape)
            leaves.append(leaf if dtype == leaf.dtype else leaf.astype(dtype))
        return self.tree.unflatten(leaves)
