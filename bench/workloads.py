"""The models and data that the speed benchmark fits. Members differ in scale and parameters."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

import jaxmap as jm
from bench import rates

REAL, POSITIVE, UNIT = constraints.real, constraints.positive, constraints.unit_interval


@dataclass
class Workload:
    title: str
    log_joint: Callable
    params: dict  # name: (support, shape, the start that the peers get)
    make: Callable  # (rng, count) -> arrays with a leading batch axis
    count: int = 20_000
    is_main: bool = True
    l1: float = 0.0  # the weight of an absolute-value penalty on "beta", which the judge must know

    def model(self):
        params = {name: jm.Param(s, shape) for name, (s, shape, _) in self.params.items()}
        return jm.Model(self.log_joint, params)

    def data(self, count, seed=0):
        """Made in blocks, so that a million data sets need all cores and little spare memory."""
        first = self.make(np.random.default_rng(seed), min(count, self.count))
        data = {name: np.empty((count, *a.shape[1:]), a.dtype) for name, a in first.items()}

        def fill(start):
            size = min(count - start, self.count)
            block = self.make(np.random.default_rng([seed, start]), size) if start else first
            for name, array in block.items():
                data[name][start : start + size] = array

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill, range(0, count, self.count)))
        return data


def spread(rng, count, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high), (count, 1)))


def student_t(p, data):
    nu, z = p["nu"], (data["r"] - p["mu"]) / p["sigma"]
    constant = gammaln((nu + 1) / 2) - gammaln(nu / 2) - jnp.log(nu) / 2 - jnp.log(p["sigma"])
    return jm.Terms(jnp.log(nu) - 0.1 * nu, constant - (nu + 1) / 2 * jnp.log1p(z**2 / nu))


def student_t_data(rng, count):
    sigma = spread(rng, count, 0.003, 0.03)
    noise = rng.standard_t(spread(rng, count, 3, 12), (count, 252))
    return {"r": sigma * (noise + rng.normal(0, 0.05, (count, 1)))}


def exchange_rate_data(rng, count):
    series = [group.to_numpy() for _, group in rates.returns().groupby("currency")["r"]]
    windows = np.concatenate([np.lib.stride_tricks.sliding_window_view(s, 252) for s in series])
    return {"r": windows[rng.choice(len(windows), count, replace=count > len(windows))]}


def negative_binomial(p, data):
    size, y, eta = p["size"], data["y"], data["X"] @ p["beta"]
    log_total = jnp.log(size + jnp.exp(eta))
    rows = gammaln(y + size) - gammaln(size) + size * (jnp.log(size) - log_total)
    prior = -jnp.sum(p["beta"] ** 2) / 50 + jnp.log(size) - 0.2 * size
    return jm.Terms(prior, rows + y * (eta - log_total))


def negative_binomial_data(rng, count):
    X = np.concatenate([np.ones((count, 24, 1)), rng.normal(size=(count, 24, 3))], 2)
    beta = np.hstack([np.log(spread(rng, count, 3, 100)), rng.normal(0, 0.3, (count, 3))])
    mean, size = np.exp(np.einsum("mij,mj->mi", X, beta)), spread(rng, count, 2, 10)
    return {"X": X, "y": rng.negative_binomial(size, size / (size + mean)).astype(float)}


_UNITS = np.array([1, 1e4, 12, 0.01, 300, 1, 5, 0.1, 50, 2e3])


def logistic(p, data):
    eta = data["X"] @ p["beta"]
    prior = -jnp.sum((p["beta"] * _UNITS) ** 2) / 50
    return jm.Terms(prior, data["y"] * eta - jnp.logaddexp(0.0, eta))


def logistic_data(rng, count):
    z = rng.normal(size=(count, 200, 10))
    eta = np.einsum("mij,mj->mi", z[..., 1:], rng.normal(0, 0.4, (count, 9)))
    eta += rng.normal(0, 0.5, (count, 1))
    z += np.linspace(0, 3, 10)
    z[..., 0] = 1.0
    return {"X": z * _UNITS, "y": (rng.logistic(size=eta.shape) < eta).astype(float)}


def garch(p, data):
    alpha, beta = p["persistence"] * p["share"], p["persistence"] * (1 - p["share"])

    def step(variance, square):
        return p["omega"] + alpha * square + beta * variance, variance

    squares = data["r"] ** 2
    variance = jax.lax.scan(step, data["first"], squares)[1]
    prior = 9 * jnp.log(p["persistence"]) + jnp.log1p(-p["persistence"])
    prior += jnp.log(p["share"]) + 4 * jnp.log1p(-p["share"]) + jnp.log(p["omega"])
    return jm.Terms(prior, -(jnp.log(variance) + squares / variance) / 2)


def garch_data(rng, count):
    persistence, alpha = rng.uniform(0.85, 0.97, count), rng.uniform(0.08, 0.2, count)
    level = spread(rng, count, 0.005, 0.03)[:, 0] ** 2
    variance, r = level, np.empty((count, 500))
    for t in range(500):
        r[:, t] = np.sqrt(variance) * rng.normal(size=count)
        variance = (
            level * (1 - persistence) + alpha * r[:, t] ** 2 + (persistence - alpha) * variance
        )
    return {"r": r, "first": r.var(1)}


def regression(p, data):
    z = (data["y"] - data["X"] @ p["beta"]) / p["sigma"]
    return jm.Terms(-jnp.sum(p["beta"] ** 2) / 200, -jnp.log(p["sigma"]) - z**2 / 2)


def regression_data(rng, count, rows=1000, columns=99):
    X = rng.normal(size=(count, rows, columns))
    X += rng.normal(0, 0.7, (count, rows, 1))
    y = np.einsum("mij,mj->mi", X, rng.normal(size=(count, columns)))
    return {"X": X, "y": y + spread(rng, count, 0.5, 5) * rng.normal(size=y.shape)}


def lasso(p, data):
    residual = data["y"] - data["X"] @ p["beta"]
    return jm.Terms(-10 * jnp.abs(p["beta"]), -(residual**2) / 2)


def lasso_data(rng, count):
    X = rng.normal(size=(count, 100, 20)) + rng.normal(0, 0.5, (count, 100, 1))
    beta = rng.normal(size=(count, 20)) * (rng.uniform(size=(count, 20)) < 0.3)
    y = np.einsum("mij,mj->mi", X, beta * spread(rng, count, 0.3, 3))
    return {"X": X, "y": y + rng.normal(size=y.shape)}


def growth_curve(p, data):
    level = p["top"] * jax.nn.sigmoid(p["rate"] * (data["t"] - p["middle"]))
    z = (data["y"] - level) / p["sigma"]
    return jm.Terms(-((p["middle"] - 20) ** 2) / 800, -jnp.log(p["sigma"]) - z**2 / 2)


def growth_curve_data(rng, count):
    t, top = np.tile(np.arange(40.0), (count, 1)), spread(rng, count, 100, 1000)
    level = top / (1 + np.exp(-spread(rng, count, 0.2, 0.5) * (t - spread(rng, count, 14, 26))))
    return {"t": t, "y": level + 0.03 * top * rng.normal(size=t.shape)}


def local_level(p, data):
    def step(state, y):
        mean, variance = state
        total = variance + p["noise"] ** 2
        gain, error = variance / total, y - mean
        following = mean + gain * error, variance * (1 - gain) + p["drift"] ** 2
        return following, -(jnp.log(total) + error**2 / total) / 2

    start = data["y"][0], p["noise"] ** 2 + p["drift"] ** 2
    prior = jnp.log(p["noise"]) + jnp.log(p["drift"])
    return jm.Terms(prior, jax.lax.scan(step, start, data["y"][1:])[1])


def local_level_data(rng, count):
    noise = spread(rng, count, 0.3, 3)
    level = np.cumsum(noise * spread(rng, count, 0.2, 1) * rng.normal(size=(count, 120)), 1)
    return {"y": level + noise * rng.normal(size=level.shape)}


def weibull(p, data):
    z = p["shape"] * (jnp.log(data["time"]) - jnp.log(p["scale"]))
    return jm.Terms(0.0, data["failed"] * (jnp.log(p["shape"]) + z) - jnp.exp(z))


def weibull_data(rng, count):
    scale = spread(rng, count, 100, 5000)
    life = scale * rng.weibull(spread(rng, count, 0.8, 3), (count, 30))
    return {"time": np.minimum(life, 1.3 * scale), "failed": (life < 1.3 * scale).astype(float)}


def seasonal_counts(p, data):
    eta = p["level"] + p["hour"][data["hour"]] + p["trend"] * data["t"]
    return jm.Terms(-2 * jnp.sum(p["hour"] ** 2), data["y"] * eta - jnp.exp(eta))


def seasonal_counts_data(rng, count):
    hour, t = np.tile(np.arange(168) % 24, (count, 1)), np.tile(np.linspace(0, 1, 168), (count, 1))
    eta = np.tile(rng.normal(0, 0.4, (count, 24)), 7) + rng.normal(0, 0.3, (count, 1)) * t
    y = rng.poisson(spread(rng, count, 2, 50) * np.exp(eta)).astype(float)
    return {"hour": hour, "t": t, "y": y}


_T_PARAMS = {"mu": (REAL, (), 0.0), "sigma": (POSITIVE, (), 0.01), "nu": (POSITIVE, (), 6.0)}

WORKLOADS = {
    "student_t": Workload("Student-t (3, 252)", student_t, _T_PARAMS, student_t_data),
    "negative_binomial": Workload(
        "Negative binomial (5, 24)",
        negative_binomial,
        {"beta": (REAL, (4,), [3.0, 0, 0, 0]), "size": (POSITIVE, (), 5.0)},
        negative_binomial_data,
    ),
    "logistic": Workload(
        "Logistic, raw units (10, 200)", logistic, {"beta": (REAL, (10,), 0.0)}, logistic_data
    ),
    "garch": Workload(
        "GARCH(1,1) (3, 500)",
        garch,
        {"omega": (POSITIVE, (), 1e-5), "persistence": (UNIT, (), 0.9), "share": (UNIT, (), 0.15)},
        garch_data,
    ),
    "regression": Workload(
        "Regression (100, 1,000)",
        regression,
        {"beta": (REAL, (99,), 0.0), "sigma": (POSITIVE, (), 10.0)},
        regression_data,
        count=2_000,
    ),
    "lasso": Workload("Lasso (20, 100)", lasso, {"beta": (REAL, (20,), 0.0)}, lasso_data, l1=10.0),
    "exchange_rates": Workload(
        "Exchange-rate windows (3, 252)", student_t, _T_PARAMS, exchange_rate_data
    ),
    "growth_curve": Workload(
        "Growth curve (4, 40)",
        growth_curve,
        {
            "top": (POSITIVE, (), 300.0),
            "rate": (POSITIVE, (), 0.3),
            "middle": (REAL, (), 20.0),
            "sigma": (POSITIVE, (), 100.0),
        },
        growth_curve_data,
        is_main=False,
    ),
    "local_level": Workload(
        "Kalman filter (2, 120)",
        local_level,
        {"noise": (POSITIVE, (), 1.0), "drift": (POSITIVE, (), 0.5)},
        local_level_data,
        is_main=False,
    ),
    "weibull": Workload(
        "Censored Weibull (2, 30)",
        weibull,
        {"scale": (POSITIVE, (), 700.0), "shape": (POSITIVE, (), 1.0)},
        weibull_data,
        is_main=False,
    ),
    "seasonal_counts": Workload(
        "Seasonal counts (26, 168)",
        seasonal_counts,
        {"level": (REAL, (), 2.0), "hour": (REAL, (24,), 0.0), "trend": (REAL, (), 0.0)},
        seasonal_counts_data,
        is_main=False,
    ),
}
