"""What a log joint returned, checked and named term by term."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxmap.errors import ModelError
from jaxmap.model.model import Run, Terms, Values, is_array

# How the names of the terms begin.
LIKELIHOOD, PRIOR = "the likelihood", "the prior"


def prior_of(name: str) -> str:
    return f"{PRIOR} of {name!r}"


def log_terms(run: Run, prior: bool) -> dict[str, jax.Array]:
    """The terms of the log joint, each under a name that a message can use."""
    result = run.log_joint()
    if not isinstance(result, Terms):
        if not prior:
            raise ModelError(
                "prior=False needs a log joint that returns jm.Terms(prior, likelihood), so that "
                "the prior can be left out."
            )
        total = _array(result, "log_joint's result")
        if total.size != 1:
            raise ModelError(
                f"log_joint returned an array of shape {total.shape}. Return its sum, or "
                "jm.Terms(prior, likelihood) with one likelihood entry per row."
            )
        return {"the log joint": total.reshape(())}
    terms = _named(result.likelihood, LIKELIHOOD)
    if prior:
        _check_prior(result.prior, run.params)
        terms |= _named(result.prior, PRIOR)
    return terms


def _named(part: Any, label: str) -> dict[str, jax.Array]:
    if not isinstance(part, Mapping):
        return {label: _array(part, label)}
    return {f"{label} of {key!r}": _array(part[key], f"{label} of {key!r}") for key in part}


def _array(value: Any, label: str) -> jax.Array:
    if not is_array(value):
        raise ModelError(
            f"Expected log densities as {label}, but found {type(value).__name__}. "
            "Check that log_joint returns its result, and that it calls .log_prob(...)."
        )
    return jnp.asarray(value, float)


def _check_prior(prior: Any, params: Values) -> None:
    if isinstance(prior, Mapping):
        for name in prior:
            if name not in params:
                raise ModelError(
                    f"Terms.prior has the key {name!r}, which is not a parameter. "
                    f"The parameters are: {', '.join(params)}."
                )
        sizes = [(f"of {name!r}", prior[name], params[name].size) for name in prior]
    else:
        sizes = [("array", prior, sum(value.size for value in params.values()))]
    for label, term, size in sizes:
        if (found := _array(term, f"the prior {label}").size) > max(size, 1):
            raise ModelError(
                f"The prior {label} has {found} entries for {size} parameter "
                f"value{'s' * (size != 1)}, so it would be counted many times. "
                "Check that it is not broadcast against the data."
            )
