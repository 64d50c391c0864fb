"""A coordinate gives the answer of the model rewritten by hand, and units change nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import constraints, transforms

import jaxmap as jm
from tests.support import POSITIVE, REAL, assert_near, declare

FAMILIES = {
    "normal": lambda m, s: dist.Normal(m, s),
    "gumbel": lambda m, s: dist.Gumbel(m, s),
    "student": lambda m, s: dist.StudentT(5.0, m, s),
}
# For each coordinate: how jaxmap is told, the support, the inverse, and log|d sigma / d it|.
BY_HAND = {
    "log": ("log", REAL, jnp.exp, lambda c: c),
    "square": ("square", POSITIVE, jnp.sqrt, lambda c: -jnp.log(4 * c) / 2),
    "precision": ("precision", POSITIVE, lambda c: c**-0.5, lambda c: -jnp.log(2 * c**1.5)),
    "transform": (transforms.PowerTransform(0.5), POSITIVE, jnp.square, lambda c: jnp.log(2 * c)),
    "function": (jnp.arcsinh, POSITIVE, jnp.sinh, lambda c: jnp.log(jnp.cosh(c))),
}
PAIRS = [("normal", "log"), ("gumbel", "square"), ("student", "precision")]
PAIRS += [("student", "transform"), ("gumbel", "function")]


def density(family, m, s, d):
    prior = dist.Gamma(d["shape"], 1 / d["unit"]).log_prob(s)
    return prior + FAMILIES[family](m, s).log_prob(d["y"]).sum()


@functools.cache
def declared(family):
    return declare(lambda p, d: density(family, p["m"], p["s"], d), m=REAL, s=POSITIVE)


@functools.cache
def rewritten(family, coordinate):
    _, support, inverse, log_slope = BY_HAND[coordinate]
    return declare(
        lambda p, d: density(family, p["m"], inverse(p["c"]), d) + log_slope(p["c"]),
        lambda p, d: {"m": p["m"], "s": inverse(p["c"])},
        m=REAL,
        c=support,
    )


def sample(seed, shape, unit=1.0):
    return {"y": unit * np.random.default_rng(seed).normal(2, 1, 15), "shape": shape, "unit": unit}


@given(st.sampled_from(PAIRS), st.integers(0, 10**6), st.floats(1, 5))
@pytest.mark.slow
def test_a_coordinate_equals_the_model_rewritten_by_hand(pair, seed, shape):
    family, coordinate = pair
    fit = jm.fit(declared(family), sample(seed, shape), coordinates={"s": BY_HAND[coordinate][0]})
    by_hand = jm.fit(rewritten(*pair), sample(seed, shape))
    assert_near(fit.mode, by_hand.derived, fit.sd, 1e-5)
    assert fit.log_density == pytest.approx(by_hand.log_density, abs=1e-8)


@given(st.sampled_from(PAIRS[:3]), st.integers(0, 10**6), st.floats(-6, 6))
def test_units_change_nothing_but_the_units(pair, seed, power):
    plain, scaled = (
        jm.fit(declared(pair[0]), sample(seed, 2.0, unit), coordinates={"s": pair[1]})
        for unit in (1.0, 10**power)
    )
    assert plain.status == scaled.status == "converged"
    assert_near({n: v / 10**power for n, v in scaled.mode.items()}, plain.mode, plain.sd, 1e-5)
    assert scaled.sd["s"] / 10**power == pytest.approx(plain.sd["s"], rel=1e-3)


def test_a_joint_coordinate():
    data = sample(0, 2.0)
    fit = jm.fit(declared("normal"), data, coordinates=lambda p: (p["m"] / p["s"], jnp.log(p["s"])))
    by_hand = declare(
        lambda p, d: density("normal", p["m"], p["s"], d) + 2 * jnp.log(p["s"]), m=REAL, s=POSITIVE
    )
    assert_near(fit.mode, jm.fit(by_hand, data).mode, fit.sd, 1e-5)


def test_a_simplex_in_each_coordinate():
    counts = np.array([3.0, 9.0, 5.0])
    model = declare(lambda p, d: d["n"] @ jnp.log(p["w"]), w=(constraints.simplex, 3))
    for coordinates, extra in (
        ("declared", 0),
        ("unconstrained", 1),
        ({"w": lambda w: jnp.log(w[:-1] / w[-1])}, 1),
    ):
        mode = jm.fit(model, {"n": counts}, coordinates=coordinates).mode["w"]
        np.testing.assert_allclose(mode, (counts + extra) / (counts + extra).sum(), atol=1e-7)


@pytest.mark.parametrize(
    ("coordinates", "cause"),
    [
        ({"m": "square"}, "one-to-one"),
        ({"m": "log"}, "undefined"),
        ({"s": lambda s: jnp.stack([s, s])}, "square"),
        ({"sd": "log"}, "'sd'"),
        ({"s": "lgo"}, "'lgo'"),
        ("log", "coordinates"),
    ],
)
def test_a_bad_coordinate_is_an_error(coordinates, cause):
    with pytest.raises(jm.ModelError, match=cause):
        jm.fit(declared("normal"), sample(0, 2.0), coordinates=coordinates)


def test_results_are_float64_and_the_global_setting_is_left_alone():
    data = sample(0, 2.0)
    fit = jm.fit(declared("normal"), data | {"y": jnp.asarray(data["y"])})
    assert fit.mode["s"].dtype == np.float64 and not jax.config.jax_enable_x64
