"""The normal prior."""

from typing import ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.pytree import static
from jaxeb.distributions.host import HostMixture
from jaxeb.distributions.links import LINKS, Link
from jaxeb.families.conjugate.learner import ConjugateLearner
from jaxeb.families.conjugate.likelihood import Likelihood
from jaxeb.families.conjugate.prior import ConjugatePrior
from jaxeb.families.normal.likelihood import (
    NormalLikelihood,
    working_scale,
    working_variance,
)
from jaxeb.families.normal.posteriors import NormalModel, standardised
from jaxeb.model.fields import SPREAD, declared
from jaxeb.model.learner import register
from jaxeb.model.predictor import Design
from jaxeb.model.terms import TermFields
from jaxeb.model.units import Units
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal
from jaxeb.runtime.arrays import Shape


class NormalPrior(ConjugatePrior, stored_as="NormalPrior"):
    """θᵢ ~ N(mean + covariatesᵢ · coef + offsetᵢ, variance), for `Normal` or `StudentT` data.

    For `Poisson` data that is the distribution of log θ, and for `Binomial` data of logit θ. The
    fields are then on that scale.

    A field left as `None` is estimated. A given field is fixed, and has one value per dataset.

    Args:
        mean: The intercept. Morris's model (4) has `mean=0.0`.
        variance: The variance between units. 0 pools them completely, and `inf` not at all.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> eb.fit(eb.Normal([2.0, -4.0], se=1.0), eb.NormalPrior(mean=0.0, variance=1.0)).mean
        Array([ 1., -2.], dtype=float32)
    """

    mean: Array | None = declared()
    variance: Array | None = declared(SPREAD, domain="positive")

    _domain: str = static(default="real", init=False)  # that of the data

    observation: ClassVar[type[Observation]] = Normal
    methods: ClassVar[tuple[str, ...]] = ("bayes", "adm", "reml", "ml", "pm", "dl")
    spread_name: ClassVar[str] = "variance"
    has_centre: ClassVar[bool] = True
    is_normal_on_link: ClassVar[bool] = True

    def __init__(
        self,
        *,
        mean: ArrayLike | None = None,
        variance: ArrayLike | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        self._store(mean=mean, variance=variance, **terms)

    def log_density(self, theta: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(
            theta, self.given["mean"], jnp.sqrt(self.given["variance"])
        )

    def sample(self, key: Array, shape: Shape) -> Array:
        mean, variance = self.given["mean"], self.given["variance"]
        noise = safe_sqrt(variance) * jax.random.normal(key, shape, variance.dtype)
        return LINKS[self._domain].inverse(mean + noise)

    def matched_to(self, units: Units) -> Self:
        return super().matched_to(units)._replace(_domain=units.data.domain)

    def pivot(self, link: Link) -> Array:
        return self.given["mean"]

    def host_distribution(
        self, data: Observation, shift: np.ndarray, scale: np.ndarray
    ) -> HostMixture:
        mean, variance = (
            np.asarray(self.given[name], float)[None] for name in ("mean", "variance")
        )
        return HostMixture(shift + (1 - scale) * mean, mean, np.sqrt(variance), np.ones(1), scale)

    def design(self) -> Design:
        return Design(self.mean, self.coef)

    def likelihood(self, units: Units) -> Likelihood:
        data, shrunk = standardised(units)
        scale = working_scale(data, self.variance, units.weighting)
        variance = working_variance(data, scale)
        floor = lax.stop_gradient(jnp.min(variance))
        floor = jnp.where(floor < jnp.inf, floor, 1)
        weighting = Weighting(variance < jnp.inf, units.weights)
        weights = lax.stop_gradient(weighting.repeated(shrunk(shrunk(floor / variance))))
        design = Design.of(units, self.mean, self.coef, weights)
        y = jnp.where(variance < jnp.inf, data.y - design.known(units), 0)

        # Measured from their weighted mean, the most precise estimates keep all their digits.
        level = lax.stop_gradient(jnp.sum(weights * y) / jnp.maximum(jnp.sum(weights), 1e-10))
        level *= self.mean is None
        return NormalLikelihood.of(
            NormalModel(design, level, scale),
            y=jnp.where(variance < jnp.inf, shrunk(y - level) / scale, 0),
            variance=variance,
            columns=shrunk(design.columns(units)),
            weighting=weighting,
            count=units.count,
            floor=floor,
        )


register(Normal, NormalPrior, ConjugateLearner())
