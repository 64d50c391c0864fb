import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from scipy import optimize, stats

import jaxmap as jm
from jaxmap.marginal.blocks import Blocks, components
from tests.marginal.mixed_models import generalised, simulate
from tests.support import POSITIVE, REAL, assert_near, assert_same_fit, declare, quietly

ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


def schools(y, se, centred, unit):
    mu = numpyro.sample("mu", dist.Normal(0, 5 * unit))
    tau = numpyro.sample("tau", dist.HalfCauchy(5 * unit))
    law = dist.Normal(mu, tau) if centred else dist.Normal()
    theta = numpyro.sample("theta", law.expand([8]))
    numpyro.sample("y", dist.Normal(theta if centred else mu + tau * theta, se), obs=y)


EIGHT = jm.Model.from_numpyro(schools)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.slow
def test_both_forms_of_the_eight_schools_give_the_closed_form(centred):
    for spread, unit in ((1, 1.0), (3, 1.0), (1, 1e-5), (1, 1e5)):
        y = spread * SCHOOLS

        def loss(x, y=y):
            rows = stats.norm.logpdf(y, x[0], np.hypot(x[1], ERRORS)).sum()
            return -rows - stats.norm.logpdf(x[0], 0, 5) - stats.halfcauchy.logpdf(abs(x[1]), 0, 5)

        exact = optimize.minimize(loss, [5, 20], method="Nelder-Mead", tol=1e-10)
        data = {"y": y * unit, "se": ERRORS * unit, "centred": centred, "unit": unit}
        fit = jm.fit(EIGHT, data, marginalize=["theta"])
        assert fit.status == ("boundary" if spread == 1 else "converged")
        found = np.array([fit.mode["mu"], fit.mode["tau"]]) / unit
        np.testing.assert_allclose(found, np.abs(exact.x), atol=1e-4)
        assert fit.log_density == pytest.approx(-exact.fun - 10 * np.log(unit), abs=1e-6)


def test_a_collapsed_hierarchy_suggests_its_remedy():
    fit = quietly(jm.fit, EIGHT, {"y": SCHOOLS, "se": ERRORS, "centred": True, "unit": 1.0})
    assert "marginalize=['theta']" in fit.message


def slopes(p, d):
    factor = p["sd"][:, None] * p["corr"]
    mean = p["m"] + p["u"][d["g"], 0] + p["u"][d["g"], 1] * d["x"]
    prior = dist.MultivariateNormal(0.0, scale_tril=factor).log_prob(p["u"])
    return jm.Terms({"u": prior}, norm.logpdf(d["y"], mean, p["sigma"]))


def crossed(p, d):
    prior = {name: norm.logpdf(p[name], 0, p["sd"][i]) for i, name in enumerate("uv")}
    return jm.Terms(
        prior, norm.logpdf(d["y"], p["m"] + p["u"][d["g"]] + p["v"][d["h"]], p["sigma"])
    )


@pytest.mark.parametrize("kind", ["slopes", "crossed"])
@pytest.mark.slow
def test_a_linear_mixed_model_has_the_closed_form_likelihood(kind):
    rng = np.random.default_rng(0)
    g, h, x = np.arange(12).repeat(6), rng.integers(5, size=72), rng.normal(size=72)
    outer = {"m": REAL, "sigma": POSITIVE, "sd": (POSITIVE, 2)}
    if kind == "slopes":
        model = declare(
            slopes, **outer, corr=(constraints.corr_cholesky, (2, 2)), u=(REAL, (12, 2))
        )
        Z = (np.eye(12)[g][:, :, None] * np.c_[np.ones(72), x][:, None]).reshape(72, -1)
    else:
        model = declare(crossed, **outer, u=(REAL, 12), v=(REAL, 5))
        Z = np.c_[np.eye(12)[g], np.eye(5)[h]]
    y = 2 + Z @ rng.normal(size=Z.shape[1]) + 0.5 * rng.normal(size=72)
    inner = [name for name in "uv" if name in model.params]
    fit = jm.fit(model, {"g": g, "h": h, "x": x, "y": y}, marginalize=inner, prior=False)

    def covariances(t):
        G = np.diag(np.repeat(t[2:4] ** 2, [12, 5]))
        if kind == "slopes":
            G = np.kron(np.eye(12), np.outer(t[2:4], t[2:4]) * [[1, t[4]], [t[4], 1]])
        return G, Z @ G @ Z.T + t[1] ** 2 * np.eye(72)

    def loss(t):
        return -stats.multivariate_normal(np.full(72, t[0]), covariances(t)[1]).logpdf(y)

    mode = fit.mode
    found = np.r_[mode["m"], mode["sigma"], mode["sd"], mode["corr"][1, 0] if "corr" in mode else 0]
    assert fit.status == "converged" and fit.log_density == pytest.approx(-loss(found), abs=1e-7)
    assert optimize.minimize(loss, found).fun > loss(found) - 1e-8
    G, V = covariances(found)
    effects = np.concatenate([mode[name].ravel() for name in inner])
    np.testing.assert_allclose(effects, G @ Z.T @ np.linalg.solve(V, y - mode["m"]), atol=1e-6)
    conditional = np.sqrt(np.diag(G - G @ Z.T @ np.linalg.solve(V, Z @ G)))
    ratio = np.concatenate([fit.sd[name].ravel() for name in inner]) / conditional
    assert np.all((ratio > 1 - 1e-6) & (ratio < 5))


