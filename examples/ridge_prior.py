"""A Gaussian prior is a ridge penalty: python examples/ridge_prior.py

6,158 daily returns average 5.8% a year, with a volatility of 19.3%. A penalty that looks harmless
can be a prior that is narrower than the effect, so turn it into an sd and compare the two.
"""

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jaxmap as jm

DAYS, DAILY_SD, DAILY_MEAN = 6158, 0.193 / np.sqrt(252), 0.058 / 252
STANDARD_ERROR = DAILY_SD / np.sqrt(DAYS)
PERCENT_A_YEAR = 100 * 252


def log_joint(p, data):
    return jm.Terms(
        prior={"mu": dist.Normal(0.0, data["tau"]).log_prob(p["mu"])},
        likelihood=dist.Normal(p["mu"], STANDARD_ERROR).log_prob(data["mean"]),
    )


model = jm.Model(log_joint, {"mu": jm.Param()})


def figures(simulations=200_000):
    means = np.random.default_rng(0).normal(DAILY_MEAN, STANDARD_ERROR, simulations)
    rows = {}
    for tau in (0.0001, 0.0002, 0.0005, 0.001, 0.01):
        fit = jm.fit(model, {"mean": DAILY_MEAN, "tau": tau})
        simulated = jm.fit_many(model, {"mean": means}, shared={"tau": tau})
        rows[tau] = {
            "lambda": jm.penalty_from_prior(tau, "ridge", sigma=DAILY_SD),
            "prior weight": float(jm.audit(fit).prior_share["mu"]),
            "mode, % a year": PERCENT_A_YEAR * fit.mode["mu"],
            "sd of the mode": PERCENT_A_YEAR * simulated.mode["mu"].std(),
        }
    return pd.DataFrame(rows).T.rename_axis("tau")


if __name__ == "__main__":
    print(figures().round(4).to_string())
