"""The open posteriordb models, written from their descriptions in ../shared/posteriordb."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from jax.scipy.stats import cauchy, norm
from numpyro.distributions import constraints

import jaxmap as jm
from tests.support import POSITIVE, REAL, SHARED, UNIT, declare

FOLDER = SHARED / "posteriordb"


def kidiq(p, d):
    b, hs, iq = p["beta"], d["mom_hs"], d["mom_iq"]
    mean = b[0] + b[1] * hs + b[2] * iq + b[3] * hs * iq
    return jm.Terms(
        cauchy.logpdf(p["sigma"], 0, 2.5), norm.logpdf(d["kid_score"], mean, p["sigma"])
    )


def earnings(p, d):
    return jm.Terms(
        0.0, norm.logpdf(d["earn"], p["beta"][0] + p["beta"][1] * d["height"], p["sigma"])
    )


def kilpisjarvi(p, d):
    prior = sum(norm.logpdf(p[n], d[f"pmu{n}"], d[f"ps{n}"]) for n in ("alpha", "beta"))
    return jm.Terms(prior, norm.logpdf(d["y"], p["alpha"] + p["beta"] * d["x"], p["sigma"]))


def wells(p, d):
    logits = p["beta"][0] + p["beta"][1] * d["dist"]
    return jm.Terms(0.0, dist.Bernoulli(logits=logits).log_prob(d["switched"]))


def normal_priors(p, **sds):
    return {name: norm.logpdf(p[name], 0, sd) for name, sd in sds.items()}


def sblrc(p, d):
    rows = norm.logpdf(d["y"], d["X"] @ p["beta"], p["sigma"])
    return jm.Terms(normal_priors(p, beta=10, sigma=10), rows)


def autoregression(p, d):
    y, lags = d["y"], d["K"]
    mean = p["alpha"] + sum(p["beta"][k] * y[lags - k - 1 : -k - 1] for k in range(lags))
    prior = normal_priors(p, alpha=10, beta=10) | {"sigma": cauchy.logpdf(p["sigma"], 0, 2.5)}
    return jm.Terms(prior, norm.logpdf(y[lags:], mean, p["sigma"]))


def garch(p, d):
    def step(variance, y):
        return p["alpha0"] + p["alpha1"] * (y - p["mu"]) ** 2 + p["beta1"] * variance, variance

    variance = jax.lax.scan(step, jnp.asarray(d["sigma1"] ** 2, float), d["y"])[1]
    return jm.Terms(0.0, norm.logpdf(d["y"], p["mu"], jnp.sqrt(variance)))


def gaussian_process(p, d):
    gaps = (d["x"][:, None] - d["x"]) / p["rho"]
    cov = p["alpha"] ** 2 * jnp.exp(-(gaps**2) / 2) + p["sigma"] * jnp.eye(len(gaps))
    prior = normal_priors(p, alpha=2, sigma=1) | {"rho": dist.Gamma(25.0, 4.0).log_prob(p["rho"])}
    return jm.Terms(prior, dist.MultivariateNormal(0.0, cov).log_prob(d["y"]))


def mixture(p, d):
    parts = norm.logpdf(d["y"][:, None], p["mu"], p["sigma"])
    rows = jnp.logaddexp(jnp.log(p["theta"]) + parts[:, 0], jnp.log1p(-p["theta"]) + parts[:, 1])
    prior = normal_priors(p, mu=2, sigma=2) | {"theta": dist.Beta(5.0, 5.0).log_prob(p["theta"])}
    return jm.Terms(prior, rows)


def hidden_markov(p, d):
    moves = jnp.log(jnp.stack([p["theta1"], p["theta2"]]))
    seen = norm.logpdf(d["y"][:, None], p["mu"])

    def step(weights, row):
        return logsumexp(weights[:, None] + moves, 0) + row, None

    total = logsumexp(jax.lax.scan(step, seen[0], seen[1:])[0])
    return jm.Terms(norm.logpdf(p["mu"], jnp.array([3.0, 10.0])), total)


def schools(p, d):
    prior = normal_priors(p, mu=5) | {"tau": cauchy.logpdf(p["tau"], 0, 5)}
    if "theta" in p:
        theta, prior["theta"] = p["theta"], norm.logpdf(p["theta"], p["mu"], p["tau"])
    else:
        theta = p["mu"] + p["tau"] * p["theta_trans"]
        prior |= normal_priors(p, theta_trans=1)
    return jm.Terms(prior, norm.logpdf(d["y"], theta, d["sigma"]))


MODELS = {
    "kidiq-kidscore_interaction": declare(kidiq, beta=(REAL, (4,)), sigma=POSITIVE),
    "earnings-earn_height": declare(earnings, beta=(REAL, (2,)), sigma=POSITIVE),
    "kilpisjarvi_mod-kilpisjarvi": declare(kilpisjarvi, alpha=REAL, beta=REAL, sigma=POSITIVE),
    "wells_data-wells_dist": declare(wells, beta=(REAL, (2,))),
    "sblrc-blr": declare(sblrc, beta=(REAL, (5,)), sigma=POSITIVE),
    "arK-arK": declare(autoregression, alpha=REAL, beta=(REAL, lambda d: d["K"]), sigma=POSITIVE),
    "garch-garch11": declare(
        garch,
        mu=REAL,
        alpha0=POSITIVE,
        alpha1=UNIT,
        beta1=lambda p, d: constraints.interval(0, 1 - p["alpha1"]),
    ),
    "gp_pois_regr-gp_regr": declare(gaussian_process, rho=POSITIVE, alpha=POSITIVE, sigma=POSITIVE),
    "low_dim_gauss_mix-low_dim_gauss_mix": declare(
        mixture, mu=(constraints.ordered_vector, (2,)), sigma=(POSITIVE, (2,)), theta=UNIT
    ),
    "hmm_example-hmm_example": declare(
        hidden_markov,
        theta1=(constraints.simplex, (2,)),
        theta2=(constraints.simplex, (2,)),
        mu=(constraints.positive_ordered_vector, (2,)),
    ),
    "eight_schools-eight_schools_centered": declare(
        schools, theta=(REAL, 8), mu=REAL, tau=POSITIVE
    ),
    "eight_schools-eight_schools_noncentered": declare(
        schools, theta_trans=(REAL, 8), mu=REAL, tau=POSITIVE
    ),
}


def reference(name):
    """A posterior's data, and its entry in open.json."""
    entry = json.loads((FOLDER / "open.json").read_text())[name]
    data = json.loads((FOLDER / "data" / entry["data"]).read_text())
    return {k: np.asarray(v) if isinstance(v, list) else v for k, v in data.items()}, entry
