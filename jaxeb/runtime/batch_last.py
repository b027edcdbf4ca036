"""Running a batched function with its datasets along the fastest axis of memory.

`vmap` puts datasets first, so a compiled loop's innermost axis is the units, or a regression's
few columns. That is too short for vector instructions. Here the function is traced once and then
replayed on arrays whose axes are all reversed. An operation that is not listed below is simply
wrapped in transposes. Users' rules pass through here, so each listed operation has its own test.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxeb.runtime.loops import recomputed, select
from jaxeb.runtime.promotion import promoting
from jaxeb.runtime.tangents import jvp_of_parts, moving_parts

_ELEMENTWISE = frozenset(
    """abs add add_any and atan2 ceil clamp convert_element_type copy cos cosh digamma div eq erf
    erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt
    max min mul name ne neg not or pow rem round rsqrt select_n shift_left sign sin sinh sqrt
    square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    ["reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"]
)

# For each operation that only moves elements: its parameters, given the number of the last axis.
_REARRANGEMENTS: dict[str, Callable[[dict[str, Any], int], dict[str, Any]]] = {
    "slice": lambda p, last: {name: value and value[::-1] for name, value in p.items()},
    "squeeze": lambda p, last: {"dimensions": tuple(last - a for a in p["dimensions"][::-1])},
    "transpose": lambda p, last: {"permutation": tuple(last - a for a in p["permutation"][::-1])},
    "concatenate": lambda p, last: {"dimension": last - p["dimension"]},
    "pad": lambda p, last: {"padding_config": p["padding_config"][::-1]},
    **dict.fromkeys(
        ["split", "stack", "unstack", "cumsum"], lambda p, last: {"axis": last - p["axis"]}
    ),
}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}


