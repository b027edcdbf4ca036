"""Estimates whose standard errors were themselves estimated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check
from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.host import HostStudent
from jaxeb.distributions.student import StandardT, log_t_density, precision_nodes
from jaxeb.observations.normal import Estimates

_AS_GOOD_AS_NORMAL = 1e6  # degrees of freedom


class StudentT(Estimates, stored_as="StudentT"):
    """Estimates for which (yᵢ − θᵢ)/seᵢ has Student's t distribution.

    Use it in place of `Normal` when each standard error comes from a few observations.

    Args:
        y: The estimates, of shape `(..., k)`. Leading axes are independent datasets.
        se: Their estimated standard errors. `inf` marks a unit as unobserved.
        df: The degrees of freedom behind each, 1 or more. `inf` means that `se` is known.
        where: A boolean mask. Units where it is false are unobserved, and may hold NaN.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.StudentT([4.0], se=1.0, df=3)  # as `Normal` data, it would give 2
        >>> print(f"{eb.fit(data, eb.NormalPrior(mean=0.0, variance=1.0)).mean[0]:.1f}")
        1.0
    """

    df: Array

    def __init__(
        self, y: ArrayLike, *, se: ArrayLike, df: ArrayLike, where: ArrayLike | None = None
    ) -> None:
        self._store(where, y=y, se=se, df=df)

    @property
    def finite_df(self) -> Array:
        """`df`, capped where more would make no difference."""
        return jnp.minimum(self.df, _AS_GOOD_AS_NORMAL)

    def _value_checks(self) -> list[Check]:
        message = "it must be 1 or more. Leave a unit with no degrees of freedom out with `where=`."
        enough = Check("df", ~self.observed | (self.df >= 1), message, self.df)
        return [*super()._value_checks(), enough]

    @property
    def is_mergeable(self) -> bool:
        return True

    def log_density(self, theta: Array) -> Array:
        return log_t_density((self.y - theta) / self.se, self.finite_df) - jnp.log(self.se)

    def sample(self, key: Array, theta: Array) -> Array:
        return theta + self.se * StandardT(self.finite_df).sample(key)

    def host_threshold(self, value: np.ndarray) -> HostStudent:
        nodes = (np.asarray(x, float) for x in _nodes(self.finite_df))
        return HostStudent(value, np.asarray(self.se), *nodes)

    def raw_distribution(self) -> Distribution:
        return Affine(StandardT(self.finite_df), self.y, self.se)


_nodes = jax.jit(precision_nodes)
