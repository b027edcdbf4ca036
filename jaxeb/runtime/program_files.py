"""Compiled programs in the user's cache folder, for later processes to reuse.

A file holds code and no data. Its name is a hash of everything that the code depends on, and it
starts with a hash of the rest. Whatever goes wrong with one, the program is just compiled again.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import platform
import secrets
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
lazy import platformdirs

from jaxeb.runtime.threads import XLA_THREADS

VARIABLE = "JAXEB_CACHE"
"""Names the folder. If it is empty or "off", nothing is kept."""

MOST_BYTES = 2**29

_PACKAGE = Path(__file__).parents[1]
_SUFFIX = ".program"


class _ForeignError(Exception):
    """The program depends on a user's code, which may have changed by the next process."""


def folder() -> Path | None:
    """The folder, made if need be. None if it is turned off, or if anyone else can reach it."""
    chosen = os.environ.get(VARIABLE)
    # JAX's own cache, where it is in use, hands back programs that can't be written out again.
    if chosen in ("", "off") or jax.config.values["jax_compilation_cache_dir"]:
        return None
    try:
        if chosen is None:
            chosen = platformdirs.user_cache_dir("jaxeb", appauthor=False)
        path = Path(chosen, "programs")
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError, RuntimeError:
        return None
    # Loading a program runs it, so only this user may have written it.
    shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077)
    return None if shared else path


def name_for(settings: Any, types: Any) -> str | None:
    """The name of the file for a program. None if it should have none."""
    try:
        described = _described(settings)
    except _ForeignError:
        return None
    values = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS")
    text = repr(
        (_surroundings(), values, described, [(x.shape, x.dtype, x.weak_type) for x in types])
    )
    return hashlib.sha256(text.encode()).hexdigest() + _SUFFIX


def _described(x: Any) -> Any:
    """`x` in terms that mean the same in every process."""
    if x is None or type(x) in (str, int, float, bool) or x in (tuple, list, dict, type(None)):
        return x
    if isinstance(x, jax.tree_util.PyTreeDef):
        return _described((x.node_data(), x.children()))
    if isinstance(x, tuple | list):
        return _described(type(x)), [_described(item) for item in x]
    if inspect.isfunction(x) and not (inner := inspect.unwrap(x)).__closure__:
        source = inner.__code__.co_filename
    elif inspect.isclass(x):
        source = getattr(sys.modules.get(x.__module__), "__file__", None) or ""
    else:
        raise _ForeignError
    if not Path(source).is_relative_to(_PACKAGE) or "<" in x.__qualname__:
        raise _ForeignError
    return x.__module__, x.__qualname__


@functools.cache
def _surroundings() -> Any:
    """Our source, the libraries, and the hardware."""
    source = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        source.update(path.read_bytes())
    versions = [metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy", "scipy")]
    device = jax.local_devices()[0]
    hardware = _processor(), XLA_THREADS, device.device_kind, device.id, jax.device_count()
    return source.hexdigest(), sys.version, versions, hardware, device.client.platform_version


def _processor() -> Any:
    """Its model and instructions, since machines may share a home folder."""
    lines = list[str]()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    described = [line for line in lines if line.startswith(("model name", "flags", "Features"))]
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return platform.machine(), described, features


def read(name: str | None) -> Any:
    """The program, or None."""
    if name is None or (place := folder()) is None:
        return None
    with contextlib.suppress(Exception):
        whole = (place / name).read_bytes()
        if hashlib.sha256(name.encode() + whole[32:]).digest() == whole[:32]:
            if b"lapack" in whole:  # JAX links LAPACK only when it lowers a call
                jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))
            code, inputs, outputs = pickle.loads(whole[32:])
            program = serialize_executable.deserialize_and_load(
                code, inputs, outputs, execution_devices=jax.local_devices()[:1]
            )
            with contextlib.suppress(OSError):
                (place / name).touch()
            return program
    return None


def write(name: str | None, program: Any) -> None:
    """Keep the program, and drop those that were used longest ago if the folder is too large."""
    if name is None or (place := folder()) is None:
        return
    draft = place / f"{secrets.token_hex(8)}{_SUFFIX}"
    with contextlib.suppress(Exception):
        contents = pickle.dumps(serialize_executable.serialize(program))
        draft.touch(0o600)
        draft.write_bytes(hashlib.sha256(name.encode() + contents).digest() + contents)
        draft.replace(place / name)
        files, total = [(path.stat(), path) for path in place.glob(f"*{_SUFFIX}")], 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (total := total + status.st_size) > MOST_BYTES:
                path.unlink(missing_ok=True)
