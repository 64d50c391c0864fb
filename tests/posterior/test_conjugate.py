"""Each function against closed forms, across supports, coordinates, prior and marginalize.

The model is a product of independent conjugate families, so that one compile serves them all.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import jaxmap as jm
from tests.support import POSITIVE, REAL, declare

FIT_COUNT, GROUP_COUNT, LEVEL = 8, 3, 0.9
TAILS = np.array([[0.05], [0.95]])
Z = stats.norm.ppf(TAILS)
SHAPE, RATE = 3.0, 0.5  # of each gamma prior
ALPHA = np.array([2.0, 4.0, 3.0])
PRIOR_PRECISION = 2.0


def compute_log_joint(p, data):
    chance = (p["scaled"] + 1) / 4
    prior = {
        "rate": dist.Gamma(SHAPE, RATE).log_prob(p["rate"]),
        "debt": dist.Gamma(SHAPE, RATE).log_prob(-p["debt"]),
        "scaled": dist.Beta(*ALPHA[:2]).log_prob(chance) - np.log(4),
        "weights": dist.Dirichlet(ALPHA).log_prob(p["weights"]),
        "mu": dist.Normal(0, PRIOR_PRECISION**-0.5).log_prob(p["mu"]),
        "effects": dist.Normal().log_prob(p["effects"]),
    }
    likelihood = {
        "events": dist.Poisson(jnp.stack([p["rate"], -p["debt"]])).log_prob(data["events"]),
        "flips": data["flips"] * jnp.log(jnp.stack([chance, 1 - chance])),
        "votes": data["votes"] * jnp.log(p["weights"]),
        "direct": dist.Normal(p["mu"]).log_prob(data["direct"]),
        "grouped": dist.Normal(p["mu"] + p["effects"]).log_prob(data["grouped"]),
    }
    return jm.Terms(prior, likelihood)


MODEL = declare(
    compute_log_joint,
    rate=POSITIVE,
    debt=constraints.less_than(0.0),
    scaled=constraints.interval(-1.0, 3.0),
    weights=(constraints.simplex, 3),
    mu=REAL,
    effects=(REAL, GROUP_COUNT),
)
RNG = np.random.default_rng(2)
DATA = {
    "events": RNG.integers(1, 40, (FIT_COUNT, 2)).astype(float),
    "flips": RNG.integers(1, 30, (FIT_COUNT, 2)).astype(float),
    "votes": RNG.integers(1, 30, (FIT_COUNT, 3)).astype(float),
    "direct": RNG.normal(2, 1, FIT_COUNT),
    "grouped": RNG.normal(2, 2, (FIT_COUNT, GROUP_COUNT)),
}


@dataclass
class GammaKernel:
    """The density x**power * exp(-rate * x), for the parameter sign * x."""

    power: np.ndarray
    rate: float
    sign: float

    def get_mode(self):
        return self.sign * self.power / self.rate

    def compute_log_density(self, value):
        return self.power * np.log(self.sign * value) - self.rate * self.sign * value

    def compute_normal_limits(self):
        return self.get_mode() * np.exp(self.sign * Z / np.sqrt(self.power))

    def compute_cdf(self, value):
        cdf = stats.gamma(self.power, scale=1 / self.rate).cdf(self.sign * value)
        return cdf if self.sign > 0 else 1 - cdf


@dataclass
class BetaKernel:
    """The density x**first * (1 - x)**second, for the parameter low + width * x."""

    first: np.ndarray
    second: np.ndarray
    low: float = 0.0
    width: float = 1.0

    def get_mode(self):
        return self.low + self.width * self.first / (self.first + self.second)

    def compute_log_density(self, value):
        x = (value - self.low) / self.width
        return self.first * np.log(x) + self.second * np.log1p(-x)

    def compute_normal_limits(self):
        logit = np.log(self.first / self.second) + Z * np.sqrt(1 / self.first + 1 / self.second)
        return self.low + self.width * special.expit(logit)

    def compute_cdf(self, value):
        return stats.beta(self.first, self.second, self.low, self.width).cdf(value)


@dataclass
class NormalKernel:
    total: np.ndarray
    precision: float

    def get_mode(self):
        return self.total / self.precision

    def compute_log_density(self, value):
        return self.total * value - self.precision * value**2 / 2

    def compute_normal_limits(self):
        return self.get_mode() + Z / np.sqrt(self.precision)

    def compute_cdf(self, value):
        return stats.norm(self.get_mode(), self.precision**-0.5).cdf(value)


def create_kernels(coordinates, prior, marginalize):
    """By label, the density that a fit with these options maximises, profiled over the rest."""
    offset = coordinates == "declared"  # the Jacobian adds one to each power
    events = DATA["events"].T + prior * (SHAPE - offset)
    flips = (DATA["flips"] + prior * (ALPHA[:2] - offset)).T
    votes = (DATA["votes"] + prior * (ALPHA - offset)).T
    weight = 0.5 * (prior or bool(marginalize))  # effects with no prior absorb their observations
    return {
        "rate": GammaKernel(events[0], 1 + prior * RATE, 1.0),
        "debt": GammaKernel(events[1], 1 + prior * RATE, -1.0),
        "scaled": BetaKernel(*flips, -1.0, 4.0),
        "weights[0]": BetaKernel(votes[0], votes[1:].sum(0)),
        "mu": NormalKernel(
            DATA["direct"] + weight * DATA["grouped"].sum(1),
            1 + weight * GROUP_COUNT + prior * PRIOR_PRECISION,
        ),
    }


def select_entry(values, label):
    name, _, index = label.partition("[")
    return np.asarray(values[name])[..., 0] if index else np.asarray(values[name])


@pytest.fixture(
    scope="module",
    params=[
        ("declared", True, ()),
        pytest.param(("unconstrained", True, ()), marks=pytest.mark.slow),
        pytest.param(("unconstrained", False, ()), marks=pytest.mark.slow),
        pytest.param(("declared", True, ("effects",)), marks=pytest.mark.slow),
        pytest.param(("unconstrained", True, ("effects",)), marks=pytest.mark.slow),
        pytest.param(("declared", False, ("effects",)), marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(map(str, options)),
)
def options(request):
    return dict(zip(("coordinates", "prior", "marginalize"), request.param, strict=True))


@pytest.fixture(scope="module")
def fits(options):
    return jm.fit_many(MODEL, DATA, **options)


def test_laplace(fits, options):
    approximation = jm.laplace(fits)
    intervals = approximation.interval(LEVEL)
    kernels = create_kernels(**options | {"coordinates": "unconstrained"})
    for label, kernel in kernels.items():
        tolerance = 1e-3 if label == "weights[0]" else 1e-5  # a simplex's limits come from draws
        actual = select_entry(intervals, label)
        np.testing.assert_allclose(actual, kernel.compute_normal_limits(), 1e-5, tolerance)

    # Given mu, an effect is normal with this share of its residual as mean, and as variance.
    share, mu = 0.5 if options["prior"] or options["marginalize"] else 1.0, kernels["mu"]
    mean = share * (DATA["grouped"][:, 0] - mu.get_mode())
    expected = mean + Z * np.sqrt(share + share**2 / mu.precision)
    np.testing.assert_allclose(select_entry(intervals, "effects[0]"), expected, atol=1e-5)

    draws = approximation.sample(20_000)
    for name, (lower, upper) in intervals.items():
        below, above = draws[name] < lower[:, None], draws[name] > upper[:, None]
        np.testing.assert_allclose([below.mean(1), above.mean(1)], 0.05, atol=0.007)


def test_log_evidence(fits, options):
    actual = jm.laplace(fits).log_evidence
    if not options["prior"]:
        assert np.isnan(actual).all()
        return

    def compute_log_beta(alpha):
        return special.gammaln(alpha).sum(-1) - special.gammaln(alpha.sum(-1))

    covariance = 1 / PRIOR_PRECISION + np.diag([1.0] + [2.0] * GROUP_COUNT)
    normal = np.column_stack([DATA["direct"], DATA["grouped"]])
    expected = (
        stats.nbinom(SHAPE, RATE / (1 + RATE)).logpmf(DATA["events"]).sum(1)
        + (compute_log_beta(ALPHA[:2] + DATA["flips"]) - compute_log_beta(ALPHA[:2]))
        + (compute_log_beta(ALPHA + DATA["votes"]) - compute_log_beta(ALPHA))
        + stats.multivariate_normal(cov=covariance).logpdf(normal)
    )
    # Laplace's method replaces each gamma function by Stirling's formula, 1 / (12 a) less in log.
    flips, votes = ALPHA[:2] + DATA["flips"], ALPHA + DATA["votes"]
    inverses = sum((1 / a).sum(1) for a in (SHAPE + DATA["events"], flips, votes))
    error = (inverses - 1 / flips.sum(1) - 1 / votes.sum(1)) / 12
    np.testing.assert_allclose(actual, expected - error, atol=3e-4)


def test_predict(fits, options):
    prediction = jm.predict(fits, lambda p, data: p, level=LEVEL, draws=4000)
    posteriors = create_kernels(**options | {"coordinates": "unconstrained"})
    for label, kernel in create_kernels(**options).items():
        actual = select_entry(prediction.at_mode, label)
        np.testing.assert_allclose(actual, kernel.get_mode(), atol=1e-4)
        limits = np.stack([select_entry(v, label) for v in (prediction.lower, prediction.upper)])
        if options["prior"]:
            errors = posteriors[label].compute_cdf(limits) - TAILS
            assert np.abs(errors).max() < 0.016 and np.abs(errors.mean(1)).max() < 0.005, label
        else:
            expected = kernel.compute_normal_limits()
            assert np.abs((limits - expected) / (expected[1] - expected[0])).max() < 0.03, label
    assert set(prediction.method) <= ({"importance", "nuts"} if options["prior"] else {"wald"})


@pytest.mark.slow
def test_profile(fits, options):
    for label, kernel in create_kernels(**options).items():
        limits = np.array(jm.profile(fits, label).interval(LEVEL))
        falls = kernel.compute_log_density(kernel.get_mode()) - kernel.compute_log_density(limits)
        np.testing.assert_allclose(falls, stats.chi2.ppf(LEVEL, 1) / 2, atol=1e-3, err_msg=label)
        assert np.all((limits[0] < kernel.get_mode()) & (kernel.get_mode() < limits[1]))


@pytest.mark.slow
def test_audit(fits, options):
    audit, marginalize = jm.audit(fits), options["marginalize"]
    own = create_kernels(
        options["coordinates"] if options["prior"] else "declared", True, marginalize
    )
    declared, unconstrained = (
        create_kernels(name, True, marginalize) for name in ("declared", "unconstrained")
    )
    likelihoods = create_kernels("declared", False, marginalize)
    chance = (own["scaled"].get_mode() + 1) / 4
    curvatures = np.stack([chance, 1 - chance], 1) ** -2
    shares = {
        "rate": (SHAPE - 1) / declared["rate"].power,
        "debt": (SHAPE - 1) / declared["debt"].power,
        "scaled": curvatures
        @ (ALPHA[:2] - 1)
        / np.sum(curvatures * (ALPHA[:2] - 1 + DATA["flips"]), 1),
        "weights[0]": (ALPHA[0] - 1) / declared["weights[0]"].first,
        "mu": PRIOR_PRECISION / (PRIOR_PRECISION + 1 + GROUP_COUNT / (2 if marginalize else 1)),
    }
    sd = (fits if options["prior"] else jm.fit_many(MODEL, DATA, marginalize=marginalize)).sd
    for label, kernel in own.items():
        shifts = (
            kernel.get_mode() - likelihoods[label].get_mode(),
            unconstrained[label].get_mode() - declared[label].get_mode(),
        )
        fields = audit.prior_share, audit.ml_shift, audit.coordinate_shift
        expected = shares[label], *(shift / select_entry(sd, label) for shift in shifts)
        for field, value in zip(fields, expected, strict=True):
            np.testing.assert_allclose(select_entry(field, label), value, atol=1e-3, err_msg=label)
