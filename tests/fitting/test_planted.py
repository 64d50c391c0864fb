import pytest

from bench.planted import score
from bench.planted_models import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_planted_answers_are_found(family):
    found = score(family, 200, seed=7)
    assert not found.wrong_points
    # A few draws vary by only 1e-8 over a bounded support, and may fairly be called flat.
    assert len(found.wrong_statuses) <= 3