def datasets_innermost[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, with the same values and derivatives."""

    def reordered(*arguments: Any) -> Result:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        inputs = _reverse(jax.tree.leaves(arguments))
        replay = lambda inputs: _replay(program, inputs)
        blank = lambda _: _reverse([jnp.zeros(x.shape, x.dtype) for x in jax.tree.leaves(shapes)])
        # Always true, though XLA can't tell. The branch stops it from fusing the transposes into
        # the arithmetic, which would then not be vectorised.
        always = lax.clz(inputs[0].ravel()[0].astype(jnp.int32)) >= 0
        results = lax.cond(always, recomputed(replay), blank, inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), _reverse(results))

    return reordered


def _reverse(arrays: Sequence[Any]) -> list[Any]:
    return [x.T if jnp.ndim(x) > 1 else x for x in arrays]


@promoting
def _replay(program: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*_reverse(program.consts), *inputs], strict=True)
    )
    read = lambda var: _reverse([var.val])[0] if isinstance(var, core.Literal) else values[var]
    for equation in jaxpr.eqns:
        results = _apply(equation, [read(var) for var in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    name = primitive.name
    if name in _ELEMENTWISE:
        return [primitive.bind(*inputs, **params)]
    if name in _REDUCTIONS:
        return [_reduce(name, inputs[0], params["axes"])]
    if name == "broadcast_in_dim":
        shape = params["shape"][::-1]
        axes = [len(shape) - 1 - axis for axis in params["broadcast_dimensions"][::-1]]
        return [lax.broadcast_in_dim(inputs[0], shape, axes)]
    if name == "iota":
        shape = params["shape"][::-1]
        return [lax.broadcasted_iota(params["dtype"], shape, len(shape) - 1 - params["dimension"])]
    if name in _REARRANGEMENTS:
        last = max(len(var.aval.shape) for var in [*equation.invars, *equation.outvars]) - 1
        return _bind(primitive, inputs, params | _REARRANGEMENTS[name](params, last))
    if name in ("gather", "scatter") and _is_one_window(inputs, params):
        return [_window(*inputs, **params)]
    if name in _CALLS:
        return _replay(params[_CALLS[name]], inputs)
    if name == "while":
        return _while(inputs, **params)
    if name == "scan":
        return _scan(equation, inputs)
    if name == "cond" and not params.get("branches_platforms"):
        return lax.switch(inputs[0], [partial(_replay, b) for b in params["branches"]], inputs[1:])
    if name == "remat2":
        replay = partial(_replay, core.ClosedJaxpr(params["jaxpr"], ()))
        options = {name: params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(replay, **options)(inputs)
    if name == "custom_jvp_call":
        return _with_custom_derivatives(equation, inputs)
    return _reverse(_bind(primitive, _reverse(inputs), params))


def _reduce(name: str, terms: Array, axes: Sequence[int]) -> Array:
    total = getattr(lax, name)(terms, tuple(sorted(terms.ndim - 1 - axis for axis in axes)))
    return lax.optimization_barrier(total)  # or a GPU repeats the whole sum for each of its uses


def _bind(primitive: Any, inputs: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _with_custom_derivatives(equation: Any, inputs: list[Any]) -> list[Any]:
    def rule(primals: Any, tangents: Any) -> Any:
        def derivative(primals: Any, moving: Any) -> Any:
            original = lambda *inputs: _bind(equation.primitive, inputs, equation.params)
            return jvp_of_parts(original, primals, moving)

        arguments = (primals, moving_parts(tangents))
        program, shapes = jax.make_jaxpr(derivative, return_shape=True)(
            *jax.tree.map(jnp.transpose, arguments)
        )
        results = _replay(program, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    call = jax.custom_jvp(lambda *inputs: _replay(equation.params["call_jaxpr"], inputs))
    call.defjvp(promoting(rule), symbolic_zeros=True)
    return call(*inputs)


def _while(
    inputs: list[Any], cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Any]:
    split = cond_nconsts + body_nconsts
    running = lambda state: _replay(cond_jaxpr, [*inputs[:cond_nconsts], *state])[0]

    def step(state: list[Array]) -> list[Array]:
        stepped, flags = _replay(body_jaxpr, [*inputs[cond_nconsts:split], *state]), running(state)
        # With a flag per dataset, those that have finished keep their state.
        return select(flags, stepped, state) if jnp.ndim(flags) else stepped

    return lax.while_loop(lambda state: jnp.any(running(state)), step, inputs[split:])


def _scan(equation: Any, inputs: list[Any]) -> list[Any]:
    jaxpr = equation.params["jaxpr"]
    # Constants and the carry come first, and have the same rank inside as outside.
    unsliced = lambda outer, inner: sum(
        len(a.aval.shape) == len(b.aval.shape) for a, b in zip(outer, inner, strict=True)
    )
    num_carry = unsliced(equation.outvars, jaxpr.jaxpr.outvars)
    split = unsliced(equation.invars, jaxpr.jaxpr.invars)
    num_consts = split - num_carry

    def step(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _replay(jaxpr, [*inputs[:num_consts], *state, *row])
        return results[:num_carry], results[num_carry:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    rows = [jnp.moveaxis(x, -1, 0) for x in inputs[split:]]
    state, rows = lax.scan(step, inputs[num_consts:split], rows, **options)
    return [*state, *(jnp.moveaxis(x, 0, -1) for x in rows)]


def _is_one_window(inputs: list[Any], params: dict[str, Any]) -> bool:
    """Whether this is what `vmap` makes of a dynamic slice whose start all datasets share."""
    window_axes = params["dimension_numbers"][0]
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    return clips and inputs[1].ndim == 1 and len(window_axes) == inputs[0].ndim


def _window(operand: Array, indices: Array, update: Array | None = None, **params: Any) -> Array:
    given = dict(zip(params["dimension_numbers"][2], indices, strict=True))
    starts = [given.get(axis, indices.dtype.type(0)) for axis in reversed(range(operand.ndim))]
    if update is None:
        sizes = params["slice_sizes"][::-1]
        return lax.dynamic_slice(operand, starts, sizes, allow_negative_indices=False)
    return lax.dynamic_update_slice(operand, update, starts, allow_negative_indices=False)
