"""Drawing a NumPyro model's observed sites again."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)
from numpyro.primitives import Messenger

from jaxmap.errors import ModelError
from jaxmap.model.model import Values
from jaxmap.model.numpyro_model import NumPyroModel


def simulate(
    model: NumPyroModel, params: Values, data: Values, sites: tuple[str, ...], key: jax.Array
) -> dict[str, tuple[Distribution, jax.Array]]:
    """For each of ``sites`` that the model reaches, its distribution and a draw from it."""
    trace = trace_sites(model, _Unobserved(handlers.substitute(model.fn, params), sites), data, key)
    results = {name: (trace[name]["fn"], trace[name]["value"]) for name in sites if name in trace}
    if not results:
        raise ModelError("The model has no observed site to draw. Give fn(p, data).")
    return results


def trace_sites(model: NumPyroModel, function: Any, data: Values, key: jax.Array) -> Values:
    """The sites of ``function``, which is the model's own inside some handlers."""
    return handlers.trace(handlers.seed(function, key)).get_trace(**model.collect_keywords(data))


def compute_log_densities(distribution: Distribution, value: jax.Array) -> jax.Array:
    """``log_prob`` by element. A mask or ``to_event`` changes no draw, so both are left out."""
    while isinstance(distribution, Independent | MaskedDistribution | ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution.log_prob(value)


class _Unobserved(Messenger):
    """Makes observed sites draw their values again."""

    def __init__(self, fn: Any, sites: tuple[str, ...]) -> None:
        super().__init__(fn)
        self.sites = sites

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.sites and msg["is_observed"]:
            distribution, shape = msg["fn"], jnp.shape(msg["value"])
            # Without a plate, only the observations say how many there are.
            if (extra_rank := len(shape) - len(distribution.shape())) > 0:
                msg["fn"] = distribution.expand_by(shape[:extra_rank])
            msg["value"], msg["is_observed"] = None, False
