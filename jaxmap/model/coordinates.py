"""The coordinate whose density is maximised, and its Jacobian.

For a map ``g`` from the parameters to the coordinate, the density there is
``p(theta) / |det dg/dtheta|``. On a simplex or a constrained matrix, ``theta`` stands for the free
entries, as in NumPyro's Jacobians.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from jaxmap.errors import ModelError
from jaxmap.model.model import Site, Values
from jaxmap.model.program import TRACING, ModelProgram
from jaxmap.model.supports import chart_for
from jaxmap.tracing.program import trace_function

NAMED_MAPS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "log": jnp.log,
    "log1p": jnp.log1p,
    "log10": jnp.log10,
    "exp": jnp.exp,
    "logit": jax.scipy.special.logit,
    "probit": jax.scipy.special.ndtri,
    "atanh": jnp.arctanh,
    "sqrt": jnp.sqrt,
    "square": jnp.square,
    "variance": jnp.square,
    "reciprocal": jnp.reciprocal,
    "precision": lambda sd: sd**-2,
}
MAX_DENSE_JACOBIAN = 2_000
_NAMES = ("declared", "unconstrained", *NAMED_MAPS)


def trace_coordinates(spec: Any, program: ModelProgram) -> tuple[Any, Hashable]:
    """``spec`` with each function replaced by its trace, and a key that identifies the result."""

    def trace(choice: Any, argument: Any) -> tuple[Any, Hashable]:
        if callable(choice):
            # Coordinates reports what is wrong with a function that cannot be traced.
            with TRACING, suppress(Exception):
                traced = trace_function(choice, argument)
                return traced, traced.digest
        return choice, repr(choice)

    parameter_types = dict(zip(program.entries.shapes, program.parameter_types, strict=True))
    if not isinstance(spec, Mapping):
        return trace(spec, parameter_types)
    pairs = {name: trace(choice, parameter_types.get(name)) for name, choice in spec.items()}
    key = tuple((name, digest) for name, (_, digest) in pairs.items())
    return {name: choice for name, (choice, _) in pairs.items()}, key


@dataclass
class Map:
    """A function of some parameters, seen as a function of the flat vector of free entries."""

    names: tuple[str, ...]
    function: Callable[[Values], Any]
    label: str
    is_diagonal: bool = False

    def flatten(self, params: Values, sites: dict[str, Site]) -> tuple[jax.Array, Any, Any]:
        """The free vector, the map as a function of it, and log|d entries / d free vector|."""
        free: Values = {name: params[name] for name in self.names}
        bijections = {
            name: biject_to(sites[name].support)
            for name in self.names
            if not chart_for(sites[name]).is_full_rank
        }
        log_volume: Any = 0.0
        for name, bijection in bijections.items():
            free[name] = bijection.inv(params[name])
            log_volume += jnp.sum(bijection.log_abs_det_jacobian(free[name], params[name]))
        ends = np.cumsum([value.size for value in free.values()])

        def flat_map(vector: jax.Array) -> jax.Array:
            values = dict(params)
            for name, part in zip(free, jnp.split(vector, ends[:-1]), strict=True):
                part = part.reshape(free[name].shape)
                values[name] = bijections[name](part) if name in bijections else part
            leaves = map(jnp.ravel, map(jnp.asarray, jax.tree.leaves(self.function(values))))
            real = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
            return jnp.concatenate([jnp.zeros(0), *real])

        return jnp.concatenate([value.ravel() for value in free.values()]), flat_map, log_volume

    def slopes(self, vector: jax.Array, flat_map: Any) -> tuple[jax.Array, jax.Array]:
        """The signs and log magnitudes of factors whose product is the determinant."""
        if self.is_diagonal:
            slope = jax.jvp(flat_map, (vector,), (jnp.ones_like(vector),))[1]
            return jnp.sign(slope), jnp.log(jnp.abs(slope))
        sign, log_size = jnp.linalg.slogdet(jax.jacfwd(flat_map)(vector))
        return sign[None], log_size[None]


class Coordinates:
    """The ``coordinates`` argument, resolved against a model's parameters."""

    def __init__(self, spec: Any, names: list[str], continuous: list[str]) -> None:
        self.unconstrained: list[str] = []
        self.maps: list[Map] = []
        if isinstance(spec, str) and spec in ("declared", "unconstrained"):
            self.unconstrained = continuous if spec == "unconstrained" else []
        elif isinstance(spec, Mapping):
            for name, choice in spec.items():
                if name not in names:
                    raise ModelError(
                        f"coordinates names {name!r}, which is not a parameter. "
                        f"The parameters are: {', '.join(names)}."
                    )
                self._add(name, choice, name in continuous)
        elif callable(spec):
            self.maps.append(Map(tuple(continuous), spec, "The joint coordinate"))
        else:
            raise ModelError(
                f"coordinates is {spec!r}. Give 'declared', 'unconstrained', a dict by parameter "
                "such as {'sigma': 'log'}, or one function of all the parameters."
            )

    def _add(self, name: str, choice: Any, is_continuous: bool) -> None:
        is_named = isinstance(choice, str)
        if not (choice in _NAMES if is_named else callable(choice)):
            raise ModelError(
                f"The coordinate {choice!r} for {name!r} is not known. Give a function, a NumPyro "
                f"Transform, or one of: {', '.join(_NAMES)}."
            )
        if is_named and choice == "declared":
            return
        if not is_continuous:
            raise ModelError(f"{name!r} is discrete, so it has no coordinate to change.")
        if is_named and choice == "unconstrained":
            self.unconstrained.append(name)
            return
        function = NAMED_MAPS[choice] if is_named else choice
        label = f"The coordinate {f'{choice!r} ' if is_named else ''}for {name!r}"
        self.maps.append(Map((name,), lambda p: function(p[name]), label))

    def log_jacobian(self, params: Values, sites: dict[str, Site]) -> Any:
        """``log|det dg/dtheta|``, which the log density loses in this coordinate."""
        total: Any = 0.0
        for name in self.unconstrained:
            bijection, value = biject_to(sites[name].support), params[name]
            total -= jnp.sum(bijection.log_abs_det_jacobian(bijection.inv(value), value))
        for one in self.maps:
            vector, flat_map, log_volume = one.flatten(params, sites)
            total += jnp.sum(one.slopes(vector, flat_map)[1]) - log_volume
        return total
