"""A mean daily return, shrunk towards zero by a normal prior of sd `tau`.

jaxmap fit models/mean_return.py models/data/ecb_returns.csv --by currency --set tau=0.0002
"""

import numpyro.distributions as dist
from numpyro.distributions import constraints

import jaxmap as jm


def log_joint(p, data):
    return jm.Terms(
        prior={"mu": dist.Normal(0.0, data.get("tau", 0.001)).log_prob(p["mu"])},  # sigma's is flat
        likelihood=dist.Normal(p["mu"], p["sigma"]).log_prob(data["r"]),
    )


def derived(p, data):
    return {"annual_return": 252 * p["mu"], "annual_volatility": 252**0.5 * p["sigma"]}


model = jm.Model(log_joint, {"mu": jm.Param(), "sigma": jm.Param(constraints.positive)}, derived)
