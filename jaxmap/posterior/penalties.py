"""Ridge and lasso penalties as the priors that they are."""

import math
import numbers
from typing import Any

import numpy as np
import numpyro.distributions as dist

from jaxmap.errors import ModelError

# Each of scikit-learn's estimators: the only kind of penalty it has, if so, and its loss.
_ESTIMATORS = {
    "Ridge": ("ridge", "sum"),
    "Lasso": ("lasso", "mean"),
    "LogisticRegression": (None, "sum"),
}


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def _terms(
    kind: str | None, convention: str, sigma: float, n: int | None
) -> tuple[str, float, int]:
    """The kind; and ``unit`` and ``power`` such that the weight is ``unit * penalty**power``.

    The weight multiplies ``b**2 / 2`` or ``|b|`` in the negative log joint.
    """
    if convention not in ("sum", "mean", *_ESTIMATORS):
        raise ModelError(
            f"convention must be one of sum, mean, {', '.join(_ESTIMATORS)}, not {convention!r}."
        )
    own_kind, loss = _ESTIMATORS.get(convention, (None, convention))
    kind = kind or own_kind or "ridge"
    if kind not in ("ridge", "lasso") or own_kind not in (None, kind):
        raise ModelError(f"The penalty must be {own_kind or 'ridge or lasso'} here, not {kind!r}.")
    if convention == "LogisticRegression":
        return kind, 1.0, -1
    rows = _positive("n, the number of rows,", n) if loss == "mean" else 1.0
    return kind, rows / _positive("sigma", sigma) ** 2, 1


def prior_from_penalty(
    penalty: float,
    kind: str | None = None,
    *,
    convention: str = "sum",
    sigma: float = 1.0,
    n: int | None = None,
) -> dist.Normal | dist.Laplace:
    """The prior on each coefficient whose mode is the penalised fit.

    Args:
        kind: ``"ridge"``, for ``penalty * b**2 / 2``, or ``"lasso"``, for ``penalty * |b|``.
        convention: what that is added to. ``"sum"`` is half the residual sum of squares, or the
            negative log likelihood with ``sigma=1``; ``"mean"`` is that over ``n``. ``"Ridge"`` and
            ``"Lasso"`` take scikit-learn's ``alpha``, and ``"LogisticRegression"`` its ``C``.
        sigma: the sd of the noise.
        n: the number of rows, for ``"mean"`` and ``"Lasso"``.
    """
    kind, unit, power = _terms(kind, convention, sigma, n)
    weight = unit * _positive("penalty", penalty) ** power
    return dist.Normal(0.0, weight**-0.5) if kind == "ridge" else dist.Laplace(0.0, 1 / weight)


def penalty_from_prior(
    prior: Any,
    kind: str | None = None,
    *,
    convention: str = "sum",
    sigma: float = 1.0,
    n: int | None = None,
) -> float:
    """The inverse of ``prior_from_penalty``. ``prior`` is a Normal, a Laplace, or its scale."""
    if isinstance(prior, dist.Normal | dist.Laplace):
        own_kind = "ridge" if isinstance(prior, dist.Normal) else "lasso"
        if kind not in (None, own_kind) or np.any(prior.loc) or np.size(prior.scale) != 1:
            raise ModelError(
                f"The prior must have a mean of zero and one scale, and is a {own_kind}."
            )
        kind, prior = own_kind, np.asarray(prior.scale).item()
    kind, unit, power = _terms(kind, convention, sigma, n)
    weight = _positive("The prior's scale", prior) ** (-2 if kind == "ridge" else -1)
    return (weight / unit) ** power
