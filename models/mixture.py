"""A mixture of K normals, with each row's component summed out.

    jaxmap fit models/mixture.py models/data/mixture.csv --set K=2

Ordering the means removes the copies of each mode that relabelling would make. The prior on the
scales vanishes at zero, so that no component can collapse on to one point.
"""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

import jaxmap as jm


def log_joint(p, data):
    each = dist.Normal(p["mean"], p["scale"]).log_prob(data["y"][:, None])
    return jm.Terms(
        prior={
            "weight": jnp.log(p["weight"]),  # Dirichlet(2, ..., 2), less its constant
            "mean": dist.Normal(0.0, 10.0).log_prob(p["mean"]),
            "scale": dist.InverseGamma(2.0, 1.0).log_prob(p["scale"]),
        },
        likelihood=logsumexp(jnp.log(p["weight"]) + each, axis=1),
    )


def components(data):
    return (data.get("K", 2),)


model = jm.Model(
    log_joint,
    {
        "weight": jm.Param(constraints.simplex, components),
        "mean": jm.Param(constraints.ordered_vector, components),
        "scale": jm.Param(constraints.positive, components),
    },
)
