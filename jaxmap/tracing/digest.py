"""A digest of a traced program and its constants, which two traces share only if they agree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend import core

from jaxmap.tracing.walker import CALLS, get_bodies


def compute_digest(value: Any) -> bytes:
    """``value`` may nest jaxprs, arrays and containers. Anything else counts by its ``repr``."""
    hasher = xxhash.xxh3_128()
    body_digests: dict[core.Jaxpr, bytes] = {}

    def add(item: Any) -> None:
        if isinstance(item, core.Jaxpr):
            if item not in body_digests:
                body_digests[item] = compute_digest(_describe_jaxpr(item))
            hasher.update(body_digests[item])
        elif isinstance(item, jax.core.Tracer):  # a value of an enclosing transformation
            hasher.update(f"tracer {id(item)};".encode())
        elif isinstance(item, np.ndarray | jax.Array):
            is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
            with jax.ensure_compile_time_eval():
                array = np.asarray(jax.random.key_data(item) if is_key else item)
            hasher.update(f"{array.dtype}{array.shape}".encode())
            hasher.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        elif isinstance(item, list | tuple | Mapping):
            hasher.update(f"{len(item)} items;".encode())
            for element in item.items() if isinstance(item, Mapping) else item:
                add(element)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            add([type(item), *(getattr(item, field.name) for field in dataclasses.fields(item))])
        else:
            hasher.update(f"{item!r};".encode())

    add(value)
    return hasher.digest()


def _describe_jaxpr(jaxpr: core.Jaxpr) -> list[Any]:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}
    structure: list[Any] = [var.aval for var in inputs]
    contents: list[Any] = list(jaxpr.consts)

    def add_atoms(atoms: list[Any]) -> None:
        structure.append([numbers[a] if isinstance(a, core.Var) else a.aval for a in atoms])
        contents.extend(a.val for a in atoms if isinstance(a, core.Literal))

    for eqn in jaxpr.eqns:
        structure.append(eqn.primitive.name)
        add_atoms(eqn.invars)
        # The derivative rules of a call are new closures in every trace.
        contents.append(get_bodies(eqn) if eqn.primitive.name in CALLS else eqn.params)
    add_atoms(jaxpr.outvars)
    return [repr(structure), contents]
