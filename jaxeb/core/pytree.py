"""Frozen dataclasses that register themselves as pytrees."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a field that belongs to a pytree's structure, so `jit` specialises on it."""
    return dataclasses.field(metadata={"static": True}, **options)


STORED: dict[str, type[Pytree]] = {}
"""The classes that a saved file may hold, by the names that it gives them."""


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Pytree:
    """Base class: every subclass is a frozen dataclass and a pytree.

    Rebuilding one from its leaves skips `__init__`, so transformations never convert or validate.

    A class that a fit can hold gives `stored_as`, its name in saved files. That name and the
    fields' names are a stored format, which only a migration may change.
    """

    def __init_subclass__(cls, stored_as: str | None = None) -> None:
        # A hand-written `__init__` is inherited; a generated one is generated afresh.
        own_init = "__init__" in vars(cls) or getattr(cls, "_own_init", False)
        cls._own_init = own_init  # type: ignore[attr-defined]
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=not own_init)

        @functools.cache
        def names() -> tuple[list[str], list[str]]:
            """Read on first use, since cloudpickle makes a class before giving it its fields."""
            fields = dataclasses.fields(cls)  # type: ignore[arg-type]
            fixed = [field.name for field in fields if field.metadata.get("static")]
            return [field.name for field in fields if field.name not in fixed], fixed

        def flatten(tree: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            values, (leaves, fixed) = vars(tree), names()
            return [values[name] for name in leaves], tuple(values[name] for name in fixed)

        def flatten_with_keys(tree: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            (children, structure), keys = flatten(tree), map(jax.tree_util.GetAttrKey, names()[0])
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Pytree:
            tree, (leaves, fixed) = object.__new__(cls), names()
            vars(tree).update(zip(leaves + fixed, (*children, *structure), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        if stored_as is not None:
            STORED[stored_as] = cls
        # A user's class may be defined twice, as in a notebook. The first keeps the name.
        with contextlib.suppress(ValueError):
            jax.export.register_pytree_node_serialization(
                cls,
                serialized_name=f"jaxeb: {stored_as or cls.__qualname__}",
                serialize_auxdata=lambda settings: json.dumps(settings).encode(),
                deserialize_auxdata=lambda text: tuple(json.loads(text)),
            )

    def _replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, unchecked."""
        tree = object.__new__(type(self))
        vars(tree).update(vars(self), **changes)
        return tree

    @classmethod
    def _bind(cls, given: dict[str, Any], default: Any = dataclasses.MISSING) -> dict[str, Any]:
        """Every field's value, in order, from keyword arguments and the class's defaults."""
        fields = {field.name: field.default for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
        values = {
            name: default if value is dataclasses.MISSING else value
            for name, value in fields.items()
        } | given
        wrong = [
            name
            for name, value in values.items()
            if value is dataclasses.MISSING or name not in fields
        ]
        if wrong:
            raise TypeError(f"{cls.__name__} takes the fields {list(fields)}; check `{wrong[0]}`.")
        return values

    def __repr__(self) -> str:
        fields = {name: value for name, value in vars(self).items() if name[0] != "_"}
        shown = (f"{name}={value}" for name, value in fields.items() if value is not None)
        return f"{type(self).__name__}({', '.join(shown)})"


def forget_closed_forms(cls: type, base: type, names: tuple[str, ...]) -> None:
    """If `cls` brings a density of its own, drop the inherited formulas that belong to another."""
    for name in names if "log_density" in vars(cls) else ():
        if name not in vars(cls):
            setattr(cls, name, vars(base)[name])
