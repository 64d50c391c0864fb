"""The proof that padding is safe, held against evaluating the padded and the exact function."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from numpyro.contrib.control_flow import scan

import jaxmap as jm
from jaxmap.data.collect import collect_many
from jaxmap.data.grouping import Grouping
from jaxmap.fitting.compiled import Outliner
from jaxmap.fitting.stacking import _split_by_length
from jaxmap.tracing.padding import find_padding_effect
from jaxmap.tracing.program import trace_function
from tests.support import POSITIVE, REAL, declare


def smooth(a, y):
    return lax.scan(lambda level, x: (a[0] * level + x, level), y[0], y)[1]


def fill_buffer(a, y):
    return lax.fori_loop(1, len(y), lambda t, s: s.at[t].set(a[0] * s[t - 1] + y[t - 1]), 0 * y)


def decay(a, y):
    lag = jnp.arange(len(y))[:, None] - jnp.arange(len(y))
    return jnp.where(lag >= 0, a[0] ** jnp.abs(lag), 0.0) @ y


SAFE = {
    "elementwise": lambda a, y: jax.nn.softplus(a[0] * y) + jax.checkpoint(jnp.sin)(y),
    "trend": lambda a, y: y - a[0] * np.arange(len(y)) + jnp.sin(jnp.arange(len(y)) % 7),
    "difference": lambda a, y: y[1:] - a[0] * y[:-1],
    "lag": lambda a, y: y - jnp.concatenate([a[:1], y[:-1]]),
    "rolled lag": lambda a, y: y - jnp.roll(y, 1).at[0].set(0.0),
    "masked roll": lambda a, y: jnp.where(jnp.arange(len(y)) > 0, jnp.roll(y, 1), 0.0),
    "padded lag": lambda a, y: jnp.pad(y, (2, 0))[:-2],
    "indexed lag": lambda a, y: y[jnp.maximum(jnp.arange(len(y)) - 1, 0)],
    "cumulative": lambda a, y: jnp.cumsum(a[0] * y) + lax.cummax(y),
    "lookup": lambda a, y: a[(y > 0).astype(int)] + jax.vmap(lambda k: a[k])((y > 1).astype(int)),
    "row lookup": lambda a, y: dist.Categorical(logits=y[:, None] * a).log_prob((y > 0) * 1),
    "matrix": lambda a, y: jnp.stack([y, y**2, y**3], 1) @ a,
    "multivariate": lambda a, y: dist.MultivariateNormal(a, jnp.diag(1 + a**2)).log_prob(
        y[:, None] * jnp.ones(3)
    ),
    "solve": lambda a, y: jnp.linalg.solve(jnp.diag(1 + a**2), a[:, None] * y).sum(0),
    "mixture": lambda a, y: jax.nn.logsumexp(y[:, None] * a, 1) + jnp.sort(y[:, None] * a)[:, 0],
    "convolution": lambda a, y: jnp.convolve(y, a)[: len(y)],
    "extremes": lambda a, y: y / y.max() - y.min() + y[-1] + y[0],
    "branch": lambda a, y: lax.cond(a[0] > 0, lambda: y, lambda: -y),
    "special functions": lambda a, y: (
        dist.NegativeBinomial2(y, a[0]).log_prob(y) + jax.scipy.special.log_ndtr(y)
    ),
    "polynomial": lambda a, y: jnp.polyval(a, y),
    "interpolation": lambda a, y: jnp.interp(y, jnp.arange(3.0), a),
    "einsum": lambda a, y: jnp.einsum("i,j,j->i", y, a, a),
    "moving sum": lambda a, y: lax.reduce_window(y, 0.0, lax.add, (3,), (1,), [(2, 0)]),
    "loop for each row": lambda a, y: jax.vmap(
        lambda x: lax.while_loop(lambda c: c < x, lambda c: c + a[0], 0.0)
    )(y),
    "recursion": smooth,
    "recursion by index": fill_buffer,
    "matrix of lags": decay,
    "scan over columns": lambda a, y: lax.scan(lambda c, x: (c * x + y, None), y, a)[0],
    "loop in Python": lambda a, y: jnp.stack([a[0] * y[t] for t in range(len(y))]),
}
LATER_ROWS = {
    "mean": lambda a, y: y - y.mean(),
    "sum": lambda a, y: y + (y > 3).sum(),
    "lead": lambda a, y: jnp.concatenate([y[1:], a[:1]]),
    "reversed": lambda a, y: jnp.cumsum(y[::-1])[::-1],
    "median": lambda a, y: y - jnp.median(y),
    "sorted": lambda a, y: jnp.sort(y),
    "segments": lambda a, y: y + jax.ops.segment_sum(y, (y > 0).astype(int), 2)[0],
    "centred window": lambda a, y: jnp.convolve(y, a, "same"),
    "backward scan": lambda a, y: lax.scan(lambda c, x: (c + x, c), 0.0, y, reverse=True)[1],
    "final carry": lambda a, y: y + lax.scan(lambda c, x: (c + x, c), 0.0, y)[0],
    "sum in a scan": lambda a, y: lax.scan(lambda c, x: (c, x - y.sum()), 0.0, y)[1],
    "sum in a while": lambda a, y: y + lax.while_loop(jnp.signbit, lambda c: c + y @ y, -1.0),
    "sum in a branch": lambda a, y: lax.cond(a[0] < 9, lambda: y / y.sum(), lambda: y),
    "einsum": lambda a, y: jnp.einsum("i,j->i", y, y),
    "moving sum": lambda a, y: lax.reduce_window(y, 0.0, lax.add, (3,), (1,), [(1, 1)]),
    "softmax": lambda a, y: jax.nn.softmax(y),
}
ROW_COUNT = {
    "length": lambda a, y: y / len(y),
    "grid": lambda a, y: y * np.linspace(0, 1, len(y)),
    "discount": lambda a, y: y * 0.9 ** jnp.arange(len(y))[::-1],
    "midpoint": lambda a, y: y * (jnp.arange(len(y)) > len(y) // 2),
    "length in a scan": lambda a, y: lax.scan(lambda c, x: (c, x / len(y)), 0.0, y)[1],
}


def prove(function, row_count=6, padded_count=9):
    traces = (trace_function(function, np.ones(3), np.ones(n)) for n in (row_count, padded_count))
    return find_padding_effect(*traces)


@pytest.mark.parametrize("name", SAFE)
def test_rows_lags_and_recursions_are_proven_safe(name):
    assert prove(SAFE[name]) is None


@pytest.mark.parametrize("name", LATER_ROWS)
def test_a_look_at_later_rows_is_found(name):
    assert "later rows" in prove(LATER_ROWS[name])


@pytest.mark.parametrize("name", ROW_COUNT)
def test_a_use_of_the_row_count_is_found(name):
    assert "number of rows" in prove(ROW_COUNT[name])


_STEPS = [
    *(SAFE[name] for name in ("lag", "rolled lag", "cumulative", "extremes", "recursion")),
    *(LATER_ROWS[name] for name in ("mean", "lead", "reversed", "backward scan")),
    lambda a, y: y[::-1],
    lambda a, y: jnp.roll(y, -1),
    lambda a, y: y.at[-1].set(0.0),
    lambda a, y: jnp.where(jnp.arange(len(y)) < 2, y, 0.0),
]


@given(st.lists(st.sampled_from(_STEPS), min_size=1, max_size=3))
def test_whatever_is_proven_safe_gives_the_same_numbers(steps):
    def compose(a, y):
        for step in steps:
            y = step(a, y)
        return y

    a, y = np.split(np.random.default_rng(0).normal(size=9), [3])
    actual, expected = compose(a, jnp.pad(y, (0, 3), "edge"))[:6], compose(a, jnp.array(y))
    assert prove(compose) is not None or np.allclose(actual, expected, 1e-5, 1e-6)


def list_unpadded_lengths(model, lengths):
    outliner = Outliner(model)
    with jax.enable_x64():
        data = [{"y": np.ones(n)} for n in lengths]
        (batch,) = collect_many(data, None, None, Grouping(), outliner).batches
    stacks, _ = _split_by_length(outliner.model, batch, np.arange(len(batch)))
    return [stack.length for stack in stacks if not stack.is_padded]


def weigh_rows(compute_weight):
    return declare(
        lambda p, d: jm.Terms(0.0, -compute_weight(len(d["y"])) * (d["y"] - p["m"]) ** 2), m=REAL
    )


def test_every_length_is_checked_if_the_model_compares_it():
    assert 23 in list_unpadded_lengths(weigh_rows(lambda n: 2 if n == 23 else 1), range(5, 45))
    assert list_unpadded_lengths(weigh_rows(lambda n: 1 + (n < 7)), range(5, 45)) == [5, 6]


def test_a_model_without_comparisons_is_not_traced_at_every_length():
    def sample_rows(y):
        lengths.add(len(y))
        m = numpyro.sample("m", dist.Normal())
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal((y > 0) * m), obs=y)

    lengths = set()
    assert list_unpadded_lengths(jm.Model.from_numpyro(sample_rows), range(5, 105)) == []
    assert 12 <= len(lengths) < 20


def test_a_threshold_on_the_length_may_move():
    threshold = 6
    model = weigh_rows(lambda n: 1 + (n < threshold))
    assert list_unpadded_lengths(model, range(5, 12)) == [5]
    threshold = 8
    assert list_unpadded_lengths(model, range(5, 12)) == [5, 6, 7]


def test_numpyro_plates_and_scans_are_padded():
    def sample_series(y):
        rho = numpyro.sample("rho", dist.Uniform(-1, 1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("level", dist.StudentT(4, rho), obs=y)

        def step(previous, _):
            return numpyro.sample("y", dist.Normal(rho * previous)), None

        with numpyro.handlers.condition(data={"y": y}):
            scan(step, 0.0, None, length=len(y))

    assert list_unpadded_lengths(jm.Model.from_numpyro(sample_series), [1, 3, 6, 7]) == []


def test_a_support_that_sees_the_padding_is_found():
    bounded = lambda p, d: dist.constraints.greater_than(d["y"].sum())  # noqa: E731
    model = declare(lambda p, d: jm.Terms(0.0, -d["y"] * p["m"]), m=bounded)
    assert list_unpadded_lengths(model, [3, 5]) == [3, 5]


def test_a_model_that_fails_at_other_lengths_is_not_padded():
    model = declare(lambda p, d: jm.Terms(0.0, -((d["y"].reshape(-1, 7) - p["m"]) ** 2)), m=REAL)
    assert list_unpadded_lengths(model, [7, 14]) == [7, 14]


def test_an_event_in_the_last_row_is_counted_once():
    def log_joint(p, d):
        events = d["event"].sum() * jnp.log(p["rate"])
        return jm.Terms(0.0, {"exposure": -p["rate"] * d["t"], "events": events})

    data = [{"t": np.ones(n), "event": 1.0 * (np.arange(n) == n - 1)} for n in (5, 7)]
    fits = jm.fit_many(declare(log_joint, rate=POSITIVE), data)
    assert fits.mode["rate"] == pytest.approx([1 / 5, 1 / 7], 1e-3)


def test_a_repeated_row_may_not_spoil_the_gradient():
    def log_joint(p, d):
        scale = jnp.sqrt(p["variance"] * jnp.diff(d["t"]))
        return jm.Terms(0.0, -jnp.log(scale) - (jnp.diff(d["y"]) / scale) ** 2 / 2)

    model = declare(log_joint, variance=POSITIVE)
    data = [{"t": 2.0 * np.arange(n), "y": n * np.arange(n) * 1.0} for n in (3, 4)]
    assert jm.fit_many(model, data).mode["variance"] == pytest.approx([4.5, 8], 1e-3)
    with pytest.raises(jm.ModelError, match="a time step of zero"):
        jm.fit_many(model, data, max_compiles=1)


def test_a_refusal_names_the_entries_to_pad():
    def log_joint(p, d):
        return jm.Terms(0.0, -((d["y"] - p["m"] * d["dose"].sum()) ** 2))

    data = [{"y": np.ones(2 + n % 2), "dose": np.ones(n)} for n in range(4, 12)]
    with pytest.raises(jm.ModelError, match=r"rows=\['y'\] would pad"):
        jm.fit_many(declare(log_joint, m=REAL), data, max_compiles=4)
