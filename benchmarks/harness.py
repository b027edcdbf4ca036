"""Timing and reporting, shared by the benchmarks."""

import os
import platform
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    """Seconds for the first call, compilation included, and for the fastest later one."""

    first: float
    steady: float
    result: Any


def measure(job: Callable[[], Any], seconds: float = 1.0) -> Timing:
    """Run `job` once, then again for about `seconds`: at least twice, unless it is slow."""

    def once() -> tuple[float, Any]:
        start = time.perf_counter()
        result = jax.block_until_ready(job())
        return time.perf_counter() - start, result

    first, result = once()
    later: list[float] = []
    while sum(later) < seconds or (len(later) < 2 and sum(later) < 3):
        later.append(once()[0])
    return Timing(first, min(later), result)


def header(title: str) -> None:
    """Name the benchmark and the machine, and start a Markdown table."""
    device = jax.devices()[0].device_kind
    print(f"\n{title}")
    versions = f"Python {platform.python_version()}, jax {jax.__version__}"
    print(f"{versions}, {device}, {os.cpu_count()} cores\n")
    print("| Job | jaxeb | First call | Peer | Ratio |\n|---|---|---|---|---|")


def row(job: str, ours: Timing, peer_seconds: float) -> None:
    """One line of the table."""
    milliseconds = float(f"{ours.steady * 1e3:.3g}")
    times = f"{milliseconds:,g} ms | {ours.first:.1f} s | {peer_seconds * 1e3:,.0f} ms"
    print(f"| {job} | {times} | {peer_seconds / ours.steady:.1f} |", flush=True)
