"""A coin's mode, mean and next flip, and three with no interior mode: python examples/coin.py"""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxmap as jm


def coin(flips, shape, heads=None):
    chance = numpyro.sample("chance", dist.Beta(shape, shape))
    numpyro.sample("heads", dist.Binomial(flips, chance), obs=heads)


model = jm.Model.from_numpyro(coin)


def flip(heads, flips, shape, **options):
    # NumPy's integers are traced, so other counts need no new compile. Python's are static.
    data = {"heads": np.int64(heads), "flips": np.int64(flips), "shape": shape}
    return jm.fit(model, data, **options)


def figures():
    fit = flip(8, 10, 2.0)
    check = jm.cross_check(fit)
    next_flip = jm.predict(fit, data={"flips": np.int64(1)}, posterior=check)
    return {
        "mode": fit.mode["chance"],
        "maximum likelihood": flip(8, 10, 2.0, prior=False).mode["chance"],
        "mode in the logit": flip(8, 10, 2.0, coordinates={"chance": "logit"}).mode["chance"],
        "posterior mean": check.mean["chance"],
        "next head, plug-in": next_flip.at_mode["heads"],
        "next head, predictive": next_flip.mean["heads"],
    }


def edge_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.FitWarning)  # these are meant to have no mode
        return {
            "Beta(1, 1), 10 heads in 10": flip(10, 10, 1.0),
            "Beta(1, 1), no flips": flip(0, 0, 1.0),
            "Beta(0.5, 0.5), 10 heads in 10": flip(10, 10, 0.5),
        }


if __name__ == "__main__":
    print("Beta(2, 2), 8 heads in 10")
    for label, value in figures().items():
        print(f"  {label:<22} {value:.4f}")
    for label, fit in edge_cases().items():
        print(f"{label}: {fit.status}, mode {fit.mode['chance']:g}")
