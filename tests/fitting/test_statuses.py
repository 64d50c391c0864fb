"""Each kind of awkward posterior gets its status, from any seed."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from scipy import optimize

import jaxmap as jm
from tests.support import POSITIVE, REAL, UNIT, declare, quietly

SEEDS = range(8)


def fits(model, data=None, **options):
    return [quietly(jm.fit, model, data, seed=seed, **options) for seed in SEEDS]


def expect(status, model, data=None, naming=None, **options):
    found = fits(model, data, **options)
    for fit in found:
        assert fit.status == status, (fit.message, fit.last)
        assert naming is None or naming in fit.message
    return found


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


STUDENT = declare(
    lambda p, d: dist.StudentT(p["nu"], p["mu"], p["sigma"]).log_prob(d["r"]).sum(),
    mu=REAL,
    sigma=POSITIVE,
    nu=POSITIVE,
)
LINEAR = declare(
    lambda p, d: norm.logpdf(d["y"], d["X"] @ p["b"], p["sigma"]).sum(),
    b=(REAL, lambda d: d["X"].shape[1]),
    sigma=POSITIVE,
)
LOGISTIC = declare(
    lambda p, d: dist.Bernoulli(logits=d["X"] @ p["b"]).log_prob(d["y"]).sum(), b=(REAL, 3)
)
NONNEGATIVE = declare(lambda p, d: -jnp.sum((d["y"] - d["X"] @ p["b"]) ** 2) / 2, b=(POSITIVE, 6))


class TestBoundary:
    @pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
    def test_nonnegative_least_squares(self, unit):
        for seed in SEEDS:
            X, y = normal((20, 6), seed) + 1, 3 * normal(20, seed + 50)
            truth = optimize.nnls(X, y)[0] * unit
            fit = jm.fit(NONNEGATIVE, {"X": X / unit, "y": y})
            assert fit.status == "boundary"
            np.testing.assert_allclose(fit.mode["b"], truth, rtol=1e-5)
            np.testing.assert_array_equal(fit.pinned["b"], truth == 0)
            np.testing.assert_array_equal(np.isnan(fit.sd["b"]), truth == 0)

    def test_a_mode_near_an_edge_stays_inside(self):
        model = declare(lambda p, d: -((p["x"] - d["at"]) ** 2) / 2, x=UNIT)
        for at in (1e-2, 1e-4, 1 - 1e-4):
            for fit in expect("converged", model, {"at": at}):
                assert fit.mode["x"] == pytest.approx(at, abs=1e-7)
        for at, edge in ((-1e-4, 0), (0.0, 0), (1.0, 1), (50.0, 1)):
            assert all(fit.mode["x"] == edge for fit in expect("boundary", model, {"at": at}, "x"))

    def test_a_bound_that_depends_on_another_parameter(self):
        model = declare(
            lambda p, d: -((p["a"] - 0.7) ** 2 + (p["b"] - 0.6) ** 2) * 50,
            a=UNIT,
            b=lambda p, d: constraints.interval(0, 1 - p["a"]),
        )
        for fit in expect("boundary", model, naming="b"):
            assert fit.mode["a"] == pytest.approx(0.55, abs=1e-6)
            assert fit.mode["b"] == 1 - fit.mode["a"]

    def test_a_bound_from_the_data(self):
        model = declare(
            lambda p, d: -len(d["y"]) * jnp.log(p["top"]),
            top=lambda p, d: constraints.greater_than(d["y"].max()),
        )
        for fit in expect("boundary", model, {"y": np.array([0.3, 2.7, 1.1])}):
            assert fit.mode["top"] == 2.7

    def test_ties_in_an_ordered_vector(self):
        y = np.array([1.0, 3.0, 2.0, 4.0, 3.5, 3.0])
        model = declare(
            lambda p, d: -jnp.sum((p["m"] - d["y"]) ** 2), m=(constraints.ordered_vector, 6)
        )
        for fit in expect("boundary", model, {"y": y}):
            np.testing.assert_allclose(fit.mode["m"], optimize.isotonic_regression(y).x, atol=1e-6)
            assert fit.mode["m"][1] == fit.mode["m"][2]


class TestUnbounded:
    @pytest.mark.parametrize("value", [0.0, 1.7])
    def test_constant_returns(self, value):
        for fit in expect("unbounded", STUDENT, {"r": np.full(200, value)}, "sigma"):
            assert np.isnan(fit.mode["sigma"]) and not fit.ok

    @pytest.mark.parametrize("seed", range(3))
    def test_tails_lighter_than_any_student_t(self, seed):
        r = np.random.default_rng(seed).uniform(-1, 1, 200)
        expect("unbounded", STUDENT, {"r": r}, "nu goes to infinity")

    def test_an_exact_fit(self):
        X = normal((30, 3))
        expect("unbounded", LINEAR, {"X": X, "y": X @ [1.0, 2.0, 3.0]}, "sigma")

    def test_complete_separation(self):
        X = normal((60, 3))
        expect("unbounded", LOGISTIC, {"X": X, "y": (X @ [1.0, -2.0, 0.5] > 0) * 1}, "b[")

    def test_one_class_that_is_always_positive(self):
        X, y = normal((60, 3)), (normal(60, 1) > 0) * 1
        X[:, 2], y[:6] = np.arange(60) < 6, 1
        expect("unbounded", LOGISTIC, {"X": X, "y": y}, "b[2] goes to infinity")

    def test_a_density_that_only_rises(self):
        expect(
            "unbounded",
            declare(lambda p, d: -p["a"] - p["b"] ** 2, a=REAL, b=REAL),
            None,
            "a goes to minus",
        )
        expect(
            "unbounded",
            declare(lambda p, d: p["a"] ** 2 - p["b"] ** 2, a=REAL, b=REAL),
            None,
            "a goes to",
        )

    def test_sparse_dirichlet(self):
        model = declare(
            lambda p, d: jnp.sum((d["n"] - 0.5) * jnp.log(p["w"])), w=(constraints.simplex, 3)
        )
        expect("unbounded", model, {"n": np.array([4.0, 0.0, 2.0])}, "w[1]")


class TestFlat:
    def test_collinear_columns_leave_the_others_known(self):
        X, y = normal((30, 3)) * [1e3, 1, 1], normal(30, 1)
        X[:, 2] = 3e-3 * X[:, 0]
        for fit in expect("flat", LINEAR, {"X": X, "y": y}, "b[0], b[2]"):
            np.testing.assert_array_equal(np.isnan(fit.mode["b"]), [True, False, True])
            assert fit.mode["b"][1] == pytest.approx(np.linalg.lstsq(X[:, :2], y)[0][1], abs=1e-4)

    @pytest.mark.parametrize("support", [REAL, POSITIVE, UNIT])
    def test_an_unused_parameter(self, support):
        model = declare(lambda p, d: -((p["a"] - 2) ** 2), a=REAL, idle=support)
        for fit in expect("flat", model, naming="idle"):
            assert np.isnan(fit.mode["idle"]) and fit.mode["a"] == pytest.approx(2, abs=1e-4)

    def test_only_a_sum_of_variances_is_identified(self):
        model = declare(
            lambda p, d: norm.logpdf(d["y"], 0, jnp.sqrt(p["a"] + p["b"])).sum(),
            a=POSITIVE,
            b=POSITIVE,
        )
        expect("flat", model, {"y": normal(40)}, "a, b")

    def test_only_a_product_is_identified(self):
        model = declare(lambda p, d: -((p["a"] * p["b"] - 3) ** 2) * 10, a=REAL, b=REAL)
        expect("flat", model, naming="a, b")


class TestConverged:
    def test_a_quadratic_in_raw_years(self):
        year = np.linspace(1990, 2020, 30)
        X, y = np.vander(year, 3), normal(30)
        truth = np.polyval(np.polyfit(year - 2005, y, 2), year - 2005)
        for fit in expect("converged", LINEAR, {"X": X, "y": y}):
            np.testing.assert_allclose(X @ fit.mode["b"], truth, atol=1e-4)

    @pytest.mark.parametrize("unit", [1e-9, 1e9])
    def test_extreme_units(self, unit):
        r = np.random.default_rng(1).standard_t(4, 200)
        plain = jm.fit(STUDENT, {"r": r})
        for fit in expect("converged", STUDENT, {"r": r * unit}):
            assert fit.mode["sigma"] / unit == pytest.approx(plain.mode["sigma"], rel=1e-5)

    def test_a_saddle_is_left(self):
        model = declare(lambda p, d: -((p["a"] ** 2 - 1) ** 2) - p["b"] ** 2, a=REAL, b=REAL)
        for fit in expect("converged", model, init={"a": 0.0, "b": 0.0}, starts=1):
            assert abs(fit.mode["a"]) == pytest.approx(1, abs=1e-5)

    def test_a_start_where_the_density_is_nan(self):
        model = declare(lambda p, d: 3 * jnp.log(p["x"] - 40) - p["x"], x=REAL)
        for fit in expect("converged", model):
            assert fit.mode["x"] == pytest.approx(43, abs=1e-4)

    def test_rosenbrock(self):
        model = declare(
            lambda p, d: (
                -jnp.sum(100 * (p["x"][1:] - p["x"][:-1] ** 2) ** 2 + (1 - p["x"][:-1]) ** 2)
            ),
            x=(REAL, 10),
        )
        for fit in expect("converged", model):
            np.testing.assert_allclose(fit.mode["x"], 1, atol=1e-5)

    def test_a_proper_mode_beats_a_singularity(self):
        def log_joint(p, d):
            prior = norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()
            return prior + norm.logpdf(d["y"], p["theta"], 1.0).sum()

        model = declare(log_joint, mu=REAL, tau=POSITIVE, theta=(REAL, 6))
        y = np.array([-6.0, -3.0, 0.0, 1.0, 4.0, 7.0])
        fit = jm.fit(model, {"y": y}, init={"tau": 1e-4, "theta": 0.5, "mu": 0.5})
        spread = y.std()
        assert fit.mode["tau"] == pytest.approx((spread + np.sqrt(spread**2 - 4)) / 2, abs=1e-4)
        assert fit.status == "converged" and "singularity" in fit.message
        assert [point.status for point in fit.modes] == ["converged", "unbounded"]

    def test_modes_are_listed_best_first(self):
        model = declare(
            lambda p, d: jnp.logaddexp(norm.logpdf(p["x"], -1, 0.3), norm.logpdf(p["x"], 2, 0.2)),
            x=REAL,
        )
        for fit in expect("converged", model, naming="other mode"):
            assert [point["x"] for point in fit.modes] == pytest.approx([2, -1], abs=1e-4)


class TestOtherKinks:
    MEDIAN = declare(lambda p, d: -jnp.abs(d["y"] - p["m"]).sum(), m=REAL)

    def test_a_laplace_likelihood_has_the_median_as_mode(self):
        for fit in expect("converged", self.MEDIAN, {"y": normal(11)}):
            assert fit.mode["m"] == np.median(normal(11))

    @pytest.mark.parametrize("seed", range(3))
    def test_an_even_count_has_no_single_median(self, seed):
        assert {fit.status for fit in fits(self.MEDIAN, {"y": normal(10, seed)})} <= {
            "flat",
            "failed",
        }

    def test_a_fused_penalty_is_right_or_failed(self):
        model = declare(
            lambda p, d: -((p["a"] - 1) ** 2 + (p["b"] - 1.4) ** 2) - jnp.abs(p["a"] - p["b"]),
            a=REAL,
            b=REAL,
        )
        for fit in fits(model):
            assert fit.status == "failed" or (fit.ok and abs(fit.mode["a"] - 1.2) < 1e-4)

    def test_a_limit_that_is_not_declared(self):
        model = declare(lambda p, d: dist.Uniform(0, p["top"]).log_prob(d["y"]).sum(), top=POSITIVE)
        expect("failed", model, {"y": np.array([0.3, 2.7, 1.1])}, "support")


def test_a_fit_that_is_not_ok_warns_once():
    with pytest.warns(jm.FitWarning, match="unbounded") as caught:
        jm.fit(STUDENT, {"r": np.zeros(200)})
    assert len(caught) == 1
