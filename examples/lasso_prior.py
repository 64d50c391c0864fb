"""A Laplace prior is the lasso, and only the mode has zeros: python examples/lasso_prior.py [N]

Each of 4,000 data sets observes 50 effects once, and 5 of the effects are real. The posterior
means come from NUTS on the first N data sets: 50 unless given, and 4000 for all.
"""

import argparse

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import jaxmap as jm

EFFECTS = np.where(np.arange(50) < 5, 0.1, 0.0)
OBSERVED = EFFECTS + 0.2 * np.random.default_rng(11067).standard_normal((4000, 50))


def sparse_effects(y, b):
    theta = numpyro.sample("theta", dist.Laplace(0.0, b).expand([len(EFFECTS)]))
    numpyro.sample("y", dist.Normal(theta, 0.2), obs=y)


model = jm.Model.from_numpyro(sparse_effects)


def figures(sampled=50, scales=(0.1, 0.2, 0.4)):
    rows = {}
    for b in scales:
        fits = jm.fit_many(model, {"y": OBSERVED}, shared={"b": b})
        mode, mean = fits.mode["theta"], jm.cross_check(fits[:sampled]).mean["theta"]
        rows[b] = {
            "exact zeros": np.sum(mode == 0, 1).mean(),
            "real effects kept": np.sum(mode[:, :5] != 0, 1).mean(),
            "mode's MSE": np.mean((mode - EFFECTS) ** 2),
            "mean's zeros": np.sum(mean == 0, 1).mean(),
            "mean's MSE": np.mean((mean - EFFECTS) ** 2),
        }
    return pd.DataFrame(rows).T.rename_axis("b")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sampled", metavar="N", type=int, nargs="?", default=50)
    sampled = parser.parse_args().sampled
    print(figures(sampled).round(5).to_string())
    print(f"Modes of {len(OBSERVED):,} data sets; means of the first {sampled:,}.")
