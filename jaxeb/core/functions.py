"""Users' functions as pytrees, so that compiled code can take them and learn their parameters."""

import inspect
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import Partial

from jaxeb.core.pytree import Pytree, static
from jaxeb.runtime.arrays import is_traced


class Function(Pytree):
    """Any callable. If it is a pytree, its arrays and floats are leaves, and the rest is static."""

    parameters: list[Any]
    settings: tuple[Any, ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, name: str, function: Any, example: str) -> Self:
        """Wrap the argument `name`, which should look like `example`."""
        if not callable(function):
            raise ValueError(f"`{name}` must be a function, such as `{example}`.")
        leaves, structure = jax.tree.flatten(_opened(function))
        numeric = lambda x: isinstance(x, jax.Array | np.ndarray | np.generic | float)
        parameters = [x if numeric(x) else None for x in leaves]
        return cls(parameters, tuple(None if numeric(x) else x for x in leaves), structure)

    def __call__(self, *arguments: Any) -> Any:
        leaves = [
            s if p is None else p for p, s in zip(self.parameters, self.settings, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)(*arguments)


def _opened(function: Any) -> Any:
    """The same callable, with any module that it wraps made part of its pytree.

    Left inside, a module would be compiled in with the parameters that it had at the first call.
    """
    if isinstance(function, partial) and not jax.tree_util.all_leaves(
        [inner := _opened(function.func)]
    ):
        return Partial(operator.call, inner, *function.args, **function.keywords)
    if inspect.ismethod(function) and not jax.tree_util.all_leaves([function.__self__]):
        return Partial(function.__func__, function.__self__)
    return function


def without_closure(function: Callable[..., Any], *examples: Any) -> Partial:
    """`function` for arguments like these, as a pytree of the arrays that it had closed over."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)

    def run(constants: list[Any], *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(program.jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return Partial(run, list(program.consts))


def closes_over_tracer(function: Callable[..., Any], *examples: Any) -> bool:
    """Whether a call on arguments like these uses a traced value that is not among them."""
    leaves, structure = jax.tree.flatten(examples)
    return _closes_over_tracer(function, structure, tuple(map(jax.typeof, leaves)))


@lru_cache(maxsize=256)
def _closes_over_tracer(function: Callable[..., Any], structure: Any, types: Any) -> bool:
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
    return is_traced(without_closure(function, *jax.tree.unflatten(structure, leaves)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(reason: str, values: Any) -> Any:
    """`values`. Differentiating through them raises a `ValueError` with this reason."""
    return values


@without_derivative.defjvp
def _refuse(reason: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(reason)
