"""How often 90% intervals hold the true parameters: python -m bench.calibration

Each model's parameters and data are drawn from its own prior, so an exact posterior covers 90% on
average (Cook, Gelman and Rubin 2006). The data sets are small, so that the posteriors are not
normal. A missing interval counts as a miss. The exit status is 1 if ``predict`` or ``cross_check``
covers less than 87% or more than 93%.
"""

import argparse
import sys
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Predictive

import jaxmap as jm
from bench.measure import timed

LEVEL, ACCEPTED_COVERAGE = 0.9, (0.87, 0.93)
DRAWS_PER_CHAIN = 500

PREDICTORS = np.random.default_rng(0).normal(size=(20, 6))
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def sample_normal(y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 1))
    numpyro.sample("y", dist.Normal(mu, sigma).expand([6]), obs=y)


def sample_rare_events(y=None):
    rate = numpyro.sample("rate", dist.Gamma(1, 1))
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("y", dist.Poisson(5 * rate * shares), obs=y)


def sample_logistic(y=None):
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([3]))
    numpyro.sample("y", dist.Bernoulli(logits=PREDICTORS[:, :3] @ slopes), obs=y)


def sample_lasso(y=None):
    slopes = numpyro.sample("slopes", dist.Laplace(0, 0.3).expand([6]))
    numpyro.sample("y", dist.Normal(PREDICTORS @ slopes, 1), obs=y)


def sample_schools(y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(10))
    effects = numpyro.sample("effects", dist.Normal().expand([8]))
    numpyro.sample("y", dist.Normal(mu + tau * effects, SCHOOL_ERRORS), obs=y)


MODELS = {
    "normal": sample_normal,
    "rare_events": sample_rare_events,
    "logistic": sample_logistic,
    "lasso": sample_lasso,
    "schools": sample_schools,
}


def compute_laplace_intervals(fits):
    approximation = jm.laplace(fits)
    return approximation.interval(LEVEL), f"{np.count_nonzero(~approximation.ok)} have none"


def compute_predict_intervals(fits):
    prediction = jm.predict(fits, lambda p, data: p, level=LEVEL)
    intervals = {name: (lower, prediction.upper[name]) for name, lower in prediction.lower.items()}
    return intervals, format_counts(prediction.method)


def compute_cross_check_intervals(fits):
    check = jm.cross_check(fits, draws=DRAWS_PER_CHAIN, keep_draws=True)
    tails = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    intervals = {name: np.quantile(draws, tails, (1, 2)) for name, draws in check.draws.items()}
    return intervals, format_counts(check.verdict)


METHODS = {
    "laplace": compute_laplace_intervals,
    "predict": compute_predict_intervals,
    "cross_check": compute_cross_check_intervals,
}


def format_counts(labels):
    return ", ".join(f"{count} {label}" for label, count in Counter(labels).most_common())


def calibrate_model(name, count, seed):
    """Print a line for each method, and return the coverage of each."""
    with jax.enable_x64():
        simulated = Predictive(MODELS[name], num_samples=count)(jax.random.key(seed))
        truth = jax.tree.map(np.asarray, simulated)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.FitWarning)
        fits = jm.fit_many(jm.Model.from_numpyro(MODELS[name]), {"y": truth["y"]})
    coverage = {}
    for method, compute_intervals in METHODS.items():
        seconds, (intervals, notes) = timed(compute_intervals, fits)
        is_covered = [
            (low <= truth[n]) & (truth[n] <= high) for n, (low, high) in intervals.items()
        ]
        by_entry = np.column_stack(is_covered).mean(0)
        coverage[method] = by_entry.mean()
        print(
            f"{name:<13}{method:<13}{by_entry.mean():>8.1%}{by_entry.min():>8.1%}"
            f"{by_entry.max():>8.1%}{seconds:>9.1f}  {notes}",
            flush=True,
        )
    return coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(MODELS), help="by default, all")
    parser.add_argument("--count", type=int, default=1000, help="data sets for each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(
        f"{'model':<13}{'method':<13}{'covered':>8}{'lowest':>8}{'highest':>8}{'seconds':>9}  fits"
    )
    results = [
        calibrate_model(name, arguments.count, arguments.seed)
        for name in arguments.models or MODELS
    ]
    low, high = ACCEPTED_COVERAGE
    checked = [coverage[method] for coverage in results for method in ("predict", "cross_check")]
    sys.exit(int(not all(low <= share <= high for share in checked)))


if __name__ == "__main__":
    main()
