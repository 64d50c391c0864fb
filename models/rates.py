"""A conversion rate for each page, with a Beta(a, b) prior, as a NumPyro model.

    jaxmap fit models/rates.py models/data/conversions.csv --by page --set a=2 --set b=20

With --set a=1, a page that has no sale has its mode on the boundary, at zero.
"""

import numpyro
import numpyro.distributions as dist

import jaxmap as jm


def rates(visits, sales=None, a=2.0, b=2.0):
    rate = numpyro.sample("rate", dist.Beta(a, b))
    numpyro.sample("sales", dist.Binomial(visits, rate), obs=sales)


model = jm.Model.from_numpyro(rates)
