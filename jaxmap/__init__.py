"""Certified posterior modes for one data set or a million."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxmap.errors import FitWarning, ModelError

if TYPE_CHECKING:
    from jaxmap.fitting.fit import fit, fit_many
    from jaxmap.fitting.mode import mode
    from jaxmap.fitting.results import Fit, Fits
    from jaxmap.fitting.status import Status
    from jaxmap.fitting.store import load
    from jaxmap.model.model import Model, Param, Terms
    from jaxmap.posterior.audit import Audit, audit
    from jaxmap.posterior.cross_check import CrossCheck, cross_check
    from jaxmap.posterior.laplace import Laplace, laplace
    from jaxmap.posterior.penalties import penalty_from_prior, prior_from_penalty
    from jaxmap.posterior.plots import plot
    from jaxmap.posterior.predict import Prediction, predict
    from jaxmap.posterior.profile import Profile, profile

__all__ = [
    "Audit",
    "CrossCheck",
    "Fit",
    "FitWarning",
    "Fits",
    "Laplace",
    "Model",
    "ModelError",
    "Param",
    "Prediction",
    "Profile",
    "Status",
    "Terms",
    "audit",
    "cross_check",
    "fit",
    "fit_many",
    "laplace",
    "load",
    "mode",
    "penalty_from_prior",
    "plot",
    "predict",
    "prior_from_penalty",
    "profile",
]

# Imported on first use, so that `jaxmap --help` does not wait for JAX.
_HOMES = {
    "fitting.fit": ("fit", "fit_many"),
    "fitting.mode": ("mode",),
    "fitting.results": ("Fit", "Fits"),
    "fitting.status": ("Status",),
    "fitting.store": ("load",),
    "model.model": ("Model", "Param", "Terms"),
    "posterior.audit": ("Audit", "audit"),
    "posterior.cross_check": ("CrossCheck", "cross_check"),
    "posterior.laplace": ("Laplace", "laplace"),
    "posterior.penalties": ("penalty_from_prior", "prior_from_penalty"),
    "posterior.plots": ("plot",),
    "posterior.predict": ("Prediction", "predict"),
    "posterior.profile": ("Profile", "profile"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"jaxmap.{home}"), name)
            return value
    raise AttributeError(f"module 'jaxmap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
