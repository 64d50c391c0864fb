"""Ridge regression: a normal prior of sd `tau` on the slopes, and noise of known sd `sigma`.

    jaxmap fit models/ridge.py models/data/regression.csv --columns X=x1,x2,x3,x4,x5 --set tau=0.5

This is scikit-learn's Ridge(alpha=sigma**2 / tau**2).
"""

import numpyro.distributions as dist

import jaxmap as jm


def log_joint(p, data):
    mean = p["intercept"] + data["X"] @ p["beta"]
    return jm.Terms(
        prior={"beta": dist.Normal(0.0, data.get("tau", 1.0)).log_prob(p["beta"])},
        likelihood=dist.Normal(mean, data.get("sigma", 1.0)).log_prob(data["y"]),
    )


model = jm.Model(
    log_joint, {"intercept": jm.Param(), "beta": jm.Param(shape=lambda data: data["X"].shape[1:])}
)
