"""Negative-binomial weekly demand, with a price elasticity for each product.

jaxmap fit models/demand.py models/data/demand.csv --by product
"""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

import jaxmap as jm


def negative_binomial(y, log_mean, k):
    """The log density of dist.NegativeBinomial2, in a form whose gradient is cheaper."""
    ways = gammaln(y + k) - gammaln(k) - gammaln(y + 1.0)
    return ways + k * jnp.log(k) + y * log_mean - (y + k) * jnp.log(k + jnp.exp(log_mean))


def log_joint(p, data):
    log_mean = p["level"] + p["elasticity"] * jnp.log(data["price"])
    return jm.Terms(
        prior={
            "level": dist.Normal(0.0, 10.0).log_prob(p["level"]),
            "elasticity": dist.Normal(-1.0, 1.0).log_prob(p["elasticity"]),
            "k": dist.Gamma(2.0, 0.1).log_prob(p["k"]),
        },
        likelihood=negative_binomial(data["units"], log_mean, p["k"]),
    )


model = jm.Model(
    log_joint,
    {
        "level": jm.Param(),
        "elasticity": jm.Param(),
        "k": jm.Param(constraints.positive),  # the variance is mean + mean**2 / k
    },
)
