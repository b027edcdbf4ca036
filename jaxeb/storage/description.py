"""A prior or a fit as JSON, which refers to named arrays, and the way back.

An object is `{"kind": ..., "fields": {...}}`, where the kind is its class's `stored_as`. A user's
own class has `"own"` and its name instead.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxeb.core.grouping import Grouping
from jaxeb.core.pytree import STORED, Pytree
from jaxeb.groups.layout import Layout, Tile
from jaxeb.groups.result import GroupedFit
from jaxeb.model.units import NAMES
from jaxeb.runtime.sharding import gathered
from jaxeb.storage.labels import describe_label, rebuild_label

_NOT_STORED = "_labels"  # a pandas index
_COLUMN_NAMES = (*NAMES, "_columns")


class UnknownClassError(Exception):
    """The file holds a class of the user's own, which they did not pass."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"holds a {name}, which jaxeb does not know. If it is your own observation or prior, "
            f"pass `classes=[{name}]`."
        )


def _key(name: str) -> str:
    """A field's name in a file. That of a private one can't be a user's field's."""
    return f"inner-{name[1:]}" if name.startswith("_") else name


def describe(x: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """The description, and its arrays, each named by its path from `x`."""
    kinds, arrays = {cls: kind for kind, cls in STORED.items()}, {}

    def visit(x: Any, path: str) -> Any:
        each = lambda fields: {
            name: visit(value, f"{path}.{name}") for name, value in fields.items()
        }
        if isinstance(x, GroupedFit):
            return {"kind": "GroupedFit", "fields": each(_group_fields(x))}
        if isinstance(x, Pytree):
            fields = {_key(k): v for k, v in vars(x).items() if k != _NOT_STORED}
            kind = {"kind": kinds[type(x)]} if type(x) in kinds else {"own": type(x).__name__}
            return {**kind, "fields": each(fields)}
        if isinstance(x, np.ndarray) and x.dtype == object:
            return {"labels": [describe_label(label) for label in x]}
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            arrays[path] = np.asarray(gathered(x))
            return {"array": path}
        if isinstance(x, list | tuple):
            return [visit(item, f"{path}.{i}") for i, item in enumerate(x)]
        return x

    return visit(x, "x"), arrays


def rebuild(entry: Any, read: Callable[[str], np.ndarray], own: dict[str, type]) -> Any:
    """The inverse of `describe`, with NumPy arrays."""
    match entry:
        case {"array": name}:
            return read(name)
        case {"labels": labels}:
            return np.fromiter(map(rebuild_label, labels), object, len(labels))
        case {"fields": described}:
            fields = {name: rebuild(value, read, own) for name, value in described.items()}
            if "own" in entry and entry["own"] not in own:
                raise UnknownClassError(entry["own"])
            if entry.get("kind") == "GroupedFit":
                return grouped_fit(**fields)
            return build(own[entry["own"]] if "own" in entry else STORED[entry["kind"]], fields)
        case list():
            return tuple(rebuild(item, read, own) for item in entry)
    return entry


def build(cls: Any, stored: dict[str, Any]) -> Any:
    """An instance with these fields, unchecked. Those that are missing take their defaults."""
    stored = {_key(name): value for name, value in stored.items()}
    values = {}
    for field in dataclasses.fields(cls):
        values[field.name] = stored.pop(_key(field.name), field.default)
        if values[field.name] is dataclasses.MISSING:
            raise ValueError(f"its {cls.__name__} has no `{field.name}`")
    values |= {name: stored.pop(_key(name)) for name in _COLUMN_NAMES if _key(name) in stored}
    if stored:
        raise ValueError(f"its {cls.__name__} has the unknown fields {list(stored)}")
    return object.__new__(cls)._replace(**values)


def _group_fields(fit: GroupedFit) -> dict[str, Any]:
    return {
        "rows": fit._rows,
        **fit._layout.grouping._asdict(),
        "tiles": [(tile.groups, *map(int, tile.shape)) for tile in fit._layout.tiles],
        "fits": fit._fits,
        "moments": (fit.mean, fit.sd),
        "failures": list(fit._failed.items()),
    }


def grouped_fit(
    rows: Any, tiles: Any, fits: Any, moments: Any, failures: Any, **groups: Any
) -> GroupedFit:
    """A `GroupedFit` from its stored fields."""
    grouping = Grouping(**groups)
    layout = Layout(grouping, [Tile(grouping, *tile) for tile in tiles])
    return GroupedFit(rows, layout, list(fits), moments, dict(failures))
