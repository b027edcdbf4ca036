"""The compiled code behind direct calls: a bounded number in memory, and more on disk."""

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Hashable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import jax

from jaxeb.runtime import program_files
from jaxeb.runtime.arrays import SETTINGS, is_plain

_KEPT = 48  # programs; each holds hundreds of the process's limited memory maps
_QUIET_SECONDS = 3.0
# For work this small, LLVM's optimisations take far longer than they could ever save.
_EFFORT: dict[int, Any] = {
    2**9: {"xla_backend_optimization_level": 0},
    2**14: {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True},
}


def run(
    function: Callable[..., Any], fixed: tuple[Hashable, ...], *arguments: Any, busy: bool = False
) -> Any:
    """`function(*fixed, *arguments)`, compiled, for concrete arrays on the default device.

    If `busy`, it is part of a large job, and is optimised however small its arguments are.
    """
    leaves, structure = jax.tree.flatten(arguments)
    settings = tuple(setting.value for setting in SETTINGS if setting is not jax.log_compiles)
    key = function, fixed, structure, tuple(map(jax.typeof, leaves)), busy
    with (entry := _entry(key, settings)).lock:  # threads that need one program compile it once
        if entry.program is None:
            entry.program = _program(*key)
    return entry.program(*leaves)


def run_anywhere(function: Callable[..., Any], fixed: tuple[Hashable, ...], *arguments: Any) -> Any:
    """The same, for arguments that may be traced or on any devices."""
    return (run if is_plain(arguments) else _jitted)(function, fixed, *arguments)


@partial(jax.jit, static_argnums=(0, 1))
def _jitted(function: Callable[..., Any], fixed: Any, *arguments: Any) -> Any:
    return function(*fixed, *arguments)


@lru_cache(_KEPT)
def _entry(key: Any, settings: Any) -> SimpleNamespace:
    return SimpleNamespace(lock=threading.Lock(), program=None)


def _program(function: Any, fixed: Any, structure: Any, types: Any, busy: bool) -> Any:
    name = program_files.name_for((function, fixed, structure, busy), types)
    if (program := program_files.read(name)) is not None:
        return program
    flat = lambda *leaves: partial(function, *fixed)(*jax.tree.unflatten(structure, leaves))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
    size = max(types[0].size if types else 0, busy * max(_EFFORT))
    options = next((x for most, x in _EFFORT.items() if size <= most), None)
    with _saying_so():
        program = jax.jit(flat).lower(*shapes).compile(options)
    program_files.write(name, program)
    return program


@contextlib.contextmanager
def _saying_so() -> Generator[None]:
    """Explain a long wait on a terminal, and then wipe the message."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    message, shown = "jaxeb: compiling this model, which later calls will reuse", threading.Event()

    def show() -> None:
        print(message, end="\r", file=sys.stderr, flush=True)
        shown.set()

    timer = threading.Timer(_QUIET_SECONDS, show)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if shown.is_set():
            print(" " * len(message), end="\r", file=sys.stderr, flush=True)
