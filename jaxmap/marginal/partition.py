"""The loss of each independent part of the effects, so that each part can take its own step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.marginal.blocks import Blocks, Loss, Product, uneven
from jaxmap.marginal.convexity import flatten_summands

# From a point of the effects to each part's increase in loss over some base point.
Increase = Callable[[jax.Array], jax.Array]


class Partition:
    """This base has one part, which holds all the effects."""

    count = 1

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def sum_parts(self, values: jax.Array) -> jax.Array:
        """From a value for each effect to their sum for each part."""
        return jnp.sum(values, keepdims=True)

    def expand_parts(self, values: jax.Array) -> jax.Array:
        """From a value for each part to one that broadcasts against the effects."""
        return values

    def measure_from(self, base: jax.Array, base_loss: Any = None) -> Increase:
        """``base_loss`` saves an evaluation, where the caller has it."""
        base_loss = self.loss(base) if base_loss is None else base_loss
        return lambda effects: self.loss(effects)[None] - base_loss


class Components(Partition):
    """A part for each connected component of the Hessian."""

    def __init__(self, loss: Loss, blocks: Blocks) -> None:
        super().__init__(loss)
        self.labels, self.count = blocks.component, int(blocks.component.max()) + 1
        self.compute_terms = flatten_summands(loss, blocks.size)
        self.term_owners = self.find_owners(self.compute_terms)

    def sum_parts(self, values: jax.Array) -> jax.Array:
        if np.array_equal(self.labels, np.arange(len(self.labels))):
            return values
        return jax.ops.segment_sum(values, self.labels, self.count)

    def expand_parts(self, values: jax.Array) -> jax.Array:
        return values[self.labels]

    def find_owners(self, function: Product) -> jax.Array:
        """For each output, the only component that it depends on, or ``count`` if there is none.

        The owner is read bit by bit, from the derivatives along the components that have the bit
        and along the others. A tangent of NaN shows dependence where a derivative has underflowed.
        A finite one shows independence where a design matrix has zeros.
        """
        point = jnp.asarray(uneven(len(self.labels)) / 10)
        outputs, linear = jax.linearize(function, point)
        if self.count == 1:
            return jnp.zeros(outputs.shape, int)
        bit_count = (self.count - 1).bit_length()

        def read_owners(tangent: jax.Array) -> jax.Array:
            def read_bit(bit: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                owners, is_unique = carry
                sides = (self.labels >> bit) & 1 == np.array([[0], [1]])
                is_reached = jax.vmap(linear)(jnp.where(sides, tangent, 0.0)) != 0
                return owners + (is_reached[1] << bit), is_unique & (is_reached[0] != is_reached[1])

            initial = jnp.zeros(outputs.shape, int), jnp.ones(outputs.shape, bool)
            owners, is_unique = jax.lax.fori_loop(0, bit_count, read_bit, initial)
            return jnp.where(is_unique, owners, self.count)

        return jax.lax.map(read_owners, jnp.stack([point * jnp.nan, point])).min(0)

    def measure_from(self, base: jax.Array, base_loss: Any = None) -> Increase:
        base_terms = self.compute_terms(base)

        def compute_increase(effects: jax.Array) -> jax.Array:
            """Step -1 moves all the components, and credits each term to its owner.

            If a term without an owner changes, such as a total that a scan carries, each moved
            component is then measured alone.
            """
            is_moved = self.sum_parts((effects != base).astype(float)) > 0
            numbers = jnp.arange(self.count)

            def measure(carry: tuple[Any, ...]) -> tuple[Any, ...]:
                number, increases = carry
                is_first = number < 0
                point = jnp.where(is_first | (self.labels == number), effects, base)
                changes = self.compute_terms(point) - base_terms
                sums = jax.ops.segment_sum(changes, self.term_owners, self.count + 1)
                alone = jnp.where(numbers == number, sums.sum(), increases)
                increases = jnp.where(is_first, jnp.where(is_moved, sums[:-1], 0.0), alone)
                is_pending = is_moved & (numbers > number) & ~(is_first & (sums[-1] == 0))
                return jnp.where(is_pending, numbers, self.count).min(), increases

            initial = jnp.array(-1, int), jnp.zeros(self.count)
            return jax.lax.while_loop(lambda carry: carry[0] < self.count, measure, initial)[1]

        return compute_increase
