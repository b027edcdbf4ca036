"""Settings for the tests and for the examples in docstrings and docs."""

import gc
import os
from pathlib import Path

import pytest

# Compiling is most of the suite's time. Through the environment, the workers, the examples' own
# processes and later runs all share it. LLVM's first level compiles sooner, and runs as fast.
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jaxeb-tests")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
gc.set_threshold(100_000, 50, 100)  # tracing makes millions of small objects

import jax  # noqa: E402 - it reads the environment

QUICK = tuple(
    f"tests/{name}"
    for name in (
        "core",
        "numerics",
        "diagnostics",
        "groups",
        "runtime/test_batch_last",
        "families/test_normal_plug_in",
        "test_layers",
        "test_limits",
    )
)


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


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK):
            item.add_marker(pytest.mark.quick)
