"""Logistic regression, as a NumPyro model. The prior keeps separated classes finite.

    jaxmap fit models/logistic.py models/data/regression.csv --columns X=x1,x2,x3,x4,x5

This is scikit-learn's LogisticRegression(C=tau**2).
"""

import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import jaxmap as jm


def logistic(X, bought=None, tau=2.5):
    intercept = numpyro.sample("intercept", dist.ImproperUniform(constraints.real, (), ()))
    beta = numpyro.sample("beta", dist.Normal(0.0, tau).expand([X.shape[1]]))
    numpyro.sample("bought", dist.Bernoulli(logits=intercept + X @ beta), obs=bought)


model = jm.Model.from_numpyro(logistic)
