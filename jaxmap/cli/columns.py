"""A fit and its checks as one table."""

from typing import Any

import numpy as np

from jaxmap.fitting import tables
from jaxmap.fitting.results import Fit, Fits
from jaxmap.posterior.audit import Audit
from jaxmap.posterior.cross_check import CrossCheck

Values = dict[str, Any]

AUDITED = ("prior_share", "ml_shift", "coordinate_shift")


def combined(result: Fit | Fits, check: CrossCheck | None, audit: Audit | None) -> Values:
    """The columns of ``result.to_frame()``, then those of the checks."""
    columns = tables.long(result.batch) if isinstance(result, Fit) else tables.wide(result)
    count = len(next(iter(columns.values())))

    def add(per_fit: Values, per_scalar: dict[str, Values]) -> None:
        for name, values in per_fit.items():
            tables.add_column(columns, name, np.broadcast_to(values, count))
        for group in by_scalar(result, per_scalar):
            for name, values in group.items():
                tables.add_column(columns, name, values)

    if check:
        fields = {"median": check.median, "mean": check.mean, "nuts_sd": check.sd}
        fields |= {name: getattr(check, name) for name in ("gap", "mcse", "r_hat", "ess")}
        add({"verdict": check.verdict, "divergences": check.divergences}, fields)
    if audit:
        add({"audit": audit.message}, {name: getattr(audit, name) for name in AUDITED})
    return columns


def by_scalar(result: Fit | Fits, fields: dict[str, Values]) -> list[Values]:
    """For a batch, each scalar's columns, such as ``mu_gap``. For one fit, a column per field."""
    if isinstance(result, Fit):
        return [{name: np.concatenate(list(v.values()), None) for name, v in fields.items()}]
    spread = {name: tables.by_label(values, len(result)) for name, values in fields.items()}
    return [
        {label if name == "mode" else f"{label}_{name}": spread[name][label] for name in spread}
        for label in next(iter(spread.values()))
    ]
