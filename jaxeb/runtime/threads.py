"""Using every CPU core in a direct call.

XLA runs a loop over cache-sized blocks on one core. Chunks of the batch are independent, so the
host runs the same compiled function on several at once.
"""

import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
lazy import joblib

from jaxeb.runtime.arrays import SETTINGS, Shape, aligned_empty, is_plain
from jaxeb.runtime.blocks import on_cpu

_FEWEST_ELEMENTS = 2**11
_LARGEST_CHUNK = 2**19  # elements
_SHORTEST_SHARED = 2**9
_ROUND = 256  # datasets

XLA_THREADS = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
"""XLA starts one for each core that the process may run on, whatever its quota."""


@functools.cache
def cores() -> int:
    """How many cores the process can keep busy, which a container's CPU quota may limit."""
    return joblib.cpu_count()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def worth_threads(count: int, arguments: Any, shared: Any) -> bool:
    """Whether the datasets are several, not tiny, concrete, and on the default CPU device."""
    leaves = jax.tree.leaves(arguments)
    if count < 2 or leaves[0].size < _FEWEST_ELEMENTS or not on_cpu():
        return False
    return is_plain(arguments, shared)


def even_length(length: int) -> int:
    """A length, at least this, that XLA's CPU code shares equally among the cores.

    An unequal last share of a long vector is not vectorised, and takes ten times as long.
    """
    # Several processes must all trace the same shapes, whatever cores they have.
    shared = length >= _SHORTEST_SHARED and on_cpu() and jax.process_count() == 1
    return length + -length % XLA_THREADS if shared else length


def on_all_cores(compile_for: Callable[[Any], Any], batch: Shape, arguments: Any, most: int) -> Any:
    """Run a function on up to `most` equal chunks of the flattened batch, and join the results.

    `compile_for(chunk)` gives the function for such chunks, and its trace.
    """
    count = math.prod(batch)
    flat = jax.tree.map(lambda x: np.asarray(x).reshape(count, *x.shape[len(batch) :]), arguments)
    elements = jax.tree.leaves(flat)[0].size
    rounds = math.ceil(elements / _LARGEST_CHUNK / cores())
    size = math.ceil(count / min(rounds * cores(), most))
    if size >= 4 * _ROUND:  # such chunks are aligned and split evenly, so nothing is copied
        size = min(math.ceil(size / _ROUND) * _ROUND, count)
    chunk = lambda start: jax.tree.map(lambda x: x[start : start + size], flat)
    run, trace = compile_for(chunk(0))
    shapes = trace.out_info
    results = [aligned_empty((count, *x.shape[1:]), x.dtype) for x in jax.tree.leaves(shapes)]

    def fill(start: int) -> None:
        overlap = max(start + size - count, 0)  # the last chunk is as long as the others
        parts = jax.tree.leaves(run(chunk(start - overlap)))
        for whole, part in zip(results, parts, strict=True):
            whole[start : start + size] = np.asarray(part)[overlap:]

    list(in_order(fill, range(0, count, size), trace))
    arrays = jax.device_put([x.reshape(*batch, *x.shape[1:]) for x in results], may_alias=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays)


def in_order(job: Callable[[Any], Any], items: Iterable[Any], trace: Any = None) -> Iterator[Any]:
    """`map` on all cores, for a job that runs the traced program, or one that needs no LAPACK.

    It runs only a little ahead, so it stops promptly if interrupted.
    """
    if trace is not None and _factorises(trace.jaxpr.jaxpr):
        yield from map(job, items)
        return
    # The caller's settings may be local to its thread.
    settings = [(setting, setting.value) for setting in SETTINGS]
    mesh = jax.sharding.get_mesh()

    def run(item: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                if setting.value != value:
                    stack.enter_context(setting(value))
            if not mesh.empty:
                stack.enter_context(jax.set_mesh(mesh))
            return job(item)

    running: deque[Future[Any]] = deque()
    for item in items:
        running.append(_pool().submit(run, item))
        if len(running) > 2 * cores():
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@functools.lru_cache(256)
def _factorises(program: Any) -> bool:
    """Whether a program calls LAPACK on a batch, which it then spreads over XLA's threads itself.

    Each such call blocks one of those threads to wait for the rest, so one per core is a deadlock.
    """
    calls = (call for call in program.eqns if hasattr(lax.linalg, f"{call.primitive.name}_p"))
    own = (math.prod(call.invars[0].aval.shape[:-2]) > 1 for call in calls)
    return any(own) or any(map(_factorises, core.subjaxprs(program)))
