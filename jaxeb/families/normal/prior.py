"""The normal prior, and the posteriors that it gives normal data."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.pytree import static
from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.host import HostMixture
from jaxeb.distributions.links import LINKS, Link
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.conjugate.learner import ConjugateLearner
from jaxeb.families.conjugate.likelihood import Likelihood, Mix, Node, Posteriors, WorkingModel
from jaxeb.families.conjugate.prior import ConjugatePrior
from jaxeb.families.normal.likelihood import (
    NormalLikelihood,
    finest_se,
    working_scale,
    working_variance,
)
from jaxeb.model.fields import SPREAD, declared
from jaxeb.model.learner import register
from jaxeb.model.predictor import Design, stretch
from jaxeb.model.terms import TermFields
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul, squared_norms
from jaxeb.numerics.special import safe_sqrt, shares
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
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
        data, shrunk = _standardised(units)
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


def _standardised(units: Units) -> tuple[Normal, Callable[[Any], Any]]:
    """The data with each se divided by the unit's scale, and the function that so divides."""
    assert isinstance(units.data, Normal)
    if (scale := stretch(units)) is None:
        return units.data, lambda x: x
    return units.data._replace(se=units.data.se / scale), lambda x: x / scale


class NormalModel(WorkingModel, stored_as="normal regression"):
    """`NormalPrior` in one dataset's working units."""

    def centre(self, units: Units, node: Node) -> Array:
        fitted = matmul(self.design.columns(units).T, node.coef)
        return self.design.known(units) + (self.origin + self.scale * fitted)

    def posteriors(self, units: Units, peak: Node) -> Posteriors:
        (data, shrunk), centre = _standardised(units), self.centre(units, peak)
        variance = working_variance(data, self.scale)
        y = jnp.where(variance < jnp.inf, data.y, centre)
        on_prior, on_data = shares(variance, peak.spread)
        anchor = lax.stop_gradient(on_prior * centre + on_data * y)
        finest = finest_se(self.scale)
        return NormalPosteriors(
            variance=variance,
            y=shrunk(y - anchor) / self.scale,
            centre=shrunk(centre - anchor) / self.scale,
            columns=shrunk(self.design.columns(units)),
            peak_coef=peak.coef,
            anchor=anchor,
            # An se that was raised to the finest one gets its true size back here.
            unit=self.scale
            / shrunk(1)
            * jnp.where(data.observed & (data.se < finest), data.se / finest, 1),
        )

    def log_marginal(self, units: Units, node: Node) -> Array:
        data, shrunk = _standardised(units)
        unit = lax.stop_gradient(jnp.maximum(data.se, self.scale * jnp.sqrt(node.spread)))
        ratio = self.scale / unit
        sd = unit * jnp.sqrt((data.se / unit) ** 2 + node.spread * ratio * ratio)
        sd /= shrunk(1)
        z = (data.y - self.centre(units, node)) / sd
        return -0.5 * z * z - jnp.log(sd) - HALF_LOG_TWO_PI


class NormalPosteriors(Posteriors):
    """Posteriors measured from `anchor`, each unit's estimate at the peak, so nothing cancels."""

    variance: Array
    y: Array
    centre: Array
    columns: Array
    peak_coef: Array
    anchor: Array
    unit: Array

    def _terms(self, node: Node) -> tuple[Array, Array, Array, Array]:
        """The mean; the variance at known hyperparameters; and their errors' loadings on θ."""
        on_prior, on_data = shares(self.variance, node.spread)
        centre = self.centre + matmul(self.columns.T, node.coef - self.peak_coef)
        by_coef = on_prior * matmul(node.coef_root, self.columns)
        by_spread = jnp.zeros_like(centre)
        if node.information is not None:
            # Morris and Tang (2011): the shrinkage has the beta distribution with this variance.
            both = on_prior * on_data
            by_spread = both * lax.rsqrt(node.information + both) * (self.y - centre)
        return on_prior * centre + on_data * self.y, node.spread * on_prior, by_coef, by_spread

    def at(self, node: Node) -> Gaussian:
        mean, variance, by_coef, by_spread = self._terms(node)
        return Gaussian(mean, variance + squared_norms(by_coef) + by_spread**2)

    def combine(self, mix: Mix) -> Distribution:
        return Affine(mix(self), self.anchor, self.unit)

    def shrinkage(self, node: Node) -> Array:
        return shares(self.variance, node.spread)[0]

    def sample(self, key: Array, node: Node) -> Array:
        mean, variance, by_coef, by_spread = self._terms(node)
        noise = jax.random.normal(key, (len(mean) + len(by_coef) + 1,), mean.dtype)
        own, shared = noise[: len(mean)], noise[len(mean) :]
        errors = matmul(by_coef.T, shared[1:]) + by_spread * shared[0]
        return self.anchor + self.unit * (mean + safe_sqrt(variance) * own + errors)
