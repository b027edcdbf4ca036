"""Finding how a batch lies across devices, and running code on it where it lies."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxeb.runtime.arrays import Shape, is_traced


class Placement(NamedTuple):
    """The mesh axes, if any, that split each batch axis and the axis of units."""

    mesh: Any
    datasets: tuple[Any, ...]
    units: Any

    def local(self, batch: Shape) -> Shape:
        """The batch shape on one device."""
        return tuple(n // _devices(self.mesh, a) for n, a in zip(batch, self.datasets, strict=True))

    def sharding(self, *axes: Any) -> NamedSharding:
        """This split of the datasets, followed by `axes`."""
        return NamedSharding(self.mesh, PartitionSpec(*self.datasets, *axes))


def placement_of(batch: Shape, arguments: Any) -> Placement | None:
    """How the first split argument is split. None on one device, or inside `shard_map`."""
    unsplit = None
    for leaf in jax.tree.leaves(arguments):
        sharding = jax.typeof(leaf).sharding if is_traced(leaf) else getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            continue
        mesh = sharding.mesh
        if mesh.size <= 1 or AxisType.Manual in mesh.axis_types:
            continue
        *datasets, units = (*sharding.spec, *[None] * (len(batch) + 1))[: len(batch) + 1]
        if any(datasets) or units:
            return Placement(mesh, tuple(datasets), units)
        if is_traced(leaf) and not _explicit(mesh):
            unsplit = _likeliest(mesh, batch)
    return unsplit


def _likeliest(mesh: Any, batch: Shape) -> Placement | None:
    """A traced array does not show how automatic axes split it, so split what divides evenly."""
    even = [axis for axis, size in enumerate(batch) if size % mesh.size == 0]
    if not even:
        return None
    return Placement(
        mesh, tuple(mesh.axis_names if i == even[0] else None for i in range(len(batch))), None
    )


def on_each_device(
    function: Callable[..., Any], placement: Placement, arguments: Any, shared: Any
) -> Any:
    """`function(arguments, shared)` on each device's own datasets, with no communication."""
    split, whole = placement.sharding(), NamedSharding(placement.mesh, PartitionSpec())
    if _explicit(placement.mesh):
        arguments, shared = jax.sharding.reshard((arguments, shared), (split, whole))
    # The check would refuse loops that start from constants.
    return jax.shard_map(
        function,
        mesh=placement.mesh,
        in_specs=(split.spec, whole.spec),
        out_specs=split.spec,
        check_vma=False,
    )(arguments, shared)


def across_devices(
    function: Callable[..., Any], placement: Placement, arguments: Any, shared: Any
) -> Any:
    """`function(arguments, shared)` on split units, whose sums the compiler makes collective."""
    if not _explicit(placement.mesh):
        return function(arguments, shared)
    plain = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)
    shapes = jax.eval_shape(function, *jax.tree.map(plain, (arguments, shared)))
    depth = len(placement.datasets) + 1
    units = jax.tree.leaves(arguments)[0].shape[:depth]
    place = lambda x: placement.sharding(*[placement.units] * (x.shape[:depth] == units))
    return jax.sharding.auto_axes(function, out_sharding=jax.tree.map(place, shapes))(
        arguments, shared
    )


def gathered(tree: Any) -> Any:
    """`tree`, with concrete arrays that span devices copied whole to the host.

    With several processes, all of them must make this call.
    """

    def gather(x: Any) -> Any:
        if not isinstance(x, jax.Array) or is_traced(x) or len(x.sharding.device_set) == 1:
            return x
        if not x.is_fully_addressable:
            x = jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
        return np.asarray(x)

    return jax.tree.map(gather, tree)


def _explicit(mesh: Any) -> bool:
    return AxisType.Explicit in mesh.axis_types


def _devices(mesh: Any, axes: Any) -> int:
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(mesh.shape[name] for name in names)
