"""Finding the patterns, and then their weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.status import Status, status_of
from jaxeb.families.covariances.components import Conditionals, Evidence, gains
from jaxeb.families.covariances.fitted import FittedCovariances
from jaxeb.families.covariances.prior import CovarianceMixturePrior
from jaxeb.families.mixture.components import combine
from jaxeb.families.mixture.grids import ladder
from jaxeb.model.learner import Learner, Options, register
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.numerics.linalg import diagonal, inner_products, inverse_cholesky, matmul
from jaxeb.numerics.simplex import mixture_weights
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.multivariate_normal import MultivariateNormal
from jaxeb.runtime.blocks import map_blocks, one_at_a_time

_SCALES = 8
_PASSES = 6
_PSEUDO_UNITS = (1.0, 2.0, 3.0)  # for no effect, for the directions, and for the full patterns


class CovarianceLearner(Learner):
    """Learns a `CovarianceMixturePrior`."""

    def searches(self, prior: Prior, units: Units, method: str) -> bool:
        return False

    def learn(
        self, prior: CovarianceMixturePrior, units: Units, method: str, options: Options
    ) -> tuple[FittedCovariances, Prior, Array]:
        data, weighting = units.data, units.weighting
        assert isinstance(data, MultivariateNormal)
        present = Weighting((data.entries_observed & weighting.used[:, None]).T, units.weights)
        unit = jnp.exp(present.average(jnp.log(diagonal(data.cov)).T) / 2)
        if prior.weights is not None:
            return (
                FittedCovariances(jnp.array(True), prior, prior, unit),
                prior,
                jnp.int32(Status.OK),
            )

        evidence, y = Evidence.of(data, unit), jnp.where(present.used, (data.y / unit).T, 0)
        directions, roots = _patterns(y, evidence, weighting, unit)
        noise = jnp.sqrt(diagonal(data.cov)).T / unit[:, None]
        reach = jnp.maximum(jnp.max(jnp.where(present.used, jnp.abs(y) - noise, 0)), 4)
        scales = ladder(0.45, reach, _SCALES, 0.6)
        working = prior._replace(directions=directions, roots=roots, scales=scales)

        inputs = working.factors(), evidence, weighting
        weights, converged = one_at_a_time(_best_weights, *lax.stop_gradient(inputs))
        weights = implicit_maximum(_value, weights, inputs, weights > 0)
        filled = working._replace(
            directions=directions * unit, roots=roots * unit[:, None], weights=weights
        )
        pooled = units.count >= len(unit) + 3
        return (
            FittedCovariances(pooled, prior, filled, unit),
            filled,
            status_of(~pooled, converged, False),
        )


register(MultivariateNormal, CovarianceMixturePrior, CovarianceLearner())


def _unit_length(rows: Array) -> Array:
    """Scaled so that the largest entry of each is near 1."""
    rows /= lax.stop_gradient(jnp.max(jnp.abs(rows), axis=1, keepdims=True))
    return rows * jnp.sum(rows**4, axis=1, keepdims=True) ** -0.25


def _patterns(
    y: Array, evidence: Evidence, weighting: Weighting, unit: Array
) -> tuple[Array, Array]:
    """The directions and the roots, from estimates with a column for each unit."""
    size, identity = len(y), jnp.eye(len(y), dtype=y.dtype)
    # Only clear effects show a pattern, and each counts about equally.
    squares = jnp.sum(evidence.pull.T * y, axis=0)
    clear = jax.nn.sigmoid((squares - size) / np.sqrt(2 * size).item() * 2 - 7)
    strengths = weighting.terms(clear) / (size + jnp.sum(y**2, axis=0))
    products = inner_products(y * strengths, y) + 0.1 * identity
    shared = _unit_length(1 / unit[None])
    known = jnp.concatenate([identity, shared])

    def refine(found: Array, _: None) -> tuple[Array, None]:
        """Share the effects among the directions, and turn each found one towards its own."""
        fits = Conditionals.of(4 * jnp.concatenate([found, known])[..., None], evidence)
        shares = jax.nn.softmax(fits.gains, axis=0)[:size] * strengths
        return _unit_length(inner_products(shares * matmul(found, y), y) + 0.01 * found), None

    found = lax.scan(refine, _unit_length(products), length=_PASSES)[0]
    halves = (identity + 1) / 2
    covariances = jnp.stack([identity, halves, products / jnp.mean(diagonal(products))])
    covariances += 1e-5 * identity
    roots = matmul(covariances, inverse_cholesky(covariances).mT)
    return jnp.concatenate([known, found]), roots


def _pseudo_counts(factors: tuple[Array, Array]) -> np.ndarray:
    sizes = [1, *map(len, factors)]
    return np.repeat(np.divide(_PSEUDO_UNITS, sizes), sizes).astype(factors[0].dtype)


def _best_weights(
    factors: tuple[Array, Array], evidence: Evidence, weighting: Weighting
) -> tuple[Array, Array]:
    pseudo, counts = _pseudo_counts(factors), weighting.counts(evidence.pull.dtype)
    found = mixture_weights(
        lambda block: gains(factors, block), evidence, counts, len(pseudo), pseudo
    )
    return found.weights, found.converged


def _value(weights: Array, inputs: tuple[tuple[Array, Array], Evidence, Weighting]) -> Array:
    """What `mixture_weights` maximises."""
    factors, evidence, weighting = inputs
    pseudo = _pseudo_counts(factors)
    heights = map_blocks(
        lambda block: combine(weights, gains(factors, block))[1], evidence, len(pseudo)
    )
    total = weighting.total(heights) + jnp.sum(pseudo * jnp.log(weights))
    return total / (weighting.count(weights.dtype) + pseudo.sum()) - jnp.sum(weights)
