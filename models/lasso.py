"""The lasso: a Laplace prior of scale `b` on the slopes, which puts some at exactly zero.

    jaxmap fit models/lasso.py models/data/regression.csv --columns X=x1,x2,x3,x4,x5 --set b=0.05

On n rows this is scikit-learn's Lasso(alpha=sigma**2 / (n * b)).
"""

import numpyro.distributions as dist

import jaxmap as jm


def log_joint(p, data):
    mean = p["intercept"] + data["X"] @ p["beta"]
    return jm.Terms(
        prior={"beta": dist.Laplace(0.0, data.get("b", 0.1)).log_prob(p["beta"])},
        likelihood=dist.Normal(mean, data.get("sigma", 1.0)).log_prob(data["y"]),
    )


model = jm.Model(
    log_joint, {"intercept": jm.Param(), "beta": jm.Param(shape=lambda data: data["X"].shape[1:])}
)
