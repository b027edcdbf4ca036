"""The posteriors that a normal prior gives normal data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.distributions.base import Affine, Distribution
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.conjugate.likelihood import Mix, Node, Posteriors, WorkingModel
from jaxeb.families.normal.likelihood import (
    finest_se,
    working_variance,
)
from jaxeb.model.predictor import stretch
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul, squared_norms
from jaxeb.numerics.special import safe_sqrt, shares
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.observations.normal import Normal


def standardised(units: Units) -> tuple[Normal, Callable[[Any], Any]]:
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
        (data, shrunk), centre = standardised(units), self.centre(units, peak)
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
        data, shrunk = standardised(units)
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
