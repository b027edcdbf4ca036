"""The one loop through which an optax transformation moves towards a minimum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
lazy import chex
lazy import optax

from jaxeb.runtime.loops import remembered

type Optimizer = optax.GradientTransformation

_OWN_STEPS = 200
_OTHER_STEPS = 5000  # room for first-order optimisers


class Survey[Place](NamedTuple):
    """What a search sees from one place.

    Attributes:
        loss: Its value at `x`, and the function itself, for an optimiser with a line search.
        hints: More arguments for the search's own optimiser, such as Newton's step.
        settle: Given the moved x, the optimiser's state and whether that was the last step
            allowed, it gives the next place and whether to stop there.
    """

    x: Array
    gradient: Array
    loss: tuple[Array, Callable[[Array], Array]] | None
    hints: dict[str, Any]
    settle: Callable[[Array, Any, Array], tuple[Place, Array]]


def minimise[Place](
    survey: Callable[[Place], Survey[Place]],
    start: Place,
    x: Array,
    own: optax.GradientTransformationExtraArgs,
    optimizer: Optimizer | None = None,
    skip: Array | bool = False,
) -> Place:
    """Step from `start` until the survey says to stop. Not differentiable.

    Args:
        start: A pytree that holds whatever the search must carry, and what it finds.
        x: The coordinates there.
        own: The optimiser to use, unless the user gave an `optimizer`.
        skip: Return `start` at no cost.
    """
    steps = _OWN_STEPS if optimizer is None else _OTHER_STEPS
    chosen = own if optimizer is None else optax.with_extra_args_support(optimizer)

    def step(state: tuple[Place, Array, Any, Array]) -> tuple[Place, Array, Any, Array]:
        place, _, memory, count = state
        seen = survey(place)
        chex.assert_equal_shape([x, seen.x, seen.gradient])
        extras = dict(seen.hints) if optimizer is None else {}  # line searches refuse other names
        if seen.loss is not None:
            extras |= {"value": seen.loss[0], "grad": seen.gradient, "value_fn": seen.loss[1]}
        update, memory = chosen.update(seen.gradient, memory, seen.x, **extras)
        place, done = seen.settle(optax.apply_updates(seen.x, update), memory, count == steps - 1)
        return place, done, memory, count + 1

    state = (start, jnp.asarray(skip), chosen.init(x), jnp.int32(0))
    return remembered(lax.while_loop(lambda s: ~s[1] & (s[3] < steps), step, state)[0])


def stateless(step: Callable[..., Array]) -> optax.GradientTransformationExtraArgs:
    """The optimiser whose update is `step(x, **extra_arguments)`."""
    update = lambda gradient, state, x, **extras: (step(x, **extras), state)
    return optax.GradientTransformationExtraArgs(lambda x: optax.EmptyState(), update)
