"""Running code written for one dataset over a batch of them, compiled."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend import core

from jaxeb.runtime import programs
from jaxeb.runtime.arrays import Shape, is_plain
from jaxeb.runtime.batch_last import datasets_innermost
from jaxeb.runtime.blocks import block_elements, is_unbatched, largest_array, on_cpu
from jaxeb.runtime.loops import recomputed
from jaxeb.runtime.promotion import promoting
from jaxeb.runtime.sharding import Placement, across_devices, on_each_device, placement_of
from jaxeb.runtime.tangents import jvp_of_parts, moving_parts
from jaxeb.runtime.threads import even_length, on_all_cores, worth_threads

FEWEST_INNERMOST = 32  # datasets; fewer would waste vector instructions

# XLA leaves AVX-512 unused unless asked. Only an outermost `jit` may take options.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def over_datasets[Result](
    function: Callable[..., Result],
    batch: Shape,
    *arguments: Any,
    shared: tuple[Any, ...] = (),
    fixed: tuple[Hashable, ...] = (),
) -> Result:
    """Apply `function(*arguments, *shared, *fixed)` to each dataset, as nested `vmap`s would.

    Args:
        function: Written for one dataset. It is compiled once per identity, so define it at
            module level.
        batch: The leading axes of every leaf of `arguments`, and so of every leaf of the result.
        shared: Pytrees that are the same for all datasets.
        fixed: Settings that the compiled code specialises on.
    """
    if placement := placement_of(batch, arguments):
        return _sharded(function, fixed, batch, placement, arguments, shared)
    if batch and worth_threads(math.prod(batch), arguments, shared):
        leaves, structure = jax.tree.flatten((arguments, shared))
        chunks = _most_chunks(function, fixed, batch, structure, tuple(map(jax.typeof, leaves)))
        if chunks > 1:
            compile_for = partial(_for_chunks, function, fixed, shared)
            return on_all_cores(compile_for, batch, arguments, chunks)
    if is_plain(arguments, shared):
        return programs.run(_in_blocks, (function, fixed, batch), arguments, shared)
    return _compiled(function, fixed, batch, arguments, shared)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _sharded(
    function: Any, fixed: Any, batch: Shape, placement: Placement, arguments: Any, shared: Any
) -> Any:
    if placement.units is None:
        local = partial(_compiled, function, fixed, placement.local(batch))
        return on_each_device(local, placement, arguments, shared)
    whole = partial(_one, function, fixed)
    for _ in batch:
        whole = jax.vmap(whole, in_axes=(0, None))
    return across_devices(whole, placement, arguments, shared)


@lru_cache(256)
def _most_chunks(function: Any, fixed: Any, batch: Shape, structure: Any, types: Any) -> int:
    """How many threads the work could repay. A large table for each dataset means much of it."""
    arguments, shared = jax.tree.unflatten(structure, types)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(batch) :], x.dtype), arguments)
    program = jax.make_jaxpr(partial(_one, function, fixed))(one, shared)
    work = max(program.in_avals[0].size, _largest_in(program.jaxpr) // 8)
    return math.prod(batch) * work // block_elements()


def _for_chunks(function: Callable[..., Any], fixed: Any, shared: Any, chunk: Any) -> Any:
    """A compiled function of chunks like this one, and its trace."""
    batch = jax.tree.leaves(chunk)[0].shape[:1]
    run = lambda chunk: _compiled_for_cpu(function, fixed, batch, chunk, shared)
    return run, _compiled_for_cpu.trace(function, fixed, batch, chunk, shared)


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=CPU_OPTIONS)
def _compiled_for_cpu(function: Any, fixed: Any, batch: Shape, arguments: Any, shared: Any) -> Any:
    return _in_blocks(function, fixed, batch, arguments, shared)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(
    function: Callable[..., Any], fixed: Any, batch: Shape, arguments: Any, shared: Any
) -> Any:
    run = partial(_in_blocks, function, fixed, batch)

    mappable = custom_vmap(lambda arguments, shared: run(arguments, shared))

    @mappable.def_vmap
    def join_batch(size: int, mapped: Any, arguments: Any, shared: Any) -> Any:
        """A caller's `vmap` becomes one more batch axis, and so runs as fast as a batched call."""
        spread = lambda flag, x: x if flag else jnp.broadcast_to(x, (size, *x.shape))
        arguments = jax.tree.map(spread, mapped[0], arguments)
        if any(jax.tree.leaves(mapped[1])):
            result = jax.vmap(run)(arguments, jax.tree.map(spread, mapped[1], shared))
        elif placement := placement_of((size, *batch), arguments):
            result = _sharded(function, fixed, (size, *batch), placement, arguments, shared)
        else:
            result = _compiled(function, fixed, (size, *batch), arguments, shared)
        return result, jax.tree.map(lambda _: True, result)

    # `custom_vmap` has no reverse derivatives, so they go round it.
    differentiable = jax.custom_jvp(mappable)
    derivative = lambda primals, tangents: jvp_of_parts(run, primals, moving_parts(tangents))
    differentiable.defjvp(promoting(derivative), symbolic_zeros=True)
    return differentiable(arguments, shared)


