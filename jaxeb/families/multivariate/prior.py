"""The multivariate normal prior."""

from typing import ClassVar, Self

from jax import Array

from jaxeb.core.arrays import ArrayLike, broadcast, shape_of
from jaxeb.core.checks import Check
from jaxeb.model.fields import declared
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.observations.multivariate_normal import (
    MultivariateNormal,
    correlated_noise,
    covariance_checks,
    require_square,
    unbounded,
)
from jaxeb.runtime.arrays import Shape


class MultivariateNormalPrior(Prior, stored_as="MultivariateNormalPrior"):
    """θᵢ ~ N(mean, cov), for `MultivariateNormal` data.

    A field left as `None` is estimated. The default method, `"adm"`, counts the error in the
    estimated `cov`, so that intervals cover; it needs d + 3 units, or d + 2 if `mean` is given.
    `"reml"` and `"ml"` plug an estimate in.

    Args:
        mean: Shape `(..., d)`, or a scalar for all coordinates.
        cov: The covariance between units, `(..., d, d)`. It may be singular.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.MultivariateNormal([[4.0, 2.0]], cov=[[1, 0], [0, 1]])
        >>> fit = eb.fit(data, eb.MultivariateNormalPrior(mean=0.0, cov=[[1, 1], [1, 1]]))
        >>> fit.mean.round(3)
        Array([[2., 2.]], dtype=float32)
    """

    mean: Array | None = declared(ndim=1)
    cov: Array | None = declared(None, ndim=2)

    observation: ClassVar[type[Observation]] = MultivariateNormal
    methods: ClassVar[tuple[str, ...]] = ("adm", "reml", "ml")
    has_density: ClassVar[bool] = False

    def __init__(self, *, mean: ArrayLike | None = None, cov: ArrayLike | None = None) -> None:
        if cov is not None:
            shape = shape_of("cov", cov)
            require_square(cov, shape[-1] if shape else 1)
        self._store(mean=mean, cov=cov)

    def checks(self) -> list[Check]:
        if self.cov is None:
            return super().checks()
        remedy = "Leave it as None to have it estimated."
        own = covariance_checks(self.cov, unbounded(self.cov), remedy, definite=False)
        return super().checks() + own

    def matched_to(self, units: Units) -> Self:
        prior, shape = super().matched_to(units), units.data.raw.shape
        if prior.cov is not None:
            require_square(prior.cov, shape[-1])
        if prior.mean is None:
            return prior
        remedy = "Give one value per coordinate."
        return prior._replace(mean=broadcast("mean", prior.mean, shape[:-2] + shape[-1:], remedy))

    def sample(self, key: Array, shape: Shape) -> Array:
        """Draws of θ for units of this shape. The result has one more axis, of coordinates."""
        mean, cov = self.given["mean"], self.given["cov"]
        return mean + correlated_noise(key, cov, (*shape, cov.shape[-1]))
