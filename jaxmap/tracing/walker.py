"""The one jaxpr walker: it knows where equations nest, and how values cross those boundaries.

An analysis subclasses ``Interpreter`` or ``Dataflow`` and states only its rule for one equation.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import jax
from jax.extend import core

type Atom = core.Var | core.Literal
type Path = tuple[int, ...]  # the positions of the nested equations that lead to a jaxpr

# Calls without a derivative rule of their own, so their intermediate values can be differentiated.
PLAIN_CALLS = frozenset({"jit", "remat2", "closed_call"})
_COMPOSITE = "call_hi_primitive"  # such as einsum or custom_root, which JAX expands when lowering
CALLS = PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call", _COMPOSITE}
CONTROL_FLOW = frozenset({"scan", "while", "cond"})


def get_bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    if eqn.primitive.name != _COMPOSITE:
        return list(core.jaxprs_in_params(eqn.params))
    avals = tuple(atom.aval for atom in eqn.invars)
    return [
        _expand_composite(eqn.primitive, tuple(eqn.params.items()), avals, jax.enable_x64.value)
    ]


@lru_cache(maxsize=256)
def _expand_composite(primitive: core.Primitive, params: Any, avals: Any, x64: bool) -> core.Jaxpr:
    operands = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    return jax.jit(partial(primitive.bind, **dict(params))).trace(*operands).lojax.jaxpr


def get_shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def get_size(atom: Any) -> int:
    return getattr(atom.aval, "size", 1)


def get_dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", None)


def iterate_equations(*jaxprs: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation at any depth, each before those of its bodies."""
    for jaxpr in jaxprs:
        for eqn in jaxpr.eqns:
            yield eqn
            yield from iterate_equations(*get_bodies(eqn))


def map_jaxprs(
    jaxpr: core.Jaxpr,
    transform: Callable[[core.Jaxpr], core.Jaxpr],
    can_enter: Callable[[core.JaxprEqn], bool] = lambda _: True,
) -> core.Jaxpr:
    """Apply ``transform`` to ``jaxpr``, and then to the bodies in its result, at any depth."""

    def map_parameter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(map_parameter, value))
        return map_body(value) if isinstance(value, core.Jaxpr) else value

    def map_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if not can_enter(eqn) or all(map_body(body) is body for body in get_bodies(eqn)):
            return eqn
        return eqn.replace(params={key: map_parameter(v) for key, v in eqn.params.items()})

    @cache  # a function that is called twice is then still lowered once
    def map_body(body: core.Jaxpr) -> core.Jaxpr:
        body = transform(body)
        return replace_equations(body, list(map(map_equation, body.eqns)))

    return map_body(jaxpr)


def replace_equations(jaxpr: core.Jaxpr, eqns: list[core.JaxprEqn]) -> core.Jaxpr:
    """Returns ``jaxpr`` itself if nothing differs, since JAX caches lowerings by identity."""
    is_same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if is_same else jaxpr.replace(eqns=eqns)


def _split[T](values: Sequence[T], *counts: int) -> list[list[T]]:
    return [list(values[a:b]) for a, b in pairwise([0, *accumulate(counts), len(values)])]


def split_scan_operands[T](eqn: core.JaxprEqn, operands: Sequence[T]) -> list[list[T]]:
    """The constants, the initial carry and the scanned inputs, which have one more axis outside."""

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(get_shape(a) == get_shape(b) for a, b in zip(outer, inner, strict=True))

    body = eqn.params["jaxpr"]
    carry_count = count_unstacked(eqn.outvars, body.outvars)
    return _split(operands, count_unstacked(eqn.invars, body.invars) - carry_count, carry_count)


def split_while_operands[T](eqn: core.JaxprEqn, operands: Sequence[T]) -> list[list[T]]:
    """The constants of the condition, those of the body, and the initial carry."""
    return _split(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


class Interpreter[T]:
    """Runs a jaxpr on values of type ``T``, entering the primitives named in ``entered``."""

    entered: frozenset[str] = CALLS | CONTROL_FLOW
    path: Path = ()

    def read_constant(self, atom: Atom, value: Any) -> T:
        raise NotImplementedError

    def apply(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        """The results of an equation that is not entered."""
        raise NotImplementedError

    def run_scan(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        return self.apply(eqn, operands)

    def run_while(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        return self.apply(eqn, operands)

    def run_cond(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        return self.apply(eqn, operands)

    def run(self, jaxpr: core.Jaxpr, inputs: Sequence[T]) -> list[T]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[var] = self.read_constant(var, constant)

        def read(atom: Atom) -> T:
            is_literal = isinstance(atom, core.Literal)
            return self.read_constant(atom, atom.val) if is_literal else values[atom]  # type: ignore[index,union-attr]

        path = self.path
        for position, eqn in enumerate(jaxpr.eqns):
            operands, name = list(map(read, eqn.invars)), eqn.primitive.name
            if name not in self.entered:
                results = self.apply(eqn, operands)
            else:
                self.path = (*path, position)
                if name in CALLS:
                    results = self.run(get_bodies(eqn)[0], operands)
                else:
                    results = getattr(self, f"run_{name}")(eqn, operands)
                self.path = path
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


class Dataflow[T](Interpreter[T]):
    """An analysis over a finite lattice, whose loops are iterated to a fixed point (Kildall 1973).

    ``visits`` holds each equation that was applied, with its operands at the fixed point.
    """

    def __init__(self) -> None:
        self.visits: list[tuple[core.JaxprEqn, list[T]]] = []

    def join(self, first: T, second: T) -> T:
        raise NotImplementedError

    def transfer(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        raise NotImplementedError

    def apply(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        self.visits.append((eqn, operands))
        return self.transfer(eqn, operands)

    def _iterate(self, step: Callable[[list[T]], list[T]], carry: list[T]) -> list[T]:
        """The carry at its fixed point, followed by the other results of ``step``."""
        visit_count = len(self.visits)
        while True:
            results = step(carry)
            joined = list(map(self.join, carry, results[: len(carry)], strict=True))
            if joined == carry:
                return carry + results[len(carry) :]
            carry = joined
            del self.visits[visit_count:]

    def run_scan(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        constants, initial, inputs = split_scan_operands(eqn, operands)
        body = eqn.params["jaxpr"]
        return self._iterate(lambda carry: self.run(body, constants + carry + inputs), initial)

    def run_while(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        test_constants, constants, initial = split_while_operands(eqn, operands)

        def step(carry: list[T]) -> list[T]:
            (predicate,) = self.run(eqn.params["cond_jaxpr"], test_constants + carry)
            results = self.run(eqn.params["body_jaxpr"], constants + carry)
            return [self.join(predicate, result) for result in results]

        return self._iterate(step, initial)

    def run_cond(self, eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
        branches = [self.run(branch, operands[1:]) for branch in eqn.params["branches"]]
        return [reduce(self.join, cases, operands[0]) for cases in zip(*branches, strict=True)]
