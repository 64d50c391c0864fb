"""What several test files share."""

import importlib.util
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpyro.distributions import constraints

import jaxmap as jm

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
REAL, POSITIVE, UNIT = constraints.real, constraints.positive, constraints.unit_interval

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir() and not os.environ.get("JAXMAP_REQUIRE_SHARED"),
    reason="the folder ../shared, with reference data, is absent",
)


def declare(log_joint, derived=None, **params):
    """A model whose parameters are each given as a support, or as a support and a shape."""
    specs = {name: spec if isinstance(spec, tuple) else (spec,) for name, spec in params.items()}
    return jm.Model(log_joint, {name: jm.Param(*spec) for name, spec in specs.items()}, derived)


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.FitWarning)
        return function(*args, **options)


def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_near(found, expected, sd, tol=1e-3):
    for name, value in expected.items():
        gap = np.abs(np.asarray(found[name]) - value) / np.asarray(sd[name])
        assert np.all(gap <= tol), f"{name} is {found[name]}, not {value}"


def assert_same_fit(one, other):
    assert one.status == other.status, (one.message, other.message)
    if one.ok:
        sd = {name: np.nan_to_num(value, nan=1e-9) for name, value in other.sd.items()}
        assert_near(one.mode, other.mode, sd)
        assert one.log_density == pytest.approx(other.log_density, abs=1e-5)
