"""A call sees the model as it is now, and a result keeps the model that it was fitted with."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxmap as jm
from jaxmap.fitting.compiled import Outliner
from tests.support import POSITIVE, REAL, declare

SETTINGS = {"centre": 1.0}


def add_centre(total, y):
    return total + y * SETTINGS["centre"], None


@jax.jit
def get_centre():
    return jnp.asarray(SETTINGS["centre"])


@pytest.mark.parametrize(
    "compute_centre",
    [
        lambda y: SETTINGS["centre"],
        lambda y: get_centre(),
        lambda y: jax.lax.custom_root(
            lambda x: x - SETTINGS["centre"], 0.0, lambda f, x: x - f(x), lambda g, t: t / g(1.0)
        ),
        lambda y: jax.lax.scan(add_centre, 0.0, y)[0],
    ],
)
def test_a_changed_global_gives_the_new_answer(compute_centre, monkeypatch):
    model = declare(lambda p, d: -((p["m"] - compute_centre(d["y"])) ** 2), m=REAL)
    for centre in 2.0, 3.0:
        monkeypatch.setitem(SETTINGS, "centre", centre)
        assert jm.fit(model, {"y": np.ones(1)}).mode["m"] == pytest.approx(centre)


def test_an_earlier_fit_keeps_an_array_that_is_changed_in_place(compiles):
    weights = np.ones(2)
    model = declare(
        lambda p, d: -jnp.sum(weights * (p["m"] - d["y"]) ** 2) / 2,
        lambda p, d: {"total": jnp.sum(weights * p["m"])},
        m=REAL,
    )
    data = {"y": np.array([0.0, 4.0])}
    first = jm.fit(model, data)
    weights[1] = 3.0
    assert jm.fit(model, data).mode["m"] == pytest.approx(3.0)
    assert first.derived["total"] == pytest.approx(4.0)
    weights[1] = 1.0
    assert compiles
    compiles.clear()
    assert jm.fit(model, data).mode["m"] == pytest.approx(2.0)
    assert not compiles


def test_a_changed_coordinate_function_gives_the_new_answer():
    model = declare(lambda p, d: 5 * jnp.log(p["s"]) - p["s"], s=POSITIVE)
    coordinates = {"s": lambda s: s**power}
    for power in 2, 3:
        actual = jm.fit(model, coordinates=coordinates, starts=1).mode["s"]
        assert actual == pytest.approx(6 - power, 1e-3)


def test_mode_sees_a_changed_closure():
    model = declare(lambda p, d: -((p["m"] - centre) ** 2), m=REAL)
    for centre in 2.0, 3.0:
        assert jm.mode(model, starts=1)[0]["m"] == pytest.approx(centre, 1e-4)


def test_threads_trace_numpyro_models_apart():
    def sample_effects(y):
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal())), obs=y)

    def trace_shapes(row_count):
        outliner = Outliner(model)
        with jax.enable_x64():
            outliner({"y": np.ones(row_count)})
        return outliner.entries.shapes

    model = jm.Model.from_numpyro(sample_effects)
    with ThreadPoolExecutor(8) as executor:
        actual = list(executor.map(trace_shapes, range(2, 34)))
    assert actual == [{"b": (row_count,)} for row_count in range(2, 34)]
