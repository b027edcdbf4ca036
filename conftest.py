"""Settings for the tests and for the examples in docstrings and docs."""

import gc

import jax
import pytest

# Compiling is most of the suite's time, and its workers and reruns can share that.
jax.config.update("jax_compilation_cache_dir", ".pytest_cache/jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 50, 100)  # tracing makes millions of small objects


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test as most users are, with x64 off, and again with it on."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    yield
    jax.clear_caches()
