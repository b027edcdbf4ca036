"""The function of a prior covariance Γ that the multivariate methods maximise.

Γ is written by its Cholesky factor, in a basis that whitens the units on average and sorts Γ's axes
by size. A singular Γ is then an ordinary point, and its axes can turn without changing its rank.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.numerics.factors import Covariance, diagonals, gram, narrow_root, product, svd, transform
from jaxeb.numerics.linalg import inverse_cholesky
from jaxeb.priors.multivariate_normal import Marginal


class Chart(Pytree):
    """Coordinates x around one Γ, whose root is basis · (diag(sizes) + Σ xₚ directionsₚ).

    Attributes:
        log_volume: The log determinant of `basis`, up to a constant.
    """

    basis: Array
    sizes: Array
    log_volume: Array

    @property
    def directions(self) -> Array:
        """The matrices with a single 1, on or below the diagonal."""
        size = len(self.sizes)
        units = np.eye(size * size, dtype=self.sizes.dtype).reshape(size, size, size, size)
        return jnp.asarray(units[np.tril_indices(size)])

    @property
    def origin(self) -> Array:
        """The coordinates of the Γ that the chart is centred on."""
        return jnp.zeros(len(self.directions), self.sizes.dtype)

    def root(self, x: Array) -> Array:
        """The triangular matrix at x."""
        return jnp.diag(self.sizes) + jnp.sum(x[:, None, None] * self.directions, axis=0)

    def cov(self, x: Array) -> Covariance:
        """Γ at x."""
        root = product(self.basis, self.root(x))
        return Covariance(gram(root), lax.stop_gradient(root))

    def tangents(self, x: Array) -> Array:
        """The derivative in each coordinate of basis⁻¹ · Γ · basis⁻ᵀ."""
        half = product(self.directions, self.root(x).T)
        return half + half.mT


class Regression(NamedTuple):
    """The units under one Γ, and what they then say about the mean."""

    marginal: Marginal
    shift: Array
    mean_root: Array
    mean_log_det: Array


class Objective(Pytree):
    """One dataset's log likelihood in Γ: plain, restricted, or restricted and adjusted.

    "adm" adds (d + 1)/2 · log det Γ. That is Morris and Tang's (2011) adjustment when d = 1, and
    makes the shrinkage Efron and Morris's (1972) unbiased one when Γ is large.

    Attributes:
        y: Measured from the mean if that is given.
    """

    y: Array
    observed: Array
    noise: Covariance
    estimates_mean: bool = static()
    method: str = static()

    @property
    def count(self) -> Array:
        """The number of observed units."""
        return jnp.sum(self.observed, dtype=self.y.dtype)

    @property
    def _restricted(self) -> bool:
        return self.estimates_mean and self.method != "ml"

    @property
    def _adjustment(self) -> float:
        return (self.y.shape[-1] + 1) / 2 if self.method == "adm" else 0.0

    def regress(self, cov: Covariance) -> Regression:
        """Estimate the mean, unless it is given, with `cov` taken as the truth."""
        marginal = Marginal.of(self.observed, self.noise, cov)
        shift, root, log_det = marginal.regress(self.y)
        return Regression(marginal, shift * self.estimates_mean, root, log_det)

    def start(self) -> Chart:
        """A chart around the sample covariance of y, which errs on the large side."""
        used = self.observed[:, None]
        centre = jnp.sum(jnp.where(used, self.y, 0), axis=0) / self.count * self.estimates_mean
        rows = jnp.where(used, self.y - centre, 0) / jnp.sqrt(self.count)
        finest = jnp.min(jnp.where(used, diagonals(self.noise.matrix), jnp.inf), axis=0)
        basis = narrow_root(jnp.concatenate([rows, jnp.diag(jnp.sqrt(finest) / 4)]))
        return Chart(basis, jnp.ones_like(centre), jnp.zeros_like(self.count))

    def chart(self, fit: Regression) -> Chart:
        """The chart around the Γ of `fit`."""
        basis, whiteners = fit.mean_root * jnp.sqrt(self.count), fit.marginal.whiteners
        terms = product(product(whiteners, basis).mT, product(whiteners, fit.marginal.prior.root))
        rotation, sizes, _ = svd(jnp.sum(terms, axis=0) / self.count)
        return Chart(product(basis, rotation), sizes, fit.mean_log_det / 2)

    def value(self, fit: Regression, chart: Chart, x: Array) -> Array:
        """The objective at x, where `fit` is the regression there."""
        value = jnp.sum(fit.marginal.log_likelihoods(self.y - fit.shift))
        if self._restricted:
            value += fit.mean_log_det / 2
        if self._adjustment:
            log_sizes = jnp.log(jnp.abs(diagonals(chart.root(x))))
            value += 2 * self._adjustment * (chart.log_volume + jnp.sum(log_sizes))
        return value

    def derivatives(self, fit: Regression, chart: Chart, x: Array) -> tuple[Array, Array]:
        """The gradient in x, and minus the Hessian, in O(k d⁴) time and O(k d²) space."""
        whiteners, size = fit.marginal.whiteners, len(chart.sizes)
        whitened = product(whiteners, chart.basis).mT
        weights = gram(whitened)
        pulls = transform(whitened, transform(whiteners, self.y - fit.shift))
        by_mean = product(whitened, product(whiteners, fit.mean_root))
        seen = pulls[:, :, None] * pulls[:, None]
        if self._restricted:
            seen += gram(by_mean)

        # First in the entries of Γ itself: a matrix, and a form on pairs of matrices.
        slope = jnp.sum(seen - weights, axis=0) / 2
        form = _sandwich(weights, seen - weights / 2)
        if self._adjustment:
            inverse = gram(inverse_cholesky(gram(chart.root(x))).T)
            slope += self._adjustment * inverse
            form += self._adjustment * _sandwich(inverse[None], inverse[None])
        tangents = chart.tangents(x).reshape(-1, size * size)
        information = product(product(tangents, form), tangents.T)

        # What the estimated mean gives back as it follows Γ.
        if self.estimates_mean:
            information -= gram(product(tangents, _sandwich(by_mean, pulls[..., None])))
        if self._restricted:
            information -= gram(product(tangents, _sandwich(by_mean, by_mean))) / 2

        directions = chart.directions.reshape(tangents.shape)
        bend = product(slope, chart.directions).reshape(tangents.shape)
        return transform(tangents, slope.ravel()), information - 2 * product(bend, directions.T)

    def newton_system(self, chart: Chart, x: Array) -> tuple[Array, Array]:
        """`derivatives` at x."""
        return self.derivatives(self.regress(chart.cov(x)), chart, x)


def _sandwich(left: Array, right: Array) -> Array:
    """The matrix of X ↦ Σᵢ leftᵢᵀ · X · rightᵢ, which acts on a flattened X from the right."""
    total = jnp.einsum("ipr,iqs->pqrs", left, right, precision="highest")
    return total.reshape(left.shape[1] * right.shape[1], -1)
