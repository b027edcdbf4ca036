"""Sizes share compiled code, and later processes reuse it safely."""

import os
import subprocess
import sys

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxeb as eb
from jaxeb.runtime import program_files

SCRIPT = """
import jax, numpy as np, jaxeb as eb
programs = []
listen = lambda event, seconds, **_: programs.append(event.endswith("backend_compile_duration"))
jax.monitoring.register_event_duration_secs_listener(listen)
prior = eb.NormalPrior(mean=0.0, variance=3.0)
print(eb.fit(eb.Normal(np.full({k}, 1234.5678), se=1.0), prior).mean.tolist()[0], sum(programs))
"""


def in_new_process(folder, k):
    settings = os.environ | {"JAXEB_CACHE": str(folder), "JAX_COMPILATION_CACHE_DIR": ""}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(k=k)], env=settings)
    mean, compiled = map(float, output.split())
    assert_allclose(mean, 0.75 * 1234.5678, rtol=1e-6)
    return compiled


def test_a_later_process_reuses_programs_unless_they_are_damaged(tmp_path, capfd):
    first, later = in_new_process(tmp_path, 10), in_new_process(tmp_path, 20)
    files = list((tmp_path / "programs").iterdir())
    assert len(files) == first - later >= 3
    for path in files:
        assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077
        assert np.float32(1234.5678).tobytes() not in path.read_bytes()
        path.write_bytes(path.read_bytes()[:-100])
    assert in_new_process(tmp_path, 10) == first
    assert "cpu_aot_loader" not in capfd.readouterr().err


def test_importing_loads_no_slow_library_that_a_cached_fit_can_do_without():
    script = "import sys, jaxeb; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "jaxeb.fitting.fit" in loaded
    assert not loaded & {"optax", "chex", "scipy.special", "scipy.sparse", "joblib", "pandas"}


def test_a_folder_that_others_can_write_or_nobody_can_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(
        jax, "config", type("Config", (), {"values": {"jax_compilation_cache_dir": None}})
    )
    monkeypatch.setenv("JAXEB_CACHE", str(tmp_path))
    assert program_files.folder() == tmp_path / "programs"
    (tmp_path / "programs").chmod(0o777)
    assert program_files.folder() is None
    (tmp_path / "file").touch()
    for value in (tmp_path / "file", "off"):
        monkeypatch.setenv("JAXEB_CACHE", str(value))
        assert program_files.folder() is None


def test_a_users_own_code_is_never_kept_on_disk():
    class Own(eb.NormalPrior):
        pass

    name = lambda *settings: program_files.name_for(settings, ())
    assert name(eb.fit, jax.tree.structure(eb.NormalPrior())) is not None
    assert name(eb.fit, jax.tree.structure(Own())) is None
    assert name(in_new_process) is None


def test_sizes_share_code_and_padding_never_shows():
    rng, events = np.random.default_rng(0), []
    listener = lambda event, seconds, **_: events.append(event)
    for k in (70, 71, 150):
        y, x = rng.normal(size=(2, k))
        fit = eb.fit(eb.Normal(3 * y, se=1.0), eb.NormalPrior(), covariates=x, method="reml")
        new = fit.predict(eb.Normal(y[: k // 4], se=1.0), covariates=x[: k // 4])
        table, calls = fit.table(), eb.discoveries(fit)
        if k == 70:
            jax.monitoring.register_event_duration_secs_listener(listener)
        line = np.polyval(np.polyfit(x, 3 * y, 1), x)
        kept = 1 - (k - 2) / np.sum((3 * y - line) ** 2)
        assert_allclose(table["estimate"], line + kept * (3 * y - line), atol=1e-4)
        assert (calls.shape, new.mean.shape) == ((k,), (k // 4,))
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not events
