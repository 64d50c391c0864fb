"""Simulated mixed models, shared by the tests and the benchmark."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare


def simulate(family, groups=30, each=6, seed=0):
    rng = np.random.default_rng(seed)
    g, x = np.arange(groups).repeat(each), rng.normal(size=groups * each)
    eta = 0.3 + 0.7 * x + rng.normal(0, 1.0, groups)[g]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.logistic(size=len(g)) < eta
    return {"g": g, "x": x, "y": y.astype(float), "groups": groups}


def generalised(family):
    def log_joint(p, d):
        eta = p["beta"][0] + p["beta"][1] * d["x"] + p["u"][d["g"]]
        rows = d["y"] * eta - jnp.logaddexp(0, eta)
        if family == "poisson":
            rows = dist.Poisson(jnp.exp(eta)).log_prob(d["y"].astype(int))
        return jm.Terms({"u": dist.Normal(0, p["tau"]).log_prob(p["u"])}, rows)

    return declare(log_joint, beta=(REAL, 2), tau=POSITIVE, u=(REAL, lambda d: d["groups"]))
