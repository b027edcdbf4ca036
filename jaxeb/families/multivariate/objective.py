"""The function of a prior covariance Γ that the multivariate methods maximise.

Γ is written by its Cholesky factor, in a basis that whitens the units on average and sorts Γ's axes
by size. A singular Γ is then an ordinary point, and its axes can turn without changing its rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree, static
from jaxeb.families.multivariate.posteriors import Marginal
from jaxeb.numerics.factors import Covariance, gram, narrow_root, product, svd, transform
from jaxeb.numerics.linalg import diagonal, inverse_cholesky
from jaxeb.numerics.special import safe_sqrt
from jaxeb.numerics.weighting import Weighting

_FEW_COORDINATES = 20


class Chart(Pytree):
    """Lower triangular coordinates x around one Γ, whose root is basis · (diag(sizes) + x).

    Attributes:
        log_volume: The log determinant of `basis`, up to a constant.
    """

    basis: Array
    sizes: Array
    log_volume: Array

    @property
    def directions(self) -> Array:
        """The matrices with a single 1, on or below the diagonal."""
        places = np.arange(len(self.sizes) ** 2).reshape(self.basis.shape)
        lower = jnp.asarray(places[np.tril_indices(len(places))])
        return (lower[:, None, None] == places).astype(self.sizes.dtype)

    @property
    def origin(self) -> Array:
        """The coordinates of the Γ that the chart is centred on."""
        return jnp.zeros_like(self.basis)

    def root(self, x: Array) -> Array:
        """The triangular matrix at x."""
        return jnp.diag(self.sizes) + x

    def cov(self, x: Array) -> Covariance:
        """Γ at x."""
        root = product(self.basis, self.root(x))
        matrix = gram(root)
        return Covariance(matrix / 2 + matrix.T / 2, lax.stop_gradient(root))

    def moved(self, x: Array) -> Chart:
        """The chart around a nearby x, without another look at the data."""
        rotation, sizes, _ = svd(self.root(x))
        return Chart(product(self.basis, rotation), sizes, self.log_volume)

    def tangent(self, x: Array, move: Array) -> Array:
        """The derivative of basis⁻¹ · Γ · basis⁻ᵀ along a move, or each of a stack of them."""
        half = product(move, self.root(x).T)
        return half + half.mT


class Derivatives(NamedTuple):
    """The objective's shape at one point of a chart.

    Attributes:
        slope: The gradient in x.
        information: Minus the Hessian in x, times a move or a stack of them.
        stiffness: Roughly the diagonal of that, and not negative.
        opening: Half the Hessian, roughly, for adding to a column of the root that is near 0.
    """

    slope: Array
    information: Callable[[Array], Array]
    stiffness: Array
    opening: Array


class MeanEstimate(NamedTuple):
    """The units under one Γ, and what they then say about the mean."""

    marginal: Marginal
    shift: Array
    mean_root: Array
    mean_log_det: Array


class CovarianceObjective(Pytree):
    """One dataset's log likelihood in Γ: plain, restricted, or restricted and adjusted.

    "adm" adds (d + 1)/2 · log det Γ. That is Morris and Tang's (2011) adjustment when d = 1, and
    makes the shrinkage Efron and Morris's (1972) unbiased one when Γ is large.

    Attributes:
        y: Measured from the mean if that is given.
    """

    y: Array
    weighting: Weighting
    noise: Covariance
    estimates_mean: bool = static()
    method: str = static()

    @property
    def count(self) -> Array:
        """The number of observed units."""
        return self.weighting.count(self.y.dtype)

    @property
    def _restricted(self) -> bool:
        return self.estimates_mean and self.method != "ml"

    @property
    def _adjustment(self) -> float:
        return (self.y.shape[-1] + 1) / 2 if self.method == "adm" else 0.0

    def regress(self, cov: Covariance) -> MeanEstimate:
        """Estimate the mean, unless it is given, with `cov` taken as the truth."""
        marginal = Marginal.of(self.weighting.used, self.noise, cov)
        shift, root, log_det = marginal.regress(self.y, self.weighting)
        return MeanEstimate(marginal, shift * self.estimates_mean, root, log_det)

    def start(self) -> Chart:
        """A chart around the sample covariance of y, which errs on the large side."""
        used = self.weighting.used[:, None]
        centre = self.weighting.average(self.y.T) * self.estimates_mean
        shares = self.weighting.counts(self.y.dtype)[:, None] / self.count
        rows = (self.y - centre) * safe_sqrt(shares)
        finest = jnp.min(jnp.where(used, diagonal(self.noise.matrix), jnp.inf), axis=0)
        basis = narrow_root(jnp.concatenate([rows, jnp.diag(jnp.sqrt(finest) / 4)]))
        return Chart(basis, jnp.ones_like(centre), jnp.zeros_like(self.count))

    def chart(self, fit: MeanEstimate) -> Chart:
        """The chart around the Γ of `fit`."""
        basis = fit.mean_root * jnp.sqrt(self.count)
        whiteners = fit.marginal.stacked(self.weighting)
        rows = whiteners.reshape(-1, len(basis))
        root = product(product(rows, basis).T, product(rows, fit.marginal.prior.root))
        rotation, sizes, _ = svd(root / self.count)
        return Chart(product(basis, rotation), sizes, fit.mean_log_det / 2)

    def value(self, fit: MeanEstimate, chart: Chart, x: Array) -> Array:
        """The objective at x, where `fit` is the regression there."""
        value = self.weighting.total(fit.marginal.log_likelihoods(self.y - fit.shift))
        if self._restricted:
            value += fit.mean_log_det / 2
        if self._adjustment:
            log_sizes = jnp.log(jnp.abs(diagonal(chart.root(x))))
            value += 2 * self._adjustment * (chart.log_volume + jnp.sum(log_sizes))
        return value

    def derivatives(
        self, fit: MeanEstimate, chart: Chart, x: Array, far: Array | bool = False
    ) -> Derivatives:
        """The derivatives at x, where `fit` is the regression there.

        With `far`, the observed information is averaged with the expected, which keeps it positive.
        """
        whiteners, root = fit.marginal.whiteners, chart.root(x)
        whitened = product(whiteners, chart.basis).mT
        weights = gram(whitened)
        pulls = transform(whitened, transform(whiteners, self.y - fit.shift))
        by_mean = product(whitened, product(whiteners, fit.mean_root))
        lent = gram(by_mean) if self._restricted else 0  # to the mean
        seen = pulls[:, :, None] * pulls[:, None] + lent

        # First in the entries of Γ itself: a matrix, and a map between matrices.
        repeated = lambda terms: self.weighting.repeated(terms.T).T
        slope = jnp.sum(repeated(seen - weights), axis=0) / 2
        form = _sandwich(repeated(weights), seen - jnp.where(far, seen, weights) / 2)
        to_mean = _sandwich(repeated(by_mean), by_mean)
        from_mean = _sandwich(repeated(by_mean).mT, by_mean.mT)
        drag = _kronecker(repeated(by_mean), pulls[..., None])
        in_x = lambda matrix: product(matrix + matrix.mT, root)
        # The adjustment is a sum of the logarithms of the root's diagonal.
        inverse = jnp.diag(1 / diagonal(root)) if self._adjustment else jnp.zeros_like(root)
        barrier, wall = 2 * self._adjustment * inverse, 2 * self._adjustment * inverse**2

        def information(move: Array) -> Array:
            tangent = chart.tangent(x, move)
            change = form(tangent)
            # What the estimated mean gives back as it follows Γ.
            if self.estimates_mean:
                flat = tangent.reshape(-1, root.size)
                change -= product(product(flat, drag), drag.T).reshape(move.shape)
            if self._restricted:
                change -= from_mean(to_mean(tangent)) / 2
            return jnp.tril(in_x(change) - 2 * product(slope, move) + wall * move)

        # The rough versions keep only the diagonals of the weights.
        own = jnp.abs(diagonal(weights - lent))
        expected = product(repeated(own).T, own) * chart.sizes**2
        opening = slope - jnp.diag(2 * diagonal(expected) + diagonal(wall))
        stiffness = expected + jnp.diag(diagonal(expected)) + wall
        stiffness += 2 * jnp.abs(diagonal(slope))[:, None]
        return Derivatives(jnp.tril(in_x(slope)) + barrier, information, stiffness, opening)

    def errors(self, fit: MeanEstimate, chart: Chart, x: Array, free: Array) -> Array:
        """Moves from x whose outer products sum to the inverse information, if Γ is `free`."""
        directions = chart.directions
        flat = directions.reshape(len(directions), -1)
        changes = self.derivatives(fit, chart, x).information(directions).reshape(flat.shape)
        identity = jnp.eye(len(flat), dtype=x.dtype)
        root = inverse_cholesky(jnp.where(free, product(changes, flat.T), identity))
        return product(root, flat).reshape(directions.shape)


def _kronecker(left: Array, right: Array) -> Array:
    """The matrix of X ↦ Σᵢ leftᵢᵀ · X · rightᵢ, which acts on a flattened X from the right."""
    total = jnp.einsum("ipr,iqs->pqrs", left, right, precision="highest")
    return total.reshape(left.shape[1] * right.shape[1], -1)


def _sandwich(left: Array, right: Array) -> Callable[[Array], Array]:
    """That map, for square matrices. Its matrix costs k·d⁴, and one use without it k·d³."""
    matrix = _kronecker(left, right)  # not computed unless it is used

    def apply(x: Array) -> Array:
        if x.ndim == 2 and len(x) > _FEW_COORDINATES:
            return jnp.einsum("ipr,ips->rs", left, product(x, right), precision="highest")
        return product(x.reshape(-1, len(matrix)), matrix).reshape(x.shape)

    return apply
