"""Elementwise operations with their own derivatives, and loops that XLA can vectorise."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

LEAST_ARRAY = 8  # values; on fewer, a vectorised form gains nothing

Operation = Callable[..., jax.Array]
Elementwise = Callable[[jax.Array], jax.Array]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def elementwise(name: str, value: Operation, *slopes: Operation | None) -> Operation:
    """Each of ``slopes`` gives the derivative in one operand, from the result and the operands."""
    primitive = define_primitive(name, value, len(slopes))
    rules = (slope and (lambda dx, *at, slope=slope: dx * slope(*at)) for slope in slopes)
    ad.defjvp2(primitive, *rules)
    return lambda *operands: primitive.bind(*operands)


def define_primitive(name: str, value: Operation, operand_count: int) -> core.Primitive:
    """An elementwise primitive, as yet without derivatives.

    Not a ``custom_jvp``: inside a scan, JAX may drop that rule for a second derivative and
    differentiate the bit shifts instead.
    """
    primitive = core.Primitive(f"jaxmap_{name}")
    primitive.def_impl(jax.jit(value))
    primitive.def_abstract_eval(
        lambda *xs: jax.core.ShapedArray(np.broadcast_shapes(*(x.shape for x in xs)), xs[0].dtype)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(value, multiple_results=False))
    (batching.defbroadcasting if operand_count > 1 else batching.defvectorized)(primitive)
    return primitive


# Without the barrier, XLA sums a series again for each use of its result.
once = jax.lax.optimization_barrier


def apart(function: Elementwise) -> Elementwise:
    """As a flat loop of its own. Fused with a stack or a short last axis, it would be scalar."""
    return lambda x: (
        once(function(once(x.ravel()))).reshape(x.shape) if x.size >= LEAST_ARRAY else function(x)
    )


def has_short_rows(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] < 2 * LEAST_ARRAY and math.prod(shape) >= 4 * LEAST_ARRAY


def looped(function: Elementwise) -> Elementwise:
    return lambda x: apart(function)(x) if has_short_rows(x.shape) else once(function(x))
