"""Finding the peak, and for "bayes" the nodes around it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermegauss

from jaxeb.core.status import status_of
from jaxeb.families.conjugate.prior import ConjugatePrior
from jaxeb.families.laplace.fitted import FittedLaplace
from jaxeb.families.laplace.likelihood import Likelihood, Solution
from jaxeb.families.laplace.model import Model
from jaxeb.families.laplace.nodes import Node
from jaxeb.families.linked.beta import BetaPrior
from jaxeb.families.linked.gamma import GammaPrior
from jaxeb.families.linked.inverse_gamma import InverseGammaPrior
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.model.learner import Learner, Options, register
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.climb import implicit_maximum
from jaxeb.numerics.cubature import normal_points
from jaxeb.numerics.linalg import inverse_cholesky, matmul
from jaxeb.numerics.quasi_newton import quasi_newton
from jaxeb.observations.binomial import Binomial
from jaxeb.observations.normal import Normal
from jaxeb.observations.poisson import Poisson
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.observations.student_t import StudentT

_FEW_UNITS = 4096  # with more, x is nearly normal, and fewer nodes describe it
_FLARE = 0.35  # how quickly the nodes spread out into the tails


class LaplaceLearner(Learner):
    """Takes what a pair's closed form does not."""

    def methods(self, prior: ConjugatePrior) -> tuple[str, ...]:
        return tuple(method for method in prior.methods if method in ("bayes", "reml", "ml"))

    def searches(self, prior: ConjugatePrior, units: Units, method: str) -> bool:
        levels = units.clusters is not None and prior.cluster_variance is None
        return prior.given_spread is None or levels or units.scale_covariates is not None

    def learn(
        self, prior: ConjugatePrior, units: Units, method: str, options: Options
    ) -> tuple[FittedLaplace, Prior, Array]:
        model, guess = Model.of(prior, units, method)
        likelihood = Likelihood.of(model, units, guess, options.hyperprior)
        spreads, scales, levels = model.sizes
        # A flat prior on the spread needs three degrees of freedom.
        needed = 3 * spreads if options.hyperprior is None else 0
        needed = needed if model.integrates else max(spreads, levels)
        too_few = units.count - len(guess.coef) - scales < needed
        pooled = ~too_few if spreads else ~too_few & (prior.given_spread < jnp.inf)  # type: ignore[operator]

        x, converged, boundary = lax.stop_gradient(guess.x), jnp.array(True), jnp.array(False)
        if x.size:
            constant, eps = lax.stop_gradient(likelihood), jnp.finfo(x.dtype).eps
            tolerance = eps ** (0.9 if x.dtype == jnp.float32 else 1.1) * (1 + units.count / 100)
            start = (x, constant.start)
            x, place, converged = quasi_newton(
                constant.sight,
                start,
                model.bounds,
                lax.stop_gradient(tolerance),
                options.optimizer,
                ~pooled,
            )
            free = (x > model.bounds[0]) & (x < model.bounds[1])
            likelihood, boundary = likelihood._replace(start=place), ~free.all()
            x = implicit_maximum(_value, x, likelihood, free & pooled)
        peak = likelihood.at(x)
        root = inverse_cholesky(peak.curvature()) if x.size else jnp.zeros((0, 0), x.dtype)
        node, one = peak.node(), jnp.ones(1, x.dtype)
        nodes: tuple[Node, Array, Array | None] = jax.tree.map(lambda x: x[None], node), one, None
        if model.integrates and x.size:
            nodes = _integrate(peak, node, root, options.length <= _FEW_UNITS)
        learned = FittedLaplace(pooled, model, node, root, *nodes)
        return learned, learned.filled(units), status_of(too_few, converged, boundary)


for _observation, _prior in (
    (Normal, NormalPrior),
    (StudentT, NormalPrior),
    (Poisson, NormalPrior),
    (Binomial, NormalPrior),
    (Poisson, GammaPrior),
    (Binomial, BetaPrior),
    (SampleVariance, InverseGammaPrior),
):
    register(_observation, _prior, LaplaceLearner())


def _value(x: Array, likelihood: Likelihood) -> Array:
    return likelihood.at(x).value


def _integrate(
    peak: Solution, top: Node, root: Array, fine: bool
) -> tuple[Node, Array, Array | None]:
    """Nodes around the peak, their weights, and the weights for coefficients and unseen units."""
    likelihood, model = peak.likelihood, peak.likelihood.model
    steps, log_volumes = (x.astype(root.dtype) for x in _rule(len(root), fine))

    def at(x: Array) -> tuple[Node, Array, Array]:
        solution = likelihood.at(x)
        # Subtracting unit by unit keeps the digits.
        height = (
            jnp.sum(solution.terms - lax.stop_gradient(peak.terms))
            - solution.penalty
            + solution.rest
        )
        return solution.node(), height, solution.log_reference_ratio()

    points = jnp.clip(peak.x + matmul(jnp.asarray(steps), root), *model.bounds)
    nodes, logs, ratios = lax.map(jax.checkpoint(at), points)
    logs += log_volumes
    good = jnp.isfinite(logs)
    replaced = lambda all, own: jnp.where(good.reshape(-1, *(1,) * own.ndim), all, own)
    nodes = jax.tree.map(replaced, nodes, top)
    weights = lambda logs: jax.nn.softmax(jnp.where(good, logs, -1e30))
    is_default = (
        likelihood.hyperprior is None and model.sizes[0] and not len(model.nesting.distinct)
    )
    return nodes, weights(logs), weights(logs + ratios) if is_default else None


@functools.cache
def _rule(size: int, fine: bool) -> tuple[np.ndarray, np.ndarray]:
    """Points for a roughly standard normal density, nearest first, and their log volumes."""
    if size == 1 or (size == 2 and fine):
        nodes, weights = hermegauss(9 if size == 2 else 17 if fine else 5)
        index = np.indices([len(nodes)] * size).reshape(size, -1).T
        points, logs = nodes[index], np.log(weights)[index].sum(axis=1)
        kept = np.sum(points**2, axis=1) < (25 if size == 2 else 42)
        points, logs = points[kept], logs[kept]
    else:
        points = normal_points(size, max(64, 8 * size) if fine else max(16, 4 * size))
        logs = np.zeros(len(points))
    squares = np.sum(points**2, axis=1)
    flare = _FLARE if size <= 3 else _FLARE * (3 / size) ** 0.5
    logs += squares / 2 + np.log(np.cosh(flare * points)).sum(axis=1)
    order = np.argsort(squares, kind="stable")
    return np.sinh(flare * points[order]) / flare, logs[order]
