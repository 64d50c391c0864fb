"""The cases modelled on public bug reports, alone and as members of a batch."""

import numpy as np
import pytest

import jaxmap as jm
from tests.support import SHARED, assert_near, load, needs_shared, quietly

pytestmark = needs_shared
CASES = load(SHARED / "cases/field_cases.py").CASES if SHARED.is_dir() else {"absent": None}


def model_of(case):
    if "numpyro_model" in case:
        return jm.Model.from_numpyro(case["numpyro_model"])
    return jm.Model(case["log_joint"], {n: jm.Param(*spec) for n, spec in case["params"].items()})


def check(fit, case):
    assert fit.status == case["expect"], fit.message
    if fit.ok:
        assert_near(fit.mode, case["mode"], case["scale"])
        for name, value in case["mode"].items():
            assert np.all(fit.mode[name][np.asarray(value) == 0] == 0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_field_case(name):
    case = CASES[name]()
    model = model_of(case)
    if case["expect"] == "invalid":
        with pytest.raises(jm.ModelError):
            jm.fit(model, case["data"])
        return
    for seed in range(8):
        check(quietly(jm.fit, model, case["data"], seed=seed), case)
