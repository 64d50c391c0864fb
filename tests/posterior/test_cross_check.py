import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats
from scipy.special import expit

import jaxmap as jm
from tests.posteriors import MODELS, reference
from tests.support import POSITIVE, REAL, UNIT, assert_near, declare, needs_shared, quietly

RATE = declare(
    lambda p, d: jm.Terms(-p["rate"], dist.Poisson(p["rate"]).log_prob(d["y"])), rate=POSITIVE
)


@pytest.fixture(scope="module")
def arviz():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("arviz")


@needs_shared
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_summaries_match_reference_draws(name):
    data, entry = reference(name)
    if not entry.get("posterior"):
        pytest.skip("posteriordb has no reference draws for it")
    check = jm.cross_check(quietly(jm.fit, MODELS[name], data, coordinates="unconstrained"))
    if name.endswith("_centered") and check.verdict == "unreliable":
        return
    assert check.verdict != "unreliable", check.message
    for field in ("mean", "median"):
        assert_near(
            getattr(check, field), entry["posterior"][field], entry["posterior"]["sd"], 0.15
        )


def test_a_ragged_batch_with_an_invalid_member(compiles):
    sets = [[0.0, 0.0], [40.0, 45.0, 38.0], [np.nan], [1.0]]
    fits = quietly(jm.fit_many, RATE, [{"y": y} for y in sets])
    check = jm.cross_check(fits)
    assert check.verdict.tolist() == ["differs", "agrees", "unreliable", "differs"]
    exact = stats.gamma([1 + sum(y) for y in sets], scale=[1 / (1 + len(y)) for y in sets])
    np.testing.assert_allclose(
        check.mean["rate"] / exact.std(), exact.mean() / exact.std(), atol=0.1
    )
    np.testing.assert_allclose(
        check.gap["rate"], (fits.mode["rate"] - exact.median()) / exact.std(), atol=0.12
    )
    assert check.draws is None and len(check.to_frame()) == 4 and "agrees" in repr(check)
    compiles.clear()
    np.testing.assert_array_equal(jm.cross_check(fits).mean["rate"], check.mean["rate"])
    assert not compiles


def test_draws_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(jm.ModelError, match=r"draws=.*GB of memory"):
        jm.cross_check(jm.fit(RATE, {"y": [2.0, 4.0]}), draws=np.int64(2**62))


def test_only_the_least_normal_fits_are_sampled():
    y = np.full((100, 3), 3000.0)
    y[[17, 60]] = 0.0
    check = jm.cross_check(jm.fit_many(RATE, {"y": y}), max_fits=2, draws=200)
    assert np.flatnonzero(check.checked).tolist() == [17, 60]
    assert check.verdict[0] == "unchecked" and np.isnan(check.mean["rate"][0])


def test_a_posterior_with_no_mode_still_has_a_mean():
    model = declare(lambda p, d: dist.Beta(10.5, 0.5).log_prob(p["x"]), x=UNIT)
    check = jm.cross_check(quietly(jm.fit, model, {}))
    assert check.verdict == "differs" and "no mode" in check.message
    assert check.mean["x"] == pytest.approx(10.5 / 11, abs=4 * check.mcse["x"])


def test_an_improper_posterior_is_unreliable():
    model = declare(lambda p, d: -((p["a"] + p["b"]) ** 2), a=REAL, b=REAL)
    assert jm.cross_check(quietly(jm.fit, model, {}), draws=100).verdict == "unreliable"


def two_peaks(p, d):
    return jnp.logaddexp(norm.logpdf(p["x"], 0, 1), d["lift"] + norm.logpdf(p["x"], d["at"], 0.5))


TWO_PEAKS = declare(two_peaks, x=REAL)


def test_distant_modes_are_unreliable():
    fit = jm.fit(TWO_PEAKS, {"at": 20.0, "lift": -1.0})
    assert len(fit.modes) == 2 and jm.cross_check(fit).verdict == "unreliable"


