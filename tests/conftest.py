import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

_COMPILES = []
# JAX calls this while it traces a model, so a comparison here would count as the model's own.
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _COMPILES.append(event) if event.count("backend_compile") else None
)


@pytest.fixture
def compiles():
    """A list that gains an item each time XLA compiles."""
    _COMPILES.clear()
    return _COMPILES


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    """A process can map only so many compiled kernels."""
    yield
    jax.clear_caches()