@partial(jax.jit, static_argnums=(0, 1))
@promoting
def _one(function: Callable[..., Any], fixed: Any, arguments: Any, shared: Any) -> Any:
    """Compiled only so that JAX remembers the trace, which each transformation would repeat."""
    return function(*arguments, *shared, *fixed)


def _in_blocks(
    function: Callable[..., Any],
    fixed: Any,
    batch: Shape,
    arguments: Any,
    shared: Any,
) -> Any:
    one = partial(_one, function, fixed)
    return _over_batch(one, batch, arguments, shared) if batch else one(arguments, shared)


@promoting
def _over_batch(one: Callable[..., Any], batch: Shape, arguments: Any, shared: Any) -> Any:
    count = math.prod(batch)
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(batch) :]), arguments)
    size = count
    if count > 1:
        size = _block_size(count, jax.make_jaxpr(one)(jax.tree.map(lambda x: x[0], flat), shared))
    block: Callable[..., Any] = jax.vmap(one, in_axes=(0, None))
    if size >= FEWEST_INNERMOST:
        block = datasets_innermost(block)
    elif size < count:
        block = recomputed(block)
    result = (
        block(flat, shared) if size >= count else _scan_blocks(block, count, size, flat, shared)
    )
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), result)


def _scan_blocks[Result](
    block: Callable[..., Result], count: int, size: int, arguments: Any, shared: Any
) -> Result:
    # The last block overlaps its neighbour, so one compiled body serves and no result is copied.
    starts = jnp.minimum(jnp.arange(0, count, size), count - size)

    def split(x: Array) -> Array:
        if count % size:
            x = jnp.concatenate([x[: count - count % size], x[-size:]])
        return x.reshape(len(starts), size, *x.shape[1:])

    def write_block(results: Result, step: tuple[Array, Any]) -> tuple[Result, None]:
        start, inputs = step
        write = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0)
        return jax.tree.map(write, results, block(inputs, shared)), None

    block = jax.jit(block)  # traced once, for its shapes and for the loop
    blocks = jax.tree.map(split, arguments)
    shapes = jax.eval_shape(block, jax.tree.map(lambda x: x[0], blocks), shared)
    empty = lambda x: lax.empty((count, *x.shape[1:]), x.dtype, out_sharding=x.sharding)
    return lax.scan(write_block, jax.tree.map(empty, shapes), (starts, blocks))[0]


def _largest_in(jaxpr: Any) -> int:
    sizes = (getattr(var.aval, "size", 0) for equation in jaxpr.eqns for var in equation.outvars)
    return max([0, *sizes, *map(_largest_in, core.subjaxprs(jaxpr))])


def _block_size(count: int, program: Any) -> int:
    """How many datasets to run at once, given the program for one."""
    if on_cpu() and is_unbatched(program.jaxpr):
        return 1
    first, *others = program.in_avals
    # Covariates and vectors add an axis to the units'.
    widths = (x.size for x in others if x.shape[:-1] == first.shape)
    cached = block_elements() // max([first.size, *widths])
    size = min(cached, largest_array() // max(_largest_in(program.jaxpr), 1))
    fewest = -(-count // max(size // max(first.dtype.itemsize // 4, 1), 1))
    if fewest <= 1:
        return count
    # A count that divides evenly spares a copy of the inputs.
    sizes = [even_length(-(-count // blocks)) for blocks in range(fewest, 2 * fewest)]
    return next((size for size in sizes if count % size == 0), sizes[0])