@pytest.mark.parametrize("chains", [1, 4])
def test_distant_modes_are_weighted_by_mass_in_a_batch(chains):
    lift = np.array([-30.0, -3.0, -0.5, 0.0, 3.0, 30.0])
    fits = jm.fit_many(TWO_PEAKS, {"at": np.full(6, 20.0), "lift": lift}, starts=32)
    assert [len(modes) for modes in fits.modes] == [2] * 6
    check = jm.cross_check(fits, chains=chains, draws=4000 // chains)
    np.testing.assert_allclose(check.mean["x"], 20 * expit(lift), atol=0.1)
    assert check.verdict.tolist() == ["agrees", *["unreliable"] * 4, "agrees"]


def test_modes_that_the_chains_cross_are_reliable():
    fit = jm.fit(TWO_PEAKS, {"at": 2.2, "lift": -1.0})
    check = jm.cross_check(fit, draws=4000)
    assert len(fit.modes) == 2 and check.verdict == "differs"
    assert check.mean["x"] == pytest.approx(2.2 * expit(-1.0), abs=4 * check.mcse["x"])


def compute_spike_and_slab(p, d):
    spike = jnp.log(d["share"]) + norm.logpdf(p["x"], 0, 0.1).sum()
    return jnp.logaddexp(spike, jnp.log1p(-d["share"]) + norm.logpdf(p["x"], 3, 1).sum())


@pytest.mark.slow
def test_a_low_wide_mode_outweighs_a_tall_narrow_one():
    model, share = declare(compute_spike_and_slab, x=(REAL, (10,))), np.array([1e-4, 0.1, 0.9])
    fits = jm.fit_many(model, {"share": share}, init={"x": 3.0})
    np.testing.assert_allclose(fits.mode["x"], 0.0, atol=1e-3)
    check = jm.cross_check(fits)
    np.testing.assert_allclose(check.mean["x"].mean(1), 3 * (1 - share), atol=0.05)
    assert check.verdict.tolist() == ["differs", "unreliable", "unreliable"]
    assert "about 90% of the mass" in check.message[2]


@pytest.mark.slow
def test_modes_on_kinks_are_weighted_by_their_draws():
    def compute_density(p, d):
        narrow = dist.Laplace(0.0, 0.05).log_prob(p["x"])
        return jnp.logaddexp(narrow, jnp.log(3.0) + dist.Laplace(40.0, 1.0).log_prob(p["x"]))

    fit = jm.fit(declare(compute_density, x=REAL), {}, init={"x": 40.0})
    check = jm.cross_check(fit)
    assert len(fit.modes) == 2 and check.verdict == "unreliable"
    assert np.mean(check.draws["x"] > 20) == pytest.approx(0.75, abs=0.05)


def test_the_sampled_density_is_stated():
    y = [2.0, 4.0]
    check = jm.cross_check(jm.fit(RATE, {"y": y}, prior=False))
    assert check.mean["rate"] == pytest.approx(7 / 3, abs=4 * check.mcse["rate"])
    assert "with its prior" in check.density and "prior=False" in check.density
    assert "include the prior" in check.message and "NUTS sampled the posterior" in repr(check)
    assert jm.cross_check(jm.fit(RATE, {"y": y})).density == "the posterior, with its prior"


def test_a_draw_above_the_mode_is_reported():
    fit = jm.fit(TWO_PEAKS, {"at": 2.5, "lift": 0.0}, starts=1, init={"x": -0.5})
    check = jm.cross_check(fit)
    assert check.found_higher and check.verdict != "agrees" and "higher density" in check.message


@pytest.mark.slow
def test_diagnostics_match_arviz(arviz):
    check = jm.cross_check(jm.fit(RATE, {"y": np.array([1.0, 0.0])}))
    data = check.to_arviz()
    assert check.draws["rate"].shape == (4, 1000)
    for ours, theirs in ((check.ess, arviz.ess), (check.mcse, arviz.mcse)):
        assert ours["rate"] == pytest.approx(float(theirs(data)["rate"]), rel=0.05)
    assert check.r_hat["rate"] == pytest.approx(float(arviz.rhat(data)["rate"]), abs=1e-3)
    batch = jm.cross_check(jm.fit_many(RATE, {"y": np.ones((3, 2))}), keep_draws=True)
    assert batch.to_arviz().posterior["rate"].shape == (4, 1000, 3)


def test_arviz_accepts_scoped_and_reserved_names(arviz):
    centres = {"a/mu": 0.0, "a.mu": 10.0, "b/c/mu": 20.0, "chain": 30.0}
    model = declare(
        lambda p, d: -sum((p[name] - centre) ** 2 for name, centre in centres.items()),
        **dict.fromkeys(centres, REAL),
    )
    posterior = jm.cross_check(jm.fit(model, {}), draws=100).to_arviz().posterior
    means = {name: round(float(draws.mean())) for name, draws in posterior.data_vars.items()}
    assert means == {"a.mu_": 0, "a.mu": 10, "b.c.mu": 20, "chain_": 30}
