"""The mode moves with the coordinate; the median does not: python examples/moving_mode.py

Volatility from n zero-mean normal returns, under a flat prior on sigma. Each figure is an average
over 400 data sets whose true volatility is 19.5%, in % a year.
"""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints

import jaxmap as jm

PERCENT_A_YEAR = 100 * np.sqrt(252)
COORDINATES = {"in sigma": "declared", "in sigma squared": "square", "in log sigma": "log"}

model = jm.Model(
    lambda p, data: jm.Terms({}, dist.Normal(0.0, p["sigma"]).log_prob(data["r"])),
    {"sigma": jm.Param(constraints.positive)},
)


def simulate(rng, n):
    r = rng.standard_normal(n) * 19.5 / PERCENT_A_YEAR
    rng.chisquare(n - 1, 40_001)  # the reference figures drew exact posteriors from this stream
    return r


def figures(lengths=(21, 63, 252, 1260)):
    rng, rows = np.random.default_rng(11063), {}
    for n in lengths:
        data, row = {"r": np.stack([simulate(rng, n) for _ in range(400)])}, {}
        for label, coordinate in COORDINATES.items():
            fits = jm.fit_many(model, data, coordinates={"sigma": coordinate})
            row[f"mode {label}"] = fits.mode["sigma"]
        check = jm.cross_check(fits)
        row |= {"median": check.median["sigma"], "mean": check.mean["sigma"]}
        rows[n] = PERCENT_A_YEAR * pd.DataFrame(row).mean()
    return pd.DataFrame(rows).T.rename_axis("n")


if __name__ == "__main__":
    print(figures().round(3).to_string())
