"""The properties of a traced function that decide how it is best compiled."""

import math
from typing import NamedTuple

from jax.extend import core

from jaxmap.tracing.walker import get_bodies, get_size, iterate_equations

_TIGHT_LOOP_VALUES = 8  # a scan step that computes no more runs well without lanes
_FEW_PRODUCTS = 512  # below this many multiplications, a call to BLAS costs more than it saves
_LIBRARY_CALLS = {
    *("cholesky", "conv_general_dilated", "eig", "eigh", "ffi_call", "fft", "lu", "pure_callback"),
    *("qr", "sort", "svd", "top_k", "triangular_solve", "tridiagonal_solve"),
}


class CostProfile(NamedTuple):
    has_recursion: bool  # a scan whose steps are long chains, which only lanes can overlap
    needs_library: bool  # products of matrices, factorisations or sorts


def is_reverse_only(jaxpr: core.Jaxpr) -> bool:
    return any(eqn.primitive.name == "custom_vjp_call" for eqn in iterate_equations(jaxpr))


def measure_largest_array(jaxpr: core.Jaxpr) -> int:
    return max((get_size(v) for eqn in iterate_equations(jaxpr) for v in eqn.outvars), default=1)


def profile_cost(jaxpr: core.Jaxpr) -> CostProfile:
    eqns = list(iterate_equations(jaxpr))
    step_sizes = [
        sum(get_size(var) for inner in iterate_equations(*get_bodies(eqn)) for var in inner.outvars)
        for eqn in eqns
        if eqn.primitive.name == "scan"
    ]
    has_recursion = max(step_sizes, default=0) > _TIGHT_LOOP_VALUES
    return CostProfile(has_recursion, any(map(_needs_library, eqns)))


def _needs_library(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name in _LIBRARY_CALLS
    left, right = map(get_size, eqn.invars)
    product_count = math.isqrt(left * right * get_size(eqn.outvars[0]))
    return product_count > max(left, right, _FEW_PRODUCTS)
