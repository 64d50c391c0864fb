"""Missing values, indices out of range and overflows, wherever in a program they occur."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax

import jaxmap as jm
from jaxmap.tracing.faults import FaultKind, can_fault_without_nan, decode_fault, find_fault
from jaxmap.tracing.program import trace_function
from jaxmap.tracing.usage import classify_inputs
from tests.support import POSITIVE, REAL, declare, quietly

A = np.array([1.0, 2.0, 3.0])


@jax.custom_vjp
def look_up(a, k):
    return a[k]


look_up.defvjp(lambda a, k: (a[k], None), lambda *_: (None, None))


def compute_faults(function, *data_sets):
    with jax.enable_x64():
        replay = trace_function(lambda *args: jnp.sum(function(*args)), A, data_sets[0])
        jaxpr = jax.make_jaxpr(replay)(A, data_sets[0])
        check = jax.jit(lambda data: find_fault(jaxpr, [A], [data])[0])
        codes = [int(check(data)) for data in data_sets]
        if any(codes) and data_sets[0].dtype.kind == "i":
            assert can_fault_without_nan(jaxpr)
    return [decode_fault(code) if code else None for code in codes]


LOOKUPS = {
    "gather": lambda a, k: a[k],
    "take": lambda a, k: jnp.take(a, k),
    "scalar": lambda a, k: a[k[1]],
    "vmap": lambda a, k: jax.vmap(lambda i: a[i])(k),
    "scan": lambda a, k: lax.scan(lambda c, i: (c + a[i], None), 0.0, k)[0],
    "while": lambda a, k: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + a[k[c[0]]]), (0, 0.0)
    )[1],
    "cond": lambda a, k: lax.cond(a[0] > 9, lambda: a[k], lambda: a[:2]),
    "checkpoint": jax.checkpoint(lambda a, k: a[k]),
    "custom derivative": look_up,
    "segment_sum": lambda a, k: a * jax.ops.segment_sum(jnp.ones(2), k, 3),
    "bincount": lambda a, k: a * jnp.bincount(k, length=3),
    "set": lambda a, k: a.at[k].set(0.0),
    "set in a scan": lambda a, k: lax.scan(lambda c, i: (c.at[i].set(0.0), None), a, k)[0],
    "jit under vmap": lambda a, k: jax.vmap(jax.jit(lambda i: a[i] + a.at[i].add(1.0)))(k),
    "jitted segment_sum": jax.jit(lambda a, k: a * jax.ops.segment_sum(jnp.ones(2), k, 3)),
    "take_along_axis": lambda a, k: jnp.take_along_axis(a, k, 0),
    "set under vmap": lambda a, k: jax.vmap(lambda i: a.at[i].set(0.0))(k),
    "matrix product": lambda a, k: a @ jnp.outer(a, a)[:, k],
}
ALLOWED = {
    "clip": lambda a, k: a.at[k].get(mode="clip"),
    "fill": lambda a, k: a.at[k].get(mode="fill", fill_value=0.0),
    "mask": lambda a, k: jnp.where(k < 3, a[k], 0.0),
    "weight": lambda a, k: a[k] * (k < 3),
    "masked update": lambda a, k: a.at[k].add(jnp.where(k < 3, 1.0, 0.0)),
    "branch": lambda a, k: lax.cond(k[1] < 3, lambda: a[k], lambda: a[:2]),
    "repeat": lambda a, k: jnp.repeat(a[:2], k, total_repeat_length=2),
    "nonzero": lambda a, k: a[jnp.nonzero(k >= 0, size=1)],
    "unique": lambda a, k: a[0] * jnp.unique(k, size=1),
    "histogram": lambda a, k: a[:2] * jnp.histogram(k, jnp.arange(3.0))[0],
    "interpolation": lambda a, k: jnp.interp(k, jnp.arange(3), a),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_is_found(name):
    actual = compute_faults(LOOKUPS[name], np.array([0, 2]), np.array([0, 3]))
    assert actual == [None, (FaultKind.INDEX, 3, 3)]


@pytest.mark.parametrize("name", ALLOWED)
def test_an_index_that_the_model_handles_is_allowed(name):
    assert compute_faults(ALLOWED[name], np.array([0, 7])) == [None]


def mask_in_scan(a, y):
    def step(level, x):
        return jnp.where(jnp.isnan(x), level, a[0] * level + x), level

    return lax.scan(step, 0.0, y)[1]


MASKS = {
    "where": lambda a, y: jnp.where(jnp.isnan(y), 0.0, a * y),
    "nan_to_num": lambda a, y: a * jnp.nan_to_num(y),
    "nanmean": lambda a, y: a * jnp.nanmean(y),
    "nanmedian": lambda a, y: a * jnp.nanmedian(y),
    "and": lambda a, y: a * (jnp.isfinite(y) & (y > 0)),
    "unused row": lambda a, y: a * y[::2].sum(),
    "scan": mask_in_scan,
}
LEAKS = {
    "comparison": lambda a, y: jnp.where(y > 0, a, 0.0),
    "beside a mask": lambda a, y: jnp.where(jnp.isnan(y), 0.0, a * y) + a * (y > 0),
    "integer": lambda a, y: a[y.astype(int)],
    "argmax": lambda a, y: a[jnp.argmax(y)],
    "scan": lambda a, y: lax.scan(lambda c, x: (c + a[0] * (x > 0), c), 0.0, y)[1],
    "while": lambda a, y: lax.while_loop(lambda c: c < y[1], lambda c: c + 1, a[0]),
    "cond": lambda a, y: lax.cond(y[1] > 0, lambda: a, lambda: -a),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_masked_nan_is_allowed(name):
    assert compute_faults(MASKS[name], np.array([1.0, np.nan, 2.0])) == [None]


@pytest.mark.parametrize("name", LEAKS)
def test_a_nan_that_becomes_a_number_is_found(name):
    actual = compute_faults(LEAKS[name], np.array([1.0, 0.0, 2.0]), np.array([1.0, np.nan, 2.0]))
    assert actual == [None, (FaultKind.MISSING, 1, 0)]


def test_each_column_and_each_fit_is_checked_for_nan():
    def log_joint(p, d):
        is_seen = ~jnp.isnan(d["y"])
        residual = jnp.where(is_seen, d["y"], 0.0) - jnp.where(d["age"] > 65, 2.0, 1.0) * p["m"]
        return jm.Terms(0.0, jnp.where(is_seen, -(residual**2), 0.0))

    data = {"y": np.tile([1.0, np.nan, 2.0], (3, 1)), "age": np.tile([30.0, 50.0, 70.0], (3, 1))}
    data["age"][1, 1] = data["age"][2, 2] = np.nan
    fits = quietly(jm.fit_many, declare(log_joint, m=REAL), data)
    assert list(fits.status) == ["converged", "converged", "invalid"]
    assert fits.mode["m"][:2] == pytest.approx(1.0)
    assert "'age' is missing (NaN) at row 2" in fits.message[2]


def test_one_bad_index_in_a_batch_spoils_only_its_fit():
    def log_joint(p, d):
        return jm.Terms(-(p["a"] ** 2), jax.vmap(lambda k: p["a"][k])(d["k"]))

    k = np.zeros((500, 2), int)
    k[321, 1] = 2
    fits = quietly(jm.fit_many, declare(log_joint, a=(REAL, (2,))), {"k": k})
    assert np.flatnonzero(~fits.ok).tolist() == [321]
    assert "index 2 on an axis of length 2" in fits.message[321]


def test_the_indices_of_derived_quantities_are_checked():
    model = declare(lambda p, d: -p["a"] @ p["a"], lambda p, d: {"b": p["a"][d["k"]]}, a=(REAL, 2))
    with pytest.raises(jm.ModelError, match="index 2 on an axis of length 2"):
        jm.fit(model, {"k": np.array([1, 2])})


SCALE = declare(
    lambda p, d: jm.Terms(0.0, -jnp.log(p["s"]) - (d["y"] * d["y"]) / (2 * p["s"] ** 2)), s=POSITIVE
)


def test_integer_arithmetic_does_not_overflow():
    y = np.array([4_400_000_000, -4_500_000_000, 4_600_000_000])
    actual = jm.fit(SCALE, pd.DataFrame({"y": y})).mode["s"]
    assert actual == pytest.approx(np.sqrt(np.mean(y**2.0)), 1e-3)


def test_mode_does_not_wrap_integers_in_single_precision():
    model = declare(
        lambda p, d: -jnp.sum((d["x"] / 1e9 + d["y"] ** 2 / 10 ** d["power"] - p["m"]) ** 2), m=REAL
    )
    mode, ok = jm.mode(
        model, {"x": np.array([5_000_000_000]), "y": jnp.array([100_000]), "power": np.array(10)}
    )
    assert ok
    assert mode["m"] == pytest.approx(6, 1e-4)


def test_an_overflow_of_an_index_column_is_refused():
    model = declare(
        lambda p, d: -jnp.sum((p["a"] - p["a"][d["k"]] / d["k"] ** 64) ** 2), a=(REAL, 3)
    )
    with pytest.raises(jm.ModelError, match="overflows 64 bits"):
        jm.fit(model, {"k": np.array([2])})


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        *((LOOKUPS[name], {"index"}) for name in ("gather", "vmap", "scan", "segment_sum", "take")),
        (lambda a, k: jax.nn.one_hot(k, 3) @ a, {"index"}),
        (lambda a, k: a[k - 1], {"value"}),
        (lambda a, k: a[0] * (k == 2), {"value"}),
        (lambda a, k: a[k] * k, {"index", "value"}),
    ],
)
def test_a_column_is_classified_by_its_uses(function, expected):
    assert classify_inputs(jax.make_jaxpr(function)(A, np.array([0, 1])))[1] == expected
