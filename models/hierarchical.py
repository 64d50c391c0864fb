"""Estimates from several sites, each with a known standard error, pooled by a NumPyro model.

    jaxmap fit models/hierarchical.py models/data/sites.csv --marginalize effect

Without --marginalize there is no global mode: the joint density grows without limit as `tau`
falls to zero with every effect at `mu`.
"""

import numpyro
import numpyro.distributions as dist

import jaxmap as jm


def hierarchical(se, estimate=None):
    mu = numpyro.sample("mu", dist.Normal(0.0, 10.0))
    tau = numpyro.sample("tau", dist.HalfNormal(10.0))
    with numpyro.plate("sites", len(se)):
        effect = numpyro.sample("effect", dist.Normal(mu, tau))
        numpyro.sample("estimate", dist.Normal(effect, se), obs=estimate)


model = jm.Model.from_numpyro(hierarchical)
