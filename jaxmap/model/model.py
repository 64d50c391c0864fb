"""A model as the user declares it: parameters, supports and a log joint."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
from numpyro.distributions import constraints

from jaxmap.errors import ModelError

Values = dict[str, Any]


def is_array(value: Any) -> bool:
    return isinstance(value, numbers.Number) or hasattr(value, "dtype")


class Terms(NamedTuple):
    """A log joint in two parts, which jaxmap sums.

    ``prior`` is an array, or a dict of arrays by parameter. ``likelihood`` is a scalar, or has
    one entry per row of the data on its first axis.
    """

    prior: Any
    likelihood: Any


@dataclass(frozen=True, eq=False)
class Param:
    """One parameter of a model.

    ``support`` is a NumPyro constraint, or a function ``(p, data)`` of the parameters declared
    before this one. ``shape`` is a tuple or a function of ``data``. ``init`` is a starting value.
    """

    support: Any = field(default_factory=lambda: constraints.real)
    shape: Any = ()
    init: Any = None


class Site(NamedTuple):
    """A parameter as it is met while the model runs, with its support and shape worked out."""

    name: str
    support: constraints.Constraint
    shape: tuple[int, ...]
    init: Any = None
    guess: Callable[[], Any] | None = None  # a typical value under the prior, where one is known


# It may be called several times for one site, inside a loop too, and only the last call counts.
Supply = Callable[[Site], jax.Array]


class Run(Protocol):
    """A model whose parameters have values. Nothing else is computed until it is asked for."""

    params: Values

    @property
    def observed(self) -> tuple[str, ...]:
        """The names of a NumPyro model's observed sites."""

    def log_joint(self) -> Any: ...

    def derived(self) -> Values: ...


class Model:
    """A log joint density and the parameters that it is a function of.

    ``log_joint(p, data)`` takes a dict of parameter values as declared and holds no Jacobian. It
    returns a scalar or ``Terms``. ``derived(p, data)`` returns a dict of quantities to report.
    """

    def __init__(
        self,
        log_joint: Callable[[Values, Values], Any],
        params: Mapping[str, Param],
        derived: Callable[[Values, Values], Values] | None = None,
    ) -> None:
        if not callable(log_joint):
            raise ModelError("log_joint must be a function of (p, data).")
        if derived is not None and not callable(derived):
            raise ModelError("derived must be a function of (p, data) that returns a dict.")
        if not isinstance(params, Mapping) or not params:
            raise ModelError("params must be a dict with at least one entry, name: jm.Param(...).")
        for name, param in params.items():
            if not isinstance(name, str) or not isinstance(param, Param):
                raise ModelError(
                    f"params[{name!r}] must be named by a string and be a jm.Param, such as "
                    "jm.Param(constraints.positive)."
                )
        self.log_joint = log_joint
        self.params = dict(params)
        self.derived = derived
        self.compiled: dict[Any, Any] = {}  # kept here so that it is freed with the model

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "compiled": {}}

    @staticmethod
    def from_numpyro(fn: Callable[..., Any]) -> Model:
        """Wrap a NumPyro model, which gets by keyword the entries of ``data`` that it accepts.

        Latent sites are the parameters, observed sites the likelihood, and deterministic sites
        the derived quantities.
        """
        from jaxmap.model.numpyro_model import NumPyroModel  # it subclasses this class

        return NumPyroModel(fn)

    def run(self, supply: Supply, data: Values) -> Run:
        """Ask ``supply`` for each parameter's value, in the order of declaration."""
        values = _Params()
        for name, param in self.params.items():
            support = param.support
            if callable(support) and not isinstance(support, constraints.Constraint | type):
                support = support(values, data)
            if not isinstance(support, constraints.Constraint):
                raise ModelError(
                    f"The support of {name!r} is {support!r}. Give a NumPyro constraint, such as "
                    "constraints.positive or constraints.interval(0, 1)."
                )
            values[name] = supply(Site(name, support, _shape(name, param, data), param.init))
        return _DeclaredRun(self, values, data)

    def check(self, data: Values) -> None:
        """Raise ``ModelError`` for mistakes that running the model would not reveal."""


@jax.tree_util.register_pytree_node_class
class _Params(dict):
    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> _Params:
        return cls(zip(names, values, strict=True))

    def __missing__(self, name: str) -> None:
        raise ModelError(
            f"The model reads the parameter {name!r}, which is not declared before that point. "
            f"Declared: {', '.join(self) or 'none'}."
        )


@dataclass
class _DeclaredRun:
    model: Model
    params: Values
    data: Values
    observed: tuple[str, ...] = ()

    def log_joint(self) -> Any:
        return self.model.log_joint(_Params(self.params), self.data)

    def derived(self) -> Values:
        if self.model.derived is None:
            return {}
        quantities = self.model.derived(_Params(self.params), self.data)
        if not isinstance(quantities, Mapping):
            raise ModelError("derived(p, data) must return a dict of arrays by name.")
        return dict(quantities)


def _shape(name: str, param: Param, data: Values) -> tuple[int, ...]:
    shape = param.shape(data) if callable(param.shape) else param.shape
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    try:
        whole = tuple(size.__index__() for size in sizes)
        if min(whole, default=0) >= 0:
            return whole
    except AttributeError, TypeError:
        pass
    raise ModelError(
        f"The shape of {name!r} must be a tuple of whole numbers. Take them from the shapes of "
        "arrays or from Python integers in the data: the values of arrays cannot set a shape."
    )
