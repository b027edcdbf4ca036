"""Each operation that is replayed with its axes reversed, against plain `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxeb.runtime.batch_last import datasets_innermost

X = np.random.default_rng(0).normal(size=(5, 2, 3, 4)).astype("float32")
OPERATIONS = {
    "elementwise": lambda x: jnp.where(x > 0, jnp.tanh(x), x**2),
    "reductions": lambda x: x.sum((0, 2)) + x.max((2, 0)) + x.prod(2).min(0),
    "broadcast": lambda x: lax.broadcast_in_dim(x[0], (3, 2, 4), (0, 2)),
    "unsorted broadcast": lambda x: lax.broadcast_in_dim(x[:, :2, 0], (2, 3, 2), (2, 0)),
    "iota": lambda x: x * lax.broadcasted_iota("float32", x.shape, 1),
    "slice": lambda x: lax.slice(x, (0, 1, 0), (2, 3, 4), (1, 1, 2)),
    "squeeze": lambda x: x[:1, :, 1:2].squeeze((0, 2)),
    "transpose": lambda x: x.transpose(1, 2, 0),
    "concatenate": lambda x: jnp.concatenate([x, 2 * x], axis=1),
    "pad": lambda x: lax.pad(x, 1.0, [(0, 1, 0), (2, 0, 1), (0, 0, 0)]),
    "split and stack": lambda x: jnp.stack(jnp.split(x, 2, axis=2), axis=1),
    "unstack": lambda x: jnp.unstack(x, axis=1)[2],
    "cumsum": lambda x: lax.cumsum(x, axis=1, reverse=True),
    "windows": lambda x: lax.fori_loop(0, 2, lambda j, x: x.at[:, j].set(x[:, j + 1] * 2), x),
    "scan": lambda x: lax.scan(lambda c, row: (c * row, c + x[0]), x[1], x, reverse=True)[1],
    "cond": lambda x: lax.cond(x[0, 0, 0] > 0, jnp.sin, jnp.cos, x),
    "platform": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    "checkpoint": lambda x: jax.checkpoint(jnp.sin)(x),
    "custom_jvp": jax.nn.relu,
    "unlisted": lambda x: jnp.sort(x.reshape(6, 4) @ x[0].T, axis=0),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients_are_those_of_vmap(name):
    def both(function):
        values, pull = jax.vjp(function, X)
        return values, *pull(jnp.cos(values))

    mapped = jax.vmap(OPERATIONS[name])
    found, right = jax.jit(lambda: (both(datasets_innermost(mapped)), both(mapped)))()
    for one, other in zip(found, right, strict=True):
        assert_allclose(one, other, rtol=1e-5, atol=1e-5)


def test_each_dataset_leaves_a_loop_when_it_is_done():
    double = jax.vmap(lambda x: lax.while_loop(lambda x: jnp.abs(x).sum() < 75, lambda x: 2 * x, x))
    assert_allclose(datasets_innermost(double)(X), double(X))
