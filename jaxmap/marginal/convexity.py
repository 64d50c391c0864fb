"""Whether a loss can have several minima in the effects, and the residuals that locate them.

A generalised linear model's loss is a sum of squares of affine functions of the effects, and of
link functions (exp, log, logistic) of them. Anything else counts as multimodal: a nonlinear
function of a square, as in a Student-t density; the exponential of a log density, as in a mixture;
the square of a nonlinear mean; and any operation that is not listed here.
"""

from collections.abc import Callable
from enum import Flag, auto
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmap.marginal.blocks import Loss, uneven
from jaxmap.tracing.evaluation import bind_equation
from jaxmap.tracing.operations import MOVEMENTS
from jaxmap.tracing.summands import summands
from jaxmap.tracing.walker import (
    PLAIN_CALLS,
    Atom,
    Dataflow,
    Interpreter,
    get_dtype,
    split_scan_operands,
)

_LINEAR = MOVEMENTS | {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "convert_element_type"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"),
}
_BILINEAR = {"mul", "dot_general", "conv_general_dilated"}
_LINEAR_IN_ONE = {"div": 0, "triangular_solve": 1}  # the operand
_POWERS = {"square", "integer_pow", "pow"}
_PIECEWISE_LINEAR = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min"}
_EXPONENTIALS = {"exp", "exp2", "expm1", *_POWERS}
_LINKS = {"log", "log1p", "logistic", "sqrt", "lgamma", "log_beta", *_LINEAR_IN_ONE}

# Where a link's curvature is tested. Farther out, the rounding of log(1 - p) would dominate it.
_PROBE_SCALES = np.linspace(-6, 6, 24)
_CURVATURE_NOISE = 1e-6  # relative to the slope


class _Form(Flag):
    """What has been applied to the effects on the way to a value."""

    CONSTANT = 0
    AFFINE = auto()
    LINK = auto()
    SQUARE = auto()
    MULTIMODAL = auto()


class _FormAnalysis(Dataflow[_Form]):
    def read_constant(self, atom: Atom, value: Any) -> _Form:
        return _Form.CONSTANT

    def join(self, first: _Form, second: _Form) -> _Form:
        return first | second

    def transfer(self, eqn: core.JaxprEqn, operands: list[_Form]) -> list[_Form]:
        form = reduce(self.join, operands, _Form.CONSTANT)
        form = form and form | _classify_operation(eqn, operands, form)
        is_real = (jnp.issubdtype(get_dtype(var), jnp.inexact) for var in eqn.outvars)
        return [form if flag else _Form.CONSTANT for flag in is_real]


def _get_name(eqn: core.JaxprEqn) -> str:
    return eqn.primitive.name.removeprefix("jaxmap_")


def _is_square(eqn: core.JaxprEqn, operands: list[_Form]) -> bool:
    """Whether this is a constant power of the first operand, or a product of two that vary."""
    if _get_name(eqn) in _POWERS:
        return bool(operands[0]) and not any(operands[1:])
    return _get_name(eqn) in _BILINEAR and all(operands)


def _classify_operation(eqn: core.JaxprEqn, operands: list[_Form], form: _Form) -> _Form:
    name = _get_name(eqn)
    if _is_square(eqn, operands):
        return _Form.SQUARE if form == _Form.AFFINE else _Form.MULTIMODAL
    if name in _LINEAR or name in _BILINEAR:
        return form
    if name in _LINEAR_IN_ONE and operands[_LINEAR_IN_ONE[name]]:
        return _Form.MULTIMODAL if all(operands) else form
    if _Form.SQUARE in form:
        return _Form.MULTIMODAL
    if name in _PIECEWISE_LINEAR:
        return form
    is_link = name in _LINKS or (name in _EXPONENTIALS and form == _Form.AFFINE)
    return _Form.LINK if is_link else _Form.MULTIMODAL


def detect_multimodality(loss: Loss, size: int) -> jax.Array:
    """False if the trace is a generalised linear model's, whose terms are convex for this data."""
    jaxpr = jax.make_jaxpr(loss)(jnp.zeros(size))
    (form,) = _FormAnalysis().run(jaxpr, [_Form.AFFINE])
    if _Form.MULTIMODAL in form or _Form.LINK not in form:
        return jnp.array(_Form.MULTIMODAL in form)

    # The signs of the links' coefficients are data, so convexity is tested at run time.
    compute_terms, direction = flatten_summands(loss, size), uneven(size)

    def compute_slopes(scale: jax.Array) -> jax.Array:
        return jax.jvp(compute_terms, (scale * direction,), (direction,))[1]

    def detect_concavity(scale: jax.Array) -> jax.Array:
        slopes, curvatures = jax.jvp(compute_slopes, (scale,), (jnp.ones(()),))
        return jnp.any(curvatures < -_CURVATURE_NOISE * (1 + jnp.abs(slopes)))

    return jax.lax.map(detect_concavity, _PROBE_SCALES).any()


def flatten_summands(loss: Loss, size: int) -> Callable[[jax.Array], jax.Array]:
    """From the effects to a vector whose sum is the loss."""
    compute_summands = summands(loss, jnp.zeros(size))
    return jax.jit(lambda effects: _flatten(compute_summands(effects)))


def extract_residuals(loss: Loss, size: int) -> Callable[[jax.Array], jax.Array]:
    """From the effects to every value that depends on them and that the loss squares."""
    jaxpr, analysis = jax.make_jaxpr(loss)(jnp.zeros(size)), _FormAnalysis()
    analysis.run(jaxpr, [_Form.AFFINE])
    squares = {
        id(eqn)
        for eqn, operands in analysis.visits
        if _is_square(eqn, operands) or (_get_name(eqn) == "abs" and operands[0])
    }

    def compute_residuals(effects: jax.Array) -> jax.Array:
        recorder = _OperandRecorder(squares)
        recorder.run(jaxpr, [effects])
        return _flatten(recorder.operands)

    return jax.jit(compute_residuals)


class _OperandRecorder(Interpreter[Any]):
    """Evaluates a jaxpr, and keeps the first operand of the equations with these ids."""

    entered = PLAIN_CALLS | {"scan"}

    def __init__(self, equation_ids: set[int]) -> None:
        self.equation_ids = equation_ids
        self.operands: list[jax.Array] = []

    def read_constant(self, atom: Atom, value: Any) -> Any:
        return value

    def apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if id(eqn) in self.equation_ids:
            self.operands.append(operands[0])
        return bind_equation(eqn, operands)

    def run_scan(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        constants, initial, inputs = split_scan_operands(eqn, operands)

        def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], Any]:
            recorder = _OperandRecorder(self.equation_ids)
            results = recorder.run(eqn.params["jaxpr"], constants + carry + rows)
            return results[: len(carry)], (results[len(carry) :], recorder.operands)

        options = {name: eqn.params[name] for name in ("length", "reverse")}
        carry, (outputs, recorded) = jax.lax.scan(step, initial, inputs, **options)
        self.operands += recorded
        return carry + outputs


def _flatten(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, arrays)])
