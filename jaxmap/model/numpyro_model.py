"""A NumPyro model behind the interface of ``Model``."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxmap.errors import MissingData, ModelError
from jaxmap.model.model import Model, Supply, Terms, Values
from jaxmap.model.numpyro_sites import UNOBSERVED_SUFFIX, Supplier, is_unobserved_part
from jaxmap.model.supports import anywhere
from jaxmap.tracing.dependence import find_used_inputs
from jaxmap.tracing.evaluation import select_outputs
from jaxmap.tracing.program import trace_once


class NumPyroModel(Model):
    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise ModelError("Model.from_numpyro takes the model function itself, uncalled.")
        self.fn = fn
        self.compiled = {}
        # A handler copies the signature of the function that it wraps, but is called through
        # (*args, **kwargs).
        while isinstance(fn, Messenger) and fn.fn is not None:
            fn = fn.fn
        self.arguments = inspect.signature(fn).parameters

    def run(self, supply: Supply, data: Values) -> _TracedRun:
        keywords = self.collect_keywords(data)
        seeded = handlers.seed(self.fn, 0)

        def record(supplier: Supplier) -> _TracedRun:
            return _TracedRun(supplier.values, handlers.trace(supplier).get_trace(**keywords))

        # NumPyro's scan reports its sites only once it has run, so they need a second run. So do
        # the sites of obs_mask, which are parameters only if something else depends on them.
        first = Supplier(seeded, supply)
        run = record(first)
        if first.body_sites or first.imputed:
            imputed = _find_leaf_sites(first, record)
            run = record(first.repeat(supply, imputed))
            run.imputed = imputed
        if not run.params:
            raise ModelError("The NumPyro model has no latent site, so there is nothing to fit.")
        return run

    def check(self, data: Values) -> None:
        """Refuse an outcome that has become a latent site because it was given no data."""
        run = self.run(anywhere, data)
        if not (absent := self._absent(data)) and not set(run.params) & set(data):
            return

        def likelihood(values: list[jax.Array]) -> Any:
            named = dict(zip(run.params, values, strict=True))
            return self.run(lambda site: named[site.name], data).log_joint().likelihood

        used = find_used_inputs(jax.make_jaxpr(likelihood)(list(run.params.values())))
        idle = {name for name, is_used in zip(run.params, used, strict=True) if not is_used}
        for argument in absent:
            for site in idle & self._observed_given(argument, data):
                raise MissingData(
                    f"The site {site!r} has obs=None, so it would be fitted as a parameter. "
                    f"Put its observations in the data as {argument!r}.",
                    argument,
                )
        for site in idle & {name for name in data if name not in absent}:
            raise ModelError(
                f"The data has an entry {site!r}, but the site of that name is not observed. "
                f"Pass obs={site} to numpyro.sample."
            )

    def collect_keywords(self, data: Values) -> Values:
        keywords: Values = {}
        for name, argument in self.arguments.items():
            if argument.kind is argument.VAR_KEYWORD:
                keywords.update({key: data[key] for key in data})
            elif argument.kind is not argument.VAR_POSITIONAL and (
                name in data or argument.default is argument.empty
            ):
                keywords[name] = data[name]
        return keywords

    def _absent(self, data: Values) -> list[str]:
        return [
            name
            for name, argument in self.arguments.items()
            if data.get(name, argument.default) is None
        ]

    def _observed_given(self, argument: str, data: Values) -> set[str]:
        """The sites that are observed once ``argument`` has a value."""
        keywords = {**self.collect_keywords(data), argument: jnp.zeros(())}
        recorder = handlers.trace(Supplier(handlers.seed(self.fn, 0), anywhere))
        try:
            recorder.get_trace(**keywords)
        except Exception:  # the stand-in has the wrong shape, so only its name can tell
            return {argument}
        return {name for name, site in recorder.trace.items() if site.get("is_observed")}


def _find_leaf_sites(first: Supplier, record: Callable[[Supplier], _TracedRun]) -> frozenset[str]:
    """The unobserved parts of obs_mask sites that no other site depends on.

    Their densities integrate to one, so leaving them out is exact.
    """
    if not (names := list(first.imputed)):
        return frozenset()

    def compute_terms(candidates: list[jax.Array]) -> list[list[Any]]:
        values = first.values | dict(zip(names, candidates, strict=True))
        trace = record(first.repeat(lambda site: values[site.name], frozenset())).trace
        terms = {
            name: _log_density(site) for name, site in trace.items() if site["type"] == "sample"
        }
        return [[term for other, term in terms.items() if other != name] for name in names]

    traced = trace_once(compute_terms, list(first.imputed.values()))
    return frozenset(
        name
        for position, (name, terms) in enumerate(zip(names, traced.result, strict=True))
        if not find_used_inputs(select_outputs(traced.jaxpr, traced.get_atoms(terms)))[position]
    )


def _log_density(site: dict[str, Any]) -> jax.Array:
    return (1.0 if site["scale"] is None else site["scale"]) * site["fn"].log_prob(site["value"])


@dataclass
class _TracedRun:
    params: Values
    trace: dict[str, Any]
    imputed: frozenset[str] = frozenset()

    @property
    def observed(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, site in self.trace.items()
            if site.get("is_observed") and not site["infer"].get("is_auxiliary")
        )

    def log_joint(self) -> Terms:
        prior: Values = {}
        likelihood: Values = {}
        for name, site in self.trace.items():
            if site["type"] != "sample" or name in self.imputed:
                continue
            term = _log_density(site)
            if is_masked := is_unobserved_part(site):
                # The entries for observed rows have no density, so this holds them at the
                # observations. It adds nothing to the maximum, nor to the integral.
                gap = site["value"] - self.trace[name.removesuffix(UNOBSERVED_SUFFIX)]["value"]
                term -= np.pi * jnp.sum(gap**2, tuple(range(-site["fn"].event_dim, 0)))
            (likelihood if site["is_observed"] or is_masked else prior)[name] = term
        return Terms(prior, likelihood)

    def derived(self) -> Values:
        sites = self.trace.items()
        return {name: site["value"] for name, site in sites if site["type"] == "deterministic"}
