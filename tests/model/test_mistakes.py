"""Each usual mistake gets a message that says what to change."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare

Y = np.array([1.0, 2.0, 6.0])
MEAN = declare(lambda p, d: -jnp.sum((d["y"] - p["m"]) ** 2), m=REAL)


@pytest.mark.parametrize(
    ("log_joint", "advice"),
    [
        (lambda p, d: -(p["mu"] ** 2), "'mu'"),
        (lambda p, d: -jnp.sum((d["yy"] - p["m"]) ** 2), "Did you mean 'y'"),
        (lambda p, d: -((d["y"] - p["m"]) ** 2), "Return its sum"),
        (lambda p, d: -np.log(p["m"]), "jax.numpy"),
        (lambda p, d: -math.log(p["m"]), "jax.numpy"),
        (lambda p, d: 0.0 if p["m"] > 0 else 1.0, "jnp.where"),
        (lambda p, d: None, "returns its result"),
        (lambda p, d: jm.Terms(dist.Normal(), 0.0), "log_prob"),
        (lambda p, d: jm.Terms(-((p["m"] + 0 * d["y"]) ** 2), 0.0), "counted many times"),
        (lambda p, d: jnp.sum(d["y"] + jnp.ones(2)), "test_mistakes.py, line"),
        (lambda p, d: -((p["m"] - d["y"][jnp.array(3) + (d["y"][0] > 5)]) ** 2), "index 3"),
    ],
)
def test_a_mistake_in_the_log_joint(log_joint, advice):
    with pytest.raises(jm.ModelError, match=advice):
        jm.fit(declare(log_joint, m=REAL), {"y": Y})


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"prior": False}, "Terms"),
        ({"init": {"mu": 1.0}}, "'mu'"),
        ({"init": {"m": [1.0, 2.0]}}, "shape"),
        ({"starts": 0}, "starts"),
        ({"tol": -1}, "tol"),
    ],
)
def test_a_mistake_in_the_call(options, advice):
    with pytest.raises(jm.ModelError, match=advice):
        jm.fit(MEAN, {"y": Y}, **options)


def test_an_outcome_left_unobserved():
    def model(x, y=None):
        numpyro.sample("obs", dist.Normal(numpyro.sample("m", dist.Normal()) * x), obs=y)

    with pytest.raises(jm.ModelError, match="obs=None"):
        jm.fit(jm.Model.from_numpyro(model), {"x": Y})


def test_numpy_on_common_data_works_and_sees_new_values():
    def model(group, y):
        m = numpyro.sample("m", dist.Normal(0, 1e6).expand([len(np.unique(group))]))
        numpyro.sample("y", dist.Normal(m[group]), obs=y)

    wrapped = jm.Model.from_numpyro(model)
    assert jm.fit(wrapped, {"group": [0, 0, 1], "y": Y}).mode["m"] == pytest.approx([1.5, 6])
    fits = jm.fit_many(wrapped, {"y": Y[None]}, shared={"group": [0, 1, 1]})
    assert fits.mode["m"][0] == pytest.approx([1, 4])
    with pytest.raises(jm.ModelError, match="Python integers"):
        jm.fit_many(wrapped, {"y": Y[None], "group": [[0, 1, 1]]})


def test_an_array_without_a_batch_axis():
    model = declare(lambda p, d: -jnp.sum((d["y"] - p["m"] * d["x"]) ** 2), m=REAL)
    with pytest.raises(jm.ModelError, match="shared"):
        jm.fit_many(model, {"y": np.ones((5, 3)), "x": Y})


def test_a_jitted_log_joint_works_and_keeps_its_advice():
    @jax.jit
    def log_joint(p, d):
        return -jnp.sum((d["y"][: d["n"]] - p["m"]) ** 2)

    for _ in range(2):  # the second model meets jit's cache
        fit = jm.fit(declare(log_joint, m=REAL), {"y": Y, "n": 2, "unread": np.nan, "junk": {}})
        assert fit.mode["m"] == pytest.approx(Y[:2].mean())
    with pytest.raises(jm.ModelError, match="Did you mean 'yy'"):
        jm.fit(declare(log_joint, m=REAL), {"yy": Y, "n": 2})


def test_one_data_set_given_to_fit_many():
    model = declare(lambda p, d: jnp.sum(d["y"] * p["m"]), m=REAL)
    with pytest.warns(jm.FitWarning, match="For one data set use jm.fit"):
        jm.fit_many(model, {"y": Y})


def test_a_column_that_broadcasts_against_a_flat_array():
    def model(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal()) * x), obs=y)

    with pytest.raises(jm.ModelError, match=r"'y' has shape \(3, 1\)"):
        jm.fit(jm.Model.from_numpyro(model), {"x": Y, "y": Y[:, None]})
    with pytest.raises(jm.ModelError, match=r"'x' has shape \(3, 1\)"):
        jm.fit_many(jm.Model.from_numpyro(model), {"x": Y[None, :, None], "y": Y[None]})
    declared = declare(lambda p, d: jm.Terms(0.0, -((d["y"] - p["m"] * d["x"]) ** 2)), m=REAL)
    with pytest.raises(jm.ModelError, match=r"'y' has shape \(3, 1\)"):
        jm.fit(declared, {"x": Y, "y": Y[:, None]})


def test_a_stray_column_is_caught_in_a_scalar_log_joint_and_beside_a_matrix():
    model = jm.Model(
        lambda p, d: -jnp.sum((d["y"] - d["X"] @ p["b"]) ** 2), {"b": jm.Param(shape=(2,))}
    )
    with pytest.raises(jm.ModelError, match=r"'y' has shape \(3, 1\)"):
        jm.fit(model, {"X": np.vander(Y, 2), "y": Y[:, None]})


def test_a_model_may_pair_the_rows_of_a_column_on_purpose():
    def log_joint(p, data):
        return -jnp.sum((jnp.abs(data["x"] - data["x"].T) - p["m"]) ** 2 * data["w"])

    fit = jm.fit(declare(log_joint, m=REAL), {"x": Y[:, None], "w": np.ones(3)})
    assert fit.mode["m"] == pytest.approx(np.abs(Y[:, None] - Y).mean())


def test_an_init_outside_the_support():
    with pytest.raises(jm.ModelError, match="outside"):
        jm.fit(declare(lambda p, d: -p["s"], s=POSITIVE), {}, init={"s": -1.0})


@pytest.mark.parametrize("y", [list(Y), pd.Series(Y), Y.astype("f4"), Y.astype("i1"), jnp.array(Y)])
def test_any_kind_of_array_serves_as_data(y):
    assert jm.fit(MEAN, {"y": y}).mode["m"] == pytest.approx(3, abs=1e-9)
