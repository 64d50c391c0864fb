"""Quotients and powers with cheaper derivatives than JAX's, which are finite at zero data."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from jaxmap.model import special
from jaxmap.model.primitives import Operation, define_primitive, elementwise, once


def _multiply_by_reciprocal(x: jax.Array, y: jax.Array) -> jax.Array:
    """For tangents only: it rounds twice, and gives zero where |y| is above 4e307."""
    return x * (1 / y)


def _divide_tangent(tangent: jax.Array, y: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(tangent.shape, jnp.shape(y))
    return _QUICK_QUOTIENT.bind(jnp.broadcast_to(tangent, shape), y)


def _transpose_quotient(cotangent: Any, x: Any, y: jax.Array) -> tuple[jax.Array, None]:
    quotient = _divide_tangent(ad.instantiate_zeros(cotangent), y)
    # Under vmap, y alone may be batched, and x is then broadcast.
    axes = tuple(k for k, size in enumerate(x.aval.shape or (1,) * quotient.ndim) if size == 1)
    return quotient.sum(axes).reshape(x.aval.shape), None


def _differentiate_quotient(primitive: core.Primitive, primals: Any, tangents: Any) -> Any:
    """(dx - q dy) / y, in the order of JAX's own rule, so that the same intermediates overflow."""
    (_, y), (dx, dy), quotient = primals, tangents, primitive.bind(*primals)
    if isinstance(dy, ad.Zero):
        return quotient, _divide_tangent(dx, y)
    if isinstance(dx, ad.Zero):
        return quotient, quotient * -_divide_tangent(dy, y)
    return quotient, _divide_tangent(dx - quotient * dy, y)


_EXACT_QUOTIENT = define_primitive("div", jax.lax.div, 2)
_QUICK_QUOTIENT = define_primitive("div", _multiply_by_reciprocal, 2)
ad.primitive_jvps[_EXACT_QUOTIENT] = partial(_differentiate_quotient, _EXACT_QUOTIENT)
ad.primitive_jvps[_QUICK_QUOTIENT] = partial(_differentiate_quotient, _QUICK_QUOTIENT)
ad.primitive_transposes[_QUICK_QUOTIENT] = _transpose_quotient


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """JAX's quotient, whose derivatives of every order share one reciprocal of ``y``."""
    return _EXACT_QUOTIENT.bind(x, y)


def _compute_power(x: jax.Array, y: jax.Array) -> jax.Array:
    """As exp(y log |x|), which a CPU can vectorise, with the special cases of C's ``pow``."""
    size = jnp.where((y == 0) | (jnp.abs(x) == 1), 1.0, jnp.exp(y * special.log(jnp.abs(x))))
    is_whole = y == jnp.floor(y)
    signed = jnp.where(is_whole & (y / 2 != jnp.floor(y / 2)) & jnp.signbit(x), -size, size)
    return once(jnp.where((x < 0) & (x > -jnp.inf) & ~is_whole, jnp.nan, signed))


def _define_power(compute_value: Operation) -> Operation:
    """``power(x, y, *factors)`` is ``x ** y``, where ``x`` is a multiple of constant ``factors``.

    Where a factor is zero, so is ``x`` for all parameters, and the derivatives are zero. JAX's
    chain rule would multiply that zero by an infinite slope.
    """

    def compute_base_slope(_: Any, x: jax.Array, y: jax.Array, is_fixed: Any) -> jax.Array:
        return y * jnp.where(is_fixed, 0.0, primitive(x, y - 1, is_fixed))

    def compute_exponent_slope(result: jax.Array, x: jax.Array, _: Any, is_fixed: Any) -> jax.Array:
        return jnp.where(is_fixed, 0.0, result) * special.log(jnp.where(x == 0, 1.0, x))

    primitive = elementwise(
        "pow",
        lambda x, y, is_fixed: jnp.broadcast_arrays(compute_value(x, y), is_fixed)[0],
        compute_base_slope,
        compute_exponent_slope,
        None,
    )

    def power(x: jax.Array, y: jax.Array, *factors: jax.Array) -> jax.Array:
        return primitive(x, y, reduce(jnp.logical_or, [one == 0 for one in factors], np.False_))

    return power


vectorized_power = _define_power(_compute_power)
exact_power = _define_power(jax.lax.pow)
