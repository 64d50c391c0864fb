"""Forward derivatives for a function that has only reverse ones, as one that calls ``odeint`` has.

The slope along a direction is the gradient times it. A Hessian is symmetric, so its product with a
direction is the gradient of that slope.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Scalar = Callable[..., jax.Array]


def with_forward_mode(function: Scalar) -> Scalar:
    """A scalar function of any arrays, which either mode can then differentiate twice."""

    def wrapped(*args: Any) -> jax.Array:
        leaves, tree = jax.tree.flatten(args)
        return _forward(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))(*leaves)

    return wrapped


def _moving(tangents: tuple) -> tuple[int, ...]:
    return tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero))


def _slope(gradients: tuple, tangents: tuple) -> Any:
    return sum(jnp.sum(g * tangents[i]) for g, i in zip(gradients, _moving(tangents), strict=True))


def _forward(function: Scalar) -> Scalar:
    def rule(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        gradients = _gradient(function, _moving(tangents))(*primals)
        return result(*primals), _slope(gradients, tangents)

    result = jax.custom_jvp(function)
    result.defjvp(rule, symbolic_zeros=True)
    return result


def _gradient(function: Scalar, inputs: tuple[int, ...]) -> Callable[..., tuple]:
    def rule(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        def slope(*primals: Any) -> Any:
            return _slope(jax.grad(function, _moving(tangents))(*primals), tangents)

        return result(*primals), jax.grad(slope, inputs)(*primals)

    result = jax.custom_jvp(jax.grad(function, inputs))
    result.defjvp(rule, symbolic_zeros=True)
    return result
