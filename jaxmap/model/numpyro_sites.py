"""Giving a NumPyro model's latent sites their values, inside its scan and cond too."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from numpyro import distributions
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from jaxmap.errors import ModelError
from jaxmap.model.model import Site, Supply, Values, is_array

type Message = dict[str, Any]

UNOBSERVED_SUFFIX = "_unobserved"  # of the latent site that obs_mask adds
_INNER_NAME = "jaxmap_inner_name"  # a key of a message that was first sent inside a body


def compute_mean(distribution: Any) -> Any:
    try:
        return distribution.mean
    except NotImplementedError:
        return jnp.nan


def is_unobserved_part(message: Message) -> bool:
    distribution = message["fn"]
    while isinstance(distribution, distributions.ExpandedDistribution):
        distribution = distribution.base_dist
    is_masked = isinstance(distribution, distributions.MaskedDistribution)
    return is_masked and message["name"].endswith(UNOBSERVED_SUFFIX)


def _describe_site(message: Message) -> Site | None:
    """The parameter that a message declares, if any."""
    name = message.get("name", "")
    if message["type"] == "plate" and message["args"][1] not in (None, message["args"][0]):
        raise ModelError(
            f"The plate {name!r} subsamples its rows, so the density is random and has no "
            "mode. Remove subsample_size."
        )
    if message["type"] == "sample" and not message["is_observed"]:
        prior = message["fn"]
        shape = tuple(prior.shape(message["kwargs"].get("sample_shape", ())))
        return Site(name, prior.support, shape, guess=lambda: compute_mean(prior))
    if message["type"] != "param":
        return None
    init = message["args"][0] if message["args"] else message["fn"]()  # it may be a function
    if not is_array(init):
        raise ModelError(f"numpyro.param({name!r}) needs an array as its initial value.")
    return Site(name, message["kwargs"].get("constraint", constraints.real), jnp.shape(init), init)


def _choose_placeholder(site: Site) -> Any:
    """The site's mean where it has one; otherwise any value in its support."""
    mean = site.guess() if site.guess else jnp.nan
    fallback = site.support.feasible_like(jnp.zeros(site.shape))
    if site.support.is_discrete:
        return jnp.where(jnp.isfinite(mean), jnp.round(mean), fallback).astype(int)
    return jnp.where(jnp.isfinite(mean), mean, fallback)


class Supplier(Messenger):
    """Gives each latent site the value that ``supply`` chooses for it."""

    def __init__(self, fn: Callable[..., Any], supply: Supply) -> None:
        super().__init__(fn)
        self.supply = supply
        self.values: Values = {}
        self.imputed: Values = {}  # the sites of obs_mask that were not asked of ``supply``
        self._imputed_names: frozenset[str] | None = None  # None stands for all of them
        # For each scan or cond, its sites by their names inside it, which a scope may change.
        self.body_sites: list[dict[str, Site]] = []
        self._earlier_body_sites: list[dict[str, Site]] = []

    def repeat(self, supply: Supply, imputed_names: frozenset[str]) -> Self:
        """A handler for another run, in which the sites inside control flow get their values."""
        supplier = type(self)(self.fn, supply)
        supplier._imputed_names, supplier._earlier_body_sites = imputed_names, self.body_sites
        return supplier

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self._enter_body(msg)
            return
        inner_name = msg.get(_INNER_NAME)
        if inner_name and msg["type"] == "param":  # a scan has stacked its initial value
            site: Site | None = self.body_sites[-1][inner_name]._replace(name=msg["name"])
        else:
            site = _describe_site(msg)
        if site is None:
            return
        if inner_name and msg["type"] == "sample":  # a prior without arrays lacks the scan's axis
            site = site._replace(shape=jnp.shape(msg["value"]))
        if inner_name:
            self.body_sites[-1][inner_name] = site
        if self._imputed_names is None:
            is_imputed = msg["type"] == "sample" and is_unobserved_part(msg)
        else:
            is_imputed = site.name in self._imputed_names
        if is_imputed:
            msg["value"] = self.imputed[site.name] = _choose_placeholder(site)
        else:
            msg["value"] = self.values[site.name] = self.supply(site)

    def _enter_body(self, message: Message) -> None:
        """NumPyro blocks outer handlers inside a body, so give it what it needs beforehand."""
        earlier = self._earlier_body_sites[len(self.body_sites) :][:1] or [{}]
        values = {
            inner_name: self.supply(site)
            for inner_name, site in earlier[0].items()
            if site.name not in (self._imputed_names or ())
        }

        def substitute(msg: Message) -> Any:
            if msg["type"] != "sample" or not (site := _describe_site(msg)):
                return None
            return values[site.name] if site.name in values else _choose_placeholder(site)

        self.body_sites.append({})
        message["kwargs"]["substitute_stack"].append(("substitute", substitute))
        _wrap_bodies(message, values, self.body_sites[-1])


def _wrap_bodies(message: Message, values: Values, sites: dict[str, Site]) -> None:
    positions = (0,) if "history" in message["kwargs"] else (1, 2)  # of a scan, or of a cond
    message["args"] = tuple(
        _BodyHandler(argument, values, sites) if position in positions else argument
        for position, argument in enumerate(message["args"])
    )


class _BodyHandler(Messenger):
    """Sees the plates and the ``numpyro.param`` sites of a body, which NumPyro does not pass on."""

    def __init__(self, fn: Callable[..., Any], values: Values, sites: dict[str, Site]) -> None:
        super().__init__(fn)
        self.values, self.sites = values, sites

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            _wrap_bodies(msg, self.values, self.sites)
        elif msg["type"] == "param" and _INNER_NAME in msg:  # sent on by a nested body
            return
        elif site := _describe_site(msg):
            msg[_INNER_NAME] = site.name
            if msg["type"] == "param":
                msg["value"] = self.values.get(site.name)
                is_traced = isinstance(site.init, jax.core.Tracer)  # it cannot leave the body
                self.sites[site.name] = site._replace(init=None) if is_traced else site
