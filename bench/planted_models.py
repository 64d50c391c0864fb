"""Families of models whose answers are planted: each draw knows its status and its mode.

Every family is one compiled model, and all that varies is in the data.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import optimize

import jaxmap as jm

SIZE = 5


class Planted(NamedTuple):
    data: dict
    status: str
    mode: dict | None = None
    sd: dict | None = None


def units(rng, size=()):
    return 10 ** rng.uniform(-6, 6, size)


def mixing(rng, size=SIZE):
    """A matrix whose square has a condition number of up to 1e8."""
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(2))
    return left * 10 ** rng.uniform(-rng.uniform(0, 4), 0, size) @ right


def marginal_sd(A):
    return np.linalg.norm(np.linalg.inv(A), axis=1)


def bowl(z):
    """Smooth, convex, not quadratic, and with unit curvature at its minimum of zero."""
    return jnp.sum(z**2 / 4 + (jnp.sqrt(1 + z**2) - 1) / 2)


def _tilted(p, d):
    x = jnp.concatenate([p["real"], p["positive"], p["interval"][None]])
    gap = x - d["at"]
    return -bowl(d["A"] @ gap) - d["tilt"] @ gap


def draw_box(rng):
    """A convex loss on a box, tilted so that its minimum has some coordinates on their edges."""
    unit = units(rng, SIZE)
    at = unit * np.r_[rng.normal(0, 20, 2), 10 ** rng.uniform(-2, 2, 2), rng.uniform(0.01, 0.99)]
    A, tilt = mixing(rng) / unit * 10 ** rng.uniform(0, 2), np.zeros(SIZE)
    for index in np.flatnonzero(rng.uniform(size=3) < 0.3) + 2:
        sign = -1 if index == 4 and rng.uniform() < 0.5 else 1
        at[index] = unit[4] if sign < 0 else 0.0
        tilt[index] = sign * 10 ** rng.uniform(-1, 1) * np.linalg.norm(A[:, index])
    sd = np.where(tilt != 0, 1e-9 * unit, 0.0)
    sd[tilt == 0] = marginal_sd(np.linalg.qr(A[:, tilt == 0], mode="r"))

    def named(x):
        return {"real": x[:2], "positive": x[2:4], "interval": x[4]}

    data = {"A": A, "at": at, "tilt": tilt, "top": unit[4]}
    return Planted(data, "boundary" if tilt.any() else "converged", named(at), named(sd))


def _regression(p, d):
    return dist.Normal(d["X"] @ p["beta"], p["sigma"]).log_prob(d["y"]).sum()


def draw_regression(rng):
    """Least squares in raw units; sometimes with a collinear column, or with no noise."""
    column_units, unit, kind = units(rng, SIZE), units(rng), rng.choice(3, p=[0.6, 0.3, 0.1])
    Z = rng.normal(size=(30, SIZE)) @ mixing(rng)
    if kind == 1:
        Z[:, -1] = Z[:, :2] @ rng.normal(size=2)
    y = Z @ rng.normal(0, 5, SIZE) + rng.normal(size=30) * (kind != 2)
    data = {"X": Z * column_units, "y": y * unit}
    if kind:
        return Planted(data, "flat" if kind == 1 else "unbounded")
    beta = np.linalg.lstsq(Z, y)[0]
    sigma = np.std(np.r_[y - Z @ beta, Z @ beta - y]) * unit
    mode = {"beta": beta * unit / column_units, "sigma": sigma}
    sd = {"beta": sigma * marginal_sd(np.linalg.qr(Z, mode="r")) / column_units, "sigma": sigma / 8}
    return Planted(data, "converged", mode, sd)


def _logistic(p, d):
    return dist.Bernoulli(logits=d["X"] @ p["beta"]).log_prob(d["y"]).sum()


def draw_logistic(rng):
    """A flat prior, on classes that a linear programme shows to be separated or not."""
    Z, unit = rng.normal(size=(40, 3)), units(rng, 3)
    y = (Z @ rng.normal(size=3) * 10 ** rng.uniform(-0.5, 1.3) > rng.logistic(size=40)) * 1.0
    signed, data = Z * (2 * y - 1)[:, None], {"X": Z * unit, "y": y}
    if optimize.linprog(np.zeros(3), -signed, -np.ones(40), bounds=(None, None)).success:
        return Planted(data, "unbounded")
    beta = np.zeros(3)
    for _ in range(200):
        wrong = np.exp(-np.logaddexp(0, signed @ beta))
        hessian = signed.T * wrong * (1 - wrong) @ signed
        step = np.linalg.solve(hessian, signed.T @ wrong)
        beta = beta + step / max(1, np.max(np.abs(signed @ step) / (3 + np.abs(signed @ beta))) * 3)
    sd = np.sqrt(np.diag(np.linalg.inv(hessian)))
    return Planted(data, "converged", {"beta": beta / unit}, {"beta": sd / unit})


def _lasso(p, d):
    gap = p["beta"] - d["at"]
    return -bowl(d["A"] @ gap) + d["pull"] @ gap - d["weight"] @ jnp.abs(p["beta"] - d["centre"])


def draw_lasso(rng):
    """The optimality conditions of an L1 penalty, met by construction."""
    unit, is_zero = units(rng, SIZE), rng.uniform(size=SIZE) < 0.5
    centre = unit * rng.normal(size=SIZE) * (rng.uniform() < 0.5)
    gap = np.where(is_zero, 0.0, rng.normal(0, 3, SIZE) * unit)
    A, weight = (np.eye(SIZE) + mixing(rng) / 1.5) / unit, 10 ** rng.uniform(-1, 1, SIZE) / unit
    pull = weight * np.where(is_zero, rng.uniform(-0.95, 0.95, SIZE), np.sign(gap))
    data = {"A": A, "at": centre + gap, "pull": pull, "weight": weight, "centre": centre}
    sd = np.where(is_zero, 1e-13 * unit, marginal_sd(A))
    return Planted(data, "converged", {"beta": centre + gap}, {"beta": sd})


def _shares(p, d):
    return jnp.sum(d["power"] * jnp.log(p["share"]))


def draw_shares(rng):
    """A Dirichlet density: its powers put the mode inside, on a face, or nowhere."""
    power = 10 ** rng.uniform(-1, 4, 4) * rng.choice([1, 0], 4, p=[0.8, 0.2])
    if rng.uniform() < 0.2:
        power[rng.integers(4)] = -rng.uniform(0.1, 0.9)
        return Planted({"power": power}, "unbounded")
    if not power.any():
        return Planted({"power": power}, "flat")
    share = power / power.sum()
    sd = np.sqrt(share * (1 - share) / power.sum()) + 1e-12
    status = "converged" if power.all() else "boundary"
    return Planted({"power": power}, status, {"share": share}, {"share": sd})


_VECTOR = jm.Param(shape=(SIZE,))
FAMILIES = {
    "box": (
        jm.Model(
            _tilted,
            {
                "real": jm.Param(shape=(2,)),
                "positive": jm.Param(constraints.positive, (2,)),
                "interval": jm.Param(lambda p, d: constraints.interval(0, d["top"])),
            },
        ),
        draw_box,
    ),
    "regression": (
        jm.Model(_regression, {"beta": _VECTOR, "sigma": jm.Param(constraints.positive)}),
        draw_regression,
    ),
    "logistic": (jm.Model(_logistic, {"beta": jm.Param(shape=(3,))}), draw_logistic),
    "lasso": (jm.Model(_lasso, {"beta": _VECTOR}), draw_lasso),
    "shares": (jm.Model(_shares, {"share": jm.Param(constraints.simplex, (4,))}), draw_shares),
}
