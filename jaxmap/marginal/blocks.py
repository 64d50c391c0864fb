"""The effects' Hessian as independent blocks, each found with one product per column."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Product = Callable[[jax.Array], jax.Array]
Loss = Callable[[jax.Array], jax.Array]  # of the effects

_COLUMN_VALUES = 1 << 20


class Blocks:
    def __init__(self, component: np.ndarray) -> None:
        """Effects with different labels in ``component`` are taken to be independent."""
        _, self.component, counts = np.unique(component, return_inverse=True, return_counts=True)
        self.size, self.width = len(component), int(counts.max())
        # Small components share a block, so that one large one does not multiply the memory.
        order = np.lexsort((self.component, counts[self.component]))
        rows = []
        for count in np.unique(counts):
            members, fill = (
                order[counts[self.component[order]] == count],
                self.width // count * count,
            )
            members = np.append(members, np.full(-len(members) % fill, self.size)).reshape(-1, fill)
            rows.append(
                np.pad(members, ((0, 0), (0, self.width - fill)), constant_values=self.size)
            )
        self.index = np.concatenate(rows)  # by block and column; ``size`` marks an empty place
        self.place = np.argsort(self.index, None)[: self.size]
        self.is_in_order = np.array_equal(self.index.ravel(), np.arange(self.size))

    def split(self, vector: jax.Array) -> jax.Array:
        if self.is_in_order:
            return vector.reshape(self.index.shape)
        return jnp.pad(vector, (0, 1))[self.index]

    def join(self, parts: jax.Array) -> jax.Array:
        return parts.ravel() if self.is_in_order else parts.ravel()[self.place]

    def multiply(self, matrices: jax.Array, vector: jax.Array) -> jax.Array:
        return self.join(jnp.sum(matrices * self.split(vector)[:, None], -1))

    def hessian(self, product: Product, work: int) -> jax.Array:
        """By block, row and column. An empty place has a one on the diagonal."""

        def column(number: jax.Array) -> jax.Array:
            return self.split(product((self.place % self.width == number).astype(float)))

        numbers, at_once = jnp.arange(self.width), max(_COLUMN_VALUES // work, 2)
        if self.width <= at_once:
            columns = jax.vmap(column)(numbers)
        else:
            columns = jax.lax.map(jax.checkpoint(column), numbers, batch_size=at_once)
        return jnp.moveaxis(columns, 0, -1) + (self.index == self.size)[:, None] * np.eye(
            self.width
        )

    def identify_outputs(self, linear: Product) -> jax.Array:
        """The block that each output depends on, for a map that mixes no two blocks."""
        weights = uneven(self.size)
        ratios = linear(weights * (self.place // self.width)) / linear(weights)
        return jnp.round(jnp.nan_to_num(ratios)).clip(0, len(self.index) - 1).astype(int)

    def leaks(self, product: Product) -> jax.Array:
        """Whether any two components are coupled. Their numbers differ in at least one bit."""

        def leak(bit: jax.Array) -> jax.Array:
            chosen = (self.component >> bit) & 1 == 1
            return jnp.any(~chosen & (jnp.abs(product(chosen * uneven(self.size))) > 0))

        return jax.lax.map(leak, jnp.arange(int(self.component.max()).bit_length())).any()


def uneven(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(1, 2, size)


def components(spread: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """Label the connected components of a graph, given only a way to reach a set's neighbours.

    Random sets are grown until they are closed. A component is wholly in or out of each, so its
    members share a signature. Two components that share one by chance merely share a block.
    """
    density = np.repeat([1 / 2, 1 / 6, 1 / 24, 1 / 96], 16)[:, None]
    sets = np.random.default_rng(0).uniform(size=(len(density), size)) < density
    for _ in range(30):
        sets, before = sets | spread(sets), sets
        if np.array_equal(sets, before):
            return np.packbits(sets, 0).T.copy().view(np.uint64).ravel()
    return np.zeros(size, int)  # only a long chain takes this many steps
