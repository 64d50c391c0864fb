"""GARCH(1,1) for returns in percent, with flat priors over the stationary region.

jaxmap fit models/garch.py models/data/garch.csv --order day
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

import jaxmap as jm


def log_joint(p, data):
    def step(variance, r):
        return p["omega"] + p["alpha"] * r**2 + p["beta"] * variance, variance

    # The first day's variance is a setting. Using r.var() would work too, but it looks across
    # rows, so groups of different lengths would each need a compile.
    _, variances = jax.lax.scan(step, jnp.asarray(data.get("variance0", 1.0), float), data["r"])
    return jm.Terms(prior={}, likelihood=dist.Normal(0.0, jnp.sqrt(variances)).log_prob(data["r"]))


model = jm.Model(
    log_joint,
    {
        "omega": jm.Param(constraints.positive),
        "alpha": jm.Param(constraints.unit_interval),
        "beta": jm.Param(lambda p, data: constraints.interval(0.0, 1.0 - p["alpha"])),
    },
    derived=lambda p, data: {"persistence": p["alpha"] + p["beta"]},
)