# From glmmTMB 1.1.5 on simulate(family): glmmTMB(y ~ x + (1 | g), family = family), read with
# fixef, VarCorr, logLik, ranef (the first group) and vcov.
GLMMTMB = {
    "binomial": (
        [-0.025184969, 0.880363514],
        0.868026591,
        -112.17934356,
        -0.39061004,
        [0.23273136, 0.21678084],
    ),
    "poisson": (
        [0.176127969, 0.705575331],
        0.980297964,
        -291.76236409,
        -0.10586476,
        [0.19700843, 0.06243981],
    ),
}


@pytest.mark.parametrize("family", GLMMTMB)
def test_a_generalised_mixed_model_matches_glmmtmb(family):
    beta, tau, log_likelihood, first, sd = GLMMTMB[family]
    fit = jm.fit(generalised(family), simulate(family), marginalize="u")
    assert_near(fit.mode, {"beta": beta, "tau": tau}, fit.sd)
    assert fit.log_density == pytest.approx(log_likelihood, abs=1e-6)
    assert fit.mode["u"][0] == pytest.approx(first, abs=1e-4)
    np.testing.assert_allclose(fit.sd["beta"], sd, rtol=1e-3)


@pytest.mark.slow
def test_a_ragged_batch_with_singular_fits():
    model = declare(
        lambda p, d: jm.Terms(
            {"u": norm.logpdf(p["u"], 0, p["tau"])}, norm.logpdf(d["y"], p["u"][d["g"]])
        ),
        tau=POSITIVE,
        u=(REAL, 6),
    )
    rng, each = np.random.default_rng(0), np.arange(100) % 2 + 2
    groups = [np.arange(6).repeat(n) for n in each]
    sets = [{"g": g, "y": rng.normal(0, 0.6, 6)[g] + rng.normal(size=len(g))} for g in groups]
    fits = jm.fit_many(model, sets, marginalize=["u"])
    variance = np.array([np.mean(s["y"].reshape(6, -1).mean(1) ** 2) for s in sets]) - 1 / each
    np.testing.assert_array_equal(fits.status, np.where(variance > 0, "converged", "boundary"))
    exact = {"tau": np.sqrt(np.maximum(variance, 0))}
    assert_near(fits.mode, exact, {"tau": np.nan_to_num(fits.sd["tau"], nan=1e-300)})


Y = np.random.default_rng(0).normal(np.repeat([-2.0, 2.0], [24, 36]))
SUMMED_BY_HAND = declare(
    lambda p, d: logsumexp(
        jnp.log(p["w"]) + norm.logpdf(d["y"][..., None], p["mu"]).sum(1), 1
    ).sum(),
    w=(constraints.simplex, 2),
    mu=(constraints.ordered_vector, 2),
)


def mixture(y):
    w = numpyro.sample("w", dist.Dirichlet(jnp.ones(2)))
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(w), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(mu[z]), obs=y)


@pytest.mark.slow
def test_a_component_for_each_row_is_summed_out():
    fit = jm.fit(jm.Model.from_numpyro(mixture), {"y": Y}, marginalize=["z"])
    by_hand = jm.fit(SUMMED_BY_HAND, {"y": Y[:, None]})
    assert_same_fit(fit, by_hand)
    odds = np.log(fit.mode["w"]) + stats.norm.logpdf(Y[:, None], fit.mode["mu"])
    np.testing.assert_array_equal(fit.mode["z"], odds.argmax(1))


@pytest.mark.slow
def test_a_class_for_each_subject_in_a_scalar_log_joint():
    def log_joint(p, d):
        residual = d["y"] - p["mu"][p["z"][d["subject"]]]
        return jnp.log(p["w"][p["z"]]).sum() - jnp.sum(residual**2 + np.log(2 * np.pi)) / 2

    model = jm.Model(log_joint, SUMMED_BY_HAND.params | {"z": jm.Param(constraints.boolean, (20,))})
    fit = jm.fit(model, {"y": Y, "subject": np.arange(20).repeat(3)}, marginalize=["z"])
    assert_same_fit(fit, jm.fit(SUMMED_BY_HAND, {"y": Y.reshape(20, 3)}))


def test_a_single_discrete_parameter():
    model = declare(
        lambda p, d: -((p["x"] - p["k"] / 4) ** 2) / 2, x=REAL, k=constraints.integer_interval(2, 6)
    )
    fit = jm.fit(model, {}, marginalize=["k"])
    assert fit.mode["k"] == 4 and fit.mode["x"] == pytest.approx(1, abs=1e-6)


def test_refusals():
    chain = declare(
        lambda p, d: -jnp.sum(jnp.diff(p["u"]) ** 2) - (p["u"][0] - p["m"]) ** 2,
        m=REAL,
        u=(REAL, 3000),
    )
    for inner, cause in ((["u"], "limit"), (["v"], "'v'"), (["u", "m"], "every")):
        with pytest.raises(jm.ModelError, match=cause):
            jm.fit(chain, {}, marginalize=inner)


@pytest.mark.parametrize("seed", range(5))
def test_blocks_are_found_and_rebuild_the_matrix(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(40, size=150)
    matrix = (labels[:, None] == labels) * rng.uniform(1, 2, (150, 150))
    blocks = Blocks(components(lambda sets: sets @ matrix > 0, 150))
    assert blocks.width == np.bincount(labels).max() and not blocks.leaks(lambda v: matrix @ v)
    vector = rng.normal(size=150)
    product = jnp.einsum(
        "gij,gj->gi", blocks.hessian(lambda v: matrix @ v, 1), blocks.split(vector)
    )
    np.testing.assert_allclose(blocks.join(product), matrix @ vector, atol=1e-4)
