"""Student-t volatility of daily returns, for each currency against the euro.

    jaxmap fit models/volatility.py models/data/ecb_returns.csv --by currency --cross-check

Add --coordinates sigma=log for the mode of log sigma. Source of the rates: European Central Bank.
"""

import numpyro.distributions as dist
from numpyro.distributions import constraints

import jaxmap as jm


def log_joint(p, data):
    return jm.Terms(
        prior={
            "sigma": dist.HalfNormal(0.05).log_prob(p["sigma"]),
            "mu": dist.Normal(0.0, 0.01).log_prob(p["mu"]),
            "nu": dist.Gamma(2.0, 0.1).log_prob(p["nu"]),
        },
        likelihood=dist.StudentT(p["nu"], p["mu"], p["sigma"]).log_prob(data["r"]),
    )


model = jm.Model(
    log_joint,
    {
        "sigma": jm.Param(constraints.positive),  # the daily scale
        "mu": jm.Param(),
        "nu": jm.Param(constraints.positive),  # degrees of freedom; few mean heavy tails
    },
)
