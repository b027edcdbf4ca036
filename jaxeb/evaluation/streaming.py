"""Running any number of replicates in fixed memory, on every core or on a mesh of devices.

A *block* of replicates is computed at once and reduced to a tally. A *lap* is a compiled loop over
blocks. Each replicate's random numbers depend on its index alone, so neither affects the result.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec
lazy from tqdm import tqdm

from jaxeb.core.functions import closes_over_tracer
from jaxeb.evaluation.scoring import Experiment
from jaxeb.evaluation.tally import Tally
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import CPU_OPTIONS, FEWEST_INNERMOST
from jaxeb.runtime.blocks import block_elements, largest_array
from jaxeb.runtime.loops import zeros_like_result
from jaxeb.runtime.threads import cores, in_order

type Tallies = list[Tally]

MAX_REPLICATES = 2**31 - 1
_BLOCKS_PER_LAP = 64
_QUIET_SECONDS = 2.0


def simulate(experiment: Experiment, replicates: int, points: int, mesh: Mesh | None) -> Tallies:
    """Tally the first `replicates` replicates of an experiment with a sweep of `points`."""
    size = _block_size(points * experiment.design.shape[-1], replicates)
    if mesh is not None and mesh.abstract_mesh != jax.sharding.get_abstract_mesh():
        mesh = Mesh(mesh.devices, mesh.axis_names)  # explicit axes need `jax.set_mesh` under `grad`
    length = size * _BLOCKS_PER_LAP * (1 if mesh is None else mesh.size)
    # Inside `jit` a new array is traced. Under `grad`, perhaps only what a rule closes over is.
    stop = np.uint32(replicates)
    block = (experiment, np.zeros(size, np.uint32), stop)
    if is_traced(experiment, jnp.zeros(())) or closes_over_tracer(Experiment.tallies, *block):
        starts = np.arange(0, replicates, length, dtype=np.uint32)
        return _all_laps(experiment, starts, stop, size, mesh)
    if mesh is None:  # a short run still needs a lap for each core
        length = min(length, size * math.ceil(replicates / size / cores()))
    return _from_host(experiment, replicates, length, size, mesh)


def _from_host(
    experiment: Experiment, replicates: int, length: int, size: int, mesh: Mesh | None
) -> Tallies:
    def lap(start: int) -> Tallies:
        ends = np.uint32(start), np.uint32(min(start + length, replicates))
        return jax.block_until_ready(_compiled_lap(experiment, *ends, size, mesh))

    starts = range(0, replicates, length)
    tallies = lap(replicates)  # an empty lap compiles, before the threads and the bar start
    # Devices that exchange results must all run their laps in the same order.
    trace = _compiled_lap.trace(experiment, np.uint32(0), np.uint32(0), size, mesh)
    laps = in_order(lap, starts, trace) if mesh is None else map(lap, starts)
    hidden = None if jax.process_index() == 0 else True  # None shows it on a terminal only
    with tqdm(
        total=replicates,
        unit=" replicates",
        unit_scale=True,
        leave=False,
        disable=hidden,
        delay=_QUIET_SECONDS,
    ) as bar:
        for start, new in zip(starts, laps, strict=True):
            tallies = _merged(tallies, new)
            bar.update(min(length, replicates - start))
    return tallies


def _block_size(elements: int, replicates: int) -> int:
    """A power of 2, so that runs of different lengths mostly share their compiled code."""
    size = max(block_elements() // elements, min(FEWEST_INNERMOST, largest_array() // elements), 1)
    enough = next(n for n in (2**10, 2**13, 2**16, 2**19, 2**31) if n >= replicates)
    return min(2 ** int(math.log2(size)), enough)


@jax.jit
def _merged(first: Tallies, second: Tallies) -> Tallies:
    return [a.merged(b) for a, b in zip(first, second, strict=True)]


def _blocks(experiment: Experiment, starts: Array, stop: Array, size: int) -> Tallies:
    """The tally of the blocks that begin at `starts`."""
    offsets = jnp.arange(size, dtype=jnp.uint32)

    @jax.checkpoint
    def add(tallies: Tallies, start: Array) -> tuple[Tallies, None]:
        run = lambda: _merged(tallies, experiment.tallies(start + offsets, stop))
        return lax.cond(start < stop, run, lambda: tallies), None

    return lax.scan(add, zeros_like_result(experiment.tallies, offsets, stop), starts)[0]


def _lap(
    experiment: Experiment, start: Array, stop: Array, size: int, mesh: Mesh | None
) -> Tallies:
    offsets = size * np.arange(_BLOCKS_PER_LAP, dtype=np.uint32)
    if mesh is None:
        return _blocks(experiment, start + offsets, stop, size)

    def on_device(experiment: Experiment, start: Array, stop: Array) -> Tallies:
        device = lax.axis_index(mesh.axis_names).astype(jnp.uint32)
        own = _blocks(experiment, start + offsets * mesh.size + device * size, stop, size)
        add = lambda tallies, new: (_merged(tallies, new), None)
        everyone = lax.all_gather(own, mesh.axis_names)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, own), everyone)[0]

    whole = PartitionSpec()
    spread = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return spread(experiment, start, stop)


_compiled_lap = jax.jit(_lap, static_argnums=(3, 4), compiler_options=CPU_OPTIONS)


@partial(jax.jit, static_argnums=(3, 4))
def _all_laps(
    experiment: Experiment, starts: Array, stop: Array, size: int, mesh: Mesh | None
) -> Tallies:
    lap = jax.jit(lambda start: _lap(experiment, start, stop, size, mesh))
    if len(starts) == 1:
        return lap(starts[0])
    # Recomputed in the backward pass, so a gradient keeps one tally for each lap and no draws.
    add = jax.checkpoint(lambda tallies, start: (_merged(tallies, lap(start)), None))
    return lax.scan(add, zeros_like_result(lap, stop), starts)[0]
