"""Write the gallery's simulated data sets again: python models/data/simulate.py"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit


def garch(rng):
    variance, returns = 1.0, []
    for shock in rng.standard_normal(750):
        returns.append(variance**0.5 * shock)
        variance = 0.05 + 0.1 * returns[-1] ** 2 + 0.85 * variance
    return {"day": np.arange(1, 751), "r": returns}


def regression(rng):
    X = rng.standard_normal((120, 5))
    signal = 0.5 + X @ [1.5, -1.0, 0.0, 0.0, 0.4]
    outcomes = {"y": rng.normal(signal), "bought": rng.binomial(1, expit(signal))}
    return {f"x{j + 1}": column for j, column in enumerate(X.T)} | outcomes


def conversions(rng):
    visits = np.array([8, 15, 40, 75, 150, 400, 1200, 5000])
    sales = rng.binomial(visits, rng.beta(2, 20, 8))
    return {"page": [f"page{i}" for i in range(1, 9)], "visits": visits, "sales": sales}


def demand(rng):
    product, price = np.arange(6).repeat(52), rng.uniform(1.5, 4.0, 6 * 52).round(2)
    mean = np.exp(rng.normal(4, 0.5, 6)[product]) * price ** rng.normal(-1.3, 0.4, 6)[product]
    return {
        "product": np.array(list("ABCDEF"))[product],
        "week": np.tile(np.arange(1, 53), 6),
        "price": price,
        "units": rng.negative_binomial(6, 6 / (6 + mean)),
    }


def mixture(rng):
    is_first = rng.random(200) < 0.35
    return {"y": rng.normal(np.where(is_first, -2.0, 2.0), np.where(is_first, 0.6, 1.2))}


def incidents(rng):
    week = np.arange(1, 61)
    return {"week": week, "count": rng.poisson(np.where(week <= 35, 6.0, 2.5))}


def sites(rng):
    se = rng.uniform(1.0, 3.0, 12)
    return {"site": np.arange(1, 13), "estimate": rng.normal(rng.normal(4, 3, 12), se), "se": se}


DATA_SETS = (garch, regression, conversions, demand, mixture, incidents, sites)


def simulate(make):
    return pd.DataFrame(make(np.random.default_rng(1))).round(4)


if __name__ == "__main__":
    for make in DATA_SETS:
        simulate(make).to_csv(Path(__file__).with_name(f"{make.__name__}.csv"), index=False)
