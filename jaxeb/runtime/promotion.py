"""Running our own arithmetic under NumPy's rules of promotion, whatever the caller has chosen."""

import functools
from collections.abc import Callable

import jax


def promoting[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """`function`, free to broadcast ranks and to mix masks with floats.

    JAX calls a derivative or batching rule after the function that holds it has returned, so each
    rule needs this too.
    """

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*arguments, **options)

    return run
