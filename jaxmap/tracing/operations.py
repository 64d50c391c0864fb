"""JAX's primitives by kind, for the analyses that follow single elements through a program.

A primitive that is in no table is treated as if every result depended on every operand.
"""

from typing import Any

from jax.extend import core

from jaxmap.tracing.walker import get_shape

_ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square sub tan tanh tanpi xor zeta
    """.split()  # noqa: SIM905
)
# These copy elements of their operands to positions that the parameters alone fix.
MOVEMENTS = frozenset(
    """broadcast_in_dim concatenate copy device_put name optimization_barrier pad reshape rev
    sharding_constraint slice split squeeze stack stage stop_gradient tile transpose unstack
    """.split()  # noqa: SIM905
)
IDEMPOTENT_REDUCTIONS = frozenset({"reduce_max", "reduce_min", "reduce_and", "reduce_or"})
REDUCTIONS = IDEMPOTENT_REDUCTIONS | {"reduce_sum", "reduce_prod", "reduce_xor"}
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
SCATTERS = frozenset(
    {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
)
_FACTORISATIONS = frozenset({"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"})


def is_elementwise(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "bitcast_convert_type":  # between widths, it gains or loses an axis
        return get_shape(eqn.invars[0]) == get_shape(eqn.outvars[0])
    return eqn.primitive.name in _ELEMENTWISE


def get_index_positions(eqn: core.JaxprEqn) -> range:
    """The positions of the operands that are indices into the first one."""
    name = eqn.primitive.name
    if name == "gather" or name in SCATTERS:
        return range(1, 2)
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(name, len(eqn.invars))
    return range(first, len(eqn.invars))


def get_core_axes(eqn: core.JaxprEqn) -> list[tuple[int, ...]] | None:
    """For each operand, the axes within which elements are mixed; the others are batch axes.

    None if the primitive is not known to treat batch axes independently.
    """
    name, ranks = eqn.primitive.name, [len(get_shape(atom)) for atom in eqn.invars]
    if name in ("argmax", "argmin") or name in REDUCTIONS:
        return [tuple(eqn.params["axes"])]
    if name in ("top_k", "lu_pivots_to_permutation"):
        return [(eqn.params.get("axis", ranks[0] - 1),)]
    if name == "sort":
        return [(eqn.params["dimension"],)] * len(ranks)
    if name not in _FACTORISATIONS:
        return None
    axes: list[tuple[int, ...]] = [(rank - 2, rank - 1) for rank in ranks]
    if name == "triangular_solve":  # each right-hand side is solved alone
        axes[1] = (ranks[1] - 1 - eqn.params["left_side"],)
    return axes


def restore_core_axes(eqn: core.JaxprEqn, reduced: Any, result: core.Var) -> Any:
    """An operand reduced over its core axes with ``keepdims``, as it broadcasts to ``result``."""
    if "axes" in eqn.params:
        return reduced.reshape(get_shape(result))
    missing_count = reduced.ndim - len(get_shape(result))  # eigenvalues and pivots lack an axis
    return reduced.reshape(reduced.shape[: reduced.ndim - missing_count])
