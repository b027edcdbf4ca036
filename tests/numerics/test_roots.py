import jax.numpy as jnp
import numpy as np

from jaxeb.numerics.roots import find_root


def test_steps_that_go_to_and_fro_give_way_to_bisection():
    """For sign(x)·|x|^p, Newton's step overshoots the root by nearly as far as it started."""
    power = jnp.array([0.5, 0.501, 0.52])
    propose = lambda x: (-(x - 3) / power, x < 3, jnp.abs(x - 3) < 1e-6)
    np.testing.assert_allclose(find_root(propose, jnp.full(3, 3.7), 5.0), 3, atol=1e-5)
