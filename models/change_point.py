"""Counts whose Poisson rate changes once, as a NumPyro model with a discrete parameter.

    jaxmap fit models/change_point.py models/data/incidents.csv --order week

`change` is the number of rows before the change. jaxmap tries every value of it.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import jaxmap as jm


def change_point(count):
    change = numpyro.sample("change", dist.DiscreteUniform(1, len(count) - 1))
    before = numpyro.sample("before", dist.Exponential(0.1))
    after = numpyro.sample("after", dist.Exponential(0.1))
    rate = jnp.where(jnp.arange(len(count)) < change, before, after)
    numpyro.sample("count", dist.Poisson(rate), obs=count)


model = jm.Model.from_numpyro(change_point)
