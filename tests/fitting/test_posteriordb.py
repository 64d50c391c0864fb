import pytest

import jaxmap as jm
from tests.posteriors import MODELS, reference
from tests.support import assert_near, needs_shared, quietly


@needs_shared
@pytest.mark.parametrize("coordinates", ["declared", "unconstrained"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_mode_matches_the_reference(name, coordinates):
    data, entry = reference(name)
    expected = entry[coordinates]
    for seed in range(5):
        fit = quietly(jm.fit, MODELS[name], data, coordinates=coordinates, seed=seed)
        assert fit.status == expected["status"], fit.message
        if fit.ok:
            assert_near(fit.mode, expected["mode"], expected["sd"])
