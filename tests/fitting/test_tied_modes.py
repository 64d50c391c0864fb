"""Of its tied modes, a fit returns the one that init or the batch's labelling picks."""

import itertools
import pickle
from contextlib import contextmanager
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

import jaxmap as jm
from jaxmap.fitting.labelling import TiedModes, centre_pivot, learn_symmetries
from tests.fitting.stored_runs import NORMAL, STORED, assert_identical, fit_many, table
from tests.support import POSITIVE, REAL, declare


def compute_mixture_density(p, data):
    """Unit-variance components, so far apart that each mean is that of its own rows."""
    terms = jnp.log(p["weight"]) - (data["y"][:, None] - p["mean"]) ** 2 / 2
    return jm.Terms(0.0, logsumexp(terms, axis=1))


def make_mixture(count):
    shape = (count,)
    return declare(compute_mixture_density, weight=(constraints.simplex, shape), mean=(REAL, shape))


MIXTURE = make_mixture(2)


def simulate_mixtures(fit_count, component_count, sizes=(5, 15), seed=0):
    """A table of groups with their own locations and weights; and the sorted means and weights."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(*sizes, (fit_count, component_count))
    centres = rng.normal(0, 30, (fit_count, 1)) + 16 * np.arange(component_count)
    cell = np.arange(counts.size).repeat(counts.ravel())
    y = rng.normal(centres.ravel()[cell])
    means = np.bincount(cell, y).reshape(counts.shape) / counts
    frame = pd.DataFrame({"id": cell // component_count, "y": y})
    return frame, means, counts / counts.sum(1, keepdims=True)


def assert_modes(fits, means, weights):
    np.testing.assert_allclose(fits.mode["mean"], means, atol=1e-3)
    np.testing.assert_allclose(fits.mode["weight"], weights, atol=1e-3)


@pytest.mark.slow
def test_a_batch_has_one_labelling_across_padded_lengths(monkeypatch):
    monkeypatch.setattr("jaxmap.fitting.stacking.padded_lengths", lambda *_: np.array([64, 128]))
    data, means, weights = simulate_mixtures(40, 2, sizes=(4, 60))
    fits = jm.fit_many(MIXTURE, data, by="id")
    assert len(fits.parts) > 1
    assert_modes(fits, means, weights)
    # Each number of a moved fit belongs to its new labelling.
    counts = weights * data.groupby("id").size().to_numpy()[:, None]
    np.testing.assert_allclose(fits.sd["mean"], counts**-0.5, rtol=1e-3)
    np.testing.assert_allclose(fits.cov[:, 2, 2], 1 / counts[:, 0], rtol=1e-3)
    np.testing.assert_allclose([modes[1]["mean"] for modes in fits.modes], means[:, ::-1], 0, 1e-3)
    for fit in fits:
        assert (
            f"found {sum(end.status == 'converged' for end in fit.modes) - 1} other" in fit.message
        )
    assert fits.has_tied_modes.all() and "40 converged; 40 with tied modes" in repr(fits)
    assert fits[0].has_tied_modes is True and "tied modes" in repr(fits[0])


@pytest.mark.slow
def test_stored_parts_share_the_labelling_and_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmap.fitting.campaign._LEAST_UNIT", 7)
    data, means, weights = simulate_mixtures(30, 2)
    fits = fit_many(MIXTURE, data, by="id", out=tmp_path)
    assert_modes(fits, means, weights)
    for file in sorted(tmp_path.glob("part-*"))[::2]:
        file.unlink()
    assert_identical(fit_many(MIXTURE, data, by="id", out=tmp_path), fits)
    assert pickle.loads(pickle.dumps(jm.load(tmp_path))).has_tied_modes.all()


def test_parts_from_a_cluster_share_the_labelling(monkeypatch):
    @contextmanager
    def run_in_process(_, fit_unit):
        yield lambda units: ((key, replace(fit_unit(unit), bound=None)) for key, unit in units)

    monkeypatch.setattr("jaxmap.fitting.campaign.on_cluster", run_in_process)
    monkeypatch.setattr("jaxmap.fitting.campaign._LEAST_UNIT", 7)
    y = np.linspace(1.0, 9.0, 20)
    fits = jm.fit_many(make_square_model(), {"y": y}, cluster="unused")
    np.testing.assert_allclose(fits.mode["x"], y**0.5, rtol=1e-5)


def test_each_fit_follows_its_own_init_and_the_rest_follow_those():
    data, means, weights = simulate_mixtures(30, 2)
    order = np.where(np.arange(30)[:, None] < 25, [1, 0], [0, 1])
    means, weights = (np.take_along_axis(a, order, 1) for a in (means, weights))
    init = means + 2.0
    init[:5] = np.nan
    assert_modes(jm.fit_many(MIXTURE, data, by="id", init={"mean": init}), means, weights)


@pytest.mark.parametrize("init", [{"mean": 1.0}, {"weight": [0.5, 0.5]}])
def test_a_symmetric_init_leaves_the_labelling_to_the_batch(init):
    data, means, weights = simulate_mixtures(30, 2)
    assert_modes(jm.fit_many(MIXTURE, data, by="id", init=init), means, weights)


@pytest.mark.slow
def test_labellings_that_no_start_found_are_reached():
    data, means, weights = simulate_mixtures(20, 4)
    assert_modes(jm.fit_many(make_mixture(4), data, by="id", starts=40), means, weights)


def make_square_model(init=None):
    return jm.Model(lambda p, d: -((p["x"] ** 2 - d["y"]) ** 2), {"x": jm.Param(init=init)})


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_a_sign_follows_init_however_it_is_given(sign):
    y = np.linspace(1.0, 9.0, 100)
    model, declared = make_square_model(), make_square_model(init=sign * 50)
    np.testing.assert_allclose(jm.fit_many(model, {"y": y}).mode["x"], y**0.5, rtol=1e-5)
    fits = jm.fit_many(model, {"y": y}, init={"x": sign * 1e4})
    for actual in (fits, jm.fit_many(model, {"y": y}, init=fits), jm.fit_many(declared, {"y": y})):
        np.testing.assert_allclose(actual.mode["x"], sign * y**0.5, rtol=1e-5)
        assert actual.has_tied_modes.all()
    assert jm.fit(model, {"y": 4.0}, init={"x": sign}).mode["x"] == pytest.approx(2 * sign)


def test_init_selects_the_mode_that_it_leads_to_and_not_the_nearest():
    """The density has equal modes at 0 and 1, and its minimum between them is above 0.8."""
    model = declare(
        lambda p, d: -100 * (p["x"] ** 2) * (p["x"] - 1) ** 2 * jnp.exp(9 * p["x"] - 9),
        x=constraints.interval(-0.2, 2.0),
    )
    expected = jm.fit(model, {}, init={"x": 0.55}, starts=1)
    actual = jm.fit(model, {}, init={"x": 0.55})
    assert expected.mode["x"] == pytest.approx(0.0, abs=1e-3) and actual.has_tied_modes
    assert actual.mode["x"] == pytest.approx(0.0, abs=1e-3)


def test_latent_scores_do_not_decide_the_sign_of_their_loading():
    def compute_density(p, d):
        residuals = d["y"] - p["loading"] * p["scores"]
        return -50 * jnp.sum(residuals**2) - jnp.sum(p["scores"] ** 2) - 30 * p["loading"] ** 2

    model = declare(compute_density, scores=(REAL, (12,)), loading=REAL)
    y = np.random.default_rng(0).normal(0, 4, (40, 12))
    fits = jm.fit_many(model, {"y": y})
    assert fits.has_tied_modes.all() and (fits.mode["loading"] > 0).all()
    np.testing.assert_array_equal(np.sign(fits.mode["scores"]), np.sign(y))


def test_a_symmetry_that_is_no_permutation():
    """The rate and its reciprocal fit equally well."""
    model = declare(lambda p, d: -50 * (p["rate"] + 1 / p["rate"] - d["y"]) ** 2, rate=POSITIVE)
    y = np.linspace(3.0, 6.0, 50)
    fits = jm.fit_many(model, {"y": y})
    np.testing.assert_allclose(fits.mode["rate"], (y - np.sqrt(y**2 - 4)) / 2, rtol=1e-4)


@pytest.mark.parametrize("k", [1, 5])
def test_init_breaks_a_tie_between_discrete_values(k):
    model = declare(
        lambda p, d: -((jnp.abs(p["k"] - 3) - 2.0) ** 2) - p["x"] ** 2,
        k=constraints.integer_interval(0, 6),
        x=REAL,
    )
    fit = jm.fit(model, {}, init={"k": k})
    assert fit.mode["k"] == k and fit.has_tied_modes


def test_a_higher_mode_beats_init_and_is_no_tie():
    model = declare(lambda p, d: -((p["x"] ** 2 - 1) ** 2) + 1e-4 * p["x"], x=REAL)
    fit = jm.fit(model, {}, init={"x": -1.0})
    assert fit.mode["x"] > 0 and len(fit.modes) == 2 and not fit.has_tied_modes


def test_fits_with_one_mode_or_none_have_no_ties():
    for fits in (fit_many(NORMAL, table(5), by="name"), jm.load(STORED / "format_1")):
        assert fits.has_tied_modes.tolist() == [False] * 5 and "tied" not in repr(fits)


def test_ties_are_found_in_results_of_format_1():
    fits = jm.load(STORED / "format_1_tied")
    assert fits.has_tied_modes.tolist() == [True, True, False]
    assert "2 with tied modes" in repr(fits)


@given(seed=st.integers(0, 1000), count=st.integers(2, 5))
def test_the_labelling_ignores_each_data_sets_location_and_units(seed, count):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-3, 3, (50, 1))
    means = units * (rng.normal(0, 100, (50, 1)) + np.cumsum(rng.uniform(5, 9, (50, count)), 1))
    expected = np.stack([rng.dirichlet(np.full(count, 20), 50), means], 1)
    sd = np.hstack([np.full((50, count), 0.05), 0.1 * units.repeat(count, 1)])
    orders = np.array(list(itertools.permutations(range(count))))

    def permute(fit, order):
        return np.take_along_axis(expected[fit], orders[order, None], 2).reshape(len(fit), -1)

    first, fit = rng.integers(len(orders), size=50), np.arange(50).repeat(3)
    second = (first[fit] + rng.integers(1, len(orders), len(fit))) % len(orders)
    modes = TiedModes(permute(np.arange(50), first), sd, permute(fit, second), fit)
    labelling = centre_pivot(learn_symmetries(modes), modes)
    pivots = np.broadcast_to(labelling.pivot, sd.shape)
    actual = labelling.find_nearest_image(modes.answers, sd, pivots)
    np.testing.assert_array_equal(actual, expected.reshape(50, -1))
