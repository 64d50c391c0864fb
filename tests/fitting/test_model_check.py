"""out= and attach refuse every other model, and never the one that made the results."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints

import jaxmap as jm
from jaxmap.data import segments
from jaxmap.fitting.store import Store
from tests.fitting.stored_runs import (
    NORMAL,
    STORED,
    assert_alike,
    fit_many,
    log_joint,
    read_contents,
    table,
)
from tests.support import POSITIVE, REAL, UNIT, declare, quietly


def make_mean_model(limit=np.inf, weight=1.0):
    return declare(
        lambda p, d: -weight * jnp.sum((jnp.minimum(d["y"], limit) - p["mu"]) ** 2), mu=REAL
    )


MEAN, CLIPPED_MEAN = make_mean_model(), make_mean_model(limit=50.0)


def make_outlier_table(group_count, outlier):
    """Only the group ``outlier`` tells MEAN from CLIPPED_MEAN."""
    frame = table(group_count).fillna(1.0)
    frame.loc[frame.index[frame["id"] == outlier][0], "y"] = 100.0
    return frame


def pickle_as_format_1(fits):
    restore, (state,) = fits.__reduce__()
    for part in state["parts"]:
        del part["rows"]["signature"]
    return restore(state | {"format": 1})


def assert_refused(model, data, output_directory, match="", **options):
    before = read_contents(output_directory)
    with pytest.raises(jm.ModelError, match=f"another model.*{match}"):
        fit_many(model, data, out=output_directory, **options)
    assert read_contents(output_directory) == before


def test_a_model_that_differs_on_one_fit_is_refused(tmp_path):
    data = make_outlier_table(600, 377)
    fits = fit_many(MEAN, data, by="id", out=tmp_path)
    assert_refused(CLIPPED_MEAN, data, tmp_path, "fit 377", by="id")
    for stored in (fits, jm.load(tmp_path), pickle_as_format_1(fits)):
        with pytest.raises(jm.ModelError, match=r"not the model.*fit 377"):
            stored.attach(CLIPPED_MEAN, data)
    np.testing.assert_allclose(jm.laplace(fits[377]).mode["mu"], fits.mode["mu"][377])
    min(tmp_path.glob("part-*")).unlink()  # a missing part is not fitted with the other model
    assert_refused(CLIPPED_MEAN, data, tmp_path, "fit 377", by="id")


def test_a_streamed_run_is_checked_whole_before_it_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ROWS", 400)
    data, path, out = make_outlier_table(100, 90), tmp_path / "data.parquet", tmp_path / "run"
    data.to_parquet(path)
    fit_many(MEAN, path, by="id", out=out)
    files = sorted(out.glob("part-*"))
    assert len(files) == 3
    files[0].unlink()
    assert_refused(CLIPPED_MEAN, path, out, "fit 90", by="id")
    resumed = fit_many(MEAN, path, by="id", out=out)
    np.testing.assert_allclose(resumed.mode["mu"], data.groupby("id")["y"].mean(), atol=1e-6)
    with pytest.raises(jm.ModelError, match=r"not the model.*fit 90"):
        resumed.attach(CLIPPED_MEAN, path)


def test_the_same_mode_and_density_with_another_curvature_is_refused():
    data = {"y": np.ones(4)}
    fit = jm.fit(MEAN, data)
    for stored in (pickle.loads(pickle.dumps(fit)), fit):
        with pytest.raises(jm.ModelError, match="not the model"):
            stored.attach(make_mean_model(weight=2.0), data)


@pytest.mark.parametrize(
    ("support", "penalty", "other_tilt"),
    [
        (REAL, lambda x: 3 * x, 2.9),  # an interior mode at zero
        (POSITIVE, lambda x: 5 * x, 5.1),  # on an edge
        (REAL, lambda x: 5 * jnp.abs(x), -5.1),  # on a kink
    ],
    ids=["interior", "edge", "kink"],
)
def test_the_same_density_with_another_slope_is_refused(support, penalty, other_tilt):
    def make_model(tilt):
        return declare(lambda p, d: tilt * p["x"] - penalty(p["x"]) - p["x"] ** 2, x=support)

    stored = pickle_as_format_1(jm.fit_many(make_model(3.0), [{}]))
    assert stored.mode["x"] == pytest.approx(0.0, abs=1e-9)
    with pytest.raises(jm.ModelError, match="rises along x"):
        stored.attach(make_model(other_tilt), [{}])
    assert stored.attach(make_model(3.0), [{}]) is stored


def make_logistic_model(precision):
    return declare(
        lambda p, d: -jnp.sum(jnp.logaddexp(0, -d["x"] * p["b"])) - precision * p["b"] ** 2, b=REAL
    )


def test_fits_without_a_mode_are_checked(tmp_path):
    data, model = {"x": np.array([[1.0, 2.0], [0.5, 3.0]])}, make_logistic_model(0.0)
    fits = fit_many(model, data, out=tmp_path)
    assert fits.counts() == fit_many(model, data, out=tmp_path).counts() == {"unbounded": 2}
    with_prior = make_logistic_model(1e-4)
    assert_refused(with_prior, data, tmp_path)
    with pytest.raises(jm.ModelError, match="not the model"):
        pickle.loads(pickle.dumps(fits)).attach(with_prior, data)


def test_a_model_that_repairs_only_an_invalid_fit_is_refused(tmp_path):
    def masked(p, d):
        is_seen = ~jnp.isnan(d["y"])
        terms = log_joint(p, {"y": jnp.where(is_seen, d["y"], 0.0)})
        return jm.Terms(0.0, jnp.where(is_seen, terms.likelihood, 0.0))

    fit_many(NORMAL, table(5), by="id", out=tmp_path)
    assert_refused(declare(masked, mu=REAL, sigma=POSITIVE), table(5), tmp_path, "fit 3", by="id")


def test_a_format_1_directory_resumes_only_with_its_model(tmp_path):
    out = shutil.copytree(STORED / "format_1", tmp_path / "run")
    before, expected = read_contents(out), jm.load(out)
    assert_refused(declare(log_joint, mu=POSITIVE, sigma=POSITIVE), table(5), out, by="name")
    assert_alike(fit_many(NORMAL, table(5), by="name", out=out), expected)
    assert read_contents(out) == before
    next(out.glob("part-*")).unlink()
    assert_alike(fit_many(NORMAL, table(5), by="name", out=out), expected)


def test_a_run_resumes_when_its_parts_were_cut_differently(tmp_path, monkeypatch):
    data = make_outlier_table(300, 0)
    with monkeypatch.context() as patch:
        patch.setattr("jaxmap.fitting.campaign._LEAST_UNIT", 70)
        fit_many(MEAN, data, by="id", out=tmp_path)
    for file in sorted(tmp_path.glob("part-*"))[1::2]:
        file.unlink()
    resumed = fit_many(MEAN, data, by="id", out=tmp_path)
    np.testing.assert_allclose(resumed.mode["mu"], data.groupby("id")["y"].mean(), atol=1e-6)


@pytest.mark.parametrize("change", ["nothing", "data", "model"])
def test_two_calls_on_one_directory_never_mix(tmp_path, monkeypatch, change):
    data, barrier = make_outlier_table(600, 599), threading.Barrier(2, timeout=60)
    other_data = data.assign(y=data["y"] + (change == "data"))
    calls = [(MEAN, data), (CLIPPED_MEAN if change == "model" else MEAN, other_data)]
    open_for_writing = Store.open_for_writing

    def open_together(store, call):
        barrier.wait()  # both calls have found the directory empty
        return open_for_writing(store, call)

    monkeypatch.setattr(Store, "open_for_writing", open_together)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(jm.fit_many, *call, by="id", out=tmp_path) for call in calls]
    errors = [future.exception() for future in futures]
    assert sum(isinstance(error, jm.ModelError) for error in errors) == (change != "nothing")
    for future, call in zip(futures, calls, strict=True):
        if not isinstance(future.exception(), jm.ModelError):
            expected = jm.fit_many(*call, by="id")
            assert_alike(future.result(), expected)
            assert_alike(jm.load(tmp_path), expected)


def test_scoped_names_are_stored_and_tabulated(tmp_path):
    def scoped(y):
        with numpyro.handlers.scope(prefix="a"):
            mu = numpyro.sample("mu", dist.Normal())
            numpyro.deterministic("twice", 2 * mu)
        numpyro.sample("y", dist.Normal(mu), obs=y)

    model, data = jm.Model.from_numpyro(scoped), {"y": np.ones((2, 3))}
    fit_many(model, data, out=tmp_path)
    loaded = jm.load(tmp_path).attach(model, data)
    for frame in (loaded.to_frame(), pd.read_parquet(tmp_path)):
        np.testing.assert_allclose(frame[["a/mu", "a/mu_sd"]], [[0.75, 0.5]] * 2, atol=1e-6)
    np.testing.assert_allclose(loaded.derived["a/twice"], 1.5, atol=1e-6)


def make_hierarchy(scale):
    def hierarchy(y):
        tau = numpyro.sample("tau", dist.HalfNormal(5.0))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([len(y)]))
        numpyro.sample("y", dist.Normal(effects, scale), obs=y)

    return jm.Model.from_numpyro(hierarchy)


@pytest.mark.slow
def test_marginal_fits_are_checked(tmp_path):
    data = {"y": np.array([[3.0, -4.0, 1.0, 5.0], [0.1, 0.0, -0.1, 0.2]])}
    model, other = make_hierarchy(1.0), make_hierarchy(1.1)
    fits = fit_many(model, data, marginalize="effects", out=tmp_path)
    assert fits.status.tolist() == ["converged", "boundary"]
    assert_alike(fit_many(model, data, marginalize="effects", out=tmp_path), fits)
    assert_refused(other, data, tmp_path, marginalize="effects")
    with pytest.raises(jm.ModelError, match="not the model"):
        pickle_as_format_1(fits).attach(other, data)


SUPPORTS = {
    "unit": (UNIT, ()),
    "shifted": (constraints.interval(1.0, 1.5), (2,)),
    "below": (constraints.less_than(0.3), (2,)),
    "simplex": (constraints.simplex, (3,)),
    "ordered": (constraints.ordered_vector, (3,)),
    "covariance": (constraints.positive_semidefinite, (2, 2)),
    "correlation": (constraints.corr_matrix, (3, 3)),
    "integer": (constraints.integer_interval(1, 3), ()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUPPORTS)
def test_the_same_model_is_accepted_on_every_edge_and_scale(name):
    """Projections of random targets, so that most modes lie on an edge or on a kink."""
    support, shape = SUPPORTS[name]

    def make_model(shift):
        def compute_log_joint(p, d):
            error = jnp.sum((p["x"] - d["target"] - shift) ** 2)
            return -d["precision"] * error - (p["z"] - d["z"]) ** 2 - jnp.abs(p["z"])

        return declare(compute_log_joint, x=(support, shape), z=REAL)

    rng = np.random.default_rng(0)
    data = {
        "target": rng.normal(0.5, 1.0, (24, *shape)),
        "precision": 10 ** rng.uniform(-2, 7, 24),
        "z": rng.normal(size=24),
    }
    fits = quietly(jm.fit_many, make_model(0.0), data)
    assert fits.ok.sum() > 12
    assert pickle.loads(pickle.dumps(fits)).attach(make_model(0.0), data).ok.sum() == fits.ok.sum()
    with pytest.raises(jm.ModelError, match="not the model"):
        pickle_as_format_1(fits).attach(make_model(1e-3), data)
