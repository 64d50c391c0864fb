"""jm.fit_many on NumPyro models whose operations XLA runs slowly as they are written."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

import jaxmap as jm
from bench.measure import best_time, fresh, parser_of, timed

FITS, ROWS = 4_000, 100


def _linear(X):
    return sample("a", dist.Normal(0, 5)) + X @ sample("b", dist.Normal(0, 2).expand([3]))


def negative_binomial(X, y):
    size = sample("size", dist.Gamma(2, 0.2))
    sample("y", dist.NegativeBinomial2(jnp.exp(_linear(X)), size), obs=y)


def beta(X, y):
    size = sample("size", dist.Gamma(2, 0.2))
    sample("y", dist.BetaProportion(jax.nn.sigmoid(_linear(X)), size), obs=y)


def weibull(X, y):
    sample("y", dist.Weibull(jnp.exp(_linear(X)), sample("shape", dist.Gamma(2, 0.2))), obs=y)


def softmax(X, y):
    sample("y", dist.Categorical(logits=X @ sample("b", dist.Normal(0, 2).expand([3, 3]))), obs=y)


def correlated(X, y):
    mean = sample("mean", dist.Normal(0, 5).expand([3]))
    sd = sample("sd", dist.HalfNormal(3).expand([3]))
    factor = sd[:, None] * sample("factor", dist.LKJCholesky(3, 2.0))
    sample("y", dist.MultivariateNormal(mean, scale_tril=factor), obs=y)


def distributed_lag(X, y):
    weights = sample("b", dist.Normal(0, 3)) * sample("decay", dist.Beta(3, 3)) ** jnp.arange(8)
    level = sample("a", dist.Normal(0, 3)) + jnp.convolve(X[:, 0], weights)[:ROWS]
    sample("y", dist.Normal(level, sample("sd", dist.HalfNormal(1))), obs=y)


def _lags(X):
    return sum(0.5**lag * np.pad(X[..., 0], ((0, 0), (lag, 0)))[:, :ROWS] for lag in range(8))


# Each model, and its outcomes from a generator, the predictors and a linear function of them.
MODELS = {
    negative_binomial: lambda rng, X, eta: rng.negative_binomial(5, 5 / (5 + np.exp(eta))),
    beta: lambda rng, X, eta: rng.beta(20 / (1 + np.exp(-eta)), 20 / (1 + np.exp(eta))),
    weibull: lambda rng, X, eta: np.exp(eta) * rng.weibull(2, eta.shape),
    softmax: lambda rng, X, eta: np.argmax(
        X * eta.std(1)[:, None, None] + rng.gumbel(size=X.shape), 2
    ),
    correlated: lambda rng, X, eta: X + eta[..., None],
    distributed_lag: lambda rng, X, eta: _lags(X) + rng.normal(0, 0.3, eta.shape),
}
_BY_NAME = {model.__name__: model for model in MODELS}


def measure(name):
    rng, function = np.random.default_rng(0), _BY_NAME[name]
    X = rng.normal(size=(FITS, ROWS, 3))
    eta = 1 + np.einsum("mij,mj->mi", X, rng.normal(0, 0.3, (FITS, 3)))
    model, data = jm.Model.from_numpyro(function), {"X": X, "y": MODELS[function](rng, X, eta)}
    first = timed(jm.fit_many, model, data)[0]
    later, fits = best_time(jm.fit_many, model, data)
    return f"first call {first:.1f} s, then {FITS / later:,.0f} fits/s; {fits.ok.mean():.2%} ok"


def main():
    for name in parser_of(__doc__, _BY_NAME).parse_args().names or _BY_NAME:
        print(f"{name}: {fresh(measure, name)}", flush=True)


if __name__ == "__main__":
    main()
