"""What every function promises. A feature joins with a line in `features/`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from features import all_features
from numpy.testing import assert_allclose, assert_array_equal

from jaxeb.runtime.batching import FEWEST_INNERMOST
from jaxeb.runtime.blocks import is_unbatched

FEATURES = all_features()
COPIES = FEWEST_INNERMOST // 4  # enough datasets for the batch to be laid out in reverse


def flat(tree, batch_ndim=1):
    """All of a result's numbers, a row per dataset."""
    rows = [jnp.reshape(x, (*x.shape[:batch_ndim], -1)) for x in jax.tree.leaves(tree)]
    return jnp.concatenate(rows, axis=-1)


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def arguments(feature, dtype):
    """Both precisions get the same numbers. Masked units hold NaN."""
    first, *others = (x.astype("float32").astype(dtype) for x in feature.inputs)
    if feature.where is not None:
        first[~feature.where] = np.nan
    inputs = first, *others, feature.where
    return jax.tree.map(lambda x: np.concatenate([x] * COPIES), inputs)


def with_a_bad_dataset(first, *others):
    spoiled = first.copy()
    spoiled[(3,) + (0,) * (first.ndim - 1)] = np.nan
    return spoiled, *others


@pytest.fixture(params=FEATURES)
def feature(request):
    return FEATURES[request.param]


def test_float32_calls_agree_and_isolate_a_bad_dataset(feature):
    inputs = arguments(feature, "float32")
    direct = flat(feature.function(*inputs))
    assert direct.dtype == "float32"
    assert np.isfinite(direct).all()

    compilations = []
    listener = lambda event, seconds, **details: compilations.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    feature.function(*(x if x is None else x[::-1].copy() for x in inputs))
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not compilations, "new values of the same shape were traced again"

    with pytest.raises(ValueError, match=r"\[3"):
        feature.function(*with_a_bad_dataset(*inputs))

    mapped = jax.jit(jax.vmap(lambda *one: flat(feature.function(*one), 0)))
    assert_allclose(mapped(*inputs), direct, rtol=2e-5, atol=2e-6)
    beside_bad = mapped(*with_a_bad_dataset(*inputs))
    assert_array_equal(beside_bad[:3], mapped(*inputs)[:3])
    assert np.isnan(beside_bad[3]).all()

    exported = jax.export.export(mapped, platforms=["cuda"])(*inputs)
    assert "callback" not in exported.mlir_module()
    # Only `batch_last` counts leading zeros. An elementwise function reaches it in a direct call.
    direct_program = lambda: jax.jit(feature.function).lower(*inputs).as_text()
    marker = "count_leading_zeros"
    singly = lambda: is_unbatched(mapped.trace(*inputs).jaxpr.jaxpr)
    assert marker in exported.mlir_module() or singly() or marker in direct_program()


@pytest.mark.usefixtures("x64")
def test_float64_derivatives_match_finite_differences(feature):
    *inputs, where = arguments(feature, "float64")
    rng = np.random.default_rng(0)
    narrow = arguments(feature, "float32")
    traced = jax.eval_shape(lambda *inputs: flat(feature.function(*inputs)), *narrow)
    assert traced.dtype == "float32", "x64 must not widen float32 input"
    with jax.enable_x64(False):  # the float32 test has compiled this
        single = flat(feature.function(*narrow))
    weights = rng.normal(size=single.shape) / (1 + np.abs(single))

    def objective(inputs):
        values = flat(feature.function(*inputs, where))
        return jnp.sum(jnp.where(jnp.isnan(values), 0, weights * values)), values

    options = {"xla_backend_optimization_level": 0}  # compiles sooner
    if jax.default_backend() == "gpu":  # its scatters otherwise add in any order
        options["xla_gpu_deterministic_ops"] = True

    @partial(jax.jit, compiler_options=options)
    def derivatives(inputs, direction):
        """The values, their weighted gradient, and the gradient's change along `direction`."""
        gradient = jax.grad(objective, has_aux=True)
        if feature.order == 1:
            return gradient(inputs), None
        return jax.jvp(gradient, (inputs,), (direction,))

    direction = [rng.normal(size=x.shape) * np.minimum(np.abs(np.nan_to_num(x)), 1) for x in inputs]
    (gradient, values), change = derivatives(inputs, direction)
    assert values.dtype == "float64"
    assert_allclose(single, values, rtol=5e-4, atol=2e-4)

    step = 1e-4
    moved = lambda sign: [x + sign * step * d for x, d in zip(inputs, direction, strict=True)]
    ahead, behind = derivatives(moved(1), direction)[0], derivatives(moved(-1), direction)[0]
    difference = jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)
    along = flat([g * d for g, d in zip(gradient, direction, strict=True)]).sum(axis=1)
    assert_allclose(along, np.sum(weights * difference[1], axis=1), rtol=1e-4, atol=1e-5)
    if feature.order == 2:
        assert_allclose(flat(change), flat(difference), rtol=1e-3, atol=1e-4)

    if where is not None:
        assert_array_equal(gradient[0][~where], 0)
    beside_bad = flat(derivatives(list(with_a_bad_dataset(*inputs)), direction)[0][0])
    assert_array_equal(beside_bad[:3], flat(gradient)[:3])
    assert np.isfinite(beside_bad).all()
